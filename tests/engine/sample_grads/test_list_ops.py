"""The engine's routes for tensor cores, taken in float64 so that no rounding hides a mistake."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from fastdp.losses import fused_cross_entropy
from fastdp.ops import backends
from tests.truth import (
    TOLERANCE,
    Lambda,
    assert_matches_at_sizes,
    assert_sums,
    every_layer,
    loop,
    mlp,
    routes_of,
    wavy_losses,
)


@pytest.fixture(autouse=True)
def _float64_takes_the_routes_for_tensor_cores(monkeypatch):
    monkeypatch.setattr("fastdp.ops.tensor_cores.serve", torch.is_floating_point)


def tied(forward):
    model = Lambda(forward, table=nn.Embedding(7, 12, padding_idx=1), head=nn.Linear(12, 7))
    model.head.weight = model.table.weight
    return model


def linears(forward):
    return Lambda(forward, a=nn.Linear(12, 12), b=nn.Linear(12, 12))


def one_bias_for_two_layers():
    model = linears(lambda m, x: m.b(m.a(x).tanh()))
    model.b.bias = model.a.bias
    return model


def frozen_weight():
    model = linears(lambda m, x: m.b(m.a(x).tanh()))
    model.b.weight.requires_grad_(False)
    return model


def rows(B, T):
    return [torch.randn(B, T, 12)]


def ids(B, T):
    return [torch.randint(7, (B, T))]


def images(B, T):
    return [torch.randn(B, 3, T + 1, 4)]


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.Tanh(), nn.Conv2d(5, 9, 1, 2))


CASES = {
    "odd widths": (lambda: mlp(12, 7, 16, 3), rows),
    "one gradient for two layers": (lambda: linears(lambda m, x: m.a(x) + m.b(x.sin())), rows),
    "a layer called twice": (lambda: linears(lambda m, x: m.a(m.b(m.a(x)).tanh())), rows),
    "time-major": (lambda: linears(lambda m, x: m.b(m.a(x.transpose(0, 1))).transpose(0, 1)), rows),
    "folded": (lambda: linears(lambda m, x: m.b(m.a(x.flatten(0, 1))).view_as(x)), rows),
    "a transposed weight": (
        lambda: linears(lambda m, x: m.a.bias.addmm(x.flatten(0, 1), m.a.weight).view_as(x)),
        rows,
    ),
    "a derived bias": (
        lambda: linears(lambda m, x: F.linear(m.a(x), m.b.weight, m.b.bias.sin())),
        rows,
    ),
    "one bias for two layers": (one_bias_for_two_layers, rows),
    "a frozen weight": (frozen_weight, rows),
    "tied": (lambda: tied(lambda m, ids: m.head(m.table(ids).tanh())), ids),
    "convolutions": (convolutions, images),
    "channels last": (lambda: convolutions().to(memory_format=torch.channels_last), images),
    "several images a sample": (
        lambda: Lambda(
            lambda m, x: m.body(torch.stack([x, x.sin()], 1).flatten(0, 1)).view(len(x), -1),
            body=convolutions(),
        ),
        images,
    ),
}


@pytest.mark.parametrize("options", [{}, {"routes": "keep"}, {"schedule": "two_pass"}], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_it_matches_the_loop(case, options):
    build, draw = CASES[case]
    assert_matches_at_sizes(build(), draw, **{"routes": "ghost", **options})


@pytest.mark.parametrize("routes", ["ghost", "keep"])
@pytest.mark.parametrize("case", ["odd widths", "tied", "convolutions", "channels last"])
def test_a_split_batch_adds_up(case, routes):
    build, draw = CASES[case]
    model, (x,) = build().double(), draw(5, 3)
    x = x.double() if x.is_floating_point() else x
    truth = loop(model, [x])
    clipper = fastdp.Clipper(model, truth.middle_bound, routes=routes)
    for part in x.split([2, 0, 3]):
        clipper.backward(wavy_losses(model, part))
    assert_sums(model, truth, truth.middle_bound, TOLERANCE[torch.float64])
    assert all(p.grad.stride() == p.stride() for p in model.parameters())


def test_a_fused_loss_with_an_odd_vocabulary():
    def losses(model, ids):
        head = model.head
        return fused_cross_entropy(model(ids), head.weight, ids, head.bias, shift=True)

    model = tied(lambda m, ids: m.table(ids).tanh())
    assert_matches_at_sizes(model, ids, losses_fn=losses)


def test_per_sample_gradients_have_the_parameters_shapes():
    model, x = every_layer().double(), torch.randint(11, (3, 6))
    truth = loop(model, [x])
    for routes in ("ghost", "keep"):
        clipper = fastdp.Clipper(model, 1.0, routes=routes)
        found = fastdp.per_sample_gradients(clipper, wavy_losses(model, x))
        torch.testing.assert_close(found, truth.grads)
        clipper.remove()


def test_all_layers_and_their_biases_share_one_call_of_each_kind(monkeypatch):
    model, x = mlp(*[64] * 6).double(), torch.randn(3, 9, 64).double()
    clipper = fastdp.Clipper(model, 1.0)
    clipper.backward(wavy_losses(model, x))
    run, called = backends.run, []
    monkeypatch.setattr(
        backends, "run", lambda name, *rest: called.append(name) or run(name, *rest)
    )
    clipper.backward(wavy_losses(model, x))
    assert list(routes_of(clipper).values()) == ["ghost", "keep"] * 5
    assert sorted(called) == [
        "clip_factors",
        "grouped_clipped_sums",
        "grouped_ghost_norms",
        "kept_clipped_sums",
        "kept_norms",
    ]
