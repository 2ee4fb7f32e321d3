from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from fastdp import BatchMemoryManager, FastDPError
from fastdp.privacy.schedules import ExponentialNoise
from tests.training import (
    backward,
    make_private,
    records,
    repeatable_sampling,  # noqa: F401
    small_model,
    train,
    weights,
)


def seeded(**options):
    return make_private(noise_generator=torch.Generator().manual_seed(1), **options)


def split(loader, optimizer, size=8, pad=False):
    return BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=size, optimizer=optimizer, pad=pad
    )


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize(
    ("size", "batch_size", "workers"), [(120, 30, 0), (120, 30, 1), (12, 1, 0)]
)
def test_physical_batches_equal_the_large_batch(size, batch_size, workers, pad, request):
    original = DataLoader(records(size), batch_size, num_workers=workers)
    whole_engine, whole, optimizer, loader = seeded(loader=original)
    schedule = ExponentialNoise(optimizer, gamma=0.9)
    for batch in loader:
        train(whole, optimizer, [batch])
        schedule.step()

    request.getfixturevalue("repeatable_sampling")()
    engine, model, optimizer, loader = seeded(loader=original)
    schedule = ExponentialNoise(optimizer, gamma=0.9)
    with split(loader, optimizer, pad=pad) as batches:
        for index, (x, y) in enumerate(batches):
            assert len(x) == 8 if pad else len(x) <= 8
            if index % 2:
                backward(model, (x, y))
            else:
                optimizer.clipper.backward(F.cross_entropy(model(x), y, reduction="none"))
            optimizer.step(), schedule.step()
            (model, optimizer)[index % 3 == 0].zero_grad(set_to_none=index % 5 == 0)
    torch.testing.assert_close(weights(model), weights(whole), rtol=1e-12, atol=1e-14)
    assert engine.accountant.history == whole_engine.accountant.history


def test_a_16_bit_sum_stays_in_fp32_between_physical_batches():
    model = torch.nn.Linear(1, 1, bias=False).bfloat16()
    loader = DataLoader(torch.ones(600, 1).bfloat16(), 600)
    options = {"noise_multiplier": 0, "max_grad_norm": 2}
    _, _, optimizer, loader = make_private(model=model, loader=loader, **options)
    with split(loader, optimizer, size=1) as batches:
        for x in batches:
            optimizer.zero_grad()
            optimizer.clipper.backward(model(x))
            optimizer.step()
    assert model.weight.grad.item() == 1


@pytest.mark.parametrize("pad", [False, True])
def test_a_draw_that_was_left_halfway_does_not_join_the_next(pad, request):
    results = []
    for interrupted in (False, True):
        engine, model, optimizer, loader = seeded(model=small_model())
        with split(loader, optimizer, pad=pad) as batches:
            train(model, optimizer, islice(batches, 2 * interrupted))
            assert optimizer.accumulating == interrupted
            request.getfixturevalue("repeatable_sampling")()
            train(model, optimizer, loader)
        assert len(engine.accountant) == 4
        results.append(weights(model))
    assert torch.equal(*results)


def test_padded_batches_compile_once():
    graphs = []
    model = torch.compile(small_model(), backend=lambda graph, _: graphs.append(1) or graph)
    engine, model, optimizer, loader = make_private(model=model)
    with split(loader, optimizer, pad=True) as batches:
        train(model, optimizer, batches)
    assert (len(graphs), len(engine.accountant)) == (1, 4)


def test_losing_the_earlier_parts_of_a_draw_is_refused():
    _, model, optimizer, loader = make_private()
    with split(loader, optimizer) as batches:
        first, second = islice(batches, 2)
        train(model, optimizer, [first])
        backward(model, second)
        with pytest.raises(FastDPError, match="were dropped"):
            train(model, optimizer, [second])


def test_padded_batches_that_are_read_ahead_or_skipped_are_refused():
    _, model, optimizer, loader = make_private()
    with split(loader, optimizer, pad=True) as batches:
        rebuilt = DataLoader(batches.dataset, batch_sampler=batches.batch_sampler)
        for wrong in (islice(batches, 1, None), rebuilt):
            with pytest.raises(FastDPError, match="padding"):
                train(model, optimizer, wrong)


def test_padding_never_counts_for_a_model_that_was_not_told_of_it():
    engine, model, optimizer, loader = make_private()
    other = make_private(engine, loader=loader)
    with split(loader, other[2], pad=True) as batches, pytest.raises(FastDPError, match="padding"):
        train(model, optimizer, batches)


def test_it_needs_the_loader_that_the_optimizer_accounts():
    _, _, optimizer, loader = make_private()
    with pytest.raises(FastDPError, match="make_private"):
        split(make_private()[3], optimizer)
    with pytest.raises(TypeError, match="DPOptimizer"):
        split(loader, optimizer.original_optimizer)
    with pytest.raises(ValueError, match="max_physical_batch_size"):
        split(loader, optimizer, size=0)


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("size", [7, 30, 64])
def test_a_loop_that_stops_at_len_takes_every_step(size, pad):
    engine, model, optimizer, loader = seeded()
    with split(loader, optimizer, size, pad) as batches:
        for _ in range(5):
            train(model, optimizer, islice(batches, len(batches)))
    assert len(engine.accountant) == 20
