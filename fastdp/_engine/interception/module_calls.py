"""Follows the calls of a model's modules, to learn which of them need interception.

A module needs it if a weight was seen during its call, or if the origins that its caller relies on
could not be told without it. Any other is *quiet*: data goes in, and data alone comes out.
"""

import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fastdp._engine import refusals
from fastdp._torch_compat.tensors import base_of
from fastdp.errors import FastDPError


@dataclasses.dataclass(slots=True)
class Call:
    module: nn.Module
    caller: "Call | None"
    # Whether the call switched the interceptor on, or off.
    activated: bool = False
    suspended: bool = False
    is_open: bool = True

    @property
    def is_within_suspended(self) -> bool:
        call = self.caller
        while call is not None and not call.suspended:
            call = call.caller
        return call is not None


class _Innermost(threading.local):
    call: Call | None = None


class ModuleCalls:
    """The open calls of each thread, and what all calls so far have shown.

    Attributes:
        seen: The modules that were called under interception.
        needy: Those that cannot do without it.
        is_learning: Whether to follow data that leaves a call other than as its output.
        has_gap: Whether a call of this forward was left unwatched.
        is_outdated: Whether the model has done something that calls for learning again.
    """

    def __init__(self) -> None:
        self.seen: set[nn.Module] = set()
        self.needy: set[nn.Module] = set()
        self.is_learning = True
        self.has_gap = self.is_outdated = False
        # Where a weight has met a constant while everything was watched.
        self._with_constants: set[Hashable] = set()
        self._constants = WeakTensorKeyDictionary()
        self._innermost = _Innermost()
        # By id, the call that holds each tensor of data with no graph to show that it is data.
        # An id that has been reused only makes a module seem needy.
        self._holders: dict[int, Call | None] = {}

    def open(self, module: nn.Module) -> Call:
        self._innermost.call = call = Call(module, self._innermost.call)
        return call

    def close(self, module: nn.Module) -> Call | None:
        """Ends the innermost call and returns it, if it is of `module`."""
        call = self._innermost.call
        if call is None or call.module is not module:
            return None
        self._innermost.call, call.is_open = call.caller, False
        return call

    def restart(self) -> bool:
        """Forgets the calls that were left open. Returns whether one of them had activated."""
        call, self._innermost.call = self._innermost.call, None
        self._holders.clear()
        self.has_gap = False
        while call is not None and not call.activated:
            call = call.caller
        return call is not None

    def note_need(self) -> None:
        """The open calls need interception."""
        self._blame(self._innermost.call, lambda call: True)

    def note_held(self, tensors: Iterable[Tensor]) -> None:
        """The innermost call has computed this data, or has had it returned."""
        for tensor in tensors:
            if not tensor.requires_grad:
                self._holders[id(tensor)] = self._innermost.call

    def note_used(self, tensors: Iterable[Tensor]) -> None:
        """This data is used now. If it was not returned, only interception can mark it."""
        for tensor in tensors:
            if not tensor.requires_grad:
                self._blame(self._holders.get(id(tensor)), lambda call: not call.is_open)

    def note_constants(self, results: Iterable[Tensor], sources: Sequence[Tensor] = ()) -> None:
        """These are constants beyond doubt, if the `sources` that they are computed from are.

        If not, nor is the first source any longer, as the call may have written into it.
        """
        if all(map(self._constants.__contains__, sources)):
            self._constants.update(dict.fromkeys(results))
            return
        for tensor in sources[0], base_of(sources[0]):
            if tensor is not None:
                self._constants.pop(tensor, None)

    def check_constants(self, use: Hashable, tensors: Iterable[Tensor]) -> None:
        """Refuses a new `use` of a weight on `tensors` that may be data from an unwatched call.

        Taken for a constant, such data could mix samples without a refusal.
        """
        call = self._innermost.call
        place = use, call and call.module
        if self.is_learning:
            self._with_constants.add(place)
        is_new = self.has_gap and place not in self._with_constants
        if is_new and not all(map(self._constants.__contains__, tensors)):
            self.is_outdated = True
            raise FastDPError(
                "A weight has met a tensor that may or may not be computed from the batch. "
                f"{refusals.INTERCEPTION_WAS_OFF}"
            )

    def _blame(self, call: Call | None, applies: Callable[[Call], bool]) -> None:
        while call is not None and applies(call):
            self.needy.add(call.module)
            call = call.caller
