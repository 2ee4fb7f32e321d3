"""What setup.py builds, and what it says about the parts that it cannot build."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
NVCC = shutil.which("nvcc")
needs_nvcc = pytest.mark.skipif(NVCC is None, reason="needs nvcc on PATH")
STATUS = """
import json, torch
from fastdp import ops
from fastdp.kernels import native
from fastdp.ops import backends

assert ops.kept_norms([torch.ones(2, 3)]).tolist() == [[3, 3]]
status = {device: native.why_missing(device) for device in ("cpu", "cuda")}
status.update(used=backends.last_used["kept_norms"], described=native.describe())
print(json.dumps({**status, "file": native.__file__}))
"""


@pytest.fixture
def tree(tmp_path):
    """A copy of the sources, at a path that ninja and the shell both have to quote."""
    copy = tmp_path / "a tree"
    built = shutil.ignore_patterns("*.so", "_build.json", "__pycache__")
    for name in ("csrc", "fastdp"):
        shutil.copytree(ROOT / name, copy / name, ignore=built)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def python(tree, *arguments, **variables):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("FASTDP_") and name != "CUDA_HOME"
    }
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=tree,
        env={**inherited, "MAX_JOBS": "1", **variables},
        capture_output=True,
        text=True,
    )


def build(tree, **variables):
    done = python(tree, "setup.py", "build_ext", "--inplace", **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def status(tree):
    done = python(tree, "-c", STATUS)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert Path(found["file"]).is_relative_to(tree)
    return found


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("no-such-compiler", "no C++ compiler was found"), ("false", "false failed")],
)
def test_without_a_compiler_the_torch_path_works(tree, compiler, reason):
    assert reason in build(tree, CXX=compiler)
    found = status(tree)
    assert reason in found["cpu"] and reason in found["cuda"]
    assert found["used"] == "torch"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"FASTDP_CUDA": "yes"}, "FASTDP_CUDA must be 0, 1 or auto"),
        ({"FASTDP_CUDA": "1", "CUDA_HOME": "no-such-folder"}, "nvcc was not found in CUDA_HOME"),
        pytest.param(
            {"FASTDP_CUDA": "1", "FASTDP_CUDA_ARCHS": "8.0;13"}, "names 13,", marks=needs_nvcc
        ),
    ],
)
def test_a_request_that_cannot_be_met_fails_the_build(tree, variables, message):
    done = python(tree, "setup.py", "build_ext", "--inplace", **variables)
    assert done.returncode != 0 and message in done.stderr


def check_cuda_build(tree, **variables):
    variables.update(FASTDP_CUDA="1", FASTDP_CUDA_ARCHS="80,90", NVCC_APPEND_FLAGS="-Xptxas=-v")
    output = build(tree, **variables)
    for kernel in ("ghost", "channels_first", "channels_last", "norms", "sums", "factors", "noise"):
        for architecture in ("sm_80", "sm_90"):
            assert re.search(
                rf"entry function '\w*{kernel}_kernel\w*' for '{architecture}'", output
            )
    # A table copied out of the arguments would show as a stack frame.
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", output)) == {"0"}
    found = status(tree)
    assert found["used"] == "native" and "sm_80 sm_90" in found["described"]
    assert found["cuda"] in (None, "torch sees no CUDA device")


def test_one_tree_rebuilt_in_each_way(tree):
    """One test, so that the stages share their object files however the tests are distributed."""
    quick = {"CXXFLAGS": "-O0", "FASTDP_OPENMP": "0"}
    assert "nvcc was not found" in build(tree, CUDA_HOME="no-such-folder", **quick)

    assert "nvcc" not in build(tree, FASTDP_CUDA="0", **quick)
    found = status(tree)
    assert found["used"] == "native" and "FASTDP_CUDA=0" in found["cuda"]
    assert "one thread; no CUDA" in found["described"]

    with (tree / "csrc/cuda/noise.cuh").open("a") as source:
        source.write("// Edited.\n")
    found = status(tree)
    assert found["used"] == "torch" and "stale" in found["cpu"]

    if NVCC is None:
        pytest.skip("all but the CUDA build passed, which needs nvcc on PATH")
    check_cuda_build(tree, **quick)
