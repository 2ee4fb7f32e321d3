"""Runs each op of a CUDA tensor on the CPU, and refuses what CUDA refuses."""

import torch
from torch.utils._pytree import tree_map_only

from tests.cuda.dispatching import INDEXING, KernelMode, name_of, only_describes
from tests.cuda.simulation import memory, runtime
from tests.cuda.simulation.memory import CPU

aten = torch.ops.aten
# They take lengths or scalars on the CPU beside tensors on the device.
_MIXING = ("_to_copy", "copy_", "_foreach", "_pack_padded", "_ctc")
_kept = []


def _check_devices(op, args, tensors):
    if name_of(op) in INDEXING:
        indices = [index for index in args[1] if index is not None]
        if args[0].is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device")
        tensors = [t for t in tensors if not (t.is_cpu and any(t is index for index in indices))]
    devices = {t.device for t in tensors if t.dim() or not t.is_cpu}
    if len(devices) > 1 and not name_of(op).startswith(_MIXING):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op}: {devices}")


def _widened_product(op, *args, out=None, **scales):
    """cuBLAS takes two 16-bit operands to an fp32 result."""
    *added, left, right, dtype = args
    widens = dtype == torch.float32 and left.dtype in (torch.float16, torch.bfloat16)
    if left.dtype != right.dtype or not (widens or dtype == left.dtype):
        raise RuntimeError(f"{op} cannot take {left.dtype} and {right.dtype} to {dtype}")
    if out is not None and out.dtype != dtype:
        raise RuntimeError(f"{op}: out is {out.dtype}, not {dtype}")
    result = op.overloadpacket(*(t.to(dtype) for t in (*added, left, right)), **scales)
    return result if out is None else out.copy_(result)


def _compute(op, args, kwargs):
    """Also has the forms that only CUDA has a kernel for."""
    name = name_of(op)
    if name in ("mm", "bmm", "addmm", "baddbmm") and op._overloadname.startswith("dtype"):
        return _widened_product(op, *args, **kwargs)
    if name in ("_softmax", "_log_softmax") and args[2]:
        return op(args[0].float(), args[1], False)
    if name.endswith("softmax_backward_data") and args[3] != args[0].dtype:
        return op(*args[:3], args[0].dtype).to(args[3])
    return op(*args, **kwargs)


def _mapped(value, change):
    """Several times as fast as pytree, which matters for every op."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_mapped(item, change) for item in value])
    return value


class Operators(KernelMode):
    def run(self, op, args, kwargs, tensors):
        name = name_of(op)
        if name == "is_pinned":
            return memory.is_pinned(args[0])
        if name == "_pin_memory":
            return memory.pinned(args[0].clone())
        if kwargs.get("pin_memory"):
            return memory.pinned(self.run(op, args, {**kwargs, "pin_memory": False}, tensors))
        source = next((t.device for t in tensors if t.is_cuda), CPU)
        target = runtime.indexed(kwargs.get("device") or source)
        if "cuda" not in (source.type, target.type) or only_describes(op):
            return op(*args, **kwargs)
        if name == "record_stream":
            return None
        _check_devices(op, args, tensors)
        runtime.count_launch()
        hosts = {id(t): memory.on_host(t) for t in tensors}
        given = {id(hosts[id(t)]): t for t in tensors}
        on_cpu = {key: _mapped(value, lambda t: hosts[id(t)]) for key, value in kwargs.items()}
        if target.type == "cuda" and kwargs.get("device"):
            on_cpu["device"] = CPU
        result = _compute(op, _mapped(args, lambda t: hosts[id(t)]), on_cpu)
        # CUDA's foreach kernels count their own writes, all but this one.
        if name.startswith("_foreach") and name.endswith("_") and name != "_foreach_zero_":
            torch.autograd.graph.increment_version(args[0])
        if name == "_pack_padded_sequence":
            return memory.on_device(result[0], target), result[1]

        def placed(host):
            if id(host) in given:
                if host.shape != given[id(host)].shape:
                    raise NotImplementedError(f"{op} resized a tensor, which is not simulated")
                return given[id(host)]
            return memory.on_device(host, target) if target.type == "cuda" else host

        if type(result) in (torch.Tensor, list, tuple):
            return _mapped(result, placed)
        return tree_map_only(torch.Tensor, placed, result)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Torch's own choice between the kernels would ask the driver."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    plain = not (dropout_p or options.get("enable_gqa") or getattr(attn_mask, "requires_grad", 0))
    if plain and query.dim() == 4 and query.numel():
        return aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=options.get("scale")
        )[0]
    return aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )[0]


def _pinning(factory):
    """These factories pin below the dispatcher, where no mode sees it."""

    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        return tensor.pin_memory() if pin_memory else tensor

    return make


def install():
    # `torch.tensor(..., device="cuda")` then starts on the CPU, and is copied by an op.
    torch._C._set_only_lift_cpu_tensors(True)
    torch.tensor = _pinning(torch.tensor)
    torch.backends.cudnn.enabled = False
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCUDA", "CUDA"):
        library.impl("scaled_dot_product_attention", _attention, key)
    _kept.extend([library, Operators().__enter__()])
