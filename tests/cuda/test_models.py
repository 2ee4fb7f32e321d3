"""Whole models under CUDA's autocast follow float64 on the CPU, with no wait and no race."""

import pytest
import torch

import fastdp
from tests.cuda.models import CASES, LONG, prepared
from tests.cuda.support import (
    CUBLAS_KEPT,
    CUBLAS_KEPT_SUM,
    CUBLAS_WIDENED,
    SCHEDULES,
    TABLED_KEPT,
    assert_clipped_sum,
    grads_of,
    mixed,
    tabled,
)
from tests.cuda.watching import watch
from tests.truth import TOLERANCE


@pytest.fixture
def settled_step(device, monkeypatch):
    """Checks the second step, and returns its plan and what it launched."""

    def run(name, backend, length=6, routes=None, **options):
        model, inputs, losses_fn, truth = prepared(name, length)
        model, inputs = model.to(device), [x.to(device) for x in inputs]
        clipper = fastdp.Clipper(model, truth.middle_bound, routes=routes, **options)

        def step(backend):
            monkeypatch.setenv("FASTDP_BACKEND", backend)
            model.zero_grad()
            with mixed():
                losses = losses_fn(model, *inputs)
            clipper.backward(losses)

        # Only the tuner needs a first step of its own, and Triton's interpreter is slow.
        step("auto" if backend == "auto" else "torch")
        with watch() as seen:
            step(backend)
        tolerance = TOLERANCE[torch.bfloat16]
        assert_clipped_sum(grads_of(model), truth, truth.middle_bound, tolerance, **options)
        torch.testing.assert_close(clipper.norms.cpu().double(), truth.norms, rtol=2e-2, atol=0)
        assert any(torch.bfloat16 in launch.dtypes for launch in seen.named("fastdp."))
        assert not seen.own_waits and not seen.races
        return clipper.plan, seen

    return run


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", CASES)
def test_each_schedule_follows_the_loop(settled_step, name, schedule):
    settled_step(name, "auto", **SCHEDULES[schedule])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", CASES)
def test_short_sequences_go_through_tables_of_addresses(settled_step, name, schedule):
    _, seen = settled_step(name, "triton", **SCHEDULES[schedule])
    assert seen.names >= tabled("ghost", schedule)


@pytest.mark.parametrize("name", CASES)
def test_short_sequences_go_through_cublas_without_triton(settled_step, name):
    _, seen = settled_step(name, "torch")
    assert {launch.name for launch in seen.products} >= CUBLAS_WIDENED


@pytest.mark.parametrize(
    ("backend", "schedule"), [("triton", "one_pass"), ("torch", "two_pass"), ("torch", "per_layer")]
)
@pytest.mark.parametrize("name", CASES)
def test_kept_gradients_come_from_cublas(settled_step, name, backend, schedule):
    how = {"length": LONG} if name == "gpt2" else {"routes": "keep"}
    plan, seen = settled_step(name, backend, **how, **SCHEDULES[schedule])
    lookups = ("position_embeddings", "token_type_embeddings", "wpe")
    assert all(one.route == "keep" or one.parameter.split(".")[-2] in lookups for one in plan)
    sums = CUBLAS_KEPT_SUM if backend == "torch" else set()
    assert {launch.name for launch in seen.products} == CUBLAS_KEPT | sums
    assert backend != "triton" or seen.names >= TABLED_KEPT
