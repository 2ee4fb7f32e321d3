"""Norms and sums of kept gradients against float64."""

import pytest
import torch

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
