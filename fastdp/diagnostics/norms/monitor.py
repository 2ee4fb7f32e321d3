"""`fastdp.NormMonitor`: per-sample norms during ordinary training."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from fastdp._clipper_core import ClipperCore, Settings
from fastdp._engine.backward import PreparedBackward
from fastdp._torch_compat.fsdp import sharded_modules
from fastdp.errors import FastDPError


class _MonitorCore(ClipperCore):
    """Writes the ordinary gradient where a clipper would write the clipped sum."""

    clips = False

    def write(self, prepared: PreparedBackward) -> None:
        if self.topology.group is not None:
            raise FastDPError(
                "A NormMonitor does not average gradients over ranks, and under it the model's "
                "DistributedDataParallel cannot. Monitor the unwrapped model in one process."
            )
        self.measured = prepared.add_unclipped(average=self._loss_reduction == "mean")


class NormMonitor:
    """Takes each sample's gradient norm, and gives `.grad` the ordinary gradient.

    Nothing is clipped or dropped, so nothing is private, and a `DPOptimizer` does not accept it.
    It takes the models and losses that a `Clipper` takes, and replaces the model's clipper.

    Args:
        model: It is converted in place.
        loss_reduction: Whether the loss is the "mean" or the "sum" over samples. Either way, a
            norm is that of one sample's own loss.
        extra_parameters: As for a `Clipper`.

    Raises:
        FastDPError: For a model that a `Clipper` would refuse, or one that several ranks train.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 0.5]])  # Each row is also its gradient.
        >>> monitor = fastdp.NormMonitor(model)
        >>> model(x).mean().backward()
        >>> monitor.norms, model.weight.grad
        (tensor([5.0000, 0.5000]), tensor([[1.5000, 2.2500]]))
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
        settings = Settings(1.0, loss_reduction=loss_reduction, extra_parameters=extra_parameters)
        self.__fastdp_core__ = self._core = _MonitorCore(model, settings)

    @property
    def norms(self) -> Tensor | None:
        """‖gᵢ‖ `[B]` of the last backward."""
        measured = self._core.measured
        return None if measured is None else measured.norms

    def backward(self, losses: Tensor) -> None:
        """Adds the gradient of the mean or the sum of `losses` `[B]` to `.grad`, unclipped."""
        self._core.measured = None
        self._core.backward(losses, None)

    def remove(self) -> None:
        """Detaches the monitor. The model's layers are ordinary ones again."""
        self._core.remove()
