import sys
import types

import pytest

from fastdp.kernels.triton import why_missing


@pytest.mark.parametrize("version", ["2.3.1", "3.5.1+git1234"])
def test_too_old_a_triton_is_told_the_version_needed(version, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__=version))
    assert f"need Triton 3.6 or later, but {version} is installed" in why_missing("cuda")


@pytest.mark.parametrize("version", ["3.6.0", "3.10.0a0"])
def test_a_later_one_is_taken(version, monkeypatch):
    knobs = types.SimpleNamespace(runtime=types.SimpleNamespace(interpret=True))
    module = types.SimpleNamespace(__version__=version, knobs=knobs)
    monkeypatch.setitem(sys.modules, "triton", module)
    assert why_missing("cpu") is None
