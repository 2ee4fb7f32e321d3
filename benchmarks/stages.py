"""Runs a stage's commands under a time limit, and records what happens as it goes."""

import contextlib
import ctypes
import datetime
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# Stands, in a command, for the file that it writes its figures to.
FIGURES = "{figures}"
PASSED, FAILED, SKIPPED, TIMED_OUT = "passed", "failed", "skipped", "timed out"
RUNNING, INTERRUPTED, OUT_OF_TIME = "running", "interrupted", "out of time"
_LOG_CHARACTERS = 200_000
_POLL_SECONDS, _PROGRESS_SECONDS = 0.02, 1.0
# How the checks, the tests, the benchmarks and compute-sanitizer announce a failure and carry on.
_FAILURE = re.compile(r"\bFAILED\b|\bWRONG:|^=+ (Invalid|Error|Program hit)", re.MULTILINE)
_PR_SET_PDEATHSIG = 1

Result = dict[str, Any]


class Stage(NamedTuple):
    """The commands run side by side. `skipped` says why they should not run at all."""

    commands: list[list[str]]
    skipped: str | None = None
    environment: dict[str, str] | None = None
    # For a stage that runs step.py: their names, which go at the end of its command.
    workloads: tuple[str, ...] = ()


def not_started(status: str, why: str) -> Result:
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    return {"status": status, "started": now, "seconds": 0.0, "log": why}


def _end_with_the_parent() -> None:
    """A parent that is killed cannot stop its stage, which would go on holding the GPU."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its children, such as compilers and test workers."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class _Run:
    """A stage's processes, and what they have written to `folder` so far."""

    def __init__(self, stage: Stage, folder: Path) -> None:
        self._stage, self._began = stage, time.monotonic()
        self._figures = folder / "figures.json"
        self._logs = [folder / f"{index}.log" for index in range(len(stage.commands))]
        self._known = not_started(RUNNING, "")
        self.processes: list[subprocess.Popen[bytes]] = []

    def start(self, root: Path, environment: dict[str, str]) -> None:
        for command, log in zip(self._stage.commands, self._logs, strict=True):
            with log.open("wb") as output:
                process = subprocess.Popen(
                    [str(self._figures) if word == FIGURES else word for word in command],
                    cwd=root,
                    env=environment | (self._stage.environment or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    preexec_fn=_end_with_the_parent,
                )
            self.processes.append(process)

    def wait(self, limit: float, progress: Callable[[Result], None]) -> str:
        told = self._began
        while None in (codes := [process.poll() for process in self.processes]):
            now = time.monotonic()
            if now >= self._began + limit:
                # Running out of time must not hide what has failed already.
                failed = any(codes) or any(map(_FAILURE.search, self._outputs()))
                return FAILED if failed else TIMED_OUT
            if now >= told + _PROGRESS_SECONDS:
                progress(self.result(RUNNING))
                told = now
            time.sleep(_POLL_SECONDS)
        return FAILED if any(codes) else PASSED

    def _outputs(self) -> list[str]:
        return [log.read_text("utf-8", "replace") for log in self._logs[: len(self.processes)]]

    def result(self, status: str) -> Result:
        # There may be no file yet, or half of one. The last whole one then stands.
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            self._known["figures"] = json.loads(self._figures.read_text())
        codes = [process.returncode for process in self.processes]
        parts = zip(codes, self._stage.commands, self._outputs(), strict=False)
        # The summary quotes the last line, so a command that failed comes last.
        logs = (
            f"$ {shlex.join(command)}\n{output[-_LOG_CHARACTERS:]}"
            for _, command, output in sorted(parts, key=lambda part: bool(part[0]))
        )
        seconds = round(time.monotonic() - self._began, 1)
        found = {"status": status, "seconds": seconds, "exit_codes": codes, "log": "\n".join(logs)}
        return self._known | found


def run_stage(
    stage: Stage,
    root: Path,
    environment: dict[str, str],
    limit: float,
    progress: Callable[[Result], None] = lambda result: None,
) -> Result:
    """`progress` gets the result so far each second, and once more if this is interrupted."""
    if stage.skipped:
        return not_started(SKIPPED, stage.skipped)
    with tempfile.TemporaryDirectory() as folder:
        run, status = _Run(stage, Path(folder)), INTERRUPTED
        try:
            run.start(root, environment)
            status = run.wait(limit, progress)
        finally:
            for process in run.processes:
                _stop(process)
            if status == INTERRUPTED:
                progress(run.result(status))
        return run.result(status)
