"""Adds noise to the clipped sum and divides it, then steps an ordinary optimizer."""

import json
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fastdp import ops
from fastdp.clipper import Clipper
from fastdp.clipping import casts
from fastdp.clipping.bounds import ADAPTIVE
from fastdp.clipping.phases import NOISE, STEP
from fastdp.clipping.ranks import Ranks, digest
from fastdp.clipping.slots import ShardedSlot, Slot
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide
from fastdp.ops.checks import positive
from fastdp.ops.noise import check_seed
from fastdp.privacy.accountant import Accountant, read_runs
from fastdp.privacy.adaptive import AdaptiveBound, UnclippedCount
from fastdp.privacy.ledger import Ledger
from fastdp.privacy.loader import source_of
from fastdp.privacy.team import Team

_STATE_KEY, _STATE_VERSION = "fastdp", 1
# The ids of the inner optimizers that a DPOptimizer is stepping.
_stepping: set[int] = set()


def check_inner(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DPOptimizer):
        raise TypeError(f"optimizer must be a plain torch optimizer, not {type(optimizer)}")
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise FastDPError(
            f"{type(optimizer).__name__} cannot step from one dense, noisy gradient. Use an "
            "optimizer such as SGD or AdamW."
        )


def _checked_adaptive(adaptive: AdaptiveBound | None, clipper: Clipper) -> AdaptiveBound | None:
    if not isinstance(adaptive, AdaptiveBound | None):
        raise TypeError(f"adaptive must be a fastdp.AdaptiveBound, not {type(adaptive).__name__}")
    if clipper._clip_function.kind == ADAPTIVE:
        return adaptive or AdaptiveBound()
    if adaptive is not None:
        raise ValueError('adaptive needs a Clipper with clipping="adaptive"')
    return None


