"""Nothing piles up from step to step."""

import gc

import pytest
import torch

import fastdp
from tests.engine.interception.test_functions import FAST, sequences, with_parameters
from tests.truth import wavy_losses

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
def test_memory_is_flat_with_forward_passes_that_get_no_backward(schedule):
    model = with_parameters(lambda m, h: FAST["class token"](m, h @ m.w))
    clipper = fastdp.Clipper(model, 1.0, schedule=schedule)
    optimizer = fastdp.DPOptimizer(torch.optim.SGD(model.parameters(), 1e-3), clipper, 1.0, 4)

    def objects_after(steps):
        for step in range(steps):
            model(*sequences(3, 2))
            clipper.backward(wavy_losses(model, *sequences(2 + step % 5, 1 + step % 4)))
            optimizer.step()
            optimizer.zero_grad()
        return len(gc.get_objects())

    # Without the collector a cycle counts as a leak, as it does for a GPU's memory.
    gc.disable()
    try:
        early, late = objects_after(40), objects_after(1000 if schedule == "one_pass" else 200)
    finally:
        gc.enable()
    assert late - early < 100
