"""Adds noise to the clipped sum and divides it, then steps an ordinary optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from fastdp import ops
from fastdp.clipper import Clipper
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide
from fastdp.ops.checks import positive
from fastdp.ops.noise import check_seed

_STATE_KEY, _STATE_VERSION = "fastdp", 1


class DPOptimizer(Optimizer):
    """Sets `p.grad = (p.grad + N(0, σ²C²)) / expected_batch_size`, then takes the inner step.

    Every trainable parameter gets noise on every step, whether or not the batch used it, and an
    empty batch is a step like any other. Parameter groups and state are the inner optimizer's, so
    a scheduler may be given either of the two.

    Args:
        optimizer: Holds the trainable parameters of the clipper's model, and no others.
        clipper: Its `max_grad_norm` is C.
        noise_multiplier: σ.
        expected_batch_size: The divisor. It must be a constant, never the size of the batch.
        seed: Makes the noise repeatable, for tests: whoever knows it can subtract the noise.
            Without it each step has a new key from the operating system.
    """

    # Makes a GradScaler hand every step over, so that it can be refused rather than skip steps.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        clipper: Clipper,
        noise_multiplier: float,
        expected_batch_size: float,
        seed: int | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DPOptimizer):
            raise TypeError(f"optimizer must be a plain torch optimizer, not {type(optimizer)}")
        if not isinstance(clipper, Clipper):
            raise TypeError(f"clipper must be a fastdp.Clipper, not {type(clipper).__name__}")
        if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
            raise FastDPError(
                f"{type(optimizer).__name__} cannot step from one dense, noisy gradient. Use an "
                "optimizer such as SGD or AdamW."
            )
        self._inner, self._clipper = optimizer, clipper
        self.noise_multiplier = positive("noise_multiplier", noise_multiplier, or_zero=True)
        self.expected_batch_size = positive("expected_batch_size", expected_batch_size)
        self._seed, self._steps = check_seed(seed), 0
        clipper._refresh()
        self._optimized()

    def __getattr__(self, name: str) -> Any:
        """The base class keeps its groups, state and hooks in the inner optimizer's attributes."""
        if name in ("param_groups", "state", "defaults") or name.startswith("_optimizer_"):
            return getattr(self._inner, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self._inner, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise FastDPError(
            "A DPOptimizer cannot be copied or pickled, as it belongs to its clipper. Save its "
            "state_dict()."
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Runs `closure` once, if given, and returns its result."""
        if vars(self).pop("found_inf", None) is not None:
            vars(self).pop("grad_scale", None)
            self._clipper._sums.taint(self._clipper._slots, "was scaled by a GradScaler")
            raise FastDPError(
                "A GradScaler cannot be used: clipping would see scaled gradients, and steps would "
                "be skipped because of the data. Use a constant Clipper(loss_scale=...) instead, "
                "and call zero_grad()."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._add_noise()
        self._inner.step()
        return loss

    def _optimized(self) -> set[int]:
        """The ids of the inner optimizer's parameters, none of which may escape clipping."""
        ids = set()
        for index, group in enumerate(self._inner.param_groups):
            for parameter in group["params"]:
                ids.add(id(parameter))
                changes = parameter.requires_grad or parameter.grad is not None
                if changes and self._clipper._slots.get(parameter) is None:
                    raise FastDPError(
                        f"The optimizer's group {index} holds a parameter of shape "
                        f"{list(parameter.shape)} that is not in the clipper's model, so it would "
                        "train without clipping. Build the optimizer from model.parameters()."
                    )
        return ids

    def _add_noise(self) -> None:
        clipper = self._clipper
        clipper._refresh()
        std = positive("noise_multiplier", self.noise_multiplier, or_zero=True)
        divisor = positive("expected_batch_size", self.expected_batch_size)
        optimized = self._optimized()
        trainable = [slot for slot in clipper._slots if slot.parameter.requires_grad]
        for slot in trainable:
            if id(slot.parameter) not in optimized:
                raise FastDPError(
                    f"Parameter {slot.name!r} is trainable but not in the optimizer, so it would "
                    "not train. Freeze it, or add it with optimizer.add_param_group()."
                )
        sums = clipper._sums
        sums.check()
        with sums.writing(trainable):
            totals = []
            for slot in trainable:
                total = sums.total(slot)
                if total is None:
                    total = torch.zeros_like(slot.parameter, dtype=wide(slot.parameter.dtype))
                totals.append(total)
            # Counted first, so that a step which fails halfway does not lend its noise to the next.
            self._steps += 1
            if totals:
                std *= clipper.max_grad_norm
                ops.add_noise_(totals, std, divisor, self._seed, self._steps - 1)
            for slot, total in zip(trainable, totals, strict=True):
                sums.publish(slot, total, final=True)
        for slot in clipper._slots:
            if not slot.parameter.requires_grad:
                # A sum from before it was frozen has no noise, and the inner step would apply it.
                slot.parameter.grad = None

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._clipper._refresh()
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, and the step count, so that seeded noise never repeats."""
        own = {"version": _STATE_VERSION, "steps": self._steps}
        return {**self._inner.state_dict(), _STATE_KEY: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of a plain optimizer."""
        inner = dict(state_dict)
        own = inner.pop(_STATE_KEY, {"version": _STATE_VERSION, "steps": 0})
        if not isinstance(own, dict) or own.get("version") != _STATE_VERSION:
            raise ValueError(f"state_dict is damaged or from a newer fastdp: it holds {own!r}")
        if not isinstance(own.get("steps"), int) or own["steps"] < 0:
            raise ValueError(f"state_dict has a damaged step count: {own.get('steps')!r}")
        self._inner.load_state_dict(inner)
        # Going back to an earlier checkpoint must not draw the same noise again.
        self._steps = max(self._steps, own["steps"])

    def __repr__(self) -> str:
        return (
            f"DPOptimizer(noise_multiplier={self.noise_multiplier}, "
            f"expected_batch_size={self.expected_batch_size}, optimizer={self._inner!r})"
        )
