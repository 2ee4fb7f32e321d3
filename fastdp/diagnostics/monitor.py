"""`fastdp.NormMonitor`: per-sample norms during ordinary training."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from fastdp.clipper import Clipper
from fastdp.clipping.phases import SUMS
from fastdp.clipping.schedules import Job, Measured
from fastdp.diagnostics.unowned import CompleteRecordPass
from fastdp.errors import FastDPError
from fastdp.nn.fsdp import sharded_modules


class NormMonitor:
    """Takes each sample's gradient norm, and gives `.grad` the ordinary gradient.

    Nothing is clipped or dropped, so nothing is private, and a `DPOptimizer` does not accept it.
    It takes the models and losses that a `Clipper` takes, and replaces the model's clipper.

    Args:
        model: It is converted in place.
        loss_reduction: Whether the loss is the "mean" or the "sum" over samples. Either way, a
            norm is that of one sample's own loss.
        extra_parameters: As for a `Clipper`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        loss_reduction: str = "mean",
        extra_parameters: Iterable[Tensor] | Mapping[str, Tensor] = (),
    ) -> None:
        if isinstance(model, nn.Module) and sharded_modules(model):
            raise FastDPError(
                "A NormMonitor does not support FSDP2. Monitor the unsharded model in one process."
            )
        self._clipper = Clipper(
            model, 1.0, loss_reduction=loss_reduction, extra_parameters=extra_parameters
        )
        self._clipper._diversion = self._write
        self._averages = loss_reduction == "mean"

    @property
    def norms(self) -> Tensor | None:
        """‖gᵢ‖ `[B]` of the last backward."""
        return self._clipper.norms

    def backward(self, losses: Tensor) -> None:
        """The backward of the mean or the sum of `losses`, `[B]`."""
        self._clipper._measured = None
        self._clipper.backward(losses)

    def remove(self) -> None:
        """Detaches the monitor. The model's layers are ordinary ones again."""
        self._clipper.remove()

    def _write(self, job: Job) -> None:
        if self._clipper._replication.group is not None:
            raise FastDPError(
                "A NormMonitor does not average gradients over ranks, and under it the model's "
                "DistributedDataParallel cannot. Monitor the unwrapped model in one process."
            )
        objective = job.proven.objective
        records = CompleteRecordPass(job.proven).run()
        # The pass has found each sample's own gradient, which is this many times its share.
        objective.seed = max(objective.samples, 1) if self._averages else 1
        with torch._C._AutoDispatchBelowAutograd():
            norms = job.factors(job.measure(records))[1]
            with job.sums.writing(job.slots), job.proven.phases.span(SUMS):
                job.sums.add(records, torch.full_like(norms, 1 / objective.seed))
        job.sums.start(objective.reached.values())
        objective.write_input_grads()
        self._clipper._measured = Measured(norms, job.squares, None, math.inf)
