"""Rows that are not one sample's own are refused, and nothing is written."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastdp
from fastdp import FastDPError
from fastdp._engine.rows.group_testing import halves
from tests.truth import Lambda, assert_matches_loop, mlp, wavy_losses


def assert_refused(model, clipper, losses, match):
    model.zero_grad()
    with pytest.raises(FastDPError, match=match):
        clipper.backward(losses)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("samples", [2, 3, 6, 7, 100, 257])
def test_every_pair_of_samples_is_told_apart(samples):
    on = halves(samples).float()
    assert torch.equal(on.T @ (1 - on) > 0, ~torch.eye(samples, dtype=torch.bool))


def one_pair_mixed(h):
    return torch.cat([h[:-2], h[-2:-1] + 1e-6 * h[-1:], h[-1:]])


NOT_ITS_OWN = {
    "reordered": lambda m, x: m.layer(x.flip(0)).flip(0),
    "a second tower, rolled": lambda m, x: m.layer(x) * m.layer(x.sin()).roll(1, 0),
    "batch mean": lambda m, x: m.layer(x) - m.layer(x).mean(0),
    "batch mean as a table": lambda m, x: x + m.layer(x.mean(0, keepdim=True)),
    "batch mean as a weight": lambda m, x: x @ (m.layer.weight * x.mean((0, 1))),
    "first sample as a table": lambda m, x: x + m.layer(x[0]),
    "one pair, faintly": lambda m, x: one_pair_mixed(m.layer(x)),
}


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("rows", [6, 4], ids=["B == T", "B != T"])
@pytest.mark.parametrize("case", NOT_ITS_OWN)
def test_refused_by_name(case, rows, schedule):
    model = Lambda(NOT_ITS_OWN[case], layer=nn.Linear(3, 3))
    clipper = fastdp.Clipper(model, 1.0, schedule=schedule)
    for _ in range(2):
        losses = wavy_losses(model, torch.randn(6, rows, 3))
        assert_refused(model, clipper, losses, r"'layer\.\w+'.*mixes samples")


def test_functional_batch_norm_is_refused_even_ahead_of_the_first_layer():
    model = Lambda(
        lambda m, x: m.layer(F.batch_norm(x, None, None, training=True)), layer=mlp(3, 3)
    )
    fastdp.Clipper(model, 1.0)
    with pytest.raises(FastDPError, match="BatchNorm"):
        model(torch.randn(4, 3))


def contrastive(model, x):
    z = model(x)
    return F.cross_entropy(z @ z.T, torch.arange(len(x)), reduction="none")


@pytest.mark.parametrize(
    ("give", "take"),
    [
        (torch.Tensor.numpy, torch.from_numpy),
        (torch.Tensor.tolist, torch.tensor),
        (lambda x: lambda: x, lambda source: source()),
    ],
    ids=["array", "list", "closure"],
)
def test_mixing_is_refused_however_the_batch_arrives(give, take):
    model = Lambda(lambda m, x: contrastive(m.layer, take(x)), layer=mlp(3, 4))
    clipper = fastdp.Clipper(model, 1.0)
    assert_refused(model, clipper, model(give(torch.randn(5, 3))), "mixes samples")


def test_a_loss_that_turns_contrastive_later_is_probed_again():
    model, x = mlp(3, 4), torch.randn(5, 3)
    clipper = assert_matches_loop(model, [x])
    assert_refused(model, clipper, contrastive(model, x), "contrastive")


def test_a_small_batch_proves_nothing_about_a_large_one():
    model = Lambda(lambda m, x: m.layer(x).roll(2, 0), layer=nn.Linear(3, 3))
    clipper = fastdp.Clipper(model, 1.0)
    for samples in (1, 2):
        clipper.backward(wavy_losses(model, torch.randn(samples, 3)))
    assert_refused(model, clipper, wavy_losses(model, torch.randn(8, 3)), "mixes samples")


def test_a_site_without_gradient_stays_unproven():
    def forward(m, x):
        return m.main(x) + m.gate * m.down(x).mean(0)

    model, x = Lambda(forward, main=mlp(3, 3), down=mlp(3, 3), gate=0.0), torch.randn(4, 4, 3)
    clipper = assert_matches_loop(model, [x])
    model.gate = 1.0
    assert_refused(model, clipper, wavy_losses(model, x), "down.0")


def test_mixing_behind_a_zero_weight_is_found_once_it_trains():
    def forward(m, x):
        hidden = m.first(x)
        return hidden + m.up(hidden.roll(1, 0))

    model, x = Lambda(forward, first=mlp(3, 3), up=nn.Linear(3, 3)), torch.randn(4, 3)
    nn.init.zeros_(model.up.weight)
    clipper = fastdp.Clipper(model, 1.0)
    clipper.backward(wavy_losses(model, x))
    nn.init.normal_(model.up.weight)
    assert_refused(model, clipper, wavy_losses(model, x), "mixes samples")


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("repeats", [True, False])
def test_every_pass_must_see_the_same_gradients(repeats, schedule):
    def forward(m, x):
        return checkpoint(m.body, x, use_reentrant=False, preserve_rng_state=repeats)

    model = Lambda(forward, body=nn.Sequential(mlp(3, 30), nn.Dropout(), mlp(30, 2)))
    clipper = fastdp.Clipper(model, 1.0, schedule=schedule)
    losses = wavy_losses(model, torch.randn(6, 3))
    if repeats:
        clipper.backward(losses)
        assert clipper.norms.all()
    else:
        assert_refused(model, clipper, losses, "preserve_rng_state")


class OverwritesWhatItSaved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin().sum(1)

    @staticmethod
    def backward(ctx, grad):
        return ctx.slope.mul_(grad[:, None]).clone()


def test_a_backward_that_the_probe_would_spoil_is_refused():
    model = mlp(3, 4)
    clipper = fastdp.Clipper(model, 1.0)
    losses = OverwritesWhatItSaved.apply(model(torch.randn(6, 3)))
    assert_refused(model, clipper, losses, "overwrites what it saved")


def test_the_same_function_along_another_axis_is_probed_again():
    model = Lambda(lambda m, x: m.layer(x).softmax(m.axis), layer=mlp(3, 4), axis=1)
    x = torch.randn(4, 3)
    clipper, model.axis = assert_matches_loop(model, [x]), 0
    assert_refused(model, clipper, wavy_losses(model, x), "mixes samples")


def test_a_trainable_tensor_as_long_as_the_batch_is_not_taken_for_an_input():
    model, scale = mlp(4, 2), torch.ones(4, requires_grad=True)
    clipper = fastdp.Clipper(model, 1.0)
    assert_refused(model, clipper, wavy_losses(model, scale * torch.randn(4, 4)), "not a parameter")
    assert scale.grad is None


def test_a_first_batch_of_nothing_but_nan_shows_in_the_norms():
    model = mlp(3, 4, 2)
    clipper = fastdp.Clipper(model, 1.0)
    clipper.backward(wavy_losses(model, torch.full((4, 3), torch.nan)))
    assert clipper.norms.isnan().all()
    assert not any(parameter.grad.any() for parameter in model.parameters())
