"""Runs the other files of this folder on the simulated device, in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from tests.cuda import simulation

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
# The others need only torch and Triton, and so also run with the oldest supported versions.
STOCK_MODELS = [HERE / "test_models.py", HERE / "test_trainers.py"]


def skip(reason):
    (pytest.fail if os.environ.get("FASTDP_REQUIRE_SIMULATED_CUDA") else pytest.skip)(reason)


def run_simulated(arguments, folder):
    if torch.cuda.is_available():
        pytest.skip("the tests run on the real device")
    if reason := simulation.why_missing():
        skip(reason)
    report = folder / "report.xml"
    command = [sys.executable, "-m", "pytest", "-q", "--simulate-cuda", f"--junitxml={report}"]
    done = subprocess.run(
        [*command, *arguments], cwd=HERE.parents[1], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    if reasons := {one.get("message") for one in ElementTree.parse(report).iter("skipped")}:
        skip(f"some tests on the simulated device were skipped: {'; '.join(sorted(reasons))}")


def test_small_models(tmp_path):
    run_simulated([HERE, *(f"--ignore={path}" for path in STOCK_MODELS)], tmp_path)


def test_stock_models(tmp_path):
    run_simulated(STOCK_MODELS, tmp_path)


@pytest.mark.parametrize(
    ("required", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)]
)
@pytest.mark.parametrize("cause", ["unknown torch", "skipped test"])
def test_a_skip_says_why_and_fails_in_ci(cause, required, outcome, monkeypatch, tmp_path):
    monkeypatch.setenv("FASTDP_REQUIRE_SIMULATED_CUDA", required)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    if cause == "unknown torch":
        monkeypatch.setattr(torch, "__version__", "2.99.0")
    else:
        (tmp_path / "report.xml").write_text('<testcase><skipped message="no Triton"/></testcase>')
        monkeypatch.setattr(simulation, "why_missing", lambda: None)
        monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0))
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as caught:
        run_simulated([], tmp_path)
    assert caught.type is outcome
    assert caught.match("not of 2.99" if cause == "unknown torch" else "no Triton")
