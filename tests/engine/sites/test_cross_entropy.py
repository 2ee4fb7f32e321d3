"""The fused output layer equals the plain one, and never holds all logits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastdp
from fastdp.losses import causal_lm_loss, fused_cross_entropy
from tests.truth import TOLERANCE, Lambda, assert_sums, loop, mlp

V, D = 37, 4


@pytest.fixture(autouse=True)
def _few_samples_at_a_time(monkeypatch):
    monkeypatch.setattr("fastdp._engine.sites.cross_entropy.CHUNK_ELEMENTS", 2 * 6 * V)


def body(m, ids):
    return m.body(m.table(ids)).cumsum(1)


def language_model(tied=True, bias=False, forward=body):
    head, table = nn.Linear(D, V, bias), nn.Embedding(V, D, padding_idx=1)
    if tied:
        head.weight = table.weight
    return Lambda(forward, table=table, body=mlp(D, 5, D), head=head).double()


def batch(samples=5, length=6):
    ids = torch.randint(8, (samples, length))
    labels = ids.masked_fill(torch.rand(ids.shape) < 0.3, -100)
    labels[-1] = -100
    return [ids, labels]


def plain(model, ids, labels, weight=lambda w: w, **options):
    logits = F.linear(model(ids), weight(model.head.weight), model.head.bias)
    return causal_lm_loss(logits, labels, **options)


def fused(model, ids, labels, weight=lambda w: w, **options):
    head = model.head
    return fused_cross_entropy(
        model(ids), weight(head.weight), labels, head.bias, shift=True, **options
    )


def assert_exact(model, inputs, wrap=lambda f: f, **options):
    truth = loop(model, inputs, wrap(plain))
    clipper = fastdp.Clipper(model, truth.middle_bound, **options)
    for _ in range(2):
        model.zero_grad()
        clipper.backward(wrap(fused)(model, *inputs))
        assert_sums(model, truth, truth.middle_bound, TOLERANCE[torch.float64])
        torch.testing.assert_close(clipper.norms, truth.norms)


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("length", [2, 6], ids=["ghost", "stream"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_matches_the_loop(tied, bias, length, schedule):
    assert_exact(language_model(tied, bias), batch(5, length), schedule=schedule, loss_scale=4.0)


USES = {
    "smoothed sum": lambda f: lambda *a: f(*a, label_smoothing=0.2, reduction="sum"),
    "a function of the loss": lambda f: lambda *a: (f(*a) - 3).square(),
    "two calls": lambda f: lambda m, ids, y: F.softplus(f(m, ids, y) - f(m, ids.flip(1), y)),
    "two rows a sample": lambda f: (
        lambda m, ids, y: f(m, ids.view(-1, 3), y.view(-1, 3)).view(-1, 2).sum(1)
    ),
    "a derived weight": lambda f: lambda *a: f(*a, weight=torch.tanh),
}


@pytest.mark.parametrize("use", USES)
def test_other_uses(use):
    assert_exact(language_model(bias=True), batch(), USES[use])


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, ids: body(m, ids) * m.table(ids.flip(1)),
        lambda m, ids: m.table(ids[:, :].T).transpose(0, 1),
    ],
    ids=["two lookups", "time-major with B == T"],
)
def test_lookups_that_the_forward_cannot_match(forward):
    assert_exact(language_model(forward=forward), batch(6, 6))


def test_a_frozen_head():
    model = language_model(tied=False)
    model.head.requires_grad_(False)
    assert_exact(model, batch())


def test_without_a_clipper_it_is_an_ordinary_loss():
    model, inputs, weights = language_model(bias=True), batch(), torch.randn(5).double()
    found, expected = (
        (
            losses := f(model, *inputs, label_smoothing=0.1),
            *torch.autograd.grad(losses @ weights, list(model.parameters())),
        )
        for f in (fused, plain)
    )
    torch.testing.assert_close(found, expected)
    with torch.no_grad():
        torch.testing.assert_close(fused(model, *inputs, label_smoothing=0.1), found[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_and_a_scalar_loss(dtype):
    model, inputs = language_model().float(), batch()
    truth = loop(model, inputs, plain)
    fastdp.Clipper(model, truth.middle_bound)
    with torch.autocast("cpu", dtype):
        losses = fused(model, *inputs)
    losses.mean().backward()
    assert_sums(model, truth, truth.middle_bound, TOLERANCE[dtype])


def test_empty_batches_and_a_sample_with_nan():
    model, (ids, labels) = language_model(tied=False), batch()
    with torch.no_grad():
        model.table.weight[9] = torch.nan
    ids[0, 0] = 9
    clipper = fastdp.Clipper(model, 0.5)
    clipper.backward(fused(model, ids[:0], labels[:0]))
    clipper.backward(fused(model, ids, labels))
    assert_sums(model, loop(model, [ids[1:], labels[1:]], plain), 0.5)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_the_logits_never_exist_as_a_whole():
    model, inputs = language_model(), batch(12)
    clipper = fastdp.Clipper(model, 1.0)
    clipper.backward(fused(model, *inputs))
    with LargestTensor() as largest:
        clipper.backward(fused(model, *inputs))
    assert largest.elements == 2 * 6 * V


def test_bad_arguments():
    hidden, labels = torch.randn(2, 3, D), torch.zeros(2, 3, dtype=torch.long)
    with pytest.raises(TypeError, match="lm_head"):
        fused_cross_entropy(hidden, nn.Linear(D, V), labels)
    with pytest.raises(ValueError, match="weight must have shape"):
        fused_cross_entropy(hidden, torch.randn(D, V), labels)
    with pytest.raises(RuntimeError, match="out of bounds"):
        fused_cross_entropy(hidden, torch.randn(V, D), labels + V)
