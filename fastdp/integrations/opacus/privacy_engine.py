"""Opacus 1.6's `PrivacyEngine`, on fastdp's clipper, optimizer, sampler and accountant."""

import functools
import math
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fastdp._distributed.collectives import check_group
from fastdp._distributed.ddp import is_wrapper
from fastdp._distributed.gathering import save_gathered
from fastdp._engine.clip_functions import ADAPTIVE, FLAT, Bounds
from fastdp._engine.time_major import TimeMajorObjective
from fastdp._torch_compat.fsdp import sharded_modules
from fastdp.clipper import Clipper
from fastdp.integrations.opacus.checkpoints import ACCOUNTANT_KEY, MODULE_KEY, restore
from fastdp.integrations.opacus.criterion import PerSampleCriterion, check_criterion
from fastdp.integrations.opacus.grad_sample import GradSampleHooks, GradSampleModule
from fastdp.integrations.opacus.private_loader import divisor_of, private_loader, restored_on_error
from fastdp.nn.convert import check_model
from fastdp.nn.validator import ModuleValidator
from fastdp.ops.checks import positive
from fastdp.privacy import checkpoint
from fastdp.privacy.accountant import Accountant
from fastdp.privacy.adaptive import AdaptiveBound
from fastdp.privacy.calibration import calibrate
from fastdp.privacy.loader import source_of
from fastdp.privacy.optimizer import DPOptimizer, checked_inner
from fastdp.privacy.schedules import Schedule
from fastdp.privacy.statement import PrivacyStatement, warn_of_large_delta
from fastdp.privacy.units import PrivacyUnit

# Opacus's ways to the same per-sample gradients. The ghost modes change what is returned.
_GHOST_MODES = ("ghost", "ghost_fsdp")
_MODES = ("hooks", "functorch", "ew", "hooks_fsdp", *_GHOST_MODES)
_SAMPLING_OPTIONS = (
    *("sample_rate", "privacy_unit", "max_records_per_unit", "sampling_period", "max_batch_size"),
)
_CLIPPER_OPTIONS = ("schedule", "loss_scale", "routes")
_ADAPTIVE_OPTIONS = {
    "target_unclipped_quantile": "quantile",
    "clipbound_learning_rate": "learning_rate",
    "unclipped_num_std": "count_noise",
    "min_clipbound": "smallest",
    "max_clipbound": "largest",
}


