import importlib
import json
import sys
from pathlib import Path

import pytest
import torch

from tests.truth import flat_grad

pytest.importorskip("opacus")
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


@pytest.fixture
def step(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("step")


@pytest.mark.parametrize("workload", ["tiny", "cnn", "resnet"])
def test_every_private_method_takes_the_same_step(workload, step):
    grads = []
    for name in step.METHODS.keys() - {step.BASELINE, step.FUSED}:
        setup = step.setup_for(workload, "cpu")
        setup = setup._replace(inputs=setup.inputs[:3], labels=setup.labels[:3], noise_multiplier=0)
        step.METHODS[name](setup)()
        grads.append(flat_grad(setup.model))
    assert all((grad - grads[0]).norm() < 1e-2 * grads[0].norm() for grad in grads[1:])


def test_peak_memory_is_what_was_held_at_once(step):
    def allocate():
        held = torch.ones(1000)
        for _ in range(3):
            held += torch.ones(1000)

    assert step.peak_bytes(allocate, "cpu") == 8000


def test_the_report_has_a_row_for_each_method(step, tmp_path, monkeypatch):
    file = tmp_path / "step.json"
    arguments = ["--workloads", "tiny", "--repeats", "1", "--no-memory", "--json", str(file)]
    arguments += ["--plot", str(tmp_path / "step.png")]
    monkeypatch.setattr(sys, "argv", ["step.py", *arguments])
    step.main()
    rows = json.loads(file.read_text())["rows"]
    assert [row["method"] for row in rows] == [step.BASELINE, *step.PEERS, step.FASTDP]
    assert rows[-1]["error"] < 1e-5
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")
