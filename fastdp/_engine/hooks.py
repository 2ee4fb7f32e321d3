"""The points at which the optimizer and the diagnostics take part in a clipper's backward."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fastdp._engine.units import UnitRows

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def weakly(method: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    """Calls a bound method for as long as something else keeps its object alive."""
    reference = weakref.WeakMethod(method)

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        alive = reference()
        return None if alive is None else alive(*args, **kwargs)

    return call


class Hooks(Generic[Arguments, Result]):
    """Functions that are called in the order of their registration."""

    def __init__(self) -> None:
        self._hooks: OrderedDict[int, Callable[Arguments, Result]] = OrderedDict()

    def register(self, hook: Callable[Arguments, Result]) -> RemovableHandle:
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def __iter__(self) -> Iterator[Callable[Arguments, Result]]:
        return iter(self._hooks.values())

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> list[Result]:
        return [hook(*args, **kwargs) for hook in tuple(self._hooks.values())]


class BackwardHooks:
    """In the order in which a backward call reaches them."""

    def __init__(self) -> None:
        # Returns a bool `[B]` that is False for padding, or None. All such masks apply.
        self.sample_mask: Hooks[[], Tensor | None] = Hooks()
        # Is given the number of losses, and returns their units if those have several records.
        self.units: Hooks[[int], UnitRows | None] = Hooks()
        # Is given that number before anything is written, and may raise to refuse the call.
        self.before_writing: Hooks[[int], None] = Hooks()
        # Is given sample grads by parameter, and their `Factors`, as they are added.
        self.adding: Hooks[[dict[Any, Any], Any], None] = Hooks()
        # Is given the norms `[B]` and the sample mask of a call that has been written.
        self.after_writing: Hooks[[Tensor, Tensor | None], None] = Hooks()
