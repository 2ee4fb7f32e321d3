"""Each layer's rows go to their own samples, however they are laid out and whatever came before."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from fastdp import FastDPError
from tests.engine.rows.oracle import layouts_of, passes_of
from tests.truth import (
    Lambda,
    assert_matches_at_sizes,
    assert_sums,
    loop,
    mlp,
    randomised,
    routes_of,
    wavy_losses,
)

SCHEDULES = ["one_pass", "two_pass"]


def sequences(samples, length):
    return [torch.randn(samples, length, 3)]


def body():
    return randomised(nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Linear(5, 3)))


def two_views_folded(m, x):
    both = m.body(torch.cat([x, x.sin()]).flatten(0, 1)).view(2, *x.shape)
    return both[0] * both[1]


def sorted_by_data(m, x):
    h = m.body(x)
    order = x[:, 0, 0].argsort()
    return m.body(h[order])[order.argsort()]


LAYOUTS = {
    "time-major": lambda m, x: m.body(x.transpose(0, 1)).transpose(0, 1),
    "batch in the middle": lambda m, x: m.body(x.transpose(0, 1)[None])[0].transpose(0, 1),
    "folded": lambda m, x: m.body(x.flatten(0, 1)).view(x.shape),
    "folded time-major": lambda m, x: (
        m.body(x.transpose(0, 1).flatten(0, 1)).view(x.transpose(0, 1).shape).transpose(0, 1)
    ),
    "two views, folded": two_views_folded,
    "two layouts of one layer": lambda m, x: m.body(x) * m.body(x.transpose(0, 1)).transpose(0, 1),
    "broadcast": lambda m, x: x * m.body(torch.ones_like(x[:1]).cumsum(1)),
    "shared table": lambda m, x: x * m.body(torch.ones_like(x[0]).cumsum(0)),
    "a table and the data": lambda m, x: m.body(x) * m.body(torch.ones_like(x[0]).cumsum(0)),
    "constant rows for each sample": lambda m, x: x * m.body(torch.ones_like(x)),
    "first token only": lambda m, x: m.body(x.flatten(0, 1)).view(x.shape)[:, 0],
    "sorted by the data": sorted_by_data,
    "one sample at a time": lambda m, x: torch.stack([m.body(sample) for sample in x]),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("case", LAYOUTS)
def test_matches_the_loop(case, schedule):
    model = Lambda(LAYOUTS[case], body=body())
    assert (
        "slow"
        not in routes_of(assert_matches_at_sizes(model, sequences, schedule=schedule)).values()
    )


@pytest.mark.parametrize("given", [False, True], ids=["made inside", "an input"])
@pytest.mark.parametrize("leading", [(), (1,)])
def test_position_ids_without_a_batch_axis(leading, given):
    def positions(x):
        return torch.arange(x.shape[1]).view(*leading, -1)

    model = Lambda(lambda m, x, *ids: x + m.table(*ids or [positions(x)]), table=nn.Embedding(5, 3))

    def losses(model, x):
        return wavy_losses(model, x, *[positions(x)] * given)

    clipper = assert_matches_at_sizes(model, sequences, losses_fn=losses)
    assert routes_of(clipper) == {"table.weight": "ghost"}


@pytest.mark.parametrize("routes", ["ghost", "keep"])
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("views_first", [False, True])
def test_the_augmentations_of_a_sample_are_clipped_together(axes, routes, views_first):
    conv = getattr(nn, f"Conv{axes}d")(2, 4, 2, padding=1, groups=2)
    model = randomised(
        nn.Sequential(conv, nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(4 * 4**axes, 2))
    )

    def losses(model, x):
        views = x.transpose(0, 1) if views_first else x
        each = wavy_losses(model, views.flatten(0, 1)).view(views.shape[:2])
        return each.mean(0 if views_first else 1)

    def draw(samples, views):
        return [torch.randn(samples, views, 2, *[3] * axes)]

    assert_matches_at_sizes(model, draw, losses_fn=losses, routes=routes)


def by_index_add(each, counts):
    owners = torch.arange(len(counts)).repeat_interleave(counts)
    return each.new_zeros(len(counts)).index_add(0, owners, each)


def by_split(each, counts):
    return torch.stack([part.sum() for part in each.split(counts.tolist())])


def by_one_hot(each, counts):
    owners = torch.arange(len(counts)).repeat_interleave(counts)
    return F.one_hot(owners, len(counts)).T.to(each) @ each


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("add_up", [by_index_add, by_split, by_one_hot])
def test_users_with_equally_many_records_at_first(add_up, schedule):
    model = nn.Sequential(nn.Embedding(7, 3), body()).double()
    clipper = fastdp.Clipper(model, 1.0, schedule=schedule)

    def losses(model, ids, counts):
        records = ids[torch.arange(4) < counts[:, None]]
        tokens = model(torch.stack([records, 6 - records], 1)).view(-1, 3).sin().sum(1)
        return add_up(tokens.view(-1, 2).sum(1), counts)

    for counts in ([2, 2, 2], [2, 2, 2], [1, 4, 1], [3, 1, 2], [1, 1, 1], [1, 3, 4]):
        inputs = [torch.randint(7, (3, 4)), torch.tensor(counts)]
        model.zero_grad()
        clipper.backward(losses(model, *inputs))
        assert_sums(model, loop(model, inputs, losses), 1.0, 1e-11)


def experts(m, x, choices):
    rows, chosen = m.body(x).flatten(0, 1), choices.flatten()
    output = torch.zeros_like(rows)
    for number, expert in enumerate(m.experts):
        (tokens,) = (chosen == number).nonzero(as_tuple=True)
        output.index_add_(0, tokens, expert(rows[tokens]) * m.gate(rows)[tokens, number, None])
    return output.view(x.shape)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_experts_that_are_evenly_loaded_at_first(schedule):
    loads = iter([[[0, 1], [0, 1], [1, 0]]] * 2 + [[[0, 0], [0, 1], [1, 1]], [[1, 1]] * 3])
    model = Lambda(experts, body=body(), gate=mlp(3, 2), experts=nn.ModuleList([body(), body()]))

    def draw(samples, length):
        return [*sequences(samples, length), torch.tensor(next(loads))]

    assert_matches_at_sizes(model, draw, [(3, 2)] * 4, schedule=schedule)


@pytest.mark.parametrize("case", LAYOUTS)
def test_a_proved_layout_takes_one_pass_from_the_first_step(case):
    model = Lambda(LAYOUTS[case], body=body())
    clipper = fastdp.Clipper(model, 1.0)
    for size in [(4, 4), (6, 4), (5, 3), (30, 5), (2, 7)]:
        assert passes_of(clipper, wavy_losses(model, *sequences(*size))) == 1
        assert set(layouts_of(clipper).values()) == {"proved"}


def test_a_sample_with_nan_spoils_no_other_when_folded():
    model, (x,) = Lambda(LAYOUTS["folded time-major"], body=body()), sequences(4, 4)
    x[1, 2, 0] = torch.nan
    fastdp.Clipper(model, 1.0).backward(wavy_losses(model, x))
    assert_sums(model, loop(model, [x[[0, 2, 3]]]), 1.0)


@pytest.mark.parametrize("length", [4, 8])
def test_a_scalar_loss_over_rows_that_are_not_batch_first_is_refused(length):
    model = Lambda(lambda m, x: m.body(x).transpose(0, 1).flatten(0, 1), body=body())
    views = Lambda(lambda m, x: m.body(torch.cat([x, -x])), body=body())
    time_major = Lambda(lambda m, x: m.body(x).transpose(0, 1), body=body())
    transposed = Lambda(lambda m, x: m.body(x.transpose(0, 1)), body=body())
    for one in (model, views, time_major, transposed):
        fastdp.Clipper(one, 1.0)
        with pytest.raises(FastDPError, match="batch-first"):
            one(*sequences(4, length)).sin().mean().backward()


def assert_exact_in_turn(model, steps):
    """Each step is a losses function and an input."""
    clipper = fastdp.Clipper(model.double(), 1.0)
    for losses, x in steps:
        model.zero_grad()
        clipper.backward(losses(model, x.double()))
        assert_sums(model, loop(model, [x], losses), 1.0, 1e-11)


def test_layouts_that_alternate():
    def time_major(model, x):
        return model(x.transpose(0, 1)).sin().sum((0, 2))

    assert_exact_in_turn(body(), [(f, *sequences(4, 4)) for f in [wavy_losses, time_major] * 2])


def test_views_and_lengths_that_both_change():
    def losses(model, x):
        rows = model(x.transpose(0, 1).flatten(0, 2))
        return rows.view(x.shape[1], len(x), -1).sin().sum((0, 2))

    assert_exact_in_turn(body(), [(losses, torch.randn(4, *size, 3)) for size in [(1, 4), (2, 3)]])


def test_a_silent_call_does_not_borrow_another_calls_layout():
    def gated(gate):
        return lambda m, x: (m(x) + gate * m(x.transpose(0, 1)).transpose(0, 1).sin()).sum((1, 2))

    assert_exact_in_turn(body(), [(gated(gate), *sequences(4, 4)) for gate in (0, 0, 1)])


def test_a_scalar_loss_over_picked_rows_is_refused():
    model = Lambda(lambda m, x, picked: m.head(m.body(x)[picked]), body=body(), head=mlp(3, 2))
    fastdp.Clipper(model, 1.0)
    with pytest.raises(FastDPError, match="picked"):
        model(*sequences(3, 4), torch.arange(4).expand(3, 4) < 2).sin().mean().backward()
