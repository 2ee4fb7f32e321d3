"""Private switches and state of torch's dispatcher, autograd engine and profiler."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from fastdp._torch_compat.lookup import private

# Context managers.
without_torch_function = private("torch._C.DisableTorchFunction")
without_subclass_functions = private("torch._C.DisableTorchFunctionSubclass")
without_torch_dispatch = private("torch._C._DisableTorchDispatch")
# Skips the ops' autograd wrappers, which cost microseconds even under `no_grad`.
below_autograd = private("torch._C._AutoDispatchBelowAutograd")

# The stack of `TorchFunctionMode`s.
mode_count = private("torch._C._len_torch_function_stack")
mode_at = private("torch._C._get_function_stack_at")
active_modes = private("torch.overrides._get_current_function_mode_stack")
push_mode = private("torch._C._push_on_torch_function_stack")
pop_mode = private("torch._C._pop_torch_function_stack")

# Whether `torch.profiler` is recording. Each phase of a step asks, so it has no Python frame.
is_profiling: Callable[[], bool] = functools.partial(getattr, profiler, "_is_profiler_enabled")
is_under_torch_func = private("torch._C._are_functorch_transforms_active")
# True where `torch.jit.is_tracing` is, with no Python frame.
tracing_state = private("torch._C._get_tracing_state")
read_fp32_precision = private("torch._C._get_fp32_precision_getter")
write_fp32_precision = private("torch._C._set_fp32_precision_setter")

_dispatch_modes = private("torch._C._len_torch_dispatch_stack")
_is_excluded = private("torch._C._dispatch_tls_is_dispatch_key_excluded")
_AUTOGRAD = private("torch._C.DispatchKey.AutogradFunctionality")
_graph_task = private("torch._C._current_graph_task_id")
_saved_tensors_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks")
_frame_callback = private("torch._C._dynamo.eval_frame.get_eval_frame_callback")


def is_in_backward() -> bool:
    """Whether autograd's engine has called the running code."""
    return _graph_task() != -1


def is_being_compiled() -> bool:
    """Whether `torch.compile` runs this code, also between the graphs of one with graph breaks."""
    return torch.compiler.is_compiling() or bool(_frame_callback())


def pack_hook() -> Callable[[Tensor], Any] | None:
    """The innermost hook that is shown each tensor that autograd saves, as a checkpoint's is."""
    hooks = _saved_tensors_hooks(False)
    return None if hooks is None else hooks[0]


def run_backward(
    outputs: Sequence[Any], grads: Sequence[Tensor], inputs: Sequence[Any], *, retain_graph: bool
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad(..., allow_unused=True)` without its checks: 7% of a small step."""
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs),
        tuple(grads),
        retain_graph,
        False,
        tuple(inputs),
        True,
        accumulate_grad=False,
    )


def raw_stream(device: int) -> int:
    """The handle of the current CUDA stream. Builds of torch without CUDA lack the function."""
    # `torch.cuda.current_stream` builds an object, which takes as long as a launch.
    return torch._C._cuda_getCurrentRawStream(device)


def is_in_forward_mode() -> bool:
    """Whether tensors may carry the tangents of forward-mode differentiation."""
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def dispatcher_has_no_work() -> bool:
    """Whether an op would go straight to its kernel: below autograd, with nothing that watches."""
    is_watched = _dispatch_modes() or mode_count() or is_profiling()
    # Under inference mode the caller may be a user, whose arguments the schema has yet to check.
    return not is_watched and _is_excluded(_AUTOGRAD) and not torch.is_inference_mode_enabled()
