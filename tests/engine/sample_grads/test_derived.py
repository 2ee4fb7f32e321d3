"""Weights that are computed from parameters: masks, weight norm and the like."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.checkpoint import checkpoint

import fastdp
from fastdp import FastDPError
from tests.truth import (
    Lambda,
    assert_matches_at_sizes,
    assert_sums,
    loop,
    mlp,
    routes_of,
    wavy_losses,
)


def sequences(samples, length):
    return [torch.randn(samples, length, 3)]


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores):
        return (scores > 0).to(scores)

    @staticmethod
    def backward(ctx, grad):
        return grad


class Clamped(StraightThrough):
    """Its backward is not linear, so it must see one sample at a time."""

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.05, 0.05)


class Mask(nn.Module):
    def __init__(self, shape, gate):
        super().__init__()
        self.scores, self.gate = nn.Parameter(torch.randn(shape)), gate

    def forward(self, weight):
        return self.gate(self.scores) * weight


def masked(model, gate=torch.sigmoid, shape=lambda weight: weight.shape, frozen=True):
    model.requires_grad_(not frozen)
    for layer in list(model.modules()):
        if isinstance(layer, nn.Linear | nn.Conv1d):
            parametrize.register_parametrization(layer, "weight", Mask(shape(layer.weight), gate))
    return model


GATES = {
    "sigmoid": (torch.sigmoid, "stream"),
    "hard concrete": (lambda s: (1.2 * s.sigmoid() - 0.1).clamp(0, 1), "stream"),
    "straight through": (StraightThrough.apply, "stream"),
    "softmax": (lambda s: s.softmax(-1), "slow"),
    "divided by the largest": (lambda s: s / s.abs().max(), "slow"),
    "flipped": (lambda s: s.flip(0), "slow"),
    "clamped gradient": (Clamped.apply, "slow"),
}


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("gate", GATES)
def test_a_mask_over_frozen_weights(gate, schedule):
    model = masked(mlp(3, 5, 2), GATES[gate][0])
    clipper = assert_matches_at_sizes(model, sequences, schedule=schedule)
    assert set(routes_of(clipper).values()) == {GATES[gate][1]}


def convolutional():
    return Lambda(lambda m, x: m.conv(x.mT), conv=nn.Conv1d(3, 4, 3, padding=1))


def called_twice(m, x):
    return m.body(m.body(x).tanh())


def cached_twice(m, x):
    with parametrize.cached():
        return called_twice(m, x)


def pruned():
    model = mlp(3, 5, 2)
    prune.random_unstructured(model[0], "weight", 0.5)
    # The loop's copy cannot take a weight that has a graph. It is computed anew in each forward.
    model[0].register_forward_hook(lambda layer, *_: setattr(layer, "weight", None))
    model[0].weight = None
    return model


DERIVED = {
    "mask and weights both trained": lambda: masked(mlp(3, 5, 2), frozen=False),
    "mask over rows": lambda: masked(mlp(3, 5, 2), shape=lambda w: (len(w), 1)),
    "one gate for a layer": lambda: masked(mlp(3, 5, 2), shape=lambda w: (), frozen=False),
    "masked convolution": lambda: masked(convolutional()),
    "masked, called twice": lambda: Lambda(called_twice, body=masked(mlp(3, 3))),
    "masked, cached": lambda: Lambda(cached_twice, body=masked(mlp(3, 3))),
    "masked, checkpointed": lambda: Lambda(
        lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=masked(mlp(3, 5, 2))
    ),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(3, 4)),
    "weight norm of a convolution": lambda: Lambda(
        lambda m, x: m.conv(x.mT), conv=parametrizations.weight_norm(nn.Conv1d(3, 4, 2))
    ),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(3, 4)).eval(),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(3, 3)),
    "pruned": pruned,
}


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("case", DERIVED)
def test_derived_weights_match_the_loop(case, schedule):
    assert_matches_at_sizes(DERIVED[case](), sequences, schedule=schedule)


def test_a_layer_that_is_masked_after_some_plain_steps():
    model, (x,) = mlp(3, 5, 2), sequences(4, 2)
    clipper = fastdp.Clipper(model, 0.1)
    clipper.backward(wavy_losses(model, x))
    model.zero_grad()
    masked(model)
    with pytest.raises(FastDPError, match="run the step again"):
        clipper.backward(wavy_losses(model, x))
    clipper.backward(wavy_losses(model, x))
    assert_sums(model, loop(model, [x]), 0.1)


def through_masks(m, x, gate=torch.sigmoid):
    weights = {
        f"{i}.weight": m.net[i].weight * gate(s) for i, s in zip((0, 2), m.scores, strict=True)
    }
    return torch.func.functional_call(m.net, weights, x)


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_masks_that_are_held_outside_the_model(kind, schedule):
    net = mlp(3, 5, 2).requires_grad_(False)
    scores = [kind(torch.randn_like(net[i].weight)) for i in (0, 2)]
    # The loop needs a module that holds everything.
    whole = Lambda(
        through_masks, net=net, scores=nn.ParameterList(s.detach().clone() for s in scores)
    )
    outside = Lambda(through_masks, net=net, scores=None)
    vars(outside)["scores"] = scores
    clipper = fastdp.Clipper(net, 0.05, schedule=schedule, extra_parameters=scores)
    for size in [(4, 4), (5, 2), (3, 3)]:
        (x,) = sequences(*size)
        clipper.backward(wavy_losses(outside, x))
        for held, score in zip(whole.scores, scores, strict=True):
            held.grad, score.grad = score.grad, None
        assert_sums(whole, loop(whole, [x]), 0.05)
    assert routes_of(clipper) == {f"extra_parameters[{i}]": "stream" for i in (0, 1)}


def test_a_reduction_in_a_mask_that_no_interception_sees():
    net = mlp(3, 5, 2).requires_grad_(False)
    scores = nn.ParameterList(torch.randn_like(net[i].weight) for i in (0, 2))
    model = Lambda(None, net=net, scores=scores)
    assert_matches_at_sizes(
        model,
        sequences,
        losses_fn=lambda m, x: through_masks(m, x, lambda s: s - s.min()).sin().sum((1, 2)),
    )


def test_spectral_norm_in_training():
    layer, (x,) = (
        parametrizations.spectral_norm(nn.Linear(3, 4), n_power_iterations=50),
        sequences(4, 2),
    )
    truth = loop(layer, [x])
    fastdp.Clipper(layer, 1.0).backward(wavy_losses(layer, x))
    assert_sums(layer, truth, 1.0)


def test_a_mask_that_the_clipper_was_not_given_is_refused():
    net = mlp(3, 4, 4).requires_grad_(False)
    outside = Lambda(through_masks, net=net, scores=None)
    vars(outside)["scores"] = [torch.randn_like(net[i].weight, requires_grad=True) for i in (0, 2)]
    clipper = fastdp.Clipper(net, 1.0)
    with pytest.raises(FastDPError, match="extra_parameters"):
        clipper.backward(wavy_losses(outside, *sequences(4, 2)))
    assert all(score.grad is None for score in outside.scores)


@pytest.mark.parametrize(
    ("extras", "error"),
    [
        (torch.ones(2, requires_grad=True), TypeError),
        ([torch.ones(2).long()], TypeError),
        ({"mask": torch.ones(2, requires_grad=True).exp()}, ValueError),
    ],
)
def test_bad_extra_parameters(extras, error):
    with pytest.raises(error, match=r"xtra.parameter"):
        fastdp.Clipper(mlp(3, 2), 1.0, extra_parameters=extras)
