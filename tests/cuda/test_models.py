"""Whole models under CUDA's autocast follow float64 on the CPU, with no wait and no race."""

import pytest
import torch

import fastdp
from tests.cuda.models import CASES, prepared
from tests.cuda.support import SCHEDULES, assert_clipped_sum, grads_of, mixed
from tests.cuda.watching import watch
from tests.truth import TOLERANCE


def settled_step(device, name, length=6, **options):
    """Checks the step after the probe, and returns its clipper and what it launched."""
    model, inputs, losses_fn, truth = prepared(name, length)
    model, inputs = model.to(device), [x.to(device) for x in inputs]
    clipper = fastdp.Clipper(model, truth.middle_bound, **options)

    def step():
        model.zero_grad()
        with mixed():
            losses = losses_fn(model, *inputs)
        clipper.backward(losses)

    step()
    with watch() as seen:
        step()
    options.pop("routes", None)
    tolerance = TOLERANCE[torch.bfloat16]
    assert_clipped_sum(grads_of(model), truth, truth.middle_bound, tolerance, **options)
    torch.testing.assert_close(clipper.norms.cpu().double(), truth.norms, rtol=2e-2, atol=0)
    assert any(torch.bfloat16 in launch.dtypes for launch in seen.named("fastdp."))
    assert not seen.own_waits and not seen.races
    return clipper, seen


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", CASES)
def test_each_schedule_follows_the_loop(device, name, schedule):
    settled_step(device, name, **SCHEDULES[schedule])
