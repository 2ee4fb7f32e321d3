"""Reads what decides a compiled kernel's speed: the loads, buffers and waits of its loops."""

import math
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

# An address and an instruction of SASS, the GPU's machine code.
Code = list[tuple[int, str]]

_MATRIX = re.compile(r"HGMMA|HMMA|UTC\w*MMA")
_ARITHMETIC = re.compile(r"FFMA|FADD|FMUL|HFMA2|HADD2")
_LOAD = re.compile(r"(LDG|LDGSTS|UTMALDG)(\.|$)")
_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}


class HotLoop(NamedTuple):
    """An innermost loop that computes on what it loads from global memory."""

    matrix: bool  # Whether it runs on tensor cores.
    tma: bool
    load_bytes: int  # Of the narrowest load, or 0 if TMA makes them all. See `_load_bytes`.
    asynchronous: bool  # Whether loads go to shared memory without being waited for.
    buffers: int  # How many tiles of an operand can be on their way or in use.
    # For each wait that every step makes, how many matrix instructions may stay in flight.
    waits: tuple[int, ...]

    @property
    def pipelined(self) -> bool:
        return self.asynchronous and self.buffers > 1

    def __str__(self) -> str:
        loads = "TMA" if self.tma else f"{self.load_bytes}-byte loads"
        waits = " and ".join(f"with {count} in flight" for count in self.waits)
        buffers = f"{self.buffers} buffers" if self.buffers > 1 else "1 buffer"
        kind = "matrix" if self.matrix else "scalar"
        return f"{kind} loop: {loads}, {buffers}, {f'waits {waits}' if waits else 'no wait'}"


class MachineCode(NamedTuple):
    registers: int
    stack_bytes: int
    loops: list[HotLoop]
    warnings: list[str]  # ptxas's, that it has serialised the matrix instructions.
    narrowest_load: int = 0


def _opcode(instruction: str) -> str:
    return re.sub(r"^@!?U?P\w+\s+", "", instruction).split()[0]


def _target(instruction: str) -> int | None:
    found = re.search(r"BRA\S*\s.*?0x([0-9a-f]+)", instruction)
    return int(found[1], 16) if found else None


def _loops(code: Code) -> list[Code]:
    """The innermost of the loops that load and compute."""
    # Past the last exit lie the retries of barriers, which jump back but are no loops.
    end = max(address for address, instruction in code if _opcode(instruction) == "EXIT")
    jumps = [(_target(instruction), address) for address, instruction in code]
    bodies = []
    for start, stop in jumps:
        if start is not None and start < stop < end:
            body = [line for line in code if start <= line[0] <= stop]
            opcodes = [_opcode(instruction) for _, instruction in body]
            computes = any(_MATRIX.match(op) or _ARITHMETIC.match(op) for op in opcodes)
            if computes and any(map(_LOAD.match, opcodes)):
                bodies.append(body)

    def holds(outer: Code, inner: Code) -> bool:
        return outer is not inner and outer[0][0] <= inner[0][0] and inner[-1][0] <= outer[-1][0]

    return [body for body in bodies if not any(holds(body, other) for other in bodies)]


def _always_run(body: Code) -> list[str]:
    """The instructions that no branch within the loop jumps over."""
    jumps = [(address, _target(instruction)) for address, instruction in body]
    skips = [(start, stop) for start, stop in jumps if stop and start < stop <= body[-1][0]]
    return [text for address, text in body if not any(a < address < b for a, b in skips)]


def _load_bytes(opcodes: list[str]) -> int:
    """Four-byte loads beside wider ones are of scalars, such as factors, and are left out."""
    loads = [op.split(".") for op in opcodes if _LOAD.match(op) and not op.startswith("UTMA")]
    sizes = {next((_BYTES[part] for part in parts if part in _BYTES), 4) for parts in loads}
    if any(op.startswith("UTMALDG") for op in opcodes):
        return min(sizes - {4}, default=0)
    return min(sizes) if min(sizes) < 4 else max(sizes)


def _buffers(ttgir: str) -> int:
    """The shortest ring of operand tiles that the pipeliner has laid out in shared memory."""
    rings = re.findall(r"local_alloc : \(\) -> !ttg\.memdesc<((?:\d+x){3,})(?:bf16|f16|f32)", ttgir)
    shapes = [[int(size) for size in ring.split("x")[:-1]] for ring in rings]
    # A ring of a few scalars is no operand.
    return min((shape[0] for shape in shapes if math.prod(shape[1:]) >= 256), default=1)


def _describe(body: Code, buffers: int) -> HotLoop:
    opcodes = [_opcode(instruction) for _, instruction in body]
    asynchronous = any(op.startswith(("LDGSTS", "UTMALDG")) for op in opcodes)
    waits = (re.search(r"WARPGROUP\.DEPBAR.*0x(\w+)", text) for text in _always_run(body))
    return HotLoop(
        matrix=any(map(_MATRIX.match, opcodes)),
        tma=any(op.startswith("UTMALDG") for op in opcodes),
        load_bytes=_load_bytes(opcodes),
        asynchronous=asynchronous,
        buffers=buffers if asynchronous else 1,
        waits=tuple(sorted({int(found[1], 16) for found in waits if found})),
    )


def read(binary: Any) -> MachineCode:
    """`binary` is what `triton.compile` returns."""
    import triton

    tools = triton.knobs.nvidia
    # cuobjdump looks for nvdisasm on the path.
    path = os.pathsep.join([str(Path(tools.nvdisasm.path).parent), os.environ.get("PATH", "")])
    with tempfile.TemporaryDirectory() as folder:
        cubin, ptx = Path(folder, "kernel.cubin"), Path(folder, "kernel.ptx")
        cubin.write_bytes(binary.asm["cubin"])
        command = [tools.cuobjdump.path, "-res-usage", "-sass", str(cubin)]
        environment = os.environ | {"PATH": path}
        text = subprocess.check_output(command, text=True, env=environment, stderr=subprocess.PIPE)
        log = ""
        if "wgmma" in binary.asm["ptx"]:
            # Triton drops what ptxas prints, so it is run again.
            ptx.write_text(binary.asm["ptx"])
            command = [tools.ptxas.path, "-v", "--gpu-name=sm_90a", str(ptx), "-o", str(cubin)]
            log = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", text))
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", text)
    code = [(int(address, 16), instruction.strip()) for address, instruction in lines]
    buffers = _buffers(binary.asm["ttgir"])
    loops = [_describe(body, buffers) for body in _loops(code)]
    warnings = sorted(set(re.findall(r"\((C75\d\d)\)[^\n]*serializ", log)))
    return MachineCode(int(usage["REG"]), int(usage["STACK"]), loops, warnings)
