import re
import runpy
import sys
from pathlib import Path

import pytest


def test_the_mask_is_learned(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["learned_mask.py", "--epochs", "15"])
    runpy.run_path(Path(__file__).parents[1] / "examples/learned_mask.py", run_name="__main__")
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"([\d.]+)%", output))
    assert before < 25 < 70 < after
    assert output.count("stream") == 2


@pytest.mark.slow
def test_the_gan_nears_the_ring(capsys):
    runpy.run_path(Path(__file__).parents[1] / "examples/gan.py")["main"](["--epochs", "5"])
    output = capsys.readouterr().out
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", output).groups())
    assert after < before / 2 and "Epsilon" in output
