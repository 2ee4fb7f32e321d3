"""Builds fastdp in place, then tests and times it on this machine's GPU. It works offline.

The stages share one time limit. Each has processes of its own, and the next runs even if it fails.
"""

import argparse
import functools
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import report_text
from files import write_atomically
from stages import FIGURES, OUT_OF_TIME, PASSED, TIMED_OUT, Result, Stage, run_stage
from step_stages import run_workloads, unmeasured
from verdict import judge

ROOT = Path(__file__).resolve().parent.parent
# A stage may take its weight's share of the time that is left for it and the stages after it.
WEIGHTS = {
    "build": 40,
    "check": 32,
    "transformers": 24,
    "steps": 12,
    "info": 2,
    "tests": 2,
    "kernels": 1,
    "sanitizer": 1,
    "training": 12,
}
STAGES = tuple(WEIGHTS)
TOTAL_SECONDS, LIMIT_SECONDS = 480, 450
# The part of the total that is kept for stopping the last stage and writing the report.
CLOSING_SHARE = 0.01
# The most important first: one model of each family, then their variants.
TRANSFORMERS = (
    *("gpt2_1024_padded", "bert_base", "llama_1b", "vit", "gpt2_128_padded", "llama_1b_lora"),
    *("gpt2_1024", "gpt2_128", "llama_1b_8192", "gpt2_large", "llama_1b_lora_8192"),
    "gpt2_large_128",
)
OTHER_MODELS = ("resnet50", "resnet", "cnn", "mlp", "tiny")
TRAINING = "tests/test_tensor_core_training.py"
_FIND_GPU = "import torch; print('%d%d' % torch.cuda.get_device_capability())"


def _python(*words: str) -> list[str]:
    return [sys.executable, *words]


def _lacking(*packages: str) -> str | None:
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return f"not installed: {', '.join(missing)}" if missing else None


