"""The losses of one batch, as something that can be differentiated for any choice of samples."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp.clipping import graph, site
from fastdp.clipping.slots import Slot, Slots
from fastdp.clipping.streams import CallerStreams, OnCallerStreams
from fastdp.errors import FastDPError


def outside_the_model(leaf: Tensor) -> FastDPError:
    return FastDPError(
        f"The losses depend on a trainable tensor of shape {list(leaf.shape)} that is not a "
        "parameter of the clipper's model, and its gradient would not be clipped. Make it part of "
        "the model, give it to the Clipper in extra_parameters, freeze it or detach it."
    )


class Objective:
    """`root` times `seed` is the sum of the samples' losses, times the loss scale."""

    # Entered around each pass, for the forward code that a checkpoint runs again.
    recomputation: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()

    def __init__(self, root: Tensor, samples: int, seed: float, slots: Slots) -> None:
        if seed > torch.finfo(root.dtype).max:
            raise ValueError(
                f"The losses are {root.dtype}, which cannot hold a scale of {seed:g}: compute "
                "them in float32, or lower loss_scale."
            )
        self.root, self.samples, self.seed, self._channel = root, samples, seed, slots.channel
        self.survey = graph.survey(root)
        # The slots of the parameters that the losses depend on, by the parameter's id.
        self.reached = {id(leaf): slot for leaf in self.survey.leaves if (slot := slots.get(leaf))}
        # What the last pass gave to tensors that are not parameters.
        self.input_grads: list[tuple[Tensor, Tensor]] = []
        self.streams = CallerStreams.of(tensor.device for tensor in (root, *self.survey.leaves))

    def slot(self, parameter: Tensor) -> Slot:
        slot = self.reached.get(id(parameter))
        if slot is None:
            raise FastDPError(
                f"A DP layer used a parameter of shape {list(parameter.shape)} that it no longer "
                "holds. Do not swap parameters between the forward and the backward pass."
            )
        return slot

    def mixed(self, parameter: Tensor) -> FastDPError:
        return FastDPError(
            f"Where parameter {self.slot(parameter).name!r} is used, a row has a gradient from "
            "more than one sample's loss, or from another sample's. Either the model or the loss "
            "mixes samples (batch statistics, a contrastive loss, mixup), or the result is shared "
            "by the batch outside the model's forward. Each loss must depend on its own sample "
            "alone."
        )

    def stray(self, parameter: Tensor) -> FastDPError:
        slot = self.slot(parameter)
        owner = f" (of a {slot.owner})" if slot.owner else ""
        return FastDPError(
            f"Parameter {slot.name!r}{owner} is used where fastdp cannot see it, so "
            "its gradient cannot be clipped per sample. That happens outside the model's forward, "
            "in a custom autograd.Function that also takes sample data, outside a DP layer under "
            "torch.compile or TorchScript, and in the first step after the model has changed, as "
            "with a layer added after the Clipper was made. Freeze it, use it in a module's "
            "forward through torch's functions, or run the step again; put weight decay in the "
            "optimizer."
        )

    def check_leaves(self) -> None:
        """Besides the model's parameters, only sample data may require a gradient."""
        for leaf in self.survey.leaves:
            if id(leaf) not in self.reached and (
                isinstance(leaf, torch.nn.Parameter) or leaf.shape[:1] != (self.samples,)
            ):
                raise outside_the_model(leaf)

    def check_anchor(self, first: site.SiteNode) -> None:
        """Is shown the first site on sample data, whenever that has been probed anew."""

    def backward(
        self,
        receiver: site.Receiver,
        *,
        only: Tensor | None = None,
        leaves: Sequence[Tensor] | None = None,
    ) -> None:
        """Runs one pass, for the samples that are True in `only`, as far as `leaves` need."""
        seeds = torch.full_like(self.root, self.seed)
        if only is not None:
            seeds = seeds * only.to(seeds.device).view_as(seeds)
        inputs = tuple(self.survey.leaves if leaves is None else leaves)
        if self.streams is not None:
            receiver = OnCallerStreams(receiver, self.streams)
        site.receivers[self._channel] = receiver
        try:
            # What torch.autograd.grad ends in. Its checks would be 7% of a small model's step.
            with self.recomputation:
                grads = torch.autograd.graph._engine_run_backward(
                    (self.root,),
                    (seeds,),
                    not receiver.last,
                    False,
                    inputs,
                    True,
                    accumulate_grad=False,
                )
        finally:
            del site.receivers[self._channel]
        self.input_grads = [
            (leaf, grad)
            for leaf, grad in zip(inputs, grads, strict=True)
            if grad is not None and id(leaf) not in self.reached
        ]

    def write_input_grads(self) -> None:
        """Inputs that require a gradient get the ordinary one: each row is one sample's own."""
        for leaf, grad in self.input_grads:
            unscaled = grad / self.seed
            leaf.grad = unscaled if leaf.grad is None else leaf.grad + unscaled
