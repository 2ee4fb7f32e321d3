"""What `make_private` returns in place of the model. Neither holds per-sample gradients."""

from typing import Any

from torch import nn

from fastdp.clipper import Clipper
from fastdp.errors import FastDPError


class GradSampleHooks:
    """The handle for `wrap_model=False`, where the model itself is used."""

    def __init__(self, module: nn.Module, clipper: Clipper) -> None:
        self._module, self._clipper = module, clipper
        self.__fastdp_core__ = clipper.__fastdp_core__

    def cleanup(self) -> None:
        self._clipper.remove()

    remove_hooks = cleanup


class GradSampleModule(nn.Module):
    """Wraps the model as `_module`, so that `state_dict` keys are those of Opacus."""

    def __init__(self, m: nn.Module, *, _clipper: Clipper | None = None, **options: Any) -> None:
        if _clipper is None:
            raise FastDPError(
                "fastdp forms no per-sample gradients, so only make_private builds a "
                "GradSampleModule. Use fastdp.Clipper(model, max_grad_norm) for clipped sums."
            )
        super().__init__()
        self._module, self._clipper, self.training = m, _clipper, m.training

    @property
    def __fastdp_core__(self) -> Any:
        return None if self._clipper is None else self._clipper.__fastdp_core__

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
            return getattr(self._module, name)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the clipper out, so that a copy or a pickle is an ordinary model."""
        return {**super().__getstate__(), "_clipper": None}

    def cleanup(self) -> None:
        if self._clipper is not None:
            self._clipper.remove()

    remove_hooks = cleanup

    def to_standard_module(self) -> nn.Module:
        """Removes the clipper, and returns the model inside."""
        self.cleanup()
        return self._module
