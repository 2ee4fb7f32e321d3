"""The losses of one batch, as something that can be differentiated for any choice of samples."""

import torch
from torch import Tensor

from fastdp.clipping import graph, site
from fastdp.clipping.slots import Slots
from fastdp.errors import FastDPError


def outside_the_model(leaf: Tensor) -> FastDPError:
    return FastDPError(
        f"The losses depend on a trainable tensor of shape {list(leaf.shape)} that is not a "
        "parameter of the clipper's model, and its gradient would not be clipped. Make it part of "
        "the model, freeze it or detach it."
    )


class Objective:
    """`root` times `seed` is the sum of the samples' losses, times the loss scale."""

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

    def check_leaves(self) -> None:
        """Besides the model's parameters, only sample data may require a gradient."""
        for leaf in self.survey.leaves:
            if id(leaf) not in self.reached and (
                isinstance(leaf, torch.nn.Parameter) or leaf.shape[:1] != (self.samples,)
            ):
                raise outside_the_model(leaf)

    def backward(
        self, receiver: site.Receiver, *, only: Tensor | None = None, last: bool = False
    ) -> None:
        """Runs one pass, for the samples that are True in `only`. The `last` frees the graph."""
        seeds = torch.full_like(self.root, self.seed)
        if only is not None:
            seeds = seeds * only.to(seeds.device).view_as(seeds)
        leaves = self.survey.leaves
        site.receivers[self._channel] = receiver
        try:
            # What torch.autograd.grad ends in. Its checks would be 7% of a small model's step.
            grads = torch.autograd.graph._engine_run_backward(
                (self.root,), (seeds,), not last, False, tuple(leaves), True, accumulate_grad=False
            )
        finally:
            del site.receivers[self._channel]
        pairs = zip(leaves, grads, strict=True)
        self.input_grads = [(leaf, grad) for leaf, grad in pairs if grad is not None]

    def write_input_grads(self) -> None:
        """Inputs that require a gradient get the ordinary one: each row is one sample's own."""
        for leaf, grad in self.input_grads:
            unscaled = grad / self.seed
            leaf.grad = unscaled if leaf.grad is None else leaf.grad + unscaled
