"""Norms and sums of kept gradients against float64."""

import pytest
import torch

from fastdp.kernels.triton.configs import LARGE_KEPT
from fastdp.kernels.triton.launch import recording
from tests.kernels.triton.support import assert_near, run, squared_norms, transposed


def gradients(B, dtype, device):
    def new(*shape):
        return torch.randn(shape, device=device).to(dtype)

    return [new(B), new(B, 3, 50), new(5, B).T, new(B, 2, 131)[:, 1], new(B, 1).expand(B, 4)]


@pytest.mark.parametrize("size", [128, 16_400], ids=["one piece each", "several pieces"])
def test_norms(device, dtype, size):
    grads = gradients(2, dtype, device)
    grads.insert(2, torch.randn(2, size, device=device).to(dtype))
    grads[2][0, -1] = float("nan")
    truth = torch.stack([squared_norms(grad) for grad in grads])
    squares = run("kept_norms", grads)
    torch.testing.assert_close(squares, truth.float(), rtol=1e-6, atol=0, equal_nan=True)


def test_sums(device, dtype):
    grads, factors = gradients(19, dtype, device), torch.rand(38, device=device)[::2]
    factors[17] = 0
    truths = [torch.tensordot(factors.double(), grad.double(), 1) for grad in grads]
    grads[1][17], grads[2][17] = float("nan"), float("inf")
    for total, truth in zip(run("kept_clipped_sums", grads, factors, None), truths, strict=True):
        assert_near(total, truth)
    outs = [torch.randn(truth.shape, device=device) for truth in truths]
    outs[1] = transposed(3, 50, device=device)
    truths = [truth + out for truth, out in zip(truths, outs, strict=True)]
    run("kept_clipped_sums", grads, factors, outs)
    for out, truth in zip(outs, truths, strict=True):
        assert_near(out, truth)


def test_sums_stay_inside_their_buffers(device):
    buffer, ones = torch.zeros(200, device=device), torch.ones(2, 300, device=device)
    run("kept_clipped_sums", [ones[:, :130]], ones[0, :2], [buffer[3:133]])
    assert buffer.tolist() == [0] * 3 + [2] * 130 + [0] * 67


def test_aligned_rows_take_wide_loads_up_to_their_last_value(device):
    large = torch.randn(3, LARGE_KEPT + 24, device=device).bfloat16()
    grads, factors = [large, large[:, :4099], large[:, 8:48]], torch.rand(3, device=device)
    with recording() as launches:
        run("kept_norms", grads)
    assert launches[0].options["ALIGNED"]
    assert_near(run("kept_norms", grads), torch.stack(list(map(squared_norms, grads))))
    for total, grad in zip(run("kept_clipped_sums", grads, factors, None), grads, strict=True):
        assert_near(total, factors.double() @ grad.double())


@pytest.mark.parametrize("shape", [(5, 8, 3, 3), (3, 5, 2), (2, 3, 2, 1, 4)], ids=str)
def test_channels_last_gradients_reach_a_sum_of_any_layout(device, shape):
    grad = torch.randn(4, shape[0], *shape[2:], shape[1], device=device).bfloat16().movedim(-1, 2)
    factors = torch.rand(4, device=device)
    truth = torch.tensordot(factors.double(), grad.double(), 1)
    (total,) = run("kept_clipped_sums", [grad], factors, None)
    assert total.is_contiguous()
    assert_near(total, truth)
    outs = [total, grad[0].float(), transposed(*shape, device=device)]
    truths = [truth + out for out in outs]
    run("kept_clipped_sums", [grad] * 3, factors, outs)
    for out, truth in zip(outs, truths, strict=True):
        assert_near(out, truth)


def test_clip_factors(device):
    squares = torch.rand(70, 45, device=device).T / 20
    factors, norms = run("clip_factors", squares, 1.05)
    truth = squares.double().sum(0).sqrt()
    assert 0 < (factors == 1).sum() < 70
    assert_near(norms, truth)
    assert_near(factors, (1.05 / truth).clamp(max=1))


def test_clip_factors_at_the_edges(device):
    parts = [[0, torch.inf, torch.nan, 3e38, -1], [0, 1, 1, 3e38, 0]]
    assert run("clip_factors", torch.tensor(parts, device=device), 2.0)[0].tolist() == [
        1,
        0,
        0,
        0,
        0,
    ]
    # A subnormal factor may have been rounded far up, and squares of zero may have underflowed.
    factors, _ = run("clip_factors", torch.tensor([[1e30, 0]], device=device), 1e-25)
    assert factors[0] == 0 and 0 < factors[1] < 1e-10
