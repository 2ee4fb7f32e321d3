import copy
import json
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from fastdp import _text
from fastdp._engine.clip_functions import KINDS
from fastdp._engine.phases import PHASES
from fastdp._engine.sample_grads import factored
from fastdp.diagnostics.profiler import clocks, profiling
from fastdp.ops import backends
from tests.engine.rows.programs import Doubled
from tests.training import make_private, train
from tests.truth import Lambda, flat_grad, mlp, wavy_losses

LOAD, FORWARD, BACKWARD, NORM, SUM, NOISE, STEP = (10**i for i in range(7))
KERNEL_SECONDS = {"linear_ghost_norms": NORM, "linear_clipped_sum": SUM, "add_noise": NOISE}
HOSTILE = ["block" * 40, "\x1b[2J\nred\u202e", "層" * 50, r"$\oops$"]


class Time:
    """Passes only when it is told to, so that each phase has one right answer."""

    now = 0.0

    def spend(self, seconds):
        self.now += seconds


@pytest.fixture
def time(monkeypatch):
    time, run = Time(), backends.run
    # Layers that share a call share its time.
    monkeypatch.setattr(factored, "SMALL_WORK", 0)
    monkeypatch.setattr(clocks, "time", types.SimpleNamespace(perf_counter=lambda: time.now))
    monkeypatch.setattr(
        backends, "run", lambda name, *a: time.spend(KERNEL_SECONDS.get(name, 0)) or run(name, *a)
    )
    return time


def timed_loop(time, last=lambda hidden: hidden, **options):
    def forward(m, x):
        time.spend(FORWARD)
        hidden = m.first(x).tanh()
        hidden.register_hook(lambda _: time.spend(BACKWARD))
        return m.second(last(hidden))

    model = Lambda(forward, first=nn.Linear(8, 9), second=nn.Linear(9, 7, bias=False))
    clipper = fastdp.Clipper(model, 1.0, **options)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    inner.register_step_post_hook(lambda *_: time.spend(STEP))
    optimizer = fastdp.DPOptimizer(inner, clipper, 0.1, 400)

    def step(batches=1, update=True):
        optimizer.zero_grad()
        for _ in range(batches):
            time.spend(LOAD)
            clipper.backward(wavy_losses(model, torch.randn(4, 8)))
        if update:
            optimizer.step()

    return clipper, step


def expected_phases(passes=1, batches=1):
    phases = {
        "forward": FORWARD,
        "checks and probe": 0,
        "backward": BACKWARD,
        "per-sample norms": 2 * NORM * passes,
        "clip and accumulate": 2 * SUM,
        "rest of the loop": LOAD,
    } | ({"second backward": BACKWARD} if passes == 2 else {})
    return {phase: batches * seconds for phase, seconds in phases.items()}


UPDATE = {"noise": NOISE, "optimizer step": STEP}


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("clipping", KINDS)
def test_each_second_goes_to_its_phase_and_layer(time, clipping, schedule):
    clipper, step = timed_loop(time, clipping=clipping, schedule=schedule)
    with fastdp.profile(clipper) as profile:
        for _ in range(5):
            before = time.now
            step()
        whole = time.now - before
        step(update=False)
    found, passes = json.loads(profile.to_json()), 1 + (schedule == "two_pass")
    assert found == profile.to_dict()
    assert (found["steps"], found["warm_up_steps"], found["step_seconds"]) == (3, 2, whole)
    assert found["phases"] == pytest.approx(expected_phases(passes) | UPDATE)
    layers = {layer["layer"]: layer for layer in found["layers"]}
    assert layers["first"]["routes"] == {"first.weight": "ghost", "first.bias": "keep"}
    assert layers["first"]["bytes_held"] == 4 * 4 * (8 + 9 + 9)
    assert layers["second"]["bytes_held"] == 4 * 4 * (9 + 7)
    for layer in layers.values():
        assert (layer["norms_seconds"], layer["sum_seconds"]) == (NORM * passes, SUM)
        assert layer["route"] == "ghost"
        assert backends.last_used["linear_ghost_norms"] in layer["backends"]
    assert found["peak_bytes"] > 2**20


def test_the_probe_shows_only_without_warm_up(time):
    clipper, step = timed_loop(time, Doubled.apply)
    with fastdp.profile(clipper, warm_up=0) as profile:
        step()
    assert profile.to_dict()["phases"]["checks and probe"] >= 2 * BACKWARD


@pytest.mark.parametrize("update", [True, False])
def test_a_step_is_an_update_or_else_a_backward(time, update):
    clipper, step = timed_loop(time)
    with fastdp.profile(clipper) as profile:
        for _ in range(3):
            step(batches=2, update=update)
    found = profile.to_dict()
    assert found["steps"] == (1 if update else 4)
    expected = expected_phases(batches=2) | UPDATE if update else expected_phases()
    assert found["phases"] == pytest.approx(expected)


