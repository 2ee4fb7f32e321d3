"""The private methods of `transformers.Trainer` that `DPTrainer` overrides or calls.

An override whose method was renamed would never run, and training would go on without noise. So
`check_private_methods` refuses by name a `Trainer` that is not as assumed.
"""

import functools
import inspect

import transformers
from transformers import Trainer

from fastdp.errors import FastDPError

# Each overridden method, with its first parameters and the method that must call it.
_OVERRIDDEN = {
    "_load_from_checkpoint": (["resume_from_checkpoint", "model"], "train"),
    "_prepare_for_training": (["max_steps", "train_dataloader"], "_inner_training_loop"),
    "_save_optimizer_and_scheduler": (["output_dir"], "_save_checkpoint"),
    "_run_epoch": ([], "_inner_training_loop"),
    "_clip_grad_norm": (["model"], "_run_epoch"),
    "_get_grad_norm": (["model", "grad_norm"], "_run_epoch"),
}
_CALLED = {
    "_remove_unused_columns": ["dataset", "description"],
    "_get_collator_with_removed_columns": ["data_collator", "description"],
    "_prepare_inputs": ["inputs"],
    "_get_train_sampler": [],
}


def _takes(name: str, parameters: list[str]) -> bool:
    method = getattr(Trainer, name, None)
    if not callable(method):
        return False
    return list(inspect.signature(method).parameters)[1 : 1 + len(parameters)] == parameters


def _calls(caller: str, name: str) -> bool:
    method = inspect.unwrap(getattr(Trainer, caller, object))
    return hasattr(method, "__code__") and name in method.__code__.co_names


@functools.cache
def check_private_methods() -> None:
    changed = [name for name, parameters in _CALLED.items() if not _takes(name, parameters)]
    for name, (parameters, caller) in _OVERRIDDEN.items():
        if not (_takes(name, parameters) and _calls(caller, name)):
            changed.append(name)
    if changed:
        raise FastDPError(
            f"DPTrainer relies on Trainer.{changed[0]}, which is missing or used differently in "
            f"transformers {transformers.__version__}, so it cannot ensure that training is "
            "private. Install an earlier version of transformers, or upgrade fastdp."
        )


def has_own_sampler(trainer: Trainer) -> bool:
    return type(trainer)._get_train_sampler is not Trainer._get_train_sampler
