"""Parses the command line, and runs `info` or `check`."""

import argparse
import contextlib
import sys
from collections.abc import Sequence

import torch

from fastdp._cli import check, compilation, info
from fastdp._cli.calls import PRECISIONS
from fastdp._cli.messages import wrapped
from fastdp.errors import FastDPError
from fastdp.ops import backends

_KERNELS = tuple(backends.package("torch").KERNELS)


def _device(text: str) -> torch.device:
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if text == "cuda" else text) not in present:
        raise argparse.ArgumentTypeError(f"no device {text!r}; there is {', '.join(present)}")
    return torch.device(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fastdp", description="Inspects fastdp.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, what runs where, and what is missing")
    checker = commands.add_parser("check", help="test every kernel against float64")
    checker.add_argument("--device", type=_device, help="default: the GPU if there is one")
    for option, metavar, choices, purpose in (
        ("--backend", "NAME", backends.BACKENDS, "test only these"),
        ("--dtype", "NAME", tuple(PRECISIONS), "test only these"),
        ("--kernel", "NAME", _KERNELS, "test only these"),
        ("--compile", "ARCH", compilation.ARCHITECTURES, "run nothing, but compile Triton for"),
    ):
        explanation = f"{purpose}: {', '.join(choices)}"
        checker.add_argument(option, nargs="+", choices=choices, metavar=metavar, help=explanation)
    return parser


def _check(options: argparse.Namespace) -> bool:
    if options.compile:
        return compilation.report(options.compile)
    device = options.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kernels, precisions = options.kernel or _KERNELS, options.dtype or tuple(PRECISIONS)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        return check.report(device, options.backend or (), kernels, precisions)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0, or 1 if a check failed, or 2 if it could not be run."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if getattr(options, "compile", None) and any(
        (options.device, options.backend, options.dtype, options.kernel)
    ):
        parser.error("--compile takes every kernel and dtype, and goes with no other option")
    try:
        if options.command == "check":
            return 0 if _check(options) else 1
        print(info.report())
        return 0
    except (FastDPError, ValueError) as error:
        print(wrapped(f"error: {error}"), file=sys.stderr)
        return 2
