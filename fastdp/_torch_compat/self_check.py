"""Tries torch's private names on tiny graphs, and refuses by name one that is not as assumed.

A renamed node or attribute need not raise an error. It could instead make a check miss a danger.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdp._torch_compat import distributed, lookup, modules, nodes, runtime, saved_values, tensors
from fastdp._torch_compat.node_examples import ALONG_AXIS_1, EXAMPLES, SETTINGS, Example
from fastdp._torch_compat.optimizer import OptimizerWrapper, is_stepped_by_grad_scaler

# The name of what is relied on, and a test of it.
Assumptions = Iterator[tuple[str, Callable[[], object]]]


def _leaf() -> Tensor:
    return torch.ones(2, 2, dtype=torch.float32, device="cpu", requires_grad=True)


def _node(example: Example) -> Any:
    return example(_leaf(), torch.tensor([1, 0], device="cpu")).grad_fn


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return 2 * x


def _has_its_name(name: str) -> bool:
    return nodes.operation(_node(EXAMPLES[name])) == name


def _indexes_axis_1(name: str) -> bool:
    return saved_values.setting(_node(EXAMPLES[name]), "dim") in (1, -1)


def _named_nodes() -> Assumptions:
    for name in EXAMPLES:
        yield f"the autograd node {name}Backward", functools.partial(_has_its_name, name)
    for name in ALONG_AXIS_1:
        yield f"{name}Backward._saved_dim", functools.partial(_indexes_axis_1, name)


def _has_saved_axes(name: str, axes: list[Any]) -> bool:
    return nodes.saved_axes(_node(EXAMPLES[name])) == axes


def _is_packed_under_hooks() -> bool:
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        hook, output = runtime.pack_hook(), _Double.apply(_leaf())
        picked = EXAMPLES["Index"](_leaf(), torch.tensor([1, 0], device="cpu"))
    is_packed = saved_values.packed_indices(picked.grad_fn)[1]
    return hook is Tensor.detach and is_packed and not saved_values.function_tensors(output.grad_fn)


def _has_settings(name: str, settings: dict[str, Any]) -> bool:
    node = _node(EXAMPLES[name])
    return all(saved_values.setting(node, key) == value for key, value in settings.items())


def _saves_its_index() -> bool:
    return saved_values.tensor(_node(EXAMPLES["IndexSelect"]), "index").tolist() == [1, 0]


def _node_contents() -> Assumptions:
    def nll(x: Tensor, i: Tensor) -> Tensor:
        return F.nll_loss(x, i, x.detach()[0], ignore_index=7, reduction="sum")

    def is_later() -> bool:
        node = _node(lambda x, i: x.exp().exp())
        return nodes.creation_order(node) > nodes.creation_order(node.next_functions[0][0])

    for name, axes in (("Transpose", [0, 1]), ("Permute", [(1, 0)]), ("Select", [0])):
        yield f"{name}Backward._saved_dim", functools.partial(_has_saved_axes, name, axes)
    for name, settings in SETTINGS.items():
        names = ", ".join(f"_saved_{key}" for key in settings)
        yield f"{name}Backward.{names}", functools.partial(_has_settings, name, settings)
    yield "IndexSelectBackward._saved_index", _saves_its_index
    yield "Node._saved_indices", lambda: len(nodes.saved_indices(_node(EXAMPLES["Index"]))) == 2
    yield "Node._saved_other", lambda: nodes.saved_operand(_node(EXAMPLES["Div"]), 1) == 2
    yield "Node._saved_self", lambda: nodes.saved_operand(_node(lambda x, i: i * x), 0)[0] == 1
    yield "Node._saved_reduction", lambda: nodes.reduction_of(_node(nll)) == "sum"
    yield "Node._saved_reduction", lambda: nodes.reduction_of(_node(EXAMPLES["NllLoss"])) == "mean"
    yield "NllLossBackward._saved_weight", lambda: nodes.nll_arguments(_node(nll))[1] is not None
    yield "NllLossBackward._saved_ignore_index", lambda: nodes.nll_arguments(_node(nll))[2] == 7
    yield "Node._input_metadata", lambda: nodes.outputs_of(_node(EXAMPLES["View"]))[0].shape == [4]
    yield "Node._sequence_nr", is_later
    yield "AccumulateGrad", lambda: type(_node(EXAMPLES["Neg"]).next_functions[0][0]) is nodes.LEAF
    yield (
        "Function._backward_cls",
        lambda: type(_Double.apply(_leaf()).grad_fn) is nodes.node_type(_Double),
    )
    yield "Node._raw_saved_tensors", _is_packed_under_hooks
    reentrant = torch.utils.checkpoint.CheckpointFunction
    yield (
        "the autograd node CheckpointFunctionBackward",
        lambda: nodes.is_reentrant_checkpoint_type(nodes.node_type(reentrant)),
    )


def _tensors() -> Assumptions:
    x, other = _leaf(), _leaf().detach()
    x.register_hook(_leaf)
    yield "Tensor._version", lambda: tensors.version_of(other) < tensors.version_of(other.neg_())
    yield "Tensor._base", lambda: tensors.base_of(x[0]) is x and tensors.base_of(x) is None
    yield "Tensor._is_view", lambda: tensors.is_view(x[0]) and not tensors.is_view(x)
    yield "Tensor._cdata", lambda: tensors.identity_of(x) != tensors.identity_of(other)
    yield "Tensor._backward_hooks", lambda: _leaf in (tensors.hooks_of(x) or {}).values()
    yield "a weakly held AccumulateGrad", lambda: not distributed.is_accumulator_held(_leaf())


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self


def _modes() -> Assumptions:
    def is_stacked() -> bool:
        runtime.push_mode(mode := _Mode())
        try:
            with runtime.without_torch_function():
                passed = isinstance(_leaf(), Tensor)
            on_top = runtime.mode_at(runtime.mode_count() - 1) is mode
            return passed and on_top and runtime.active_modes() == [mode] and _leaf() is mode
        finally:
            runtime.pop_mode()

    def is_transformed(x: Tensor) -> Tensor:
        return x * runtime.is_under_torch_func()

    yield "the stack of torch function modes", is_stacked
    yield "_are_functorch_transforms_active", lambda: torch.vmap(is_transformed)(_leaf()).all()
    yield "profiler._is_profiler_enabled", lambda: isinstance(runtime.is_profiling(), bool)


def _sees_grad_scaler() -> bool:
    class Watching(OptimizerWrapper):
        def step(self, closure: Any = None) -> Any:
            self.seen = is_stepped_by_grad_scaler(self)
            self.found_inf = self.grad_scale = None  # The scaler deletes them.

    x, scaler = _leaf(), torch.amp.GradScaler("cpu")
    x.grad = scaler.scale(x.detach())
    inner: Any = SimpleNamespace(param_groups=[{"params": [x]}])
    scaler.step(optimizer := Watching(inner))
    return optimizer.seen


def _modules() -> Assumptions:
    conv, norm = nn.Conv2d(1, 1, 1, padding=(1, 2), device="meta"), nn.InstanceNorm1d(1)
    yield "Module._parameters", lambda: modules.own_parameters(conv)["weight"] is conv.weight
    yield "Module._buffers", lambda: "running_mean" in modules.own_buffers(norm)
    yield "Module._modules", lambda: modules.own_children(nn.Sequential(conv)) == {"0": conv}
    yield "Conv._reversed_padding_repeated_twice", lambda: modules.pad_widths(conv)[::2] == (2, 1)
    yield "InstanceNorm._get_no_batch_dim", lambda: modules.unbatched_axes(norm) == 2
    norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    yield "_BatchNorm", lambda: all(issubclass(kind, modules.BatchNorm) for kind in norms)
    yield "_InstanceNorm", lambda: isinstance(norm, modules.InstanceNorm)
    yield "Optimizer._step_supports_amp_scaling", _sees_grad_scaler


def _engine() -> Assumptions:
    x, seen = _leaf(), []
    x.register_hook(lambda grad: seen.append(runtime.is_in_backward()))

    def differentiates_twice() -> bool:
        square, seeds = x * x, [x.detach()]
        grads = [runtime.run_backward([square], seeds, [x], retain_graph=True)[0] for _ in range(2)]
        return x.grad is None and all(grad is not None and (grad == 2).all() for grad in grads)

    yield "torch.autograd.graph._engine_run_backward", differentiates_twice
    yield "_current_graph_task_id", lambda: seen == [True, True] and not runtime.is_in_backward()


def _test(*groups: Callable[[], Assumptions]) -> None:
    failed: list[tuple[str, Exception | None]] = []

    def run() -> None:
        name = "its autograd"
        try:
            for name, test in (pair for group in groups for pair in group()):
                if not test():
                    failed.append((name, None))
        except Exception as error:
            failed.append((name, error))

    for name in lookup.missing:
        raise lookup.refusal(name)
    # A new thread is free of the caller's modes, hooks, autocast and `no_grad`.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        thread = threading.Thread(target=run)
        thread.start()
        thread.join()
    for name, error in failed:
        raise lookup.refusal(name) from error


@functools.cache
def check_torch() -> None:
    """Tests all but the backward engine, once. It draws no random number."""
    _test(_named_nodes, _node_contents, _tensors, _modes, _modules)


@functools.cache
def check_backward_engine() -> None:
    """Tests the engine, once. That starts its threads, after which a forked child cannot use it."""
    _test(_engine)
