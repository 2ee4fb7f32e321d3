"""Prints what the Triton kernels compile to, for GPUs that need not be present."""

import os
import subprocess
import sys
from collections.abc import Sequence

from fastdp.diagnostics.text import wrapped
from fastdp.errors import FastDPError
from fastdp.kernels import triton
from fastdp.kernels.triton import compile_check

ARCHITECTURES = tuple(compile_check.SHARED_BYTES)
_ROW = "  {:<34} {:<5} {:>9} {:>6} {:>7}  {}"


def _report(arch: str) -> bool:
    print(f"{arch}: spills and shared memory are in bytes")
    print(_ROW.format("launch", "dtype", "registers", "spills", "shared", "matrix instruction"))
    count = problems = 0
    call = None
    for row in compile_check.compile_all(arch):
        if row.configuration != call:
            print(call := row.configuration)
        usage = (row.registers, row.spill_bytes, row.shared_bytes, row.instruction)
        print(_ROW.format(row.kernel, row.dtype, *usage), flush=True)
        if row.problem:
            print(wrapped(f"  PROBLEM: {row.problem}", "    "))
        count, problems = count + 1, problems + bool(row.problem)
    print(f"{arch}: {count} launches compiled, {problems} with a problem\n")
    return not problems


def report(architectures: Sequence[str]) -> bool:
    """Says whether every launch compiles, fits the device and does not spill."""
    if "TRITON_INTERPRET" in os.environ:
        # Triton reads it as each function is defined, its own too: only a new process can compile.
        environment = {key: os.environ[key] for key in os.environ if key != "TRITON_INTERPRET"}
        command = [sys.executable, "-m", "fastdp", "check", "--compile", *architectures]
        return subprocess.run(command, env=environment).returncode == 0
    if reason := triton.why_missing("cuda"):
        raise FastDPError(f"Nothing can be compiled: {reason}. Install the triton package.")
    passed = [_report(arch) for arch in dict.fromkeys(architectures)]
    return all(passed)
