"""The examples in docstrings run as they stand, and every public name has one."""

import doctest
import importlib
from pathlib import Path

import pytest
import torch

import fastdp
from fastdp.privacy import schedules
from fastdp.privacy.sampling import PoissonSampler

PACKAGE = Path(fastdp.__file__).parent
MODULES = sorted(
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if " >>> " in path.read_text(encoding="utf-8")
)


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_of_a_module(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"torch": torch, "nn": torch.nn, "fastdp": fastdp}
    module = importlib.import_module(name)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    tests = [test for test in doctest.DocTestFinder().find(module, globs=names) if test.examples]
    assert tests and not sum(runner.run(test).failed for test in tests)


def test_every_public_name_has_an_example():
    public = [getattr(fastdp, name) for name in fastdp.__all__ if name not in ("ops", "losses")]
    for module in (fastdp.ops, fastdp.losses):
        public += [getattr(module, name) for name in module.__all__]
    assert [one for one in (*public, schedules, PoissonSampler) if ">>>" not in one.__doc__] == []
