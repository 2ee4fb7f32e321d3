"""Proofs on the device: its own nodes, indices that stay there, and one wait for all of them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import fastdp
from fastdp._engine.sample_grads import derived
from tests.cuda.support import assert_clipped_sum, grads_of, mixed
from tests.cuda.watching import watch
from tests.engine.rows import test_declaration as packing
from tests.engine.rows.oracle import passes_of
from tests.truth import TOLERANCE, Lambda, every_layer, loop_over_losses, mlp, wavy_losses

USERS = torch.tensor([2, 0, 2, 2, 1, 2])


def by_user(model, ids, users):
    each = wavy_losses(model, ids)
    return each.new_zeros(3).index_add(0, users, each)


def routed(m, ids):
    rows = m.table(ids).flatten(0, 1)
    weights, chosen = m.router(rows).softmax(1).topk(2)
    order = (ids.view(-1, 1) + torch.arange(2, device=ids.device)).flatten().argsort(stable=True)
    found = m.expert(rows[order // 2])
    found = torch.empty_like(found).index_copy(0, order, found).view(*chosen.shape, -1)
    return m.head((found * weights[..., None]).sum(1) + rows).view(*ids.shape, -1)


def router():
    layers = {"router": nn.Linear(8, 2), "expert": mlp(8, 40, 8), "head": nn.Linear(8, 3)}
    return Lambda(routed, table=nn.Embedding(11, 8), **layers)


def truth_of(model, losses_fn):
    model = copy.deepcopy(model).cpu()
    with _disable_current_modes():
        return loop_over_losses(model, losses_fn)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("build", [every_layer, router])
def test_indices_on_the_device_take_one_wait_and_one_pass(device, build, dtype):
    model, ids = build().to(device), torch.randint(11, (6, 6))
    truth = truth_of(model, lambda model: by_user(model, ids, USERS))
    clipper, inputs = fastdp.Clipper(model, truth.middle_bound), (ids.to(device), USERS.to(device))
    for _ in range(2):
        model.zero_grad()
        with watch() as seen:
            with mixed(dtype == torch.bfloat16):
                losses = by_user(model, *inputs)
            assert passes_of(clipper, losses) == 1
    # The segment ops' PyTorch path has waits of its own.
    waits = {place: count for place, count in seen.waits.items() if "reference/" not in place}
    assert waits == {"fastdp/_engine/rows/tally.py:read_all: copy to cpu": 1}
    assert_clipped_sum(grads_of(model), truth, truth.middle_bound, TOLERANCE[dtype])


def test_tritons_segment_kernels_add_no_wait(device, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", "triton")
    model, x = mlp(3, 2, 9).to(device), torch.randn(6, 3)
    truth = truth_of(model, lambda model: by_user(model, x.double(), USERS))
    clipper = fastdp.Clipper(model, truth.middle_bound, routes={"0": "keep", "2": "ghost"})
    losses = by_user(model, x.to(device), USERS.to(device))
    with watch() as seen:
        clipper.backward(losses)
    assert seen.waits.total() == 1
    assert seen.named("triton.segments.ghost_tiles") and seen.named("triton.segments.product_tiles")
    assert_clipped_sum(grads_of(model), truth, truth.middle_bound, TOLERANCE[torch.float32])


def test_pairs_take_no_wait(device):
    model, x = mlp(4, 8, 2).to(device), torch.randn(6, 4, device=device)
    clipper = fastdp.Clipper(model, 1.0)
    for _ in range(2):
        with watch() as seen:
            each = wavy_losses(model, x)
            clipper.backward(each[:3] - each[3:])
    assert not seen.waits


@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_declared_owners(device, where):
    model, (ids, owners) = packing.decoder().float().to(device), packing.packed([2, 3, 5], 2)
    truth = truth_of(model, lambda model: packing.losses_of(model, ids, owners))
    clipper = fastdp.Clipper(model, truth.middle_bound)
    clipper.backward(
        packing.losses_of(model, ids.to(device), owners.to(device)), owners=owners.to(where)
    )
    assert_clipped_sum(grads_of(model), truth, truth.middle_bound, TOLERANCE[torch.float32])


def test_the_devices_attention_dropout_and_norms_are_proved(device):
    def forward(m, x):
        h = F.dropout(F.rms_norm(m.first(x), [64]), 0.1)[:, None]
        h = F.scaled_dot_product_attention(h, h, h, is_causal=True)
        return F.batch_norm(h, *torch.ones(2, 1, device=x.device))

    model = Lambda(forward, first=nn.Linear(4, 64)).to(device, torch.bfloat16)
    clipper, x = fastdp.Clipper(model, 1.0), torch.randn(4, 4, 4).to(device, torch.bfloat16)
    # The simulated device has no backward for the fused RMSNorm, so the proof is looked at alone.
    prepared = []
    clipper.__fastdp_core__.backward(wavy_losses(model, x), None, prepared.append)
    assert prepared[0]._rows.known == {}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_normalised_weight_that_is_worth_a_wait(device, dtype, monkeypatch):
    monkeypatch.setattr(derived, "_WORTH_A_WAIT", 0)
    model = nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 24, 3)).to(device)
    x = torch.randn(3, 16, 4)
    truth = truth_of(model, lambda model: wavy_losses(model, x.double()))
    clipper = fastdp.Clipper(model, truth.middle_bound)
    with mixed(dtype == torch.bfloat16):
        clipper.backward(wavy_losses(model, x.to(device)))
    assert "slow" not in str(clipper.plan)
    assert_clipped_sum(grads_of(model), truth, truth.middle_bound, TOLERANCE[dtype])
