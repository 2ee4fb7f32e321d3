"""A step is accounted if it is of one fresh Poisson batch, and refused otherwise."""

import pickle
from itertools import islice

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastdp
from fastdp import FastDPError
from fastdp.privacy import schedules
from tests.training import (
    backward,
    make_private,
    records,
    repeatable_sampling,  # noqa: F401
    small_model,
    train,
    weights,
)
from tests.truth import flat_grad


def reuse(model, optimizer, loader):
    batch = next(iter(loader))
    train(model, optimizer, [batch])
    return lambda: train(model, optimizer, [batch])


def step_twice(model, optimizer, loader):
    train(model, optimizer, islice(loader, 1))
    optimizer.zero_grad()
    return optimizer.step


def other_loader(model, optimizer, loader):
    return lambda: train(model, optimizer, DataLoader(records(), 30, shuffle=True))


def other_loader_alongside(model, optimizer, loader):
    pairs = zip(loader, DataLoader(records(), 7), strict=False)
    return lambda: train(model, optimizer, (other for _, other in pairs))


def copied_loader(model, optimizer, loader):
    return lambda: train(model, optimizer, pickle.loads(pickle.dumps(loader)))


def accumulate(model, optimizer, loader):
    batches = iter(loader)
    backward(model, next(batches))
    return lambda: backward(model, next(batches))


def accumulate_across_epochs(model, optimizer, loader):
    backward(model, next(iter(loader)))
    return lambda: backward(model, next(iter(loader)))


def backward_twice(model, optimizer, loader):
    batch = next(iter(loader))
    backward(model, batch)
    return lambda: backward(model, batch)


def skip(model, optimizer, loader):
    return lambda: train(model, optimizer, islice(loader, 1, None))


def no_backward(model, optimizer, loader):
    next(iter(loader))
    return optimizer.step


def filter_rows(model, optimizer, loader):
    return lambda: train(model, optimizer, ((x[:5], y[:5]) for x, y in loader))


MISUSES = [reuse, step_twice, other_loader, other_loader_alongside, accumulate, backward_twice]
MISUSES += [accumulate_across_epochs, copied_loader, skip, no_backward, filter_rows]


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_is_refused_before_anything_is_released(misuse):
    engine, model, optimizer, loader = make_private()
    attempt = misuse(model, optimizer, loader)
    before, steps = weights(model), len(engine.accountant)
    with pytest.raises(FastDPError, match=r"cannot be accounted|never stepped"):
        attempt()
    assert torch.equal(weights(model), before) and len(engine.accountant) == steps
    train(model, optimizer, loader)
    assert len(engine.accountant) == steps + 4


def test_batches_that_workers_read_ahead_do_not_cover_for_a_reused_one():
    loader = fastdp.PoissonLoader(records(8), sample_rate=1.0, steps=5, num_workers=1)
    engine, model, optimizer, loader = make_private(loader=loader, expected_batch_size=8)
    batches = iter(loader)
    first = next(batches)
    with pytest.raises(FastDPError, match="without a fresh batch"):
        train(model, optimizer, [first, first])
    train(model, optimizer, batches)
    assert engine.accountant.history == ((1.0, 1.0, 5),)


def test_two_models_cannot_share_a_draw():
    engine, first, first_optimizer, loader = make_private()
    _, second, second_optimizer, _ = make_private(engine, loader=loader)
    batch = next(iter(loader))
    backward(first, batch), backward(second, batch)
    first_optimizer.step()
    with pytest.raises(FastDPError, match="fresh batch"):
        second_optimizer.step()


@pytest.mark.parametrize("workers", [0, 1])
def test_peeking_evaluating_breaking_and_reading_ahead_are_fine(workers):
    original = DataLoader(records(), 30, num_workers=workers, persistent_workers=workers > 0)
    engine, model, optimizer, loader = make_private(loader=original)
    next(iter(loader))
    train(model, optimizer, islice(loader, 2))
    train(model, optimizer, list(loader))
    for batch in loader:
        train(model, optimizer, [batch])
        if not workers:
            assert len(list(loader)) == 4
    assert engine.accountant.history == ((1.0, 0.25, 10),)


