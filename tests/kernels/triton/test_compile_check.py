"""The compile check reaches every configuration, and notices what is wrong with one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

import fastdp
from fastdp.errors import FastDPError
from fastdp.kernels.triton import KERNELS, compile_cases, compile_check, configs

# Triton interprets or compiles for a whole process, and the tests' own process may interpret.
SCRIPT = """
import json
from fastdp.kernels.triton import compile_cases, compile_check

launch = next(x for _, x in compile_cases.launches("fp16") if x.name == "products.sample_tiles")
for change in ({}, {"maxnreg": 32}, {"num_stages": 12}, {"TILE_D": 48}):
    changed = launch._replace(options=launch.options | change)
    print(json.dumps(compile_check.inspect(changed, "", "fp16", "sm_89")._asdict()))
"""


def test_spills_overflows_and_failures_are_reported(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], env=environment, cwd=Path(fastdp.__file__).parents[1]
    )
    clean, spilling, too_large, failing = map(json.loads, output.splitlines())
    assert clean["problem"] is None and clean["instruction"] == "mma" and clean["registers"] > 32
    assert spilling["spill_bytes"] > 0 and "spills" in spilling["problem"]
    assert "shared memory" in too_large["problem"]
    assert failing["problem"].startswith("fails") and "power of 2" in failing["problem"]


def test_every_kernel_and_configuration_is_reached():
    found = [pair for dtype in compile_cases.DTYPES for pair in compile_cases.launches(dtype)]
    assert {label.split()[0] for label, _ in found} == set(KERNELS)

    def reached(name, *keys):
        return {tuple(x.options[key] for key in keys) for _, x in found if x.name == name}

    def shipped(prefix):
        return {tiles for name, tiles in vars(configs).items() if name.startswith(prefix)}

    schedule = ("DEPTH", "num_warps", "num_stages")
    assert reached("norms.ghost_tiles", "TILE", "TILE", *schedule) == shipped("GRAM_")
    for name in ("products.sample_tiles", "products.clipped_tiles"):
        assert reached(name, "TILE_P", "TILE_D", *schedule) == shipped("PRODUCT_")
    for name in ("norms.ghost_tiles", "products.sample_tiles", "products.clipped_tiles"):
        assert reached(name, "AXES") == {(0,), (1,), (2,), (3,)}
        assert reached(name, "CHANNELS_LAST") == {(False,), (True,)}
    block = ("HEIGHT", "WIDTH", "num_warps")
    assert reached("normalization.whole_rows", *block) == set(configs.ROW_BLOCKS)
    assert reached("normalization.whole_groups", *block) == set(configs.GROUP_BLOCKS)
    for name in ("normalization.whole_rows", "normalization.statistics"):
        assert reached(name, "CENTRED") == {(False,), (True,)}


def test_bad_requests_are_refused():
    with pytest.raises(ValueError, match="sm_80"):
        next(compile_check.compile_all("sm_70"))
    with triton.knobs.runtime.scope(), pytest.raises(FastDPError, match="TRITON_INTERPRET"):
        triton.knobs.runtime.interpret = True
        next(compile_check.compile_all("sm_80"))
