"""A pytest plugin that keeps the tests which run on the GPU, if their packages are installed."""

import re
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_OWN_PACKAGES = ("fastdp", "tests")
# The folder was on the path to find this plugin. Transformers would take kernels.py for a package.
sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]


def _runs_on_gpu(item: pytest.Item) -> bool:
    """It uses the `device` fixture, or has "cuda" among its parameters."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    named = any(isinstance(value, str) and value == "cuda" for value in parameters)
    return named or "device" in getattr(item, "fixturenames", ())


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    kept = {item for item in items if _runs_on_gpu(item)}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def _skipped_if_package_is_missing(report: Any) -> Any:
    if report.failed:
        missing = re.search(r"ModuleNotFoundError: No module named '(\w+)'", report.longreprtext)
        if missing and missing[1] not in _OWN_PACKAGES:
            report.outcome = "skipped"
            report.longrepr = (report.fspath, 0, f"Skipped: {missing[1]} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, Any]:
    return _skipped_if_package_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, Any]:
    return _skipped_if_package_is_missing((yield))
