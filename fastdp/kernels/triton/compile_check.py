"""Compiles what the launchers would launch, for a GPU that need not be present."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastdp.errors import FastDPError
from fastdp.kernels.triton import compile_cases
from fastdp.kernels.triton.launch import Launch, device_function

# The most shared memory that one program may ask for.
SHARED_BYTES = {"sm_80": 166_912, "sm_89": 101_376, "sm_90": 232_448, "sm_100": 232_448}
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


def _cause(error: BaseException) -> str:
    """Triton wraps an error once for each call on the way to it, and quotes their source."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"


def inspect(launch: Launch, label: str, dtype: str, arch: str) -> CompiledKernel:
    import triton

    try:
        binary = _compile(launch, arch)
    except Exception as error:
        return CompiledKernel(launch.name, label, dtype, 0, 0, 0, "none", f"fails: {_cause(error)}")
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
    """One row for each launch of `compile_cases`; its `problem` is None if all is well."""
    if arch not in SHARED_BYTES:
        raise ValueError(f"arch must be one of {', '.join(SHARED_BYTES)}; got {arch!r}")
    import triton

    if triton.knobs.runtime.interpret:
        raise FastDPError("Triton cannot compile while it interprets. Unset TRITON_INTERPRET.")
    for dtype in compile_cases.DTYPES:
        for label, launch in compile_cases.launches(dtype):
            yield inspect(launch, label, dtype, arch)
