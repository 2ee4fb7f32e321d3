"""Runs a stage's commands under a time limit, and records what happened."""

import contextlib
import datetime
import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

# Stands, in a command, for the file that it writes its figures to.
FIGURES = "{figures}"
_LOG_CHARACTERS = 200_000


class Stage(NamedTuple):
    """The commands run side by side. `skipped` says why they should not run at all."""

    commands: list[list[str]]
    skipped: str | None = None
    environment: dict[str, str] | None = None


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its children, such as compilers and test workers."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _status(processes: list[subprocess.Popen[bytes]], deadline: float) -> str:
    try:
        codes = [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
    except subprocess.TimeoutExpired:
        return "timed out"
    return "failed" if any(codes) else "passed"


def run_stage(
    stage: Stage, root: Path, environment: dict[str, str], limit: float
) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    if stage.skipped:
        return {"status": "skipped", "started": now, "seconds": 0.0, "log": stage.skipped}
    started, processes = time.monotonic(), []
    with tempfile.TemporaryDirectory() as folder:
        figures = Path(folder, "figures.json")
        logs = [Path(folder, f"{index}.log") for index in range(len(stage.commands))]
        with contextlib.ExitStack() as running:
            for command, log in zip(stage.commands, logs, strict=True):
                process = subprocess.Popen(
                    [str(figures) if word == FIGURES else word for word in command],
                    cwd=root,
                    env=environment | (stage.environment or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=running.enter_context(log.open("wb")),
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                running.callback(_stop, process)
                processes.append(process)
            status = _status(processes, started + limit)
        outputs = (log.read_text(errors="replace")[-_LOG_CHARACTERS:] for log in logs)
        pairs = zip(stage.commands, outputs, strict=True)
        result = {
            "status": status,
            "started": now,
            "seconds": round(time.monotonic() - started, 1),
            "exit_codes": [process.returncode for process in processes],
            "log": "\n".join(f"$ {shlex.join(command)}\n{output}" for command, output in pairs),
        }
        # A command that was stopped may have left no file, or half of one.
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            result["figures"] = json.loads(figures.read_text())
    return result
