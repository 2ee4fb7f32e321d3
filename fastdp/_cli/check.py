"""Tests the kernels of every available backend against float64."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from fastdp._cli import calls
from fastdp._cli.calls import Call
from fastdp._cli.messages import wrapped
from fastdp._text import row
from fastdp.errors import FastDPError
from fastdp.kernels.kernel import Kernel
from fastdp.ops import backends
from fastdp.ops._tuning import comparison, synthetic


class Outcome(NamedTuple):
    kernel: str
    backend: str
    case: str
    error: float  # As a share of the tolerance.
    problem: str | None


def cases(dtype: torch.dtype) -> list[Call]:
    """Returns the calls to test: one row or many, whole and partial tiles, and odd strides."""
    return [
        *calls.linear(dtype, 37, 1, 50, 19),
        *calls.linear(dtype, 4, 6, 1100, 24, odd=True),
        *calls.linear(dtype, 4, 64, 64, 128),
        *calls.linear(dtype, 5, 75, 67, 35, odd=True),
        *calls.segments(dtype, 70, 1, 50, 35, 9),
        *calls.segments(dtype, 12, 7, 72, 67, 3),
        *calls.grouped(dtype, 4, [(128, 64, 136), (20, 35, 8), (1, 24, 3)]),
        *calls.grouped(dtype, 5, [(150, 72, 67), (6, 8, 264)], add=True),
        *calls.grouped(dtype, 9, [(2, 40, 16)]),
        *calls.conv(dtype, (4, 16, 9, 8), 72, 3, padding=1, channels_last=True),
        *calls.conv(dtype, (4, 6, 21), 10, 4, stride=2, dilation=2),
        *calls.conv(dtype, (4, 6, 7, 6), 8, 3, padding=1, groups=2, channels_last=True),
        *calls.conv(dtype, (4, 3, 6, 7), 3, 3, padding=1, groups=3),
        *calls.conv(dtype, (4, 3, 4, 5, 4), 5, 2, stride=2, padding=1),
        *calls.embedding(dtype, 4, 7, 32, 50),
        *calls.embedding(dtype, 4, 5, 531, 11, padding_idx=0),
        *calls.row_norm(dtype, 4, 5, 64),
        *calls.row_norm(dtype, 4, 3, 531, centred=False),
        *calls.group_norm(dtype, 4, 8, 16, 2),
        *calls.group_norm(dtype, 4, 6, 141, 6),
        *calls.parameters(dtype, 8, [256, 64]),
        *calls.parameters(dtype, 5, [1, 301, 4200], add=True),
    ]


def _outcome(
    call: Call, backend: str, kernel: Kernel, case: str, compare: comparison.Comparison
) -> Outcome:
    try:
        # Triton's interpreter is NumPy, which would warn of the non-finite samples.
        with numpy.errstate(all="ignore"):
            error = compare.error(compare.results(kernel.run))
    except Exception as failure:
        problem = f"it raised {type(failure).__name__}: {failure}"
        return Outcome(call.kernel, backend, case, math.inf, problem)
    return Outcome(
        call.kernel, backend, case, error, None if error <= 1 else comparison.describe(error)
    )


def _variants(call: Call, device: torch.device) -> Iterator[tuple[str, tuple[Any, ...]]]:
    yield "random", synthetic.like(call.kernel, call.args, device)
    # Sample 0's rows cancel, and samples 1 and 2 are not finite. The others must be unaffected.
    args = synthetic.like(call.kernel, call.args, device)
    synthetic.cancel(call.kernel, args)
    synthetic.poison(call.kernel, args)
    yield "cancelling and non-finite", args


def outcomes(
    name: str, device: torch.device, chosen: Sequence[str], precisions: Collection[str]
) -> list[Outcome]:
    """Runs kernel `name` of each chosen backend, and its variants, on every case they accept."""
    tables = {backend: backends.package(backend).KERNELS for backend in chosen}
    kernels = {backend: table[name] for backend, table in tables.items() if name in table}
    found = []
    for precision in precisions if kernels else ():
        with calls.using(precision) as dtype:
            for call in (call for call in cases(dtype) if call.kernel == name):
                for data, args in _variants(call, device):
                    compare = comparison.Comparison(name, args)
                    case = f"{precision}, {call.shape}, {data}"
                    found += [
                        _outcome(call, backend, way, f"{case}{label}", compare)
                        for backend, kernel in kernels.items()
                        for label, way in kernel.accepting("", *args).items()
                    ]
    return found


def _cell(found: list[Outcome]) -> str:
    if not found:
        return "-"
    if failed := sum(outcome.problem is not None for outcome in found):
        return f"{failed} of {len(found)} FAILED"
    return f"{len(found)} ok ({max(outcome.error for outcome in found):.2f})"


def report(
    device: torch.device, wanted: Sequence[str], names: Sequence[str], precisions: Sequence[str]
) -> bool:
    """Tests the kernels, prints a table, and returns whether all passed.

    If `wanted` is empty, every backend that can run on the device is tested.
    """
    print(f"Kernels on {device} against float64, in {', '.join(precisions)}.")
    chosen = []
    for backend in dict.fromkeys(wanted or backends.BACKENDS):
        reason = backends.package(backend).why_missing(device.type)
        if reason and wanted:
            raise FastDPError(f"The {backend} backend cannot run on {device.type}: {reason}.")
        if reason:
            print(wrapped(f"Not tested: {backend}. {reason[0].upper()}{reason[1:]}."))
        else:
            chosen.append(backend)
    print("Cases passed, and the worst error as a share of the tolerance:\n")
    widths = [22] + [16] * len(chosen)
    print(row(["kernel", *chosen], widths, "<"))
    everything = []
    for name in names:
        found = outcomes(name, device, chosen, precisions)
        cells = (_cell([one for one in found if one.backend == backend]) for backend in chosen)
        print(row([name, *cells], widths, "<"), flush=True)
        everything += found
    if not everything:
        raise FastDPError(f"Nothing was tested: {', '.join(chosen)} has none of these kernels.")
    failures = [outcome for outcome in everything if outcome.problem]
    print()
    for kernel, backend, case, _, problem in failures:
        print(wrapped(f"FAILED {backend} {kernel} ({case}): {problem}"))
    print(f"{len(everything) - len(failures)} passed, {len(failures)} failed")
    return not failures
