"""No sample adds more than C, whatever it holds."""

import random

import pytest
import torch
from torch import nn

import fastdp
from tests.truth import Lambda, assert_sums, flat_grad, loop, mlp, wavy_losses

ROUNDING = {torch.float32: 2e-4, torch.float16: 1e-3, torch.bfloat16: 4e-3}
every_route = pytest.mark.parametrize("routes", ["ghost", "keep", "stream"])
every_dtype = pytest.mark.parametrize("dtype", ROUNDING)
every_backend = pytest.mark.parametrize("backend", ["auto", "torch"])


def contribution(layer, x, g, bound, **options):
    """The norm of what one sample adds, in units of the bound, for output gradient `g`."""
    layer.zero_grad()
    clipper = fastdp.Clipper(layer, bound, **options)
    clipper.backward((layer(x).float() * g.float()).flatten(1).sum(1))
    return flat_grad(layer).norm().item() / bound


def cancelling_rows(rng, rows, d, p, gap):
    """Pairs of rows whose products leave about `gap` of their size."""
    draw = rng.choice([torch.randn, lambda *shape: torch.ones(shape) * rng.uniform(1, 2)])
    a, g = draw(1, rows // 2, d), draw(1, rows // 2, p)
    nudge = 1 + gap * rng.choice([torch.randn(d), torch.randn(())])
    return torch.cat([a, a * nudge], 1), torch.cat([g, -g], 1)


@every_backend
@every_route
@every_dtype
@pytest.mark.parametrize("seed", range(12))
def test_nearly_cancelling_rows(seed, dtype, routes, backend, device, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", backend)
    rng = random.Random(seed)
    rows, d, p = rng.choice([2, 2, 4, 24]), rng.choice([3, 64, 900, 5000]), rng.choice([2, 300])
    layers = nn.Linear(d, p, bias=False), nn.Conv1d(d, p, 1, bias=False)
    for gap in (1e-1, 1e-2, 1e-3, 1e-4, 1e-6):
        a, g = (8 * t.to(device, dtype) for t in cancelling_rows(rng, rows, d, p, gap))
        bound = max((g.double().mT @ a.double()).norm().item() / 30, 0.1)
        for layer, x, grad in zip(layers, (a, a.mT), (g, g.mT), strict=True):
            found = contribution(layer.to(device, dtype), x, grad, bound, routes=routes)
            assert found <= 1 + ROUNDING[dtype]


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4, 1e-6])
@pytest.mark.parametrize("d", [8, 1000])
def test_an_embedding_that_cancels_its_tied_output_layer(d, gap, schedule):
    for _ in range(10):
        row = torch.full((1, 1, d), 100.0) * (1 + torch.rand(()))

        def forward(m, ids, row=row):
            return (m.table(ids) * row).sum(2) - m.head(row * (1 + gap))[..., 0]

        model = Lambda(forward, table=nn.Embedding(3, d), head=nn.Linear(d, 3, bias=False))
        model.head.weight = model.table.weight
        ids, bound = torch.zeros(1, 1).long(), gap * row.norm().item() / 30
        assert contribution(model, ids, torch.ones(1, 1), bound, schedule=schedule) <= 1.001


@every_backend
@every_route
@pytest.mark.parametrize("a_power", [-30, -23, -10, 0, 18, 25])
@pytest.mark.parametrize("g_power", [-30, -23, 0, 18, 25])
def test_underflow_and_overflow(a_power, g_power, routes, backend, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", backend)
    a, g = torch.randn(1, 3, 7) * 10.0**a_power, torch.randn(1, 3, 5) * 10.0**g_power
    bound = min(max(10.0 ** (a_power + g_power - 1), 1e-30), 1e30)
    assert contribution(nn.Linear(7, 5, bias=False), a, g, bound, routes=routes) <= 1.0001


@every_route
@pytest.mark.parametrize("size", [1e-4, 300.0])
def test_fp16_samples_are_kept_where_their_squares_leave_its_range(size, routes, device):
    layer = nn.Linear(16, 16).to(device).half()
    a, g = torch.randn(1, 4, 16, device=device).half(), size * torch.randn(1, 4, 16, device=device)
    assert contribution(layer, a, g, 5 * size, routes=routes) == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("lowered_by", ["matmul precision", "autocast"])
def test_torchs_precision_settings_do_not_reach_norms_or_sums(lowered_by, device, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", "torch")
    a, g = torch.randn(2, 4, 64, 256, device=device)

    def results():
        return fastdp.ops.linear_ghost_norms(a, g), fastdp.ops.linear_clipped_sum(a, g, a[:, 0, 0])

    expected, setting = results(), "medium" if lowered_by == "matmul precision" else "highest"
    torch.set_float32_matmul_precision(setting)
    try:
        with torch.autocast(device, enabled=lowered_by == "autocast"):
            assert all(map(torch.equal, results(), expected))
        assert torch.get_float32_matmul_precision() == setting
    finally:
        torch.set_float32_matmul_precision("highest")


@every_backend
@every_route
@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
def test_a_non_finite_sample_adds_nothing(poison, schedule, routes, backend, device, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", backend)
    model = Lambda(
        lambda m, x, ids: m.head(m.row(m.group(m.conv(x)) + m.table(ids))),
        conv=nn.Conv1d(2, 4, 3),
        group=nn.GroupNorm(2, 4),
        table=nn.Embedding(5, 6),
        row=nn.LayerNorm(6),
        head=mlp(6, 5, 2),
    ).to(device)
    x, ids = torch.randn(5, 2, 8, device=device), torch.randint(5, (5, 4), device=device)
    x[2, 1, 3], others = poison, [0, 1, 3, 4]
    truth = loop(model, [x[others], ids[others]])
    clipper = fastdp.Clipper(model, truth.middle_bound, routes=routes, schedule=schedule)
    clipper.backward(wavy_losses(model, x, ids))
    assert_sums(model, truth, truth.middle_bound)
    assert clipper.norms.isfinite().tolist() == [True, True, False, True, True]


@every_route
def test_a_sample_that_only_the_second_pass_sees_stays_within_the_bound(routes):
    layer, x = nn.Linear(8, 4), torch.randn(1, 3, 8)
    clipper = fastdp.Clipper(layer, 0.01, schedule="two_pass", routes=routes)
    for scales in ([0.0, 1.0], [0.1, 1.0], [1.0, torch.nan]):
        layer.zero_grad()
        output = layer(x)
        output.register_hook(lambda grad, scales=scales: grad * scales.pop(0))
        clipper.backward(output.sum((1, 2)))
        assert flat_grad(layer).norm() <= 0.01 * 1.0001