def test_device_events_are_read_without_stopping_the_loop(time, monkeypatch):
    device = types.SimpleNamespace(done=-1.0, waits=0, resets=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at = time.now

        def query(self):
            return self.at <= device.done

        def synchronize(self):
            device.waits += not self.query()

        def elapsed_time(self, later):
            return (later.at - self.at) * 1e3

    fakes = {
        "Event": Event,
        "current_stream": lambda _: None,
        "synchronize": lambda _: vars(device).update(done=time.now, waits=device.waits + 1),
        "reset_peak_memory_stats": lambda _: vars(device).update(resets=time.now),
        "max_memory_allocated": lambda _: 123,
    }
    cuda = types.SimpleNamespace(cuda=types.SimpleNamespace(**fakes))
    monkeypatch.setattr(clocks, "torch", cuda)
    monkeypatch.setattr(profiling, "clock_for", lambda _: clocks.clock_for(torch.device("cuda")))
    clipper, step = timed_loop(time)
    starts = []
    with fastdp.profile(clipper) as profile:
        for _ in range(5):
            starts.append(time.now)
            device.done = time.now - 1
            step()
        assert device.waits == 0
    assert device.resets == starts[2]
    assert profile.to_dict()["phases"] == pytest.approx(expected_phases() | UPDATE)
    assert profile.to_dict()["peak_bytes"] == 123


def test_it_changes_no_gradient_and_leaves_nothing_behind(device):
    model, x = mlp(4, 5, 2).to(device), torch.randn(3, 4, device=device)
    clipper = fastdp.Clipper(model, 0.5)
    clipper.backward(wavy_losses(model, x))
    plain, hooks = flat_grad(model), len(model._forward_pre_hooks)
    model.zero_grad()
    with pytest.raises(ValueError, match="one per"), fastdp.profile(clipper, warm_up=0) as profile:
        clipper.backward(wavy_losses(model, x))
        copy.deepcopy(model)(x)
        with pytest.raises(fastdp.FastDPError, match="already"), fastdp.profile(clipper):
            pass
        clipper.backward(model(x))
    assert torch.equal(flat_grad(model), plain)
    assert len(model._forward_pre_hooks) == hooks
    clipper.backward(wavy_losses(model, x))
    assert profile.to_dict()["steps"] == 1
    assert profile.to_dict()["step_seconds"] > 0


@pytest.mark.parametrize("handle", [0, 1])
def test_the_engines_wrappers_and_a_scalar_backward(handle):
    _, *wrappers, loader = make_private()
    with fastdp.profile(wrappers[handle]) as profile:
        train(*wrappers, loader)
    found = profile.to_dict()
    assert found["steps"] == len(loader) - 2
    assert set(PHASES) - found["phases"].keys() == {"second backward"}
    assert not found["forward_includes_rest"]


def test_a_forward_that_is_not_seen_is_said_so(time):
    model = Lambda(None, encoder=nn.Linear(3, 2))
    clipper = fastdp.Clipper(model, 1.0)
    with fastdp.profile(clipper, warm_up=0) as profile:
        time.spend(7)
        clipper.backward(wavy_losses(model.encoder, torch.randn(1, 3)))
    assert profile.to_dict()["phases"]["forward"] == 7
    assert "was not seen" in str(profile)


def test_a_compiled_model_is_profiled():
    model, x = mlp(4, 5, 2), torch.randn(3, 4)
    clipper = fastdp.Clipper(model, 1.0)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with fastdp.profile(clipper) as profile:
        for _ in range(3):
            clipper.backward(wavy_losses(compiled, x))
    assert {layer["layer"] for layer in profile.to_dict()["layers"]} == {"0", "2"}
    assert profile.to_dict()["phases"]["forward"] > 0


def test_the_phases_are_ranges_in_a_trace(time):
    clipper, step = timed_loop(time, schedule="two_pass")

    def ranges():
        with torch.profiler.profile() as trace:
            step()
        names = {event.name for event in trace.events()}
        return {phase for phase in PHASES if f"fastdp: {phase}" in names}

    assert ranges() == set(PHASES) - {"forward"}
    with fastdp.profile(clipper):
        assert ranges() == set(PHASES)


def test_the_table_fits_80_columns_whatever_the_names():
    model = nn.Sequential()
    for name in [*HOSTILE, *map(str, range(10))]:
        model.add_module(name, nn.Linear(3, 3))
    clipper = fastdp.Clipper(model, 1.0)
    with fastdp.profile(clipper, warm_up=0) as profile:
        F.cross_entropy(model(torch.randn(2, 3)), torch.tensor([0, 1])).backward()
    lines = profile.table(layers=None).splitlines()
    assert all(line.isprintable() and len(line) + line.count("層") <= 80 for line in lines)
    rows = [line for line in lines if " ghost " in line or " keep " in line]
    assert len(rows) == 14
    assert len({_text.width(row) for row in rows}) == 1
    assert "(2 more)" in str(profile)
    assert {layer["layer"] for layer in profile.to_dict()["layers"]} >= set(HOSTILE)


def test_misuse_is_named():
    model = mlp(2, 2)
    clipper = fastdp.Clipper(model, 1.0)
    with pytest.raises(TypeError, match=r"must be a fastdp\.Clipper"):
        fastdp.profile(model)
    with pytest.raises(ValueError, match="warm_up"):
        fastdp.profile(clipper, warm_up=-1)
    with pytest.raises(TypeError, match="warm_up"):
        fastdp.profile(clipper, warm_up=1.5)
    with pytest.raises(fastdp.FastDPError, match="has not run"):
        fastdp.profile(clipper).to_dict()
    with fastdp.profile(clipper) as profile:
        clipper.backward(wavy_losses(model, torch.randn(2, 2)))
    assert "No step was measured after 1 warm-up step." in str(profile)
