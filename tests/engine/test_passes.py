"""Sample grads may gather before they are used, and that changes no result."""

import sys

import pytest
import torch
from torch import nn

import fastdp
from fastdp import FastDPError
from fastdp._engine import objective
from fastdp.ops import backends
from tests.truth import Lambda, every_layer, flat_grad, mlp, wavy_losses


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("clipping", ["flat", "per_layer"])
def test_the_sum_does_not_depend_on_how_many_gather(clipping, schedule, monkeypatch):
    model, ids, sums = every_layer().double(), torch.randint(11, (6, 6)), []
    poison = torch.tensor([1, 1, torch.nan, 1, 1, 1]).double().view(-1, 1, 1)
    # Sample 2 is finite in the later layers only.
    model.up.register_forward_hook(lambda _, x, y: y.register_hook(poison.mul) and None)
    clipper = fastdp.Clipper(model, 3.0, clipping=clipping, schedule=schedule)
    for patience in (0, 3000, 12_000, 1 << 30):
        monkeypatch.setattr(objective, "_CPU_PATIENCE", patience)
        model.zero_grad()
        for _ in range(2):
            clipper.backward(wavy_losses(model, ids), keep=torch.arange(6) != 4)
        sums.append(flat_grad(model))
    assert sums[0].isfinite().all() and sums[0].any()
    for other in sums[1:]:
        torch.testing.assert_close(other, sums[0], rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("patience", [0, 1 << 30])
def test_a_non_finite_sample_adds_to_no_later_group(patience, monkeypatch):
    """Backward passes the layers from the last to the first, and only the middle one sees NaN."""
    monkeypatch.setattr(objective, "_CPU_PATIENCE", patience)
    layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))
    model = Lambda(lambda m, x: sum(f(x[:, [n]]) for n, f in enumerate(m.layers)), layers=layers)
    clipper = fastdp.Clipper(model, 100.0, clipping="per_layer")
    clipper.backward(model(torch.tensor([[1.0, 1.0, 1.0], [2.0, torch.nan, 2.0]])))
    assert flat_grad(model).tolist() == [1, 1, 3]


def test_a_gradient_that_is_changed_while_its_layer_waits_is_refused():
    held = []

    def forward(m, x):
        h = m.first(x)
        h.register_hook(lambda _: held[0].mul_(2) is None or None)
        y = m.second(h)
        y.register_hook(held.append)
        return y

    model = Lambda(forward, first=nn.Linear(3, 4), second=nn.Linear(4, 2))
    with pytest.raises(FastDPError, match=r"'second\.weight' was changed in place"):
        fastdp.Clipper(model, 1.0).backward(wavy_losses(model, torch.randn(4, 2, 3)))


def steady_step(layers, clipping):
    model = mlp(*[16] * (layers + 1))
    clipper = fastdp.Clipper(model, 1.0, clipping=clipping)
    optimizer = fastdp.DPOptimizer(torch.optim.SGD(model.parameters(), 0.01), clipper, 1.0, 4)

    def step(samples):
        optimizer.zero_grad()
        clipper.backward(wavy_losses(model, torch.randn(samples, 16)))
        optimizer.step()

    step(5)
    step(7)
    return step


@pytest.mark.parametrize("clipping", ["flat", "per_layer"])
def test_small_layers_share_their_kernel_calls(clipping, monkeypatch):
    step, run, names = steady_step(20, clipping), backends.run, []
    monkeypatch.setattr(backends, "run", lambda name, *args: names.append(name) or run(name, *args))
    step(3)
    norms, sums = (
        ["grouped_ghost_norms", "kept_norms"],
        ["grouped_clipped_sums", "kept_clipped_sums"],
    )
    assert sorted(names) == sorted([*norms, *sums, "clip_factors", "add_noise"])


def calls_into_fastdp(function):
    modules = []
    sys.setprofile(lambda frame, event, _: event == "call" and modules.append(frame.f_globals))
    try:
        function()
    finally:
        sys.setprofile(None)
    return sum(module.get("__name__", "").startswith("fastdp.") for module in modules)


@pytest.mark.skipif(bool(backends.package("native").why_missing("cpu")), reason="needs the C++")
def test_a_layer_costs_few_python_calls_at_a_new_batch_size():
    few, many = (steady_step(layers, "flat") for layers in (10, 30))
    assert (calls_into_fastdp(lambda: many(9)) - calls_into_fastdp(lambda: few(9))) / 20 <= 80
