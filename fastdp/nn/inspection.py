"""Refuses what no gradient shows: modules that couple samples, or write data into the model."""

import functools
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

from torch import Tensor, nn

from fastdp._engine.interception.layer_functions import lookup_refusal
from fastdp._engine.parameters import Member
from fastdp._torch_compat import fsdp
from fastdp._torch_compat.distributed import is_dtensor
from fastdp._torch_compat.modules import (
    BatchNorm,
    InstanceNorm,
    child_table,
    own_parameters,
    parameter_table,
)
from fastdp._torch_compat.tensors import identity_of
from fastdp.errors import FastDPError
from fastdp.ops.checks import FLOATS

_values_of, _dtype_of = methodcaller("values"), attrgetter("dtype")
PARALLELISM_REFUSAL = (
    "Tensor and pipeline parallelism are not supported, as no rank would see a sample's whole "
    "gradient. Use DistributedDataParallel or fully_shard alone."
)


def _batch_norm(module: Any) -> str | None:
    if module.training or module.running_mean is None:
        return (
            "BatchNorm normalises with the statistics of the batch, which mixes samples. Replace "
            "it with GroupNorm, or keep it in eval mode with running statistics."
        )
    return None


def _instance_norm(module: Any) -> str | None:
    if module.running_mean is not None and (module.training or not module.track_running_stats):
        return (
            "InstanceNorm with running statistics writes the data into the model without noise. "
            "Build it with track_running_stats=False."
        )
    return None


def _embedding(module: Any) -> str | None:
    scales = module.scale_grad_by_freq and any(one.requires_grad for one in module.parameters())
    return lookup_refusal(module.max_norm, scales)


def _fake_quantize(module: Any) -> str | None:
    if module.observer_enabled.any():
        return (
            "Its observer writes the range of the data into the model without noise. Calibrate it "
            "on public data, then call disable_observer()."
        )
    return None


def _int8(module: Any) -> str | None:
    if module.state.threshold > 0:
        return (
            "LLM.int8 picks its outlier columns over the whole batch, so one sample changes the "
            "others' outputs. Load the model in NF4 (load_in_4bit), or set llm_int8_threshold=0."
        )
    return None


_DYNAMIC_QUANTIZATION = (
    "Dynamic quantization takes its scale from the whole batch, so one sample changes the others' "
    "outputs. Quantize the weights alone, as NF4 does."
)
_WRAPPERS = {
    "DataParallel": "DataParallel is not supported. Use DistributedDataParallel.",
    "FullyShardedDataParallel": "FSDP1 is not supported. Use torch.distributed.fsdp.fully_shard.",
    "DDP": "The composable replicate() is not supported. Use DistributedDataParallel.",
}
_WRITERS = (
    (BatchNorm, _batch_norm),
    (InstanceNorm, _instance_norm),
    (nn.Embedding | nn.EmbeddingBag, _embedding),
)


def _find_check(kind: type) -> Callable[[Any], str | None] | None:
    # By name, since importing these takes a second.
    names = {base.__name__ for base in kind.__mro__}
    if "FakeQuantizeBase" in names:
        return _fake_quantize
    if "Linear8bitLt" in names and kind.__module__.partition(".")[0] != "peft":
        return _int8
    if any(".quantized.dynamic." in base.__module__ for base in kind.__mro__):
        return lambda module: _DYNAMIC_QUANTIZATION
    if refused := names & _WRAPPERS.keys():
        return lambda module: _WRAPPERS[min(refused)]
    return next((check for base, check in _WRITERS if issubclass(kind, base)), None)


# For a class of module: its check, and whether it is sharded.
_traits: Callable[[type], tuple[Callable[[Any], str | None] | None, bool]] = functools.cache(
    lambda kind: (_find_check(kind), fsdp.is_sharded(kind))
)


def _refuse_if(check: Callable[[Any], str | None], name: str, module: nn.Module) -> None:
    if cause := check(module):
        subject = f"Module {name!r}" if name else "The model"
        raise FastDPError(f"{subject} ({type(module).__name__}) is refused. {cause}")


def forward_check(name: str, module: nn.Module) -> Callable[..., None] | None:
    """A pre-hook that stops `module` before it writes anything, say after `model.train()`."""
    check, _ = _traits(type(module))
    if check is None:
        return None
    return lambda module, args: _refuse_if(check, name, module)


def _not_plain(name: str, attribute: str, parameter: Tensor) -> FastDPError:
    return FastDPError(
        f"Parameter {attribute!r} of module {name!r} is a {type(parameter).__name__} "
        f"of {parameter.dtype}. Only plain real parameters are supported: run a lazy "
        "module once before making the Clipper, and freeze any other kind."
    )


