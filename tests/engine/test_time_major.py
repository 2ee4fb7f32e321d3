"""`batch_first=False`: a scalar loss of a model whose input is `[T, B, ...]`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fastdp
from tests.training import make_private
from tests.truth import TOLERANCE, Lambda, assert_sums, loop, randomised

WORDS = 7


def recurrent(self, ids):
    return self.out(self.rnn(self.words(ids))[0])


def positionwise(self, ids):
    return self.out(self.words(ids).tanh())


def transposing(self, ids):
    return self.out(self.words(ids.T).cumsum(1)).transpose(0, 1)


LOSSES = {
    "last": lambda out, ids: F.cross_entropy(out[-1], ids[0]),
    "folded": lambda out, ids: F.cross_entropy(out.flatten(0, 1), ids.flatten()),
    "folded_batch_first": lambda out, ids: F.cross_entropy(
        out.transpose(0, 1).flatten(0, 1), ids.T.flatten()
    ),
    "classes_second": lambda out, ids: F.cross_entropy(out.transpose(1, 2), ids),
    "permuted": lambda out, ids: F.cross_entropy(out.permute(1, 2, 0), ids.T),
    "two_terms": lambda out, ids: out.square().mean() + out[0].sin().mean(),
    "sum_over_samples": lambda out, ids: out.sin().sum() / ids.shape[1],
}


def build(forward):
    parts = {"words": nn.Embedding(WORDS, 3), "out": nn.Linear(3, WORDS)}
    parts |= {"rnn": nn.GRU(3, 3)} if forward is recurrent else {}
    return randomised(Lambda(forward, **parts)).double()


def private(model, ids, **options):
    loader = DataLoader(ids, batch_size=len(ids))
    return make_private(model=model, loader=loader, batch_first=False, **options)[1:]


@pytest.mark.parametrize("forward", [recurrent, positionwise, transposing])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("samples", "steps"), [(3, 5), (2, 6), (7, 2), (1, 3), (3, 1)])
def test_it_equals_the_loop(forward, loss, samples, steps):
    model, ids = build(forward), torch.randint(WORDS, (samples, steps))
    truth = loop(model, [ids], lambda model, one: LOSSES[loss](model(one.T), one.T))
    wrapped, optimizer, loader = private(model, ids, max_grad_norm=truth.middle_bound)
    for layout in (torch.t, lambda batch: batch.T.contiguous()):
        (batch,) = map(layout, loader)
        optimizer.zero_grad()
        LOSSES[loss](wrapped(batch), batch).backward()
        assert_sums(model, truth, truth.middle_bound, TOLERANCE[torch.float64])


@pytest.mark.parametrize("forward", [recurrent, positionwise, transposing])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_square_batch_is_told_apart_by_the_proof_or_by_an_earlier_batch(forward, loss):
    model, ids = build(forward), torch.randint(WORDS, (7, 4))
    model.words.requires_grad_(False)  # Its output lies in memory in another order than the ids.
    truth = loop(model, [ids[:4]], lambda model, one: LOSSES[loss](model(one.T), one.T))
    options = {"batch_first": False, "max_grad_norm": truth.middle_bound}
    clipper = make_private(model=model, **options)[2].clipper
    clipper.__fastdp_core__.sum.keeper.ledger = None  # So that it takes any batch.

    def backward(batch):
        model.zero_grad()
        LOSSES[loss](model(batch.T), batch.T).backward()

    try:
        backward(ids[:4])
    except fastdp.FastDPError as error:
        assert forward is not recurrent and "several axes" in str(error)
        backward(ids)
        backward(ids[:4])
    assert_sums(model, truth, truth.middle_bound, TOLERANCE[torch.float64])


def test_users_are_joined_along_the_second_axis():
    model, ids = build(recurrent), torch.randint(WORDS, (3, 2, 5))
    truth = loop(model, [ids], lambda model, own: LOSSES["folded"](model(own[0].T), own[0].T))
    options = {"privacy_unit": [0, 0, 1, 1, 2, 2], "max_grad_norm": truth.middle_bound}
    wrapped, _, loader = private(model, ids.flatten(0, 1), **options)
    (batch,) = loader
    LOSSES["folded"](wrapped(batch.T), batch.T).backward()
    assert_sums(model, truth, truth.middle_bound, TOLERANCE[torch.float64])


@pytest.mark.parametrize(
    ("forward", "loss", "cause"),
    [
        (positionwise, lambda out: (out - out.mean(1, keepdim=True)).square().mean(), "no axis"),
        (positionwise, lambda out: out.sum() / len(out), "it is a sum over samples"),
        (lambda m, ids: m.out(m.words(ids.T.flatten())), torch.mean, "no axis"),
        (
            positionwise,
            lambda out: F.cross_entropy(out.flatten(0, 1), torch.tensor([-100, 1, 1] * 6)),
            "valid tokens",
        ),
    ],
)
def test_what_cannot_be_traced_to_the_samples_is_refused(forward, loss, cause):
    wrapped, _, loader = private(build(forward), torch.randint(WORDS, (3, 6)))
    (batch,) = loader
    with pytest.raises(fastdp.FastDPError, match=cause):
        loss(wrapped(batch.T)).backward()
