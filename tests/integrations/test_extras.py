import importlib
import importlib.metadata
import re
import sys
from pathlib import Path

import pytest

from fastdp.integrations import extras


@pytest.fixture
def installed(monkeypatch):
    versions = dict(extras.OLDEST)
    monkeypatch.setattr(extras.importlib.util, "find_spec", versions.get)
    monkeypatch.setattr(importlib.metadata, "version", versions.get)
    return versions


@pytest.mark.parametrize(
    ("part", "package", "version", "needed"),
    [
        ("huggingface", "transformers", "5.17.0", "5.27"),
        ("huggingface", "transformers", "5.3.0.dev0", "5.27"),
        ("huggingface", "accelerate", "1.15.0", "1.16"),
        ("trl", "trl", "1.20.0", "1.21"),
        ("lightning", "lightning", "2.5.6", "2.6"),
    ],
)
def test_an_old_package_is_refused_by_name(part, package, version, needed, installed, monkeypatch):
    installed[package] = version
    monkeypatch.delitem(sys.modules, f"fastdp.integrations.{part}", raising=False)
    with pytest.raises(ImportError, match=f"{package} {needed} or later, but {version} is"):
        importlib.import_module(f"fastdp.integrations.{part}")


@pytest.mark.parametrize("version", ["5.27", "5.27.0rc1", "5.100.2"])
def test_a_recent_package_lets_the_next_be_checked(version, installed):
    installed.update(transformers=version, accelerate=None)
    with pytest.raises(ModuleNotFoundError, match="needs accelerate"):
        extras.require("hf", "transformers", "accelerate")


def test_the_versions_are_those_of_pyproject():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    lines = "".join(re.findall(r"^(?:hf|trl|lightning) = .*", project, re.MULTILINE))
    assert dict(re.findall(r'"(\w+)>=([\d.]+)', lines)) == extras.OLDEST
