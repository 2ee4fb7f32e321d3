"""Joins a converted model to a backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastdp.clipping import casts, graph, outputs, schedules, site
from fastdp.clipping.bounds import KINDS, Bounds, ClipFunction
from fastdp.clipping.cuts import find_cuts
from fastdp.clipping.objective import Objective
from fastdp.clipping.passes import Proven
from fastdp.clipping.phases import CHECKS, Phases
from fastdp.clipping.probe import Prover
from fastdp.clipping.reductions import ScalarObjective, find_reductions, refusal
from fastdp.clipping.routes import ROUTES, STREAM, Plan, PlanEntry
from fastdp.clipping.slots import Member, Slots
from fastdp.clipping.sums import GradientSums
from fastdp.clipping.transfers import queued_to
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide
from fastdp.nn.attachment import Attachment
from fastdp.nn.convert import check_model, convert
from fastdp.nn.inspection import extra_members, inspect_model
from fastdp.nn.replicas import Replication, unwrapped
from fastdp.nn.sharding import Sharding, check_settings, check_sharded_first
from fastdp.ops.checks import positive

_SCHEDULES = {"one_pass": schedules.one_pass, "two_pass": schedules.two_pass}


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


def _kept_by_all(masks: list[Tensor | None], samples: int, root: Tensor) -> Tensor | None:
    kept = None
    for keep in masks:
        if keep is None:
            continue
        if not isinstance(keep, Tensor) or keep.dtype != torch.bool:
            raise TypeError("keep must be a bool tensor [B]")
        if keep.shape != (samples,):
            raise ValueError(f"keep has shape {list(keep.shape)}, but there are {samples} samples")
        keep = queued_to(keep, root.device)
        kept = keep if kept is None else kept & keep
    return kept


class Clipper:
    """Adds Σᵢ min(1, C/‖gᵢ‖)·gᵢ to `.grad`, where gᵢ is sample i's gradient.

    Given that `losses[i]` depends on sample i alone, the result equals a loop over single samples
    to rounding, or a `FastDPError` is raised. No sample adds more than C beyond rounding, and one
    with a non-finite gradient adds nothing.

    Args:
        model: It is converted in place. A clipper that it already has is removed. It may be
            wrapped in `DistributedDataParallel` before or after, or given to `fully_shard` before.
        max_grad_norm: The bound C. For "per_layer" it may also be a mapping from the names of
            modules or parameters to their bounds, or one bound for each trainable parameter.
        clipping: "flat" takes one norm over all trainable parameters. "per_layer" clips each of L
            layers to C/√L, or each named group to its bound. "automatic" scales every gradient by
            C/(‖gᵢ‖ + 0.01). "adaptive" is flat, with a C that the `DPOptimizer` moves.
        schedule: "one_pass" holds each layer's record until the end of one backward pass.
            "two_pass" takes the norms in a first pass and the sums in a second.
        loss_reduction: Whether a scalar `loss.backward()` is of a "mean" or a "sum" over samples.
        loss_scale: A constant that gradients are multiplied by during backward, against fp16
            underflow. The clipper applies it and takes it out again: pass unscaled losses.
        routes: Overrides the plan with "ghost", "keep" or "stream", for every layer that has that
            route or as a mapping from layer names.
        extra_parameters: Trainable tensors that the model does not hold, such as masks that reach
            it through `torch.func.functional_call`. A mapping gives them names.
    """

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
        check_model(model)
        model = unwrapped(model)
        self._loss_scale = positive("loss_scale", loss_scale)
        _one_of("clipping", clipping, KINDS)
        self._schedule = _SCHEDULES[_one_of("schedule", schedule, tuple(_SCHEDULES))]
        self._loss_reduction = _one_of("loss_reduction", loss_reduction, ("mean", "sum"))
        self._slots = Slots(site.new_channel(), _routes_by_layer(model, routes))
        self._extras = extra_members(extra_parameters)
        members = inspect_model(model)
        distinct = {id(member.parameter): member for member in reversed(members + self._extras)}
        named = [one for one in members + self._extras if distinct[id(one.parameter)] is one]
        self._clip_function = ClipFunction(clipping, max_grad_norm, self._loss_scale, named)
        self._replication = Replication(model)
        self._phases = Phases()
        self._sharding: Sharding | None = None
        if any(member.stored is not None for member in members):
            check_settings(clipping, schedule)
            self._sharding = Sharding(model, self._slots, self._phases)
            members = inspect_model(model)

        self._model = convert(model)
        self._attachment: Attachment | None = Attachment(
            model, self._slots.channel, self._mark_outputs, self.remove
        )
        self._replication.start()
        self._sums = GradientSums(self._phases)
        # Entered around each backward call.
        self._with_ranks: Callable[[], contextlib.AbstractContextManager[None]] = (
            contextlib.nullcontext
        )
        if self._sharding is not None:
            self._sums, self._with_ranks = self._sharding.sums, self._sharding.backward
            self._sharding.start()
        self._watch(members)
        self._prover = Prover()
        self._measured: schedules.Measured | None = None
        # If set, it runs in place of the schedule, and the clipper writes and announces nothing.
        self._diversion: Callable[[schedules.Job], None] | None = None
        # Marks the padding of the batch at hand, on top of any `keep`.
        self._keep: Tensor | None = None
        # Each is told the number of samples before a backward writes, and may refuse it.
        self._observers: list[Callable[[int], None]] = []
        # Each is given the norms and the `keep` of a backward that has been written.
        self._listeners: list[Callable[[Tensor, Tensor | None], None]] = []

    @property
    def max_grad_norm(self) -> float:
        """The most that a sample adds over all parameters. Setting it scales each group's bound."""
        return self._clip_function.bound

    @max_grad_norm.setter
    def max_grad_norm(self, value: float) -> None:
        self._clip_function.bound = positive("max_grad_norm", value)

    @property
    def norms(self) -> Tensor | None:
        """‖gᵢ‖ `[B]` before clipping, of the last backward. They are not private."""
        return None if self._measured is None else self._measured.norms

    @property
    def plan(self) -> Plan:
        """The route that each parameter last took. Print it for a table."""
        return Plan(PlanEntry(slot.name, *slot.planned) for slot in self._slots if slot.planned)

    def backward(self, losses: Tensor, keep: Tensor | None = None) -> None:
        """Adds the clipped gradients of `losses`, `[B]` or `[B,1]`, to `.grad`.

        Call it once for each physical batch. Samples that are False in `keep`, a bool `[B]`, add
        exactly nothing: they pad the batch to a fixed size.
        """
        if not isinstance(losses, Tensor):
            raise TypeError(f"losses must be a tensor, not {type(losses).__name__}")
        with torch._C.DisableTorchFunctionSubclass(), self._phases.span(CHECKS), self._with_ranks():
            if losses.dim() == 0 or losses.shape[1:] not in ((), (1,)):
                raise ValueError(
                    f"losses must have shape [B] or [B, 1], one per sample, not "
                    f"{list(losses.shape)}. Use reduction='none', and reduce within each sample."
                )
            self._refresh()
            if losses.requires_grad:
                self._clip(Objective(losses, losses.shape[0], self._loss_scale, self._slots), keep)
            elif len(losses):
                raise ValueError(
                    "losses do not require grad: they are detached, were computed under "
                    "torch.no_grad(), or depend on no trainable parameter"
                )
            elif self._diversion is None:
                self._announce(0)
                norms = losses.new_zeros(0, dtype=wide(losses.dtype))
                self._measured = schedules.Measured(norms, [], None, self.max_grad_norm)

    def remove(self) -> None:
        """Detaches the clipper. The model's layers are ordinary ones again."""
        if self._attachment is not None:
            self._attachment.remove()
            self._replication.remove()
            if self._sharding is not None:
                self._sharding.remove()
            self._with_ranks = contextlib.nullcontext
            self._slots.update([])
            self._attachment = None

    def _refresh(self) -> None:
        """Checks the model as it is now: it may have been changed, unfrozen or put in training."""
        if self._attachment is None:
            raise FastDPError(
                "This Clipper was removed, or a newer one took over its model. Use the new one, "
                "with a DPOptimizer of its own."
            )
        members = inspect_model(self._model)
        check_sharded_first(self._sharding, members)
        self._watch(members)

    def _watch(self, members: list[Member]) -> None:
        unguarded = self._slots.update(members + self._extras)
        if unguarded and self._attachment is not None:
            self._attachment.wake()
        self._sums.taint(unguarded, "dates from before the Clipper knew it, so it is not clipped")

    def _mark_outputs(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and self._attachment:
            batches = (x.shape[0] for x in outputs.tensors_in(*args, *kwargs.values()) if x.dim())
            run = self._attachment.interceptor.run_in_loss
            call = outputs.ForwardCall(next(batches, None), self._scalar_backward, run)
            outputs.mark(outputs.tensors_in(output), frozenset([call]))

    def _scalar_backward(
        self, loss: Tensor, calls: frozenset[outputs.ForwardCall], options: dict[str, Any]
    ) -> bool:
        with self._phases.span(CHECKS), self._with_ranks():
            return self._attachment is not None and self._clip_scalar(loss, calls, options)

    def _clip_scalar(
        self, loss: Tensor, calls: frozenset[outputs.ForwardCall], options: dict[str, Any]
    ) -> bool:
        self._refresh()
        samples, *other_sizes = {call.samples for call in calls}
        seed = self._loss_scale * (max(samples or 1, 1) if self._loss_reduction == "mean" else 1)
        objective = ScalarObjective(loss, samples or 0, seed, self._slots)
        if not objective.reached:
            return False
        for option, value in options.items():
            if value is not None and value is not False:
                raise refusal(f"it was given {option}")
        if samples is None or other_sizes or loss.numel() != 1:
            raise refusal("it is not a scalar over one batch, the first axis of the model's input")
        if samples > 1:
            objective.reductions = find_reductions(loss, samples, self._loss_reduction)
        if len(calls) > 1 and len(objective.reductions) != 1:
            raise refusal("it adds up several forward calls, whose samples may or may not differ")
        self._clip(objective)
        return True

    def _announce(self, samples: int) -> None:
        for observer in self._observers:
            observer(samples)

    def _clip(self, objective: Objective, keep: Tensor | None = None) -> None:
        assert self._attachment is not None
        attachment = self._attachment
        if attachment.interceptor.needed_in_backward:
            objective.recomputation = attachment.interceptor
        try:
            self._run_passes(objective, keep)
        except FastDPError:
            # Perhaps the model has begun to do something that only interception can follow.
            attachment.wake()
            raise
        finally:
            casts.forget()
            if objective.streams is not None:
                objective.streams.give_back()
        if objective.samples > 1 and not self._extras:
            attachment.rest()

    def _run_passes(self, objective: Objective, keep: Tensor | None) -> None:
        keep = _kept_by_all([keep, self._keep], objective.samples, objective.root)
        self._sums.check()
        objective.check_leaves()
        if not self._prover.covers(objective):
            graph.refuse_reentrant_checkpoints(objective.survey)
        with torch.no_grad():
            self._prover.prove(objective)
            proven = Proven(objective, self._prover, find_cuts(objective), self._phases)
            announce = functools.partial(self._announce, objective.samples)
            job = schedules.Job(
                proven, self._clip_function, self._slots, self._sums, keep, announce, []
            )
            if self._diversion is not None:
                self._diversion(job)
                return
            norms = self._schedule(job)
            self._measured = schedules.Measured(norms, job.squares, keep, self.max_grad_norm)
            self._sums.start(objective.reached.values())
            objective.write_input_grads()
            for listener in self._listeners:
                listener(norms, keep)