class DPOptimizer(Optimizer):
    """Sets `p.grad = (p.grad + N(0, σ²C²)) / expected_batch_size`, then takes the inner step.

    Every trainable parameter gets noise on every step, whether or not the batch used it, and an
    empty batch is a step like any other. Parameter groups and state are the inner optimizer's, so
    a scheduler may be given either of the two.

    With several ranks, each calls `step()` once for a logical batch. The sums of all are added up
    and get the noise of one process.

    Args:
        optimizer: Holds the trainable parameters of the clipper's model, and no others.
        clipper: C is the largest `max_grad_norm` that it had for the sums at hand.
        noise_multiplier: σ.
        expected_batch_size: The divisor. It must be a constant, never the size of the batch. It
            counts the samples of all ranks.
        seed: Makes the noise repeatable, for tests: whoever knows it can subtract the noise.
            Without it each step has a new key from the operating system.
        adaptive: How the bound of a clipper with `clipping="adaptive"` moves.
        process_group: The ranks that train together. By default they are those of the model's
            wrapper, or else of the loader that is accounted.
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
        *,
        adaptive: AdaptiveBound | None = None,
        process_group: Any = None,
    ) -> None:
        check_inner(optimizer)
        if not isinstance(clipper, Clipper):
            raise TypeError(f"clipper must be a fastdp.Clipper, not {type(clipper).__name__}")
        self._inner, self._clipper = optimizer, clipper
        self.noise_multiplier = positive("noise_multiplier", noise_multiplier, or_zero=True)
        self.expected_batch_size = positive("expected_batch_size", expected_batch_size)
        self._seed, self._steps = check_seed(seed), 0
        self._adaptive = _checked_adaptive(adaptive, clipper)
        if self._adaptive is not None:
            self._adaptive.split(self.noise_multiplier, self.expected_batch_size)
        self._team = Team(clipper, process_group)
        self._count = UnclippedCount(clipper)
        self._ledger: Ledger | None = None
        # Accountants' states that were loaded before there was one to give them to.
        self._spent: list[dict[str, Any]] = []
        self._step_hook: Callable[[DPOptimizer], None] | None = None
        # The noise is the sum of this many Gaussians.
        self._noise_draws = 1
        clipper._refresh()
        self._optimized()
        summed = any(slot.stored.grad is not None for slot in clipper._slots)
        self._largest_bound = clipper.max_grad_norm if summed else 0.0
        # Weak, so that an optimizer which was dropped no longer has a say in backward.
        observer = weakref.WeakMethod(self._before_backward)
        clipper._observers.append(lambda rows: (method := observer()) and method(rows))
        if self._adaptive is not None:
            listener = weakref.WeakMethod(self._count.add)
            clipper._listeners.append(lambda *seen: (method := listener()) and method(*seen))

    @property
    def original_optimizer(self) -> Optimizer:
        return self._inner

    @property
    def clipper(self) -> Clipper:
        return self._clipper

    @property
    def max_grad_norm(self) -> float:
        return self._clipper.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, bound: float) -> None:
        self._clipper.max_grad_norm = bound

    @property
    def accumulating(self) -> bool:
        """Whether the last `step()` only set a physical batch aside, and updated nothing."""
        return self._ledger is not None and self._ledger.mid_draw

    def account(self, data_loader: DataLoader, accountant: Accountant) -> None:
        """From now on each step takes one fresh batch of the loader, and `accountant` records it.

        A backward or a step on anything else is refused.
        """
        source = source_of(data_loader)
        if not isinstance(accountant, Accountant):
            raise TypeError(f"accountant must be an Accountant, not {type(accountant).__name__}")
        if source is None:
            raise FastDPError(
                "The loader's batches are not Poisson samples, so no amplified ε holds for them. "
                "Use fastdp.PoissonLoader.from_data_loader(data_loader)."
            )
        if self._ledger is not None:
            self._ledger.abandon_draw()
        else:
            guard = weakref.WeakMethod(self._refuse_bypass)
            self._inner.register_step_pre_hook(lambda *_: (method := guard()) and method())
        self._ledger = Ledger(self._clipper, source, accountant, data_loader.dataset)
        while self._spent:
            accountant.load_state_dict(self._spent.pop())

    def _refuse_bypass(self) -> None:
        if id(self._inner) not in _stepping and self._clipper._attachment is not None:
            raise FastDPError(
                "The inner optimizer was stepped directly, which adds no noise and is not "
                "accounted. Call step() on the DPOptimizer, as returned by make_private."
            )

    def attach_step_hook(self, fn: Callable[["DPOptimizer"], None]) -> None:
        """`fn(optimizer)` runs when `.grad` has its noise, just before the inner step."""
        self._step_hook = fn

    def _before_backward(self, rows: int) -> None:
        if self._ledger is not None:
            self._ledger.before_backward(rows)
        if self._adaptive is not None:
            self._count.check()
        self._largest_bound = max(self._largest_bound, self._clipper.max_grad_norm)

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
        phases, ranks = self._clipper._phases, self._team.find(self._ledger)
        with phases.span(NOISE), torch.no_grad():
            try:
                if self._ledger is not None and not self._ledger.before_step():
                    return loss
                trainable = self._checked_slots(ranks)
            except Exception:
                self._team.refuse(ranks)
                raise
            self._add_noise(trainable, ranks)
        with phases.span(STEP):
            if self._step_hook is not None:
                self._step_hook(self)
            _stepping.add(id(self._inner))
            try:
                self._inner.step()
            finally:
                _stepping.discard(id(self._inner))
                casts.forget()
        return loss

    def _optimized(self) -> set[int]:
        """The ids of the inner optimizer's parameters, none of which may escape clipping."""
        ids, clipped = set(), {id(slot.stored) for slot in self._clipper._slots}
        for index, group in enumerate(self._inner.param_groups):
            for parameter in group["params"]:
                ids.add(id(parameter))
                if id(parameter) not in clipped and (
                    parameter.requires_grad or parameter.grad is not None
                ):
                    raise FastDPError(
                        f"The optimizer's group {index} holds a parameter of shape "
                        f"{list(parameter.shape)} that is not in the clipper's model, so it would "
                        "train without clipping. Build the optimizer from model.parameters()."
                    )
        return ids

    def _checked_slots(self, ranks: Ranks) -> list[Slot]:
        """The trainable parameters, unless this rank has a reason to refuse the step."""
        clipper = self._clipper
        clipper._refresh()
        if self._ledger is not None and self._ledger.ranks != ranks:
            raise FastDPError(
                f"The step is taken by {ranks}, but the loader dealt its records to "
                f"{self._ledger.ranks}, so they were not sampled at its rate. Give the loader "
                "the same process_group, and iterate it only once that group exists."
            )
        noise_multiplier = positive("noise_multiplier", self.noise_multiplier, or_zero=True)
        divisor = positive("expected_batch_size", self.expected_batch_size)
        optimized = self._optimized()
        trainable = [slot for slot in clipper._slots if slot.stored.requires_grad]
        for slot in trainable:
            if id(slot.stored) not in optimized:
                raise FastDPError(
                    f"Parameter {slot.name!r} is trainable but not in the optimizer, so it would "
                    "not train. Freeze it, or add it with optimizer.add_param_group()."
                )
        clipper._sums.check()
        if self._adaptive is not None:
            self._adaptive.split(noise_multiplier, divisor)
        return trainable

    def _add_noise(self, trainable: list[Slot], ranks: Ranks) -> None:
        clipper, sums = self._clipper, self._clipper._sums
        noise_multiplier, divisor = float(self.noise_multiplier), float(self.expected_batch_size)
        bound = max(self._largest_bound, clipper.max_grad_norm)
        if ranks.size > 1 or clipper._sharding is not None:
            bound = self._team.agree(
                ranks,
                self._ledger,
                bound,
                noise_multiplier=noise_multiplier,
                expected_batch_size=divisor,
                steps=self._steps,
                adaptive=digest(self._adaptive),
            )
        gradient_noise, count_noise = noise_multiplier, 0.0
        if self._adaptive is not None:
            gradient_noise, count_noise = self._adaptive.split(noise_multiplier, divisor)
        if self._ledger is not None:
            self._ledger.record(noise_multiplier)
            if self._seed is not None:
                # A run that resumed without the optimizer's state must not repeat its noise.
                self._steps = max(self._steps, len(self._ledger.accountant) - 1)
        std = gradient_noise * bound
        # The count shares the gradients' draw, in units that give it its own standard deviation.
        counts: list[Tensor] = []
        unit = std / count_noise if std and count_noise else 1.0
        if self._adaptive is not None and trainable:
            counts.append(self._count.take(trainable[0].parameter.device) * unit)
        with sums.writing(trainable):
            totals = []
            for slot in trainable:
                total = sums.total(slot)
                if total is None:
                    total = torch.zeros_like(slot.local, dtype=wide(slot.stored.dtype))
                totals.append(total)
            # Counted first, so that a step which fails halfway does not lend its noise to the next.
            self._steps += 1
            whole = totals
            if (sharding := clipper._sharding) is not None:
                pairs = list(zip(trainable, totals, strict=True))
                whole = [total for slot, total in pairs if not isinstance(slot, ShardedSlot)]
                shards = [total for slot, total in pairs if isinstance(slot, ShardedSlot)]
                own_seed = (
                    None if self._seed is None else digest((self._seed, sharding.shards.index))
                )
                self._release(shards, sharding.replicas, std, divisor, own_seed)
            self._release(whole + counts, ranks, std, divisor, self._seed)
            sums.publish(dict(zip(trainable, totals, strict=True)), final=True)
        self._largest_bound = 0.0
        if self._adaptive is not None and counts:
            fraction = counts[0].item() / unit + 0.5
            clipper.max_grad_norm = self._adaptive.next_bound(clipper.max_grad_norm, fraction)
        for slot in clipper._slots:
            if not slot.stored.requires_grad:
                # A sum from before it was frozen has no noise, and the inner step would apply it.
                slot.stored.grad = None

    def _release(
        self, sums: list[Tensor], holders: Ranks, std: float, divisor: float, seed: int | None
    ) -> None:
        """Only the first of `holders` draws noise, so they all end with the very same values."""
        if not sums:
            return
        if holders.index == 0:
            std /= self._noise_draws**0.5
            for _ in range(self._noise_draws - 1):
                ops.add_noise_(sums, std)
            ops.add_noise_(sums, std, divisor, seed, self._steps - 1)
        else:
            torch._foreach_div_(sums, divisor)
        holders.sum_(sums)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)
        if not set_to_none:
            # What is known of a sum lasts as long as its version, which CUDA's zeroing keeps.
            grads = (slot.stored.grad for slot in self._clipper._slots)
            torch.autograd.graph.increment_version([grad for grad in grads if grad is not None])
        if self._ledger is not None:
            self._ledger.sums_cleared()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._clipper._refresh()
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, and what a resumed run needs to count every step."""
        own: dict[str, Any] = {"version": _STATE_VERSION, "steps": self._steps}
        if self._adaptive is not None:
            own["max_grad_norm"] = self.max_grad_norm
        if self._ledger is not None:
            # As one string, since distributed checkpoints need the same keys in every state.
            own["accountant"] = json.dumps(self._ledger.accountant.state_dict())
        return {**self._inner.state_dict(), _STATE_KEY: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of a plain optimizer."""
        inner = dict(state_dict)
        own = inner.pop(_STATE_KEY, {"version": _STATE_VERSION, "steps": 0})
        if not isinstance(own, dict) or own.get("version") != _STATE_VERSION:
            raise ValueError(f"state_dict is damaged or from a newer fastdp: it holds {own!r}")
        if not isinstance(own.get("steps"), int) or own["steps"] < 0:
            raise ValueError(f"state_dict has a damaged step count: {own.get('steps')!r}")
        bound = own.get("max_grad_norm", self.max_grad_norm)
        if not isinstance(bound, float) or not 0 < bound < math.inf:
            raise ValueError(f"state_dict has a damaged bound: {bound!r}")
        spent = [json.loads(own["accountant"])] if "accountant" in own else []
        for state in spent:
            read_runs(state)
        self._inner.load_state_dict(inner)
        self._spent += spent
        while self._spent and self._ledger is not None:
            self._ledger.accountant.load_state_dict(self._spent.pop())
        self._team.compare_next()
        if self._adaptive is not None:
            self.max_grad_norm = bound
        # Going back to an earlier checkpoint must not draw the same noise again.
        self._steps = max(self._steps, own["steps"])

    def __repr__(self) -> str:
        return (
            f"DPOptimizer(noise_multiplier={self.noise_multiplier}, "
            f"expected_batch_size={self.expected_batch_size}, optimizer={self._inner!r})"
        )


def wrapper_chain(optimizer: Any) -> list[Any]:
    """Outermost first. Accelerate's and Lightning's wrappers hold the next as `.optimizer`."""
    chain = [optimizer]
    while hasattr(chain[-1], "optimizer") and not isinstance(chain[-1], torch.nn.Module):
        chain.append(chain[-1].optimizer)
    return chain


def unwrap(optimizer: Optimizer) -> DPOptimizer:
    """Finds the `DPOptimizer` inside a wrapper, such as Accelerate's or Lightning's."""
    found = wrapper_chain(optimizer)[-1]
    if not isinstance(found, DPOptimizer):
        raise TypeError(f"optimizer must be a fastdp.DPOptimizer, not {type(optimizer).__name__}")
    return found
