"""Refuses each Lightning set-up that would train without clipping, noise or Poisson batches."""

import inspect
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer, callbacks, plugins, strategies
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader

from fastdp.errors import FastDPError
from fastdp.integrations.lightning import _compat
from fastdp.privacy.loader import PoissonLoader

# Exact types: a subclass may run backward or the step in its own way.
_STRATEGIES = (strategies.SingleDeviceStrategy, strategies.DDPStrategy)
_PRECISIONS = (
    *(plugins.Precision, plugins.DoublePrecision),
    *(plugins.HalfPrecision, plugins.MixedPrecision),
)
_CALLBACKS = {
    callbacks.LearningRateFinder: "which trains on the data outside the budget",
    callbacks.BatchSizeFinder: "which trains on the data outside the budget",
    callbacks.GradientAccumulationScheduler: "as the size of a step is fixed for a fit",
    callbacks.StochasticWeightAveraging: (
        "which may gather statistics of the data without noise. Use WeightAveraging"
    ),
}


def refusal(problem: str) -> FastDPError:
    return FastDPError(f"DPCallback cannot train privately with {problem}.")


def _module_problems(module: LightningModule) -> Iterator[str]:
    if not module.automatic_optimization:
        yield "manual optimization, whose backward and steps it cannot control"
    if is_overridden("backward", module):
        yield "a backward() of the module's own. Return the loss from training_step"
    if is_overridden("configure_gradient_clipping", module):
        yield "configure_gradient_clipping: each record is clipped to the callback's max_grad_norm"
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        yield "training_step(dataloader_iter), which fetches batches in its own way"


def _trainer_problems(trainer: Trainer) -> Iterator[str]:
    strategy, precision = trainer.strategy, trainer.precision_plugin
    if type(strategy) not in _STRATEGIES:
        yield f"{type(strategy).__name__}. Use one device, or strategy='ddp'"
    if _compat.spawns_ranks(strategy):
        yield "spawned or forked ranks, whose spent budget is lost with them. Use strategy='ddp'"
    if _compat.has_comm_hook(strategy):
        yield "a ddp_comm_hook, as the ranks' sums do not pass through DDP's reducer"
    if type(precision) not in _PRECISIONS:
        yield f"the precision plugin {type(precision).__name__}"
    if (scaler := getattr(precision, "scaler", None)) is not None and scaler.is_enabled():
        yield (
            "a GradScaler, which would have scaled gradients clipped and skip steps because of "
            "the data. Use precision='bf16-mixed', or a disabled scaler and a constant loss_scale"
        )
    if trainer.gradient_clip_val:
        yield "gradient_clip_val: each record is clipped to the callback's max_grad_norm"
    if trainer.overfit_batches:
        yield "overfit_batches: ε needs a fresh Poisson batch for each step"
    if trainer.reload_dataloaders_every_n_epochs:
        yield "reload_dataloaders_every_n_epochs: the budget is planned for one loader"
    for callback in trainer.callbacks:
        for kind, reason in _CALLBACKS.items():
            if isinstance(callback, kind):
                yield f"{type(callback).__name__}, {reason}"


def check_fit(trainer: Trainer, module: LightningModule) -> None:
    for problem in (*_module_problems(module), *_trainer_problems(trainer)):
        raise refusal(problem)


def check_loader(loader: Any) -> None:
    if isinstance(loader, PoissonLoader):
        raise refusal(
            "a PoissonLoader, as it does the sampling itself. Give an ordinary DataLoader, and "
            "any sample_rate to the callback"
        )
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise refusal(
            f"training batches from a {type(loader).__name__}. Give one ordinary DataLoader"
        )
