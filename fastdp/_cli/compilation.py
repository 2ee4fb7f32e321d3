"""Prints what the Triton kernels compile to, for GPUs that need not be present."""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence

from fastdp import _text
from fastdp._cli.messages import wrapped
from fastdp.errors import FastDPError
from fastdp.kernels import triton
from fastdp.kernels.triton import compile_check

ARCHITECTURES = tuple(compile_check.SHARED_BYTES)
_WIDTHS, _ALIGN = (0, 34, 5, 9, 6, 7, 0), "<<<>>><"
_LEGEND = (
    "Each binary is listed once, under the first call that launches it, and then its hot loops. "
    "copies(n) and wgmma(n) are waits that leave n groups of loads or of products in flight. "
    "The launches of the GPU models are strict: they also fail on serialised matrix instructions, "
    "on a loop with 2-byte loads, and on a matrix loop that is not pipelined."
)


def _line(*cells: object) -> str:
    return _text.row(["", *cells], _WIDTHS, _ALIGN)


def _print_row(row: compile_check.CompiledKernel) -> None:
    usage = (row.registers, row.spill_bytes, row.shared_bytes, row.instruction)
    lines = [f"{loop}{f' (×{n})' * (n > 1)}" for loop, n in Counter(row.loops).items()]
    lines += [f"note: {note}" for note in row.notes]
    lines += [f"PROBLEM: {row.problem}"] * bool(row.problem)
    details = (wrapped(f"    {line}", " " * 6) for line in lines)
    print(_line(row.kernel, row.dtype, *usage), *details, sep="\n", flush=True)


def _report(arch: str) -> bool:
    print(f"{arch}: spills and shared memory are in bytes")
    print(_line("launch", "dtype", "registers", "spills", "shared", "matrix instruction"))
    count = strict = problems = 0
    call = None
    for row in compile_check.compile_all(arch):
        if row.configuration != call:
            call = row.configuration
            print(wrapped(f"{'strict: ' * row.strict}{call}"))
        _print_row(row)
        count, strict, problems = count + 1, strict + row.strict, problems + bool(row.problem)
    print(f"{arch}: {count} launches compiled, {problems} with a problem; {strict} are strict\n")
    return not problems


def report(architectures: Sequence[str]) -> bool:
    """Runs the compile check for each architecture, prints it, and returns whether all passed."""
    if "TRITON_INTERPRET" in os.environ:
        # Triton reads this variable at import, so only a new process without it can compile.
        environment = {key: os.environ[key] for key in os.environ if key != "TRITON_INTERPRET"}
        command = [sys.executable, "-m", "fastdp", "check", "--compile", *architectures]
        return subprocess.run(command, env=environment).returncode == 0
    if reason := triton.why_missing("cuda"):
        raise FastDPError(f"Nothing can be compiled: {reason}. Install the triton package.")
    print(wrapped(_LEGEND), end="\n\n")
    passed = [_report(arch) for arch in dict.fromkeys(architectures)]
    return all(passed)
