"""What the `compiler` fixture runs in its process, where Triton compiles and does not interpret."""

import importlib
import sys
from pathlib import Path
from unittest import mock

from fastdp.kernels.triton import compile_check
from fastdp.kernels.triton.launch import assuming, device_function


def _function(name):
    """A kernel of this folder, or else of the package."""
    module, function = name.split(".")
    if not Path(__file__).with_name(f"{module}.py").exists():
        return device_function(name)
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)


def inspect(launches, arch, strict=True):
    cases = [compile_check.Case(launch, "", "bf16", strict) for launch in launches]
    with mock.patch.object(compile_check, "device_function", _function):
        return compile_check.inspect(cases, arch)


def strictness(launches, arch):
    """Whether the check holds each launch's binary to the strict rules, or None if it has none."""
    cases = compile_check.cases(arch)
    found = (cases.get(compile_check.specialisation(launch, arch)) for launch in launches)
    return [case and case.strict for case in found]


def unchecked_launches(arch):
    """How many launches the benchmarks' models make, and those that are not among the strict."""
    sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks"))
    counts, launched = importlib.import_module("counts"), []

    def make_tally(real=sys.modules["tally"].Tally):
        tally = real()
        launched.append((model, tally.launched))
        return tally

    with mock.patch("tally.Tally", make_tally), assuming(int(arch[3:])):
        for model in counts.MODELS:
            counts.count(counts.MODELS[model])
    pairs = [(model, launch) for model, launches in launched for launch in launches]
    strict = strictness([launch for _, launch in pairs], arch)
    missing = (pair for pair, is_strict in zip(pairs, strict, strict=True) if not is_strict)
    return len(pairs), {f"{model}: {compile_check.specialisation(x, arch)}" for model, x in missing}
