"""`gradient_stats` and `NormReport`."""

import json
import math
import pickle
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import fastdp
from fastdp._engine.clip_functions import KINDS
from fastdp.diagnostics.norms.sketch import Sketch
from tests.diagnostics.norms.support import close, tied_and_derived
from tests.truth import flat_grad, loop, mlp, wavy_losses


def layer_squares(truth):
    squares = defaultdict(float)
    for name, grads in truth.grads.items():
        squares[name.rpartition(".")[0]] += grads.flatten(1).square().sum(1)
    return squares


def least_bounds(truth, clipping):
    squares = list(layer_squares(truth).values())
    per_layer = (torch.stack(squares).amax(0) * len(squares)).sqrt()
    return per_layer if clipping == "per_layer" else truth.norms


def sum_norm(truth, rows):
    return torch.cat([g[rows].sum(0).flatten() for g in truth.grads.values()]).norm().item()


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("clipping", KINDS)
def test_stats_and_report_match_the_loop(clipping, schedule):
    model, ids = tied_and_derived().double(), torch.randint(11, (8, 4))
    truth = loop(model, [ids])
    least = least_bounds(truth, clipping)
    bound = least.sort().values[4:6].mean().item()
    clipper = fastdp.Clipper(model, bound, clipping=clipping, schedule=schedule, loss_scale=4.0)
    looked, trained = fastdp.NormReport(clipper), fastdp.NormReport(clipper)
    looked.add(wavy_losses(model, ids[:3]))
    looked.add(wavy_losses(model, ids[3:]).mean())
    assert all(parameter.grad is None for parameter in model.parameters())

    fastdp.track_unclipped_norm(clipper)
    wavy_losses(model, ids).mean().backward()
    trained.add_last_backward()
    stats = fastdp.gradient_stats(clipper)
    close(stats.norms, truth.norms)
    close(stats.parameter_norms, {n: g.flatten(1).norm(dim=1) for n, g in truth.grads.items()})
    assert (stats.samples, stats.non_finite, stats.clipped_fraction) == (8, 0, 3 / 8)
    assert model.unused.weight.grad is None
    assert stats.grad_norm == pytest.approx(flat_grad(model).norm().item())
    assert stats.unclipped_grad_norm == pytest.approx(sum_norm(truth, slice(None)))
    assert "not private" in " ".join(str(stats).split())

    shares = {k: (s / truth.norms**2).mean().item() for k, s in layer_squares(truth).items()}
    for report in (looked, trained):
        assert (report.samples, report.clipped_fraction()) == (8, 3 / 8)
        assert 1 - 1e-9 <= report.quantile(0.5) / truth.norms.sort().values[3] <= 1.01
        assert 1 - 1e-9 <= report.suggest_bound(0.25) / least.sort().values[5] <= 1.01
        assert report.clipped_fraction(report.suggest_bound(0.25)) <= 0.25
        assert report.layer_shares() == pytest.approx(shares)
        assert next(iter(report.layer_shares())) == max(shares, key=shares.get)


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
def test_padding_and_non_finite_samples_are_left_out(schedule, device):
    model, x = mlp(3, 4, 2).to(device), torch.randn(6, 3, device=device)
    truth, keep = loop(model, [x]), torch.arange(6, device=device) < 4
    x[0], x[5] = math.nan, math.nan
    clipper = fastdp.Clipper(model, truth.norms[1:4].min().item() * 1.001, schedule=schedule)
    report = fastdp.NormReport(clipper)
    report.add(wavy_losses(model, x), keep)
    fastdp.track_unclipped_norm(clipper)
    clipper.backward(wavy_losses(model, x), keep)
    stats = fastdp.gradient_stats(clipper)
    assert (stats.samples, stats.non_finite, stats.clipped_fraction) == (4, 1, 2 / 3)
    assert (report.samples, report.non_finite, report.clipped_fraction()) == (4, 1, 2 / 3)
    assert stats.unclipped_grad_norm == pytest.approx(sum_norm(truth, slice(1, 4)), rel=1e-4)
    assert sum(report.layer_shares().values()) == pytest.approx(1)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_unclipped_norm_follows_grad_over_physical_batches(set_to_none):
    model, x = mlp(3, 4, 2).double(), torch.randn(6, 3, dtype=torch.float64)
    truth, clipper = loop(model, [x]), fastdp.Clipper(model, 0.01)

    def after(rows):
        clipper.backward(wavy_losses(model, x[rows]))
        return fastdp.gradient_stats(clipper).unclipped_grad_norm

    assert after(slice(2)) is None
    fastdp.track_unclipped_norm(clipper)
    assert after(slice(2)) is None
    for _ in range(2):
        model.zero_grad(set_to_none)
        assert after(slice(2)) == pytest.approx(sum_norm(truth, slice(2)))
        assert after(slice(2, 6)) == pytest.approx(sum_norm(truth, slice(6)))
    model.zero_grad(set_to_none)
    assert after(slice(0)) == 0
    fastdp.track_unclipped_norm(clipper, False)
    assert after(slice(2)) is None


