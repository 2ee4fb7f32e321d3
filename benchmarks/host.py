"""Times the Python that a GPU would wait for, as a ratio to that of the non-private step."""

import argparse
import contextlib
import copy
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from files import write_atomically
from host_workloads import HOST_WORKLOADS, LAYERS, ROWS, SAMPLES, HostWorkload, sizes
from measure import environment, interleaved_medians
from step_check import FP32_TOLERANCE, WrongStep, clipped_mean, distance, flat
from torch import nn

import fastdp
from fastdp.kernels import triton
from fastdp.kernels.tensor_cores import HALVES
from fastdp.kernels.triton import launch
from fastdp.ops import backends, formed, tensor_cores
from fastdp.ops._tuning.tuner import Tuner

CPU, LAUNCHERS, LAUNCHERS_BF16 = PATHS = ("cpu", "launchers", "launchers_bf16")
CLIPPINGS = ("flat", "per_layer")
ROW = "{:<8} {:<15} {:<9} {:>15} {:>6} {:>10}"


class _NoLaunch:
    """Stands for a compiled kernel."""

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return lambda *args, **options: None


@contextlib.contextmanager
def without_launches() -> Iterator[None]:
    """Takes CPU tensors along a GPU's path, up to the launch. The results are left unwritten."""
    kernel, tuner = _NoLaunch(), Tuner()
    patches: list[tuple[Any, str, Any]] = [
        (backends, "TUNED_DEVICES", ("cpu",)),
        (backends, "_PREFERENCE", {"cpu": ("triton", "torch")}),
        (backends, "tuner", tuner),
        # There are no results to check or time, so the first kernel that accepts a call wins.
        (tuner, "_tune", lambda name, device, kernels, args: next(iter(kernels))),
        (triton, "why_missing", lambda device_type: None),
        (launch, "device_function", lambda name: kernel),
        (tensor_cores, "serve", lambda tensor: tensor.dtype in HALVES),
        (formed, "rows_with_marks", lambda marked: None),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        backends.candidates.cache_clear()
        stack.callback(backends.candidates.cache_clear)
        # What is read from unwritten memory may be subnormal, which is slow on a CPU.
        torch.set_flush_denormal(True)
        stack.callback(torch.set_flush_denormal, False)
        yield


def _model(workload: HostWorkload, layers: int) -> nn.Module:
    torch.manual_seed(0)
    return workload.build(layers).train()


def check(workload: HostWorkload, layers: int) -> float:
    """The relative error of the third step's clipped sum, against autograd in float64."""
    model = _model(workload, layers)
    exact = copy.deepcopy(model).double()
    torch.manual_seed(1)
    losses = workload.losses(exact, SAMPLES, ROWS)
    trainable = [parameter for parameter in exact.parameters() if parameter.requires_grad]
    grads = [flat(torch.autograd.grad(loss, trainable, retain_graph=True)) for loss in losses]
    bound = sum(grad.norm().item() for grad in grads) / len(grads)
    clipper = fastdp.Clipper(model, bound)
    for extra in (2, 1, 0):
        model.zero_grad()
        torch.manual_seed(1)
        clipper.backward(workload.losses(model, SAMPLES + extra, ROWS + extra))
    found = flat(one.grad for one in model.parameters() if one.requires_grad) / len(grads)
    if not (error := distance(found, clipped_mean(grads, bound))) < FP32_TOLERANCE:
        raise WrongStep(f"fastdp is {error:.1e} away from the float64 loop")
    return error


def start(
    workload: HostWorkload, layers: int, clipping: str | None, changing: bool, lowered: bool
) -> Callable[[], None]:
    """Returns the step, which is non-private without `clipping`. All draw the same sizes."""
    model, series = _model(workload, layers), sizes(changing)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer: Any = torch.optim.SGD(trainable, lr=1e-3, fused=True)
    if clipping:
        clipper = fastdp.Clipper(model, 1.0, clipping=clipping)
        optimizer = fastdp.DPOptimizer(optimizer, clipper, 1.0, SAMPLES)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16) if lowered else contextlib.nullcontext():
            losses = workload.losses(model, *next(series))
        if clipping:
            clipper.backward(losses)
        else:
            losses.mean().backward()
        optimizer.step()

    return step


def measure(name: str, path: str, changing: bool, layers: int, repeats: int) -> dict[str, Any]:
    with contextlib.nullcontext() if path == CPU else without_launches():
        steps: dict[str, Any] = {
            clipping or "": start(
                HOST_WORKLOADS[name], layers, clipping, changing, path == LAUNCHERS_BF16
            )
            for clipping in (None, *CLIPPINGS)
        }
        seconds = interleaved_medians(steps, "cpu", repeats, warm_up=4, clock=time.process_time)
    row = {"workload": name, "path": path, "sizes": "changing" if changing else "fixed"}
    return row | {"seconds": seconds[""]} | {one: seconds[one] / seconds[""] for one in CLIPPINGS}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=HOST_WORKLOADS, default=HOST_WORKLOADS)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=PATHS)
    parser.add_argument("--layers", type=int, default=LAYERS)
    parser.add_argument("--repeats", type=int, default=61)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args(arguments)
    if min(options.layers, options.repeats) < 1:
        parser.error("--layers and --repeats must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")

    torch.set_num_threads(1)
    machine, rows = environment("cpu"), []
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    print(ROW.format("workload", "path", "sizes", "non-private, ms", *CLIPPINGS))
    for name in options.workloads:
        error = check(HOST_WORKLOADS[name], options.layers)
        for path, changing in itertools.product(options.paths, (False, True)):
            row = measure(name, path, changing, options.layers, options.repeats) | {"error": error}
            ratios = (f"{row[clipping]:.2f}" for clipping in CLIPPINGS)
            milliseconds = f"{row['seconds'] * 1e3:.1f}"
            print(ROW.format(name, path, row["sizes"], milliseconds, *ratios), flush=True)
            rows.append(row)
    if options.json:
        write_atomically(options.json, json.dumps({"environment": machine, "rows": rows}, indent=2))


if __name__ == "__main__":
    main()
