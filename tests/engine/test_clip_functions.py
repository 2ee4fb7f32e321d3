"""Each clipping mode against its definition, and on neighbouring batches."""

import math
import weakref

import pytest
import torch
from torch import nn

import fastdp
from fastdp import FastDPError
from tests.truth import Lambda, every_layer, flat_grad, loop, mlp, randomised, wavy_losses

SCHEDULES = ["one_pass", "two_pass"]


def assert_sums_by_group(model, truth, groups):
    """`groups` lists names of parameters with their bound."""
    parameters = dict(model.named_parameters())
    clipped = []
    for names, bound in groups:
        norms = torch.cat([truth.grads[name].flatten(1) for name in names], 1).norm(dim=1)
        clipped += (norms > bound).tolist()
        for name in names:
            expected = torch.tensordot((bound / norms).clamp(max=1), truth.grads[name], 1)
            torch.testing.assert_close(parameters[name].grad, expected, rtol=1e-9, atol=1e-11)
    assert any(clipped)
    assert not all(clipped)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("form", ["number", "mapping", "list"])
def test_per_layer(form, schedule):
    model, ids = every_layer().double(), torch.randint(11, (6, 6))
    truth = loop(model, [ids])
    names, bound = list(truth.grads), truth.middle_bound
    if form == "number":
        layers = {name.split(".")[0] for name in names}
        groups = [([n for n in names if n.startswith(f"{one}.")], bound / 3) for one in layers]
    elif form == "mapping":
        rest = [name for name in names if not name.startswith("head")]
        groups = [(["head.weight"], 2.0), (["head.bias"], 9.0), (rest, bound)]
        bound = {"head": 2.0, "head.bias": 9.0, "": bound}
    else:
        bound = [1.0 + i for i in range(len(names))]
        groups = [([name], one) for name, one in zip(names, bound, strict=True)]
    clipper = fastdp.Clipper(model, bound, clipping="per_layer", schedule=schedule, loss_scale=4.0)
    for part in ids.split([4, 2]):
        clipper.backward(wavy_losses(model, part))
    assert_sums_by_group(model, truth, groups)
    assert clipper.max_grad_norm == pytest.approx(math.hypot(*(one for _, one in groups)))
    torch.testing.assert_close(clipper.norms, truth.norms[4:])


def test_per_layer_holds_no_records_of_finished_layers():
    alive, seen = [], []

    def forward(m, x):
        for layer in m.layers:
            x = layer(x.tanh())
            x.register_hook(
                lambda g: (
                    alive.append(sum(r() is not None for r in seen)),
                    seen.append(weakref.ref(g.untyped_storage())),
                )[1]
            )
        return x

    def most_alive(clipping):
        model = Lambda(forward, layers=nn.ModuleList(nn.Linear(30, 30) for _ in range(6)))
        clipper = fastdp.Clipper(model, 1.0, clipping=clipping)
        clipper.backward(wavy_losses(model, torch.randn(8192, 30)))  # Smaller ones may gather.
        found = alive[-1]
        seen.clear()
        return found

    assert most_alive("per_layer") <= 1
    assert most_alive("flat") == 5


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_automatic(schedule):
    model, x = mlp(3, 4, 2).double(), torch.randn(5, 3).double()
    truth = loop(model, [x])
    clipper = fastdp.Clipper(model, 7.0, clipping="automatic", schedule=schedule, loss_scale=8.0)
    clipper.backward(wavy_losses(model, x))
    for name, parameter in model.named_parameters():
        expected = torch.tensordot(7 / (truth.norms + 0.01), truth.grads[name], 1)
        torch.testing.assert_close(parameter.grad, expected)


def hostile_samples(dtype):
    row = torch.randn(1, 1, 6)
    cancelling = torch.cat([row, -row * (1 + 2**-7), row * 0], 1)
    large = torch.finfo(dtype).max ** 0.5
    yield from (torch.randn(1, 3, 6) * size for size in (0, 1e-6, 1, 300, large))
    yield from (cancelling * size for size in (100, large))
    yield from (torch.full((1, 3, 6), poison) for poison in (math.inf, math.nan))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, "autocast"])
@pytest.mark.parametrize("clipping", ["flat", "per_layer", "automatic", "adaptive"])
def test_one_more_sample_moves_the_sum_by_at_most_the_bound(clipping, dtype, schedule):
    def forward(m, x):
        return m.body(x) * m.scale + x @ m.body[0].weight.T[:, :2]

    autocast, dtype = dtype == "autocast", torch.float32 if dtype == "autocast" else dtype
    body = nn.Sequential(nn.Linear(6, 40), nn.LayerNorm(40), nn.Linear(40, 2))
    model = randomised(Lambda(forward, body=body, scale=nn.Parameter(torch.ones(2)))).to(dtype)
    clipper = fastdp.Clipper(model, 0.5, clipping=clipping, schedule=schedule, loss_scale=2.0)
    others, moves = torch.randn(3, 3, 6), []

    def total(x, keep):
        model.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            losses = model(x.to(dtype)).float().sum((1, 2))
        clipper.backward(losses, keep)
        core = clipper.__fastdp_core__
        return torch.cat([core.sum.total(slot).flatten() for slot in core.slots])

    without = total(torch.cat([others, others[:1]]), torch.arange(4) < 3)
    for sample in hostile_samples(dtype):
        moves.append((total(torch.cat([others, sample]), None) - without).norm().item())
    assert 0.3 < max(moves) <= 0.5 * (1 + 1e-4)
    assert not any(map(math.isnan, moves))
    assert moves[-1] < 1e-6


@pytest.mark.parametrize(
    ("bound", "clipping", "message"),
    [
        ([1.0], "per_layer", "1 bounds for 4"),
        ({"0": 1.0}, "per_layer", r"no bound for parameter '2\.weight'"),
        ({"": 1.0, "1": 1.0}, "per_layer", "names '1'"),
        ({"": 0.0}, "per_layer", "above zero"),
        ({"": 1.0}, "flat", "per_layer"),
    ],
)
def test_bad_bounds(bound, clipping, message):
    with pytest.raises(ValueError, match=message):
        fastdp.Clipper(mlp(3, 4, 2), bound, clipping=clipping)


def test_a_parameter_that_is_unfrozen_without_a_bound_is_refused():
    model = mlp(3, 4, 2)
    model[0].requires_grad_(False)
    clipper = fastdp.Clipper(model, {"2": 1.0}, clipping="per_layer")
    model.requires_grad_(True)
    with pytest.raises(FastDPError, match=r"'0\.weight'"):
        clipper.backward(wavy_losses(model, torch.randn(4, 3)))


def test_noise_follows_the_total_of_the_bounds():
    model = mlp(100, 100, 100)
    clipper = fastdp.Clipper(model, {"0": 3.0, "2": 4.0}, clipping="per_layer")
    fastdp.DPOptimizer(torch.optim.SGD(model.parameters(), 0), clipper, 2.0, 1, seed=0).step()
    assert flat_grad(model).std().item() == pytest.approx(10, rel=0.02)
