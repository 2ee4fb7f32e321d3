"""Counts the arithmetic, bytes and launches of the one-pass step against the non-private step.

This is a count on meta tensors, not a measurement: nothing runs, and no GPU is needed.
"""

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from shaped_models import MODELS, Shaped
from tally import Tally, tallying
from torch import Tensor, nn

import fastdp
from fastdp._cli.calls import PRECISIONS, using

# The most that a private step in bf16 may take of each, over the non-private step.
LIMITS = {"flops": 1.17, "bytes": 1.35, "launches": 1.3}
ROW = "{:<20} {:>4} {:>7} {:>10} {:>6} {:>8}  {}"


def _losses(model: nn.Module, inputs: Tensor) -> Tensor:
    logits = model(inputs).flatten(0, -2)
    labels = torch.empty(len(logits), dtype=torch.int64, device="meta")
    return F.cross_entropy(logits, labels, reduction="none").view(len(inputs), -1).mean(1)


def _private_step(model: nn.Module, inputs: Tensor) -> tuple[Tally, Counter[str]]:
    clipper = fastdp.Clipper(model, max_grad_norm=1.0)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    sums = [torch.empty(parameter.numel(), device="meta") for parameter in trainable]
    with tallying() as tally:
        clipper.backward(_losses(model, inputs))
        tally.run_kernel("add_noise", inputs.device, sums, 1.0, 1.0, [0] * 8, 0, 0, 0.0)
    matrices = {name for name, parameter in model.named_parameters() if parameter.dim() > 1}
    return tally, Counter(entry.route for entry in clipper.plan if entry.parameter in matrices)


def count(shaped: Shaped, precision: str = "bf16") -> dict[str, Any]:
    """Forward and backward, and for the private step clipping and noise; not the update."""
    with using(precision) as dtype:
        with torch.device("meta"):
            model = shaped.build().to(dtype)
        input_dtype = torch.int64 if len(shaped.input_shape) == 2 else dtype
        inputs = torch.empty(shaped.input_shape, dtype=input_dtype, device="meta")
        with tallying() as plain:
            _losses(model, inputs).mean().backward()
        model.zero_grad()
        private, routes = _private_step(model, inputs)
    return {
        "input_shape": shaped.input_shape,
        "non_private": {name: getattr(plain, name) for name in LIMITS},
        "private": {name: getattr(private, name) for name in LIMITS},
        "ratios": {name: getattr(private, name) / getattr(plain, name) for name in LIMITS},
        "routes": dict(sorted(routes.items())),
        "kernel_flops": dict((+private.kernel_flops).most_common()),
    }


def print_row(name: str, row: dict[str, Any], kernels: int) -> None:
    flops, ratios = row["non_private"]["flops"], row["ratios"]
    cells = (f"{ratios['flops']:.3f}", f"{ratios['bytes']:.2f}", f"{ratios['launches']:.2f}")
    routes = ", ".join(f"{number} {route}" for route, number in row["routes"].items())
    print(
        ROW.format(name, row["input_shape"][0], f"{flops / 1e12:.1f}", *cells, routes), flush=True
    )
    for call, own in list(row["kernel_flops"].items())[:kernels]:
        print(f"    {own / flops:.3f}  {call}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtype", choices=PRECISIONS, default="bf16")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the N dearest")
    parser.add_argument("--json", type=Path, help="also write the counts to this file")
    options = parser.parse_args(arguments)
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")

    print(f"A count, not a measurement: {options.dtype}, through the Triton kernels.")
    print("TFLOP is of the non-private step. The next three are the private step's ratios to it.")
    print(ROW.format("model", "B", "TFLOP", "arithmetic", "bytes", "launches", "routes"))
    rows = {}
    for name in options.models:
        rows[name] = count(MODELS[name], options.dtype)
        print_row(name, rows[name], options.kernels)
    if options.json:
        report = {"kind": "count, not a measurement", "dtype": options.dtype, "models": rows}
        options.json.write_text(json.dumps(report, indent=2))
    over = [
        f"{name} takes {row['ratios'][quantity]:.3f} times the {quantity}, over {limit}"
        for name, row in rows.items()
        for quantity, limit in LIMITS.items()
        if options.dtype == "bf16" and row["ratios"][quantity] > limit
    ]
    print(*over, sep="\n", end="\n" * bool(over))
    return int(bool(over))


if __name__ == "__main__":
    raise SystemExit(main())
