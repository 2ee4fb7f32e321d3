"""The check and the timing of every GPU workload fit a card of 80 GB. This is a count."""

import functools
import importlib
from pathlib import Path

import pytest

from tests.benchmarks.footprint import Footprint, footprint

pytestmark = pytest.mark.slow

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# Of an H100's 79.6 GiB. The rest is for the CUDA context, workspaces and the tuner's trials.
ROOM = 72 * 2**30

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(BENCHMARKS)
    methods, step, step_check, workloads = map(
        importlib.import_module, ("methods", "step", "step_check", "workloads")
    )


def on_meta(workload, layers=None):
    build = workload.build
    if layers:
        build = functools.partial(build.func, layers, *build.args[1:], **build.keywords)
    model = workload._replace(build=build).model("meta")
    one = workload._replace(input_shape=(1, *workload.input_shape[1:]))
    batch = (x.new_empty(workload.input_shape[0], *x.shape[1:]) for x in one.batch("meta"))
    return methods.Setup(model, *batch, True, 1, 1)


def layers_of(workload):
    return workload.build.args[0] if workload.vocabulary else None


def timed(workload):
    """A language model's layers are alike, so two of them tell all."""

    def at(layers):
        setup = on_meta(workload, layers)
        return footprint(setup, lambda s: methods.mean_loss(s.logits(s.model), s.labels))

    if not (layers := layers_of(workload)):
        return at(None)
    return Footprint(*(a + (layers - 1) * (b - a) for a, b in zip(at(1), at(2), strict=True)))


@pytest.mark.parametrize("name", workloads.GPU_WORKLOADS)
def test_timing_fits(name):
    assert timed(workloads.WORKLOADS[name]).step < ROOM


@pytest.mark.parametrize("name", workloads.GPU_WORKLOADS)
def test_the_check_fits(name):
    workload = workloads.WORKLOADS[name].shallow()
    layers, samples = layers_of(workload), min(step_check.CHECKED_SAMPLES, workload.input_shape[0])
    setup = step_check.in_float64(on_meta(workload, layers and 1))
    one = footprint(setup, lambda s: step_check.sample_loss(s, 0))
    # n layers hold less than n models of one layer do. All of this is in float64.
    size = Footprint(*(part * (layers or 1) for part in one[:-1]), one.largest)
    loop = 1.5 * size.weights + (samples + 2) * size.gradients + size.backward
    # Two fp32 models, AdamW's moments, two expected gradients, and what comparing takes.
    private = size.weights + 5 * size.gradients + samples * size.backward / 2
    assert max(loop, private) < ROOM


def test_the_count_bounds_a_real_run_of_all_methods(monkeypatch):
    workload = workloads.WORKLOADS["toy_llama"]._replace(input_shape=(2, 64))
    monkeypatch.setitem(workloads.WORKLOADS, "toy", workload)

    def run():
        contest = step.GpuContest("toy", "cpu", memory=False)
        steps = step._runnable(contest, [step.BASELINE, step.FASTDP, step.FUSED])
        step.interleaved_medians(steps, "cpu", 1, contest.clear, warm_up=0)

    assert 0.5 < step.peak_bytes(run, "cpu") / timed(workload).step < 1
