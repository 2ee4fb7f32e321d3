"""The list kernels with factors of its own for each entry, as per-layer clipping has them."""

import pytest
import torch

from fastdp import ops
from fastdp.ops import backends, formed, grouped, kept
from fastdp.ops._tuning.tuner import Tuner

B, LAYERS = 5, [(3, 16, 8), (1, 9, 24), (12, 8, 5), (3, 16, 8)]
pytestmark = pytest.mark.filterwarnings("error:fastdp dropped", "ignore:invalid value")


@pytest.fixture(params=[*backends.BACKENDS, "tuned"], autouse=True)
def _backend(request, device, monkeypatch):
    backend = "triton" if request.param == "tuned" else request.param
    if reason := backends.package(backend).why_missing(device):
        pytest.skip(reason)
    if request.param == "tuned":
        monkeypatch.setattr(backends, "TUNED_DEVICES", (device,))
        monkeypatch.setattr(backends, "tuner", Tuner(lambda: 0.0))
    else:
        monkeypatch.setenv("FASTDP_BACKEND", backend)


def draw(device, dtype):
    """Sample n is NaN in layer n, where its factor is zero. Also returns the true sums."""
    a = [torch.randn(B, T, d, device=device).to(dtype) for T, d, _ in LAYERS]
    g = [torch.randn(B, T, p, device=device).to(dtype) for T, _, p in LAYERS]
    factors = torch.rand(B, len(LAYERS), device=device).fill_diagonal_(0)
    grads = [y.double().mT @ x.double() for x, y in zip(a, g, strict=True)]
    truths = [
        torch.tensordot(own, one, 1) for own, one in zip(factors.T.double(), grads, strict=True)
    ]
    for n, rows in enumerate(g):
        rows[n] = grads[n][n] = torch.nan
    return a, g, grads, factors, truths


def assert_close(sums, truths, start=0):
    for total, truth in zip(sums, truths, strict=True):
        torch.testing.assert_close(total.double(), truth + start, rtol=0, atol=2e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers(device, dtype):
    a, g, _, factors, truths = draw(device, dtype)
    assert_close(grouped.clipped_sums(a, g, factors, None), truths)
    for add in grouped.clipped_sums, formed.grouped_formed:
        outs = [torch.ones_like(truth, dtype=torch.float32) for truth in truths]
        add(a, g, factors, outs)
        assert_close(outs, truths, 1)


def test_kept_gradients(device):
    _, _, grads, factors, truths = draw(device, torch.float32)
    grads = [grad.float() for grad in grads]
    assert_close(kept.clipped_sums(grads, factors, None), truths)
    outs = [torch.ones_like(grad[0]) for grad in grads]
    assert_close(kept.clipped_sums(grads, factors.T.contiguous().T, outs), truths, 1)


def test_the_public_ops_take_one_factor_for_each_sample(device):
    a, g, _, factors, _ = draw(device, torch.float32)
    with pytest.raises(ValueError, match=r"factors must have shape \[B\]"):
        ops.grouped_clipped_sums(a, g, factors)
    with pytest.raises(ValueError, match=r"factors must have shape \[5, 4\]"):
        grouped.clipped_sums(a, g, factors[:, 1:], None)
