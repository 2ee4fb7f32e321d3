"""The compile check reaches every configuration, and notices what is wrong with one."""

import re
from pathlib import Path

import pytest
import torch
import triton

from fastdp.errors import FastDPError
from fastdp.kernels.triton import KERNELS, compile_cases, compile_check, configs, model_cases
from tests.kernels.triton import compiling
from tests.kernels.triton.faulty_kernels import product_launch, sums_launch

pytestmark = pytest.mark.slow

ARCHITECTURES = ("sm_80", "sm_90", "sm_100")


def keep_launch(p=3072):
    a, g = (compile_cases.meta(torch.bfloat16, 8, 1024, width) for width in (768, p))
    return compile_cases.record([("linear_sample_grads", "", (a, g))])[0][1]


def test_spills_overflows_and_failures_fail_any_case(compiler):
    launch = keep_launch()
    changes = ({}, {"TILE_D": 48}, {"maxnreg": 32}, {"num_stages": 12})
    launches = [launch._replace(options=launch.options | change) for change in changes]
    clean, failing, spilling, too_large = compiler(compiling.inspect, launches, "sm_89", False)
    assert clean.problem is None and clean.instruction == "mma" and clean.registers > 32
    assert failing.problem.startswith("fails") and "power of 2" in failing.problem
    assert spilling.spill_bytes > 0 and "spills" in spilling.problem
    assert "shared memory" in too_large.problem
    assert compiler(compiling.inspect, launches[1:2], "sm_89", False) == [failing]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_kernels_without_a_fault_pass(compiler, arch):
    product, sums = compiler(compiling.inspect, [product_launch(), sums_launch(1024)], arch)
    assert product.problem is None and sums.problem is None
    assert [(loop.matrix, loop.load_bytes, loop.pipelined) for loop in product.loops] == [
        (True, (16,), True)
    ]
    assert {(loop.matrix, loop.load_bytes) for loop in sums.loops} == {(False, (16,))}


@pytest.mark.parametrize(
    ("launch", "arch", "problem"),
    [
        (product_launch(maxnreg=32), "sm_80", r"spills \d+ bytes"),
        # What is printed goes on the stack.
        (product_launch(PRINTS=True), "sm_90", r"spills 16 bytes; ptxas serialises .* \(C7510\)"),
        *((sums_launch(1025), arch, "a loop makes 2-byte loads") for arch in ARCHITECTURES),
        (product_launch(65), "sm_90", "a loop makes 2-byte loads; a matrix loop is not pipelined"),
        *(
            (product_launch(num_stages=1), arch, "a matrix loop is not pipelined")
            for arch in ARCHITECTURES
        ),
        (product_launch(LOOPS=False), "sm_90", "no loop feeds its matrix instructions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_fault_fails_a_strict_case(compiler, launch, arch, problem):
    (row,) = compiler(compiling.inspect, [launch], arch)
    assert re.fullmatch(problem, row.problem)


def test_what_is_only_slow_is_noted_in_other_cases(compiler):
    (row,) = compiler(compiling.inspect, [product_launch(65)], "sm_90", False)
    assert row.problem is None
    assert row.notes == ("a loop makes 2-byte loads", "a matrix loop is not pipelined")


def test_narrow_loads_outside_loops_are_noted(compiler):
    x, weight = (compile_cases.meta(torch.bfloat16, *shape) for shape in ((8, 512, 49), (512,)))
    ((_, launch),) = compile_cases.record([("group_norm_backward", "", (x, x, weight, 32, 1e-5))])
    (row,) = compiler(compiling.inspect, [launch], "sm_90")
    assert not row.loops and re.fullmatch(r"loads outside any loop: \d+ of 2 bytes", *row.notes)


@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="a fault of Triton 3.6")
def test_the_former_keep_kernel_fails(compiler):
    launches = [keep_launch()._replace(name="serialised_keep.sample_tiles"), keep_launch()]
    former, present = compiler(compiling.inspect, launches, "sm_90")
    assert former.problem == "ptxas serialises its matrix instructions (C7515)"
    assert "wgmma(0)" in former.loops[0].waits
    assert present.problem is None and "wgmma(1)" in present.loops[0].waits


def test_a_binary_that_a_model_launches_is_strict_whoever_else_does(compiler):
    def launch(d):
        x, weight = (compile_cases.meta(torch.bfloat16, *shape) for shape in ((32, 64, d), (d,)))
        return compile_cases.record([("row_norm_backward", "", (x, x, weight, 0.1, True))])[0][1]

    launches = [launch(768), launch(1024), launch(1023), launch(128)]
    assert compiler(compiling.strictness, launches, "sm_90") == [True, True, False, None]


def test_every_kernel_and_configuration_is_reached():
    found = [pair for dtype in compile_cases.DTYPES for pair in compile_cases.launches(dtype)]
    assert {label.split()[0] for label, _ in found} == set(KERNELS)
    found += compile_cases.record(model_cases.calls())
    sources = (path.read_text() for path in Path(configs.__file__).parent.glob("*.py"))
    named = {name for text in sources for name in re.findall(r'"(\w+\.\w+)"', text)}
    modules = {path.stem for path in Path(configs.__file__).with_name("device").glob("*.py")}
    assert {x.name for _, x in found} == {name for name in named if name.split(".")[0] in modules}

    def reached(name, *keys):
        return {tuple(x.options[key] for key in keys) for _, x in found if x.name == name}

    def shipped(prefix):
        return {tiles for name, tiles in vars(configs).items() if name.startswith(prefix)}

    schedule = ("DEPTH", "num_warps", "num_stages")
    assert reached("norms.ghost_tiles", "TILE", "TILE", *schedule) == shipped("GRAM_")
    tiles = ("TILE_P", "TILE_D", *schedule)
    assert reached("products.sample_tiles", *tiles) == shipped("PRODUCT_")
    assert reached("products.clipped_tiles", *tiles) == shipped("PRODUCT_") - {configs.PRODUCT_HALF}
    for name in ("norms.ghost_tiles", "products.sample_tiles", "products.clipped_tiles"):
        assert reached(name, "AXES") == {(0,), (1,), (2,), (3,)}
        assert reached(name, "CHANNELS_LAST") == {(False,), (True,)}
    block = ("HEIGHT", "WIDTH", "num_warps")
    assert reached("normalization.whole_rows", *block) == set(configs.ROW_BLOCKS)
    assert reached("normalization.whole_groups", "num_warps") == {(4,), (8,), (16,)}
    assert reached("normalization.whole_groups", "FULL") == {(False,), (True,)}
    assert {len(edges) - 1 for (edges,) in reached("normalization.whole_groups", "EDGES")} >= {1, 3}
    assert reached("patches.copy_rows", "AXES") == {(0,), (1,), (2,), (3,)}
    for name in ("normalization.whole_rows", "normalization.statistics"):
        assert reached(name, "CENTRED") == {(False,), (True,)}


def test_bad_requests_are_refused():
    with pytest.raises(ValueError, match="sm_80"):
        next(compile_check.compile_all("sm_70"))
    with triton.knobs.runtime.scope(), pytest.raises(FastDPError, match="TRITON_INTERPRET"):
        triton.knobs.runtime.interpret = True
        next(compile_check.compile_all("sm_80"))
