"""Each kind of layer with rows that belong to users of unequal size, and mixtures of experts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import weight_norm

import fastdp
from tests.engine.rows.oracle import layouts_of, passes_of
from tests.truth import (
    TOLERANCE,
    Lambda,
    assert_sums,
    every_layer,
    flat_grad,
    loop_over_losses,
    randomised,
    routes_of,
    wavy_losses,
)

# Shuffled, with a user of none, and two whose rows are padded to one length.
USERS = torch.tensor([4, 0, 3, 4, 1, 4, 1, 3, 4, 1, 3, 1, 5, 4])


def tied():
    def forward(m, ids):
        return F.linear(m.table(ids).tanh() + m.table(ids.flip(1)), m.table.weight)

    return Lambda(forward, table=nn.Embedding(11, 4, padding_idx=1))


def on_table(layer):
    return randomised(nn.Sequential(nn.Embedding(11, 20), layer))


class Masked(nn.Module):
    def forward(self, weight):
        return weight * (weight.detach() > 0)


MODELS = {
    "every layer": every_layer,
    "tied": tied,
    "masked": lambda: on_table(
        parametrize.register_parametrization(nn.Linear(20, 30), "weight", Masked())
    ),
    "weight norm": lambda: on_table(weight_norm(nn.Linear(20, 30))),
    "spectral norm": lambda: on_table(
        nn.utils.parametrizations.spectral_norm(nn.Linear(20, 3))
    ).eval(),
    "slow rule": lambda: on_table(
        Lambda(lambda m, h: m.both(h, h.sin()), both=nn.Bilinear(20, 20, 2))
    ),
    "position table": lambda: on_table(
        Lambda(
            lambda m, h: (h + m.places)[h[..., 0] > -9].view(h.shape)[:, 1:],
            places=nn.Parameter(torch.ones(6, 20)),
        )
    ),
}


def by_user(each):
    return each.new_zeros(6).index_add(0, USERS, each)


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("routes", [None, "ghost", "keep", "stream"])
@pytest.mark.parametrize("case", MODELS)
def test_matches_the_loop(case, routes, schedule):
    model, ids = MODELS[case](), torch.randint(11, (len(USERS), 6))
    truth = loop_over_losses(model, lambda model: by_user(wavy_losses(model, ids)))
    clipper = fastdp.Clipper(model, truth.middle_bound, routes=routes, schedule=schedule)
    for part in (torch.arange(6) < 3, torch.arange(6) >= 3):
        clipper.backward(by_user(wavy_losses(model, ids)), part)
    assert_sums(model, truth, truth.middle_bound, 3 * TOLERANCE[torch.float32])
    torch.testing.assert_close(clipper.norms.double(), truth.norms, rtol=1e-4, atol=0)
    grads = fastdp.per_sample_gradients(clipper, by_user(wavy_losses(model, ids)))
    torch.testing.assert_close(
        {name: grad.double() for name, grad in grads.items()}, truth.grads, rtol=1e-3, atol=1e-3
    )


def test_a_weight_with_only_some_of_the_rows_axes():
    def losses(model):
        return torch.zeros(6).double().index_add(0, USERS, model(x).sin().sum(2).flatten())

    model = Lambda(lambda m, x: x * m.places, places=nn.Parameter(torch.randn(7, 3))).double()
    x = torch.randn(2, 7, 3).double()
    fastdp.Clipper(model, 1.0).backward(losses(model))
    assert_sums(model, loop_over_losses(model, losses), 1.0, 1e-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [2, 40], ids=["ghost", "stream"])
def test_a_user_whose_rows_cancel_moves_the_sum_by_at_most_the_bound(rows, dtype):
    model, users = (
        nn.Linear(24, 24, bias=False).to(dtype),
        torch.tensor([0] * rows + [1, 2, 3, 4, 4]),
    )
    x = torch.randn(len(users), 24).to(dtype)
    x[:rows] = 100 * x[0] + 0.01 * x[:rows]
    signs = torch.randn(24) * (1 - 2 * (torch.arange(len(users)) % 2))[:, None]
    clipper, sums = fastdp.Clipper(model, 0.01), []
    for first in (0, rows):
        model.zero_grad()
        each = (model(x[first:]) * signs[first:]).sum(1)
        clipper.backward(each.new_zeros(5).index_add(0, users[first:], each))
        sums.append(flat_grad(model))
    assert (sums[0] - sums[1]).norm() <= 0.01 * (1.02 if dtype == torch.bfloat16 else 1.001)


def mixture(m, x, choices):
    """A choice of 3 is for no expert."""
    rows, (chosen, order) = m.first(x).flatten(0, 1), choices.flatten().sort()
    ends = torch.bincount(chosen, minlength=4)[:3].cumsum(0).int()
    sent, live = rows[order // 2], (chosen < 3)[:, None]
    if x.dtype == torch.float64:
        # The grouped product has no float64.
        hidden = torch.einsum("npd,nd->np", m.up[chosen % 3], sent).sin()
        found = torch.einsum("ndp,nd->np", m.down[chosen % 3], hidden)
    else:
        hidden = torch.where(
            live, F.grouped_mm(torch.where(live, sent, 0), m.up.mT, offs=ends), 0
        ).sin()
        found = F.grouped_mm(hidden, m.down, offs=ends)
    found = torch.where(live, found, 0)
    return torch.zeros_like(found).index_copy(0, order, found).view(*choices.shape, -1).sum(2)


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("samples", [1, 4])
def test_experts_in_one_grouped_product(samples, schedule):
    up, down = (nn.Parameter(0.3 * torch.randn(3, 12, 8)) for _ in range(2))
    model = Lambda(mixture, first=nn.Linear(3, 8), up=up, down=down)
    x, choices = torch.randn(samples, 20, 3), torch.randint(4, (samples, 20, 2))
    choices[0] = 1
    truth = loop_over_losses(model, lambda model: wavy_losses(model, x.double(), choices))
    clipper = fastdp.Clipper(model, truth.middle_bound, schedule=schedule)
    assert passes_of(clipper, wavy_losses(model, x, choices)) == 1 + (schedule == "two_pass")
    assert_sums(model, truth, truth.middle_bound)
    assert {routes_of(clipper)[name] for name in ("up", "down")} == {"ghost"}
    assert set(layouts_of(clipper).values()) == {"proved"}
    grads = fastdp.per_sample_gradients(clipper, wavy_losses(model, x, choices))
    torch.testing.assert_close(grads["down"].double(), truth.grads["down"], rtol=1e-4, atol=1e-4)