def test_64_samples_as_four_backward_calls_equal_one():
    results = []
    for size in (64, 16):
        engine, model, optimizer, loader = make_private(
            loader=DataLoader(records(64), 64), noise_generator=torch.Generator().manual_seed(1)
        )
        for x, y in loader:
            for part in zip(x.split(size), y.split(size), strict=True):
                backward(model, part)
            optimizer.step()
        assert len(engine.accountant) == 1
        results.append(weights(model))
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("how", ["backward", "no backward", "one row"])
def test_an_empty_batch_is_an_accounted_step_of_noise_alone(how):
    dataset = [{"x": torch.full([100], 1e3), "name": "a"}] * 4
    model = nn.ModuleDict({"used": nn.Linear(100, 100), "unused": nn.Linear(100, 100)})
    engine, _, optimizer, loader = make_private(
        model=model,
        loader=DataLoader(dataset, 2),
        sample_rate=1e-9,
        noise_multiplier=1e-3,
        rand_on_empty=how == "one row",
    )
    batch = next(iter(loader))
    assert len(batch["name"]) == len(batch["x"]) == (how == "one row")
    if how != "no backward":
        optimizer.clipper.backward(model.used(batch["x"]).sum(1))
    optimizer.step()
    for layer in model.values():
        assert flat_grad(layer).square().mean().sqrt() == pytest.approx(0.9e-3 / 2, rel=0.04)
    assert engine.accountant.history == ((1e-3, 1e-9, 1),)


def test_shuffled_batches_get_no_amplification():
    shuffled = DataLoader(records(), 30, shuffle=True)
    with pytest.warns(UserWarning, match="no amplification"):
        engine, model, optimizer, loader = make_private(loader=shuffled, poisson_sampling=False)
    assert [len(x) for x, _ in loader] == [30] * 4
    train(model, optimizer, loader)
    for noise, batch in zip((2.0, 3.0, 0.5, 2.0), loader, strict=True):
        optimizer.noise_multiplier = noise
        train(model, optimizer, [batch])
    assert engine.accountant.history == ((1.0, 1.0, 1), (2.0, 1.0, 1), (0.5, 1.0, 1))
    with pytest.raises(FastDPError, match="not Poisson"):
        optimizer.account(shuffled, engine.accountant)


def test_the_budget_stops_training_with_the_model_inside_it():
    engine = fastdp.PrivacyEngine(accountant="rdp", budget=(1.0, 1e-5))
    _, model, optimizer, loader = make_private(engine, noise_multiplier=4.0)
    with pytest.raises(fastdp.BudgetExhausted):
        for batch in (batch for _ in range(10) for batch in loader):
            before = weights(model)
            train(model, optimizer, [batch])
    assert torch.equal(weights(model), before)
    assert 0.9 < engine.get_epsilon(1e-5) <= 1


@pytest.mark.parametrize(("during", "after"), [(3.0, 1.0), (1.0, 3.0)])
def test_noise_follows_the_largest_bound_behind_the_sums(during, after):
    model = nn.Linear(100, 100)
    clipper = fastdp.Clipper(model, during)
    optimizer = fastdp.DPOptimizer(torch.optim.SGD(model.parameters()), clipper, 1.0, 1, seed=0)
    clipper.backward(model(torch.zeros(2, 100)).sum(1) * 0)
    clipper.max_grad_norm = after
    for expected in (3.0, after):
        optimizer.step()
        assert flat_grad(model).std() == pytest.approx(expected, rel=0.03)
        optimizer.zero_grad()


def test_schedules_are_accounted_and_change_the_clipping():
    engine, model, optimizer, loader = make_private(model=small_model())
    noise = schedules.StepNoise(optimizer, step_size=2, gamma=0.5)
    bound = schedules.LambdaGradClip(optimizer, scheduler_function=lambda step: 10.0**-step)
    for step, batch in enumerate(loader):
        optimizer.zero_grad()
        backward(model, batch)
        assert flat_grad(model).norm() <= len(batch[0]) * 0.9 * 10.0**-step
        optimizer.step(), noise.step(), bound.step()
    assert engine.accountant.history == ((1.0, 0.25, 2), (0.5, 0.25, 2))
