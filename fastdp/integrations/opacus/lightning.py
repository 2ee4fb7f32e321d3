"""Opacus's data module, for a `LightningModule` that calls `make_private` itself."""

import functools
from typing import Any

from fastdp.privacy.loader import PoissonLoader

_HANDED_ON = (
    *("prepare_data", "setup", "teardown", "val_dataloader", "test_dataloader"),
    *("predict_dataloader", "transfer_batch_to_device", "on_before_batch_transfer"),
    "on_after_batch_transfer",
)


def _handing_on(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self.datamodule, name)(*args, **kwargs)


class DPLightningDataModule:
    """Wraps a data module, so that its training loader draws Poisson batches.

    It is a `LightningDataModule` of the same package as the given one, `lightning` or
    `pytorch_lightning`. As in Opacus, `generator` has no effect.
    """

    def __new__(cls, datamodule: Any, generator: Any = None) -> Any:
        kind = type(datamodule)
        base = next((one for one in kind.__mro__ if one.__name__ == "LightningDataModule"), None)
        if base is None:
            raise TypeError(f"datamodule must be a LightningDataModule, not {kind.__name__}")
        # Lightning goes by which hooks a class defines.
        own = {name for name in _HANDED_ON if getattr(kind, name) is not getattr(base, name)}
        own |= vars(datamodule).keys() & _HANDED_ON
        return object.__new__(
            type(cls.__name__, (cls, base), {one: _handing_on(one) for one in own})
        )

    def __init__(self, datamodule: Any, generator: Any = None) -> None:
        super().__init__()
        self.datamodule = datamodule

    @functools.cached_property
    def _loader(self) -> PoissonLoader:
        return PoissonLoader.from_data_loader(self.datamodule.train_dataloader())

    def train_dataloader(self) -> PoissonLoader:
        """Always the same loader, so that the one given to `make_private` is the one trained on."""
        return self._loader
