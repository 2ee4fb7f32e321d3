"""The losses of one batch, as something that can be differentiated for any choice of samples."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._engine import graph, input_marks, overwrites, refusals
from fastdp._engine.parameters import Slot, Slots
from fastdp._engine.sites import contract
from fastdp._engine.streams import CallerStreams, OnCallerStreams
from fastdp._torch_compat.runtime import run_backward
from fastdp.errors import FastDPError

# A device takes about as long to make so many bytes as the host takes over a few layers.
_CPU_PATIENCE, _ACCELERATOR_PATIENCE = 1 << 20, 1 << 26


class Objective:
    """The losses of one batch, with a survey of their graph.

    The sum of `root`, times `seed`, is the sum of the samples' losses times the loss scale.
    """

    # Entered around each pass, for the forward code that a checkpoint runs again.
    recomputation: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    # The sites where a term of parameters alone, such as a weight penalty, joins a scalar loss.
    common_terms: Collection[Any] = ()
    # Whether the graph is kept for the caller.
    retains_graph = False
    # Added to a refusal of mixing, if that may have another cause.
    mixing_hint = ""

    def __init__(self, root: Tensor, samples: int, seed: float, slots: Slots) -> None:
        self.root, self.samples, self.seed, self._channel = root, samples, seed, slots.channel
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
        return (grad / round(self.samples * self.root_seed / self.seed)).expand(self.samples)

    def check_leaves(self, known_inputs: Collection[Hashable]) -> None:
        """Refuses a trainable tensor that is neither the model's nor sample data."""
        for leaf in self.survey.leaves:
            if id(leaf) in self.reached:
                continue
            is_input = leaf.shape[:1] == (self.samples,) and not isinstance(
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

    def non_finite_losses(self) -> Tensor | None:
        """Bool `[B]` on the host, or None if all losses are finite. It waits for the device."""
        found = ~self.root.detach().isfinite().flatten().cpu()
        return found if len(found) == self.samples and found.any() else None

    def check_anchor(self, anchored: set[Hashable]) -> None:
        """Lets a subclass check the layouts against the model's input. It may add to `anchored`."""

    def backward(
        self,
        receiver: contract.Receiver,
        *,
        only: Tensor | None = None,
        leaves: Sequence[Tensor] | None = None,
    ) -> None:
        """Runs one pass, for the samples that are True in `only`, as far as `leaves` need."""
        seeds = torch.full_like(self.root, self.root_seed)
        if only is not None:
            seeds = seeds * only.to(seeds.device).view_as(seeds)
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
