"""The kernels for lists of 16-bit linear layers against float64 autograd, one sample at a time."""

import pytest
import torch
import torch.nn.functional as F

from fastdp.kernels import numerics
from fastdp.kernels.triton import KERNELS, grouped
from fastdp.kernels.triton.launch import assuming, recording
from tests.kernels.triton.support import (
    assert_near,
    loop,
    run,
    running,
    squared_norms,
    tensor_core_error,
    transposed,
)

pytestmark = pytest.mark.slow

# T, d and p: one row, ragged and whole tiles, odd widths, and several tiles on each axis.
RAGGED = [(1, 24, 3), (20, 35, 8), (64, 64, 136), (150, 264, 67)]
MARGIN_PER_ROW = 3e-7


@pytest.fixture(params=[90, 80], ids=["TMA", "pointers"], autouse=True)
def _architecture(request):
    with assuming(request.param):
        yield


def draw(B, shapes, device, dtype=torch.bfloat16):
    """Operands whose padding holds NaN, and each layer's per-sample gradients."""

    def rows(T, width):
        padded = torch.full((B, T + 1, width + 8 + -width % 8), torch.nan, device=device).to(dtype)
        return padded[:, :T, :width].normal_()

    a, g = [rows(T, d) for T, d, _ in shapes], [rows(T, p) for T, _, p in shapes]
    return a, g, [loop(F.linear, (p, d), a[n], g[n]) for n, (_, d, p) in enumerate(shapes)]


def assert_sums(sums, truths, factors, rows=0):
    for total, truth in zip(sums, truths, strict=True):
        expected = torch.tensordot(factors.double(), truth, 1)
        assert_near(total, expected, tensor_core_error(total, rows))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("other", [False, True], ids=["first tiles", "other tiles"])
def test_norms_and_bias_gradients(device, dtype, other):
    a, g, truths = draw(3, RAGGED, device, dtype)
    for own_a, own_g in zip(a, g, strict=True):
        own_a[0, -1, -1], own_g[1, 0, 0] = torch.nan, torch.inf
    with running():
        squares, biases = grouped.grouped_ghost_norms(a, g, [True, True, False, True], other)
    assert not squares[:, :2].isfinite().any()
    for (T, d, p), own, truth in zip(RAGGED, squares, truths, strict=True):
        tolerance = tensor_core_error(own, d + p) + MARGIN_PER_ROW * T
        assert_near(own[2:], squared_norms(truth[2:]), tolerance)
    expected = torch.cat([g[n].double().sum(1) for n in (0, 1, 3)], 1)
    assert_near(biases[::2], expected[::2])


def test_rows_that_are_wider_than_one_run_of_a_gram(device):
    wide = 2 * numerics.GROUPED_GRAM_RUN + 75
    a, g, truths = draw(1, [(3, wide, 8), (3, 8, wide)], device)
    squares, biases = run("grouped_ghost_norms", a, g, [False, True])
    assert_near(
        squares, torch.stack(list(map(squared_norms, truths))), tensor_core_error(g[0], wide)
    )
    assert_near(biases, g[1].double().sum(1))


def test_a_gram_of_four_tiles_a_side_counts_each_pair_once(device):
    a, g, (truth,) = draw(1, [(200, 8, 8)], device)
    with recording() as launches:
        run("grouped_ghost_norms", a, g, [False])
    assert launches[0].programs == 10
    squares, biases = run("grouped_ghost_norms", a, g, [False])
    assert biases.shape == (1, 0)
    assert_near(squares[0], squared_norms(truth), 200 * MARGIN_PER_ROW)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("other", [False, True], ids=["first tiles", "other tiles"])
def test_sums(device, dtype, other):
    a, g, truths = draw(5, RAGGED, device, dtype)
    factors = torch.tensor([0.3, 0, -0.7, 0.3, 0], device=device).repeat_interleave(2)[::2]
    for own_a, own_g in zip(a, g, strict=True):
        own_a[1], own_g[4] = torch.nan, torch.inf
    with running():
        sums = grouped.grouped_clipped_sums(a, g, factors, None, other)
    assert all(total.is_contiguous() for total in sums)
    assert_sums(sums, truths, factors, 450)


