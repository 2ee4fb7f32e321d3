import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from fastdp.clipper import Clipper
from tests.truth import Lambda, assert_sums, every_layer, flat_grad, loop, mlp, wavy_losses


def failure(*arguments, **options):
    verdict = fastdp.verify(*arguments, **options)
    assert not verdict and "PASSED" not in str(verdict)
    return " ".join(verdict.problems)


def around(function):
    """`function(model, x)` between two linear layers."""
    return Lambda(lambda m, x: m.b(function(m, m.a(x))), a=nn.Linear(3, 4), b=nn.Linear(4, 2))


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
def test_a_sound_model_passes_parameter_by_parameter(schedule):
    model = every_layer()
    verdict = fastdp.verify(model, wavy_losses, torch.randint(11, (5, 6)), schedule=schedule)
    assert verdict and not verdict.notes and verdict.tolerance == 1e-9
    assert [p.name for p in verdict.parameters] == [name for name, _ in model.named_parameters()]
    assert {p.status for p in verdict.parameters} == {"ok"}


@pytest.mark.parametrize("factor", [1 + 1e-6, float("nan")])
def test_a_wrong_sum_is_named(monkeypatch, factor):
    backward = Clipper.backward

    def spoilt(self, losses):
        backward(self, losses)
        self.__fastdp_core__.model[2].weight.grad *= factor

    monkeypatch.setattr(Clipper, "backward", spoilt)
    verdict = fastdp.verify(mlp(3, 4, 2), wavy_losses, torch.randn(4, 3))
    assert not verdict
    assert [p.name for p in verdict.parameters if p.status == "WRONG"] == ["2.weight"]


def test_everything_stays_as_it_was():
    model, x = nn.Sequential(mlp(3, 4), nn.Dropout(), nn.RReLU()), torch.randn(4, 3)
    random.seed(0)
    np.random.seed(0)
    clipper = fastdp.Clipper(model, 0.5)
    clipper.backward(wavy_losses(model, x))
    grad, norms, data = flat_grad(model), clipper.norms, x.clone()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[2]

    def losses_fn(m, batch):
        return wavy_losses(m, batch.mul_(random.random() + np.random.rand()))

    with torch.no_grad():
        assert fastdp.verify(model, losses_fn, x)
    assert torch.equal(states[0], torch.get_rng_state()) and torch.equal(x, data)
    assert states[1:] == (random.getstate(), np.random.get_state()[2])
    assert torch.equal(grad, flat_grad(model)) and clipper.norms is norms
    assert model[1].p == 0.5 and model.training and torch.get_default_dtype() == torch.float32
    model.eval().zero_grad()
    clipper.backward(wavy_losses(model, x))
    assert_sums(model, loop(model, [x]), 0.5)


class _BatchScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.scale = h.abs().mean()
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(
    "couple",
    [
        lambda m, h: h - h.mean(0).detach() if m.training else h,
        lambda m, h: h + 1e-5 * h.roll(1, 0).detach(),
        lambda m, h: _BatchScaledGradient.apply(h),
    ],
)
def test_coupling_that_carries_no_gradient(couple, dropout):
    model = around(lambda m, h: F.dropout(couple(m, h), dropout, m.training))
    assert "coupled" in failure(model, wavy_losses, torch.randn(4, 3))


def test_mixing_ahead_of_the_first_layer():
    found = failure(mlp(3, 2), lambda m, x: wavy_losses(m, x + x.flip(0)), torch.randn(4, 3))
    assert "other values in batch" in found


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_loss_divided_by_the_batch_size(dropout):
    model = around(lambda m, h: F.dropout(h, dropout, m.training))
    assert "alone" in failure(model, lambda m, x: wavy_losses(m, x) / len(x), torch.randn(4, 3))


@pytest.mark.parametrize(
    ("count", "cause"),
    [
        (lambda batch: (batch["y"] != -100).sum(1), "ignored labels in batch['y']"),
        (lambda batch: batch["mask"].sum(1), "padding in batch['mask']"),
        (lambda batch: batch["lengths"], "shorter lengths in batch['lengths']"),
    ],
)
def test_a_token_count_divisor_shows_even_in_a_batch_without_padding(count, cause):
    model, ids = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7)), torch.randint(7, (4, 4))
    batch = {"x": ids, "y": ids, "mask": torch.ones(4, 4), "lengths": torch.full((4,), 4)}

    def sums(m, batch):
        return fastdp.losses.causal_lm_loss(m(batch["x"]), batch["y"], reduction="sum")

    assert fastdp.verify(model, lambda m, b: sums(m, b) / count(b), batch)
    assert cause in failure(model, lambda m, b: sums(m, b) / count(b).double().mean(), batch)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (lambda m, h: m.seen.add_(h.detach().sum()), "seen"),
        (lambda m, h: setattr(m, "seen", h.detach().max()), "seen"),
        (lambda m, h: m.b.bias.data.copy_(h[0, :2]), "b.bias"),
        (lambda m, h: m.seen.add_(1), None),
    ],
)
def test_data_written_into_the_model_but_not_a_step_counter(write, name):
    model = around(lambda m, h: (write(m, h), h)[1])
    model.register_buffer("seen", torch.zeros(()))
    if name:
        assert f"writes data into {name}" in failure(model, wavy_losses, torch.randn(4, 3))
    else:
        assert fastdp.verify(model, wavy_losses, torch.randn(4, 3))
    assert model.seen == 0


def test_a_refusal_is_reported():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    assert "'1' (BatchNorm1d)" in failure(model, wavy_losses, torch.randn(4, 3))
    assert model[1].num_batches_tracked == 0


