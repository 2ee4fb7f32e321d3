"""Whole private steps, on each backend in turn."""

import gc
import traceback
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastdp
from fastdp.ops import backends
from tests.truth import every_layer, flat_grad, loop, mlp, stock_copy, wavy_losses

pytestmark = pytest.mark.slow


@pytest.fixture(params=["torch", "native", "triton"])
def backend(request, device, monkeypatch):
    if reason := backends.package(request.param).why_missing(device):
        pytest.skip(reason)
    monkeypatch.setenv("FASTDP_BACKEND", request.param)
    return request.param


def stepper(model, noise_multiplier, **options):
    clipper = fastdp.Clipper(model, 10.0, **options)
    inner = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    optimizer = fastdp.DPOptimizer(inner, clipper, noise_multiplier, 4, seed=3)

    def step(*batches):
        optimizer.zero_grad()
        for batch in batches:
            clipper.backward(wavy_losses(model, batch))
        optimizer.step()

    return step


def test_noisy_training_follows_the_loop(backend, device):
    model = every_layer().to(device)
    truth = stock_copy(model).cpu().double()
    step, inner = stepper(model, 0.01), torch.optim.SGD(truth.parameters(), 0.05, momentum=0.9)
    for index in range(2):
        ids = torch.randint(11, (3, 6), device=device)
        step(ids[:2], ids[2:])
        assert backends.last_used["add_noise"] == backend
        each = loop(truth, [ids])
        sums = [torch.tensordot(each.factors(10.0), grads, 1) for grads in each.grads.values()]
        fastdp.ops.add_noise_(sums, 0.1, 4, seed=3, step=index)  # float64: the reference stream.
        for parameter, total in zip(truth.parameters(), sums, strict=True):
            parameter.grad = total
        inner.step()
        assert (flat_grad(model) - flat_grad(truth)).norm() < 2e-5 * flat_grad(truth).norm()


def test_steps_repeat_bit_for_bit(backend, device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    first, ids = every_layer().to(device), torch.randint(11, (2, 6), device=device)
    second = stock_copy(first)
    torch.use_deterministic_algorithms(True)  # Also fills new tensors with NaN.
    try:
        for model in (first, second):
            stepper(model, 1.0)(ids)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(flat_grad(first), flat_grad(second))


class HostReads(TorchDispatchMode):
    """Notes the ops whose result the host would have to wait for."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        # On a CPU, where that costs nothing, the host looks whether any sample's rows cancel.
        callers = (frame.name for frame in traceback.extract_stack())
        if waits & set(func.tags) and not (args[0].is_cpu and "resolved" in callers):
            self.seen.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_proven_step_never_waits_for_the_device(dtype, schedule, device):
    step = stepper(every_layer().to(device, dtype), 1.0, schedule=schedule)
    ids = torch.randint(11, (4, 6), device=device)
    step(ids, ids)
    with HostReads() as reading:
        ids.sum().item()
    if device == "cuda":  # This also sees inside the ops.
        torch.cuda.set_sync_debug_mode("error")
    try:
        with HostReads() as proven:
            step(ids, ids)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert reading.seen
    assert not proven.seen


@pytest.mark.parametrize("finish", ["backward", "scalar backward", "nothing"])
def test_no_activation_outlives_its_step(finish):
    model, x = mlp(8, 8, 8), torch.randn(4, 8)
    clipper, held = fastdp.Clipper(model, 1.0), weakref.ref(x.untyped_storage())
    gc.disable()  # Memory on a device must not wait for the collector.
    try:
        losses = wavy_losses(model, x)
        if finish == "backward":
            clipper.backward(losses)
        elif finish == "scalar backward":
            losses.mean().backward()
        del losses, x
        assert held() is None
    finally:
        gc.enable()
