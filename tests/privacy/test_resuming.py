"""Steps are not lost on the way around the engine's own checkpoints."""

import copy
import json
import os

import pytest
import torch

import fastdp
from fastdp.privacy.atomic_file import replacing
from tests.training import backward, make_private, repeatable_sampling, small_model, train, weights  # noqa: F401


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


def test_a_state_that_the_plain_optimizer_loads_before_make_private():
    _, *run = make_private()
    train(*run)
    model = small_model()
    plain = torch.optim.SGD(model.parameters(), lr=0.1)
    plain.load_state_dict(run[1].state_dict())
    assert len(make_private(model=model, optimizer=plain)[0].accountant) == 4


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


def test_resuming_by_hand_from_a_checkpoints_optimizer_state(tmp_path):
    first, model, optimizer, loader = make_private()
    train(model, optimizer, loader)
    first.save_checkpoint(path=tmp_path / "c.pt", module=model, optimizer=optimizer)
    state = torch.load(tmp_path / "c.pt")["optimizer_state_dict"]
    second, *resumed = make_private()
    resumed[1].load_state_dict(state)
    train(*resumed)
    assert len(second.accountant) == 8

    # The checkpoints of release 0.1.0 have the steps only under a key of their own.
    del state["fastdp"]["accountant"]
    third, *resumed = make_private()
    resumed[1].load_state_dict(state)
    with pytest.raises(fastdp.FastDPError, match="has taken 4 steps, but only 0"):
        train(*resumed)
    third.accountant.load_state_dict(first.accountant.state_dict())
    train(*resumed)
    assert len(third.accountant) == 8


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_forks_of_an_accountant_merge_without_loss(tmp_path):
    accountant = fastdp.Accountant()
    accountant.step(noise_multiplier=1.0, sample_rate=0.1, steps=10)
    for name in "ab":
        if not (child := os.fork()):
            try:
                accountant.step(noise_multiplier=1.0, sample_rate=0.1, steps=100)
                (tmp_path / name).write_text(json.dumps(accountant.state_dict()))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    for name in "ab":
        accountant.load_state_dict(json.loads((tmp_path / name).read_text()))
    assert len(accountant) == 210


def test_a_save_removes_what_a_killed_one_left_but_not_what_another_is_writing(tmp_path):
    engine, model, *_ = make_private()
    (tmp_path / f".{'0' * 32}.partial").write_bytes(b"half")
    (tmp_path / "mine.partial").write_bytes(b"the user's")
    with replacing(tmp_path / "other.pt") as file:
        file.write(b"whole")
        file.flush()
        engine.save_checkpoint(path=tmp_path / "c.pt", module=model)
    assert {path.name for path in tmp_path.iterdir()} == {"c.pt", "other.pt", "mine.partial"}
