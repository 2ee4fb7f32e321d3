"""Correlated noise, truncated draws and users, on two ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import fastdp
from tests.distributed.pair import from_all, on_two_ranks
from tests.distributed.runs import assert_same_bits, flat, sharded
from tests.privacy import test_units as units
from tests.privacy.correlated import assert_autocovariance, noise_of_steps
from tests.training import make_private, small_model, train


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fsdp with a seed"])
@on_two_ranks
def test_correlated_noise_is_that_of_one_process(kind):
    model = nn.Sequential(nn.Linear(100, 200, bias=False), nn.Linear(200, 100, bias=False))
    options = {"noise_generator": torch.Generator()} if "seed" in kind else {}
    engine, model, optimizer, loader = make_private(
        model=DDP(model) if kind == "ddp" else sharded(model),
        loader=DataLoader(torch.zeros(40, 100), batch_size=10),
        **{"noise_correlation": 0.8, "sampling_period": 3} | options,
    )
    manager = fastdp.BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=4, optimizer=optimizer
    )
    with manager as batches:
        series = torch.cat([noise_of_steps(model, optimizer, batches, flat) for _ in range(2)])
        assert len(set(from_all(len(batches)))) == 1
    assert_same_bits(series)
    assert_autocovariance(series, 0.8)
    # Each quarter is one rank's shard of one layer.
    assert (series[-1].view(4, -1).corrcoef() - torch.eye(4)).abs().max() < 0.05
    assert len(set(from_all(engine.accountant.history))) == 1 and len(engine.accountant) == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda rank: {"sampling_period": 2 + rank}, "values of sampling_period"),
        (lambda rank: {"sampling_period": 2, "noise_correlation": rank / 2}, "noise_correlation"),
        (
            lambda rank: {"privacy_unit": torch.arange(120).roll(rank) // 2},
            "values of privacy_unit",
        ),
    ],
    ids=["period", "correlation", "units"],
)
def test_ranks_that_differ_are_refused(options, message):
    _differing(each=[options(rank) for rank in range(2)], message=message)


@on_two_ranks
def _differing(each, message):
    _, model, optimizer, loader = make_private(model=DDP(small_model()), **each[dist.get_rank()])
    with pytest.raises(fastdp.FastDPError, match=message):
        train(model, optimizer, loader)


@on_two_ranks
def test_each_rank_cuts_its_own_share_as_if_it_had_as_many_records():
    loader = fastdp.PoissonLoader(range(5), sample_rate=1.0, steps=600, max_batch_size=5)
    assert loader.batch_sampler.scheme[-2:] == (2, 3)
    counts = sum(from_all(torch.cat(list(loader)).bincount(minlength=5)))
    assert (counts - 400).abs().max() < 55


@pytest.mark.parametrize("limit", [None, 3])
@on_two_ranks
def test_users_are_clipped_whole_on_the_rank_that_draws_them(limit):
    units.assert_close(units.stepped(units.scalar, limit=limit), units.looped())
