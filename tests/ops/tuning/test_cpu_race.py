import types

import pytest
import torch

from fastdp import ops
from fastdp.kernels import native, reference
from fastdp.ops import backends
from fastdp.ops._tuning import cpu_race, synthetic

SUM = "linear_clipped_sum"
pytestmark = pytest.mark.skipif(bool(native.why_missing("cpu")), reason="needs the C++ kernels")


@pytest.fixture
def costs(monkeypatch):
    """Each backend's sum moves a clock by its cost. `calls` lists who ran."""
    costs = types.SimpleNamespace(native=1.0, torch=1.0, now=0.0, calls=[])

    def timed(backend):
        def run(a, g, factors, out):
            costs.now += getattr(costs, backend)
            costs.calls.append(backend)
            return reference.linear.linear_clipped_sum(a, g, factors, out)

        return run

    for backend, package in ("native", native), ("torch", reference):
        monkeypatch.setitem(
            package.KERNELS, SUM, reference.KERNELS[SUM]._replace(run=timed(backend))
        )
    monkeypatch.setattr(cpu_race, "time", types.SimpleNamespace(perf_counter=lambda: costs.now))
    monkeypatch.delenv("FASTDP_BACKEND", raising=False)
    backends.candidates.cache_clear()
    yield costs
    backends.candidates.cache_clear()


def summed(width=256):
    rows = torch.ones(4, 32, width)
    assert (ops.linear_clipped_sum(rows, rows, torch.ones(4)) == 128).all()
    return backends.last_used[SUM]


@pytest.mark.parametrize(("cost", "winner"), [(0.5, "native"), (1.05, "native"), (1.3, "torch")])
def test_pytorch_takes_over_where_it_is_clearly_faster(costs, cost, winner):
    costs.native, state = cost, torch.get_rng_state()
    assert summed() == winner
    assert torch.equal(torch.get_rng_state(), state)
    costs.calls.clear()
    assert summed(300) == winner and costs.calls == [winner]


def test_nothing_is_timed_for_small_pinned_or_deterministic_calls(costs, monkeypatch):
    costs.native = 9.0
    summed(16)
    torch.use_deterministic_algorithms(True)
    try:
        summed()
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("FASTDP_BACKEND", "native")
    summed()
    assert costs.calls == ["native"] * 3


@pytest.mark.parametrize("name", sorted(cpu_race.RACED))
def test_each_trial_is_more_than_overhead_and_both_backends_agree_on_it(name):
    args = synthetic.like(name, cpu_race._TRIALS[name](), torch.device("cpu"))
    assert cpu_race._work(name, *args) > cpu_race.SMALL_WORK
    found, expected = (package.KERNELS[name].run(*args) for package in (native, reference))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)