def test_the_sketch_is_accurate_and_stops_growing():
    sketch, batches = Sketch(), []
    for _ in range(100):
        batches.append(torch.randn(2000).clamp(-2, 2).exp() * (torch.rand(2000) > 0.05))
        sketch.add(batches[-1])
    assert len(pickle.dumps(sketch)) < 5000
    values = torch.cat(batches).double().numpy()
    for q in (0, 0.01, 0.1, 0.5, 0.99, 1):
        exact = np.quantile(values, q, method="inverted_cdf")
        assert exact <= sketch.quantile(q) <= 1.01 * exact
    edges, counts = sketch.histogram(12)
    assert counts == np.histogram(values[values > 0], edges)[0].tolist()
    assert (values > 2).sum() <= sketch.above(2) <= (values > 2 / 1.01).sum()


def report_of(scales, bound=1.0, names=("only",)):
    """Each sample's norm is in proportion to its scale."""
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(2, 2))
    report = fastdp.NormReport(fastdp.Clipper(model, bound))
    report.add(model(torch.ones(len(scales), 2)).sum(1) * torch.tensor(scales))
    return report


@pytest.mark.parametrize("bound", [1e-30, 3.0, 1e30])
@pytest.mark.parametrize("scales", [[1.0], [0.0, 1.0, 2.0], [1e-15, 1.0, 1.7e15, math.inf]])
def test_the_text_fits_and_marks_the_bound(scales, bound):
    report = report_of(scales, bound, ["x" * 200, "\x1b[2J\n", "層" * 50, *"abcdef"])
    lines = str(report).splitlines()
    assert all(line.isprintable() and len(line) + line.count("層") <= 80 for line in lines)
    (marked,) = [line.split() for line in lines if line.endswith("<- bound")]
    assert marked == ["<-", "bound"] or float(marked[0]) <= bound <= float(marked[1])
    assert "not private" in str(report) and '"adaptive"' in str(report)
    json.dumps(report.to_dict(), allow_nan=False)


def test_the_plot_marks_the_bound_and_takes_names_as_text(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    report = report_of([0.0, 1.0, 2.0], 3.0, [r"$\oops$", "x" * 200])
    norms, _ = report.plot(tmp_path / "norms.png").axes
    assert (tmp_path / "norms.png").read_bytes().startswith(b"\x89PNG")
    assert list(norms.lines[0].get_xdata()) == [3.0, 3.0]
    assert norms.patches[0].get_data().values.sum() == 2
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        report.plot()


def test_misuse_is_named():
    for empty in (report_of([]), report_of([math.nan])):
        assert "not private" in str(empty)
        with pytest.raises(fastdp.FastDPError, match="no finite norm"):
            empty.suggest_bound()
    zeros = report_of([0.0, 0.0])
    assert "0.0% are clipped" in str(zeros)
    with pytest.raises(fastdp.FastDPError, match="zero"):
        zeros.suggest_bound()
    assert report_of([0.0, 0.0, 1.0]).suggest_bound(0.9) > 0
    for bad in (-0.1, 50, math.nan):
        with pytest.raises(ValueError, match="between 0 and 1"):
            zeros.suggest_bound(bad)
    with pytest.raises(TypeError, match="q must be a number"):
        zeros.quantile("half")
    with pytest.raises(fastdp.FastDPError, match="run a backward"):
        zeros.add_last_backward()
    assert zeros.samples == 2
