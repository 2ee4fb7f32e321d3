"""Puts a checkpoint's parts into their objects: all of them, or none."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fastdp._distributed.ddp import is_wrapper
from fastdp._distributed.gathering import shard_optimizer_state, shard_weights
from fastdp._torch_compat.modules import own_children, state_within
from fastdp.integrations.opacus.grad_sample import GradSampleModule
from fastdp.privacy.accountant import Accountant
from fastdp.privacy.optimizer import without_spent_steps
from fastdp.privacy.stages import read_runs

MODULE_KEY, ACCOUNTANT_KEY = "module_state_dict", "privacy_accountant_state_dict"
_WRAPPERS = ("_module", "module")


def _fitted(state: Mapping[str, Any], module: nn.Module) -> tuple[nn.Module, Mapping[str, Any]]:
    """Strips wrappers from the model and its saved keys, so that either form fits the other."""
    while isinstance(module, GradSampleModule) or is_wrapper(module):
        module = next(module.children())
    for name in _WRAPPERS * 2:
        if name not in own_children(module) and all(key.startswith(f"{name}.") for key in state):
            state = state_within(state, name)
    # The model has a part of that name itself, and the checkpoint may have it twice.
    for name in own_children(module).keys() & _WRAPPERS:
        if all(key.startswith(f"{name}.") for key in state):
            inner = state_within(state, name)
            state = inner if inner.keys() == module.state_dict().keys() else state
    return module, state


def restore(
    checkpoint: dict[str, Any],
    module: nn.Module,
    module_options: dict[str, Any],
    accountant: Accountant,
    others: dict[str, Any],
) -> None:
    """Loads a checkpoint into the model, the accountant and `others`, or else changes nothing.

    `others` maps keys of the checkpoint, which are removed from it, to objects or None.
    """
    for key in (MODULE_KEY, ACCOUNTANT_KEY):
        if not isinstance(checkpoint.get(key), Mapping):
            raise ValueError(f"The file has no {key!r}: it was not written by save_checkpoint")
    read_runs(checkpoint[ACCOUNTANT_KEY])
    states = {key: checkpoint.pop(key, None) for key in others}
    for key, target in others.items():
        if (target is None) != (not states[key]):
            found = "has no" if target is not None else "was given nothing to take the"
            warnings.warn(f"load_checkpoint {found} {key!r}, so it is not restored", stacklevel=3)
    try:
        with contextlib.ExitStack() as undo:
            module, weights = _fitted(checkpoint[MODULE_KEY], module)
            before = module.state_dict()
            weights = shard_weights(weights, before)
            for name, value in before.items():
                before[name] = value.to("cpu", copy=True) if isinstance(value, Tensor) else value
            undo.callback(module.load_state_dict, before)
            module.load_state_dict(weights, **module_options)
            for key, target in others.items():
                if target is not None and states[key]:
                    undo.callback(target.load_state_dict, target.state_dict())
                    state = states[key]
                    if isinstance(target, Optimizer):
                        # Steps cannot be taken back, so they are loaded once all else has fitted.
                        state = shard_optimizer_state(without_spent_steps(state), target)
                    target.load_state_dict(state)
            accountant.load_state_dict(checkpoint[ACCOUNTANT_KEY])
            undo.pop_all()
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"The checkpoint does not fit, so nothing was loaded: {error}") from error