class PrivacyEngine:
    """Makes a model, an optimizer and a loader private, and keeps the ε of one dataset.

    The weights are (ε, δ)-differentially private for adding or removing one record of the dataset,
    or one `privacy_unit`. A step that cannot be accounted raises a `FastDPError` and is not taken.

    Args:
        accountant: "prv" or "pld", which are the same, or "rdp".
        secure_mode: Refuses seeded noise, and draws each noise value as a sum of four Gaussians.
            Unseeded noise and all sampling use the operating system's entropy either way.
        budget: `(epsilon, delta)`. A step that would exceed it raises `BudgetExhausted`.

    Example:
        >>> model, engine = nn.Linear(4, 1), fastdp.PrivacyEngine()
        >>> model, optimizer, loader = engine.make_private(
        ...     module=model,
        ...     optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        ...     data_loader=torch.utils.data.DataLoader(torch.randn(100, 4), batch_size=25),
        ...     noise_multiplier=1.0,
        ...     max_grad_norm=1.0,
        ... )
        >>> for x in loader:
        ...     optimizer.zero_grad()
        ...     model(x).square().mean().backward()
        ...     optimizer.step()
        >>> round(engine.get_epsilon(delta=1e-5), 1)
        4.2
    """

    # The most units of privacy in any loader so far.
    _unit_count = 0

    def __init__(
        self,
        *,
        accountant: str = "prv",
        secure_mode: bool = False,
        budget: tuple[float, float] | None = None,
    ) -> None:
        self.accountant = Accountant(accountant, budget=budget)
        self.secure_mode = secure_mode
        self.dataset: Any = None

    def is_compatible(
        self, *, module: nn.Module, optimizer: Optimizer | None, data_loader: DataLoader | None
    ) -> bool:
        return ModuleValidator.is_valid(module)

    def validate(
        self, *, module: nn.Module, optimizer: Optimizer | None, data_loader: DataLoader | None
    ) -> None:
        ModuleValidator.validate(module, strict=True)

    @classmethod
    def get_compatible_module(cls, module: nn.Module) -> nn.Module:
        module = ModuleValidator.fix(module)
        ModuleValidator.validate(module, strict=True)
        return module

    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        criterion: Any = None,
        data_loader: DataLoader,
        noise_multiplier: float,
        max_grad_norm: Bounds,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str = "flat",
        noise_generator: torch.Generator | None = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        rand_on_empty: bool = False,
        sample_rate: float | None = None,
        expected_batch_size: float | None = None,
        process_group: Any = None,
        privacy_unit: PrivacyUnit | None = None,
        max_records_per_unit: int | None = None,
        noise_correlation: float = 0.0,
        sampling_period: int | None = None,
        max_batch_size: int | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Returns `(module, optimizer, data_loader)`; in "ghost" mode the criterion comes third.

        Beyond Opacus's arguments: `sample_rate` and `expected_batch_size` are public constants to
        use in place of `1 / len(data_loader)` and `data_loader.batch_size`, and `schedule`,
        `loss_scale` and `routes` go to the `Clipper`. With several ranks, each is given the same
        loader, whose batch size is that of all together; `process_group` names them if they are
        neither the wrapper's nor the default group.

        `privacy_unit` makes the records with one id a unit, such as a user. It is the name of their
        column, or the id of each record. The batch size then counts units, and each is drawn and
        clipped whole, with a random choice of `max_records_per_unit` records if it has more.

        `noise_correlation` with `sampling_period` gives correlated noise, which is experimental.
        `max_batch_size` gives truncated Poisson sampling. See `DPOptimizer` and `PoissonLoader`.

        `optimizer` may be a list of optimizers that share the parameters out. Until the returned
        module's `to_standard_module()` or `cleanup()`, only the returned optimizer can step.

        Raises:
            FastDPError: If the model, the optimizer or the loader's sampler cannot be made private.
            TypeError, ValueError: For an option that is unknown or out of range.
        """
        # Everything is checked before the clipper, which changes the model, is made.
        check_model(module)
        module = next(module.children()) if isinstance(module, GradSampleModule) else module
        optimizer = checked_inner(
            optimizer.original_optimizer if isinstance(optimizer, DPOptimizer) else optimizer
        )
        adaptive = _adaptive_bound(kwargs) if clipping == ADAPTIVE else None
        _check_options(kwargs, grad_sample_mode)
        _check_parameters(module, optimizer)
        ModuleValidator.validate(module, strict=True)
        positive("noise_multiplier", noise_multiplier, or_zero=True)
        if grad_sample_mode in _GHOST_MODES:
            criterion = nn.CrossEntropyLoss() if criterion is None else criterion
            check_criterion(criterion, loss_reduction)
        process_group = _group_of(module, process_group)
        with restored_on_error(data_loader):
            loader = private_loader(
                data_loader,
                poisson_sampling,
                sample_rate=sample_rate,
                pad_empty=rand_on_empty,
                process_group=process_group,
                privacy_unit=privacy_unit,
                max_records_per_unit=max_records_per_unit,
                sampling_period=sampling_period,
                max_batch_size=max_batch_size,
            )
            divisor = divisor_of(loader, loss_reduction, expected_batch_size)
            seed = self._seed(noise_generator)
            if adaptive is not None:
                adaptive.split(noise_multiplier, divisor)
            if clipping == FLAT and sharded_modules(module):
                kwargs.setdefault("schedule", "two_pass")

            clipper = Clipper(
                module, max_grad_norm, clipping=clipping, loss_reduction=loss_reduction, **kwargs
            )
            try:
                private = DPOptimizer(
                    optimizer,
                    clipper,
                    noise_multiplier,
                    divisor,
                    seed,
                    adaptive=adaptive,
                    process_group=process_group,
                    noise_correlation=noise_correlation,
                )
                private.account(loader, self.accountant)
            except BaseException:
                clipper.remove()
                raise
        if not batch_first:
            clipper.__fastdp_core__.scalar_objective = TimeMajorObjective
        step = private.__fastdp_step__
        step.noise_draws, step.averages_batches = (
            4 if self.secure_mode else 1,
            loss_reduction == "mean",
        )
        step.keep()
        self._warn(loader)
        self._unit_count = max(
            self._unit_count, step.ledger.source.num_samples if step.ledger else 0
        )
        wrapped = (
            GradSampleModule(module, _clipper=clipper)
            if wrap_model
            else GradSampleHooks(module, clipper)
        )
        if grad_sample_mode in _GHOST_MODES:
            return wrapped, private, PerSampleCriterion(criterion, private, loss_reduction), loader
        return wrapped, private, loader

    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        criterion: Any = None,
        data_loader: DataLoader,
        target_epsilon: float,
        target_delta: float,
        epochs: int,
        max_grad_norm: Bounds,
        batch_first: bool = True,
        loss_reduction: str = "mean",
        poisson_sampling: bool = True,
        clipping: str = "flat",
        noise_generator: torch.Generator | None = None,
        grad_sample_mode: str = "hooks",
        wrap_model: bool = True,
        epsilon_tolerance: float = 0.01,
        noise_correlation: float | str = 0.0,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`make_private` with the σ that brings ε, with what is spent, to the target.

        `noise_correlation="auto"` also picks that and `sampling_period`, or none if none pays.
        """
        sampling: dict[str, Any] = {name: kwargs.pop(name, None) for name in _SAMPLING_OPTIONS}
        sampling["process_group"] = _group_of(module, kwargs.get("process_group"))
        with restored_on_error(data_loader):
            loader = private_loader(data_loader, poisson_sampling, **sampling)
            source: Any = source_of(loader)
            noise_multiplier, correlation = calibrate(
                self.accountant,
                source,
                math.ceil(positive("epochs", epochs) * (len(loader) if source.sample_rate else 1)),
                noise_correlation,
                may_correlate=clipping != ADAPTIVE,
                target_epsilon=target_epsilon,
                target_delta=target_delta,
                epsilon_tolerance=epsilon_tolerance,
            )
            warn_of_large_delta(target_delta, source.num_samples)
            if len(self.accountant):
                spent = self.accountant.get_epsilon(target_delta)
                last = self.accountant.__fastdp_stages__[-1].entry
                warnings.warn(
                    f"This PrivacyEngine has spent ε={spent:.3g} already, which counts towards "
                    f"target_epsilon={target_epsilon:g}, so the noise multiplier is "
                    f"{noise_multiplier:.3g}, after {last.noise_multiplier:.3g}. The target is for "
                    "all training on these records together.",
                    stacklevel=2,
                )
            return self.make_private(
                module=module,
                optimizer=optimizer,
                criterion=criterion,
                data_loader=loader,
                noise_multiplier=noise_multiplier,
                max_grad_norm=max_grad_norm,
                batch_first=batch_first,
                loss_reduction=loss_reduction,
                poisson_sampling=poisson_sampling,
                clipping=clipping,
                noise_generator=noise_generator,
                grad_sample_mode=grad_sample_mode,
                wrap_model=wrap_model,
                noise_correlation=correlation,
                **kwargs,
            )

    def get_epsilon(self, delta: float) -> float:
        """An upper bound on the ε spent so far."""
        epsilon = self.accountant.get_epsilon(delta)
        warn_of_large_delta(delta, self._unit_count)
        return epsilon

    def privacy_statement(self, delta: float) -> PrivacyStatement:
        """The guarantee so far: `str()` gives it as text, and `to_json()` as JSON."""
        statement = PrivacyStatement.of(self.accountant, delta)
        warn_of_large_delta(delta, self._unit_count)
        return statement

    def save_checkpoint(
        self,
        *,
        path: checkpoint.File,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: Schedule | None = None,
        grad_clip_scheduler: Schedule | None = None,
        checkpoint_dict: dict[str, Any] | None = None,
        module_state_dict_kwargs: dict[str, Any] | None = None,
        torch_save_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Writes the states, the spent budget and `checkpoint_dict` to one file, atomically.

        Any one replica can do so. For a sharded model, call it on every rank.
        """
        parts = _parts(optimizer, noise_scheduler, grad_clip_scheduler)
        states = {
            **(checkpoint_dict or {}),
            MODULE_KEY: module.state_dict(**(module_state_dict_kwargs or {})),
            ACCOUNTANT_KEY: self.accountant.state_dict(),
            **{key: part.state_dict() for key, part in parts.items() if part is not None},
        }
        write = functools.partial(checkpoint.save, path=path, options=torch_save_kwargs or {})
        save_gathered(states, write, on_every_rank=not isinstance(path, str | os.PathLike))

    def load_checkpoint(
        self,
        *,
        path: checkpoint.File,
        module: nn.Module,
        optimizer: Optimizer | None = None,
        noise_scheduler: Schedule | None = None,
        grad_clip_scheduler: Schedule | None = None,
        module_load_dict_kwargs: dict[str, Any] | None = None,
        torch_load_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Loads a checkpoint of fastdp or Opacus, and returns it with what else was saved.

        A file that is damaged or does not fit raises a `ValueError` and changes nothing.
        """
        place = checkpoint.Onto(parameter.device for parameter in module.parameters())
        states = checkpoint.load(path, {"map_location": place, **(torch_load_kwargs or {})})
        parts = _parts(optimizer, noise_scheduler, grad_clip_scheduler)
        restore(states, module, module_load_dict_kwargs or {}, self.accountant, parts)
        return states

    def _seed(self, generator: torch.Generator | None) -> int | None:
        if generator is None:
            return None
        if self.secure_mode:
            raise ValueError(
                "noise_generator makes the noise repeatable, which secure_mode forbids"
            )
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"noise_generator must be a torch.Generator, not {type(generator)}")
        return int(torch.randint(2**63 - 1, (), generator=generator, device=generator.device))

    def _warn(self, loader: DataLoader) -> None:
        if self.dataset is None:
            self.dataset = loader.dataset
        elif self.dataset is not loader.dataset:
            warnings.warn(
                "This PrivacyEngine has accounted another dataset object, and its ε covers the "
                "steps on both. Use a new engine for different records.",
                stacklevel=3,
            )
        if getattr(source_of(loader), "sample_rate", None) is None:
            warnings.warn(
                "With poisson_sampling=False, ε has no amplification by sampling: each epoch "
                "counts as one Gaussian step on the whole dataset.",
                stacklevel=3,
            )