def test_draws_that_follow_the_data_are_no_coupling():
    def sparse_dropout(m, h):
        return h.masked_scatter(h > 0, F.dropout(h[h > 0], 0.5, m.training))

    for _ in range(10):  # Some changed batches draw as many numbers, for other entries.
        verdict = fastdp.verify(around(sparse_dropout), wavy_losses, torch.randn(4, 3))
        assert verdict and "eval mode" in verdict.notes[-1]


def test_what_cannot_be_checked_does_not_pass():
    generator, x = torch.Generator(), torch.randn(4, 3)
    model = around(lambda m, h: h * torch.rand(4, generator=generator))
    assert "Two runs" in failure(model, wavy_losses, x)
    assert "non-zero" in failure(mlp(3, 2), lambda m, x: 0 * wavy_losses(m, x), x)


def test_a_non_finite_sample_is_left_out():
    x = torch.randn(4, 3)
    x[1, 0] = float("nan")
    verdict = fastdp.verify(mlp(3, 4, 2), wavy_losses, x)
    assert verdict and "non-finite" in verdict.notes[0]


def test_parts_in_float32():
    x = torch.randn(4, 3)
    verdict = fastdp.verify(around(lambda m, h: h.float().softmax(-1).to(h.dtype)), wavy_losses, x)
    assert verdict and verdict.tolerance == 1e-4 and not verdict.notes
    verdict = fastdp.verify(mlp(3, 2), lambda m, x: wavy_losses(m, x.float()), x)
    assert verdict and "float32" in verdict.notes[0]


Pair = collections.namedtuple("Pair", "x y")
Frozen = dataclasses.make_dataclass("Frozen", ["x", "y"], frozen=True)


@pytest.mark.parametrize("samples", [2, 3])
@pytest.mark.parametrize(
    ("pack", "unpack", "batch_dim"),
    [
        (lambda x, y: (x, y), tuple, 0),
        (lambda x, y: [x, y], tuple, 0),
        (Pair, lambda b: (b.x, b.y), 0),
        (Frozen, lambda b: (b.x, b.y), 0),
        (lambda x, y: collections.UserDict(x=x, y=y), lambda b: (b.pop("x"), b.pop("y")), 0),
        (lambda x, y: (x.T, y), lambda b: (b[0].T, b[1]), (1, 0)),
        (lambda x, y: (x, y.numpy()), lambda b: (b[0], torch.from_numpy(b[1])), 0),
        (
            lambda x, y: {"x": x, "y": [str(int(i)) for i in y], "shift": x[:1], "task": "a"},
            lambda b: (b["x"] + b["shift"], torch.tensor([int(i) for i in b["y"]])),
            0,
        ),
        (
            lambda x, y: {"x": x, "y": y, "scale": torch.rand(3)},
            lambda b: (b["x"] * b["scale"], b["y"]),
            {"scale": None},
        ),
    ],
)
def test_kinds_of_batch(samples, pack, unpack, batch_dim):
    def losses_fn(m, batch):
        x, y = unpack(batch)
        return F.cross_entropy(m(x), y, reduction="none").squeeze()

    batch = pack(torch.randn(samples, 3), torch.arange(samples))
    verdict = fastdp.verify(mlp(3, 4), losses_fn, batch, batch_dim=batch_dim)
    assert verdict and not verdict.notes


def test_the_report_fits_80_columns():
    model = nn.Sequential(collections.OrderedDict({"long\x1b" * 30: nn.Linear(3, 2)}))
    for losses_fn in (wavy_losses, lambda m, x: wavy_losses(m, x - x.mean(0))):
        lines = str(fastdp.verify(model, losses_fn, torch.randn(4, 3))).split("\n")
        assert all(len(line) <= 80 and line.isprintable() for line in lines)
        assert ".weight" in lines[1]


def test_bad_arguments():
    model, x = mlp(3, 2), torch.randn(4, 3)
    with pytest.raises(ValueError, match="one loss per sample"):
        fastdp.verify(model, lambda m, x: m(x).mean(), x)
    with pytest.raises(ValueError, match="two samples"):
        fastdp.verify(model, wavy_losses, x[:1])
    with pytest.raises(ValueError, match="original model"):
        fastdp.verify(model, lambda m, x: wavy_losses(model, x), x)
    with pytest.raises(ValueError, match="no field"):
        fastdp.verify(model, wavy_losses, x, batch_dim=1)
    with pytest.raises(ValueError, match="does not fit"):
        fastdp.verify(model, wavy_losses, x, batch_dim={"x": 0})
    with pytest.raises(ValueError, match="schedule"):
        fastdp.verify(model, wavy_losses, x, schedule="none")
    with pytest.raises(TypeError, match="return a tensor"):
        fastdp.verify(model, lambda m, x: None, x)


@pytest.mark.parametrize("key", ["mask", 0])
def test_extra_parameters(key):
    model, mask = nn.Linear(3, 2).requires_grad_(False), torch.randn(2, 3, requires_grad=True)

    def losses_fn(m, x, masks):
        weights = {"weight": m.weight * masks[key].sigmoid()}
        return torch.func.functional_call(m, weights, x).sin().sum(1)

    extras = {key: mask} if key else iter([mask])
    verdict = fastdp.verify(model, losses_fn, torch.randn(4, 3), extra_parameters=extras)
    assert verdict and [p.status for p in verdict.parameters] == ["ok"] and mask.grad is None


def test_it_says_how_exact_gradients_are_that_tensor_cores_keep(monkeypatch):
    monkeypatch.setattr("fastdp.kernels.tensor_cores.takes", lambda tensor: tensor.itemsize == 2)
    verdict = fastdp.verify(nn.Linear(3, 2), wavy_losses, torch.randn(4, 3))
    assert verdict and "keep route stores each sample's gradient in bf16" in verdict.notes[0]
