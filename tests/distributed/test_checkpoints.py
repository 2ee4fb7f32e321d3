"""Checkpoints of several ranks, and what is left when one of them dies."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastdp
from tests.distributed.pair import Processes, from_all, on_two_ranks
from tests.distributed.runs import flat, sharded
from tests.training import backward, make_private, small_model, train

pytestmark = pytest.mark.slow

WRAPPERS = {"DDP": DistributedDataParallel, "FSDP2": sharded, "none": lambda model: model}


def run(wrapper):
    model = WRAPPERS[wrapper](small_model())
    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    return make_private(fastdp.PrivacyEngine(accountant="rdp"), model, optimizer=adam)


def moments(optimizer):
    return flat(state["exp_avg_sq"] for state in optimizer.state.values())


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
@on_two_ranks
def test_a_checkpoint_fits_every_layout(wrapper, tmp_path):
    engine, model, optimizer, loader = run(wrapper)
    train(model, optimizer, loader)
    path = tmp_path / "run.pt"
    if wrapper == "FSDP2" or dist.get_rank() == 0:
        engine.save_checkpoint(path=path, module=model, optimizer=optimizer)
    if wrapper == "DDP":
        dist.barrier()
    saved = flat(model.parameters()), moments(optimizer)
    train(model, optimizer, [next(iter(loader))])
    # The ranks took the same steps, so going back adds none and refunds none.
    runs = [(engine, model, optimizer, loader, 5), *((*run(other), 4) for other in WRAPPERS)]
    for engine, model, optimizer, loader, steps in runs:
        engine.load_checkpoint(path=path, module=model, optimizer=optimizer)
        assert torch.equal(flat(model.parameters()), saved[0])
        assert torch.equal(moments(optimizer), saved[1])
        train(model, optimizer, [next(iter(loader))])
        assert from_all(len(engine.accountant)) == [steps + 1] * 2


@on_two_ranks
def test_a_checkpoint_that_only_one_rank_loads_is_noticed(tmp_path):
    engine, model, optimizer, loader = run("DDP")
    train(model, optimizer, loader)
    engine.save_checkpoint(path=tmp_path / "run.pt", module=model)
    engine, model, optimizer, loader = run("DDP")
    if dist.get_rank() == 0:
        engine.load_checkpoint(path=tmp_path / "run.pt", module=model)
    with pytest.raises(fastdp.FastDPError, match="same checkpoint on every rank"):
        train(model, optimizer, loader)


@on_two_ranks
def test_a_failed_save_fails_on_every_rank(tmp_path):
    engine, model, *_ = run("FSDP2")
    with pytest.raises(OSError, match=("does not exist", "error of rank 0")[dist.get_rank()]):
        engine.save_checkpoint(path=tmp_path / "missing" / "run.pt", module=model)


def train_until_killed(wrapper, path):
    engine, model, optimizer, loader = run(wrapper)
    for step, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        if step == 4 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        backward(model, batch)
        optimizer.step()
        if step == 2:
            weights = {"weights": flat(model.parameters())}
            engine.save_checkpoint(path=path, module=model, checkpoint_dict=weights)


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_a_killed_rank_ends_the_other_and_leaves_the_checkpoint(wrapper, tmp_path):
    pair, path = Processes(), tmp_path / "run.pt"
    try:
        answers = dict(pair.answers(train_until_killed, wrapper=wrapper, path=path))
    finally:
        pair.close()
    assert answers[1] == (False, "died")
    assert not answers[0][0] and "by peer" in answers[0][1]
    engine, model, *_ = run("none")
    saved = engine.load_checkpoint(path=path, module=model)
    assert torch.equal(flat(model.parameters()), saved["weights"])
    expected = fastdp.Accountant("rdp")
    expected.step(noise_multiplier=1.0, sample_rate=0.25, steps=2)
    assert engine.get_epsilon(1e-5) == expected.get_epsilon(1e-5)
