"""Time and peak memory of a private training step, as ratios to the non-private step."""

import argparse
import concurrent.futures
import gc
import importlib.util
import json
import math
import multiprocessing
import statistics
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import plots
import ragged_step
import step_table
import torch
from files import write_atomically
from measure import environment, host_and_device_seconds, interleaved_medians, peak_bytes
from methods import BASELINE, FASTDP, FUSED, METHODS, Setup, Step
from ragged_workloads import RAGGED_WORKLOADS
from shared_state import SharedState
from step_check import check
from workloads import CPU_WORKLOADS, WORKLOADS

from fastdp.ops import backends

# Opacus's hooks raise this on every model whose input needs no gradient.
warnings.filterwarnings("ignore", "Full backward hook is firing")

PEERS = [method for method in METHODS if method not in (BASELINE, FASTDP, FUSED)]
PEER_REPEATS = HOST_REPEATS = 3
# Short steps are timed in bursts of about this many seconds, as a training loop runs them.
BURST_SECONDS = 0.05


def setup_for(name: str, device: str) -> Setup:
    workload = WORKLOADS[name]
    return Setup(
        workload.model(device), *workload.batch(device), workload.mixed_precision, 1.0, 1.0
    )


class Contest:
    """Sets one workload up for each method. Each has a model and an optimizer of its own."""

    def __init__(self, name: str, device: str, memory: bool) -> None:
        self.name, self.device, self.memory = name, device, memory

    def start(self, method: str) -> Step:
        """The method's step, past its first calls."""
        return _warmed(method, setup_for(self.name, self.device))

    def clear(self) -> None:
        """Runs untimed between two methods' turns."""

    def split_times(self, steps: dict[str, Step]) -> dict[str, dict[str, float]]:
        return {method: {} for method in steps}

    def peak(self, method: str) -> int:
        return peak_in_own_process(self.name, self.device, method)


class GpuContest(Contest):
    """The model is built once, and the methods share its weights and AdamW's moments.

    So timing them in turns needs no more memory than the largest of them does alone.
    """

    def __init__(self, name: str, device: str, memory: bool) -> None:
        super().__init__(name, device, memory)
        setup = setup_for(name, device)
        self._shared = SharedState(setup.model)
        self._setup = setup._replace(shared=self._shared)
        self._peaks: dict[str, int] = {}
        # The moments come into being now, so that they are counted alike for every method.
        METHODS[BASELINE](self._setup._replace(model=self._shared.twin()))()

    def start(self, method: str) -> Step:
        self.clear()
        gc.collect()
        setup = self._setup._replace(model=self._shared.twin())
        if not self.memory:
            return _warmed(method, setup)
        made: list[Step] = []
        own = peak_bytes(lambda: made.append(_warmed(method, setup, 2)), self.device)
        batch = setup.inputs.nbytes + setup.labels.nbytes
        self._peaks.setdefault(method, own + batch + self._shared.bytes_used_by(setup.model))
        return made[0]

    def clear(self) -> None:
        self._shared.drop_gradients()

    def split_times(self, steps: dict[str, Step]) -> dict[str, dict[str, float]]:
        turns: dict[str, list[tuple[float, float]]] = {method: [] for method in steps}
        for _ in range(HOST_REPEATS):
            for method, step in steps.items():
                self.clear()
                turns[method].append(host_and_device_seconds(step, self.device))
        return {
            method: {
                "host_seconds": statistics.median(host for host, _ in pairs),
                "device_seconds": statistics.median(device for _, device in pairs),
            }
            for method, pairs in turns.items()
        }

    def peak(self, method: str) -> int:
        return self._peaks[method]


def _warmed(method: str, setup: Setup, calls: int | None = None) -> Step:
    step = METHODS[method](setup)
    for _ in range(calls or (1 if method in PEERS else 2)):
        step()
    return step


def _runnable(contest: Contest, methods: list[str]) -> dict[str, Step]:
    steps = {}
    for method in methods:
        try:
            steps[method] = contest.start(method)
        except (ImportError, RuntimeError, ValueError) as error:
            if method not in PEERS:
                raise
            print(f"{contest.name}: {method} is left out ({str(error).splitlines()[0][:60]})")
    return steps


def step_seconds(
    steps: dict[str, Step], device: str, repeats: int, before: Callable[[], None] | None = None
) -> dict[str, float]:
    rough = interleaved_medians(dict(steps), device, 1, before, warm_up=0)
    counts = {method: math.ceil(BURST_SECONDS / seconds) for method, seconds in rough.items()}

    def burst(method: str) -> Step:
        def run() -> None:
            for _ in range(counts[method]):
                steps[method]()

        return run

    medians = interleaved_medians({m: burst(m) for m in steps}, device, repeats, before, warm_up=0)
    return {method: medians[method] / counts[method] for method in steps}


def _train_briefly(name: str, device: str, method: str) -> int:
    return peak_bytes(lambda: _warmed(method, setup_for(name, device), 2), device)


