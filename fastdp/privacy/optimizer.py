"""Adds noise to the clipped sum and divides it, then steps an ordinary optimizer."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from fastdp._engine.phases import NOISE, STEP
from fastdp._torch_compat.optimizer import OptimizerWrapper, is_stepped_by_grad_scaler
from fastdp.clipper import Clipper
from fastdp.errors import FastDPError
from fastdp.ops.checks import positive
from fastdp.ops.noise import check_seed
from fastdp.privacy.accountant import Accountant
from fastdp.privacy.adaptive import AdaptiveBound
from fastdp.privacy.ledger import Ledger
from fastdp.privacy.loader import source_of
from fastdp.privacy.optimizer_list import OptimizerList
from fastdp.privacy.private_step import PrivateStep
from fastdp.privacy.stages import read_runs

_STATE_KEY, _STATE_VERSION = "fastdp", 1
# A plain optimizer that loads a state keeps what is in its groups, and drops all else.
_GROUP_KEY = "fastdp_accountant"


def checked_inner(optimizer: Optimizer | Sequence[Optimizer]) -> Optimizer:
    """Returns one optimizer that can serve inside a `DPOptimizer`, or refuses what it is given."""
    if isinstance(optimizer, list | tuple) and optimizer:
        return OptimizerList([checked_inner(one) for one in optimizer])
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DPOptimizer):
        raise TypeError(f"optimizer must be a plain torch optimizer, not {type(optimizer)}")
    if isinstance(optimizer, torch.optim.LBFGS | torch.optim.SparseAdam):
        raise FastDPError(
            f"{type(optimizer).__name__} cannot step from one dense, noisy gradient. Use an "
            "optimizer such as SGD or AdamW."
        )
    return optimizer


class DPOptimizer(OptimizerWrapper):
    """Sets `p.grad = (p.grad + N(0, σ²C²)) / expected_batch_size`, then takes the inner step.

    This is the Gaussian mechanism of DP-SGD (Abadi et al., CCS 2016). `account` has its ε tracked.

    Every trainable parameter gets noise on every step, whether or not the batch used it, and an
    empty batch is a step like any other. Parameter groups and state are the inner optimizer's, so
    a scheduler may be given either of the two.

    With several ranks, each calls `step()` once for a logical batch. The sums of all are added up
    and get the noise of one process.

    Args:
        optimizer: Holds the trainable parameters of the clipper's model, and no others. A list
            of optimizers that share them out steps as one.
        clipper: C is the largest `max_grad_norm` that it had for the sums at hand.
        noise_multiplier: σ.
        expected_batch_size: The divisor. It must be a constant, never the size of the batch. It
            counts the samples of all ranks.
        seed: Makes the noise repeatable, for tests: whoever knows it can subtract the noise.
            Without it each step has a new key from the operating system.
        adaptive: How the bound of a clipper with `clipping="adaptive"` moves.
        process_group: The ranks that train together. By default they are those of the model's
            wrapper, or else of the loader that is accounted.
        noise_correlation: λ, from 0 to below 1. This is experimental. Step t then adds
            σC·(zₜ − λzₜ₋₁), and needs an accounted loader with a `sampling_period`.

    Raises:
        FastDPError: If `optimizer` holds a parameter that the clipper does not clip, or needs
            sparse gradients or several evaluations for a step.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> clipper = fastdp.Clipper(model, max_grad_norm=1.0)
        >>> inner = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> optimizer = fastdp.DPOptimizer(inner, clipper, 0.0, expected_batch_size=2)
        >>> clipper.backward(model(torch.tensor([[3.0, 4.0]])))
        >>> optimizer.step()
        >>> model.weight.grad  # [0.6, 0.8] / 2. Only a noise multiplier above zero is private.
        tensor([[0.3000, 0.4000]])
    """

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        clipper: Clipper,
        noise_multiplier: float,
        expected_batch_size: float,
        seed: int | None = None,
        *,
        adaptive: AdaptiveBound | None = None,
        process_group: Any = None,
        noise_correlation: float = 0.0,
    ) -> None:
        optimizer = checked_inner(optimizer)
        super().__init__(optimizer)
        self.noise_multiplier = positive("noise_multiplier", noise_multiplier, or_zero=True)
        self.expected_batch_size = positive("expected_batch_size", expected_batch_size)
        step = PrivateStep(
            optimizer, clipper, check_seed(seed), adaptive, process_group, noise_correlation
        )
        if step.adaptive is not None:
            step.adaptive.split(self.noise_multiplier, self.expected_batch_size)
        step.start(self.noise_multiplier, self.expected_batch_size)
        # The second name is for the other parts of fastdp, and is internal.
        self._step = self.__fastdp_step__ = step
        self._clipper = clipper
        # Accountants' states that were loaded before there was one to give them to.
        loaded = [group.pop(_GROUP_KEY, None) for group in optimizer.param_groups]
        self._spent: list[dict[str, Any]] = [json.loads(state) for state in loaded if state]
        self._step_hook: Callable[[DPOptimizer], None] | None = None

    @property
    def original_optimizer(self) -> Optimizer:
        """The inner optimizer."""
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
    def noise_correlation(self) -> float:
        return self._step.correlation

    @property
    def accumulating(self) -> bool:
        """Whether the last `step()` only set a physical batch aside, and updated nothing."""
        return self._step.ledger is not None and self._step.ledger.mid_draw

    def account(self, data_loader: DataLoader, accountant: Accountant) -> None:
        """From now on each step takes one fresh batch of the loader, and `accountant` records it.

        A backward or a step on anything else is refused, and so is a step of any other optimizer
        on these parameters.
        """
        source = source_of(data_loader)
        if not isinstance(accountant, Accountant):
            raise TypeError(f"accountant must be an Accountant, not {type(accountant).__name__}")
        if source is None:
            raise FastDPError(
                "The loader's batches are not Poisson samples, so no amplified ε holds for them. "
                "Use fastdp.PoissonLoader.from_data_loader(data_loader)."
            )
        self._step.check_scheme(source.scheme, source.sample_rate)
        accountant.__fastdp_check__(source.scheme)
        if self._step.ledger is not None:
            self._step.ledger.abandon_draw()
        self._step.use_ledger(Ledger(self._step.sum, source, accountant, data_loader.dataset))
        while self._spent:
            accountant.load_state_dict(self._spent.pop())

    def attach_step_hook(self, fn: Callable[["DPOptimizer"], None]) -> None:
        """Has `fn(optimizer)` called when `.grad` has its noise, just before the inner step."""
        self._step_hook = fn

    def signal_skip_step(self, do_skip: bool = True) -> None:
        """Has the next `step()` only set the sum aside, for a loop that splits batches itself.

        Each call is for one step, in their order. `zero_grad()` leaves what was set aside.
        """
        if self._step.ledger is None:
            raise FastDPError(
                "signal_skip_step needs an optimizer that accounts its loader. Without one, call "
                "backward for each part of the batch, and then step() once."
            )
        self._step.skips.append(bool(do_skip))

    def __getstate__(self) -> dict[str, Any]:
        raise FastDPError(
            "A DPOptimizer cannot be copied or pickled, as it belongs to its clipper. Save its "
            "state_dict()."
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Adds noise to the sum, divides it, and updates the weights.

        It first runs `closure` once, if given, and returns its result. Before the last physical
        batch of a draw, it only sets the sum aside.

        Raises:
            BudgetExhausted: If the step would exceed the accountant's budget.
            FastDPError: If the step could not be accounted, or the ranks disagree.
        """
        clipped = self._step.sum
        if is_stepped_by_grad_scaler(self):
            clipped.invalidate("was scaled by a GradScaler")
            raise FastDPError(
                "A GradScaler cannot be used: clipping would see scaled gradients, and steps would "
                "be skipped because of the data. Use a constant Clipper(loss_scale=...) instead, "
                "and call zero_grad()."
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with clipped.phases.span(NOISE), torch.no_grad():
            if not self._step.make_noisy_gradient(self.noise_multiplier, self.expected_batch_size):
                return loss
        with clipped.phases.span(STEP):
            if self._step_hook is not None:
                self._step_hook(self)
            clipped.apply(self._inner.step)
            self._step.leftovers.note_noisy()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)
        self._step.leftovers.note_cleared()
        if not set_to_none:
            self._step.sum.note_zeroed()
        if self._step.ledger is not None:
            self._step.ledger.sums_cleared()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._step.sum.refresh()
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, and what a resumed run needs to count every step."""
        own: dict[str, Any] = {"version": _STATE_VERSION, "steps": self._step.steps}
        if self._step.adaptive is not None:
            own["max_grad_norm"] = self.max_grad_norm
        state = self._inner.state_dict()
        if self._step.ledger is not None:
            # As one string, since distributed checkpoints need the same keys in every state.
            own["accountant"] = json.dumps(self._step.ledger.accountant.state_dict())
            first, *others = state["param_groups"]
            state = {**state, "param_groups": [{**first, _GROUP_KEY: own["accountant"]}, *others]}
        return {**state, _STATE_KEY: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this class or of a plain optimizer. Spent steps are never forgotten."""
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
        for group in self._inner.param_groups:
            group.pop(_GROUP_KEY, None)
        self._spent += spent
        if not spent:
            self._step.steps_elsewhere = max(self._step.steps_elsewhere, own["steps"])
        while self._spent and self._step.ledger is not None:
            self._step.ledger.accountant.load_state_dict(self._spent.pop())
        self._step.agreement.compare_weights_next()
        if self._step.adaptive is not None:
            self.max_grad_norm = bound
        # Going back to an earlier checkpoint must not draw the same noise again.
        self._step.steps = max(self._step.steps, own["steps"])

    def __repr__(self) -> str:
        return (
            f"DPOptimizer(noise_multiplier={self.noise_multiplier}, "
            f"expected_batch_size={self.expected_batch_size}, optimizer={self._inner!r})"
        )


def wrapper_chain(optimizer: Any) -> list[Any]:
    """Lists an optimizer and all that it wraps, as Accelerate's and Lightning's do, inwards."""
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


def without_spent_steps(state_dict: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's state that claims no step, for a caller that loads the accountant itself."""
    own = state_dict.get(_STATE_KEY)
    if not isinstance(own, dict):
        return state_dict
    nothing = json.dumps(Accountant().state_dict())
    return {**state_dict, _STATE_KEY: {**own, "accountant": nothing}}
