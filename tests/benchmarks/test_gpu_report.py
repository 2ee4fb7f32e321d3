import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def gpu_report(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("gpu_report")


def python(code):
    return [sys.executable, "-c", code]


def stages_in(folder):
    return json.loads((folder / "gpu-rehearsal.json").read_text())["stages"]


def test_the_rehearsal(tmp_path):
    command = [sys.executable, BENCHMARKS / "gpu_report.py", "--rehearse", "--out", tmp_path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    table, stages = (tmp_path / "gpu-rehearsal.txt").read_text(), stages_in(tmp_path)
    assert done.returncode == 0, table
    passed = [name for name, stage in stages.items() if stage["status"] == "passed"]
    assert passed == ["info", "check", "tests", "kernels", "steps"]
    assert stages["kernels"]["figures"]["rows"] and stages["steps"]["figures"]["rows"]
    assert "deselected" in stages["tests"]["log"] and "linear_ghost_norms" in table
    assert len(list(tmp_path.iterdir())) == 2


def test_it_carries_on_and_resumes(gpu_report, tmp_path, monkeypatch):
    Stage = gpu_report.Stage
    stages = dict.fromkeys(gpu_report.STAGES, Stage([python("print('first run')")]))
    stages["build"] = Stage([python("pass"), python("raise SystemExit('no luck')")])
    monkeypatch.setattr(gpu_report, "plan", lambda architecture: stages)
    monkeypatch.setattr(gpu_report, "ROOT", tmp_path)
    monkeypatch.setenv("OUT", str(tmp_path / "out"))
    assert gpu_report.main(["--rehearse"]) == 1
    found = stages_in(tmp_path / "out")
    assert found["build"]["exit_codes"] == [0, 1] and found["steps"]["status"] == "passed"

    stages.update(dict.fromkeys(stages, Stage([python("print('second run')")])))
    monkeypatch.setenv("OUT", str(tmp_path / "emptied"))
    assert gpu_report.main(["--rehearse", "--resume"]) == 0
    assert gpu_report.main(["--rehearse", "--stages", "kernels"]) == 0
    again = [
        name for name, one in stages_in(tmp_path / "emptied").items() if "second" in one["log"]
    ]
    assert again == ["build", "kernels"] and len(stages_in(tmp_path / "reports")) == 8


def test_a_stage_is_stopped_at_its_limit(gpu_report, tmp_path):
    stage = gpu_report.Stage([python("import signal; signal.pause()")])
    result = gpu_report.run_stage(stage, tmp_path, dict(os.environ), limit=0.1)
    assert (result["status"], result["exit_codes"]) == ("timed out", [-signal.SIGKILL])
    assert gpu_report.LIMIT_SECONDS < 8 * 60


def test_without_a_gpu_it_suggests_the_rehearsal(gpu_report, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="2"):
        gpu_report.main([])
    assert "try --rehearse" in capsys.readouterr().err


def test_the_gpu_plan_leaves_out_what_is_not_installed(gpu_report, monkeypatch):
    monkeypatch.delenv("FASTDP_CUDA_ARCHS", raising=False)
    monkeypatch.setattr(gpu_report.shutil, "which", lambda *args, **kwargs: None)
    monkeypatch.setattr(gpu_report.importlib.util, "find_spec", lambda name: None)
    plan = gpu_report.plan("90")
    assert tuple(plan) == gpu_report.STAGES
    assert [name for name in plan if plan[name].skipped] == [
        "build",
        "tests",
        "sanitizer",
        "transformers",
    ]
    assert plan["build"].environment == {"FASTDP_CUDA_ARCHS": "90"}
    assert "resnet50" not in plan["steps"].commands[0]


def test_only_gpu_tests_with_their_packages_run(tmp_path):
    files = {
        "conftest.py": "import pytest\n@pytest.fixture\ndef device(): return 'cpu'",
        "test_a.py": "def test_gpu(device): pass\ndef test_cpu(): assert False",
        "test_b.py": "import an_absent_package\ndef test_gpu(device): pass",
        "test_c.py": "def test_gpu(device): import an_absent_package",
        "test_d.py": "import pytest\n@pytest.mark.parametrize('on', ['avx2', 'cuda'])\n"
        "def test_native(on): assert on == 'cuda'",
        "test_e.py": "def test_gpu(device): import json.absent_part",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "gpu_tests"]
    environment = os.environ | {"PYTHONPATH": str(BENCHMARKS)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 failed, 2 passed, 2 skipped, 2 deselected" in done.stdout
