"""Measures what correlated noise adds to a private step, in time and in memory."""

import argparse
import functools
import gc
import statistics
from typing import Any

import torch
from measure import environment, interleaved_medians, peak_bytes
from methods import Setup, Step, non_private
from workloads import WORKLOADS

import fastdp
from fastdp.losses import token_cross_entropy


def _setup(name: str, device: str) -> Setup:
    workload = WORKLOADS[name]
    return Setup(
        workload.model(device), *workload.batch(device), workload.mixed_precision, 1.0, 1.0
    )


class Private:
    """A step on the whole batch, which a loader draws at the rate 1, in its two halves."""

    def __init__(self, setup: Setup, correlation: float) -> None:
        clipper, records = fastdp.Clipper(setup.model, 1.0), len(setup.inputs)
        self._optimizer = fastdp.DPOptimizer(
            setup.optimizer(), clipper, **setup.privacy(), noise_correlation=correlation
        )
        numbers: Any = range(records)
        loader = fastdp.PoissonLoader(numbers, sample_rate=1.0, steps=2**30, sampling_period=1)
        self._optimizer.account(loader, fastdp.Accountant())
        self._setup, self._draws = setup, iter(loader)

    def backward(self) -> None:
        next(self._draws)
        self._optimizer.zero_grad()
        setup = self._setup
        self._optimizer.clipper.backward(
            token_cross_entropy(setup.logits(setup.model), setup.labels)
        )

    def update(self) -> None:
        self._optimizer.step()


def _two_steps(name: str, device: str, correlation: float) -> None:
    private = Private(_setup(name, device), correlation)
    for _ in range(2):
        private.backward()
        private.update()


def measure(name: str, device: str, repeats: int) -> str:
    """Only the update differs, so that is timed alone, against the whole non-private step."""
    independent, correlated = (Private(_setup(name, device), value) for value in (0.0, 0.9))
    steps: dict[str, Step] = {"independent": independent.update, "correlated": correlated.update}
    times: dict[str, list[float]] = {kind: [] for kind in ("non-private", *steps)}
    baseline = non_private(_setup(name, device))
    for _ in range(repeats + 2):
        times["non-private"] += interleaved_medians({"": baseline}, device, 1, warm_up=0).values()
        for kind, private in zip(steps, (independent, correlated), strict=True):
            times[kind] += interleaved_medians(
                {"": steps[kind]}, device, 1, private.backward, 0
            ).values()
    whole, before, after = (statistics.median(seconds[2:]) for seconds in times.values())
    del independent, correlated, steps, private
    peaks = []
    for correlation in (0.0, 0.9):
        gc.collect()
        peaks.append(peak_bytes(functools.partial(_two_steps, name, device, correlation), device))
    return (
        f"| {name} | {1e3 * whole:,.0f} | {1e3 * before:.1f} | {1e3 * after:.1f} "
        f"| {(after - before) / whole:+.3f} | {peaks[1] - peaks[0]:+,} |"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["bert", "gpt_short"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=21)
    args = parser.parse_args(argv)
    print(environment(args.device))
    print(
        "| Workload | Non-private step, ms | `step()`, ms | Correlated, ms | Ratio | Peak bytes |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name in args.workloads:
        print(measure(name, args.device, args.repeats), flush=True)


if __name__ == "__main__":
    main()
