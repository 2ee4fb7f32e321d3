"""Offsets past 2³¹ and grids past 65,535, at a cost that the interpreter can bear."""

import mmap

import pytest
import torch
import torch.nn.functional as F
import triton
from triton.runtime import interpreter

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.triton import KERNELS
from fastdp.kernels.triton.launch import recording
from tests.kernels.triton.support import assert_near, loop, squared_norms

pytestmark = pytest.mark.skipif(
    not triton.knobs.runtime.interpret, reason="relies on host pages and on the interpreter's grid"
)

GEOMETRY = ConvGeometry((2,), (1,), (0,), (1,), 1)
POINTWISE = ConvGeometry((1,), (1,), (0,), (1,), 3)
# Each takes two tensors [B,3,3] and the factors.
CALLS = {
    "linear_ghost_norms": lambda x, g, c: (x, g),
    "linear_ghost_norms T=1": lambda x, g, c: (x[:, :1], g[:, :1]),
    "linear_stream_norms": lambda x, g, c: (x, g, None),
    "linear_sample_grads": lambda x, g, c: (x, g),
    "linear_clipped_sum": lambda x, g, c: (x, g, c, None),
    "conv_ghost_norms": lambda x, g, c: (x, g[..., 1:], GEOMETRY),
    "conv_sample_grads": lambda x, g, c: (x, g[..., 1:], GEOMETRY),
    "conv_sample_grads groups": lambda x, g, c: (x, g, POINTWISE),
    "conv_clipped_sum": lambda x, g, c: (x, g[..., 1:], GEOMETRY, c, None),
    "row_norm_backward": lambda x, g, c: (x, g, c[:3], 1e-5, True),
    "group_norm_backward": lambda x, g, c: (x, g, c[:3], 1, 1e-5),
    "embedding_norms": lambda x, g, c: (tokens(len(x)), g, -1),
    "embedding_clipped_sum": lambda x, g, c: (tokens(len(x)), g, 3, -1, c, None),
    "kept_norms": lambda x, g, c: ([x[:, 0], g[:, 0]],),
    "kept_clipped_sums": lambda x, g, c: ([x[:, 0], g[:, 0]], c, None),
}


def tokens(B):
    return torch.arange(3).expand(B, 3)


def call(case, *tensors):
    results = KERNELS[case.split()[0]].run(*CALLS[case](*tensors))
    return [results] if torch.is_tensor(results) else list(results)


def spread(tensor, axis):
    """A copy whose stride along `axis` fits 32 bits, while its last offset does not.

    Untouched pages take no memory. An offset that wraps lands in the first half, on zeros.
    """
    strides = list(tensor.stride())
    strides[axis] = 2**31 // (tensor.shape[axis] - 1) + 64
    size = (2**32 + 2**16) * tensor.element_size()
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    except OSError:
        pytest.skip("the system does not overcommit memory")
    flat = torch.frombuffer(pages, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, strides, 2**31).copy_(tensor)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("case", CALLS)
def test_offsets_past_32_bits(case, axis):
    x, g, c = torch.randn(3, 3, 3).half(), torch.randn(3, 3, 3).half(), torch.rand(3)
    far = call(case, spread(x, axis), spread(g, axis), c)
    torch.testing.assert_close(far, call(case, x, g, c), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("axis", range(2))
def test_sums_of_long_rows_past_32_bits(axis):
    a, c = torch.randn(3, 17, 3).half(), torch.rand(3)
    out, far = spread(torch.zeros(3, 3), axis), spread(a, axis)
    KERNELS["linear_clipped_sum"].run(far, far, c, out)
    assert torch.equal(out, KERNELS["linear_clipped_sum"].run(a, a, c, None))


def run_only_the_last(programs, monkeypatch):
    """Skips all but the last programs of each launch. Returns a list that collects grid sizes."""
    start, grids = interpreter.GridExecutor.__call__, []

    def start_few(self, *args, **options):
        grids.extend(self.grid)
        self.grid = (programs,)
        start(self, *args, **options)

    def place(self, x, y, z):
        self.grid_idx = (grids[-1] - programs + x, y, z)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", start_few)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "set_grid_idx", place)
    return grids


@pytest.mark.parametrize("case", [case for case in CALLS if "sum" not in case])
def test_the_last_sample_of_a_grid_past_65535(case, monkeypatch):
    x, g, c = torch.randn(70_000, 3, 3), torch.randn(70_000, 3, 3), torch.rand(3)
    expected = call(case, x[-1:], g[-1:], c)
    grids = run_only_the_last(3, monkeypatch)
    for result, alone in zip(call(case, x, g, c), expected, strict=True):
        if case == "kept_norms":
            result, alone = result[-1], alone[-1]
        torch.testing.assert_close(result[-1], alone[0], rtol=1e-6, atol=0)
    assert min(grids) > 65_535


def test_the_last_tile_of_a_sum_past_65535(monkeypatch):
    a, g, c = torch.randn(2, 1, 1), torch.randn(2, 1, 64 * 70_000), torch.rand(2)
    grids = run_only_the_last(1, monkeypatch)
    (total,) = call("linear_clipped_sum", a, g, c)
    torch.testing.assert_close(total[-64:], g[:, 0, -64:].T @ (c[:, None] * a[:, 0]))
    assert grids == [70_000]


@pytest.mark.parametrize(("B", "tma"), [(1 << 21, True), ((1 << 21) + 1, False)])
def test_tma_descriptors_stay_within_32_bit_offsets(B, tma, monkeypatch):
    """The interpreter keeps no descriptors in memory, so only the launch can show an overflow."""
    a, g = torch.empty(2, B, 1, 8, dtype=torch.bfloat16)
    truth = loop(F.linear, (8, 8), a[-3:].normal_(), g[-3:].normal_())
    args = [a, a], [g, g], [False, False]
    with recording() as launches:
        KERNELS["grouped_ghost_norms"].run(*args)
    assert (launches[0].programs, launches[0].options["TMA"]) == (2 * B, tma)
    run_only_the_last(3, monkeypatch)
    squares, _ = KERNELS["grouped_ghost_norms"].run(*args)
    assert_near(squares[1, -3:], squared_norms(truth))