def peak_in_own_process(name: str, device: str, method: str) -> int:
    """Over building the model and two steps, so whatever the first one adds is included."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_train_briefly, name, device, method).result()


def _timings(contest: Contest, steps: dict[str, Step], repeats: int) -> dict[str, dict[str, float]]:
    timed = step_seconds(steps, contest.device, repeats, contest.clear)
    split = contest.split_times(steps)
    return {
        method: {"seconds": seconds, "time_ratio": seconds / timed[BASELINE], **split[method]}
        for method, seconds in timed.items()
    }


def _release_memory() -> None:
    # A clipper and its model refer to each other.
    gc.collect()
    torch.cuda.empty_cache()


def measure(
    name: str, device: str, peers: list[str], repeats: int, memory: bool
) -> list[dict[str, Any]]:
    if name in ragged_step.WORKLOADS:
        return ragged_step.measure(name, device, repeats, memory)
    workload = WORKLOADS[name]
    own = [FASTDP, FUSED] if workload.classes == workload.vocabulary else [FASTDP]
    errors = check(workload, device, own)
    _release_memory()
    # A mixed-precision workload is a GPU's, also when a CPU rehearses it.
    for_gpu = device.startswith("cuda") or workload.mixed_precision
    contest = (GpuContest if for_gpu else Contest)(name, device, memory)
    timed = _timings(contest, _runnable(contest, [BASELINE, *own]), repeats)
    # Slow peers take fewer turns, beside a baseline of their own.
    if steps := _runnable(contest, peers):
        steps |= _runnable(contest, [BASELINE])
        quick = timed[BASELINE]["seconds"] < BURST_SECONDS / 10
        timed = _timings(contest, steps, repeats if quick else min(repeats, PEER_REPEATS)) | timed
    del steps
    rows: list[dict[str, Any]] = []
    for method in (method for method in METHODS if method in timed):
        rows.append({"workload": name, "method": method, **timed[method], **errors.get(method, {})})
        if memory:
            rows[-1]["peak_bytes"] = contest.peak(method)
            rows[-1]["memory_ratio"] = rows[-1]["peak_bytes"] / rows[0]["peak_bytes"]
    return rows


def _installed(peers: list[str]) -> list[str]:
    if importlib.util.find_spec("opacus") is not None:
        return peers
    if absent := [peer for peer in peers if peer.startswith("opacus")]:
        print(f"Left out, as Opacus is not installed: {', '.join(absent)}")
    return [peer for peer in peers if peer not in absent]


def plot(file: Path, report: dict[str, Any]) -> None:
    panels: dict[str, plots.Ratios] = {}
    for row in report["rows"]:
        for title, key in (("Time", "time_ratio"), ("Peak memory", "memory_ratio")):
            if key in row and row["method"] != BASELINE:
                panel = panels.setdefault(f"{title} ÷ non-private", {})
                panel.setdefault(row["workload"], {})[row["method"]] = row[key]
    plots.draw(file, panels, ", ".join(f"{k} {v}" for k, v in report["environment"].items()))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    names, usual = [*WORKLOADS, *ragged_step.WORKLOADS], [*CPU_WORKLOADS, *RAGGED_WORKLOADS]
    parser.add_argument("--workloads", nargs="+", choices=names, default=usual)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--no-memory", dest="memory", action="store_false")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--plot", type=Path, help="also draw them to this image")
    options = parser.parse_args(arguments)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")

    report: dict[str, Any] = {"environment": environment(options.device), "rows": [], "failed": {}}
    print(", ".join(f"{key} {value}" for key, value in report["environment"].items()))
    peers = _installed(options.peers)
    for name in options.workloads:
        try:
            rows = measure(name, options.device, peers, options.repeats, options.memory)
        except Exception as error:
            traceback.print_exc()
            report["failed"][name] = f"{type(error).__name__}: {error}".splitlines()[0]
            print(f"FAILED {name}: {report['failed'][name]}", flush=True)
        else:
            heading, *lines = step_table.lines(rows)
            print(*([] if report["rows"] else [heading]), *lines, sep="\n", flush=True)
            report["rows"] += rows
        report["backends"] = dict(backends.last_used)
        if options.json:
            write_atomically(options.json, json.dumps(report, indent=2))
        if options.device.startswith("cuda"):
            # After an illegal access this raises, as nothing more can run in this process.
            torch.cuda.synchronize(options.device)
        _release_memory()
    if options.plot and report["rows"]:
        plot(options.plot, report)
    regular = WORKLOADS.keys() - {"tiny"}
    own = [row for row in report["rows"] if row["method"] == FASTDP and row["workload"] in regular]
    if own:
        mean = statistics.geometric_mean(row["time_ratio"] for row in own)
        print(f"fastdp's geometric mean, without tiny and the ragged workloads: {mean:.3f}")
    print("fastdp's backends:", ", ".join(sorted(set(backends.last_used.values()))))
    return 1 if report["failed"] else 0


if __name__ == "__main__":
    raise SystemExit(main())
