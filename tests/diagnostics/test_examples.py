import importlib
import json
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_example(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_profile_example(monkeypatch, capsys):
    assert "Mean of 1 step" in run_example("profile_step.py", monkeypatch, capsys, "--steps=3")


def test_the_norm_example(monkeypatch, capsys):
    pytest.importorskip("sklearn")
    assert "1,797 samples in 29 batches" in run_example("norm_report.py", monkeypatch, capsys)


def test_the_benchmark_reports_and_can_fail(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    phases, file = importlib.import_module("phases"), tmp_path / "phases.json"
    monkeypatch.setattr(sys, "argv", ["", "--workloads=tiny", "--repeats=1", f"--json={file}"])
    monkeypatch.setattr(phases, "ALLOWED", 0)
    with pytest.raises(SystemExit, match="tiny"):
        phases.main()
    (row,) = json.loads(file.read_text())["rows"]
    assert sum(row["phases"].values()) == pytest.approx(row["seconds"] * (1 + row["difference"]))
