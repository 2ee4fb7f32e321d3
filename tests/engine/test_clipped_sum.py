import pytest
import torch
from torch import nn

import fastdp
from fastdp import FastDPError
from tests.truth import flat_grad, mlp, wavy_losses


def private(model, **options):
    clipper = fastdp.Clipper(model, 1.0, **options)
    return clipper, fastdp.DPOptimizer(torch.optim.SGD(model.parameters(), 1.0), clipper, 0.0, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_sums_do_not_lose_small_samples(dtype):
    layer, x = nn.Linear(1, 1, bias=False, dtype=dtype), torch.ones(1, 1, dtype=dtype)
    clipper, _ = private(layer)
    clipper.backward(layer(x.expand(4096, 1)) / 2)
    for _ in range(64):  # Each is below half the spacing of numbers near 2048.
        clipper.backward(layer(x) / 2)
    assert layer.weight.grad.dtype == dtype
    assert layer.weight.grad.item() == 2048 + 32


@pytest.mark.parametrize(
    "clear",
    [
        lambda layer: layer.zero_grad(),
        lambda layer: layer.zero_grad(set_to_none=False),
        lambda layer: layer.weight.grad.data.zero_(),
    ],
)
def test_clearing_grad_clears_the_fp32_sum(clear):
    layer = nn.Linear(3, 2, bias=False, dtype=torch.bfloat16)
    clipper, x = private(layer)[0], torch.randn(4, 3).bfloat16()
    clipper.backward(wavy_losses(layer, x))
    once = flat_grad(layer)
    clear(layer)
    clipper.backward(wavy_losses(layer, x))
    assert torch.equal(flat_grad(layer), once)


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_half_written_sum_is_refused_until_cleared(schedule, set_to_none, monkeypatch):
    model, x = mlp(8, 8, 8), torch.randn(4, 8)
    clipper, optimizer = private(model, schedule=schedule)
    clipper.backward(wavy_losses(model, x))

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fastdp.ops.kept, "clipped_sums", interrupt)
        clipper.backward(wavy_losses(model, x))
    for call in (optimizer.step, lambda: clipper.backward(wavy_losses(model, x))):
        with pytest.raises(FastDPError, match="half written"):
            call()
    optimizer.zero_grad(set_to_none)
    clipper.backward(wavy_losses(model, x))
    optimizer.step()


def test_a_gradient_from_before_the_clipper_is_refused():
    model = mlp(3, 2)
    model(torch.randn(4, 3)).sum().backward()
    with pytest.raises(FastDPError, match="before the Clipper"):
        private(model)[1].step()


def test_an_unclipped_gradient_on_a_new_parameter_is_refused_however_it_is_dressed():
    model, head = mlp(3, 2), nn.Linear(2, 1)
    optimizer = private(model)[1]
    head(torch.randn(4, 2)).sum().backward()
    model.append(head)
    optimizer.add_param_group({"params": head.parameters()})
    for parameter in head.parameters():
        parameter.grad = parameter.grad / 2
    with pytest.raises(FastDPError, match=r"'1\.weight'.*not clipped"):
        optimizer.step()


def noise_scale(optimizer, model):
    optimizer.step()
    return flat_grad(model).std().item()


def test_the_noise_covers_the_largest_bound_in_the_sum_and_no_earlier_one():
    model = nn.Linear(100, 100)
    clipper = fastdp.Clipper(model, 3.0)
    optimizer = fastdp.DPOptimizer(torch.optim.SGD(model.parameters()), clipper, 1.0, 1)
    clipper.backward(model(torch.randn(2, 100)).sum(1) * 0)
    clipper.max_grad_norm = 1.0
    assert noise_scale(optimizer, model) == pytest.approx(3.0, rel=0.05)
    optimizer.zero_grad()
    assert noise_scale(optimizer, model) == pytest.approx(1.0, rel=0.05)


def test_a_sum_under_a_larger_bound_than_a_new_optimizers_must_be_cleared():
    model = nn.Linear(100, 100)
    clipper = fastdp.Clipper(model, 1e6)
    clipper.backward(model(torch.randn(2, 100)).sum(1))
    clipper.max_grad_norm = 1.0
    optimizer = fastdp.DPOptimizer(torch.optim.SGD(model.parameters()), clipper, 1.0, 1)
    with pytest.raises(fastdp.FastDPError, match="larger bound"):
        optimizer.step()
    optimizer.zero_grad()
    assert noise_scale(optimizer, model) == pytest.approx(1.0, rel=0.05)


def test_a_cleared_trial_run_leaves_no_bound_behind():
    model = nn.Linear(100, 100)
    clipper = fastdp.Clipper(model, 10.0)
    for bound in (10.0, 1.0):
        model.zero_grad()
        clipper.max_grad_norm = bound
        clipper.backward(model(torch.randn(2, 100)).sum(1))
    optimizer = fastdp.DPOptimizer(torch.optim.SGD(model.parameters()), clipper, 1.0, 1)
    assert noise_scale(optimizer, model) == pytest.approx(1.0, rel=0.05)


def test_a_sum_that_is_set_aside_keeps_its_sensitivity():
    model = nn.Linear(100, 100)
    clipper = fastdp.Clipper(model, 100.0)
    optimizer = fastdp.DPOptimizer(torch.optim.SGD(model.parameters()), clipper, 1.0, 1)
    clipper.backward(model(torch.randn(2, 100)).sum(1) * 0)
    clipped = clipper.__fastdp_core__.sum
    taken, clipper.max_grad_norm = clipped.set_aside(), 1.0
    fastdp.DPOptimizer(torch.optim.SGD(model.parameters()), clipper, 1.0, 1)
    clipped.restore(taken)
    assert noise_scale(optimizer, model) == pytest.approx(100.0, rel=0.05)
