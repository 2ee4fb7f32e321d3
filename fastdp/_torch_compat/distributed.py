"""Private names of `torch.distributed`: DDP, `DTensor` and pipeline stages. FSDP2 is in `fsdp`."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from fastdp._torch_compat.lookup import require

# With all of these off, DDP's forward only moves the inputs and calls the model.
DDP_SYNC_SWITCHES = ("require_backward_grad_sync", "require_forward_param_sync")
DDP_SWITCHES = (*DDP_SYNC_SWITCHES, "find_unused_parameters", "static_graph")
_PIPELINING = "torch.distributed.pipelining"


def check_ddp(wrapper: Any) -> None:
    require(wrapper, (*DDP_SWITCHES, "mixed_precision", "_delay_all_reduce_params", "_join_config"))


def delays_all_reduce(wrapper: Any) -> bool:
    return bool(wrapper._delay_all_reduce_params)


def is_joining(wrapper: Any) -> bool:
    """Whether it runs inside its `join()`."""
    return wrapper._join_config.enable


def is_accumulator_held(parameter: Tensor) -> bool:
    """Whether something keeps the parameter's autograd node alive, as DDP's reducer does.

    The parameter holds its node weakly, so a note on a node that nothing else holds is lost.
    """

    def notes() -> Any:
        return get_gradient_edge(parameter).node.metadata

    with torch.inference_mode(False):
        notes()["fastdp"] = True
        return notes().pop("fastdp", False)


def exchange_device(group: Any) -> torch.device:
    """The CPU if the group has a backend for it, and else the kind of device that it serves."""
    return torch.device(dist.distributed_c10d._get_object_coll_device(group))


def is_dtensor(value: Any) -> bool:
    """By name, since importing the class takes a second."""
    return type(value).__name__ == "DTensor"


def local_shard(dtensor: Any) -> Tensor:
    """This rank's part. Unlike `to_local()`, it is the same tensor on each call."""
    return dtensor._local_tensor


def sharded_like(shard: Tensor, dtensor: Any) -> Any:
    """`shard` as a `DTensor`. `from_local` would move an offloaded shard to the mesh's device."""
    return type(dtensor)(shard, dtensor._spec, requires_grad=False)


def is_pipelining_imported() -> bool:
    return _PIPELINING in sys.modules


def is_called_by_pipeline() -> bool:
    """Whether a pipeline stage or schedule has called the running code."""
    frame = inspect.currentframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_PIPELINING):
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def watching_pipeline_stages(on_new_stage: Callable[[Any], None]) -> Iterator[None]:
    """Shows each stage that is made to `on_new_stage`. Its module is `stage.submod`."""
    stages = sys.modules[f"{_PIPELINING}.stage"]
    require(stages, ["_PipelineStageBase"])
    base = stages._PipelineStageBase
    original = base.__init__

    @functools.wraps(original)
    def noting(stage: Any, *args: Any, **kwargs: Any) -> None:
        original(stage, *args, **kwargs)
        on_new_stage(stage)

    base.__init__ = noting
    try:
        yield
    finally:
        base.__init__ = original
