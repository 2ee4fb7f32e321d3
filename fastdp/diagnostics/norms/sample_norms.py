"""What a backward has measured, by parameter and by sample."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from fastdp._clipper_core import ClipperCore
from fastdp._engine.backward import Measured
from fastdp._engine.clip_functions import PER_LAYER, Group
from fastdp._engine.parameters import Slot
from fastdp.errors import FastDPError

NOT_PRIVATE = (
    "These figures are not private: they come from raw gradients, with no noise. A bound chosen "
    'from them leaks outside ε. Use public data, or clipping="adaptive", which finds the bound '
    "privately."
)


class SampleNorms(NamedTuple):
    """The norms of one backward call, and what follows from them. Every tensor is `[B]`."""

    norms: Tensor
    squares: dict[Slot, Tensor]  # For all trainable parameters.
    least_bounds: Tensor  # The smallest `max_grad_norm` that would leave the sample as it is.
    finite: Tensor
    non_finite: Tensor  # Padding is neither.


def last_measured(core: ClipperCore) -> Measured:
    if core.measured is None:
        raise FastDPError("There are no norms yet: run a backward first.")
    return core.measured


def sample_norms(core: ClipperCore, measured: Measured) -> SampleNorms:
    norms, clip = measured.norms, core.clip_function
    trainable = [slot for slot in core.slots if slot.parameter.requires_grad]
    squares = dict.fromkeys(trainable, torch.zeros_like(norms))
    for slots, part in measured.squares:
        rows = part.to(norms.device).reshape(len(slots), len(norms)) / clip.scale**2
        squares.update(zip(slots, rows, strict=True))
    least = norms
    if clip.kind == PER_LAYER and trainable:
        groups: defaultdict[Group, list[Tensor]] = defaultdict(list)
        for slot, group in clip.groups(trainable).items():
            groups[group].append(squares[slot])
        each = [torch.stack(rows).sum(0).sqrt() / group.share for group, rows in groups.items()]
        least = torch.stack(each).amax(0)
    finite = norms.isfinite()
    counted = (
        torch.ones_like(finite)
        if measured.sample_mask is None
        else measured.sample_mask.to(norms.device)
    )
    return SampleNorms(norms, squares, least, finite & counted, ~finite & counted)
