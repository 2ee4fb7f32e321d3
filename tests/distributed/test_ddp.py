"""Two replicas equal one process."""

import copy
import gc
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

import fastdp
from fastdp import FastDPError
from fastdp._distributed import collectives
from fastdp.integrations.opacus.distributed import (
    DifferentiallyPrivateDistributedDataParallel as DPDDP,
)
from tests.distributed.pair import from_all, on_two_ranks, own_group
from tests.distributed.runs import (
    assert_epochs_like_loop,
    assert_same_bits,
    assert_standard_normal,
    assert_trains_like_loop,
    flat,
    numbered_loader,
    private,
    reference_step,
    rows,
    tokens,
)
from tests.training import make_private, records, small_model, train
from tests.truth import every_layer, loop, wavy_losses


@pytest.mark.parametrize(
    ("order", "options", "scalar"),
    [
        ("wrapper first", {}, False),
        ("wrapper first, unseen", {"gradient_as_bucket_view": True}, True),
        ("clipper first", {"find_unused_parameters": True}, True),
        ("clipper first", {"static_graph": True}, False),
    ],
)
@on_two_ranks
def test_uneven_batches_equal_one_process(order, options, scalar):
    inner = every_layer().double()
    inner.register_buffer("broadcast_by_ddp", torch.ones(3))
    inner.conv2d.to(memory_format=torch.channels_last)
    reference = copy.deepcopy(inner)
    bound = loop(reference, [tokens(8)]).middle_bound
    if order == "clipper first":
        optimizer, model = private(inner, bound), DDP(inner, **options)
    else:
        model = DDP(inner, **options)
        optimizer = private(inner if "unseen" in order else model, bound)
    with mock.patch.object(collectives, "_BUCKET_BYTES", 2000):
        assert_trains_like_loop(model, optimizer, reference, tokens, bound, scalar=scalar)


@on_two_ranks
def test_per_layer_clipping_names_the_inner_model():
    reference, model, bounds = small_model(), DDP(small_model()), {"0": 0.7, "2": 1.5}
    clipper = fastdp.Clipper(model, bounds, clipping="per_layer")
    assert_trains_like_loop(model, private(model, clipper=clipper), reference, rows, bounds)


@pytest.mark.slow
@on_two_ranks
def test_a_compiled_wrapper():
    reference, inner = small_model(), small_model()
    optimizer = private(inner, 2.0)
    model = torch.compile(DDP(inner), backend="aot_eager", dynamic=True)
    assert_trains_like_loop(model, optimizer, reference, rows, 2.0, steps=[([3], [5, 2])] * 2)


@pytest.mark.parametrize("wrapper", ["compiled", "DPDDP", "after a bare call", "frozen at first"])
@on_two_ranks
def test_an_older_wrapper_is_found_from_the_model_inside(wrapper):
    reference, inner = small_model(), small_model()
    inner.register_buffer("broadcast_by_ddp", torch.ones(3))
    model = DPDDP(inner) if wrapper == "DPDDP" else DDP(inner)
    if wrapper == "compiled":
        model = torch.compile(model, backend="aot_eager", dynamic=True)
    inner.requires_grad_(wrapper != "frozen at first")
    optimizer = private(inner, 2.0)
    inner.requires_grad_(True)
    if wrapper == "after a bare call":
        inner(rows(2))
    assert_trains_like_loop(model, optimizer, reference, rows, 2.0, steps=[([3], [5, 2])] * 2)
    optimizer.clipper.remove()


@on_two_ranks
def test_an_older_wrapper_of_a_subgroup_keeps_its_group():
    inner, reference, x = small_model(), small_model(), rows(4) + dist.get_rank()
    model = DDP(inner, process_group=own_group())
    optimizer = private(inner)
    optimizer.clipper.backward(wavy_losses(model, x))
    optimizer.step()
    reference_step(reference, [x], 1.0, 0.5 / 8)
    torch.testing.assert_close(flat(inner.parameters()), flat(reference.parameters()))


@pytest.mark.parametrize("end", ["found", "removed", "dropped"])
@on_two_ranks
def test_the_wait_for_an_older_wrapper_ends(end):
    hooks = nn.modules.module._global_forward_pre_hooks
    gc.collect()
    before, model = len(hooks), DDP(small_model())
    clipper = fastdp.Clipper(model.module, 1.0)
    assert len(hooks) == before + 1
    if end == "found":
        model(rows(2))
    elif end == "removed":
        clipper.remove()
    else:
        del model, clipper
        gc.collect()
    assert len(hooks) == before


