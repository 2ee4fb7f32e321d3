"""`fastdp.per_sample_gradients`: the gradients that training never has to form."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from fastdp.clipper import Clipper
from fastdp.clipping.records import Record
from fastdp.clipping.schedules import Job
from fastdp.clipping.slots import Slot
from fastdp.diagnostics.handles import clipper_of, look_at
from fastdp.diagnostics.unowned import ShowingPass
from fastdp.kernels.numerics import wide

Choice = str | Tensor


class _GradientPass(ShowingPass):
    last = False

    def __init__(self, job: Job, chosen: Collection[Slot]) -> None:
        super().__init__(job.proven)
        self._chosen, self._scale = chosen, job.clip.scale
        self._grads: dict[Slot, Tensor] = {}

    def use(self, slot: Slot, record: Record) -> None:
        if slot in self._chosen:
            # The division also makes a copy of what may be autograd's own buffer.
            grads = record.kept().tensors[0].to(wide(slot.parameter.dtype)) / self._scale
            self._grads[slot] = self._grads[slot] + grads if slot in self._grads else grads

    def run(self) -> tuple[int, dict[Slot, Tensor]]:
        self._backward()
        return self.objective.samples, self._grads


def _matching(clipper: Clipper, choice: Choice) -> dict[str, Slot]:
    if isinstance(choice, Tensor):
        slot = clipper._slots.get(choice)
        return {} if slot is None else {slot.name: slot}
    if not isinstance(choice, str):
        raise TypeError(f"parameters must hold names or parameters, not {type(choice).__name__}")
    # A tied parameter answers to each of its names.
    named = {slot.name: slot for slot in clipper._slots}
    for name, parameter in clipper._model.named_parameters(remove_duplicate=False):
        if slot := clipper._slots.get(parameter):
            named[name] = slot
    return {name: slot for name, slot in named.items() if f"{name}.".startswith(f"{choice}.")}


def _chosen(clipper: Clipper, choices: Choice | Iterable[Choice] | None) -> dict[str, Slot]:
    clipper._refresh()
    if choices is None:
        return {slot.name: slot for slot in clipper._slots if slot.parameter.requires_grad}
    chosen: dict[str, Slot] = {}
    for choice in [choices] if isinstance(choices, str | Tensor) else choices:
        found = _matching(clipper, choice)
        trainable = {name: slot for name, slot in found.items() if slot.parameter.requires_grad}
        if not trainable:
            what = repr(choice) if isinstance(choice, str) else f"a tensor {list(choice.shape)}"
            why = "frozen" if found else "not a parameter of the clipper's model, nor holds one"
            raise ValueError(f"parameters has {what}, which is {why}")
        chosen |= trainable
    return chosen


def per_sample_gradients(
    clipper: Any, losses: Any, parameters: Choice | Iterable[Choice] | None = None
) -> dict[str, Tensor]:
    """The unclipped gradients `[B, *shape]` by name, in at least float32. They are not private.

    It takes one backward pass, writes no `.grad` and leaves the graph for another backward.

    Args:
        clipper: A `Clipper` or what holds one, as for `fastdp.profile`.
        losses: One loss per sample, or a scalar that `loss.backward()` would accept.
        parameters: Parameters, or names of parameters and modules. By default all that train.
    """
    found = clipper_of(clipper)
    chosen = _chosen(found, parameters)
    slots = set(chosen.values())
    result = look_at(found, losses, None, lambda job: _GradientPass(job, slots).run())
    samples, grads = result or (0, {})
    for slot in slots - grads.keys():
        like = slot.parameter
        grads[slot] = like.new_zeros(samples, *like.shape, dtype=wide(like.dtype))
    return {name: grads[slot] for name, slot in chosen.items()}
