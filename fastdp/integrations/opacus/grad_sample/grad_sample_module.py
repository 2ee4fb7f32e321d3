"""What `make_private` returns in place of the model. Neither holds per-sample gradients."""

from typing import Any

from torch import nn

from fastdp.clipper import Clipper
from fastdp.errors import FastDPError
from fastdp.nn.convert import unconvert


class _Switches:
    """Turns a model's clipping off, for a while or for good."""

    _module: nn.Module
    _clipper: Clipper | None
    # The parameters that `disable_hooks` has frozen.
    _paused: tuple[nn.Parameter, ...] = ()

    @property
    def __fastdp_core__(self) -> Any:
        return None if self._clipper is None else self._clipper.__fastdp_core__

    @property
    def hooks_enabled(self) -> bool:
        return not self._paused

    def disable_hooks(self) -> None:
        """Freezes the model, so that a backward passes through it, as a generator's step needs."""
        self._paused += tuple(one for one in self._module.parameters() if one.requires_grad)
        for parameter in self._paused:
            parameter.requires_grad_(False)

    def enable_hooks(self) -> None:
        """Undoes `disable_hooks`."""
        for parameter in self._paused:
            parameter.requires_grad_(True)
        self._paused = ()

    def cleanup(self) -> None:
        """Ends private training, and gives the layers torch's own classes."""
        self.enable_hooks()
        if self._clipper is not None:
            self._clipper.remove()
        unconvert(self._module)

    remove_hooks = cleanup


class GradSampleHooks(_Switches):
    """The handle for `wrap_model=False`, where the model itself is used."""

    def __init__(self, module: nn.Module, clipper: Clipper) -> None:
        self._module, self._clipper = module, clipper


class GradSampleModule(_Switches, nn.Module):
    """Wraps the model as `_module`, so that `state_dict` keys are those of Opacus."""

    def __init__(self, m: nn.Module, *, _clipper: Clipper | None = None, **options: Any) -> None:
        if _clipper is None:
            raise FastDPError(
                "fastdp forms no per-sample gradients, so only make_private builds a "
                "GradSampleModule. Use fastdp.Clipper(model, max_grad_norm) for clipped sums."
            )
        super().__init__()
        self._module, self._clipper, self.training = m, _clipper, m.training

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

    def to_standard_module(self) -> nn.Module:
        """Ends private training, and returns the model inside, with torch's own classes."""
        self.cleanup()
        return self._module
