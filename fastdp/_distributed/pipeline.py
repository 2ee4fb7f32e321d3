"""Refuses pipeline parallelism, under which no rank sees a sample's whole gradient.

A stage leaves no trace in its module. One that is made while a clipper lives is noted then, and an
older one is noticed when it first calls the model.
"""

import contextlib
import weakref
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fastdp._distributed.collectives import has_process_group
from fastdp._distributed.ddp import overlap
from fastdp._engine import process_state
from fastdp._torch_compat import distributed
from fastdp.errors import FastDPError
from fastdp.nn.attachment import ModuleHook
from fastdp.nn.inspection import PARALLELISM_REFUSAL

_REFUSAL = f"The model is in a PipelineStage. {PARALLELISM_REFUSAL}"
_stages: weakref.WeakSet[Any] = weakref.WeakSet()


def _noting_stages() -> contextlib.AbstractContextManager[None]:
    return distributed.watching_pipeline_stages(_stages.add)


def refuse_stage(model: nn.Module) -> None:
    """Raises if the model is known to be in a stage, or a stage is calling it."""
    if distributed.is_pipelining_imported() and (
        any(overlap(stage.submod, model) for stage in _stages)
        or distributed.is_called_by_pipeline()
    ):
        raise FastDPError(_REFUSAL)


def _before_forward(model: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():
        refuse_stage(model)


def guard(model: nn.Module) -> RemovableHandle | None:
    """Has each call of the model checked, if there are ranks to form a pipeline."""
    if not has_process_group():
        return None
    if distributed.is_pipelining_imported():
        process_state.require(_noting_stages)
    return model.register_forward_pre_hook(ModuleHook(_before_forward))
