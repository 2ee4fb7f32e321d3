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


def _missing_package(failure: str) -> str | None:
    absent = re.search(r"ModuleNotFoundError: No module named '(\w+)'", failure)
    if absent and absent[1] not in _OWN_PACKAGES:
        return f"{absent[1]} is not installed"
    # What an integration says of a package that is absent or too old.
    refused = re.search(r"Error: This part of (fastdp needs .*?)\. In fastdp's checkout", failure)
    return refused[1] if refused else None


def _skipped_if_package_is_missing(report: Any) -> Any:
    if report.failed and (reason := _missing_package(report.longreprtext)):
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, f"Skipped: {reason}")
    return report


class _AtOnce:
    """Prints failures and reasons for skipping as they come: a stopped run has no summary."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._told: set[str] = set()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            text = f"FAILED {report.nodeid}\n{report.longreprtext}"
        elif report.skipped and isinstance(report.longrepr, tuple):
            text = f"{report.longrepr[2]} ({report.fspath})"
        else:
            return
        terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal is not None and text not in self._told:
            self._told.add(text)
            terminal.write(f"\n{text}\n", flush=True)

    pytest_collectreport = pytest_runtest_logreport


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_AtOnce(config))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, Any]:
    return _skipped_if_package_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, Any]:
    return _skipped_if_package_is_missing((yield))
