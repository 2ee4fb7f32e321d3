"""`fastdp.per_sample_gradients`: the gradients that training never has to form."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fastdp._clipper_core import ClipperCore
from fastdp._engine.parameters import Slot
from fastdp.diagnostics.handles import core_of, look_at
from fastdp.kernels.numerics import wide

Choice = str | Tensor


def _matching(core: ClipperCore, choice: Choice) -> dict[str, Slot]:
    if isinstance(choice, Tensor):
        slot = core.slots.get(choice)
        return {} if slot is None else {slot.name: slot}
    if not isinstance(choice, str):
        raise TypeError(f"parameters must hold names or parameters, not {type(choice).__name__}")
    # A tied parameter answers to each of its names.
    named = {slot.name: slot for slot in core.slots}
    for name, parameter in core.model.named_parameters(remove_duplicate=False):
        if slot := core.slots.get(parameter):
            named[name] = slot
    return {name: slot for name, slot in named.items() if f"{name}.".startswith(f"{choice}.")}


def _chosen(core: ClipperCore, choices: Choice | Iterable[Choice] | None) -> dict[str, Slot]:
    core.refresh()
    if choices is None:
        return {slot.name: slot for slot in core.slots if slot.parameter.requires_grad}
    chosen: dict[str, Slot] = {}
    for choice in [choices] if isinstance(choices, str | Tensor) else choices:
        found = _matching(core, choice)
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

    Raises:
        FastDPError: For losses that `Clipper.backward` would refuse.
        ValueError: If `parameters` names one that is frozen or unknown.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> x = torch.tensor([[3.0, 4.0], [0.0, 0.5]])  # Each row is also its gradient.
        >>> fastdp.per_sample_gradients(fastdp.Clipper(model, 1.0), model(x))["weight"][:, 0]
        tensor([[3.0000, 4.0000],
                [0.0000, 0.5000]])
    """
    core = core_of(clipper)
    chosen = _chosen(core, parameters)
    slots = set(chosen.values())
    result = look_at(core, losses, None, lambda batch: (batch.samples, batch.sample_grads(slots)))
    samples, grads = result or (0, {})
    for slot in slots - grads.keys():
        like = slot.parameter
        grads[slot] = like.new_zeros(samples, *like.shape, dtype=wide(like.dtype))
    return {name: grads[slot] for name, slot in chosen.items()}
