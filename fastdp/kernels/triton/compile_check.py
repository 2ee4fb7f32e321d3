"""Compiles what the launchers would launch, for a GPU that need not be present."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastdp.errors import FastDPError
from fastdp.kernels.triton import compile_cases, machine_code, model_cases
from fastdp.kernels.triton.launch import Launch, device_function
from fastdp.kernels.triton.machine_code import HotLoop, MachineCode

# The most shared memory that one program may ask for.
SHARED_BYTES = {"sm_80": 166_912, "sm_89": 101_376, "sm_90": 232_448, "sm_100": 232_448}
_INSTRUCTIONS = {"tcgen05.mma": "tcgen05", "wgmma.mma_async": "wgmma", "mma.sync": "mma"}
# Binaries that are disassembled together.
_BATCH = 32


class Case(NamedTuple):
    """A launch to compile. One that is `strict` also fails on what would only make it slow."""

    launch: Launch
    label: str
    dtype: str
    strict: bool


class CompiledKernel(NamedTuple):
    kernel: str
    configuration: str
    dtype: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    instruction: str
    problem: str | None
    strict: bool = False
    loops: tuple[HotLoop, ...] = ()
    notes: tuple[str, ...] = ()  # What bears on its speed, but does not fail it.


def _bound(launch: Launch, arch: str) -> tuple[Any, Any, Any]:
    """The function, the backend, and the arguments as Triton's own launcher specialises them."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    function = device_function(launch.name)
    backend = make_backend(GPUTarget("cuda", int(arch[3:]), 32))
    bind = create_function_from_signature(function.signature, function.params, backend)
    return function, backend, bind(*launch.args, **launch.options)


def specialisation(launch: Launch, arch: str) -> str:
    """Launches for which this is equal run the same binary."""
    _, _, (_, arguments, options) = _bound(launch, arch)
    return f"{launch.name} {arguments} {sorted(options.items())}"


def _compile(launch: Launch, arch: str) -> Any:
    import triton
    from triton.compiler import ASTSource

    function, backend, bound = _bound(launch, arch)
    options, *source = function._pack_args(backend, dict(launch.options), *bound)
    return triton.compile(ASTSource(function, *source), backend.target, options.__dict__)


def _cause(error: BaseException) -> str:
    """Triton wraps an error once for each call on the way to it, and quotes their source."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"


def _slowdowns(code: MachineCode, multiplies: bool) -> Iterator[str]:
    for warning in code.warnings:
        yield f"ptxas serialises its matrix instructions ({warning})"
    if (narrowest := min((n for loop in code.loops for n in loop.load_bytes), default=4)) < 4:
        yield f"a loop makes {narrowest}-byte loads"
    products = [loop for loop in code.loops if loop.matrix]
    if not all(loop.pipelined for loop in products):
        yield "a matrix loop is not pipelined"
    if multiplies and not products:
        # Also what would happen if a new compiler wrote its loops in a way that is not recognised.
        yield "no loop feeds its matrix instructions"


def _judge(case: Case, binary: Any, code: MachineCode, arch: str) -> CompiledKernel:
    ptx, shared = binary.asm["ptx"], binary.metadata.shared
    used = next((name for op, name in _INSTRUCTIONS.items() if op in ptx), "none")
    # Reducing a large angle for sin and cos takes a table on the stack, which is no spill.
    spill = 0 if "cudart_i2opi_f" in ptx and code.stack_bytes <= 32 else code.stack_bytes
    problems, notes = [f"spills {spill} bytes"] if spill else [], list[str]()
    if shared > SHARED_BYTES[arch]:
        problems.append(f"needs {shared} bytes of shared memory, over {SHARED_BYTES[arch]}")
    (problems if case.strict else notes).extend(_slowdowns(code, used != "none"))
    if code.other_loads and (not code.loops or min(code.other_loads) < 4):
        counts = ", ".join(f"{count} of {size} bytes" for size, count in code.other_loads.items())
        notes.append(f"loads outside any loop: {counts}")
    return CompiledKernel(
        case.launch.name, case.label, case.dtype, code.registers, spill, shared, used,
        "; ".join(problems) or None, case.strict, code.loops, tuple(notes),
    )  # fmt: skip


def inspect(batch: Sequence[Case], arch: str) -> list[CompiledKernel]:
    """Compiles each case, and reads its machine code."""
    rows, binaries = {}, {}
    for i, (launch, label, dtype, strict) in enumerate(batch):
        try:
            binaries[i] = _compile(launch, arch)
        except Exception as error:
            failure = f"fails: {_cause(error)}"
            rows[i] = CompiledKernel(launch.name, label, dtype, 0, 0, 0, "none", failure, strict)
    for i, code in zip(binaries, machine_code.read(list(binaries.values())), strict=True):
        rows[i] = _judge(batch[i], binaries[i], code, arch)
    return [rows[i] for i in range(len(batch))]


def cases(arch: str) -> dict[str, Case]:
    """The first launch of each binary, by `specialisation`. The models' are first, and strict."""
    if arch not in SHARED_BYTES:
        raise ValueError(f"arch must be one of {', '.join(SHARED_BYTES)}; got {arch!r}")
    import triton

    if triton.knobs.runtime.interpret:
        raise FastDPError("Triton cannot compile while it interprets. Unset TRITON_INTERPRET.")
    number = int(arch[3:])
    groups = [("bf16", True, compile_cases.record(model_cases.calls(), number))]
    groups += [(name, False, compile_cases.launches(name, number)) for name in compile_cases.DTYPES]
    found: dict[str, Case] = {}
    for dtype, strict, launches in groups:
        for label, launch in launches:
            found.setdefault(specialisation(launch, arch), Case(launch, label, dtype, strict))
    return found


def compile_all(arch: str) -> Iterator[CompiledKernel]:
    """One row for each of the `cases`; its `problem` is None if all is well."""
    first, *others = cases(arch).values()
    # A compiler that does not work shows at once.
    yield from inspect([first], arch)
    for start in range(0, len(others), _BATCH):
        yield from inspect(others[start : start + _BATCH], arch)
