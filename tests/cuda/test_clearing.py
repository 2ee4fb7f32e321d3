"""CUDA's `_foreach_zero_`, behind `zero_grad(set_to_none=False)`, leaves versions as they were."""

import math

import pytest
import torch

import fastdp
from tests.truth import mlp, wavy_losses


def bound_after(device, between, weight=1.0, change=None):
    """One step without noise, after two backward calls on eight samples that are not clipped."""
    model, x = mlp(4, 8, 2).to(device), torch.randn(8, 4, device=device)
    if change:
        change(model)
    clipper = fastdp.Clipper(model, 1e3, clipping="adaptive")
    inner = torch.optim.SGD(model.parameters(), 0.1, foreach=True)
    optimizer = fastdp.DPOptimizer(inner, clipper, 0.0, 8)
    clipper.backward(weight * wavy_losses(model, x))
    between(optimizer)
    clipper.backward(wavy_losses(model, x))
    optimizer.step()
    return clipper.max_grad_norm


def expected(samples):
    return pytest.approx(1e3 * math.exp(-0.2 * samples / 2 / 8))


@pytest.mark.parametrize("weight", [1.0, 0.0])
def test_a_batch_that_is_tried_again_is_counted_once(device, weight):
    assert bound_after(device, lambda one: one.zero_grad(set_to_none=False), weight) == expected(8)


def through_data(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad.data.zero_()


def like_new_lora(model):
    """The first layer's gradient is then zero."""
    torch.nn.init.zeros_(model[-1].weight)


@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize("change", [None, like_new_lora])
@pytest.mark.parametrize(
    "clear",
    [lambda one: one.original_optimizer.zero_grad(False), through_data],
    ids=["inner optimizer", "data"],
)
def test_also_if_something_else_cleared_it(device, clear, change, on_cpu):
    assert bound_after("cpu" if on_cpu else device, clear, change=change) == expected(8)


@pytest.mark.parametrize("weight", [1.0, 0.0])
def test_batches_that_were_not_cleared_all_count(device, weight):
    assert bound_after(device, lambda _: None, weight) == expected(16)


def test_a_first_gradient_of_zero_is_not_taken_for_a_cleared_one(device):
    assert bound_after(device, lambda _: None, change=like_new_lora) == expected(16)