def _parts(optimizer: Any, noise_scheduler: Any, grad_clip_scheduler: Any) -> dict[str, Any]:
    return {
        "optimizer_state_dict": optimizer,
        "noise_scheduler_state_dict": noise_scheduler,
        "grad_clip_scheduler_state_dict": grad_clip_scheduler,
    }


def _group_of(module: nn.Module, given: Any) -> Any:
    """The given process group, or else that of the model's wrapper."""
    module = next(module.children()) if isinstance(module, GradSampleModule) else module
    is_wrapped = check_group(given) is None and is_wrapper(module)
    return vars(module).get("process_group") if is_wrapped else given


def _adaptive_bound(options: dict[str, Any]) -> AdaptiveBound:
    """Takes its settings out of `options`."""
    given = _ADAPTIVE_OPTIONS.keys() & options.keys()
    return AdaptiveBound(**{_ADAPTIVE_OPTIONS[name]: options.pop(name) for name in given})


def _check_options(others: dict[str, Any], mode: str) -> None:
    if unknown := sorted(set(others) - set(_CLIPPER_OPTIONS)):
        raise TypeError(f"make_private does not support {', '.join(unknown)}")
    if mode not in _MODES:
        raise ValueError(f"grad_sample_mode must be one of {_MODES}, not {mode!r}")


def _check_parameters(module: nn.Module, optimizer: Optimizer) -> None:
    own = {id(parameter) for parameter in module.parameters()}
    if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "The optimizer holds parameters that are not the module's. Build it from "
            "module.parameters(), after ModuleValidator.fix if you use that."
        )
