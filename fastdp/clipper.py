"""`fastdp.Clipper`: per-sample gradient clipping for a model."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fastdp import _old_pickles
from fastdp._clipper_core import ClipperCore, Settings
from fastdp._distributed.topology import Topology
from fastdp._engine.clip_functions import Bounds
from fastdp._engine.sample_grads.routes import Plan, PlanEntry
from fastdp.errors import FastDPError
from fastdp.ops.checks import positive

_old_pickles.register()


class Clipper:
    """Adds Σᵢ min(1, C/‖gᵢ‖)·gᵢ to `.grad`, where gᵢ is sample i's gradient.

    Given that `losses[i]` depends on sample i alone, the result equals a loop over single samples
    to rounding, or a `FastDPError` is raised. No sample adds more than C beyond rounding, and one
    with a non-finite gradient adds nothing. The sum is not private until a `DPOptimizer` has added
    noise to it. This is the clipping of DP-SGD (Abadi et al., CCS 2016).

    Args:
        model: It is converted in place. A clipper that it already has is removed. It may be
            wrapped in `DistributedDataParallel` before or after, or given to `fully_shard` before.
        max_grad_norm: The bound C. For "per_layer" it may also be a mapping from the names of
            modules or parameters to their bounds, or one bound for each trainable parameter.
        clipping: "flat" takes one norm over all trainable parameters. "per_layer" clips each of L
            layers to C/√L, or each named group to its bound. "automatic" scales every gradient by
            C/(‖gᵢ‖ + 0.01). "adaptive" is flat, with a C that the `DPOptimizer` moves.
        schedule: "one_pass" holds each layer's activations and output gradients until the end of
            one backward pass. "two_pass" takes the norms in a first pass and the sums in a second.
        loss_reduction: Whether a scalar `loss.backward()` is of a "mean" or a "sum" over samples.
        loss_scale: A constant that gradients are multiplied by during backward, against fp16
            underflow. The clipper applies it and takes it out again: pass unscaled losses.
        routes: Overrides the plan with "ghost", "keep" or "stream", for every layer that has that
            route or as a mapping from layer names.
        extra_parameters: Trainable tensors that the model does not hold, such as masks that reach
            it through `torch.func.functional_call`. A mapping gives them names.

    Raises:
        FastDPError: If a module mixes samples or stores data, as BatchNorm in training does, or
            if the model's kind of parallelism is not supported. The model is then unchanged.
        TypeError, ValueError: For an argument of the wrong type or value.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> clipper = fastdp.Clipper(model, max_grad_norm=1.0)
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 0.5]])  # Each row is also its gradient.
        >>> clipper.backward(model(x))
        >>> clipper.norms
        tensor([5.0000, 0.5000])
        >>> model.weight.grad  # [0.6, 0.8] + [0.0, 0.5]
        tensor([[0.6000, 1.3000]])
    """

    _own_core: ClipperCore | None = None
    # A pickle of release 0.1.0 looks this method up. The rest of its state is dropped too.
    _mark_outputs = None

    def __init__(
        self,
        model: nn.Module,
        max_grad_norm: Bounds,
        *,
        clipping: str = "flat",
        schedule: str = "one_pass",
        loss_reduction: str = "mean",
        loss_scale: float = 1.0,
        routes: str | Mapping[str, str] | None = None,
        extra_parameters: Iterable[Tensor] | Mapping[str, Tensor] = (),
    ) -> None:
        settings = Settings(
            max_grad_norm, clipping, schedule, loss_reduction, loss_scale, routes, extra_parameters
        )
        self._own_core = ClipperCore(model, settings)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the core out, so that a model that holds its clipper can be copied or pickled."""
        return {**vars(self), "_own_core": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_own_core" in state:
            vars(self).update(state)

    @property
    def _core(self) -> ClipperCore:
        if self._own_core is None:
            raise FastDPError("A copy or pickle of a Clipper has no model. Make a new Clipper.")
        return self._own_core

    # Each object that stands for a clipper has this attribute. It is internal to fastdp.
    __fastdp_core__ = _core

    @property
    def max_grad_norm(self) -> float:
        """The most that a sample adds over all parameters. Setting it scales each group's bound."""
        return self._core.clip_function.bound

    @max_grad_norm.setter
    def max_grad_norm(self, value: float) -> None:
        self._core.clip_function.bound = positive("max_grad_norm", value)

    @property
    def norms(self) -> Tensor | None:
        """‖gᵢ‖ `[B]` before clipping, of the last backward, or None. They are not private."""
        measured = self._core.measured
        return None if measured is None else measured.norms

    @property
    def plan(self) -> Plan:
        """Each parameter's last route, and how its layout was known. Print it for a table."""
        slots = self._core.slots
        return Plan(PlanEntry.of(slot.name, *slot.planned) for slot in slots if slot.planned)

    def backward(
        self, losses: Tensor, keep: Tensor | None = None, *, owners: Tensor | None = None
    ) -> None:
        """Adds the clipped gradients of `losses` to `.grad`. Call it once for each physical batch.

        Args:
            losses: `[B]` or `[B,1]`, one for each sample. B may be zero.
            keep: A bool `[B]`. Samples that are False in it add exactly nothing, as is right for
                those that pad the batch to a fixed size.
            owners: For packed sequences, which an attention mask keeps apart: the sample of each
                row, as integers in the shape of the input ids, `[T]` or `[sequences, T]`. It is
                checked against the gradients when the graph is new, and trusted after that.

        Raises:
            FastDPError: If the exact result cannot be had, as when samples are mixed or the
                gradients contradict `owners`. If a part of the batch is in `.grad` by then, later
                calls are refused until `zero_grad()`.
            TypeError, ValueError: If an argument has another dtype, shape or range, or `losses`
                have no graph.
        """
        self._core.backward(losses, keep, owners=owners)

    def remove(self) -> None:
        """Detaches the clipper. The model's layers are ordinary ones again."""
        if self._own_core is not None:
            self._own_core.remove()


def topology_of(clipper: Clipper) -> Topology:
    """All that an optimizer needs of a clipper: its clipped sum, and the ranks that share it."""
    if not isinstance(clipper, Clipper):
        raise TypeError(f"clipper must be a fastdp.Clipper, not {type(clipper).__name__}")
    return clipper.__fastdp_core__.topology
