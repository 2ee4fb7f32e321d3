"""The mode that intercepts one module's calls under `torch.compile`.

It is made for every such module, so it leaves the work to `compile.interception`, which loads the
compiler's internals.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastdp._engine.sites.contract import sites_are_made
from fastdp._engine.sites.ports import Port
from fastdp._torch_compat.runtime import mode_at, mode_count

# Given n, makes n copies `[n, *weight.shape]` of a weight by way of a site.
Copies = Callable[[int], Tensor]


def set_copies(weight: Any, copies: Copies | None) -> None:
    """Notes on a traced tensor how to give each sample a copy of it."""
    weight.fastdp_copies = copies


class CompiledScope(TorchFunctionMode):
    """Watches the uses of one module's own parameters, and of its embeddings' outputs."""

    def __init__(self, port: Port) -> None:
        super().__init__()
        self.port = port

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, since a copy of the module has no clipper."""
        return type(None), ()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.unflatten:  # It calls `super()`, which torch 2.11 cannot trace here.
            func = torch.unflatten
        if not torch.compiler.is_compiling() or not sites_are_made():
            return func(*args, **kwargs)
        from fastdp._engine.compile.interception import call_with_sites

        return call_with_sites(self.port, func, args, kwargs)


def innermost_scope() -> CompiledScope | None:
    """The mode on top of torch's stack, if it is one of these."""
    depth = mode_count()
    mode = mode_at(depth - 1) if depth else None
    return mode if isinstance(mode, CompiledScope) else None
