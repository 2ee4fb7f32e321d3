"""The bound on the routes for tensor cores, whose additions truncate.

Parameters are fp32 and layers run under autocast, so no rounding of `.grad` hides an error.
"""

import random

import numpy
import pytest
import torch
from torch import nn

import fastdp
from fastdp.kernels.triton.launch import assuming
from tests import truncation
from tests.truth import Lambda, flat_grad, routes_of

# The most that a sample may add, in units of the bound.
LIMIT = 1 + 5e-5
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]
every_route = pytest.mark.parametrize("route", ["ghost", "keep"])


@pytest.fixture(params=["torch-H100", "torch-A100", "triton-H100", "triton-A100"])
def cores(request, monkeypatch):
    backend, chip = request.param.split("-")
    truncation.use_tensor_cores(monkeypatch, backend, chip)
    with assuming(90 if chip == "H100" else 80):
        yield truncation.CHIPS[chip]


def clipped_sum(layer, x, g, bound, dtype=torch.bfloat16, **options):
    """In units of the bound, for output gradients `g`."""
    layer.to(g.device).zero_grad()
    clipper = fastdp.Clipper(layer, bound, **options)
    with torch.autocast(g.device.type, dtype):
        output = layer(x)
    clipper.backward((output.float() * g).flatten(1).sum(1))
    assert {*routes_of(clipper).values()} >= {options.get("routes")} - {None}
    return flat_grad(layer) / bound


def layers_for(a, g):
    """A linear layer and two convolutions with these rows as their patches, and their operands."""
    d, p = a.shape[2], g.shape[2]
    yield nn.Linear(d, p, bias=False), a, g
    yield nn.Conv1d(d, p, 1, bias=False), a.mT, g.mT
    # Its second tap sees the padding and the rows whose gradient is zero.
    spaced = (torch.stack([x, 0 * x], 2).flatten(1, 2).mT for x in (a, g))
    yield nn.Conv1d(d, p, 2, padding=0, bias=False), next(spaced), next(spaced)[..., :-1]


def test_the_model_of_truncation():
    """Sixteen products of 2⁻²⁵ survive beside 1 on an H100 alone, and smaller ones nowhere."""
    left, one = numpy.ones((1, 16)), numpy.ones((1, 1))
    for size, sums in ((2.0**-25, [1 + 2.0**-21, 1]), (2.0**-26, [1, 1]), (-(2.0**-26), [1, 1])):
        chips = truncation.CHIPS.values()
        assert [truncation.multiply_add(left, left.T * size, one, chip) for chip in chips] == sums


@every_route
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("seed", range(2))
def test_nearly_cancelling_rows(cores, seed, dtype, route, device):
    rng = random.Random(seed)
    for gap in (1e-1, 1e-2, 0, 0):
        pairs, d, p = rng.choice([1, 12]), rng.choice([3, 300]), rng.choice([2, 40])
        draw = rng.choice([torch.randn, lambda *shape: torch.ones(shape) * rng.uniform(1, 2)])
        a, g = draw(1, pairs, d), draw(1, pairs, p)
        a, g = torch.cat([a, a * (1 + gap * torch.randn(d))], 1), torch.cat([g, -g], 1)
        # Sixteen bits hold no smaller gap, but in an entry that is small itself.
        a[:, :pairs, 0], a[:, pairs:, 0] = 1e-4, -1e-4
        a, g = (8 * x.to(device, dtype).float() for x in (a, g))
        bound = (g.double().mT @ a.double()).norm().item() / 30
        for layer, x, grad in layers_for(a, g):
            assert clipped_sum(layer, x, grad, bound, dtype, routes=route).norm() <= LIMIT


@pytest.mark.parametrize("route", ["ghost", "keep", "stream"])
@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
def test_factors_that_lie_1e15_apart(cores, schedule, route, device):
    sizes = torch.tensor([1, 1e15, 1e-3, 1e7, 1e15], device=device)[:, None, None]
    a, g = (torch.randn(5, 6, n, device=device).bfloat16().float() for n in (11, 9))
    g, layer = (g * sizes).bfloat16().float(), nn.Linear(11, 9)
    whole = clipped_sum(layer, a, g, 1.0, routes=route, schedule=schedule)
    for i in range(3):
        others = [j for j in range(5) if j != i]
        moved = whole - clipped_sum(layer, a[others], g[others], 1.0, routes=route)
        own = torch.cat([(g[i].T @ a[i]).flatten(), g[i].sum(0)]).double().cpu()
        assert moved.norm() <= LIMIT
        # Kept gradients are rounded to bf16.
        tolerance = 2.0**-8 if route == "keep" else 1e-4
        assert (moved - own / own.norm().clamp(min=1)).norm() <= tolerance


