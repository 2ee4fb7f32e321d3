import collections
import dataclasses
import importlib.util
import os
import random

import pytest
import torch

from tests.cuda import simulation

# Triton reads this when a kernel is defined, so it is set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # Inductor then compiles scalar C++, without its trial builds or its pool of processes.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

# TRL reports each trainer that is made.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# Files whose tests build something or start processes.
LONG_TESTS = (
    "tests/cuda/",
    "tests/test_install.py",
    "tests/test_build.py",
    "tests/kernels/native/test_sanitized.py",
    "tests/benchmarks/test_gpu_report.py",
    "tests/engine/sites/test_contract.py",
    "tests/distributed/",
    "tests/integrations/test_torchrun.py",
)


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _seeded_and_in_full_precision():
    torch.backends.cudnn.allow_tf32 = False  # On by default, unlike TF32 for matrix products.
    torch.manual_seed(0)


def pytest_addoption(parser):
    purpose = "run at most N cases of each parametrised test, but all of tests/kernels/triton"
    parser.addoption("--cases-each", type=int, metavar="N", help=purpose)
    purpose = 'make "cuda" a simulated device, which the `device` fixture then gives'
    parser.addoption("--simulate-cuda", action="store_true", help=purpose)
    purpose = "have the probe test every proved layout; tests that count passes then fail"
    parser.addoption("--probe-proofs", action="store_true", help=purpose)


def pytest_collection_modifyitems(config, items):
    if limit := config.getoption("--cases-each"):
        left_out = _beyond_a_sample(items, limit)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    # A long test that starts last would leave the other workers idle.
    items.sort(key=lambda item: not item.nodeid.startswith(LONG_TESTS))


def _beyond_a_sample(items, limit):
    cases = collections.defaultdict(list)
    for item in items:
        if not item.nodeid.startswith("tests/kernels/triton/"):
            cases[item.nodeid.partition("[")[0]].append(item)
    # Drawn at random, since every n-th case could miss a value of one parameter altogether.
    for test, group in cases.items():
        random.Random(test).shuffle(group)
    return {item for group in cases.values() for item in group[limit:]}


def _speed_up_the_interpreter():
    """Spares Triton's interpreter two kinds of work that change no result."""
    from triton.runtime import interpreter

    # It repeats integer arithmetic in 64 bits, for an assertion that it makes only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` for a launch, and then again at each call of a device function.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def pytest_configure(config):
    if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
        _speed_up_the_interpreter()
    if config.getoption("--probe-proofs"):
        from tests.engine.rows.oracle import probing_proofs

        (probing := probing_proofs()).__enter__()
        config.add_cleanup(lambda: probing.__exit__(None, None, None))
    if config.getoption("--simulate-cuda"):
        if reason := simulation.why_missing():
            raise pytest.UsageError(f"--simulate-cuda: {reason}")
        simulation.install()
