"""How a model and its clipped sum are spread over processes."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp._distributed.collectives import Ranks, digest
from fastdp._engine.clip_functions import ClipFunction
from fastdp._engine.clipped_sum import ClippedSum
from fastdp._engine.parameters import Member, Slot
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Share(NamedTuple):
    """Sums that each of `holders` has a term of, and that need one draw of noise between them."""

    sums: list[Tensor]
    holders: Ranks
    seed: int | None


class Topology:
    """One process. `ddp.Replicated` and `fsdp.Sharded` override what differs for them."""

    is_sharded = False

    def __init__(self, clipped: ClippedSum, clip_function: ClipFunction) -> None:
        self.sum, self._clip_function = clipped, clip_function

    @property
    def group(self) -> Any:
        """The process group that the model is known to be trained by, or None."""
        return None

    @property
    def likely_group(self) -> Any:
        """The group to assume if nothing else names one, or None."""
        return None

    def start(self) -> None:
        """Makes the changes to the model that `remove` undoes."""

    def remove(self) -> None:
        pass

    def check_members(self, members: list[Member]) -> None:
        """Refuses a model whose parameters have been spread in another way since."""
        if any(member.stored is not None for member in members):
            raise sharded_too_late()

    def backward(self) -> contextlib.AbstractContextManager[None]:
        """Encloses each backward call."""
        return contextlib.nullcontext()

    def wait_for_step(self) -> None:
        """Returns when all ranks have finished their backward calls."""

    def shares(self, totals: dict[Slot, Tensor], ranks: Ranks, seed: int | None) -> list[Share]:
        """Sorts this rank's sums by who holds them. The last share is that of all `ranks`."""
        return [Share(list(totals.values()), ranks, seed)]

    def facts(self, *, with_weights: bool) -> dict[str, float]:
        """What the ranks compare about their models before a step."""
        trainable = [slot.stored for slot in self.sum.slots if slot.stored.requires_grad]
        layout = [(tuple(parameter.shape), wide(parameter.dtype)) for parameter in trainable]
        facts: dict[str, float] = {
            "parameters": digest((layout, self._clip_function.kind)),
            "max_grad_norm": self._clip_function.bound,
        }
        if with_weights:
            whole = (slot for slot in self.sum.slots if slot.stored is slot.parameter)
            facts["weights"] = checksum(whole)
        return facts


def sharded_too_late() -> FastDPError:
    return FastDPError(
        "fully_shard was applied after the Clipper was made, and has replaced its parameters. "
        "Shard the model first, then make the Clipper and the optimizer."
    )


def checksum(slots: Iterable[Slot]) -> int:
    """A digest of this rank's weights. It sums their bits as integers, which no order changes."""
    weights = (slot.local.detach() for slot in slots)
    sums = [weight.view(_INTEGERS[weight.itemsize]).sum() for weight in weights]
    # Read together, which is one wait for the device.
    return digest(torch.stack([one.to(sums[0].device) for one in sums]).tolist() if sums else [])
