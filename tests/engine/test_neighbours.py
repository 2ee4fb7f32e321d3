"""Adding one record to a batch of 256 moves the clipped sum by at most the bound.

The model is a preference model. Both sides of a record share a prefix, so its rows cancel, and a
longer record changes the padding and the routes of all the others.
"""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from fastdp.kernels import native
from tests.truth import Lambda, flat_grad, routes_of

B, WIDTH, LONGER = 256, 12, 14
ROUTES = [None, "ghost", "keep", "stream"]
CLIPPING = {
    "flat": {},
    "two passes": {"schedule": "two_pass"},
    "per layer": {"clipping": "per_layer"},
    "automatic": {"clipping": "automatic"},
}
CALLS = ["losses", "mean", "sum", "mse_loss"]
# The dtypes of the parameters and of autocast, and the most that the sum may move, in units of C.
PRECISIONS = {
    "fp32": (torch.float32, None, 1.001),
    "bf16 autocast": (torch.float32, torch.bfloat16, 1.001),
    "fp16 autocast": (torch.float32, torch.float16, 1.001),
    "bf16": (torch.bfloat16, None, 1.25),
    "fp16": (torch.float16, None, 1.02),
}


def preference_model():
    def margin(m, x, ids):
        rows, tokens = x.flatten(0, 1), ids.flatten(0, 1)
        causal = m.conv(F.pad(rows.mT, (1, 0))).mT
        hidden = m.wide(m.norm(causal + m.table(tokens))).tanh()
        scores = (m.head(hidden)[..., 0] * (tokens != 0)).sum(1).view(-1, 2)
        return scores[:, 0] - scores[:, 1]

    conv, table = nn.Conv1d(WIDTH, 16, 2), nn.Embedding(9, 16, padding_idx=0)
    parts = {"norm": nn.LayerNorm(16), "wide": nn.Linear(16, 20), "head": nn.Linear(20, 1)}
    return Lambda(margin, conv=conv, table=table, **parts)


def pairs(count, length, gap):
    """Sides that differ in their last row alone, by `gap`. All pull one way, the worst case."""
    x = (1 + 0.3 * torch.randn(count, 1, length, WIDTH)).repeat(1, 2, 1, 1)
    x[:, 1, -1, ::2] += gap
    return x, torch.randint(1, 3, (count, 1, length)).repeat(1, 2, 1)


def with_one_more(batch, record):
    length = max(batch[1].shape[2], record[1].shape[2])
    x = [F.pad(x, (0, 0, 0, length - x.shape[2])) for x, _ in (batch, record)]
    ids = [F.pad(ids, (0, length - ids.shape[2])) for _, ids in (batch, record)]
    return torch.cat(x), torch.cat(ids)


def moves(routes, clipping, call, precision, device, samples=B):
    """By the kind of record that is added: how far the sum moves. Also the routes that ran."""
    dtype, autocast, _ = PRECISIONS[precision]
    model, reduction = preference_model().to(device, dtype), "sum" if call == "sum" else "mean"
    options = {"routes": routes, "loss_reduction": reduction, **CLIPPING[clipping]}
    clipper, used = fastdp.Clipper(model, 1.0, **options), set()

    def total(x, ids):
        model.zero_grad()
        with torch.autocast(device, autocast, enabled=autocast is not None):
            margins = model(x.to(device, dtype), ids.to(device))
            losses = F.softplus(-margins)
            if call == "mse_loss":
                losses = F.mse_loss(margins, torch.ones_like(margins))
        if call == "losses":
            clipper.backward(losses)
        else:
            (losses.sum() if call == "sum" else losses.mean()).backward()
        used.add(routes_of(clipper)["wide.weight"])
        return flat_grad(model)

    batch = pairs(samples, 2, torch.logspace(-2, 0, samples)[:, None])
    total(*batch)
    clipper.max_grad_norm = bound = clipper.norms.median().item()
    x, ids = pairs(1, 2, 1.0)
    records = {
        "longer": pairs(1, LONGER, 1.0),
        "huge": (x * min(torch.finfo(autocast or dtype).max ** 0.45, 1e15), ids),
        "NaN": (x * torch.nan, ids),
        "nearly cancelling": pairs(1, 2, 1e-4),
    }
    before = total(*batch)
    after = {kind: total(*with_one_more(batch, record)) for kind, record in records.items()}
    return {kind: (one - before).norm().item() / bound for kind, one in after.items()}, used


def check(found, precision):
    assert all(moved <= PRECISIONS[precision][2] for moved in found.values()), found
    assert found["longer"] > 0.3


@pytest.mark.parametrize(
    "precision", ["fp32", *(pytest.param(key, marks=pytest.mark.slow) for key in [*PRECISIONS][1:])]
)
@pytest.mark.parametrize("clipping", CLIPPING)
@pytest.mark.parametrize("routes", ROUTES)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_one_more_record(backend, routes, clipping, precision, device, monkeypatch):
    if backend == "native" and (reason := native.why_missing(device)):
        pytest.skip(reason)
    monkeypatch.setenv("FASTDP_BACKEND", backend)
    for call in CALLS:
        found, used = moves(routes, clipping, call, precision, device)
        check(found, precision)
        assert used == {routes} if routes else "ghost" in used


def test_the_longer_record_changes_the_route():
    assert moves(None, "flat", "losses", "fp32", "cpu")[1] == {"ghost", "keep"}


def _each_value_once():
    """Triton's interpreter takes a minute for a batch of 256, so it gets four cases of six."""
    axes = [ROUTES, list(CLIPPING), CALLS, ["fp32", "bf16 autocast", "fp32", "fp16"]]
    if torch.cuda.is_available():
        return list(itertools.product(ROUTES, CLIPPING, CALLS, PRECISIONS))
    return list(
        zip(*(random.Random(i).sample(axis, 4) for i, axis in enumerate(axes)), strict=True)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(("routes", "clipping", "call", "precision"), _each_value_once())
def test_one_more_record_on_triton(routes, clipping, call, precision, device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("FASTDP_BACKEND", "triton")
    samples = B if torch.cuda.is_available() else 6
    check(moves(routes, clipping, call, precision, device, samples)[0], precision)
