"""Work goes to the model's device, which need not be the current one."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import fastdp
from fastdp.__main__ import main
from fastdp.kernels import native
from tests.cuda.dispatching import tensors_in
from tests.cuda.support import SCHEDULES, assert_clipped_sum, grads_of, loop, private
from tests.cuda.watching import watch
from tests.training import make_private
from tests.truth import TOLERANCE, Lambda, mlp, wavy_losses


def test_a_step_runs_its_kernels_with_their_device_current(other_device):
    model, x = mlp(4, 8, 2).to(other_device), torch.randn(3, 4, device=other_device)
    clipper, optimizer = private(model)
    with watch() as seen:
        clipper.backward(wavy_losses(model, x))
        optimizer.step()
    assert seen.named("fastdp.add_noise") and not seen.strays
    assert {launch.stream.device for launch in seen.launches} == {other_device}
    assert torch.cuda.current_device() == 0


def test_check_stays_on_the_device_that_it_was_given(other_device, monkeypatch):
    kernel, current = native.KERNELS["clip_factors"], set()
    noting = lambda *args: (current.add(torch.cuda.current_device()), kernel.run(*args))[1]  # noqa: E731
    monkeypatch.setitem(native.KERNELS, "clip_factors", kernel._replace(run=noting))
    command = f"check --device {other_device} --backend native --dtype fp32 --kernel clip_factors"
    assert main(command.split()) == 0 and current == {other_device.index}


def test_noise_is_refused_while_its_own_device_captures(other_device, monkeypatch):
    capturing = lambda: torch.cuda.current_device() == other_device.index  # noqa: E731
    sums = [torch.zeros(4, device=other_device)]
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", capturing)
    with pytest.raises(fastdp.FastDPError, match="CUDA graph"):
        fastdp.ops.add_noise_(sums, 1.0)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_model_on_two_devices(device, other_device, schedule):
    def forward(m, x):
        return m.second(m.first(x).tanh().to(m.second.weight.device))

    model = Lambda(forward, first=nn.Linear(4, 8).to(device), second=nn.Linear(8, 2))
    model.second.to(other_device)
    x, options = torch.randn(3, 4, device=device), SCHEDULES[schedule]
    truth = loop(model, [x])
    clipper = fastdp.Clipper(model, truth.middle_bound, **options)
    clipper.backward(wavy_losses(model, x))
    model.zero_grad()
    sides = [torch.cuda.Stream(one) for one in (device, other_device)]
    torch.cuda.synchronize(device), torch.cuda.synchronize(other_device)
    with torch.cuda.stream(sides[0]), torch.cuda.stream(sides[1]):
        with watch() as seen:
            clipper.backward(wavy_losses(model, x))
        tolerance = TOLERANCE[torch.float32]
        assert_clipped_sum(grads_of(model), truth, truth.middle_bound, tolerance, **options)
    assert {launch.stream for launch in seen.named("fastdp.")} == set(sides)
    assert not seen.own_races


@pytest.fixture
def collectives(monkeypatch):
    """The devices that they were given. Every other rank says the same as this one."""
    devices = []

    def all_gather(rows, own, group):
        devices.append(own.device)
        for row in rows:
            row.copy_(own)

    monkeypatch.setattr(dist, "all_gather", all_gather)
    monkeypatch.setattr(dist, "all_reduce", lambda flat, group: devices.append(flat.device))
    return devices


def test_ranks_talk_on_the_device_of_the_model(other_device, process_group, collectives):
    model, x = mlp(4, 8, 2).to(other_device), torch.randn(3, 4, device=other_device)
    clipper, inner = fastdp.Clipper(model, 1.0), torch.optim.SGD(model.parameters(), 0.1)
    optimizer = fastdp.DPOptimizer(inner, clipper, 1.0, 8, process_group=process_group(2, rank=1))
    clipper.backward(wavy_losses(model, x))
    with watch() as seen:
        optimizer.step()
    # A first step compares the replicas' weights and looks for a leftover `clip_grad_norm_`. The
    # other wait reads what the ranks said.
    assert seen.waits.total() == 3
    optimizer.noise_multiplier = -1
    with pytest.raises(ValueError, match="noise_multiplier"):
        optimizer.step()
    assert collectives == [other_device] * 3


@pytest.mark.parametrize("target", ["cpu", "cuda:1"])
def test_a_checkpoint_is_loaded_onto_the_device_of_the_model(device, other_device, target):
    engine, saved, optimizer, _ = make_private(model=mlp(4, 5, 2).to(device))
    extras, file = {"best": torch.ones(2, device=device), "random": torch.ones(2)}, io.BytesIO()
    engine.save_checkpoint(path=file, module=saved, optimizer=optimizer, checkpoint_dict=extras)

    def load(**options):
        engine, model, optimizer, _ = make_private(model=mlp(4, 5, 2).to(target))
        file.seek(0)
        found = engine.load_checkpoint(path=file, module=model, optimizer=optimizer, **options)
        torch.testing.assert_close(model.state_dict(), saved.state_dict(), check_device=False)
        return found

    found = load()
    assert found["best"].device == torch.device(target) and found["random"].is_cpu
    assert {tensor.device for tensor in found["module_state_dict"].values()} == {
        found["best"].device
    }
    assert load(torch_load_kwargs={"map_location": "cuda:0"})["random"].is_cuda


@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_a_checkpoint_may_hold_a_tensor_that_wraps_others(device, source):
    """As quantised weights and the states of 8-bit optimizers do."""
    (engine, model, _, _), file = make_private(), io.BytesIO()
    extras = {"pair": TwoTensor(torch.ones(2, device=source), torch.ones(2, device=source))}
    with torch.serialization.safe_globals([TwoTensor]):
        engine.save_checkpoint(path=file, module=model, checkpoint_dict=extras)
        file.seek(0)
        pair = engine.load_checkpoint(path=file, module=model)["pair"]
    assert pair.is_cpu and pair.a.is_cpu and pair.a.tolist() == [1, 1]


def sharded(model, device, ranks=(1,), offload=True):
    names = ("replicas", "shards")[-len(ranks) :]
    mesh = init_device_mesh(device, ranks, mesh_dim_names=names)
    policy = CPUOffloadPolicy() if offload else OffloadPolicy()
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, offload_policy=policy)
    return model


@pytest.mark.parametrize("schedule", ["two_pass", "per_layer"])
def test_fsdp_with_shards_on_the_cpu(device, process_group, schedule):
    process_group(1)
    model, x, options = mlp(4, 8, 2), torch.randn(4, 4), SCHEDULES[schedule]
    truth, before = loop(model, [x]), copy.deepcopy(model.state_dict())
    clipper = fastdp.Clipper(sharded(model, device), truth.middle_bound, **options)
    optimizer = fastdp.DPOptimizer(torch.optim.SGD(model.parameters(), 1.0), clipper, 0.0, 1)
    for half in x.to(device).chunk(2):
        clipper.backward(wavy_losses(model, half))
    optimizer.step()
    assert all(parameter.grad.to_local().is_cpu for parameter in model.parameters())
    sums = {name: before[name] - after.to_local() for name, after in model.state_dict().items()}
    assert_clipped_sum(sums, truth, truth.middle_bound, TOLERANCE[torch.float32], **options)


def test_replicas_of_shards_on_the_cpu_talk_on_the_gpu(device, process_group, collectives):
    process_group(2)
    model = sharded(mlp(4, 8, 2), device, (2, 1))
    clipper, optimizer = private(model, clipping="per_layer")
    clipper.backward(wavy_losses(model, torch.randn(3, 4, device=device)))
    optimizer.step()
    assert len(collectives) == 3 and set(collectives) == {torch.device(device, 0)}


def test_fsdp_reduces_on_the_stream_that_made_the_sums(device, process_group):
    process_group(1)
    model = sharded(mlp(4, 8, 2), device, offload=False)
    clipper, x = fastdp.Clipper(model, 1.0, clipping="per_layer"), torch.randn(3, 4, device=device)
    clipper.backward(wavy_losses(model, x))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        losses = wavy_losses(model, x)
    torch.cuda.current_stream().wait_stream(side)
    with watch() as seen:
        clipper.backward(losses)
    reducing = [launch for launch in seen.launches if "_distributed/sharded_sum.py" in launch.place]
    assert {launch.stream.stream_id for launch in reducing} == {0}


class WithoutFloat64(TorchDispatchMode):
    """Refuses what MPS refuses."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = tensors_in((args, kwargs, result))
        if any(t.is_cuda for t in tensors) and any(t.dtype == torch.float64 for t in tensors):
            raise TypeError(f"{op} asks for float64, which the device lacks")
        return result


def test_nothing_needs_float64_on_the_device(device, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", "torch")  # As on any device but CUDA.
    model = nn.Sequential(nn.Embedding(7, 4), mlp(4, 2)).to(device)
    ids = torch.randint(7, (3, 2), device=device)
    truth = loop(model, [ids])
    clipper, optimizer = private(model, 1e3)
    with WithoutFloat64():
        clipper.backward(wavy_losses(model, ids))
        found = fastdp.gradient_stats(clipper).grad_norm
        optimizer.step()
        verdict = fastdp.verify(model, wavy_losses, ids)
    total = torch.cat([grads.sum(0).flatten() for grads in truth.grads.values()])
    assert found == pytest.approx(total.norm().item(), rel=1e-5)
    assert verdict and "Compared in float32" in verdict.notes[0]


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30, float("inf")])
def test_the_reported_norm_has_the_range_of_float64(device, size):
    model = nn.Linear(4, 1, bias=False).to(device)
    clipper = fastdp.Clipper(model, 1.0)
    clipper.backward(model(torch.ones(1, 4, device=device)))
    model.weight.grad.fill_(size)
    assert fastdp.gradient_stats(clipper).grad_norm == pytest.approx(2 * size, rel=1e-6, abs=0)
