"""Steps are not lost on the way around the engine's own checkpoints."""

import copy

import pytest

import fastdp
from tests.training import backward, make_private, repeatable_sampling, train, weights  # noqa: F401


def test_the_optimizers_state_carries_the_spent_budget():
    first, *run = make_private()
    train(*run)
    second, *resumed = make_private()
    for _ in range(2):
        resumed[1].load_state_dict(run[1].state_dict())
    train(*resumed)
    assert len(second.accountant) == 2 * len(first.accountant) == 8


def test_a_state_that_is_loaded_before_accounting_starts():
    _, model, optimizer, loader = make_private()
    train(model, optimizer, loader)
    resumed = fastdp.DPOptimizer(optimizer.original_optimizer, optimizer.clipper, 1.0, 30)
    resumed.load_state_dict(optimizer.state_dict())
    resumed.account(loader, accountant := fastdp.Accountant())
    assert len(accountant) == 4


def test_copies_of_an_accountant_merge_without_loss():
    original = fastdp.Accountant()
    original.step(noise_multiplier=1.0, sample_rate=0.1, steps=10)
    copied = copy.deepcopy(original)
    for accountant in (original, copied):
        accountant.step(noise_multiplier=1.0, sample_rate=0.1, steps=100)
    original.load_state_dict(copied.state_dict())
    assert len(original) == 210


def test_a_step_of_the_inner_optimizer_is_refused():
    _, model, optimizer, loader = make_private()
    before = weights(model)
    backward(model, next(iter(loader)))
    with pytest.raises(fastdp.FastDPError, match="stepped directly"):
        optimizer.original_optimizer.step()
    assert weights(model).equal(before)
    optimizer.clipper.remove()
    optimizer.original_optimizer.step()
    assert not weights(model).equal(before)
