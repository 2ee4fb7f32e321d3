import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from tests.cuda.support import SCHEDULES, assert_clipped_sum, grads_of, loop, on, private
from tests.cuda.watching import watch
from tests.truth import TOLERANCE, Lambda, randomised, wavy_losses

pytestmark = pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")


def model_with_every_hook(branch=None, weights=None):
    """A layer, an expansion, a chain and a site within a chain. Parts may run on side streams."""

    def forward(m, x):
        h = on(branch and branch(), m.first, x).tanh() * m.scale
        weight = on(weights and weights(), lambda: m.raw.tanh())
        table = on(weights and weights(), lambda: m.inner(m.code).tanh())
        return F.linear(F.linear(h, weight).tanh(), table)

    shapes = {"scale": (12,), "raw": (12, 12), "code": (3, 2)}
    loose = {name: nn.Parameter(torch.randn(shape) / 3) for name, shape in shapes.items()}
    return randomised(Lambda(forward, first=nn.Linear(4, 12), inner=nn.Linear(2, 12), **loose))


def watched_step(device, model, options, forward_on=None, warm_up_on=None):
    x = torch.randn(3, 2, 4)
    plain = model_with_every_hook()
    plain.load_state_dict(model.state_dict())
    truth, x = loop(plain, [x]), x.to(device)
    clipper = fastdp.Clipper(model.to(device), truth.middle_bound, **options)
    # While it lives, the parameters keep their nodes of the graph, and those their stream.
    earlier = on(warm_up_on, wavy_losses, model, x)
    on(warm_up_on, clipper.backward, earlier)
    model.zero_grad()
    with watch() as seen:
        clipper.backward(on(forward_on, wavy_losses, model, x))
        grads = {name: grad.clone() for name, grad in grads_of(model).items()}
    assert_clipped_sum(grads, truth, truth.middle_bound, TOLERANCE[torch.float32], **options)
    return seen


def streams_of(launches):
    return {launch.stream.stream_id for launch in launches}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_model_that_was_warmed_up_on_a_side_stream(device, schedule):
    side = torch.cuda.Stream()
    seen = watched_step(device, model_with_every_hook(), SCHEDULES[schedule], warm_up_on=side)
    assert not seen.races and not seen.own_waits
    assert streams_of(seen.launches) == {0}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("part", ["forward", "branch", "weights"])
def test_a_forward_that_uses_a_side_stream(device, part, schedule):
    side = torch.cuda.Stream()
    model = model_with_every_hook(**{} if part == "forward" else {part: lambda: side})
    forward_on = side if part == "forward" else None
    seen = watched_step(device, model, SCHEDULES[schedule], forward_on)
    assert streams_of(seen.launches) == {0, side.stream_id}
    assert streams_of(seen.named("fastdp.")) == {0}
    assert not seen.own_races


def test_a_whole_step_on_a_side_stream_stays_there(device):
    model, x = model_with_every_hook().to(device), torch.randn(3, 2, 4, device=device)
    clipper, optimizer = private(model)
    earlier, side = wavy_losses(model, x), torch.cuda.Stream()
    clipper.backward(earlier)
    with watch() as seen:
        on(side, lambda: (clipper.backward(wavy_losses(model, x)), optimizer.step()))
    assert streams_of(seen.launches) == {side.stream_id}


def test_a_compiled_model_that_was_wrapped_on_a_side_stream(device):
    model, x = nn.Linear(4, 12).to(device), torch.randn(3, 2, 4, device=device)
    truth = loop(model, [x])
    nodes = on(torch.cuda.Stream(), lambda: [p.view_as(p) for p in model.parameters()])
    clipper = fastdp.Clipper(model, truth.middle_bound, clipping="per_layer")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    clipper.backward(wavy_losses(compiled, x))
    model.zero_grad()
    with watch() as seen:
        losses = wavy_losses(compiled, x)
        clipper.backward(losses)
    assert_clipped_sum(grads_of(model), truth, truth.middle_bound, TOLERANCE[torch.float32])
    assert nodes and streams_of(seen.launches) == {0} and not seen.own_waits
