"""Bounds a workload's GPU memory from a forward pass on fake tensors, which hold no data."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode


class LikeCuda(TorchFunctionMode):
    """Makes the CPU save what CUDA would, where that is more."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        widened = func in (torch.pow, F.layer_norm, F.group_norm)
        if widened and torch.is_autocast_enabled("cpu"):
            args = (args[0].float(), *args[1:])
        if func is F.scaled_dot_product_attention and args[0].dtype == torch.float64:
            # CUDA has no fused kernel in float64.
            query, key, value = args[:3]
            return (query @ key.mT).softmax(-1) @ value
        return func(*args, **kwargs)


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    saved: int  # For backward, without the weights.
    records: int  # The inputs and outputs of the layers that train.
    largest: int

    @property
    def backward(self):
        """The most that a backward pass holds beside the weights.

        At its start that is all that was saved, with the logits and two gradients of their size. At
        its end it is what the clipper has held back, and the gradients.
        """
        return max(self.saved + 3 * self.largest, self.records + self.gradients)

    @property
    def step(self):
        """With AdamW's moments, and the 15% that a private step may add."""
        return 1.15 * (self.weights + 2 * self.gradients + self.backward)


_FAKE = FakeTensorMode(allow_non_fake_inputs=True)


def _faked(setup):
    """The meta device has no autocast, so its tensors become fake ones on the CPU."""
    held = [*setup.model.parameters(), *setup.model.buffers(), setup.inputs, setup.labels]
    with _FAKE:
        fakes = {id(t): torch.empty(t.shape, dtype=t.dtype) for t in held}
        for parameter in setup.model.parameters():
            fakes[id(parameter)] = torch.nn.Parameter(fakes[id(parameter)], parameter.requires_grad)
    return copy.deepcopy(setup, fakes)


def footprint(setup, loss):
    """`setup` is on the meta device, and `loss(setup)` runs its model's forward."""
    setup = _faked(setup)
    model, saved, records = setup.model, {}, []

    def note(tensor):
        saved[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    def note_record(module, args, output):
        records.append(args[0].nbytes + (output[0] if isinstance(output, tuple) else output).nbytes)

    for module in model.modules():
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
            module.register_forward_hook(note_record)
    with _FAKE, LikeCuda(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss(setup)
    for parameter in model.parameters():
        saved.pop(id(parameter.untyped_storage()), None)
    sizes = [storage.nbytes() for storage in saved.values()]
    return Footprint(
        sum(parameter.nbytes for parameter in model.parameters()),
        sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad),
        sum(sizes),
        sum(records),
        max(sizes),
    )
