"""Whole models against the loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastdp
from fastdp.ops import backends
from tests.truth import (
    TOLERANCE,
    Lambda,
    assert_matches_loop,
    assert_sums,
    every_layer,
    flat_grad,
    loop,
    mlp,
    stock_copy,
    wavy_losses,
)

both_schedules = pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])


@pytest.mark.slow
@both_schedules
@pytest.mark.parametrize("routes", [None, "ghost", "keep", "stream"])
@pytest.mark.parametrize("backend", ["torch", "native", "triton"])
def test_every_layer_on_every_backend(backend, routes, schedule, device, monkeypatch):
    if reason := backends.package(backend).why_missing(device):
        pytest.skip(reason)
    monkeypatch.setenv("FASTDP_BACKEND", backend)
    backends.last_used.clear()
    ids = torch.randint(11, (2 if backend == "triton" else 6, 6), device=device)
    assert_matches_loop(every_layer().to(device), [ids], routes=routes, schedule=schedule)
    pinned = backends.package(backend).KERNELS.keys() & backends.last_used.keys()
    ran = {name for name in pinned if backends.last_used[name] == backend}
    assert "kept_clipped_sums" in ran
    if backend != "native":  # Native kernels take only the shapes at which they are the faster.
        assert ran == pinned


def test_losses_may_be_a_column():
    def losses(model, x, y):
        return F.mse_loss(model(x), y, reduction="none")

    assert_matches_loop(nn.Linear(4, 1), [torch.randn(6, 4), torch.randn(6, 1)], losses)


@both_schedules
def test_in_place_operations_after_layers(schedule):
    def forward(m, x):
        hidden = m.norm(m.conv(x).relu_())
        hidden += x
        return m.out(m.inner(hidden.relu_()).relu_()).mul_(2)

    layers = {"conv": nn.Conv1d(4, 4, 3, padding=1), "norm": nn.GroupNorm(2, 4)}
    model = Lambda(forward, **layers, inner=nn.Linear(5, 6), out=nn.Linear(6, 2))
    assert_matches_loop(model, [torch.randn(4, 4, 5)], schedule=schedule)


def tied(padding_idx):
    def forward(m, ids):
        return m.head(m.mix(m.table(ids) + m.table(ids.roll(1, 1))).tanh())

    model = Lambda(forward, table=nn.Embedding(9, 6, padding_idx), mix=mlp(6, 6), head=mlp(6, 9))
    model.head[0].weight = model.table.weight
    return model


def reusing(layer, shape):
    def forward(m, x):
        m.layer(2 * x)  # Its result is never used.
        return m.layer(m.layer(x).tanh())

    return Lambda(forward, layer=layer), shape


@both_schedules
@pytest.mark.parametrize("routes", [None, "ghost", "keep"])
@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize(
    "case",
    [
        lambda: (tied(None), None),
        lambda: (tied(2), None),
        lambda: reusing(nn.Linear(6, 6), (3, 6)),
        lambda: reusing(nn.Conv1d(3, 3, 3, padding=1), (3, 6)),
        lambda: reusing(nn.LayerNorm(6), (3, 6)),
    ],
    ids=["tied", "tied with padding", "linear", "conv", "norm"],
)
def test_parameters_with_several_sites(case, samples, routes, schedule):
    model, shape = case()
    x = torch.randint(9, (samples, 5)) if shape is None else torch.randn(samples, *shape)
    clipper = assert_matches_loop(model, [x], routes=routes, schedule=schedule)
    assert shape is not None or clipper.plan[0].route != "keep"


@both_schedules
def test_two_forward_calls_with_one_loss_per_sample(schedule):
    def losses(model, real, fake):
        return F.softplus(-model(real)) + F.softplus(model(fake))

    inputs = [torch.randn(5, 4), torch.randn(5, 4)]
    assert_matches_loop(mlp(4, 6, 1), inputs, losses, schedule=schedule)


@both_schedules
def test_checkpointing(schedule):
    model = Lambda(lambda m, ids: checkpoint(m.body, ids, use_reentrant=False), body=every_layer())
    assert_matches_loop(model, [torch.randint(11, (4, 6))], schedule=schedule)


@pytest.mark.parametrize("seed", range(6))
def test_frozen_parameters_are_left_out_of_the_norm(seed):
    torch.manual_seed(seed)
    model = every_layer()
    for parameter in model.parameters():
        parameter.requires_grad_(bool(torch.rand(()) < 0.5))
    assert_matches_loop(model, [torch.randint(11, (4, 6))])


def test_the_model_may_be_unfrozen_cast_and_given_new_parameters_after_set_up():
    model, x = mlp(3, 4, 2), torch.randn(5, 3)
    model[0].requires_grad_(False)
    clipper = fastdp.Clipper(model, 0.5)
    clipper.backward(wavy_losses(model, x))
    model.zero_grad()
    model[2].weight = nn.Parameter(torch.randn(2, 4))
    model.requires_grad_(True).double()
    clipper.backward(wavy_losses(model, x.double()))
    assert_sums(model, loop(model, [x]), 0.5, TOLERANCE[torch.float64])


@both_schedules
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(dtype, backward_inside, schedule, device):
    model = Lambda(lambda m, ids: m.a(ids) + m.b(ids)[:, 0, :3], a=every_layer(), b=tied(None))
    model, ids = model.to(device), torch.randint(9, (5, 6), device=device)
    truth, stock = loop(model, [ids]), stock_copy(model)
    clipper = fastdp.Clipper(model, truth.middle_bound, schedule=schedule)
    with torch.autocast(device, dtype):
        assert torch.equal(model(ids), stock(ids))
        losses = wavy_losses(model, ids)
    with torch.autocast(device, dtype, enabled=backward_inside):
        clipper.backward(losses)
    assert_sums(model, truth, truth.middle_bound, TOLERANCE[dtype])


@both_schedules
@pytest.mark.parametrize("routes", ["ghost", "keep"])
def test_splitting_a_batch_changes_nothing(routes, schedule):
    model, ids = every_layer(), torch.randint(11, (64, 6))
    truth = loop(model, [ids])
    clipper = fastdp.Clipper(model, truth.middle_bound, routes=routes, schedule=schedule)
    for part in ids.split([16, 0, 1, 16, 31]):
        clipper.backward(wavy_losses(model, part))
    assert_sums(model, truth, truth.middle_bound)
    assert clipper.norms.shape == (31,)


def test_a_proved_step_is_one_backward_pass_from_the_first():
    model, passes = mlp(3, 4, 2), []
    clipper = fastdp.Clipper(model, 1.0)
    for samples in (8, 9, 5, 12):
        losses = wavy_losses(model, torch.randn(samples, 3))
        losses.register_hook(lambda grad: passes.append(len(grad)))
        clipper.backward(losses)
    assert passes == [8, 9, 5, 12]


def test_inputs_get_their_ordinary_gradient():
    model, x = mlp(3, 4, 2), torch.randn(5, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(wavy_losses(model, x).sum(), x)
    clipper = fastdp.Clipper(model, 1e-3, loss_scale=64.0)
    torch.testing.assert_close(torch.autograd.grad(wavy_losses(model, x).sum(), x)[0], expected)
    assert all(parameter.grad is None for parameter in model.parameters())
    clipper.backward(wavy_losses(model, x))
    torch.testing.assert_close(x.grad, expected)


def test_loss_scale_rescues_small_fp16_gradients_and_is_taken_out_again():
    def tiny_losses(model, x):
        return 1e-8 * wavy_losses(model, x)

    model, x = mlp(8, 8, 4), torch.randn(5, 8)
    truth = loop(model, [x], tiny_losses)
    clipper = fastdp.Clipper(model, truth.middle_bound, loss_scale=2.0**24)
    with torch.autocast("cpu", torch.float16):
        clipper.backward(tiny_losses(model, x))
    assert_sums(model, truth, truth.middle_bound, TOLERANCE[torch.float16])
    torch.testing.assert_close(clipper.norms.double(), truth.norms, rtol=1e-2, atol=0)


def test_a_newer_clipper_takes_over():
    model, x = mlp(3, 2), torch.randn(1, 3)
    old, new = fastdp.Clipper(model, 1.0), fastdp.Clipper(model, 1e-3)
    with pytest.raises(fastdp.FastDPError, match="took over"):
        old.backward(wavy_losses(model, x))
    old.remove()
    new.backward(wavy_losses(model, x))
    assert flat_grad(model).norm() == pytest.approx(1e-3, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"max_grad_norm": 0}, ValueError),
        ({"max_grad_norm": float("nan")}, ValueError),
        ({"max_grad_norm": float("inf")}, ValueError),
        ({"max_grad_norm": "1"}, TypeError),
        ({"max_grad_norm": None}, TypeError),
        ({"max_grad_norm": [1.0]}, ValueError),
        ({"clipping": "per_sample"}, ValueError),
        ({"schedule": "three_pass"}, ValueError),
        ({"loss_reduction": "none"}, ValueError),
        ({"loss_scale": -1}, ValueError),
        ({"routes": "fast"}, ValueError),
        ({"routes": {"missing": "keep"}}, ValueError),
        ({"routes": {"0": "stream"}}, ValueError),
        ({"routes": 3}, TypeError),
    ],
)
def test_bad_arguments_are_named(options, error):
    model = nn.Sequential(nn.Conv1d(1, 1, 1))
    with pytest.raises(error, match=next(iter(options))):
        fastdp.Clipper(model, **{"max_grad_norm": 1.0, **options})
    assert type(model[0]) is nn.Conv1d


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (torch.mean, ValueError),
        (lambda losses: losses.expand(2, 4), ValueError),
        (torch.detach, ValueError),
        (list, TypeError),
    ],
)
def test_bad_losses_are_named(spoil, error):
    model = mlp(3, 2)
    clipper = fastdp.Clipper(model, 1.0)
    with pytest.raises(error, match="losses"):
        clipper.backward(spoil(wavy_losses(model, torch.randn(4, 3))))


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
def test_padding_samples_add_nothing(schedule):
    model, ids = every_layer(), torch.randint(11, (5, 6))
    keep = torch.tensor([True, False, True, True, False])
    truth = loop(model, [ids[keep]])
    clipper = fastdp.Clipper(model, truth.middle_bound, schedule=schedule)
    with pytest.raises(ValueError, match="5 samples"):
        clipper.backward(wavy_losses(model, ids), keep[:4])
    # Padding by a BatchMemoryManager counts on top of the user's own mask.
    unpadded = torch.arange(5) < 4
    clipper.__fastdp_core__.sum.hooks.sample_mask.register(lambda: unpadded)
    clipper.backward(wavy_losses(model, ids), keep | ~unpadded)
    assert_sums(model, truth, truth.middle_bound)
