"""Checks that the phases of `fastdp.profile` add up to the step as timed without it."""

import argparse
import json
import math
import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from measure import environment
from methods import FASTDP, METHODS, Step
from step import BURST_SECONDS, setup_for
from workloads import CPU_WORKLOADS, WORKLOADS

import fastdp
from fastdp._engine.phases import PHASES
from fastdp.diagnostics.profiler.timeline import OUTSIDE

ALLOWED = 0.05


def _step_and_clipper(name: str, device: str) -> tuple[Step, fastdp.Clipper]:
    """The very step that step.py times, and the clipper that it gave to its optimizer."""
    with mock.patch.object(fastdp, "DPOptimizer", wraps=fastdp.DPOptimizer) as made:
        step = METHODS[FASTDP](setup_for(name, device))
    return step, made.call_args.args[1]


def _mean_seconds(step: Step, count: int, device: str) -> float:
    def now() -> float:
        if device.startswith("cuda"):
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(count):
        step()
    return (now() - start) / count


def measure(name: str, device: str, repeats: int) -> dict[str, Any]:
    """Bursts with and without the profiler take turns. The pair of median ratio is reported."""
    step, clipper = _step_and_clipper(name, device)
    _mean_seconds(step, 2, device)
    count = math.ceil(BURST_SECONDS / _mean_seconds(step, 1, device))
    pairs = []
    for _ in range(repeats):
        seconds = _mean_seconds(step, count, device)
        with fastdp.profile(clipper, warm_up=0) as profile:
            _mean_seconds(step, count, device)
        found = profile.to_dict()
        pairs.append((found["step_seconds"] / seconds, seconds, found["phases"]))
    middle = statistics.median_low(ratio for ratio, _, _ in pairs)
    ratio, seconds, phases = next(pair for pair in pairs if pair[0] == middle)
    return {"workload": name, "seconds": seconds, "phases": phases, "difference": ratio - 1}


def _line(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=CPU_WORKLOADS)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    report: dict[str, Any] = {"environment": environment(options.device), "rows": []}
    print(", ".join(f"{key} {value}" for key, value in report["environment"].items()) + "\n")
    _line("Workload", "Step, ms", "Sum of phases, ms", "Difference", f"In `{OUTSIDE}`")
    print("|---|--:|--:|--:|--:|")
    for name in options.workloads:
        row = measure(name, options.device, options.repeats)
        report["rows"].append(row)
        total = sum(row["phases"].values())
        named = sum(row["phases"].get(phase, 0) for phase in PHASES)
        milliseconds = (f"{seconds * 1e3:.3f}" for seconds in (row["seconds"], total))
        _line(name, *milliseconds, f"{row['difference']:+.1%}", f"{1 - named / total:.1%}")
        if options.json:
            options.json.write_text(json.dumps(report, indent=2))
    if missed := [row["workload"] for row in report["rows"] if abs(row["difference"]) > ALLOWED]:
        raise SystemExit(f"More than {ALLOWED:.0%} apart: {', '.join(missed)}")


if __name__ == "__main__":
    main()
