"""The least that a kernel call must compute and move, and how fast this machine does either."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from measure import interleaved_medians

from fastdp._containers import tensors_in
from fastdp.ops._tuning import signatures


class Rates(NamedTuple):
    """Each is per second. Bytes are those read plus those written."""

    flops: float
    bytes: float


def measure_rates(device: torch.device, dtype: torch.dtype, side: int) -> Rates:
    # Random values: tensor cores draw less power on zeros, and run faster than they can on data.
    left, right, product = torch.randn(3, side, side, dtype=dtype, device=device)
    source, target = torch.zeros(2, 16 * side * side, dtype=torch.float32, device=device)
    seconds = interleaved_medians(
        {"gemm": lambda: torch.mm(left, right, out=product), "copy": lambda: target.copy_(source)},
        str(device),
        repeats=7,
    )
    return Rates(2 * side**3 / seconds["gemm"], 2 * source.nbytes / seconds["copy"])


def _flops(kernel: str, arguments: signatures.Arguments) -> int:
    if kernel == "tied_cross_terms":
        return 2 * arguments["g"].numel() * arguments["out_a"].shape[1]
    if layers := signatures.layers(arguments):
        each = kernel.replace("grouped", "linear")
        return sum(_flops(each, {"a": a, "g": g}) for a, g in layers)
    if kernel.startswith("segment"):
        (_, T, d), p = arguments["a"].shape, arguments["g"].shape[2]
        lengths = [T * length for length in arguments["bounds"].diff().tolist()]
        ghost_rows = arguments.get("ghost_rows", 0)
        return sum(n * ((n + 1) * (d + p) if n <= ghost_rows else 2 * d * p) for n in lengths)
    if kernel.startswith("linear"):
        (matrices, T, d), p = arguments["a"].shape, arguments["g"].shape[2]
    elif kernel.startswith("conv") and kernel != "conv_rows":
        x, g, geometry = arguments["x"], arguments["g"], arguments["geometry"]
        matrices, T = len(x) * geometry.groups, g.shape[2:].numel()
        d, p = x.shape[1] // geometry.groups * geometry.taps, g.shape[1] // geometry.groups
    else:
        return 0
    return matrices * (T * (T + 1) * (d + p) if "ghost" in kernel else 2 * T * d * p)


def least_work(kernel: str, args: Sequence[Any], result: Any) -> tuple[int, int]:
    """The flops of the matrix products, and the bytes of each argument and result once."""
    arguments = signatures.named(kernel, args)
    results = signatures.written(arguments) or tensors_in(result)
    moved = sum(tensor.nbytes for tensor in [*tensors_in(args), *results])
    if kernel == "tied_add_lookups":
        # Only the rows that were looked up.
        out = arguments["out"]
        moved -= 2 * (out.nbytes - arguments["g"].numel() * out.itemsize)
    return _flops(kernel, arguments), moved
