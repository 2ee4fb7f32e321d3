"""The losses of one batch, as something that can be differentiated for any choice of samples."""

import contextlib
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._engine import graph, input_marks, overwrites, refusals
from fastdp._engine.parameters import Slot, Slots
from fastdp._engine.sites import contract
from fastdp._engine.streams import CallerStreams, OnCallerStreams
from fastdp._engine.transfers import queued_to
from fastdp._engine.units import UnitRows
from fastdp._torch_compat.runtime import run_backward
from fastdp.errors import FastDPError

# A device takes about as long to make so many bytes as the host takes over a few layers.
_CPU_PATIENCE, _ACCELERATOR_PATIENCE = 1 << 20, 1 << 26


class Objective:
    """The losses of one batch, with a survey of their graph.

    The sum of `root`, times `seed`, is the sum of the samples' losses times the loss scale.
    There is one loss for each of `records`. Each is a sample, until `join_units`.
    """

    # Entered around each pass, for the forward code that a checkpoint runs again.
    recomputation: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    # The sites where a term of parameters alone, such as a weight penalty, joins a scalar loss.
    common_terms: Collection[Any] = ()
    # Whether the graph is kept for the caller.
    retains_graph = False
    # Added to a refusal of mixing, if that may have another cause.
    mixing_hint = ""
    # Whether each term is batch-first with the samples in order, so that a proof may be reused.
    is_regular = True
    # The sample of each record, and the record's weight in it.
    unit_of: Tensor | None = None
    _weights: Tensor | None = None

    def __init__(self, root: Tensor, samples: int, seed: float, slots: Slots) -> None:
        self.root, self.samples, self.seed, self._channel = root, samples, seed, slots.channel
        self.records = samples
        # What the backward pass starts from. A subclass may bring in a part of `seed` later.
        self.root_seed = seed
        self.survey = graph.survey(root)
        # The slots of the parameters that the losses depend on, by the parameter's id.
        self.reached = slots.of(self.survey.leaves)
        # The other tensors that get a gradient, and so must prove to be batch-first, by their id.
        self.inputs: dict[int, Tensor] = {}
        # What the last pass gave to tensors that are not parameters.
        self.input_grads: list[tuple[Tensor, Tensor]] = []
        # Says why interception may have missed a use of a parameter, if the clipper knows.
        self.why_unwatched: Callable[[Slot], str | None] = lambda slot: None
        # How many bytes of sample grads a pass may let gather before it uses them.
        self.patience = _CPU_PATIENCE if root.is_cpu else _ACCELERATOR_PATIENCE
        self.streams = CallerStreams.of(tensor.device for tensor in (root, *self.survey.leaves))

    def join_units(self, units: UnitRows, *, average: bool) -> None:
        """Makes each unit one sample, whose loss is the mean or the sum of its records'."""
        self.samples, self.unit_of, self.is_regular = units.samples, units.unit_of, False
        self._weights = 1 / units.sizes.double() if average else None

    def slot(self, parameter: Tensor) -> Slot:
        """The slot of a parameter that a site has used."""
        if (slot := self.reached.get(id(parameter))) is None:
            raise self.swapped(parameter)
        return slot

    def swapped(self, parameter: Tensor) -> FastDPError:
        """The error for a parameter that a site has used, and that has no slot."""
        return FastDPError(
            f"A DP layer used a parameter of shape {list(parameter.shape)} that it no longer "
            "holds. Do not swap parameters between the forward and the backward pass."
        )

    def mixed(self, parameter: Tensor, how: str) -> FastDPError:
        """The error for samples that share a row at a site of this parameter."""
        return refusals.mixed(self.slot(parameter), f"{how} {self.mixing_hint}".rstrip())

    def stray(self, parameter: Tensor) -> FastDPError:
        """The error for a parameter that gets an ordinary gradient."""
        slot = self.slot(parameter)
        return refusals.stray(slot, self.root, self.why_unwatched(slot))

    def check_seed(self) -> None:
        """Refuses losses whose dtype cannot hold the loss scale."""
        if self.root_seed > torch.finfo(self.root.dtype).max:
            raise ValueError(
                f"The losses are {self.root.dtype}, which cannot hold a scale of "
                f"{self.root_seed:g}: compute them in float32, or lower loss_scale."
            )

    def shared_out(self, grad: Tensor) -> Tensor:
        """Each sample's equal share `[B]` of the gradient at one of `common_terms`."""
        share = grad / round(self.records * self.root_seed / self.seed)
        if self.unit_of is None or self._weights is None:
            return share.expand(self.samples)
        weights = queued_to(self._weights.to(grad.dtype), grad.device)
        unit_of = queued_to(self.unit_of, grad.device)
        return share * weights.new_zeros(self.samples).index_add_(0, unit_of, weights)

    def check_leaves(self, known_inputs: Collection[Hashable]) -> None:
        """Refuses a trainable tensor that is neither the model's nor sample data."""
        for leaf in self.survey.leaves:
            if id(leaf) in self.reached:
                continue
            is_input = leaf.shape[:1] == (self.records,) and not isinstance(
                leaf, torch.nn.Parameter
            )
            is_activation = input_marks.is_activation(leaf)
            if is_input and self.samples == 1 and not is_activation:
                # With one sample, no gradient tells an input from a tensor that all would share.
                is_input = (
                    input_marks.is_lone_input(leaf) or input_marks.form_of(leaf) in known_inputs
                )
            if is_input:
                self.inputs[id(leaf)] = leaf
            elif not is_activation:
                raise refusals.outside_the_model(leaf)

    def terms(self) -> list[graph.Edge]:
        """The batch-first tensors whose elements are added up, each for one sample's loss."""
        return [(self.root.grad_fn, self.root.output_nr)]

    def run_length(self, term: graph.Edge, shape: Sequence[int]) -> int:
        """How many of a term's elements in a row, in row-major order, are one record's."""
        return math.prod(shape) // self.records

    def non_finite_losses(self) -> Tensor | None:
        """Bool `[B]` on the host, or None if all losses are finite. It waits for the device."""
        found = ~self.root.detach().isfinite().flatten().cpu()
        if len(found) != self.records or not found.any():
            return None
        if self.unit_of is None:
            return found
        return torch.bincount(self.unit_of.cpu()[found], minlength=self.samples) > 0

    def check_anchor(self, anchored: set[Hashable]) -> None:
        """Lets a subclass check the layouts against the model's input. It may add to `anchored`."""

    def _factors(self, only: Tensor | None) -> Tensor | None:
        """What a pass multiplies each record's loss by, or None for one throughout."""
        if only is not None and self.unit_of is not None:
            only = only[self.unit_of.to(only.device)]
        if only is None or self._weights is None:
            return self._weights if only is None else only
        return self._weights * only

    def _seeds(self, only: Tensor | None) -> Tensor:
        seeds = torch.full_like(self.root, self.root_seed)
        if (factors := self._factors(only)) is None:
            return seeds
        return seeds * queued_to(factors.to(seeds.dtype), seeds.device).view_as(seeds)

    def backward(
        self,
        receiver: contract.Receiver,
        *,
        only: Tensor | None = None,
        leaves: Sequence[Tensor] | None = None,
    ) -> None:
        """Runs one pass, for the samples that are True in `only`, as far as `leaves` need."""
        seeds = self._seeds(only)
        inputs = tuple(self.survey.leaves if leaves is None else leaves)
        if self.streams is not None:
            receiver = OnCallerStreams(receiver, self.streams)
        shields = overwrites.shield(self.survey.opaque)
        contract.receivers[self._channel] = receiver
        try:
            with self.recomputation:
                grads = run_backward([self.root], [seeds], inputs, retain_graph=not receiver.last)
        finally:
            del contract.receivers[self._channel]
            for hook in shields:
                hook.remove()
        self.input_grads = [
            (leaf, grad)
            for leaf, grad in zip(inputs, grads, strict=True)
            if grad is not None and id(leaf) not in self.reached
        ]

    def write_input_grads(self) -> None:
        """Gives inputs that require a gradient the ordinary one: no row of it is shared."""
        for leaf, grad in self.input_grads:
            if id(leaf) not in self.inputs:
                continue
            unscaled = grad / self.seed
            leaf.grad = unscaled if leaf.grad is None else leaf.grad + unscaled
