"""Decides whether a run of the GPU report has passed, and says how to go on with what is left."""

from collections.abc import Collection

from stages import OUT_OF_TIME, PASSED, SKIPPED, Result, Stage
from step_stages import measured, unmeasured

# Without these the report shows nothing, so running out of time in them is no pass.
ESSENTIAL = ("build", "check")


def _good_enough(name: str, stage: Stage, result: Result, named: Collection[str]) -> bool:
    if result["status"] != OUT_OF_TIME:
        return result["status"] in (PASSED, SKIPPED)
    if name in ESSENTIAL or name in named:
        return False
    return not stage.workloads or bool(measured(result) & set(stage.workloads))


def _next_arguments(left: dict[str, Stage], results: dict[str, Result]) -> str:
    """They need no file of this run."""
    workloads = [
        workload
        for name, stage in left.items()
        if stage.workloads
        for workload in unmeasured(stage.workloads, results.get(name, {}))
    ]
    return " ".join(["--stages", *left, *(["--workloads", *workloads] if workloads else [])])


def judge(
    stages: dict[str, Stage], results: dict[str, Result], named: Collection[str], rehearsal: bool
) -> tuple[bool, list[str]]:
    """Whether `stages` have passed, and the lines that say so. Those in `named` had to finish."""
    statuses = {name: results.get(name, {}).get("status", "not run") for name in stages}
    left = {name: stages[name] for name in stages if statuses[name] not in (PASSED, SKIPPED)}
    if not left:
        return True, ["Passed."]
    passed = all(
        name in results and _good_enough(name, stage, results[name], named)
        for name, stage in left.items()
    )
    listed = ", ".join(f"{name} ({statuses[name]})" for name in left)
    arguments = "--rehearse " * rehearsal + _next_arguments(left, results)
    return passed, [
        f"{'Passed as far as it got. Unfinished' if passed else 'Not passed'}: {listed}.",
        "To go on, use --resume where this report is at hand, or on any machine:",
        f'  make gpu-report ARGS="{arguments}"',
    ]
