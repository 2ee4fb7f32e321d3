"""Several optimizers as one, such as Muon for the matrices with AdamW for the rest."""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


class OptimizerList(Optimizer):
    """Its groups and its state are those of `optimizers`, one after another."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = tuple(optimizers)
        held = [id(parameter) for group in self.param_groups for parameter in group["params"]]
        if len(set(held)) < len(held):
            raise ValueError("Two of the optimizers hold the same parameter: give it to one only")
        # This makes the tables of hooks, where `__init__` would also want groups of its own.
        self.__setstate__({"defaults": {}})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Any, Any]:  # type: ignore[override]
        return {key: own for optimizer in self.optimizers for key, own in optimizer.state.items()}

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("There are several inner optimizers: add the group to one of them")

    def state_dict(self) -> dict[str, Any]:
        state, groups, first = {}, [], 0
        for own in (optimizer.state_dict() for optimizer in self.optimizers):
            state.update({first + number: values for number, values in own["state"].items()})
            for group in own["param_groups"]:
                groups.append({**group, "params": [first + number for number in group["params"]]})
            first = sum(len(group["params"]) for group in groups)
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = list(state_dict["param_groups"])
        if len(groups) != len(self.param_groups):
            raise ValueError(
                f"state_dict has {len(groups)} parameter groups, and the optimizers have "
                f"{len(self.param_groups)}"
            )
        with contextlib.ExitStack() as undo:
            for optimizer in self.optimizers:
                own = [groups.pop(0) for _ in optimizer.param_groups]
                numbers = {number for group in own for number in group["params"]}
                state = {
                    key: values for key, values in state_dict["state"].items() if key in numbers
                }
                undo.callback(optimizer.load_state_dict, optimizer.state_dict())
                optimizer.load_state_dict({"state": state, "param_groups": own})
            undo.pop_all()

    def __repr__(self) -> str:
        return repr(list(self.optimizers))