@on_two_ranks
def test_the_wrapper_works_again_after_remove():
    model = DDP(small_model())
    clipper = fastdp.Clipper(model, 1.0)
    with model.no_sync():
        clipper.backward(wavy_losses(model, rows(3)))
    clipper.remove()
    model.zero_grad()
    model(rows(3) + dist.get_rank()).sum().backward()
    assert_same_bits(flat(p.grad for p in model.parameters()))


@pytest.mark.parametrize("wrap", ["DDP", "DPDDP", "afterwards", "not at all"])
@on_two_ranks
def test_the_engine_equals_one_process(wrap):
    model = {"DDP": DDP, "DPDDP": DPDDP}.get(wrap, lambda model: model)(small_model())
    loader = numbered_loader(batch_size=4)
    engine, model, optimizer, loader = make_private(
        None, model, loader, torch.optim.SGD(model.parameters(), lr=0.5), noise_multiplier=0.0
    )
    model = DDP(model) if wrap == "afterwards" else model
    manager = fastdp.BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=2, optimizer=optimizer
    )
    with manager as batches, mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        sizes = assert_epochs_like_loop(model, optimizer, batches, small_model())
    assert any(min(pair) == 0 and max(pair) > 2 for pair in sizes), sizes
    assert spy.call_count == 18
    assert engine.accountant.history == ((0.0, 1 / 6, 18),)


@on_two_ranks
def test_each_record_has_one_rank_and_the_full_rate():
    loader = fastdp.PoissonLoader(range(11), sample_rate=0.25, steps=2000, collate_fn=list)
    drawn = torch.tensor([i for draw in loader.batch_sampler for i in draw])
    counts = torch.stack(from_all(drawn.bincount(minlength=11)))
    assert ((counts > 0).sum(0) == 1).all()
    assert ((counts.sum(0) - 500).abs() < 4 * math.sqrt(2000 * 0.25 * 0.75)).all()


@on_two_ranks
def test_shuffled_batches_hold_each_record_once():
    torch.manual_seed(dist.get_rank())
    loader = DataLoader(numbered_loader().dataset, 5, shuffle=True)
    with pytest.warns(UserWarning, match="no amplification"):
        *_, loader = make_private(model=DDP(nn.Linear(4, 2)), loader=loader, poisson_sampling=False)
    drawn = from_all([int(number) for *_, numbers in loader for number in numbers])
    assert sorted(drawn[0] + drawn[1]) == list(range(24))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_two_ranks
def test_the_noise_is_that_of_one_process(dtype):
    model = DDP(nn.Linear(200, 200, dtype=dtype))
    optimizer, noises = private(model, 3.0, 2.0), []
    for _ in range(2):
        optimizer.zero_grad()
        optimizer.step()
        noises.append(flat(p.grad for p in model.parameters()).float() * 8 / 6)
        assert_standard_normal(noises[-1])
        assert_same_bits(flat(model.parameters()))
    assert_standard_normal((noises[0] - noises[1]) / math.sqrt(2))


@on_two_ranks
def test_the_noise_covers_the_largest_bound_of_any_rank():
    model = DDP(nn.Linear(200, 200))
    optimizer = private(model, 3.0, 1.0)
    if dist.get_rank() == 1:
        optimizer.clipper.backward(model(torch.ones(1, 200)).sum(1) * 0)
    optimizer.max_grad_norm = 1.0
    optimizer.step()
    assert_standard_normal(flat(p.grad for p in model.parameters()) * 8 / 3)


@on_two_ranks
def test_seeded_adaptive_steps_equal_those_of_one_process():
    shared, alone = DDP(small_model()), small_model()
    optimizers = [
        private(m, noise=0.5, clipper=fastdp.Clipper(m, 0.5, clipping="adaptive"), seed=1, **more)
        for m, more in ((shared, {}), (alone, {"process_group": own_group()}))
    ]
    for split in (3, 0, 8, 5):
        x = rows(8)
        own = x[:split] if dist.get_rank() else x[split:]
        for model, optimizer, batch in zip((shared, alone), optimizers, (own, x), strict=True):
            optimizer.zero_grad()
            optimizer.clipper.backward(model(batch).sin().sum(1))
            optimizer.step()
    assert optimizers[0].max_grad_norm == pytest.approx(optimizers[1].max_grad_norm, rel=1e-6)
    assert optimizers[0].max_grad_norm > 0.6
    assert len(set(from_all(optimizers[0].max_grad_norm))) == 1
    torch.testing.assert_close(flat(shared.parameters()), flat(alone.parameters()))


@on_two_ranks
def test_an_unwrapped_model_needs_a_group():
    model = small_model()
    with pytest.raises(FastDPError, match="process_group"):
        private(model).step()
    optimizer = private(model, 2.0, process_group=dist.group.WORLD)
    assert_trains_like_loop(model, optimizer, small_model(), rows, 2.0)
    with pytest.raises(TypeError, match="process_group"):
        private(model, process_group=2)


