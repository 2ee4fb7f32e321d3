"""The kinds of parallelism that are refused by name."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import fastdp
from fastdp import FastDPError
from fastdp._distributed import pipeline
from fastdp.losses import fused_cross_entropy
from tests.distributed.pair import on_two_ranks, own_group
from tests.distributed.runs import cpu_mesh, private, rows, sharded
from tests.training import small_model
from tests.truth import wavy_losses


@on_two_ranks
def test_other_clipping_under_fsdp():
    model = sharded(small_model())
    for clipping in ("flat", "automatic", "adaptive"):
        schedule = "one_pass" if clipping == "flat" else "two_pass"
        with pytest.raises(FastDPError, match=f"FSDP2.*{clipping}.*{schedule}"):
            fastdp.Clipper(model, 1.0, clipping=clipping, schedule=schedule)
    assert fastdp.ModuleValidator.is_valid(model)


@on_two_ranks
def test_sharding_after_the_clipper():
    model = small_model()
    clipper = fastdp.Clipper(model, 1.0, schedule="two_pass")
    with pytest.raises(FastDPError, match="Shard the model first"):
        clipper.backward(wavy_losses(sharded(model), rows(2)))


@on_two_ranks
def test_ranks_that_shard_different_models():
    model = small_model()
    model[0].bias.requires_grad_(dist.get_rank() == 0)
    with pytest.raises(FastDPError, match="different models"):
        fastdp.Clipper(sharded(model), 1.0, schedule="two_pass")


@on_two_ranks
def test_hybrid_replicas_with_different_weights():
    torch.manual_seed(dist.get_rank())
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
    model = sharded(nn.Linear(2, 2), mesh=mesh)
    with pytest.raises(FastDPError, match="different weights"):
        private(model, clipper=fastdp.Clipper(model, 1.0, schedule="two_pass")).step()


@on_two_ranks
def test_fsdp1():
    model = FullyShardedDataParallel(small_model(), device_id=torch.device("cpu"))
    with pytest.raises(FastDPError, match="FSDP1"):
        fastdp.Clipper(model, 1.0)


@on_two_ranks
def test_tensor_parallelism():
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model = parallelize_module(small_model(), cpu_mesh(), {"2": ColwiseParallel()})
    with pytest.raises(FastDPError, match="Tensor and pipeline"):
        fastdp.Clipper(model, 1.0)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(small_model(), mesh["tensor"], {"2": ColwiseParallel()})
    with pytest.raises(FastDPError, match="Tensor and pipeline"):
        fastdp.Clipper(sharded(model, mesh=mesh["data"]), 1.0, schedule="two_pass")


@on_two_ranks
def test_pipeline_parallelism():
    from torch.distributed.pipelining import PipelineStage

    model = small_model()
    fastdp.Clipper(model, 1.0)
    stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
    with pytest.raises(FastDPError, match="PipelineStage"):
        stage.submod(rows(2))
    with pytest.raises(FastDPError, match="PipelineStage"):
        fastdp.Clipper(model, 1.0)


@on_two_ranks
def test_a_pipeline_stage_that_is_older_than_every_clipper():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model = small_model()
    stage = PipelineStage(model, 0, 1, torch.device("cpu"), group=own_group())
    pipeline._stages.clear()  # An earlier test's clipper may have seen it being made.
    fastdp.Clipper(model, 1.0)
    with pytest.raises(RuntimeError) as raised:
        ScheduleGPipe(stage, 1).step(rows(2))
    assert "The model is in a PipelineStage" in f"{raised.value} {raised.value.__cause__}"


@on_two_ranks
def test_the_norm_of_a_sum_that_is_sharded():
    model = sharded(small_model())
    clipper = fastdp.Clipper(model, 1.0, schedule="two_pass")
    with pytest.raises(FastDPError, match="FSDP2"):
        fastdp.track_unclipped_norm(clipper)
    clipper.backward(wavy_losses(model, rows(2)))
    stats = fastdp.gradient_stats(clipper)
    assert (stats.samples, stats.grad_norm) == (2, None)
    assert "2 samples" in repr(stats)


@on_two_ranks
def test_a_monitor_and_a_fused_loss_outside_the_forward_under_fsdp():
    model = sharded(nn.Linear(2, 4))
    with pytest.raises(FastDPError, match="NormMonitor does not support FSDP2"):
        fastdp.NormMonitor(model)
    with pytest.raises(FastDPError, match="inside the forward"):
        fused_cross_entropy(torch.ones(3, 2), model.weight, torch.zeros(3, dtype=torch.long))


class Augmented(TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] + dist.get_rank(),)


def datasets_in_the_order_of(seed):
    order = torch.randperm(200, generator=torch.Generator().manual_seed(seed))
    x = torch.arange(400.0).view(200, 2)
    split = Subset(Augmented(x), order.tolist())
    yield from (split, Subset(split, range(100)), ConcatDataset([TensorDataset(x), split]))
    yield from (TensorDataset(x[order].bfloat16()), x[order].numpy())
    yield [{"ids": [i, 1], "other": object()} for i in order.tolist()]


@on_two_ranks
def test_ranks_that_hold_the_records_in_different_orders():
    def step(dataset):
        torch.manual_seed(0)
        optimizer = private(nn.parallel.DistributedDataParallel(small_model()))
        loader = fastdp.PoissonLoader(dataset, sample_rate=1e-9, collate_fn=list)
        optimizer.account(loader, fastdp.Accountant("rdp"))
        assert next(iter(loader.batch_sampler)) == []
        optimizer.step()

    for dataset in datasets_in_the_order_of(0):
        step(dataset)
    for dataset in datasets_in_the_order_of(dist.get_rank()):
        with pytest.raises(FastDPError, match="same records in the same order"):
            step(dataset)
