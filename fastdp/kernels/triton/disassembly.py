"""Runs NVIDIA's tools, as Triton ships them, on what `triton.compile` returns."""

import os
import re
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

# Addresses and instructions of SASS, the GPU's machine code.
Code = list[tuple[int, str]]

_EXECUTABLE = 0x4  # ELF's flag for a section of instructions.
_INSTRUCTION_BYTES = 16


def _run(tool: str, options: Sequence[str], content: bytes) -> str:
    """Runs an NVIDIA tool on a file with this content, and returns what it prints."""
    import triton

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel").write_bytes(content)
        command = [os.path.abspath(getattr(triton.knobs.nvidia, tool).path), *options, "kernel"]
        return subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.STDOUT)


def _text(cubin: bytes) -> bytes:
    """Extracts the instructions from a cubin, which is a 64-bit ELF file."""
    table, entry_bytes, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = (
        struct.unpack_from("<8xQ8xQQ", cubin, table + i * entry_bytes) for i in range(count)
    )
    return b"".join(cubin[at : at + size] for flags, at, size in sections if flags & _EXECUTABLE)


def instructions(binaries: Sequence[Any]) -> list[Code]:
    """Disassembles binaries of one architecture, all in one run since nvdisasm is slow to start."""
    if not binaries:
        return []
    texts, number = [_text(x.asm["cubin"]) for x in binaries], binaries[0].metadata.target.arch
    target = f"SM{number}{'a' if number >= 90 else ''}"
    listing = _run("nvdisasm", ["--binary", target, "--no-dataflow"], b"".join(texts))
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", listing)
    code = [(int(address, 16), instruction.strip()) for address, instruction in lines]
    starts = list(accumulate((len(text) // _INSTRUCTION_BYTES for text in texts), initial=0))
    assert len(code) == starts[-1], "nvdisasm lists each instruction once"
    return [code[start:stop] for start, stop in pairwise(starts)]


def registers_and_stack(binary: Any) -> tuple[int, int]:
    """Returns the registers and the bytes of stack that one thread uses."""
    listing = _run("cuobjdump", ["-res-usage"], binary.asm["cubin"])
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", listing))
    return int(usage["REG"]), int(usage["STACK"])


def serialisation_warnings(binary: Any) -> tuple[str, ...]:
    """Returns ptxas's warning codes, such as C7515, for wgmma instructions that it serialised."""
    if "wgmma" not in binary.asm["ptx"]:
        return ()
    # Triton drops what ptxas prints, so it is run again.
    log = _run("ptxas", ["-v", "--gpu-name=sm_90a"], binary.asm["ptx"].encode())
    return tuple(sorted(set(re.findall(r"\((C75\d\d)\)[^\n]*serializ", log))))