@on_two_ranks
def test_a_graph_that_is_alive_is_not_taken_for_a_wrapper():
    model = small_model()
    alive = model(rows(2))
    optimizer = private(model)
    optimizer.clipper.backward(wavy_losses(model, rows(2)))
    with pytest.raises(FastDPError, match="process_group"):
        optimizer.step()
    assert alive.grad_fn
    optimizer.clipper.remove()


@on_two_ranks
def test_a_group_of_one_trains_on_its_own():
    model, reference, x = small_model(), small_model(), rows(4) + dist.get_rank()
    optimizer = private(model, process_group=own_group())
    optimizer.clipper.backward(wavy_losses(model, x))
    optimizer.step()
    reference_step(reference, [x], 1.0, 0.5 / 8)
    torch.testing.assert_close(flat(model.parameters()), flat(reference.parameters()))
    _, model, optimizer, loader = make_private(process_group=own_group(), sample_rate=1.0)
    assert [len(x) for x, _ in loader] == [120]


@pytest.mark.parametrize(
    "cause",
    [
        "weights",
        "noise multipliers",
        "batch sizes",
        "max_grad_norm",
        "rates",
        "records",
        "budgets",
        "pipeline",
    ],
)
@on_two_ranks
def test_ranks_that_disagree_are_refused(cause):
    odd = cause if dist.get_rank() else None
    model = small_model()
    model[0].bias.data += 1e-9 * (odd == "weights")
    model[0].bias.requires_grad_(odd != "pipeline")
    engine, model, optimizer, loader = make_private(
        fastdp.PrivacyEngine(budget=(9.0, 1e-5) if odd == "budgets" else None),
        model=model,
        loader=DataLoader(records(120 - (odd == "records")), batch_size=30),
        noise_multiplier=1 + (odd == "noise multipliers"),
        expected_batch_size=30 + (odd == "batch sizes"),
        max_grad_norm=1 + (odd == "max_grad_norm"),
        sample_rate=0.25 + 0.25 * (odd == "rates"),
    )
    before = flat(model.parameters())
    with pytest.raises(FastDPError, match=f"The ranks have different .*{cause}"):
        train(model, optimizer, loader)
    assert torch.equal(before, flat(model.parameters())) and not len(engine.accountant)


@on_two_ranks
def test_replicas_that_drift_apart_are_stopped():
    optimizer = private(DDP(small_model()), noise=1.0)
    optimizer.param_groups[0]["lr"] += dist.get_rank()
    with pytest.raises(FastDPError, match="different weights"):
        for _ in range(65):
            optimizer.zero_grad()
            optimizer.step()


@on_two_ranks
def test_one_ranks_refusal_stops_the_step_on_all():
    engine, model, optimizer, loader = make_private(model=DDP(small_model()))
    x, _ = next(iter(loader))
    if dist.get_rank() == 0:
        optimizer.clipper.backward(wavy_losses(model, x))
    with pytest.raises(FastDPError, match=("Rank 1 refused", "backward got 0")[dist.get_rank()]):
        optimizer.step()
    assert not len(engine.accountant)
    if dist.get_rank() == 1:
        optimizer.clipper.backward(wavy_losses(model, x))
    optimizer.step()
    assert_same_bits(flat(model.parameters()))


@on_two_ranks
def test_the_budget_ends_on_the_same_step():
    engine = fastdp.PrivacyEngine(accountant="rdp", budget=(4.0, 1e-5))
    _, model, optimizer, loader = make_private(engine, DDP(small_model()))
    with pytest.raises(fastdp.BudgetExhausted):
        train(model, optimizer, loader)
    assert from_all(len(engine.accountant)) in ([1, 1], [2, 2])


@on_two_ranks
def test_loaders_that_do_not_deal_the_records_are_refused():
    data = records()
    with pytest.raises(FastDPError, match="DistributedSampler"):
        make_private(loader=DataLoader(data, 30, sampler=DistributedSampler(data)))
    loader = fastdp.PoissonLoader.from_data_loader(DataLoader(data, 30), distributed=False)
    _, model, optimizer, loader = make_private(model=DDP(small_model()), loader=loader)
    with pytest.raises(FastDPError, match="dealt its records to one process"):
        train(model, optimizer, loader)


@on_two_ranks
def test_join_is_refused():
    model = DDP(small_model())
    fastdp.Clipper(model, 1.0)
    with pytest.raises(FastDPError, match="join"), model.join():
        model(rows(2))
