import importlib
import math
from pathlib import Path

import pytest
import torch

from tests.training import repeatable_sampling  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_the_audits_bound_has_its_closed_form_when_all_guesses_are_right(benchmark):
    chance, bound = 0.05 ** (1 / 100), benchmark("audit").lower_bound
    assert bound(1000, 100, 100, delta=0) == pytest.approx(math.log(chance / (1 - chance)))
    assert bound(1000, 100, 52) == 0 < bound(1000, 100, 100, delta=1e-4) < bound(1000, 100, 100)


def test_the_audit_refutes_each_planted_fault_and_no_sound_training(benchmark, capsys):
    assert benchmark("audit").main(["--canaries", "3000"]) == 0, capsys.readouterr().out


def test_correlated_noise_holds_no_buffer(benchmark):
    assert benchmark("noise_cost").measure("mlp", "cpu", 1).endswith("| +0 |")


def test_the_accuracy_study_tunes_and_tests(benchmark, monkeypatch):
    study = benchmark("accuracy")
    assert study.climb(lambda size, rate: -abs(size - 5) - abs(rate + 2), (3, 1)) == (5, -2)
    largest = len(study.BATCH_SIZES) - 1
    assert study.climb(lambda size, rate: size - abs(rate), (3, 1)) == (largest, 0)
    monkeypatch.setattr(study, "HELD_OUT", 100)
    monkeypatch.setattr(study, "BATCH_SIZES", (100,))
    monkeypatch.setattr(study, "climb", lambda *_: (0, 0))
    labels = torch.randint(2, (1100,))
    images = labels.view(-1, 1, 1, 1) + 0.1 * torch.randn(1100, 1, 28, 28) - 0.5, labels
    assert float(study.study(images, images, 2, 8.0, 0.0, 1).split("|")[7]) > 90
