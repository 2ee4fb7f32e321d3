"""Times each kernel against PyTorch's compositions for the same job, and against its floor."""

import argparse
import functools
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import plots
import torch
from compositions import PLAIN
from floors import Rates, least_work, measure_rates
from measure import environment, interleaved_medians

from fastdp._cli import calls
from fastdp._cli.calls import Call
from fastdp.ops import backends
from fastdp.ops._tuning import comparison, miniature, synthetic

# Larger calls are checked on fewer samples: float64 copies of them would not fit.
CHECKED_ELEMENTS = 1 << 27
# Several times any L2 cache.
FLUSHED_BYTES = 256 << 20
ROW = "  {:<36} {:<23} {:>10} {:>8} {:>8} {:>8} {:>8}"
LEGEND = """\
Times are ratios, so below 1 is faster than:
  torch  the reference, a PyTorch composition that keeps the bound
  plain  what PyTorch does in the input's precision, which does not keep the bound
  best   the faster of those two
  floor  the larger of arithmetic over the GEMM rate and bytes over the copy rate"""


def _block(T: int, width: int) -> list[tuple[int, int, int]]:
    """T, d and p of the linear layers in one block of a transformer."""
    return [(T, d * width, p * width) for d, p in ((1, 3), (1, 1), (1, 4), (4, 1))]


def gpu_sweep(dtype: torch.dtype) -> list[Call]:
    """Layers of GPT-2, RoBERTa, ViT, Llama with LoRA, ResNet-50 and a depthwise network."""
    return [
        *calls.linear(dtype, 256, 1, 2048, 1000),
        *calls.linear(dtype, 128, 8, 768, 768),
        *calls.linear(dtype, 128, 128, 768, 3072),
        *calls.linear(dtype, 128, 197, 768, 768),
        *calls.linear(dtype, 16, 1024, 768, 3072),
        *calls.linear(dtype, 8, 1024, 768, 50_257),
        *calls.linear(dtype, 8, 2048, 2048, 16),
        *calls.segments(dtype, 16_384, 1, 768, 3072, 32),
        *calls.segments(dtype, 65_536, 1, 2048, 768, 128),
        *calls.grouped(dtype, 128, _block(128, 768) * 4),
        *calls.grouped(dtype, 128, _block(197, 768) * 2),
        *calls.grouped(dtype, 128, [(49, 512, 2048), (49, 2048, 512), (49, 4608, 512)] * 2),
        *calls.conv(dtype, (128, 3, 224, 224), 64, 7, stride=2, padding=3),
        *calls.conv(dtype, (128, 128, 28, 28), 128, 3, padding=1),
        *calls.conv(dtype, (128, 256, 14, 14), 1024, 1, channels_last=True),
        *calls.conv(dtype, (128, 512, 7, 7), 512, 3, padding=1, channels_last=True),
        *calls.conv(dtype, (128, 192, 28, 28), 192, 7, padding=3, groups=192),
        *calls.embedding(dtype, 16, 1024, 768, 50_257),
        *calls.row_norm(dtype, 128, 128, 768),
        *calls.row_norm(dtype, 8, 2048, 2048, centred=False),
        *calls.group_norm(dtype, 128, 256, 56 * 56, 32),
        *calls.group_norm(dtype, 128, 2048, 7 * 7, 32),
        *calls.parameters(dtype, 128, [768, 768, 2304, 3072] * 24),
        *calls.parameters(dtype, 16, [768 * 3072] * 8),
    ]


def cpu_sweep(dtype: torch.dtype) -> list[Call]:
    """Layers of the CPU workloads."""
    return [
        *calls.linear(dtype, 64, 1, 784, 256),
        *calls.linear(dtype, 16, 64, 512, 2048),
        *calls.linear(dtype, 4, 1024, 256, 1024),
        *calls.segments(dtype, 1024, 1, 256, 1024, 16),
        *calls.segments(dtype, 4096, 1, 256, 128, 64),
        *calls.grouped(dtype, 16, _block(64, 256)),
        *calls.conv(dtype, (256, 1, 28, 28), 16, 8, stride=2, padding=3),
        *calls.conv(dtype, (32, 64, 16, 16), 64, 3, padding=1),
        *calls.conv(dtype, (32, 256, 4, 4), 256, 3, padding=1),
        *calls.embedding(dtype, 8, 128, 512, 8192),
        *calls.row_norm(dtype, 16, 64, 512),
        *calls.group_norm(dtype, 32, 64, 32 * 32, 16),
        *calls.parameters(dtype, 32, [512] * 40 + [64 * 64 * 9] * 4),
    ]


def toy_sweep(dtype: torch.dtype) -> list[Call]:
    return [
        *calls.linear(dtype, 4, 5, 24, 17),
        *calls.segments(dtype, 12, 2, 24, 17, 3),
        *calls.grouped(dtype, 4, _block(5, 8)),
        *calls.conv(dtype, (4, 3, 6, 6), 4, 3),
        *calls.embedding(dtype, 4, 5, 8, 30),
        *calls.row_norm(dtype, 4, 5, 16),
        *calls.group_norm(dtype, 4, 4, 9, 2),
        *calls.parameters(dtype, 4, [7, 300]),
    ]


