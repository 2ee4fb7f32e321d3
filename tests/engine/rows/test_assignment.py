"""No step inherits another's layout, and the plan says how each one is known."""

import pytest
import torch
from torch import nn

import fastdp
from fastdp import FastDPError
from tests.engine.rows.oracle import layouts_of, passes_of
from tests.engine.rows.programs import Doubled, Swapped, masked_apart
from tests.truth import Lambda, assert_sums, loop, loop_over_losses, mlp, wavy_losses


def two_layers(between):
    forward = lambda m, x: m.last(between(m.first(x)))  # noqa: E731
    return Lambda(forward, first=nn.Linear(3, 3), last=nn.Linear(3, 3)).double()


# How the first layer's layout is known, and whether the second step runs more than one pass.
KNOWN = {
    "rules": (lambda h: h.transpose(0, 1).sin().transpose(0, 1), "proved", False),
    "no rule": (lambda h: h.unfold(1, 2, 1).sum(-1), "probed", False),
    "values": (masked_apart, "probed", True),
    "custom function": (Doubled.apply, "assumed", False),
    "one that moves rows": (lambda h: Swapped.apply(h).transpose(0, 1), "probed", True),
}


@pytest.mark.parametrize("case", KNOWN)
def test_the_plan_says_how(case):
    between, how, probes_again = KNOWN[case]
    model = two_layers(between)
    clipper = fastdp.Clipper(model, 1.0)
    for samples in (4, 6, 5):
        x = torch.randn(samples, 4, 3).double()
        model.zero_grad()
        passes = passes_of(clipper, wavy_losses(model, x))
        assert_sums(model, loop(model, [x]), 1.0, 1e-11)
    assert (passes > 1) == probes_again
    assert (layouts_of(clipper)["first.weight"], layouts_of(clipper)["last.bias"]) == (
        how,
        "proved",
    )
    assert how in str(clipper.plan)
    assert [len(entry) for entry in clipper.plan] == [3] * 4


def test_two_layers_that_trade_their_folds():
    def batch_first(f, x):
        return f(x.flatten(0, 1)).view(x.shape).sin().sum((1, 2))

    def time_major(f, x):
        return f(x.transpose(0, 1).flatten(0, 1)).view(x.transpose(0, 1).shape).sin().sum((0, 2))

    model, x = Lambda(None, a=mlp(3, 3), b=mlp(3, 3)).double(), torch.randn(4, 4, 3).double()
    clipper = fastdp.Clipper(model, 1.0)
    for one, other in [(batch_first, time_major), (time_major, batch_first)] * 2:
        model.function = lambda m, x, one=one, other=other: one(m.a, x) + other(m.b, x)
        model.zero_grad()
        clipper.backward(wavy_losses(model, x))
        assert_sums(model, loop(model, [x]), 1.0, 1e-11)


# Two calls whose graphs differ in nothing but one setting. The second mixes samples.
ONE_SETTING = {
    "start": lambda h, mixes: h + torch.cat([h, h])[mixes : mixes + 4],
    "shift": lambda h, mixes: h + h.roll(4 - mixes, 0),
    "axes": lambda h, mixes: h + h.flip(1 - mixes),
    "permutation": lambda h, mixes: h + h.permute(mixes, 1 - mixes, 2),
    "padding": lambda h, mixes: h + nn.functional.pad(h, (0, 0, 0, 0, mixes, -mixes)),
    "index": lambda h, mixes: h + h[torch.arange(4) ^ mixes],
    "constants": lambda h, mixes: h + torch.cat([h.detach()[:mixes], h, h.detach()[mixes:]])[:4],
    "training": lambda h, mixes: nn.functional.batch_norm(
        h, *torch.ones(2, 4).to(h), training=mixes > 0
    ),
}


@pytest.mark.parametrize("case", ONE_SETTING)
def test_a_proof_is_not_reused_for_another_setting(case):
    model, x = mlp(3, 3).double(), torch.randn(4, 4, 3).double()
    clipper = fastdp.Clipper(model, 1.0)
    clipper.backward(ONE_SETTING[case](model(x), 0).sin().sum((1, 2)))
    with pytest.raises(FastDPError, match="mixes samples"):
        clipper.backward(ONE_SETTING[case](model(x), 1).sin().sum((1, 2)))


class Picks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index):
        ctx.save_for_backward(index)
        return x[index]

    @staticmethod
    def backward(ctx, grad):
        return torch.zeros_like(grad).index_add(0, *ctx.saved_tensors, grad), None


@pytest.mark.parametrize("case", ["gate", "loss weight", "silent function", "saved index"])
def test_mixing_that_starts_later_is_refused(case):
    def losses(m, x, on):
        h = m.first(x)
        if case == "saved index":
            return (h + Picks.apply(h, (torch.arange(4) + on) % 4)).sin().sum(1)
        if case == "silent function":
            return (h + on * Picks.apply(h, torch.arange(4).flip(0))).sin().sum(1)
        if case == "gate":
            m.gate.data.fill_(on)
            return (h + m.gate * (h @ h.T).softmax(1) @ h).sin().sum(1)
        return h.sin().sum(1) + on * (h @ h.T).logsumexp(1)

    model = Lambda(losses, first=nn.Linear(3, 3), gate=torch.zeros(1))
    clipper, x = fastdp.Clipper(model, 1.0), torch.randn(4, 3)
    for _ in range(2):
        clipper.backward(model(x, 0))
    with pytest.raises(FastDPError, match="mixes samples"):
        clipper.backward(model(x, 1))


