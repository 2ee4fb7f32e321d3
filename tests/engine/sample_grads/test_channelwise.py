"""Weights that are normalised by output channel stay factored, and look-alikes stay exact."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import fastdp
from fastdp._engine.sample_grads import channelwise
from tests.truth import (
    Lambda,
    assert_matches_loop,
    flat_grad,
    loop,
    randomised,
    routes_of,
    wavy_losses,
)


def by_channel(values, like):
    return values.view(-1, *[1] * (like.dim() - 1))


def standardised(v, gain):
    variance, mean = torch.var_mean(v, list(range(1, v.dim())), keepdim=True)
    return (v - mean) * (variance + 1e-4).rsqrt() * by_channel(gain, v)


FAST = {
    "standardised": standardised,
    "by batch norm": lambda v, gain: F.batch_norm(
        v.reshape(1, len(v), -1), None, None, gain, training=True
    ).view_as(v),
    "normalised": lambda v, gain: F.normalize(v.flatten(1)).view_as(v) * by_channel(gain, v),
    "a gain of zero": lambda v, gain: standardised(v, gain - gain.detach()),
    "centred": lambda v, gain: v - by_channel(v.flatten(1).mean(1) * gain, v),
}
LOOK_ALIKES = {
    "one norm for all": lambda v, gain: v / v.norm() * by_channel(gain, v),
    "by input channel": lambda v, gain: F.normalize(v, dim=0) * by_channel(gain, v),
    "another norm": lambda v, gain: v / by_channel(v.flatten(1).abs().sum(1) * gain, v),
    "faintly coupled": lambda v, gain: standardised(v, gain) + 1e-3 * v.roll(1, 0),
    "coupled gains": lambda v, gain: standardised(v, gain.softmax(0)),
}
LAYERS = {
    "linear": ((24, 20), (4, 3, 20), F.linear),
    "long linear": ((5, 6), (4, 30, 6), F.linear),
    "conv": ((16, 12, 3, 3), (4, 12, 3, 4), lambda x, w: F.conv2d(x, w, padding=1, stride=2)),
    "large image": ((4, 3, 3), (4, 3, 40), F.conv1d),
    "groups": ((32, 8, 2), (4, 16, 3), lambda x, w: F.conv1d(x, w, groups=2)),
    "transposed": ((16, 12, 3), (4, 16, 2), F.conv_transpose1d),
    "two images each": (
        (16, 12, 3),
        (4, 2, 12, 4),
        lambda x, w: F.conv1d(x.flatten(0, 1), w).unflatten(0, (-1, 2)),
    ),
}


def model_of(derive, layer):
    shape, _, apply = LAYERS[layer]
    v, gain = nn.Parameter(torch.randn(shape) + 0.5), nn.Parameter(torch.rand(shape[0]) * 0.1 + 0.1)
    return Lambda(lambda m, x: apply(x, derive(m.v, m.gain)), v=v, gain=gain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("case", FAST)
def test_matches_the_loop_without_the_slow_rule(case, layer, dtype):
    model, x = model_of(FAST[case], layer).to(dtype), torch.randn(LAYERS[layer][1], dtype=dtype)
    routes = routes_of(
        assert_matches_loop(model, [x], schedule="two_pass" if "a" in case else "one_pass")
    )
    assert routes == {
        "v": "keep" if layer.startswith(("long", "large")) else "ghost",
        "gain": "keep",
    }


@pytest.mark.parametrize("case", LOOK_ALIKES)
def test_a_chain_of_another_form_matches_the_loop(case):
    clipper = assert_matches_loop(model_of(LOOK_ALIKES[case], "linear"), [torch.randn(4, 3, 20)])
    assert routes_of(clipper)["v"] == "slow"


def test_a_weight_that_is_the_test_gradient_takes_the_slow_rule():
    torch.manual_seed(channelwise._SEED)
    clipper = assert_matches_loop(model_of(standardised, "linear"), [torch.randn(4, 3, 20)])
    assert routes_of(clipper)["v"] == "slow"


def test_torchs_weight_norm():
    model = randomised(weight_norm(nn.Conv1d(12, 16, 3)))
    routes = routes_of(assert_matches_loop(model, [torch.randn(4, 12, 5)]))
    assert routes["parametrizations.weight.original1"] == "ghost"


@pytest.mark.parametrize("offset", [1e1, 1e2, 1e3, 1e4])
@pytest.mark.parametrize("layer", ["linear", "groups"])
def test_the_bound_holds_when_the_projection_removes_nearly_all(layer, offset):
    model = model_of(standardised, layer)
    model.gain.requires_grad_(False)
    clipper = fastdp.Clipper(model, 1e-3)
    for _ in range(10):
        model.zero_grad()
        clipper.backward(wavy_losses(model, offset + torch.randn(1, *LAYERS[layer][1][1:])))
        assert flat_grad(model).norm() <= 1.0001e-3


@pytest.mark.parametrize("offset", [1e2, 1e3, 1e4])
def test_no_norm_is_too_small_when_the_projection_removes_nearly_all(offset):
    def losses(model, x):
        return model(x).sum((1, 2))

    v = nn.Parameter(torch.randn(8, 1000))
    model = Lambda(lambda m, x: F.linear(x, m.v - m.v.mean(1, keepdim=True)), v=v)
    x = offset * torch.rand(64, 1, 1) + torch.randn(64, 1, 1000)
    truth, clipper = loop(model, [x], losses), fastdp.Clipper(model, 1.0)
    clipper.backward(losses(model, x))
    assert routes_of(clipper) == {"v": "ghost"}
    assert (clipper.norms >= truth.norms * (1 - 1e-5)).all()
