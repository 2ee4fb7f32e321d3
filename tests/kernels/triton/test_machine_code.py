"""Hot loops are found and described: in short listings, and in what the compiler really emits."""

import pytest
import torch

from fastdp.kernels.triton import compile_cases, configs, machine_code
from fastdp.kernels.triton.machine_code import HotLoop
from tests.kernels.triton import compiling

pytestmark = pytest.mark.slow

WGMMA, TMA = "HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24", "UTMALDG.3D [UR8], [UR4]"
COPY, ADD = "@P1 LDGSTS.E.BYPASS.128 [R3], desc[UR4][R4.64]", "FADD R0, R0, R1"


def load(suffix):
    return f"@!P0 LDG.E{suffix} R2, desc[UR4][R4.64]"


def jump(line):
    return f"@P0 BRA {16 * line:#x}"


def ring(shape):
    return f"%x = ttg.local_alloc : () -> !ttg.memdesc<{shape}, #shared, #smem, mutable>\n"


def analyse(*lines, rings=("4x64x64xbf16",), after=()):
    code = [(16 * i, line) for i, line in enumerate((*lines, "EXIT", *after))]
    return machine_code.analyse(code, "".join(map(ring, rings)))


@pytest.mark.parametrize(
    ("suffix", "size"), [(".U8", 1), (".U16", 2), (".S16", 2), ("", 4), (".64", 8), (".128", 16)]
)
def test_load_widths(suffix, size):
    loops, others = analyse(load(".64"), load(suffix), ADD, jump(1), load(".U16"), load(".U16"))
    assert loops == (HotLoop(False, False, (size,), (1, 1), ()),) and others == {8: 1, 2: 2}


def test_only_innermost_loops_that_load_and_compute_are_hot():
    search, arithmetic = (load(".64"), jump(0)), (ADD, jump(2))
    nest = (load(".U16"), COPY, WGMMA, jump(5), jump(4))
    loops, others = analyse(*search, *arithmetic, *nest, after=[jump(5)])
    assert [loop.load_bytes for loop in loops] == [(16,)] and others == {8: 1, 2: 1}


def test_a_wait_that_most_steps_skip_is_left_out():
    every_step = ("SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [R2], R3", "WARPGROUP.DEPBAR.LE gsb0, 0x1")
    skipped = (jump(7), "WARPGROUP.DEPBAR.LE gsb0, 0x0", load(""))
    (loop,), _ = analyse(TMA, WGMMA, *every_step, *skipped, jump(0))
    assert loop.pipelined
    assert str(loop) == (
        "matrix loop: TMA and loads of 4 bytes, 4 buffers, waits for barrier and wgmma(1)"
    )


@pytest.mark.parametrize(
    ("loads", "rings", "buffers"),
    [
        ([COPY], ["3x64x64xbf16", "4x1x64x64xbf16", "2x16x1xf32", "4x1xi64"], (3, 4)),
        ([COPY], ["1x64x64xbf16"], (1, 1)),
        ([TMA], [], (1, 1)),
        ([COPY, load(".128")], ["3x64x64xbf16"], (1, 3)),
        ([load(".128")], ["3x64x64xbf16"], (1, 1)),
    ],
    ids=["rings", "ring of one", "no ring", "one operand left out", "another loop's ring"],
)
def test_buffers(loads, rings, buffers):
    (loop,), _ = analyse(*loads, "DEPBAR.LE SB0, 0x2", WGMMA, jump(0), rings=rings)
    assert loop.buffers == buffers and loop.pipelined == (buffers[0] > 1)
    assert loop.waits == ("copies(2)",)


@pytest.mark.parametrize(
    ("architecture", "instruction", "loop"),
    [
        (80, "mma", HotLoop(True, False, (16, 4), (3, 3), ("copies(4)",))),
        (90, "wgmma", HotLoop(True, True, (4,), (4, 4), ("barrier", "wgmma(1)"))),
        (100, "tcgen05", HotLoop(True, True, (4,), (4, 4), ("barrier",))),
    ],
)
def test_the_loop_of_the_clipped_sums(compiler, architecture, instruction, loop):
    rows, factors = (compile_cases.meta(torch.bfloat16, 8, 128, 4096), torch.empty(8).to("meta"))
    call = ("linear_clipped_sum", "", (rows, rows, factors, None))
    plan, sums = (launch for _, launch in compile_cases.record([call], architecture))
    assert sums.options["num_stages"] == configs.horner_tiles(128, architecture).stages
    # Binaries are disassembled end to end, and each must get its own instructions back.
    first, between, last = compiler(compiling.inspect, [sums, plan, sums], f"sm_{architecture}")
    assert first == last and first.loops == (loop,) and first.instruction == instruction
    assert first.problem is None and not any(other.matrix for other in between.loops)
