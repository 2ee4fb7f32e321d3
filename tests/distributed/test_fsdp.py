"""Two ranks that shard a model equal one process."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import fastdp
from fastdp import FastDPError
from fastdp._engine.rows.probe import Probe
from tests.distributed.pair import from_all, on_two_ranks
from tests.distributed.runs import (
    UNEVEN,
    assert_epochs_like_loop,
    assert_standard_normal,
    assert_trains_like_loop,
    clipped_sums,
    cpu_mesh,
    cross_entropies,
    flat,
    numbered_loader,
    private,
    rows,
    sharded,
    tokens,
    whole,
)
from tests.engine.rows.programs import masked_apart
from tests.training import make_private, small_model
from tests.truth import Lambda, every_layer, loop, mlp, randomised, wavy_losses

TWO_PASS = {"schedule": "two_pass"}


def two_pass(model, bound=1.0, noise=0.0, **options):
    return private(model, noise=noise, clipper=fastdp.Clipper(model, bound, **TWO_PASS), **options)


def deep():
    blocks = (mlp(4, 5, 3), mlp(3, 7, 1), mlp(1, 6, 2))
    return randomised(nn.Sequential(*blocks)).double()


def language_model():
    """Tied weights, bare parameters, attention, a derived weight, and a block that runs twice."""

    def forward(m, ids):
        h = m.table(ids) + m.positions
        h = checkpoint(m.first, m.derived(m.first(h)), use_reentrant=False)
        return m.head(h * m.scale)

    model = Lambda(
        forward,
        table=nn.Embedding(11, 4),
        positions=nn.Parameter(torch.randn(6, 4)),
        first=nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True),
        derived=nn.Sequential(weight_norm(nn.Linear(4, 4)), nn.Tanh()),
        scale=nn.Parameter(torch.ones(4)),
        head=nn.Linear(4, 11, bias=False),
    )
    model.head.weight = model.table.weight
    return randomised(model).double()


@pytest.mark.parametrize(
    ("options", "scalar"),
    [
        ({}, False),
        ({"reshard_after_forward": False}, True),
        ({"shard_placement_fn": "last even axis", "reshard_after_forward": True}, False),
    ],
)
@on_two_ranks
def test_uneven_batches_equal_one_process(options, scalar):
    def last_even_axis(parameter):
        return Shard(parameter.dim() - 1) if parameter.shape[-1] % 2 == 0 else None

    if "shard_placement_fn" in options:
        options["shard_placement_fn"] = last_even_axis
    reference = every_layer().double()
    bound = loop(reference, [tokens(8)]).middle_bound
    model = copy.deepcopy(reference)
    sharded(model, [model.table, model.up, model.conv2d, [model.instance, model.conv1d]], **options)
    optimizer, steps = two_pass(model, bound), UNEVEN[:2] if options else UNEVEN
    assert_trains_like_loop(model, optimizer, reference, tokens, bound, steps=steps, scalar=scalar)


@on_two_ranks
def test_a_language_model():
    reference = language_model()
    bound = loop(reference, [tokens(8)]).middle_bound
    model = copy.deepcopy(reference)
    sharded(model, [model.first, model.derived])
    steps = [([2], [5]), ([], [3, 1]), ([3], [3])]
    assert_trains_like_loop(model, two_pass(model, bound), reference, tokens, bound, steps=steps)


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@on_two_ranks
def test_per_layer_clipping(schedule):
    reference = deep()
    model = sharded(copy.deepcopy(reference))
    clipper = fastdp.Clipper(model, 1.5, clipping="per_layer", schedule=schedule)
    bounds = {f"{block}.{layer}": 1.5 / math.sqrt(6) for block in range(3) for layer in (0, 2)}
    assert_trains_like_loop(model, private(model, clipper=clipper), reference, rows, bounds)


@on_two_ranks
def test_pruned_probes():
    """Only the first block is probed, by passes whose number differs between the ranks."""
    reference = deep()
    reference[0].append(Lambda(lambda m, h: masked_apart(h[:, None])[:, 0]))
    reference[2].requires_grad_(False)
    model = sharded(copy.deepcopy(reference))
    steps = [([3, 2, 2], [1, 1]), ([2], [4]), ([3], [2, 9])]
    with mock.patch.object(Probe, "_run", autospec=True, side_effect=Probe._run) as spy:
        assert_trains_like_loop(model, two_pass(model, 0.5), reference, rows, 0.5, steps=steps)
    pruned = sum(call.args[2] is not None for call in spy.call_args_list)
    assert len(set(from_all(pruned))) == 2


@on_two_ranks
def test_ranks_may_take_different_paths():
    def forward(m, x):
        return m.head(torch.stack([(m.left if row[0] > 0 else m.right)(row[None])[0] for row in x]))

    reference = Lambda(forward, left=mlp(4, 3), right=mlp(4, 3), head=mlp(3, 2)).double()
    model, steps = sharded(copy.deepcopy(reference)), [([1], [1])] * 4
    assert_trains_like_loop(model, two_pass(model, 0.5), reference, rows, 0.5, steps=steps)


@pytest.mark.parametrize("layout", ["in part", "replicated", "one replica"])
@on_two_ranks
def test_other_layouts(layout):
    reference = deep()
    model = copy.deepcopy(reference)
    if layout == "in part":
        fully_shard(model[1], mesh=cpu_mesh())
    else:
        shape = (2, 1) if layout == "replicated" else (1, 2)
        sharded(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")))
    assert_trains_like_loop(model, two_pass(model, 0.8), reference, rows, 0.8, steps=UNEVEN[:2])


@on_two_ranks
def test_the_engine_equals_one_process():
    model = sharded(small_model())
    engine, model, optimizer, loader = make_private(
        None,
        model,
        numbered_loader(batch_size=4),
        torch.optim.SGD(model.parameters(), lr=0.5),
        noise_multiplier=0.0,
        grad_sample_mode="hooks_fsdp",
    )
    with fastdp.BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=2, optimizer=optimizer
    ) as batches:
        sizes = assert_epochs_like_loop(model, optimizer, batches, small_model())
    assert any(min(pair) == 0 and max(pair) > 2 for pair in sizes), sizes
    assert engine.accountant.history == ((0.0, 1 / 6, 18),)


@on_two_ranks
def test_opacus_s_ghost_mode():
    _, model, optimizer, criterion, loader = make_private(
        model=sharded(small_model()), grad_sample_mode="ghost_fsdp", noise_multiplier=0.0
    )
    x, y = next(iter(loader))
    criterion(model(x), y).backward()
    inputs = [torch.cat(from_all(part)) for part in (x, y)]
    sums = clipped_sums(loop(small_model(), inputs, cross_entropies), optimizer.max_grad_norm)
    torch.testing.assert_close(flat(p.grad for p in model.parameters()), flat(sums.values()))


@on_two_ranks
def test_a_forward_without_a_backward_sees_the_update():
    model, x = sharded(nn.Linear(4, 2).double(), []), rows(3)
    optimizer = two_pass(model, noise=1.0)
    if dist.get_rank():
        model(x)
    optimizer.step()
    torch.testing.assert_close(model(x), x @ whole(model.weight).T + whole(model.bias))
    model.reshard()
    torch.testing.assert_close(model(x), x @ whole(model.weight).T + whole(model.bias))


@pytest.mark.parametrize("seed", [None, 7])
@on_two_ranks
def test_each_shard_has_its_own_noise_of_the_full_variance(seed):
    model = nn.Sequential(nn.Linear(200, 200, bias=False), nn.Linear(200, 100, bias=False))
    fully_shard(model[0], mesh=cpu_mesh())
    two_pass(model, 3.0, 2.0, seed=seed).step()
    parts = [*from_all(model[0].weight.grad.to_local()), model[1].weight.grad]
    first, second, replicated = (part.flatten() * 8 / 6 for part in parts)
    for noise in (first, second, replicated):
        assert_standard_normal(noise)
    assert_standard_normal((first + second + replicated) / math.sqrt(3))


@pytest.mark.parametrize("options", [TWO_PASS, {"clipping": "per_layer"}])
@on_two_ranks
def test_no_full_size_sum_outlasts_its_block(options):
    model = sharded(deep())
    clipper, held = fastdp.Clipper(model, 1.0, **options), []
    sums = clipper.__fastdp_core__.sum

    def watch(sample_grads, factors):
        held.append({slot.name[0] for slot in (*sums.pending, *sample_grads)})
        assert all(slot.parameter.grad is None for slot in clipper.__fastdp_core__.slots)

    sums.hooks.adding.register(watch)
    clipper.backward(wavy_losses(model, rows(4)))
    assert {frozenset(blocks) for blocks in held} == set(map(frozenset, "012"))
    assert not sums.pending
    assert not any(
        slot.parameter.untyped_storage().nbytes() for slot in clipper.__fastdp_core__.slots
    )


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@on_two_ranks
def test_16_bit_sums_are_reduced_and_held_in_32(stored):
    policy = MixedPrecisionPolicy(torch.bfloat16)
    model = sharded(nn.Sequential(nn.Linear(2, 2, bias=False, dtype=stored)), mp_policy=policy)
    optimizer = two_pass(model, 1000.0)
    # In bf16, 256 + 1 is 256.
    for value in ((256, 1, -256), (1, 1))[dist.get_rank()]:
        optimizer.clipper.backward(model(torch.full((1, 2), float(value))).float().sum(1))
    optimizer.step()
    assert (whole(model[0].weight.grad) == 3 / 8).all()


@on_two_ranks
def test_one_ranks_refusal_stops_the_backward_on_all():
    reference = deep()
    model = sharded(copy.deepcopy(reference))
    optimizer, x = two_pass(model), rows(3)
    for idle in (False, True):
        with pytest.raises(FastDPError, match=("rank 1 failed", "mixes")[dist.get_rank()]):
            if idle and dist.get_rank() == 0:
                optimizer.step()
            losses = wavy_losses(model, x)
            optimizer.clipper.backward(losses.cumsum(0) if dist.get_rank() else losses)
    assert_trains_like_loop(model, optimizer, reference, rows, 1.0, steps=[([2], [3])])


@pytest.mark.parametrize("set_to_none", [True, False])
@on_two_ranks
def test_clearing_one_ranks_sums_is_refused(set_to_none):
    model, x = sharded(deep()), rows(2)
    optimizer = two_pass(model)
    optimizer.clipper.backward(wavy_losses(model, x))
    if dist.get_rank():
        optimizer.zero_grad(set_to_none)
        optimizer.clipper.backward(wavy_losses(model, x))
    with pytest.raises(FastDPError, match="Only some ranks"):
        optimizer.step()


@on_two_ranks
def test_no_unclipped_gradient_reaches_a_shard():
    model = sharded(deep())
    fastdp.Clipper(model, 1.0, **TWO_PASS)
    with pytest.raises(FastDPError, match="cannot clip"):
        model[0][0].weight.square().sum().backward()
    with pytest.raises(FastDPError, match="cannot clip"):
        torch.autograd.backward(model(rows(2)).as_subclass(torch.Tensor).sum())
    assert all(parameter.grad is None for parameter in model.parameters())


@on_two_ranks
def test_remove_gives_fsdp_its_reduction_back():
    reference, x = deep(), rows(3)
    model = sharded(copy.deepcopy(reference))
    fastdp.Clipper(model, 5.0, **TWO_PASS)
    clipper = fastdp.Clipper(model, 1e9, **TWO_PASS)
    clipper.backward(wavy_losses(model, x))
    unclipped = flat(clipped_sums(loop(reference, [x]), 1e9).values())
    torch.testing.assert_close(flat(p.grad for p in model.parameters()), 2 * unclipped)
    clipper.remove()
    model.zero_grad()
    wavy_losses(model, x).sum().backward()
    torch.testing.assert_close(flat(p.grad for p in model.parameters()), unclipped)
