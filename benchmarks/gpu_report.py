"""Builds fastdp in place, then tests and times it on this machine's GPU. It works offline.

Each stage is a process of its own with a time limit, and the next runs even if it fails.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stages import FIGURES, Stage, run_stage

ROOT = Path(__file__).resolve().parent.parent
STAGES = ("build", "info", "check", "tests", "sanitizer", "kernels", "steps", "transformers")
LIMIT_SECONDS = 450
FINE = ("passed", "skipped")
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


TRANSFORMERS = ("gpt2_128", "gpt2_1024", "bert_base", "vit", "llama_1b")


def plan(architecture: str | None) -> dict[str, Stage]:
    """The stages for a GPU such as "90", or for the rehearsal on a CPU if that is None."""
    device = ("--device", "cuda" if architecture else "cpu")
    check = _python("-m", "fastdp", "check", *device, "--dtype")
    tests = _python("-m", "pytest", "-p", "gpu_tests", "-q", "-rfEs", "--tb=short")
    tests.append("--continue-on-collection-errors")
    kernels = _python("benchmarks/kernels.py", *device, "--json", FIGURES)
    steps = _python("benchmarks/step.py", *device, "--json", FIGURES, "--workloads")
    info = Stage([_python("-m", "fastdp", "info")])
    if architecture is None:
        return {
            "build": Stage([], "a rehearsal leaves the extension as it is"),
            "info": info,
            "check": Stage([[*check, "bf16"]]),
            "tests": Stage([[*tests, "tests/ops/test_backends.py"]], _lacking("pytest")),
            "sanitizer": Stage([], "it needs a GPU"),
            "kernels": Stage([[*kernels, "--toy", "--repeats", "1"]]),
            "steps": Stage([[*steps, "tiny", "--repeats", "1", "--no-memory", "--peers"]]),
            "transformers": Stage([], "its models need a GPU"),
        }
    # Most of the time of the checks and the tests goes to compiling, on one core each.
    workers = [] if _lacking("xdist") else ["-n", str(min(os.cpu_count() or 1, 12))]
    resnets = [] if _lacking("torchvision") else ["resnet50", "resnet"]
    return {
        "build": Stage(
            [_python("setup.py", "build_ext", "--inplace")],
            _lacking("setuptools", "pybind11"),
            {"FASTDP_CUDA_ARCHS": os.environ.get("FASTDP_CUDA_ARCHS") or architecture},
        ),
        "info": info,
        "check": Stage([[*check, dtype] for dtype in ("bf16", "fp16", "fp32", "tf32")]),
        "tests": Stage([[*tests, *workers]], _lacking("pytest"), {"OMP_NUM_THREADS": "2"}),
        "sanitizer": _sanitizer(),
        "kernels": Stage([kernels]),
        "steps": Stage([[*steps, *resnets, "cnn", "mlp", "tiny", "--repeats", "10"]]),
        "transformers": Stage(
            [[*steps, *TRANSFORMERS, "--repeats", "5", "--peers", "opacus-ghost"]],
            _lacking("transformers", "torchvision"),
        ),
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


def summary(report: dict[str, Any]) -> str:
    lines = [f"{'stage':<10} {'status':<10} {'seconds':>7}  last line"]
    for name in STAGES:
        result = report["stages"].get(name, {"status": "not run", "seconds": 0, "log": ""})
        last = result["log"].strip().rpartition("\n")[2].strip()[:68]
        lines.append(
            f"{name:<10} {result['status']:<10} {result['seconds']:>7.0f}  {last}".rstrip()
        )
    return "\n".join(lines)


def save(report: dict[str, Any], paths: list[Path]) -> None:
    title = (
        "A rehearsal on the CPU: its times mean nothing" if report["rehearsal"] else "GPU report"
    )
    logs = (f"== {name} ==\n{result['log'].rstrip()}" for name, result in report["stages"].items())
    table = "\n\n".join([title, summary(report), *logs]) + "\n"
    for path in paths:
        path.write_text(json.dumps(report, indent=2))
        path.with_suffix(".txt").write_text(table, encoding="utf-8")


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
    parser.add_argument("--resume", action="store_true", help="leave out stages that have passed")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at toy sizes")
    parser.add_argument("--limit", type=float, default=LIMIT_SECONDS, help="seconds for each stage")
    parser.add_argument("--out", type=Path, help="default: reports/, and $OUT if that is set")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not 0 < options.limit < float("inf"):
        parser.error("--limit must be a number of seconds above zero")
    environment, architecture = _environment(options.rehearse), None
    if not options.rehearse:
        # In another process, so that this one holds no memory on the GPU.
        found = subprocess.run(_python("-c", _FIND_GPU), capture_output=True, text=True)
        if found.returncode:
            parser.error(f"{sys.executable} has no torch that sees a GPU; try --rehearse")
        architecture = found.stdout.split()[-1]

    # $OUT may be emptied between runs, so the copy in reports/ is what a later run resumes.
    defaults = [*map(Path, filter(None, [os.environ.get("OUT")])), ROOT / "reports"]
    file_name = "gpu-rehearsal.json" if options.rehearse else "gpu-report.json"
    paths = [folder / file_name for folder in ([options.out] if options.out else defaults)]
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"the report cannot go to {path.parent}: {error.strerror}")
    results = _earlier_stages(paths) if options.resume or options.stages else {}
    report = {"rehearsal": options.rehearse, "stages": results}
    chosen = [name for name in STAGES if name in (options.stages or STAGES)]
    stages = plan(architecture)
    for name in chosen:
        if not (options.resume and results.get(name, {}).get("status") == "passed"):
            print(f"{name} ...", end=" ", flush=True)
            results[name] = run_stage(stages[name], ROOT, environment, options.limit)
            print(results[name]["status"], flush=True)
        save(report, paths)
    print(f"\n{summary(report)}\n\nWritten: {paths[0]} and {paths[0].with_suffix('.txt').name}")
    return 0 if all(results[name]["status"] in FINE for name in chosen) else 1


if __name__ == "__main__":
    # Stages have process groups of their own, which only an orderly exit stops.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    raise SystemExit(main())
