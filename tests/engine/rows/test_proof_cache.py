"""A proof is reused at other sizes, and gives what a new one would."""

import collections
import contextlib
import random
from unittest import mock

import pytest
import torch
from torch import nn

import fastdp
from fastdp import FastDPError
from fastdp._engine.rows import assignment, proof_cache
from fastdp._engine.rows.assignment import RowAssigner
from tests.engine.rows import programs
from tests.truth import Lambda, assert_matches_at_sizes, assert_sums, loop, mlp, wavy_losses


@contextlib.contextmanager
def counting_proofs():
    with mock.patch.object(assignment, "ProvedRows", wraps=assignment.ProvedRows) as proofs:
        yield proofs


@contextlib.contextmanager
def comparing_with_new_proofs():
    """Counts the replays, each of which must agree with a clipper that remembers nothing."""
    assign, replay, counts = (
        RowAssigner.assign_rows,
        proof_cache._Replay.layouts,
        collections.Counter(),
    )

    def counted(*args):
        layouts = replay(*args)
        counts["replayed"] += layouts is not None
        return layouts

    def compared(assigner, objective, *args):
        before = counts["replayed"]
        rows = assign(assigner, objective, *args)
        if counts["replayed"] > before:
            layouts = [site.layout for site in objective.survey.sites]
            fresh = assign(RowAssigner(), objective, *args)
            assert layouts == [site.layout for site in objective.survey.sites]
            assert (rows.boundary, rows.known) == (fresh.boundary, fresh.known)
        return rows

    with (
        mock.patch.object(RowAssigner, "assign_rows", compared),
        mock.patch.object(proof_cache._Replay, "layouts", counted),
    ):
        yield counts


def transformer():
    def forward(m, x):
        h = x + m.positions(torch.arange(x.shape[1]))
        h = m.body(torch.cat([m.token.expand(len(x), 1, 8), h], 1).transpose(0, 1))
        return m.head(h[0])

    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    parts = {"body": nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)}
    parts |= {"positions": nn.Embedding(40, 8), "token": nn.Parameter(torch.randn(1, 1, 8))}
    return Lambda(forward, **parts, head=nn.Linear(8, 3))


def test_new_sizes_take_no_new_proof():
    sizes = [(5, 6), (3, 9), (11, 4), (2, 2), (8, 7), (6, 30), (5, 6)]
    with counting_proofs() as proofs, comparing_with_new_proofs() as counts:
        assert_matches_at_sizes(transformer(), lambda B, T: [torch.randn(B, T, 8)], sizes)
    # The comparison has made the others.
    assert (counts["replayed"], proofs.call_count) == (len(sizes) - 1, len(sizes))


def test_sizes_that_were_equal_by_chance_are_told_apart():
    sizes = [(8, 7), (5, 6), (3, 9), (8, 7), (9, 3)]
    with counting_proofs() as proofs:
        assert_matches_at_sizes(transformer(), lambda B, T: [torch.randn(B, T, 8)], sizes)
    assert proofs.call_count == 2


# Each keeps the samples apart at the first sizes, and mixes them at the last.
MIXES_AT_SOME_SIZES = {
    "runs of four rows": (
        lambda h: h.reshape(-1, 4, 3).softmax(1).reshape(h.shape),
        [(3, 8), (5, 4), (2, 6)],
    ),
    "a view that becomes a transpose": (
        lambda h: h.reshape(6, -1, 3).cumsum(1).reshape(h.shape),
        [(6, 2), (2, 3), (3, 4), (4, 3)],
    ),
    "a roll by the length": (lambda h: h.roll(h.shape[1], 0), [(2, 4), (3, 6), (3, 4)]),
    "an axis that follows the length": (
        lambda h: h.softmax(int(h.shape[1] < 5)),
        [(3, 4), (5, 2), (3, 6)],
    ),
}


@pytest.mark.parametrize("case", MIXES_AT_SOME_SIZES)
@pytest.mark.parametrize("place", range(3))
def test_a_size_at_which_samples_mix_is_refused_in_that_step(case, place):
    function, (*apart, mixed) = MIXES_AT_SOME_SIZES[case]

    def forward(m, h):
        for number, layer in enumerate(m.layers):
            h = layer(h).tanh()
            h = h + (function(h) if number == place else h.softmax(2))
        return h

    model = Lambda(forward, layers=nn.ModuleList(nn.Linear(3, 3) for _ in range(3)))
    clipper = fastdp.Clipper(model, 1.0)
    for size in apart:
        clipper.backward(wavy_losses(model, torch.randn(*size, 3)))
    model.zero_grad()
    with pytest.raises(FastDPError, match="mixes samples"):
        clipper.backward(wavy_losses(model, torch.randn(*mixed, 3)))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_layer_that_comes_to_differ_from_its_like_is_noticed():
    """The first layer's steps stood for the second's, until the second took another axis."""
    axes = [2, 2]

    def forward(m, h):
        for layer, axis in zip(m.layers, axes, strict=True):
            h = layer(h).softmax(axis)
        return h

    model = Lambda(forward, layers=nn.ModuleList(nn.Linear(3, 3) for _ in range(2)))
    clipper = fastdp.Clipper(model, 1.0)
    clipper.backward(wavy_losses(model, torch.randn(4, 5, 3)))
    for changed in range(2):
        axes[:] = [0 if number == changed else 2 for number in range(2)]
        with pytest.raises(FastDPError, match="mixes samples"):
            clipper.backward(wavy_losses(model, torch.randn(6, 2, 3)))


def test_a_node_with_another_number_of_outputs():
    model = Lambda(lambda m, x: m.last(m.first(x).unbind(1)[0]), first=mlp(3, 4), last=mlp(4, 2))
    assert_matches_at_sizes(model, lambda B, T: [torch.randn(B, T, 3)])


def test_a_layout_follows_the_sizes():
    """The rows are `[T, B]` flattened, so the layout's runs change with both."""

    def forward(m, x):
        rows = m.layer(x.transpose(0, 1).flatten(0, 1))
        return rows.view(x.shape[1], len(x), -1).sum(0)

    model = Lambda(forward, layer=mlp(3, 4, 2)).double()
    clipper = fastdp.Clipper(model, 1.0)
    with counting_proofs() as proofs:
        for size in (5, 7), (3, 2), (2, 6):
            x = torch.randn(*size, 3).double()
            model.zero_grad()
            clipper.backward(wavy_losses(model, x))
            assert_sums(model, loop(model, [x]), 1.0)
    assert proofs.call_count == 1


def test_replays_agree_with_new_proofs_on_random_programs():
    with comparing_with_new_proofs() as counts:
        for seed in range(150):
            r, model = random.Random(seed), programs.Program()
            clipper = fastdp.Clipper(model, 1.0)
            for _ in range(4):
                B, T = r.choice([2, 3, 4, 6, 7]), r.choice([1, 2, 3, 4, 5, 9])
                x, ids = torch.randn(B, T, programs.WIDTH), torch.randint(7, (B, T))
                clipper.backward(programs.losses_of(model, x, ids, None, seed))
    assert counts["replayed"] > 50
