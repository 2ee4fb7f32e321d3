"""Interception stays on where it is needed, and nowhere else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastdp
from fastdp import FastDPError
from tests.truth import Lambda, assert_sums, loop, mlp, randomised, routes_of, wavy_losses


def is_watched():
    return torch._C._len_torch_function_stack() > 0


def step(model, clipper):
    x = torch.randn(4, 5, 3)
    model.zero_grad()
    clipper.backward(wavy_losses(model, x))
    assert not is_watched()
    assert_sums(model, loop(model, [x]), 1.0)


def noting(seen, name, function, **parts):
    """A module that notes under `name` whether its own code was intercepted in training."""

    def forward(m, *inputs):
        if len(inputs[0]) > 1:
            seen[name] = is_watched()
        return function(m, *inputs)

    return Lambda(forward, **parts)


def scale():
    return nn.Parameter(torch.ones(3))


def stack(seen, body=lambda m, h: m.layer(h).tanh()):
    """A loose weight, a block of DP layers, and a block with a loose weight in a child."""
    norm = noting(seen, "norm", lambda m, h: h * m.scale, scale=scale())
    mixer = noting(seen, "mixer", lambda m, h: m.layer(h), layer=mlp(3, 3))
    parts = {
        "plain": noting(seen, "plain", body, layer=nn.Linear(3, 3)),
        "normed": noting(seen, "normed", lambda m, h: m.mixer(m.norm(h)), norm=norm, mixer=mixer),
    }
    model = noting(
        seen, "model", lambda m, x: m.normed(m.plain(x + m.shift)), shift=scale(), **parts
    )
    return randomised(model)


def test_quiet_modules_are_left_out_from_the_second_step_on():
    model = stack(seen := {})
    clipper = fastdp.Clipper(model, 1.0)
    step(model, clipper)
    assert all(seen.values())
    for _ in range(2):
        step(model, clipper)
        assert {name for name in seen if seen[name]} == {"model", "normed", "norm"}


def test_a_quiet_module_that_begins_to_use_a_weight_is_refused_in_that_step():
    model = stack(seen := {})
    clipper = fastdp.Clipper(model, 1.0)
    step(model, clipper)
    model.plain.function = lambda m, h: F.linear(m.layer(h), m.layer.weight)
    model.zero_grad()
    with pytest.raises(FastDPError, match=r"plain\.layer\.weight.*run the step again"):
        clipper.backward(wavy_losses(model, torch.randn(4, 5, 3)))
    assert all(parameter.grad is None for parameter in model.parameters())
    for _ in range(3):
        step(model, clipper)
    assert not seen["mixer"]


def test_a_quiet_module_that_is_given_a_weight_is_watched():
    model = stack({}, lambda m, h, extra=0: m.layer(h + extra))
    clipper = fastdp.Clipper(model, 1.0)
    step(model, clipper)
    model.function = lambda m, x: m.normed(m.plain(x, 2 * m.shift))
    for _ in range(2):
        step(model, clipper)


def test_a_table_that_is_unfrozen_later_is_followed():
    table = nn.Embedding(5, 3).requires_grad_(False)
    model = stack({}, lambda m, h: m.layer(h + m.table(torch.arange(5))))
    model.plain.table = table
    clipper = fastdp.Clipper(model, 1.0)
    for trains in (False, False, True, True):
        table.requires_grad_(trains)
        step(model, clipper)


def test_a_parameter_that_is_used_only_at_times_keeps_its_module_watched():
    uses = [False]
    model = stack({}, lambda m, h: m.layer(h * m.rare if uses[0] else h))
    model.plain.rare = scale()
    clipper = fastdp.Clipper(model, 1.0)
    for uses[0] in (False, False, True):
        step(model, clipper)


def frozen(function):
    return Lambda(function, layer=nn.Linear(3, 3).requires_grad_(False))


def through_an_attribute(m, x):
    m.trunk(x)
    return m.trunk.features


def through_a_buffer(m, x):
    m.trunk(x, features := torch.zeros(x.shape, dtype=x.dtype))
    return features


# Frozen features have no graph, so only their marks tell that they are data.
WAYS_OUT = {
    "returned": (lambda m, x: m.trunk(x), lambda m, x: m.layer(x)),
    "in an attribute": (through_an_attribute, lambda m, x: setattr(m, "features", m.layer(x))),
    "in a buffer": (through_a_buffer, lambda m, x, out: out[:].copy_(m.layer(x)).sum()),
}


@pytest.mark.parametrize("case", WAYS_OUT)
def test_frozen_features_stay_data(case):
    features, trunk = WAYS_OUT[case]
    parts = {"trunk": frozen(trunk), "head": nn.Linear(3, 3), "scale": scale()}
    model = Lambda(lambda m, x: m.head(features(m, x)) * m.scale, **parts)
    clipper = fastdp.Clipper(model, 1.0)
    step(model, clipper)
    first = routes_of(clipper)
    for _ in range(2):
        step(model, clipper)
        assert routes_of(clipper) == first


def test_a_constant_that_a_module_returns_stays_a_constant():
    positions = frozen(lambda m, x: m.layer(torch.ones(x.shape[1:], dtype=x.dtype).cumsum(0)))
    model = Lambda(lambda m, x: x * m.head(m.positions(x)), positions=positions, head=mlp(3, 3))
    clipper = fastdp.Clipper(model, 1.0)
    for _ in range(3):
        step(model, clipper)


@pytest.mark.parametrize("inside", ["plain", "normed"])
def test_checkpoints(inside):
    model = stack({})

    def run(m, name, h):
        block = getattr(m, name)
        return checkpoint(block, h, use_reentrant=False) if name == inside else block(h)

    model.function = lambda m, x: run(m, "normed", run(m, "plain", x + m.shift))
    clipper = fastdp.Clipper(model, 1.0)
    for _ in range(3):
        step(model, clipper)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_a_quiet_module_leaves_nothing_behind(error):
    def fails(m, h):
        raise error

    model = stack({})
    clipper, working = fastdp.Clipper(model, 1.0), model.plain.function
    step(model, clipper)
    model.plain.function = fails
    with pytest.raises(error):
        model(torch.randn(4, 5, 3))
    assert not is_watched()
    model.plain.function = working
    step(model, clipper)


def test_removing_the_clipper_takes_every_hook_off():
    model = stack({})
    clipper = fastdp.Clipper(model, 1.0)
    step(model, clipper)
    clipper.remove()
    assert not any(one._forward_hooks or one._forward_pre_hooks for one in model.modules())
