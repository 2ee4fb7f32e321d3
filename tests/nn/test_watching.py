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


def stashing(function):
    """A frozen trunk that keeps features, and a head that `function` applies to them later."""
    trunk = frozen(lambda m, x: setattr(m, "features", m.layer(x)) or x.tanh())
    parts = {"trunk": trunk, "head": nn.Linear(3, 3), "scale": scale()}
    model = Lambda(lambda m, x: m.trunk(x) * m.scale, **parts)
    clipper = fastdp.Clipper(model, 1.0)
    step(model, clipper)
    model.function = lambda m, x: m.trunk(x) * m.scale + function(m, m.trunk.features)
    model.zero_grad()
    return model, clipper


def by_way_of_a_constant(m, h):
    copy = torch.zeros(h.shape, dtype=h.dtype)
    copy[:].copy_(h)
    return m.head(copy)


USES = [lambda m, h: m.head(h), lambda m, h: m.scale * h, by_way_of_a_constant]


@pytest.mark.parametrize("use", USES)
def test_features_that_leave_a_quiet_module_later_cannot_mix_unseen(use):
    model, clipper = stashing(lambda m, h: use(m, h).mean(0))
    for cause in ("run the step again", "mixes samples", "mixes samples"):
        with pytest.raises(FastDPError, match=cause):
            clipper.backward(wavy_losses(model, torch.randn(4, 5, 3)))
    assert all(parameter.grad is None for parameter in model.parameters())
    model, clipper = stashing(use)
    with pytest.raises(FastDPError, match="run the step again"):
        model(torch.randn(4, 5, 3))
    for _ in range(3):
        step(model, clipper)


def normalised(h, training):
    return F.batch_norm(h, torch.zeros(5).to(h), torch.ones(5).to(h), training=training)


@pytest.mark.parametrize("has_loose", [True, False])
def test_a_model_is_watched_again_when_it_is_first_put_in_training(has_loose):
    stem = Lambda(lambda m, h: m.layer(normalised(h, True) if m.training else h), layer=mlp(3, 3))
    model = Lambda(lambda m, x: m.stem(x) * m.scale, stem=stem, scale=scale() if has_loose else 1)
    clipper = fastdp.Clipper(model.eval(), 1.0)
    step(model, clipper)
    with pytest.raises(FastDPError, match="statistics of the batch"):
        model.train()(torch.randn(4, 5, 3))


def test_a_module_with_a_functional_batch_norm_stays_watched():
    from_batch = [False]
    model = stack({}, lambda m, h: m.layer(normalised(h, from_batch[0])))
    step(model, fastdp.Clipper(model, 1.0))
    from_batch[0] = True
    with pytest.raises(FastDPError, match="statistics of the batch"):
        model(torch.randn(4, 5, 3))


def test_what_a_frozen_child_is_given_does_not_become_data():
    model = stack({}, lambda m, h: m.layer(h + m.positions(m.grid)))
    model.plain.positions = frozen(lambda m, grid: m.layer(grid))
    model.plain.register_buffer("grid", torch.randn(5, 3))
    model.late = nn.Linear(3, 3)
    model.function = lambda m, x: m.plain(x + m.shift) * m.late(m.plain.grid)
    clipper = fastdp.Clipper(model, 1.0)
    for _ in range(4):
        step(model, clipper)


def test_a_table_that_a_quiet_module_begins_to_use_is_refused_with_the_way_out():
    model = stack({})
    model.plain.table = nn.Embedding(5, 3)
    clipper = fastdp.Clipper(model, 1.0)
    step(model, clipper)
    model.plain.function = lambda m, h: m.layer(h + m.table(torch.arange(5)))
    with pytest.raises(FastDPError, match="run the step again"):
        step(model, clipper)
    for _ in range(3):
        step(model, clipper)


def test_unfreezing_is_noticed_in_a_module_that_is_called_directly():
    model = stack({}, lambda m, h: m.layer(h * m.rare))
    model.plain.rare = scale().requires_grad_(False)
    clipper = fastdp.Clipper(model, 1.0)
    step(model, clipper)
    model.plain.rare.requires_grad_(True)
    step(model.plain, clipper)


def test_a_watched_module_may_begin_to_use_a_weight_on_constants():
    model = stack({})
    model.register_buffer("mask", torch.tensor([1.0, 0.0, 1.0]))
    clipper = fastdp.Clipper(model, 1.0)
    step(model, clipper)
    model.function = lambda m, x: m.plain(x) + m.shift * (1 - m.mask) * torch.arange(3)
    step(model, clipper)