@every_route
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), 3e38])
def test_a_non_finite_sample_adds_nothing(cores, poison, route, device):
    a, g = torch.randn(4, 3, 5, device=device), torch.randn(4, 3, 7, device=device)
    a[1, 2, 4] = g[2, 0, 0] = poison
    for layer, x, grad in layers_for(a, g):
        without = clipped_sum(layer, x[::3], grad[::3], 1.0, routes=route)
        assert (clipped_sum(layer, x, grad, 1.0, routes=route) - without).norm() <= 1e-5


@pytest.mark.parametrize("side", ["activations", "output gradients"])
def test_a_wide_row_whose_squares_are_truncated_away(cores, side, device):
    """In one run, the Gram of this row would be low by 4e-4."""
    wide, narrow = torch.full((1, 1, 14_000), 2.0**-12.51), torch.ones(1, 1, 2)
    wide[..., 0] = 1
    a, g = (wide, narrow) if side == "activations" else (narrow, wide)
    layer = nn.Linear(a.shape[2], g.shape[2], bias=False)
    a, g = (x.to(device, torch.bfloat16).float() for x in (a, g))
    assert 0.999 <= clipped_sum(layer, a, g, 0.1, routes="ghost").norm() <= LIMIT


def test_a_sample_that_makes_the_others_terms_vanish(cores, device, monkeypatch):
    """The accumulator drops terms that are small beside what it holds, but only for one run.

    The other samples pull against the first, so every term that is lost moves the sum further.
    """
    monkeypatch.setattr("fastdp.kernels.triton.configs.horner_splits", lambda *sizes: 1)
    B, T, lost = 48, 512, 2.0 ** -(23 + cores.guard_bits)
    a, g = torch.zeros(2, B, T, 8, dtype=torch.bfloat16, device=device)
    a[..., 0], g[1:, :, 0], g[0, 0, 0] = 1, -0.99 * lost, 1
    factors = torch.ones(B, device=device)
    (whole,), (others,) = (
        fastdp.ops.grouped_clipped_sums([a[first:]], [g[first:]], factors[first:])
        for first in (0, 1)
    )
    assert 1 <= (whole.double() - others).norm() <= 1 + 16_384 * lost


def test_a_sample_that_takes_the_accumulator_to_a_power_of_two(cores, device, monkeypatch):
    """Terms that survive beside 63 samples vanish beside 64, so the loss scales with the sum."""
    monkeypatch.setattr("fastdp.kernels.triton.configs.horner_splits", lambda *sizes: 1)
    held, T, lost = 64, 128, 2.0 ** -(23 + cores.guard_bits)
    a, g = torch.zeros(2, 2 * held, T, 8, dtype=torch.bfloat16, device=device)
    a[..., 0], g[:held, 0, 0], g[held:, :, 0] = 1, 1, -lost * held / 2
    factors = torch.ones(2 * held, device=device)
    (whole,), (others,) = (
        fastdp.ops.grouped_clipped_sums([a[first:]], [g[first:]], factors[first:])
        for first in (0, 1)
    )
    own = g[0].double().T @ a[0].double()
    assert (whole.double() - others - own).norm() <= held * T * held * lost


@every_route
@pytest.mark.parametrize("gap", [1e-1, 1e-3, 1e-4])
def test_an_embedding_that_cancels_its_tied_output_layer(cores, gap, route, device):
    for d, rows in ((8, 1), (300, 2), (3000, 1), (3000, 1)):
        row = (1 + torch.rand(1, 1, d, device=device)).bfloat16().float()
        hidden = row.clone()
        row[..., 0], hidden[..., 0] = gap * d**0.5, 0

        def forward(m, ids, row=row, hidden=hidden):
            return (m.table(ids) * row).sum(2) - m.head(hidden.expand(*ids.shape, -1))[..., 0]

        model = Lambda(forward, table=nn.Embedding(3, d), head=nn.Linear(d, 3, bias=False))
        model.head.weight = model.table.weight
        ids = torch.zeros(1, rows, dtype=torch.int64, device=device)
        assert clipped_sum(model, ids, ids + 1.0, gap / 30, routes=route).norm() <= LIMIT
