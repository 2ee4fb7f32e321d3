"""Runs a stage of step timings, so that a crash loses one workload and a later run adds to it."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

from stages import FAILED, PASSED, Result, Stage, run_stage


def measured(result: Result) -> set[str]:
    return {row["workload"] for row in result.get("figures", {}).get("rows", [])}


def failures(result: Result) -> dict[str, str]:
    return result.get("figures", {}).get("failed", {})


def unmeasured(workloads: Iterable[str], result: Result) -> tuple[str, ...]:
    done = measured(result)
    return tuple(name for name in workloads if name not in done)


def _joined(earlier: Result, later: Result) -> Result:
    """What `later` has of a workload replaces what `earlier` has."""
    old, new = earlier.get("figures", {}), later.get("figures", {})
    redone = measured(later) | failures(later).keys()
    rows = [row for row in old.get("rows", []) if row["workload"] not in redone]
    failed = {name: why for name, why in failures(earlier).items() if name not in redone}
    figures = {"rows": rows + new.get("rows", []), "failed": failed | failures(later)}
    return later | {
        "figures": old | new | figures,
        "seconds": earlier.get("seconds", 0) + later["seconds"],
        "log": "\n".join(filter(None, [earlier.get("log"), later["log"]])),
    }


def run_workloads(
    stage: Stage,
    root: Path,
    environment: dict[str, str],
    limit: float,
    progress: Callable[[Result], None],
    earlier: Result,
) -> Result:
    """Times the stage's workloads in one process, and in a new one whenever that has died.

    Of `earlier`, the figures of other workloads are kept.
    """
    deadline, left = time.monotonic() + limit, list(stage.workloads)
    # An old figure must not pass for one of this run.
    old = earlier.get("figures", {})
    rows = [row for row in old.get("rows", []) if row["workload"] not in left]
    failed = {name: why for name, why in failures(earlier).items() if name not in left}
    whole: Result = {"figures": old | {"rows": rows, "failed": failed}}
    any_failed = False

    def tell(part: Result) -> None:
        progress(_joined(whole, part))

    while True:
        launch = stage._replace(commands=[[*stage.commands[0], *left]])
        part = run_stage(launch, root, environment, deadline - time.monotonic(), tell)
        whole = _joined(whole, part)
        any_failed |= part["status"] == FAILED
        tried = measured(part) | failures(part).keys()
        # It gives up of its own accord after a failure that breaks the device.
        gave_up = [name in failures(part) for name in left if name in tried][-1:] == [True]
        left = [name for name in left if name not in tried]
        if not left or part["status"] == PASSED or time.monotonic() >= deadline:
            break
        if not gave_up:
            why = f"its process ended with status {part['exit_codes'][0]}"
            whole["figures"]["failed"][left.pop(0)] = why
        if not left:
            break
    return whole | {"status": FAILED} if any_failed else whole
