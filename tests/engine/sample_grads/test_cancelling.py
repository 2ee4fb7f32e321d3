"""Samples whose rows cancel are clipped exactly, in every kind of layer."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastdp
from tests.truth import Lambda, flat_grad, loop_over_losses

B = 6


LAYERS = {
    "linear": (lambda: nn.Linear(24, 20, bias=False), (3, 24)),
    "conv1d": (lambda: nn.Conv1d(8, 12, 3, bias=False), (8, 5)),
    "grouped conv2d": (lambda: nn.Conv2d(8, 12, 3, groups=2, bias=False), (8, 4, 3)),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Linear(24, 20, bias=False)), (3, 24)),
}


def siamese(layer):
    return Lambda(lambda m, a, b: (m.layer(a) - m.layer(b)).flatten(1), layer=layer)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("routes", [None, "ghost", "keep", "stream"])
@pytest.mark.parametrize("gap", [1e-2, 1e-3])
@pytest.mark.parametrize("kind", LAYERS)
def test_siamese_inputs(kind, gap, routes, schedule, backend, device, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", backend)
    make, shape = LAYERS[kind]
    model, a = siamese(make()), torch.randn(B, *shape)
    # The last sample's rows do not cancel, so both ways of adding up take part.
    gaps = torch.tensor([gap] * (B - 1) + [3.0]).view(-1, *(1,) * len(shape))
    b, direction = a + gaps * torch.randn_like(a), torch.randn(model(a, a).shape)
    truth = loop_over_losses(model, lambda m: (m(a.double(), b.double()) * direction).sum(1))
    bound = truth.norms.median().item()
    clipper = fastdp.Clipper(model.to(device), bound, routes=routes, schedule=schedule)
    clipper.backward((model(a.to(device), b.to(device)) * direction.to(device)).sum(1))
    sums = [torch.tensordot(truth.factors(bound), g, 1).flatten() for g in truth.grads.values()]
    assert (flat_grad(model) - torch.cat(sums)).norm() < 1e-3 * torch.cat(sums).norm()
    torch.testing.assert_close(clipper.norms.cpu().double(), truth.norms, rtol=1e-3, atol=0)
