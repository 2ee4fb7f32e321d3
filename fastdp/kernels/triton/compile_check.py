"""Compiles what the launchers would launch, for a GPU that need not be present."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.triton import KERNELS
from fastdp.kernels.triton.launch import Launch, device_function, recording

# The most shared memory that one program may ask for.
SHARED_BYTES = {"sm_80": 166_912, "sm_89": 101_376, "sm_90": 232_448, "sm_100": 232_448}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.half, "fp32": torch.float, "tf32": torch.float}
_INSTRUCTIONS = {"tcgen05.mma": "tcgen05", "wgmma.mma_async": "wgmma", "mma.sync": "mma"}


class CompiledKernel(NamedTuple):
    kernel: str
    configuration: str
    dtype: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    instruction: str
    problem: str | None


def _calls(dtype: torch.dtype) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    """Kernel, label and arguments of calls that between them reach every configuration."""

    def meta(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    c = meta(32, dtype=torch.float32)
    for p in (3072, 50_257):
        for T in (1, 8, 512):
            a, g, label = meta(32, T, 768), meta(32, T, p), f"T={T} p={p}"
            yield "linear_clipped_sum", label, (a, g, c, meta(p, 768, dtype=c.dtype))
            if T > 1:
                yield "linear_ghost_norms", label, (a, g)
        yield "linear_sample_grads", label, (a, g)
        yield "linear_stream_norms", label, (a, g, meta(p, 768) if p % 2 else None)
    geometry = ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), 1)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = meta(32, 64, 14, 14).contiguous(memory_format=layout)
        yield "conv_ghost_norms", str(layout), (x, x, geometry)
        yield "conv_sample_grads", str(layout), (x, x, geometry)
        yield "conv_clipped_sum", str(layout), (x, x, geometry, c, None)
    ids = meta(32, 512, dtype=torch.int64)
    yield "row_norm_backward", "d=768", (a, a, meta(768), 1e-5, True)
    yield "group_norm_backward", "C=512", (a, a, meta(512), 32, 1e-5)
    yield "embedding_norms", "d=768", (ids, a, -1)
    yield "embedding_clipped_sum", "d=768", (ids, a, 50_257, -1, c, None)
    yield "kept_norms", "", ([a],)
    yield "kept_clipped_sums", "", ([a], c, None)
    yield "add_noise", "", ([meta(50_257)], 1.0, 1.0, [0] * 8, 0, 0)


def _launches(dtype: str) -> list[tuple[str, Launch]]:
    backends: Any = torch.backends
    matmul, conv = backends.cuda.matmul, backends.cudnn.conv
    before = matmul.fp32_precision, conv.fp32_precision
    matmul.fp32_precision = conv.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
    found = []
    try:
        for name, label, args in _calls(_DTYPES[dtype]):
            with recording() as launches:
                KERNELS[name].run(*args)
            found += [(f"{name} {label}".strip(), launch) for launch in launches]
    finally:
        matmul.fp32_precision, conv.fp32_precision = before
    return found


def _compile(launch: Launch, arch: str) -> Any:
    """Specialises the arguments as Triton's own launcher does."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    function, target = device_function(launch.name), GPUTarget("cuda", int(arch[3:]), 32)
    backend = make_backend(target)
    bind = create_function_from_signature(function.signature, function.params, backend)
    bound = bind(*launch.args, **launch.options)
    options, *source = function._pack_args(backend, dict(launch.options), *bound)
    return triton.compile(ASTSource(function, *source), target=target, options=options.__dict__)


def inspect(launch: Launch, label: str, dtype: str, arch: str) -> CompiledKernel:
    import triton

    try:
        binary = _compile(launch, arch)
    except Exception as error:
        return CompiledKernel(launch.name, label, dtype, 0, 0, 0, "none", f"fails: {error}")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    spill, shared = int(usage["STACK"]), binary.metadata.shared
    # Reducing a large angle for sin and cos takes a table on the stack, which is no spill.
    if "cudart_i2opi_f" in binary.asm["ptx"] and spill <= 32:
        spill = 0
    problem = f"spills {spill} bytes" if spill else None
    if shared > SHARED_BYTES[arch]:
        problem = f"needs {shared} bytes of shared memory, over {SHARED_BYTES[arch]}"
    used = next((name for op, name in _INSTRUCTIONS.items() if op in binary.asm["ptx"]), "none")
    registers = int(usage["REG"])
    return CompiledKernel(launch.name, label, dtype, registers, spill, shared, used, problem)


def compile_all(arch: str) -> Iterator[CompiledKernel]:
    """One row for each launch. TRITON_INTERPRET must not be set."""
    if arch not in SHARED_BYTES:
        raise ValueError(f"arch must be one of {', '.join(SHARED_BYTES)}; got {arch!r}")
    for dtype in _DTYPES:
        for label, launch in _launches(dtype):
            yield inspect(launch, label, dtype, arch)
