"""A base class for an optimizer that wraps another."""

from typing import Any

from torch.optim import Optimizer

_SHARED = ("param_groups", "state", "defaults")


class OptimizerWrapper(Optimizer):
    """Shares its groups, state and hooks with `inner`. A `GradScaler` hands it every step."""

    _step_supports_amp_scaling = True

    def __init__(self, inner: Optimizer) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        # `Optimizer` keeps its hooks under this prefix.
        if name in _SHARED or name.startswith("_optimizer_"):
            return getattr(self._inner, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHARED:
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)


def is_stepped_by_grad_scaler(optimizer: OptimizerWrapper) -> bool:
    """Whether a `GradScaler` has called `step`. Removes what the scaler left on the optimizer."""
    if vars(optimizer).pop("found_inf", None) is None:
        return False
    vars(optimizer).pop("grad_scale", None)
    return True
