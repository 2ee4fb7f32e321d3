"""Time and peak memory of a private training step, as ratios to the non-private step."""

import argparse
import concurrent.futures
import json
import math
import multiprocessing
import statistics
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import plots
import torch
from measure import environment, interleaved_medians, peak_bytes
from methods import BASELINE, FASTDP, FUSED, METHODS, Setup, Step, mean_loss
from torch import Tensor
from workloads import CPU_WORKLOADS, WORKLOADS

from fastdp.ops import backends

# Opacus's hooks raise this on every model whose input needs no gradient.
warnings.filterwarnings("ignore", "Full backward hook is firing")

PEERS = [method for method in METHODS if method not in (BASELINE, FASTDP, FUSED)]
CHECKED_SAMPLES, PEER_REPEATS = 4, 3
# Short steps are timed in bursts of about this many seconds, as a training loop runs them.
BURST_SECONDS = 0.05


def setup_for(name: str, device: str) -> Setup:
    workload = WORKLOADS[name]
    return Setup(
        workload.model(device), *workload.batch(device), workload.mixed_precision, 1.0, 1.0
    )


def _flat(tensors: Iterable[Tensor | None]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors if tensor is not None])


def errors_of(name: str, device: str, methods: list[str]) -> dict[str, float]:
    """The relative error of a noiseless step against float64 autograd, one sample at a time."""
    workload = WORKLOADS[name]
    inputs, labels = (part[:CHECKED_SAMPLES] for part in workload.batch(device))
    truth = workload.model(device).double()
    trainable = [parameter for parameter in truth.parameters() if parameter.requires_grad]
    grads = []
    for x, label in zip(inputs, labels, strict=True):
        loss = mean_loss(truth(x[None].double() if x.is_floating_point() else x[None]), label[None])
        grads.append(_flat(torch.autograd.grad(loss, trainable)))
    norms = torch.stack([grad.norm() for grad in grads])
    bound = norms.mean().item()
    expected = (bound / norms).clamp(max=1) @ torch.stack(grads) / len(grads)
    del truth, trainable, grads
    errors = {}
    for method in methods:
        model = workload.model(device)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            METHODS[method](Setup(model, inputs, labels, False, bound, 0.0))()
        found = _flat(parameter.grad for parameter in model.parameters())
        errors[method] = ((found - expected).norm() / expected.norm()).item()
    return errors


def _runnable(name: str, device: str, methods: list[str]) -> dict[str, Step]:
    steps = {}
    for method in methods:
        try:
            step = METHODS[method](setup_for(name, device))
            step()
            if method not in PEERS:
                step()
        except (ImportError, RuntimeError, ValueError) as error:
            if method not in PEERS:
                raise
            print(f"{name}: {method} is left out ({str(error).splitlines()[0][:60]})")
        else:
            steps[method] = step
    return steps


def step_seconds(steps: dict[str, Step], device: str, repeats: int) -> dict[str, float]:
    rough = interleaved_medians(dict(steps), device, repeats=1, warm_up=0)
    counts = {method: math.ceil(BURST_SECONDS / seconds) for method, seconds in rough.items()}

    def burst(method: str) -> Step:
        def run() -> None:
            for _ in range(counts[method]):
                steps[method]()

        return run

    medians = interleaved_medians({m: burst(m) for m in steps}, device, repeats, warm_up=0)
    return {method: medians[method] / counts[method] for method in steps}


def _train_briefly(name: str, device: str, method: str) -> int:
    def train() -> None:
        step = METHODS[method](setup_for(name, device))
        step()
        step()

    return peak_bytes(train, device)


def peak_in_own_process(name: str, device: str, method: str) -> int:
    """Over building the model and two steps, so fastdp's first-step probe is included."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_train_briefly, name, device, method).result()


def measure(
    name: str, device: str, peers: list[str], repeats: int, memory: bool
) -> list[dict[str, Any]]:
    workload = WORKLOADS[name]
    own = [FASTDP, FUSED] if workload.classes == workload.vocabulary else [FASTDP]
    errors = errors_of(name, device, own)
    for method, error in errors.items():
        # A deep fp32 network differs from float64 by this much where a ReLU's input is near zero.
        if not error < 1e-2:
            raise SystemExit(f"{name}: {method} is {error:.1e} away from the float64 loop")
    # Slow peers take fewer turns, beside a baseline of their own.
    timed = step_seconds(_runnable(name, device, [BASELINE, *own]), device, repeats)
    ratios = {method: seconds / timed[BASELINE] for method, seconds in timed.items()}
    if steps := _runnable(name, device, peers):
        steps |= _runnable(name, device, [BASELINE])
        turns = repeats if timed[BASELINE] < BURST_SECONDS / 10 else min(repeats, PEER_REPEATS)
        others = step_seconds(steps, device, turns)
        ratios |= {method: seconds / others[BASELINE] for method, seconds in others.items()}
        timed = others | timed
    del steps
    torch.cuda.empty_cache()
    rows: list[dict[str, Any]] = []
    for method in (method for method in METHODS if method in timed):
        row = {"workload": name, "method": method, "seconds": timed[method]}
        row["time_ratio"] = ratios[method]
        rows.append(row)
        if method in errors:
            row["error"] = errors[method]
        if memory:
            row["peak_bytes"] = peak_in_own_process(name, device, method)
            row["memory_ratio"] = rows[-1]["peak_bytes"] / rows[0]["peak_bytes"]
    return rows


def print_rows(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        line = f"{row['workload']:<9} {row['method']:<13} {row['seconds'] * 1e3:>10.3f}"
        line += f" {row['time_ratio']:>7.2f}"
        if "peak_bytes" in row:
            line += f" {row['peak_bytes'] / 2**20:>10.2f} {row['memory_ratio']:>7.2f}"
        print(line + (f"  error {row['error']:.0e}" if "error" in row else ""), flush=True)


def plot(file: Path, report: dict[str, Any]) -> None:
    panels: dict[str, plots.Ratios] = {}
    for row in report["rows"]:
        for title, key in (("Time", "time_ratio"), ("Peak memory", "memory_ratio")):
            if key in row and row["method"] != BASELINE:
                panel = panels.setdefault(f"{title} ÷ non-private", {})
                panel.setdefault(row["workload"], {})[row["method"]] = row[key]
    plots.draw(file, panels, ", ".join(f"{k} {v}" for k, v in report["environment"].items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(CPU_WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--no-memory", dest="memory", action="store_false")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--plot", type=Path, help="also draw them to this image")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    report: dict[str, Any] = {"environment": environment(options.device), "rows": []}
    print(", ".join(f"{key} {value}" for key, value in report["environment"].items()))
    heading = f"{'workload':<9} {'method':<13} {'ms':>10} {'ratio':>7}"
    print(heading + (f" {'peak MiB':>10} {'ratio':>7}" if options.memory else ""))
    for name in options.workloads:
        rows = measure(name, options.device, options.peers, options.repeats, options.memory)
        print_rows(rows)
        report["rows"] += rows
        report["backends"] = dict(backends.last_used)
        if options.json:
            options.json.write_text(json.dumps(report, indent=2))
    if options.plot:
        plot(options.plot, report)
    own = [row for row in report["rows"] if row["method"] == FASTDP and row["workload"] != "tiny"]
    if own:
        mean = statistics.geometric_mean(row["time_ratio"] for row in own)
        print(f"fastdp's geometric mean, without tiny: {mean:.3f}")
    print("fastdp's backends:", ", ".join(sorted(set(backends.last_used.values()))))


if __name__ == "__main__":
    main()
