"""What is behind a `Clipper`: it joins a model, its ranks and the engine for each backward call."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdp._containers import tensors_in
from fastdp._distributed import ddp, fsdp, pipeline
from fastdp._distributed.sharded_sum import ShardedSum
from fastdp._distributed.topology import Topology
from fastdp._engine import (
    input_marks,
    model_outputs,
    process_state,
    refusals,
    scalar_loss,
    schedules,
)
from fastdp._engine.backward import Measured, PreparedBackward
from fastdp._engine.clip_functions import KINDS, Bounds, ClipFunction
from fastdp._engine.clipped_sum import ClippedSum
from fastdp._engine.label_broadcast import BroadcastWatch
from fastdp._engine.model_outputs import ForwardCall
from fastdp._engine.objective import Objective
from fastdp._engine.parameters import Member, Slot, Slots
from fastdp._engine.phases import CHECKS, Phases
from fastdp._engine.rows.assignment import RowAssigner
from fastdp._engine.rows.declaration import check_owners
from fastdp._engine.sample_grads.routes import ROUTES, STREAM
from fastdp._engine.sites import autocast, contract
from fastdp._engine.transfers import queued_to
from fastdp._engine.units import UnitRows
from fastdp._torch_compat import nodes, self_check
from fastdp._torch_compat.runtime import without_subclass_functions
from fastdp.errors import GAN_RECIPE, FastDPError
from fastdp.kernels.numerics import wide
from fastdp.nn.attachment import Attachment
from fastdp.nn.convert import check_model, convert
from fastdp.nn.inspection import Inspector, extra_members, inspect_model
from fastdp.ops import backends
from fastdp.ops.checks import positive

_SCHEDULES = {"one_pass": schedules.one_pass, "two_pass": schedules.two_pass}

# What is done with a backward call once it has passed the checks.
Action = Callable[[PreparedBackward], None]


class Settings(NamedTuple):
    """The arguments of `Clipper`, which describes them."""

    max_grad_norm: Bounds
    clipping: str = "flat"
    schedule: str = "one_pass"
    loss_reduction: str = "mean"
    loss_scale: float = 1.0
    routes: str | Mapping[str, str] | None = None
    extra_parameters: Iterable[Tensor] | Mapping[str, Tensor] = ()


def _one_of(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def _routes_by_layer(model: nn.Module, routes: str | Mapping[str, str] | None) -> dict[str, str]:
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, kinds)}
    if isinstance(routes, str):
        return dict.fromkeys(layers, _one_of("routes", routes, ROUTES))
    if not isinstance(routes, Mapping | None):
        raise TypeError(f"routes must be a string or a mapping, not {type(routes).__name__}")
    for name, route in (routes or {}).items():
        if name not in layers:
            raise ValueError(f"routes names {name!r}, which is not a linear or conv layer")
        if _one_of(f"routes[{name!r}]", route, ROUTES) == STREAM and not isinstance(
            layers[name], nn.Linear
        ):
            raise ValueError(f"routes[{name!r}] is 'stream', which only linear layers have")
    return dict(routes or {})


def _combined(masks: list[Tensor | None], objective: Objective) -> Tensor | None:
    """The samples that are True in every mask, or None if there is no mask."""
    combined = None
    for mask in masks:
        if mask is None:
            continue
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            raise TypeError("keep must be a bool tensor [B]")
        if mask.shape != (objective.samples,):
            raise ValueError(
                f"keep has shape {list(mask.shape)}, but there are {objective.samples} samples"
            )
        mask = queued_to(mask, objective.root.device)
        combined = mask if combined is None else combined & mask
    return combined


class ClipperCore:
    """The internal side of a clipper, for the optimizer and the diagnostics.

    Attributes:
        sum: The clipped sum, with the hooks into each backward call.
        topology: The ranks that train the model.
        measured: The norms of the last backward call that wrote to the sum.
    """

    # False in a subclass whose `write` does not clip.
    clips = True
    # How a scalar loss finds its samples.
    scalar_objective: type[scalar_loss.ScalarObjective] = scalar_loss.ScalarObjective

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        # The model is not changed until everything has been checked.
        self_check.check_torch()
        check_model(model)
        given, self.model = model, ddp.unwrapped(model)
        scale = positive("loss_scale", settings.loss_scale)
        if not 1e-18 <= scale <= 1e18:
            raise ValueError(f"loss_scale must lie between 1e-18 and 1e18, not {scale:g}")
        _one_of("clipping", settings.clipping, KINDS)
        self._schedule = _SCHEDULES[_one_of("schedule", settings.schedule, tuple(_SCHEDULES))]
        self._loss_reduction = _one_of("loss_reduction", settings.loss_reduction, ("mean", "sum"))
        self.slots = Slots(contract.new_channel(), _routes_by_layer(self.model, settings.routes))
        self._extras = extra_members(settings.extra_parameters)
        members = inspect_model(self.model)
        self.clip_function = ClipFunction(
            settings.clipping, settings.max_grad_norm, scale, members + self._extras
        )
        pipeline.refuse_stage(self.model)
        self.phases = Phases()
        parts = self.slots, self.clip_function, self.phases, self.refresh
        self.topology: Topology
        if any(member.stored is not None for member in members):
            fsdp.check_settings(settings.clipping, settings.schedule)
            self.topology = fsdp.Sharded(self.model, ShardedSum(*parts), self.clip_function)
            members = inspect_model(self.model)
        else:
            self.topology = ddp.Replicated(given, ClippedSum(*parts), self.clip_function)
        self.sum = self.topology.sum
        self.measured: Measured | None = None
        self._assigner, self._broadcasts = RowAssigner(), BroadcastWatch()
        self._inspector = Inspector(self.model, self._extras)
        self._was_replaced = False

        convert(self.model)
        self._attachment = Attachment(
            self.model, self.slots.channel, self._mark_outputs, self._give_way
        )
        self._release_process_state = process_state.hold(self)
        self._pipeline_guard = pipeline.guard(self.model)
        self.topology.start()
        self._guard(members)

    def remove(self) -> None:
        """Undoes all that this object has done to the model and to the process."""
        if self.sum.is_attached:
            self.sum.is_attached, self.sum.keeper = False, None
            self._attachment.remove()
            if self._pipeline_guard is not None:
                self._pipeline_guard.remove()
            self.topology.remove()
            self.slots.update([])
            self._release_process_state()

    def refresh(self) -> None:
        """Checks the model as it is now: it may have been changed, unfrozen or put in training."""
        self._refreshed()

    def backward(
        self,
        losses: Tensor,
        keep: Tensor | None,
        action: Action | None = None,
        owners: Tensor | None = None,
    ) -> None:
        """Prepares the backward of one loss per sample, and hands it to `action` or `write`.

        Neither is called for an empty batch that has no graph.
        """
        if not isinstance(losses, Tensor):
            raise TypeError(f"losses must be a tensor, not {type(losses).__name__}")
        with without_subclass_functions(), self.phases.span(CHECKS), self.topology.backward():
            if losses.dim() == 0 or losses.shape[1:] not in ((), (1,)):
                raise ValueError(
                    f"losses must have shape [B] or [B, 1], one per sample, not "
                    f"{list(losses.shape)}. Use reduction='none', and reduce within each sample."
                )
            added = self._refreshed()
            if losses.requires_grad:
                objective = Objective(losses, len(losses), self.clip_function.scale, self.slots)
                self._run(objective, keep, added, action, owners)
            elif len(losses):
                raise ValueError(
                    "losses do not require grad. Compute them from the model's trainable "
                    "parameters, outside torch.no_grad(), and do not detach them."
                )
            elif action is None and self.clips:
                self.sum.begin_batch(0)
                norms = losses.new_zeros(0, dtype=wide(losses.dtype))
                self.measured = Measured(norms, [], None, self.clip_function.bound)

    def scalar_backward(
        self,
        loss: Tensor,
        calls: frozenset[ForwardCall],
        options: dict[str, Any],
        action: Action | None = None,
    ) -> bool:
        """The same for `loss.backward(**options)`. Returns whether the loss is this model's."""
        with self.phases.span(CHECKS), self.topology.backward():
            if not self.sum.is_attached:
                return False
            added, batches = self._refreshed(), [call.batch for call in calls]
            settings = self._loss_reduction, self.clip_function.scale, self.slots
            objective = scalar_loss.objective_of(
                loss, batches, options, *settings, self.scalar_objective
            )
            if objective is not None:
                if action is None and any(call.was_clipped for call in calls):
                    self._refuse_second_backward()
                self._run(objective, None, added, action)
                for call in calls:
                    call.was_clipped |= action is None and self.clips
            return objective is not None

    def write(self, prepared: PreparedBackward) -> None:
        """Adds a batch to the sum."""
        self.measured = prepared.clip(self._schedule)

    def _run(
        self,
        objective: Objective,
        keep: Tensor | None,
        added: list[Slot],
        action: Action | None,
        owners: Tensor | None = None,
    ) -> None:
        self_check.check_backward_engine()
        objective.check_seed()
        calls = model_outputs.calls_behind(objective.root)
        spread = {node for call in calls for node in call.spread_labels}
        seen_from = max((call.last_node for call in calls), default=math.inf)
        self._broadcasts.refuse(objective.root, objective.samples, spread, seen_from)
        attachment = self._attachment
        if attachment.interceptor.needed_in_backward:
            objective.recomputation = attachment.interceptor
        if self.topology.is_sharded:
            objective.patience = 0  # A unit's weights are freed when its backward ends.
        if not attachment.watch.is_everywhere:
            objective.mixing_hint = refusals.MAY_BE_CONSTANT
        objective.why_unwatched = lambda slot: self._why_unwatched(slot, added)
        try:
            sample_mask = _combined([keep, *self.sum.hooks.sample_mask()], objective)
            self.sum.check()
            # The diagnostics look at any batch, which need not be the loader's.
            found = () if action else self.sum.hooks.units(objective.records)
            units = next(filter(None, found), None)
            with torch.no_grad(), backends.one_request():
                if units is not None:
                    sample_mask, owners = self._join_units(objective, units, sample_mask, owners)
                rows = self._assigner.assign_rows(objective, owners)
                parts = self.clip_function, self.sum, sample_mask, units and units.part
                (action or self.write)(PreparedBackward(rows, *parts))
        except FastDPError:
            # Perhaps the model has begun to do something that only interception can follow.
            attachment.watch.widen()
            raise
        finally:
            autocast.forget()
            if objective.streams is not None:
                objective.streams.give_back()
        is_telling = objective.records > 1 and not self._extras
        if is_telling and attachment.watch.is_learning and not attachment.was_compiled:
            attachment.watch.narrow()

    def _join_units(
        self, objective: Objective, units: UnitRows, mask: Tensor | None, owners: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Makes units the samples. Returns the mask and the owners, in terms of them."""
        if isinstance(objective, scalar_loss.ScalarObjective):
            self._assigner.assign_rows(objective)  # Only records show that its terms are theirs.
        if mask is not None:
            units, mask = units.without(mask)
        if owners is not None:
            check_owners(owners, objective.records)
            owners = units.of_rows(owners)
        objective.join_units(units, average=self._loss_reduction == "mean")
        return mask, owners

    def _refuse_second_backward(self) -> None:
        if not all(slot.is_cleared() for slot in self.slots):
            raise FastDPError(
                "This forward pass has had a loss.backward() already, so each of its samples would "
                f"add to .grad twice. Add the losses up and call backward once. {GAN_RECIPE}"
            )

    def _give_way(self) -> None:
        self._was_replaced = True
        self.remove()

    def _why_unwatched(self, slot: Slot, added: list[Slot]) -> str | None:
        if slot in added:
            return refusals.ADDED_LATER
        if self._attachment.was_compiled:
            return refusals.COMPILED
        return None if self._attachment.watch.is_everywhere else refusals.INTERCEPTION_WAS_OFF

    def _refreshed(self) -> list[Slot]:
        """Refreshes, and returns the parameters that the model has gained."""
        if not self.sum.is_attached:
            cause = "This Clipper was removed. Make a new one"
            if self._was_replaced:
                cause = "A newer Clipper or NormMonitor took over this one's model. Use that one"
            raise FastDPError(f"{cause}, with a DPOptimizer of its own.")
        if (members := self._inspector.changed_members()) is None:
            return []
        try:
            self.topology.check_members(members)
            return self._guard(members)
        except BaseException:
            self._inspector.forget()
            raise

    def _guard(self, members: list[Member]) -> list[Slot]:
        added = self.slots.update(members + self._extras)
        if added:
            self._attachment.watch.widen()
            self.sum.invalidate(
                "dates from before the Clipper knew it, so it is not clipped", added
            )
        return added

    def _mark_outputs(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Has a `loss.backward()` that follows from this output come to `scalar_backward`."""
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and self.sum.is_attached:
            inputs, outputs = tensors_in(*args, *kwargs.values()), tensors_in(output)
            input_marks.mark_lone_input(inputs)
            batch = self.scalar_objective.batch_of(inputs, outputs)
            run = self._attachment.interceptor.run_in_loss
            last = max((nodes.creation_order(x.grad_fn) for x in outputs if x.grad_fn), default=-1)
            call = ForwardCall(batch, self.scalar_backward, run, self._broadcasts, last)
            model_outputs.mark(outputs, frozenset([call]))
            model_outputs.note_frozen(outputs, frozenset([call]))
