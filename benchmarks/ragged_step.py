"""Checks and times the steps of `ragged_workloads`, on a CPU with one thread in process time."""

import contextlib
import copy
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from measure import interleaved_medians, peak_bytes
from methods import BASELINE, FASTDP, Step
from ragged_workloads import RAGGED_WORKLOADS, SCALED_USERS, RaggedWorkload
from step_check import CHECKED_SAMPLES, FP32_TOLERANCE, WrongStep, clipped_mean, distance, flat
from torch import nn

import fastdp

WORKLOADS = RAGGED_WORKLOADS | SCALED_USERS


def _model(workload: RaggedWorkload, device: str) -> nn.Module:
    torch.manual_seed(0)
    return workload.build().to(device)


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(1)


def _start(workload: RaggedWorkload, device: str, method: str) -> Step:
    """The method's step, after two of them. Each method draws the same series of batches."""
    model, generator = _model(workload, device), _generator()
    optimizer: Any = torch.optim.SGD(model.parameters(), lr=1e-3)
    if method == FASTDP:
        optimizer = fastdp.DPOptimizer(optimizer, fastdp.Clipper(model, 1.0), 1.0, 16)

    def step() -> None:
        optimizer.zero_grad()
        losses, owners = workload.losses(model, generator)
        if method == FASTDP:
            optimizer.clipper.backward(losses, owners=owners)
        else:
            losses.mean().backward()
        optimizer.step()

    step()
    step()
    return step


def check(workload: RaggedWorkload, device: str) -> float:
    """The relative error of a few samples' clipped sum, against autograd in float64."""
    model = _model(workload, device)
    exact: Any = copy.deepcopy(model).double()
    if hasattr(getattr(exact, "model", None), "set_experts_implementation"):
        exact.model.set_experts_implementation("eager")  # The grouped product has no float64.
    losses, parameters = workload.losses(exact, _generator()).each, list(exact.parameters())
    grads = [
        flat(torch.autograd.grad(loss, parameters, retain_graph=True))
        for loss in losses[:CHECKED_SAMPLES]
    ]
    bound = sum(grad.norm().item() for grad in grads) / len(grads)
    clipper = fastdp.Clipper(model, bound)
    losses, owners = workload.losses(model, _generator())
    clipper.backward(losses, torch.arange(len(losses)) < CHECKED_SAMPLES, owners=owners)
    found = flat(parameter.grad for parameter in model.parameters()) / len(grads)
    if not (error := distance(found, clipped_mean(grads, bound))) < FP32_TOLERANCE:
        raise WrongStep(f"fastdp is {error:.1e} away from the float64 loop")
    return error


@contextlib.contextmanager
def _clock(device: str) -> Iterator[Callable[[], float]]:
    if device != "cpu":
        yield time.perf_counter
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield time.process_time
    finally:
        torch.set_num_threads(threads)


def measure(name: str, device: str, repeats: int, memory: bool) -> list[dict[str, Any]]:
    """The rows of `step.measure`, for the non-private step and fastdp's."""
    workload = WORKLOADS[name]
    error = check(workload, device)
    with _clock(device) as clock:
        steps: dict[str, Any] = {one: _start(workload, device, one) for one in (BASELINE, FASTDP)}
        timed = interleaved_medians(steps, device, repeats, clock=clock)
    del steps
    rows: list[dict[str, Any]] = []
    for method, seconds in timed.items():
        row = {"workload": name, "method": method, "seconds": seconds}
        rows.append(row | {"time_ratio": seconds / timed[BASELINE]})
        if memory:
            gc.collect()  # A clipper and its model refer to each other.
            peak = peak_bytes(lambda one=method: _start(workload, device, one), device)  # type: ignore[misc]
            rows[-1]["peak_bytes"] = peak
            rows[-1]["memory_ratio"] = peak / rows[0]["peak_bytes"]
    rows[-1]["error"] = error
    return rows
