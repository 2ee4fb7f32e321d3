"""The keep kernel as it was at commit 5da2162, for bf16 linear layers. It is never run.

Its loop may run zero times, for which Triton 3.6 emits code whose every wgmma ptxas serialises.
"""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.products import _locate, write_tile
from fastdp.kernels.triton.device.tiles import load_tile, load_transposed, multiply_add


@triton.jit(do_not_specialize=["T"])
def sample_tiles(
    a, window, g, grads, mask, squares, T, d, p, groups,
    AXES: tl.constexpr, CHANNELS_LAST: tl.constexpr, PRECISION: tl.constexpr,
    TILE_P: tl.constexpr, TILE_D: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    matrix, outputs, inputs = _locate(d, p, TILE_P, TILE_D)
    sample, group = matrix // groups, matrix % groups
    total = tl.zeros((TILE_P, TILE_D), tl.float32)
    for t in range(0, T, DEPTH):
        rows = t + tl.arange(0, DEPTH)
        x = load_transposed(g, sample, group, rows, outputs, T, p)
        y = load_tile(a, window, sample, group, rows, inputs, T, d, AXES, CHANNELS_LAST)
        total = multiply_add(x, y, total, PRECISION)
    inside = (outputs < p)[:, None] & (inputs < d)[None, :]
    write_tile(grads, matrix, outputs, inputs, inside, total, False)
    tl.store(squares + tl.program_id(0), tl.sum(tl.sum(total * total, 1)))
