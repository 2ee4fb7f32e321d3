"""The private names of Lightning that `DPCallback` relies on. A missing one is refused by name."""

import importlib
from collections import OrderedDict
from typing import Any

import lightning
from lightning.pytorch import Trainer, strategies

from fastdp.errors import FastDPError


def _private(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        home = getattr(owner, "__name__", type(owner).__name__)
        raise FastDPError(
            f"DPCallback relies on {home}.{name}, which is missing in lightning "
            f"{lightning.__version__}, so it cannot ensure that training is private. Install an "
            "earlier version of lightning, or upgrade fastdp."
        )
    return getattr(owner, name)


def train_data_source(trainer: Trainer) -> Any:
    """The object whose `dataloader()` gives a fit its batches."""
    return _private(trainer.fit_loop, "_data_source")


def should_log(trainer: Trainer) -> bool:
    """Whether the loggers are updated after this batch."""
    return _private(trainer, "_logger_connector").should_update_logs


def seed_workers(loader: Any, rank: int) -> None:
    """Seeds the loader's workers as Lightning would have."""
    data = importlib.import_module("lightning.fabric.utilities.data")
    _private(data, "_auto_add_worker_init_fn")(loader, rank)


def step_arguments(trainer: Trainer, batch: Any) -> list[Any]:
    """The arguments that `training_step` would get for a batch of the loader."""
    module = trainer.lightning_module
    batch = trainer.precision_plugin.convert_input(batch)
    batch = _private(module, "_on_before_batch_transfer")(batch, dataloader_idx=0)
    batch = trainer.strategy.batch_to_device(batch, dataloader_idx=0)
    build = _private(trainer.fit_loop.epoch_loop, "_build_kwargs")
    return list(build(OrderedDict(), batch, 0).values())


def is_placeholder(optimizer: Any) -> bool:
    """Whether it stands in for an optimizer that `configure_optimizers` did not return."""
    optimizers = importlib.import_module("lightning.pytorch.core.optimizer")
    return isinstance(optimizer, _private(optimizers, "_MockOptimizer"))


def spawns_ranks(strategy: Any) -> bool:
    ddp = isinstance(strategy, strategies.DDPStrategy)
    return ddp and _private(strategy, "_start_method") != "popen"


def has_comm_hook(strategy: Any) -> bool:
    ddp = isinstance(strategy, strategies.DDPStrategy)
    return ddp and _private(strategy, "_ddp_comm_hook") is not None
