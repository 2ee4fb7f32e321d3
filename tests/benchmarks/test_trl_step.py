import importlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_every_job_runs_under_both_trainers(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    benchmark = importlib.import_module("trl_step")
    monkeypatch.setattr(benchmark, "VOCABULARY", 64)
    benchmark.main(["--width", "64", "--rounds", "1", "--steps", "1", "--settings", "full"])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[3:]]
    assert [row[1].strip() for row in rows] == list(benchmark.JOBS)
    assert all(float(row[4]) > 0 for row in rows)
