import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastdp
from fastdp.__main__ import main
from fastdp.kernels import reference
from fastdp.kernels.kernel import Kernel
from fastdp.kernels.triton import compile_check
from fastdp.kernels.triton.compile_check import CompiledKernel
from fastdp.kernels.triton.machine_code import HotLoop
from fastdp.ops import backends


@pytest.fixture(autouse=True)
def _unpinned(monkeypatch):
    monkeypatch.delenv("FASTDP_BACKEND", raising=False)
    backends.candidates.cache_clear()
    yield
    backends.candidates.cache_clear()


@pytest.fixture
def run(capsys):
    def run(command):
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
        printed = capsys.readouterr()
        assert max(map(len, printed.out.splitlines()), default=0) <= 100
        return status, " ".join((printed.out + printed.err).split())

    return run


@pytest.fixture
def no_native(monkeypatch):
    reason = "no C++ compiler was found " + "and so on " * 20
    monkeypatch.setattr(backends.package("native"), "why_missing", lambda device: reason)
    monkeypatch.setattr(backends.package("native"), "has_cuda", lambda: False)


def test_info_gives_versions_kernels_and_what_is_missing(run, no_native):
    status, text = run("info")
    assert status == 0
    assert f"fastdp {fastdp.__version__}" in text and torch.__version__ in text
    assert all(f"{kernel} torch" in text for kernel in reference.KERNELS)
    assert "native on cpu: no C++ compiler was found" in text


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_info_lists_the_cuda_kernels_that_were_built(run, backend, monkeypatch):
    header = Path(__file__).parents[2] / "csrc/cuda/api.h"
    built = set(re.findall(r"void \(\*(\w+)\)", header.read_text()))
    native = backends.package("native")
    reason = None if torch.cuda.is_available() else "torch sees no CUDA device"
    monkeypatch.setattr(native, "why_missing", lambda device: reason if device == "cuda" else None)
    monkeypatch.setattr(native, "has_cuda", lambda: True)
    monkeypatch.setenv("FASTDP_BACKEND", backend)
    listed = re.findall(r"(\w+) (?:native, )?torch native, ", run("info")[1])
    assert set(listed) == built | {"grouped_ghost_norms"} and len(built) > 1


def test_info_follows_the_pinned_backend(run, no_native, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", "native")
    assert "kept_norms refused refused" in run("info")[1]
    monkeypatch.setenv("FASTDP_BACKEND", "fast")
    status, text = run("info")
    assert status == 2 and "FASTDP_BACKEND must be" in text


def test_check_runs_triton(run, device):
    if reason := backends.package("triton").why_missing(device):
        pytest.skip(reason)
    status, text = run("check --backend triton --dtype bf16 --kernel linear_ghost_norms")
    assert status == 0 and "8 passed, 0 failed" in text


def test_check_fails_on_a_wrong_kernel(run, monkeypatch):
    wrong = Kernel(lambda grads: reference.KERNELS["kept_norms"].run(grads) * 0.99)
    native = backends.package("native")
    monkeypatch.setattr(native, "why_missing", lambda device: None)
    monkeypatch.setitem(native.KERNELS, "kept_norms", wrong)
    status, text = run("check --backend native torch --dtype fp32 --kernel kept_norms")
    assert status == 1 and "FAILED native kept_norms (fp32" in text and "4 passed, 4 failed" in text


def test_check_says_what_it_left_out(run, no_native):
    status, text = run("check --dtype fp32 --kernel clip_factors")
    assert status == 0 and "Not tested: native. No C++ compiler" in text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: command"),
        ("check --compile", "at least one argument"),
        ("check --compile sm_90 sm_35", "invalid choice: 'sm_35'"),
        ("check --compile sm_90 --dtype bf16", "no other option"),
        ("check --device cuda:99", "no device 'cuda:99'; there is cpu"),
        ("check --dtype int8", "invalid choice: 'int8'"),
        ("check --backend native", "no C++ compiler"),
    ],
)
def test_bad_input_is_explained(run, no_native, command, message):
    status, text = run(command)
    assert status == 2 and message in text


@pytest.mark.parametrize(("problem", "status"), [(None, 0), ("spills 24 bytes", 1)])
def test_compile_reports_each_architecture(run, monkeypatch, problem, status):
    def compile_all(arch):
        own = problem if arch == "sm_80" else None
        yield CompiledKernel("norms.ghost_tiles", "T=8", "bf16", 96, 24, 4096, "mma", own)

    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(compile_check, "compile_all", compile_all)
    found, text = run("check --compile sm_80 sm_90")
    assert found == status and ("PROBLEM: spills 24 bytes" in text) == bool(problem)
    assert "norms.ghost_tiles bf16 96 24 4096 mma" in text
    assert "sm_90: 1 launches compiled, 0 with a problem" in text


def test_compile_reports_each_hot_loop(run, monkeypatch):
    gram = HotLoop(True, True, (), (3, 4), ("barrier", "wgmma(1)"))
    loops = (gram, gram, HotLoop(False, False, (16, 2), (1, 1), ()))
    usage = ("bf16", 96, 0, 4096, "wgmma")
    rows = [
        CompiledKernel(
            "grams.ghost_terms", "T=128", *usage, "a loop makes 2-byte loads", True, loops
        ),
        CompiledKernel("patches.copy_rows", "7×7", *usage, None, notes=("narrow loads",)),
    ]
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(compile_check, "compile_all", lambda arch: rows)
    status, text = run("check --compile sm_90")
    assert status == 1 and text.endswith(
        "strict: T=128 grams.ghost_terms bf16 96 0 4096 wgmma "
        "matrix loop: TMA, 3 to 4 buffers, waits for barrier and wgmma(1) (×2) "
        "scalar loop: loads of 16/2 bytes, 1 buffer, no explicit wait "
        "PROBLEM: a loop makes 2-byte loads "
        "7×7 patches.copy_rows bf16 96 0 4096 wgmma note: narrow loads "
        "sm_90: 2 launches compiled, 1 with a problem; 1 are strict"
    )


@pytest.mark.slow
def test_compile_works_under_triton_interpret():
    pytest.importorskip("triton")
    with subprocess.Popen(
        [sys.executable, "-m", "fastdp", "check", "--compile", "sm_90"],
        cwd=Path(fastdp.__file__).parent.parent,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        row = next(line for line in process.stdout if " bf16 " in line).split()
        loop = process.stdout.readline()
        # The process that compiles is a child of this one.
        os.killpg(process.pid, signal.SIGTERM)
    assert 0 < int(row[2]) <= 255 and "matrix loop: TMA" in loop
