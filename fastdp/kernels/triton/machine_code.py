"""Reads what decides a compiled kernel's speed: the loads, buffers and waits of its loops."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fastdp.kernels.triton import disassembly
from fastdp.kernels.triton.disassembly import Code

_MATRIX = re.compile(r"HGMMA|HMMA|UTC\w*MMA")
_ARITHMETIC = re.compile(r"FFMA|FADD|FMUL|HFMA2|HADD2")
# Into registers, into shared memory by cp.async, and into shared memory by TMA.
_DIRECT, _COPY, _TMA = "LDG", "LDGSTS", "UTMALDG"
_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
_WAITS = {
    "barrier": re.compile(r"SYNCS\.PHASECHK"),
    "copies": re.compile(r"DEPBAR\.LE SB0, 0x(\w+)"),
    "wgmma": re.compile(r"WARPGROUP\.DEPBAR.*0x(\w+)"),
}


class HotLoop(NamedTuple):
    """An innermost loop that computes on what it loads from global memory."""

    matrix: bool  # Whether it runs on tensor cores.
    tma: bool
    load_bytes: tuple[int, ...]  # Of each kind of load that TMA does not make, widest first.
    # The fewest and the most shared-memory buffers of an operand. It is a range because machine
    # code does not show which of a kernel's buffers belong to which loop.
    buffers: tuple[int, int]
    # What every step waits for: "barrier", or "copies(n)" or "wgmma(n)" with n groups in flight.
    waits: tuple[str, ...]

    @property
    def pipelined(self) -> bool:
        """Whether each operand's next tile is loaded while this one is used."""
        return self.buffers[0] > 1

    def __str__(self) -> str:
        loads = ["TMA"] * self.tma
        if self.load_bytes:
            loads.append(f"loads of {'/'.join(map(str, self.load_bytes))} bytes")
        fewest, most = self.buffers
        buffers = f"{f'{fewest} to ' * (fewest < most)}{most} buffer{'s' * (most > 1)}"
        waits = f"waits for {' and '.join(self.waits)}" if self.waits else "no explicit wait"
        kind = "matrix" if self.matrix else "scalar"
        return f"{kind} loop: {' and '.join(loads)}, {buffers}, {waits}"


class MachineCode(NamedTuple):
    registers: int
    stack_bytes: int
    loops: tuple[HotLoop, ...]
    warnings: tuple[str, ...]  # ptxas's codes for serialised matrix instructions.
    other_loads: dict[int, int]  # The number of loads outside these loops, by width in bytes.


def _opcode(instruction: str) -> str:
    return re.sub(r"^@!?U?P\w+\s+", "", instruction).split()[0]


def _opcodes(code: Code) -> list[str]:
    return [_opcode(instruction) for _, instruction in code]


def _has(opcodes: Iterable[str], *kinds: str) -> bool:
    return any(opcode.partition(".")[0] in kinds for opcode in opcodes)


def _loads(opcodes: Iterable[str], *kinds: str) -> dict[int, int]:
    """Counts the load instructions of these kinds by their width in bytes, widest first."""
    loads = [parts for opcode in opcodes if (parts := opcode.split("."))[0] in kinds]
    sizes = (next((_BYTES[part] for part in parts if part in _BYTES), 4) for parts in loads)
    return dict(Counter(sorted(sizes, reverse=True)))


def _jumps(code: Code) -> list[tuple[int, int]]:
    """Returns the address and the target of each branch."""
    found = (
        (at, re.search(r"BRA\S*\s.*?0x([0-9a-f]+)", text)) for at, text in code if "BRA" in text
    )
    return [(at, int(target[1], 16)) for at, target in found if target]


def _loops(code: Code) -> list[Code]:
    """Returns the bodies of the innermost loops that both load and compute."""
    # Past the last exit lie the retries of barriers, which jump back but are no loops.
    end = max(address for address, text in code if "EXIT" in text)
    bodies = []
    for stop, start in _jumps(code):
        if start < stop < end:
            body = [line for line in code if start <= line[0] <= stop]
            opcodes = _opcodes(body)
            computes = any(_MATRIX.match(op) or _ARITHMETIC.match(op) for op in opcodes)
            if computes and _has(opcodes, _DIRECT, _COPY, _TMA):
                bodies.append(body)

    def holds(outer: Code, inner: Code) -> bool:
        return outer is not inner and outer[0][0] <= inner[0][0] and inner[-1][0] <= outer[-1][0]

    return [body for body in bodies if not any(holds(body, other) for other in bodies)]


def _waits(body: Code) -> tuple[str, ...]:
    """Returns the waits that every iteration makes, leaving out those that a branch can skip."""
    skips = [(start, stop) for start, stop in _jumps(body) if start < stop <= body[-1][0]]
    always = [text for address, text in body if not any(a < address < b for a, b in skips)]
    found = ((name, wait.search(text)) for name, wait in _WAITS.items() for text in always)
    names = (f"{name}({int(x[1], 16)})" if x.groups() else name for name, x in found if x)
    return tuple(dict.fromkeys(names))


def _buffers(ttgir: str) -> tuple[int, int]:
    """Returns the fewest and the most shared-memory buffers of any operand, from Triton's IR."""
    pattern = r"local_alloc : \(\) -> !ttg\.memdesc<((?:\d+x){3,})(?:bf16|f16|f32)"
    shapes = [[int(size) for size in ring.split("x")[:-1]] for ring in re.findall(pattern, ttgir)]
    # A ring of a few scalars is no operand.
    rings = [shape[0] for shape in shapes if math.prod(shape[1:]) >= 256]
    return min(rings, default=1), max(rings, default=1)


def _describe(body: Code, fewest: int, most: int) -> HotLoop:
    opcodes = _opcodes(body)
    if not _has(opcodes, _COPY, _TMA):
        fewest = most = 1
    elif _loads(opcodes, _DIRECT).keys() - {4}:
        # One operand is left out of the pipeline. Four bytes would be a scalar, such as a factor.
        fewest = 1
    matrix, sizes = any(map(_MATRIX.match, opcodes)), tuple(_loads(opcodes, _DIRECT, _COPY))
    return HotLoop(matrix, _has(opcodes, _TMA), sizes, (fewest, most), _waits(body))


def analyse(code: Code, ttgir: str) -> tuple[tuple[HotLoop, ...], dict[int, int]]:
    """Returns the `loops` and `other_loads` of `MachineCode`, for code compiled from `ttgir`."""
    bodies, buffers = _loops(code), _buffers(ttgir)
    rest = _opcodes(list(set(code).difference(*bodies)))
    return tuple(_describe(body, *buffers) for body in bodies), _loads(rest, _DIRECT, _COPY)


def read(binaries: Sequence[Any]) -> list[MachineCode]:
    """Disassembles and analyses results of `triton.compile`, which must be for one architecture."""
    found = []
    for binary, code in zip(binaries, disassembly.instructions(binaries), strict=True):
        registers, stack = disassembly.registers_and_stack(binary)
        loops, other_loads = analyse(code, binary.asm["ttgir"])
        warnings = disassembly.serialisation_warnings(binary)
        found.append(MachineCode(registers, stack, loops, warnings, other_loads))
    return found
