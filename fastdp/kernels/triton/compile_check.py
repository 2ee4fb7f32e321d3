"""Compiles the Triton kernels without a GPU, and looks for spills and slow machine code."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastdp._torch_compat.triton import pack_arguments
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
    """A launch to compile. If `strict`, it also fails on faults that would only make it slow."""

    launch: Launch
    label: str
    dtype: str
    strict: bool


class CompiledKernel(NamedTuple):
    """The compile check's findings for one binary. `problem` is None if it passes."""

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
    notes: tuple[str, ...] = ()  # Findings that may slow it down, but do not fail it.


def _bound(launch: Launch, arch: str) -> tuple[Any, Any, Any]:
    """Returns the function, the backend, and the arguments as Triton would specialise them."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    function = device_function(launch.name)
    backend = make_backend(GPUTarget("cuda", int(arch[3:]), 32))
    bind = create_function_from_signature(function.signature, function.params, backend)
    return function, backend, bind(*launch.args, **launch.options)


def specialisation(launch: Launch, arch: str) -> str:
    """Returns a key that is equal for launches that run the same binary."""
    _, _, (_, arguments, options) = _bound(launch, arch)
    return f"{launch.name} {arguments} {sorted(options.items())}"


def _compile(launch: Launch, arch: str) -> Any:
    import triton
    from triton.compiler import ASTSource

    function, backend, bound = _bound(launch, arch)
    options, *source = pack_arguments(function, backend, dict(launch.options), *bound)
    return triton.compile(ASTSource(function, *source), backend.target, options.__dict__)


def _cause(error: BaseException) -> str:
    """Describes the innermost cause of an error, which Triton wraps once for each nested call."""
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
    """Returns one case for each distinct binary, keyed by `specialisation`.

    The strict cases of `model_cases` come first.
    """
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
    """Compiles every Triton kernel configuration for one GPU architecture, and inspects the result.

    It needs Triton but no GPU, and takes minutes when Triton's cache is empty. This is what
    `python -m fastdp check --compile` prints; docs/triton-kernels.md explains the fields.

    Args:
        arch: "sm_80", "sm_89", "sm_90" or "sm_100".

    Yields:
        One `CompiledKernel` for each distinct binary, with its registers, spills, shared memory
        and hot loops. Its `problem` says why it fails the check, and is None if it passes. A kernel
        that does not compile is reported there too, and raises nothing.

    Raises:
        ValueError: For any other `arch`, when iteration starts.
        FastDPError: If `TRITON_INTERPRET` is set, when iteration starts.

    Example:
        >>> from fastdp.kernels.triton.compile_check import compile_all
        >>> [row.kernel for row in compile_all("sm_90") if row.problem]  # doctest: +SKIP
        []
    """
    first, *others = cases(arch).values()
    # The first case goes alone, so that a broken compiler is reported without a long wait.
    yield from inspect([first], arch)
    for start in range(0, len(others), _BATCH):
        yield from inspect(others[start : start + _BATCH], arch)
