"""An unclipped gradient never reaches `.grad`, and the contract survives compilation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastdp
from fastdp import FastDPError
from tests.truth import Lambda, assert_sums, every_layer, flat_grad, loop, mlp, wavy_losses


class Scales(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return grad * scale, (grad * x).sum(0)


OUTSIDE = nn.Parameter(torch.ones(4, 3))
UNSUPPORTED = {
    "custom function": (lambda m, x: Scales.apply(m.layer(x), m.scale), "'scale'.*custom"),
    "custom function of a derived weight": (
        lambda m, x: Scales.apply(m.layer(x), m.scale.exp()) * m.scale.exp(),
        "'scale'.*custom",
    ),
    "outside the model": (lambda m, x: m.layer(x) * OUTSIDE, "not a parameter of the"),
    "reentrant": (
        lambda m, x: checkpoint(m.layer, x.requires_grad_(), use_reentrant=True),
        "use_reentrant",
    ),
}


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize("case", UNSUPPORTED)
def test_a_refusal_leaves_the_sum_as_it_was(case, samples, schedule):
    parts = {"layer": nn.Linear(3, 3), "scale": nn.Parameter(torch.ones(3))}
    model, x = Lambda(lambda m, x: m.layer(x), **parts), torch.randn(samples, 3)
    clipper = fastdp.Clipper(model, 0.1, schedule=schedule)
    clipper.backward(wavy_losses(model, x))
    once, supported = flat_grad(model), model.function
    model.function, message = UNSUPPORTED[case]
    with pytest.raises(FastDPError, match=message):
        clipper.backward(wavy_losses(model, x))
    assert torch.equal(flat_grad(model), once)
    assert OUTSIDE.grad is None
    model.function = supported
    clipper.backward(wavy_losses(model, x))
    torch.testing.assert_close(flat_grad(model), 2 * once, rtol=1e-5, atol=1e-8)


def test_a_layer_added_after_set_up_is_refused_once():
    model, x = mlp(3, 3), torch.randn(4, 3)
    clipper = fastdp.Clipper(model, 1.0)
    model.append(nn.Linear(3, 2))
    with pytest.raises(FastDPError, match=r"'1\.\w+'.*added after"):
        clipper.backward(wavy_losses(model, x))
    clipper.backward(wavy_losses(model, x))
    assert_sums(model, loop(model, [x]), 1.0)


def test_a_held_gradient_that_is_overwritten_is_refused():
    def forward(m, x):
        (hooked := m.a(x)).register_hook(lambda grad: grad.mul_(2))
        return hooked + m.b(x)

    model = Lambda(forward, a=mlp(9, 9), b=mlp(9, 9))
    clipper = fastdp.Clipper(model, 1.0)
    with pytest.raises(FastDPError, match="changed in place"):
        clipper.backward(wavy_losses(model, torch.randn(4, 9)))


@pytest.mark.parametrize(
    "backward",
    [
        lambda model, x: model[0](x).sum().backward(),
        lambda model, x: model[0].weight.square().sum().backward(),
        lambda model, x: torch.autograd.grad(model(x).sum(), model[0].weight),
    ],
)
def test_a_backward_that_bypasses_the_clipper_is_refused(backward):
    model = mlp(3, 2).requires_grad_(False)
    fastdp.Clipper(model, 1.0)
    model.requires_grad_(True)
    with pytest.raises(FastDPError, match=r"clipper\.backward"):
        backward(model, torch.randn(4, 3))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_gradient_penalty_is_refused():
    model, x = mlp(3, 4, 1), torch.randn(4, 3, requires_grad=True)
    fastdp.Clipper(model, 1.0)
    with pytest.raises(FastDPError, match="create_graph"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


def test_a_batch_cannot_be_counted_twice():
    model = mlp(3, 2)
    clipper = fastdp.Clipper(model, 1.0)
    losses = wavy_losses(model, torch.randn(4, 3))
    clipper.backward(losses)
    once = flat_grad(model)
    with pytest.raises(RuntimeError, match="second time"):
        clipper.backward(losses)
    assert torch.equal(flat_grad(model), once)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def twice_and_in_place(m, ids):
    h = m.body(ids)
    return m.out((m.twice(h) + m.twice(h)).relu_()).relu_()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "schedule"), [("inductor", "one_pass"), ("aot_eager", "two_pass")]
)
def test_compiled_as_one_graph(backend, schedule, device, compiler):
    # Equal widths invite the compiler to reuse the buffers that records were taken from.
    model = Lambda(twice_and_in_place, body=every_layer(), twice=mlp(3, 8), out=mlp(*[8] * 5))
    clipper = fastdp.Clipper(model.to(device), 20.0, schedule=schedule)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    # The second size makes the graph dynamic, and the last is probed after a plain backward.
    for samples in (4, 4, 5, 16):
        ids = torch.randint(11, (samples, 6), device=device)
        model.zero_grad()
        clipper.backward(wavy_losses(compiled, ids))
        assert_sums(model, loop(model, [ids]), 20.0)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: F.linear(m.layer(x), m.layer.weight), "outside a DP layer"),
        (lambda m, x: m.layer(x).softmax(0), "mixes samples"),
    ],
)
def test_refusals_hold_when_compiled(forward, message, compiler):
    model = Lambda(forward, layer=nn.Linear(3, 3))
    clipper = fastdp.Clipper(model, 1.0)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with pytest.raises(FastDPError, match=message):
        clipper.backward(wavy_losses(compiled, torch.randn(4, 3)))
    assert model.layer.weight.grad is None


def test_a_scalar_loss_clips_when_the_clipper_is_given_the_compiled_model(compiler):
    model, x = mlp(3, 4, 2), torch.randn(5, 3)
    truth = loop(model, [x])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    fastdp.Clipper(compiled, truth.middle_bound)
    wavy_losses(compiled, x).mean().backward()
    assert_sums(model, truth, truth.middle_bound)


def test_guards_survive_swapped_tensors():
    model = nn.Sequential(nn.Linear(3, 3), nn.PReLU())
    clipper = fastdp.Clipper(model, 1.0)
    torch.utils.swap_tensors(model[1].weight, nn.Parameter(torch.ones(1)))
    x = torch.randn(4, 3)
    clipper.backward(wavy_losses(model, x))
    with pytest.raises(FastDPError, match=r"1\.weight"):
        model[1].weight.sum().backward()
    assert_sums(model, loop(model, [x]), 1.0)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", ["removed", "replaced"])
def test_a_gradient_is_not_lost_when_the_clipper_changes_after_forward(change, compiled, compiler):
    model = mlp(3, 2)
    clipper = fastdp.Clipper(model, 1.0)
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    losses = wavy_losses(run, torch.randn(4, 3))
    clipper.remove()
    with pytest.raises(FastDPError, match="forward pass again"):
        losses.mean().backward() if change == "removed" else fastdp.Clipper(model, 2).backward(
            losses
        )


def test_function_transforms_see_ordinary_layers():
    model, x = mlp(3, 4, 2), torch.randn(5, 3)
    expected = torch.func.vmap(torch.func.jacrev(model))(x)
    fastdp.Clipper(model, 1.0)
    jacobians = torch.func.vmap(torch.func.jacrev(model))(x)
    assert torch.equal(jacobians, expected)
    with pytest.raises(FastDPError):
        jacobians.sum().backward()
