import copy
import io

import pytest
import torch
from torch import nn

import fastdp
from fastdp import FastDPError
from tests.truth import Lambda, flat_grad, loop, mlp, stock_copy, wavy_losses


def private(model, noise=1.0, bound=1.0, divisor=1, seed=None, kind=torch.optim.SGD):
    clipper = fastdp.Clipper(model, bound)
    inner = kind(model.parameters(), lr=0.1)
    return clipper, fastdp.DPOptimizer(inner, clipper, noise, divisor, seed=seed)


def noise_of_a_step(model, optimizer):
    optimizer.zero_grad()
    optimizer.step()
    return flat_grad(model)


def test_without_noise_training_follows_the_loop(device):
    model = mlp(4, 6, 2).to(device)
    truth = stock_copy(model).cpu().double()
    truth_optimizer = torch.optim.AdamW(truth.parameters(), lr=0.1)
    clipper, optimizer = private(model, noise=0.0, bound=0.8, divisor=7, kind=torch.optim.AdamW)
    for samples in (5, 9, 1, 6):
        x = torch.randn(samples, 4, device=device)
        optimizer.zero_grad()
        clipper.backward(wavy_losses(model, x))
        optimizer.step()
        each = loop(truth, [x])
        for name, parameter in truth.named_parameters():
            parameter.grad = torch.tensordot(each.factors(0.8), each.grads[name], 1) / 7
        truth_optimizer.step()
    for found, expected in zip(model.parameters(), truth.parameters(), strict=True):
        torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("samples", [0, 3, None], ids=["empty", "three", "no backward"])
def test_every_trainable_parameter_gets_the_same_noise_scale(samples, dtype, device):
    parts = {name: nn.Linear(200, 200, bias=False) for name in ("used", "unused", "frozen")}
    model = Lambda(lambda m, x: m.used(x), **parts).to(device, dtype)
    model.frozen.requires_grad_(False)
    clipper, optimizer = private(model, noise=3.0, bound=0.5, divisor=10, seed=0)
    if samples is not None:
        clipper.backward(wavy_losses(model, torch.randn(samples, 200).to(device, dtype)))
    optimizer.step()
    for layer in (model.used, model.unused):
        assert layer.weight.grad.float().std().item() == pytest.approx(0.15, rel=0.015)
    assert model.frozen.weight.grad is None


def test_no_two_tensors_steps_or_runs_share_noise():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(2)))
        optimizer = private(model)[1]
        draws += [noise_of_a_step(model, optimizer).view(2, -1) for _ in range(2)]
    assert (torch.cat(draws).corrcoef() - torch.eye(8)).abs().max() < 0.06


def test_a_seed_repeats_a_run_but_resuming_never_repeats_a_step():
    model = mlp(5, 5)
    optimizer = private(model, seed=7)[1]
    first = noise_of_a_step(model, optimizer)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second = noise_of_a_step(model, optimizer)
    assert not torch.equal(first, second)

    optimizer.load_state_dict(saved)
    assert not torch.equal(noise_of_a_step(model, optimizer), second)
    model.zero_grad()
    fresh = private(model, seed=7)[1]
    assert torch.equal(noise_of_a_step(model, fresh), first)
    model.zero_grad()
    resumed = private(model, seed=7)[1]
    resumed.load_state_dict(saved)
    assert torch.equal(noise_of_a_step(model, resumed), second)


def test_saved_state_has_format_1_and_a_bad_one_changes_nothing():
    optimizer = private(mlp(2, 2))[1]
    state = copy.deepcopy(optimizer.state_dict())
    assert state["fastdp"] == {"version": 1, "steps": 0}
    state["param_groups"][0]["lr"] = 5.0
    for damaged in ({"version": 2, "steps": 0}, {"version": 1, "steps": -1}, None):
        with pytest.raises(ValueError, match="state_dict"):
            optimizer.load_state_dict({**state, "fastdp": damaged})
    assert optimizer.param_groups[0]["lr"] == 0.1
    del state["fastdp"]
    optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["lr"] == 5.0


@pytest.mark.filterwarnings("error")
def test_schedulers_closures_and_hooks_reach_the_inner_optimizer():
    model, x, hooked = nn.Linear(1, 1, bias=False), torch.ones(1, 1), []
    clipper, optimizer = private(model, noise=0.0, bound=10.0)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.register_step_post_hook(lambda *args: hooked.append(True))
    scheduler, start = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), model.weight.item()

    def closure():
        optimizer.zero_grad()
        clipper.backward(model(x))
        return "result"

    for _ in range(2):
        assert optimizer.step(closure) == "result"
        scheduler.step()
    assert start - model.weight.item() == pytest.approx(0.15, rel=1e-5)
    assert len(hooked) == 2


@pytest.mark.parametrize("unscale", [False, True])
def test_a_grad_scaler_is_refused(unscale):
    model, scaler = mlp(3, 2), torch.amp.GradScaler("cpu")
    (clipper, optimizer), before = private(model), model[0].weight.clone()
    clipper.backward(scaler.scale(wavy_losses(model, torch.randn(4, 3))))
    if unscale:
        scaler.unscale_(optimizer)
    with pytest.raises(FastDPError, match="loss_scale"):
        scaler.step(optimizer)
    assert torch.equal(model[0].weight, before)
    with pytest.raises(FastDPError, match="GradScaler"):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.step()


def test_the_optimizer_must_hold_exactly_the_trainable_parameters():
    model = mlp(3, 3, 2)
    clipper = fastdp.Clipper(model, 1.0)
    with pytest.raises(FastDPError, match="not in the clipper's model"):
        fastdp.DPOptimizer(torch.optim.SGD(mlp(3, 3).parameters()), clipper, 1.0, 4)
    optimizer = fastdp.DPOptimizer(torch.optim.SGD(model[0].parameters()), clipper, 1.0, 4)
    with pytest.raises(FastDPError, match=r"'2\.weight' is trainable but not in the optimizer"):
        optimizer.step()
    optimizer.add_param_group({"params": model[2].parameters()})
    optimizer.step()
    clipper.remove()
    with pytest.raises(FastDPError, match="removed"):
        optimizer.step()


def test_a_parameter_frozen_after_backward_does_not_move():
    model = mlp(3, 3, 2)
    clipper, optimizer = private(model)
    clipper.backward(wavy_losses(model, torch.randn(4, 3)))
    before = model[0].requires_grad_(False).weight.clone()
    optimizer.step()
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"noise": -1}, ValueError, "noise_multiplier"),
        ({"divisor": 0}, ValueError, "expected_batch_size"),
        ({"seed": 1.5}, TypeError, "seed"),
        ({"seed": 2**64}, ValueError, "seed"),
        ({"kind": torch.optim.LBFGS}, FastDPError, "LBFGS"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        private(mlp(2, 2), **options)