@pytest.mark.parametrize("between", [torch.sin, masked_apart], ids=["proved", "probed"])
def test_a_row_of_nan_goes_to_its_own_sample(between):
    def forward(m, x):
        return between(torch.cat([m.last(half) for half in m.first(x).chunk(2)]))

    model, x = Lambda(forward, first=nn.Linear(2, 2), last=nn.Linear(2, 2)), torch.randn(2, 2, 2)
    x[0] = torch.nan
    clipper = fastdp.Clipper(model, 1.0)
    clipper.backward(wavy_losses(model, x))
    assert_sums(model, loop(model, [x[1:]]), 1.0)
    assert clipper.norms[0].isnan()


def test_a_probed_row_of_nan_beside_the_only_sound_sample():
    model = Lambda(lambda m, x: masked_apart(m.first(x[None])[0][:, None]), first=nn.Linear(2, 2))
    x, users = torch.randn(3, 2), torch.tensor([0, 0, 1])
    truth = loop(model, [x[None, :2]], lambda model, x: wavy_losses(model, x[0]))
    x[2] = torch.nan
    fastdp.Clipper(model, 1.0).backward(torch.zeros(2).index_add(0, users, wavy_losses(model, x)))
    assert_sums(model, truth, 1.0)


@pytest.mark.parametrize("users", [[0, 1, 2], [2, 0, 1], [1, 1, 1], [2, 2, 0]])
def test_users_with_one_record_or_none(users):
    def losses(model):
        each = wavy_losses(model, x)
        return each.new_zeros(3).index_add(0, torch.tensor(users), each)

    model, x = mlp(3, 4, 2).double(), torch.randn(3, 3).double()
    fastdp.Clipper(model, 1.0).backward(losses(model))
    assert_sums(model, loop_over_losses(model, losses), 1.0, 1e-11)


OUTSIDE = {
    "added before": lambda m, x, prompt: m(x + prompt),
    "an argument": lambda m, x, prompt: m(x, prompt),
    "the first argument": lambda m, x, prompt: m(prompt, x),
    "beside labels": lambda m, x, prompt: m(prompt, torch.ones(len(x), 1)),
    "added after": lambda m, x, prompt: m(x) + prompt,
}


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("case", OUTSIDE)
def test_a_trainable_tensor_outside_the_model_is_refused(case, samples):
    model = Lambda(lambda m, x, other=0: m.body(x + other), body=mlp(3, 3))
    clipper, prompt = fastdp.Clipper(model, 1.0), torch.zeros(1, 3, requires_grad=True)
    with pytest.raises(FastDPError, match="not a parameter"):
        clipper.backward(OUTSIDE[case](model, torch.randn(samples, 3), prompt).sum(1))
    assert prompt.grad is None


def test_the_input_of_one_sample_gets_its_gradient():
    model, x = mlp(3, 2), torch.randn(1, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(wavy_losses(model, x), x)
    fastdp.Clipper(model, 1e-3).backward(wavy_losses(model, x))
    torch.testing.assert_close(x.grad, expected)


def test_an_activation_that_is_made_to_require_a_gradient():
    def losses(model, ids):
        return wavy_losses(model, ids.flatten(0, 1)).view(-1, 2).diff()

    table = nn.Embedding(7, 3).requires_grad_(False)
    model = Lambda(
        lambda m, ids: m.body(m.table(ids).requires_grad_()), table=table, body=mlp(3, 2)
    )
    clipper = fastdp.Clipper(model, 1.0)
    for pairs in (3, 3, 1):
        ids = torch.randint(7, (pairs, 2, 4))
        model.zero_grad()
        clipper.backward(losses(model, ids))
        assert_sums(model, loop(model, [ids], losses), 1.0)


def test_an_input_that_a_larger_batch_has_shown_gets_its_gradient_in_a_batch_of_one():
    model = mlp(3, 2)
    clipper = fastdp.Clipper(model, 1e-3)
    for samples in (3, 1):
        x, change = torch.randn(samples, 3), torch.zeros(samples, 3, requires_grad=True)
        (expected,) = torch.autograd.grad(wavy_losses(model, x + change).sum(), change)
        clipper.backward(wavy_losses(model, x + change))
        torch.testing.assert_close(change.grad, expected)


@pytest.mark.parametrize("samples", [3, 5])
def test_an_activation_that_samples_share_gets_no_gradient(samples):
    def forward(m, x):
        m.mean = x.mean(0).requires_grad_()
        return m.body(x - m.mean)

    model = Lambda(forward, body=mlp(3, 2))
    fastdp.Clipper(model, 1.0).backward(wavy_losses(model, torch.randn(samples, 3)))
    assert model.mean.grad is None


def test_a_guess_that_held_along_an_axis_of_one_is_checked_again():
    def between(h):
        return Swapped.apply(h).flatten(0, 1).view(-1, len(h), 3).transpose(0, 1)

    model = two_layers(between)
    clipper = fastdp.Clipper(model, 1.0)
    for length in (1, 3, 4):
        x = torch.randn(4, length, 3).double()
        model.zero_grad()
        clipper.backward(wavy_losses(model, x))
        assert_sums(model, loop(model, [x]), 1.0, 1e-11)
