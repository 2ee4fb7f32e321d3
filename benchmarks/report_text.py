"""The GPU report as text."""

from typing import Any

import step_table
from step_stages import failures


def _stage_lines(report: dict[str, Any]) -> list[str]:
    lines = [f"{'stage':<12} {'status':<11} {'seconds':>7}  last line"]
    for name in report["order"]:
        result = report["stages"].get(name, {"status": "not run", "seconds": 0, "log": ""})
        last = result["log"].strip().rpartition("\n")[2].strip()[:65]
        line = f"{name:<12} {result['status']:<11} {result['seconds']:>7.0f}  {last}"
        lines.append(line.rstrip())
    return lines


def _step_lines(report: dict[str, Any]) -> list[str]:
    results = [report["stages"][name] for name in report["order"] if name in report["stages"]]
    rows = [row for result in results for row in result.get("figures", {}).get("rows", [])]
    timings = [row for row in rows if "workload" in row]
    failed = [f"{name} failed: {why}" for one in results for name, why in failures(one).items()]
    return (step_table.lines(timings) if timings else []) + failed


def summary(report: dict[str, Any]) -> str:
    """The step timings, each stage's status, and the verdict."""
    parts = (_step_lines(report), _stage_lines(report), report["verdict"])
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def in_full(report: dict[str, Any]) -> str:
    title = (
        "A rehearsal on the CPU: its times mean nothing" if report["rehearsal"] else "GPU report"
    )
    logs = (f"== {name} ==\n{result['log'].rstrip()}" for name, result in report["stages"].items())
    return "\n\n".join([title, summary(report), *logs]) + "\n"