def _sharded_parameters(name: str, module: nn.Module) -> dict[int, tuple[Tensor, Tensor]]:
    groups = fsdp.groups_of(module)
    if any(map(fsdp.is_tensor_parallel, groups)):
        _refuse_if(lambda module: PARALLELISM_REFUSAL, name, module)
    pairs = [pair for group in groups for pair in fsdp.parameter_pairs(group)]
    return {id(tensor): pair for pair in pairs for tensor in pair}


def inspect_model(model: nn.Module) -> list[Member]:
    """Checks every module, and returns each place that holds a floating-point parameter."""
    members = []
    # By the id of either, each sharded parameter as its layers see it and as it is stored.
    sharded: dict[int, tuple[Tensor, Tensor]] = {}
    for name, module in model.named_modules():
        check, is_sharded = _traits(type(module))
        if check:
            _refuse_if(check, name, module)
        if is_sharded:
            sharded |= _sharded_parameters(name, module)
        for attribute, parameter in own_parameters(module).items():
            if parameter is None:
                continue
            if sharded and id(parameter) in sharded:
                gathered, stored = sharded[id(parameter)]
                if stored.dtype in FLOATS:
                    members.append(Member(gathered, name, attribute, module, stored))
                elif stored.requires_grad:
                    raise _not_plain(name, attribute, stored)
            elif type(parameter) is nn.Parameter and parameter.dtype in FLOATS:
                members.append(Member(parameter, name, attribute, module))
            elif is_dtensor(parameter):
                raise FastDPError(
                    f"Parameter {attribute!r} of module {name!r} is a DTensor that no "
                    f"fully_shard within the model manages. {PARALLELISM_REFUSAL}"
                )
            elif parameter.requires_grad:
                raise _not_plain(name, attribute, parameter)
    return members


def _values(tables: Iterable[Any]) -> list[Any]:
    return list(chain.from_iterable(map(_values_of, filter(None, tables))))


class Inspector:
    """Inspects one model again and again. While it is unchanged, only the checks are run."""

    def __init__(self, model: nn.Module, extras: list[Member]) -> None:
        self._model, self._extras = model, [member.parameter for member in extras]
        self._modules: list[nn.Module] = []
        self._checked: list[tuple[Callable[[Any], str | None], str, nn.Module]] = []
        # All parameters, which keeps their ids from being reused, and those that must stay frozen.
        self._parameters: list[Any] = []
        self._unsupported: list[Tensor] = []
        self._seen: Any = None

    def changed_members(self) -> list[Member] | None:
        """Returns what `inspect_model` does, or None if that is the same as the last time."""
        if self._seen is not None and self._seen == self._state():
            for check, name, module in self._checked:
                _refuse_if(check, name, module)
            return None
        self._seen, members = None, inspect_model(self._model)
        named = [(name, one, *_traits(type(one))) for name, one in self._model.named_modules()]
        # FSDP swaps its parameters all the time.
        if not any(is_sharded for *_, is_sharded in named):
            self._modules = [module for _, module, _, _ in named]
            self._checked = [(check, name, module) for name, module, check, _ in named if check]
            held = _values(map(parameter_table, self._modules))
            self._parameters = [parameter for parameter in held if parameter is not None]
            plain = {id(member.parameter) for member in members}
            self._unsupported = [one for one in self._parameters if id(one) not in plain]
            self._seen = self._state()
        return members

    def forget(self) -> None:
        """Makes the next inspection a full one."""
        self._seen = None

    def _state(self) -> Any:
        """All that `inspect_model` depends on, but for the checks. It has no loop in Python."""
        modules, parameters = self._modules, self._parameters
        return (
            list(map(type, modules)),
            list(map(id, _values(map(child_table, modules)))),
            list(map(id, _values(map(parameter_table, modules)))),
            list(map(type, parameters)),
            list(map(_dtype_of, parameters)),
            list(map(identity_of, parameters + self._extras)),
            [parameter.requires_grad for parameter in self._unsupported],
        )


def extra_members(tensors: Iterable[Tensor] | Mapping[str, Tensor]) -> list[Member]:
    """Checks the argument `extra_parameters`, and returns its tensors with their names."""
    if isinstance(tensors, Tensor) or not isinstance(tensors, Iterable):
        raise TypeError("extra_parameters must be an iterable or a mapping of tensors")
    if not isinstance(tensors, Mapping):
        tensors = {f"extra_parameters[{i}]": tensor for i, tensor in enumerate(tensors)}
    for name, tensor in tensors.items():
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype not in FLOATS:
            raise TypeError(f"Extra parameter {name!r} must be a real floating-point tensor")
        if not tensor.is_leaf:
            raise ValueError(f"Extra parameter {name!r} is computed from others: pass those")
    return [Member(tensor, "", str(name), None) for name, tensor in tensors.items()]