def problems(
    call: Call, runs: dict[str, Callable[..., Any]], device: torch.device
) -> dict[str, str]:
    """Why each backend that must not be timed is wrong."""
    form = miniature.within(call.kernel, call.args, CHECKED_ELEMENTS)
    compare = comparison.Comparison(call.kernel, synthetic.like(call.kernel, form, device))
    found = {}
    for backend, run in runs.items():
        try:
            if not (error := compare.error(compare.results(run))) <= 1:
                found[backend] = comparison.describe(error)
        except Exception as failure:
            found[backend] = f"it raised {type(failure).__name__}: {failure}"
    return found


def measure(
    call: Call, device: torch.device, rates: Rates, repeats: int, flush: Callable[[], object]
) -> list[dict[str, Any]]:
    args = synthetic.like(call.kernel, call.args, device)
    options = backends.candidates(call.kernel, device.type, backends.requested())
    ways = (kernel.accepting(backend, *args) for backend, kernel in options)
    runs = {label: kernel.run for way in ways for label, kernel in way.items()}
    wrong = problems(call, runs, device)
    timed = {name: run for name, run in runs.items() if name not in wrong or name == "torch"}
    if call.kernel in PLAIN:
        timed["plain"] = PLAIN[call.kernel]
    functions: dict[str, Callable[[], object]] = {
        name: functools.partial(run, *args) for name, run in timed.items()
    }
    seconds = interleaved_medians(functions, str(device), repeats, before=flush)
    flops, moved = least_work(call.kernel, args, functions["torch"]())
    floor = max(flops / rates.flops, moved / rates.bytes)
    bases = {"torch": seconds["torch"], "plain": seconds.get("plain"), "floor": floor}
    bases["best"] = min(seconds["torch"], seconds.get("plain", math.inf))
    rows = []
    for backend in runs:
        row: dict[str, Any] = {"kernel": call.kernel, "shape": call.shape, "backend": backend}
        if backend in wrong:
            row["problem"] = wrong[backend]
        else:
            row |= {"seconds": seconds[backend], "flops": flops, "bytes": moved}
            row |= {f"vs_{name}": base and seconds[backend] / base for name, base in bases.items()}
        rows.append(row)
    return rows


def print_row(row: dict[str, Any]) -> None:
    if "problem" in row:
        print(f"  {row['shape']:<36} {row['backend']} WRONG: {row['problem'][:200]}", flush=True)
        return
    ratios = (row[f"vs_{name}"] for name in ("torch", "plain", "best", "floor"))
    cells = ("-" if ratio is None else f"{ratio:.2f}" for ratio in ratios)
    microseconds = f"{row['seconds'] * 1e6:.1f}"
    print(ROW.format(row["shape"], row["backend"], microseconds, *cells), flush=True)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    kernels = list(backends.package("torch").KERNELS)
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=devices, default=devices[0])
    parser.add_argument("--dtype", choices=calls.PRECISIONS, help="default: bf16, or fp32 on a CPU")
    parser.add_argument("--kernels", nargs="+", choices=kernels, default=kernels, metavar="NAME")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--toy", action="store_true", help="tiny shapes, to test this script")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--plot", type=Path, help="also draw them to this image")
    options = parser.parse_args(arguments)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    device, on_gpu = torch.device(options.device), options.device == "cuda"
    precision = options.dtype or ("bf16" if on_gpu else "fp32")
    sweep = toy_sweep if options.toy else gpu_sweep if on_gpu else cpu_sweep
    flushed = torch.empty(1024 if options.toy else FLUSHED_BYTES, dtype=torch.uint8, device=device)
    rows: list[dict[str, Any]] = []
    with calls.using(precision) as dtype:
        rates = measure_rates(device, dtype, 64 if options.toy else 8192 if on_gpu else 1024)
        machine = {**environment(options.device), "dtype": precision}
        report = {
            "environment": machine,
            "toy": options.toy,
            "rates": rates._asdict(),
            "rows": rows,
        }
        print(", ".join(f"{key} {value}" for key, value in machine.items()))
        print(f"GEMM {rates.flops / 1e12:.3g} TFLOP/s, copy {rates.bytes / 1e9:.4g} GB/s")
        print(LEGEND, ROW.format("", "backend", "µs", "torch", "plain", "best", "floor"), sep="\n")
        for kernel in options.kernels:
            print(kernel)
            for call in (call for call in sweep(dtype) if call.kernel == kernel):
                try:
                    measured = measure(call, device, rates, options.repeats, flushed.zero_)
                except torch.OutOfMemoryError:
                    print(f"  {call.shape:<36} left out: it does not fit the device")
                    continue
                for row in measured:
                    print_row(row)
                rows += measured
                if options.json:
                    # Written as it goes, so that a run which is cut short keeps what it has.
                    options.json.write_text(json.dumps(report, indent=2))
    if options.plot:
        ratios: plots.Ratios = {}
        for row in rows:
            if "problem" not in row:
                case = ratios.setdefault(f"{row['kernel']} {row['shape']}", {})
                case[row["backend"]] = row["vs_best"]
        caption = ", ".join(f"{key} {value}" for key, value in machine.items())
        plots.draw(options.plot, {"Time ÷ the best PyTorch composition": ratios}, caption)
    return int(any("problem" in row for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