def _sanitizer() -> Stage:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        return Stage([], "compute-sanitizer was not found")
    check = _python("-m", "fastdp", "check", "--dtype")
    memcheck = [program, "--error-exitcode", "1", "--tool", "memcheck"]
    # Only the CUDA C++ kernels place their own barriers.
    racecheck = [*memcheck[:-1], "racecheck", "--kernel-name", "kns=fastdp"]
    commands = [
        [*memcheck, *check, "bf16"],
        [*memcheck, *check, "fp32"],
        [*racecheck, *check, "fp32"],
    ]
    # Inside the caching allocator's large blocks, a stray access would go unseen.
    return Stage(commands, environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def _packages_of(workload: str) -> list[str]:
    if workload.startswith(("vit", "resnet")):
        return ["torchvision"]
    if workload in OTHER_MODELS:
        return []
    return ["transformers", "peft"] if "lora" in workload else ["transformers"]


def _timings(workloads: Sequence[str], *options: str) -> Stage:
    """Of the workloads whose packages are installed."""
    command = _python("benchmarks/step.py", *options, "--json", FIGURES, "--workloads")
    able = tuple(name for name in workloads if not _lacking(*_packages_of(name)))
    needed = dict.fromkeys(package for name in workloads for package in _packages_of(name))
    return Stage([command], None if able else _lacking(*needed), workloads=able)


def _checks(device: str, dtypes: Sequence[str], parts: int) -> Stage:
    script = _python("benchmarks/check_part.py")
    commands = [
        [*script, str(index), str(parts), "--device", device, "--dtype", dtype]
        for dtype in dtypes
        for index in range(parts)
    ]
    return Stage(commands, environment={"OMP_NUM_THREADS": "1"})


def plan(architecture: str | None) -> dict[str, Stage]:
    """The stages for a GPU such as "90", or for the rehearsal on a CPU if that is None."""
    device = ("--device", "cuda" if architecture else "cpu")
    tests = _python("-m", "pytest", "-p", "gpu_tests", "-q", "-rfEs", "--tb=short")
    tests.append("--continue-on-collection-errors")
    kernels = _python("benchmarks/kernels.py", *device, "--json", FIGURES)
    info = Stage([_python("-m", "fastdp", "info")])
    if architecture is None:
        return {
            "build": Stage([], "a rehearsal leaves the extension as it is"),
            "check": _checks("cpu", ["bf16"], 1),
            "transformers": _timings(["toy_gpt2"], *device, "--repeats", "1", "--peers"),
            "steps": _timings(["tiny"], *device, "--repeats", "1", "--no-memory", "--peers"),
            "info": info,
            "tests": Stage([[*tests, "tests/ops/test_backends.py"]], _lacking("pytest")),
            "kernels": Stage([[*kernels, "--toy", "--repeats", "1"]]),
            "sanitizer": Stage([], "it needs a GPU"),
            "training": Stage([], f"without a GPU, pytest runs {TRAINING} in the interpreter"),
        }
    # Most of the time of the checks and the tests goes to compiling, on one core each.
    cores = os.cpu_count() or 1
    workers = [] if _lacking("xdist") else ["-n", str(min(cores, 12))]
    threads = {"OMP_NUM_THREADS": "2"}
    return {
        "build": Stage(
            [_python("setup.py", "build_ext", "--inplace")],
            _lacking("setuptools", "pybind11"),
            {"FASTDP_CUDA_ARCHS": os.environ.get("FASTDP_CUDA_ARCHS") or architecture},
        ),
        "check": _checks("cuda", ["bf16", "fp16", "fp32", "tf32"], min(max(cores // 4, 1), 4)),
        "transformers": _timings(
            TRANSFORMERS, *device, "--repeats", "5", "--peers", "opacus-ghost"
        ),
        "steps": _timings(OTHER_MODELS, *device, "--repeats", "10"),
        "info": info,
        "tests": Stage([[*tests, *workers, "--ignore", TRAINING]], _lacking("pytest"), threads),
        "kernels": Stage([kernels]),
        "sanitizer": _sanitizer(),
        "training": Stage([[*tests, *workers, TRAINING]], _lacking("pytest"), threads),
    }


def _environment(rehearse: bool) -> dict[str, str]:
    """The checkout is used whether or not it is installed, with its own choice of backend."""
    unset = ("FASTDP_BACKEND", "TRITON_INTERPRET")
    environment = {key: value for key, value in os.environ.items() if key not in unset}
    paths = [ROOT, ROOT / "benchmarks", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    if rehearse:
        # On a busy machine, waiting for threads takes longer than toy sizes do.
        environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return environment


def save(report: dict[str, Any], paths: list[Path]) -> None:
    figures, table = json.dumps(report, indent=2), report_text.in_full(report)
    for path in paths:
        write_atomically(path, figures)
        write_atomically(path.with_suffix(".txt"), table)


def _earlier_stages(paths: list[Path]) -> dict[str, Any]:
    for path in filter(Path.exists, paths):
        try:
            return dict(json.loads(path.read_text())["stages"])
        except (ValueError, KeyError, TypeError):
            print(f"{path} is not a report, so a new one is started", file=sys.stderr)
    return {}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--stages", nargs="+", choices=STAGES, help="run only these, and keep the others' results"
    )
    parser.add_argument(
        "--workloads", nargs="+", metavar="NAME", help="of the step timings, take only these"
    )
    parser.add_argument("--resume", action="store_true", help="leave out what has passed")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at toy sizes")
    parser.add_argument("--total", type=float, default=TOTAL_SECONDS, help="seconds for the run")
    parser.add_argument("--limit", type=float, default=LIMIT_SECONDS, help="seconds for each stage")
    parser.add_argument("--out", type=Path, help="default: reports/, and $OUT if that is set")
    return parser


def _architecture(parser: argparse.ArgumentParser, limit: float) -> str:
    """Asks in another process, so that this one holds no memory on the GPU."""
    try:
        command = _python("-c", _FIND_GPU)
        found = subprocess.run(command, capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        parser.error("the time of --total ran out before torch had found a GPU")
    if found.returncode:
        parser.error(f"{sys.executable} has no torch that sees a GPU; try --rehearse")
    return found.stdout.split()[-1]


def _paths(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Path]:
    # $OUT may be emptied between runs, so the copy in reports/ is what a later run resumes.
    defaults = [*map(Path, filter(None, [os.environ.get("OUT")])), ROOT / "reports"]
    file_name = "gpu-rehearsal.json" if options.rehearse else "gpu-report.json"
    paths = [folder / file_name for folder in ([options.out] if options.out else defaults)]
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"the report cannot go to {path.parent}: {error.strerror}")
    return paths


def _to_run(
    stages: dict[str, Stage], options: argparse.Namespace, results: dict[str, Result]
) -> dict[str, Stage]:
    chosen = {}
    for name in STAGES:
        stage, earlier = stages[name], results.get(name, {}) if options.resume else {}
        done = earlier.get("status") == PASSED
        if stage.workloads:
            wanted = (one for one in stage.workloads if one in (options.workloads or [one]))
            stage = stage._replace(workloads=unmeasured(wanted, earlier))
            done = not stage.workloads
        # Whatever a report says, this machine may lack the extension. Rebuilding is incremental.
        if name == "build" or (name in (options.stages or STAGES) and not done):
            chosen[name] = stage
    return chosen


def share(name: str, stages: dict[str, Stage], seconds_left: float) -> float:
    """The seconds that a stage may take. What it leaves goes to the stages after it."""
    names = list(stages)
    later = [one for one in names[names.index(name) + 1 :] if not stages[one].skipped]
    return seconds_left * WEIGHTS[name] / sum(WEIGHTS[one] for one in (name, *later))


def main(arguments: Sequence[str] | None = None) -> int:
    began, parser = time.monotonic(), _parser()
    options = parser.parse_args(arguments)
    for option in ("total", "limit"):
        if not 0 < getattr(options, option) < float("inf"):
            parser.error(f"--{option} must be a number of seconds above zero")
    deadline = began + options.total * (1 - CLOSING_SHARE)
    planned = plan(None if options.rehearse else _architecture(parser, options.total))
    known = [workload for name in options.stages or STAGES for workload in planned[name].workloads]
    if unknown := [name for name in options.workloads or () if name not in known]:
        parser.error(f"--workloads: no {unknown[0]} among {', '.join(known) or 'these stages'}")

    environment, paths = _environment(options.rehearse), _paths(parser, options)
    adding = options.resume or options.stages or options.workloads
    results = _earlier_stages(paths) if adding else {}
    stages = _to_run(planned, options, results)
    report = {"rehearsal": options.rehearse, "order": STAGES, "stages": results}
    own: dict[str, Result] = {}

    def record(name: str, result: Result) -> None:
        results[name] = own[name] = result
        report["passed"], report["verdict"] = judge(
            stages, own, options.stages or (), options.rehearse
        )
        save(report, paths)

    for name, stage in stages.items():
        print(f"{name} ...", end=" ", flush=True)
        allowed = share(name, stages, deadline - time.monotonic())
        limit, progress = min(allowed, options.limit), functools.partial(record, name)
        if stage.workloads:
            result = run_workloads(stage, ROOT, environment, limit, progress, results.get(name, {}))
        else:
            result = run_stage(stage, ROOT, environment, limit, progress)
        if result["status"] == TIMED_OUT and allowed < options.limit:
            result["status"] = OUT_OF_TIME
        record(name, result)
        print(result["status"], flush=True)
    print(f"\n{report_text.summary(report)}\n")
    print(f"Written: {paths[0]} and {paths[0].with_suffix('.txt').name}")
    return 0 if report["passed"] else 1


def stop_in_order() -> None:
    """On SIGTERM, a stage's processes are stopped with their children and the report is written."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))


if __name__ == "__main__":
    stop_in_order()
    raise SystemExit(main())
