"""What every trainer needs to be private: its settings, its budget, its set-up and removal."""

import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fastdp._engine.clip_functions import ADAPTIVE, FLAT, Bounds
from fastdp._torch_compat.fsdp import sharded_modules
from fastdp.clipper import Clipper
from fastdp.errors import FastDPError
from fastdp.integrations.trainer_loader import PartLoader
from fastdp.ops.checks import positive
from fastdp.privacy.accountant import Accountant
from fastdp.privacy.adaptive import AdaptiveBound
from fastdp.privacy.arguments import probability
from fastdp.privacy.calibration import AUTO, Noise, calibrate
from fastdp.privacy.optimizer import DPOptimizer, checked_inner
from fastdp.privacy.sampling import NotingSampler
from fastdp.privacy.scheme import Scheme
from fastdp.privacy.statement import PrivacyStatement, warn_of_large_delta
from fastdp.privacy.units import PrivacyUnit, Units, check_cap

_STATE_VERSION = 1


class PrivateRun:
    """Keeps one budget over any number of calls to a trainer, and over its checkpoints."""

    def __init__(
        self,
        *,
        target_epsilon: float | None,
        noise_multiplier: float | None,
        target_delta: float,
        max_grad_norm: Bounds,
        sample_rate: float | None,
        accountant: str,
        adaptive: AdaptiveBound | None,
        clipper_options: Mapping[str, Any] | None,
        privacy_unit: PrivacyUnit | None,
        max_records_per_unit: int | None,
        noise_correlation: float | str,
        sampling_period: int | None,
        max_batch_size: int | None,
    ) -> None:
        if noise_correlation != AUTO or target_epsilon is None:
            # The rate is not known yet, and neither is the dataset's size.
            limits = max_batch_size, max_batch_size
            Scheme(noise_correlation, sampling_period, None, *limits).checked(sample_rate or 0)  # type: ignore[arg-type]
        self._correlation, self._restriction = noise_correlation, (sampling_period, max_batch_size)
        check_cap(privacy_unit, max_records_per_unit)
        self._unit = privacy_unit, max_records_per_unit
        if (target_epsilon is None) == (noise_multiplier is None):
            raise ValueError("Give either target_epsilon or noise_multiplier, and not both")
        self.delta, budget = probability("target_delta", target_delta), None
        if target_epsilon is not None:
            budget = positive("target_epsilon", target_epsilon), self.delta
        if noise_multiplier is not None:
            positive("noise_multiplier", noise_multiplier, or_zero=True)
        if sample_rate is not None:
            probability("sample_rate", sample_rate, or_one=True)
        if isinstance(max_grad_norm, int | float):
            positive("max_grad_norm", max_grad_norm)
        self._options = dict(clipper_options or {})
        try:
            inspect.signature(Clipper).bind(None, max_grad_norm, **self._options)
        except TypeError as error:
            raise TypeError(f"clipper_options do not suit fastdp.Clipper: {error}") from None
        self.accountant = Accountant(accountant, budget=budget)
        self.target_epsilon, self.noise_multiplier = target_epsilon, noise_multiplier
        self.sample_rate, self._max_grad_norm, self._adaptive = sample_rate, max_grad_norm, adaptive
        # Set between `start` and `stop`.
        self.optimizer: DPOptimizer | None = None
        # Where adaptive clipping has moved the bound to.
        self._adapted_bound: float | None = None
        self._known_epsilon: tuple[Any, float] = ([], 0.0)

    @property
    def epsilon(self) -> float:
        history = self.accountant.__fastdp_stages__
        if history != self._known_epsilon[0]:
            self._known_epsilon = history, float(self.accountant.get_epsilon(self.delta))
        return self._known_epsilon[1]

    @property
    def loss_reduction(self) -> str:
        return self._options.get("loss_reduction", "mean")

    @property
    def clipper(self) -> Clipper:
        if self.optimizer is None:
            raise FastDPError("A training step came while private training was not set up")
        return self.optimizer.clipper

    def units_of(self, dataset: Any) -> Units | None:
        return Units.of(dataset, *self._unit)

    def statement(self, *packages: str) -> PrivacyStatement:
        return PrivacyStatement.of(self.accountant, self.delta, packages)

    def start(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loader: PartLoader,
        steps_done: int,
        steps_planned: float,
        **clipper_defaults: Any,
    ) -> DPOptimizer:
        """Attaches a clipper, and returns the optimizer that takes the place of the given one.

        `model` may be inside its `DistributedDataParallel`.
        """
        checked_inner(optimizer)
        if steps_done > len(self.accountant):
            raise FastDPError(
                f"Training resumes at step {steps_done}, but only {len(self.accountant)} steps are "
                "accounted, so the checkpoint is not from private training and its ε is unknown. "
                "To start from weights that are public, load them into the model instead."
            )
        warn_of_large_delta(self.delta, loader.unit_count)
        loader.source.restrict(*self._restriction)
        noise, correlation = self._noise_for(loader.source, steps_planned - steps_done)
        if sharded_modules(model) and self._options.get("clipping", FLAT) == FLAT:
            clipper_defaults["schedule"] = "two_pass"
        clipper = Clipper(model, self._max_grad_norm, **{**clipper_defaults, **self._options})
        try:
            if self._adapted_bound is not None and self._adapts:
                clipper.max_grad_norm = self._adapted_bound
            private = DPOptimizer(
                optimizer,
                clipper,
                noise,
                loader.expected_batch_size,
                adaptive=self._adaptive,
                noise_correlation=correlation,
            )
            model.zero_grad()
            private.account(loader.draws, self.accountant)
        except BaseException:
            clipper.remove()
            raise
        self.optimizer, self.noise_multiplier, self._model = private, noise, model
        return private

    def stop(self) -> None:
        """Leaves an ordinary model, with no sum in it that has had no noise."""
        if self.optimizer is not None:
            self._adapted_bound = self._bound_to_keep()
            self._model.zero_grad()
            self.optimizer.clipper.remove()
            self.optimizer = None
            del self._model

    def state_dict(self) -> dict[str, Any]:
        """Plain values only, which suit JSON and `torch.load(weights_only=True)`."""
        return {
            "version": _STATE_VERSION,
            "accountant": self.accountant.state_dict(),
            "adapted_bound": self._bound_to_keep(),
        }

    def load_state_dict(self, state: Any) -> None:
        if not isinstance(state, Mapping) or state.get("version") != _STATE_VERSION:
            raise ValueError("The privacy state is damaged, or from a newer fastdp")
        bound = state.get("adapted_bound")
        if bound is not None and not (isinstance(bound, float) and 0 < bound < math.inf):
            raise ValueError(f"The privacy state has a damaged bound: {bound!r}")
        self.accountant.load_state_dict(state.get("accountant", {}))
        self._adapted_bound = bound

    @property
    def _adapts(self) -> bool:
        return self._options.get("clipping") == ADAPTIVE

    def _bound_to_keep(self) -> float | None:
        if self.optimizer is not None and self._adapts:
            return self.optimizer.max_grad_norm
        return self._adapted_bound

    def _noise_for(self, source: NotingSampler, steps: float) -> Noise:
        if self.target_epsilon is None:
            assert self.noise_multiplier is not None
            return Noise(self.noise_multiplier, float(self._correlation))
        if not 0 < steps < math.inf:
            raise ValueError(
                "target_epsilon needs a known number of steps. Set max_steps or a number of "
                "epochs, or give noise_multiplier instead."
            )
        noise = calibrate(
            self.accountant,
            source,
            int(steps),
            self._correlation,
            may_correlate=not self._adapts,
            target_epsilon=self.target_epsilon,
            target_delta=self.delta,
        )
        history = [stage.entry for stage in self.accountant.__fastdp_stages__]
        if history and noise.multiplier > 2 * history[-1].noise_multiplier:
            warnings.warn(
                f"ε={self.epsilon:.3g} of target_epsilon={self.target_epsilon:g} is spent already, "
                f"so {int(steps)} more steps need a noise multiplier of {noise.multiplier:.3g}, up "
                f"from {history[-1].noise_multiplier:.3g}. Raise the target to train on usefully.",
                stacklevel=2,
            )
        return noise