def test_sums_add_to_buffers_of_any_layout_and_stay_inside_them(device):
    a, g, truths = draw(2, [(5, 16, 9)] * 3 + [(5, 13, 9)], device)
    factors, memory = torch.rand(2, device=device), torch.zeros(400, device=device)
    outs = [memory[4:148].view(9, 16), memory[201:345].view(9, 16)]
    outs += [transposed(9, 16, device=device), torch.empty(9, 13, device=device)]
    before = [out.normal_().clone() for out in outs]
    results = run("grouped_clipped_sums", a, g, factors, outs)
    assert all(result is out for result, out in zip(results, outs, strict=True))
    assert_sums([out - old for out, old in zip(outs, before, strict=True)], truths, factors)
    assert memory.count_nonzero() == 2 * 144


def test_operands_that_are_not_aligned(device):
    a = torch.randn(3, 9, 7, device=device).bfloat16().mT
    g = torch.randn(1 + 3 * 7 * 8, device=device).bfloat16()[1:].view(3, 7, 8)
    operands = [a, a[:1].expand_as(a)], [g, g[:, :1].expand_as(g)]
    truths = [loop(F.linear, (8, 9), *pair) for pair in zip(*operands, strict=True)]
    squares, _ = run("grouped_ghost_norms", *operands, [False, False])
    assert_near(squares, torch.stack(list(map(squared_norms, truths))), 7 * MARGIN_PER_ROW)
    factors = torch.rand(3, device=device)
    assert_sums(run("grouped_clipped_sums", *operands, factors, None), truths, factors)


@pytest.mark.parametrize("live", [0, 1, 70])
def test_a_split_batch_with_any_number_of_live_samples(device, live):
    a, g, truths = draw(70, [(50, 8, 8)], device)
    factors = torch.rand(70, device=device).round(decimals=1) + 0.1
    factors[torch.randperm(70)[live:]] = 0
    with recording() as launches:
        run("grouped_clipped_sums", a, g, factors, None)
    assert [launch.programs for launch in launches if "horner.c" in launch.name] == [3]
    assert_sums(run("grouped_clipped_sums", a, g, factors, None), truths, factors, 3500)


def test_a_new_accumulator_may_start_within_a_sample(device, monkeypatch):
    monkeypatch.setattr(grouped.configs, "horner_splits", lambda *sizes: 1)
    T = numerics.TENSOR_CORE_SUM_RUN // 3 + 70
    a, g, truths = draw(3, [(T, 8, 8)], device)
    factors, out = torch.tensor([0.9, 0.01, 0.2], device=device), torch.ones(8, 8, device=device)
    run("grouped_clipped_sums", a, g, factors, [out])
    assert_sums([out - 1], truths, factors, 3 * T)


def test_each_sample_survives_factors_that_lie_far_apart(device):
    a, g, truths = draw(6, [(3, 8, 8)], device)
    sizes = 2.0 ** torch.tensor([50, 0, -50, 25, 0, 60], device=device)
    g[0] *= sizes[:, None, None]
    factors = torch.rand(6, device=device) / sizes
    assert_sums(run("grouped_clipped_sums", a, g, factors, None), truths, factors * sizes)


def test_a_whole_model_takes_four_launches():
    widths = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12
    a, g = (
        [torch.empty(128, 128, pair[side], dtype=torch.bfloat16, device="meta") for pair in widths]
        for side in range(2)
    )
    with recording() as launches:
        KERNELS["grouped_ghost_norms"].run(a, g, [True] * 48)
        KERNELS["grouped_clipped_sums"].run(a, g, torch.empty(128, device="meta"), None)
    assert len(launches) == 4


def test_fp32_layers_go_one_by_one(device):
    a, g, truths = draw(2, RAGGED[:2], device, torch.float32)
    factors = torch.rand(2, device=device)
    assert_sums(run("grouped_clipped_sums", a, g, factors, None), truths, factors)
