"""Schedules for the noise multiplier and the bound, with Opacus's signatures.

Each step is accounted with the σ that it used, so setting the optimizer's attributes by hand works
as well. A schedule must not depend on the data.

Example:
    >>> from fastdp.privacy.schedules import ExponentialNoise
    >>> model = nn.Linear(4, 1)
    >>> inner = torch.optim.SGD(model.parameters())
    >>> optimizer = fastdp.DPOptimizer(inner, fastdp.Clipper(model, 1.0), 2.0, 64)
    >>> schedule = ExponentialNoise(optimizer, gamma=0.5)
    >>> schedule.step()
    >>> optimizer.noise_multiplier
    1.0
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer

from fastdp.ops.checks import positive
from fastdp.privacy.arguments import count
from fastdp.privacy.optimizer import unwrap


class Schedule:
    """Sets an attribute of the optimizer on each call of `step`."""

    attribute: str

    def __init__(self, optimizer: Optimizer, *, last_epoch: int = -1) -> None:
        self.optimizer = unwrap(optimizer)
        if self.attribute == "noise_multiplier" and self.optimizer.__fastdp_step__.has_period:
            raise ValueError(
                "No ε is known for noise_correlation or a sampling_period with a schedule for the "
                "noise. Leave the schedule out."
            )
        self._base = getattr(self.optimizer, self.attribute)
        self.last_epoch = count("last_epoch", last_epoch, least=-1) + 1
        self._set(self._value(self.last_epoch))

    def _factor(self, epoch: int) -> float:
        """The value at `epoch` over the first."""
        raise NotImplementedError

    def _value(self, epoch: int) -> float:
        """The value for `epoch`, given that the optimizer has that of the epoch before."""
        return self._base * self._factor(epoch)

    def _set(self, value: float) -> None:
        or_zero = self.attribute == "noise_multiplier"
        setattr(self.optimizer, self.attribute, positive(self.attribute, value, or_zero=or_zero))

    def step(self) -> None:
        """Sets the next value. Between physical batches, whose number is private, it does not."""
        if not self.optimizer.accumulating:
            self._set(self._value(self.last_epoch + 1))
            self.last_epoch += 1

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "value": getattr(self.optimizer, self.attribute)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads the state and sets the optimizer. For Opacus's state it works the value out."""
        epoch = count("last_epoch", state_dict.get("last_epoch"), least=0)  # type: ignore[arg-type]
        self._set(state_dict.get("value", self._base * self._factor(epoch)))
        self.last_epoch = epoch


class _Stepped(Schedule):
    def __init__(
        self, optimizer: Optimizer, *, step_size: int, gamma: float, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = count("step_size", step_size), positive("gamma", gamma)
        super().__init__(optimizer, last_epoch=last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)

    def _value(self, epoch: int) -> float:
        due = epoch > 0 and epoch % self.step_size == 0
        return getattr(self.optimizer, self.attribute) * (self.gamma if due else 1)


class _Exponential(_Stepped):
    def __init__(self, optimizer: Optimizer, *, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, step_size=1, gamma=gamma, last_epoch=last_epoch)


class StepNoise(_Stepped):
    """Multiplies σ by `gamma` on every `step_size`-th call of `step`."""

    attribute = "noise_multiplier"


class StepGradClip(_Stepped):
    """Multiplies C by `gamma` on every `step_size`-th call of `step`."""

    attribute = "max_grad_norm"


class ExponentialNoise(_Exponential):
    """Multiplies σ by `gamma` on every call of `step`."""

    attribute = "noise_multiplier"


class ExponentialGradClip(_Exponential):
    """Multiplies C by `gamma` on every call of `step`."""

    attribute = "max_grad_norm"


class LambdaNoise(Schedule):
    """Sets σ to its first value times `noise_lambda(calls of step)`."""

    attribute = "noise_multiplier"

    def __init__(
        self, optimizer: Optimizer, *, noise_lambda: Callable[[int], float], last_epoch: int = -1
    ) -> None:
        self.noise_lambda = noise_lambda
        super().__init__(optimizer, last_epoch=last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.noise_lambda(epoch)


class LambdaGradClip(Schedule):
    """Sets C to its first value times `scheduler_function(calls of step)`."""

    attribute = "max_grad_norm"

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        scheduler_function: Callable[[int], float],
        last_epoch: int = -1,
    ) -> None:
        self.scheduler_function = scheduler_function
        super().__init__(optimizer, last_epoch=last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.scheduler_function(epoch)
