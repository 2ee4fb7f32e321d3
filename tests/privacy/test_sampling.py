import dataclasses
import random
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils import data

from fastdp import FastDPError, PoissonLoader
from fastdp.privacy import sampling
from fastdp.privacy.sampling import PoissonSampler


@pytest.mark.parametrize(("size", "rate"), [(6, 0.3), (6, 0.8), (1, 0.5)])
def test_every_subset_comes_as_often_as_independent_coins_give_it(size, rate, monkeypatch):
    monkeypatch.setattr(sampling, "_entropy", random.Random(0).randbytes)
    subsets = [sum(1 << i for i in batch) for batch in PoissonSampler(size, rate, 20_000)]
    members = np.array([subset.bit_count() for subset in range(2**size)])
    expected = 20_000 * rate**members * (1 - rate) ** (size - members)
    assert stats.chisquare(np.bincount(subsets, minlength=2**size), expected).pvalue > 0.001


def test_large_draws_are_binomial_up_to_the_last_record(monkeypatch):
    monkeypatch.setattr(sampling, "_entropy", random.Random(0).randbytes)
    batches = list(PoissonSampler(10**10, 2e-7, 400))
    sizes = np.array([len(set(batch)) for batch in batches])
    assert stats.kstest((sizes - 2000) / 2000**0.5, "norm").pvalue > 0.001
    assert all(0.99 * 10**10 < batch[-1] < 10**10 for batch in batches)
    assert list(PoissonSampler(3, 1.0)) == [[0, 1, 2]]


def test_no_seed_reaches_the_sampler():
    def first_batch():
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        loader = data.DataLoader(range(1000), 500, generator=torch.Generator().manual_seed(0))
        return next(iter(PoissonLoader.from_data_loader(loader))).tolist()

    assert first_batch() != first_batch()


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    time_major: torch.Tensor
    encoded: UserDict
    size: int
    task: str


def empty_batch(dataset, **settings):
    return next(iter(PoissonLoader(dataset, sample_rate=1e-15, steps=1, **settings)))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_empty_batch_has_the_fields_of_a_full_one(workers):
    record = {"x": torch.ones(2, 3).half(), "text": "secret", "pair": Pair(1, ["a", 2.0])}
    batch = empty_batch([record], num_workers=workers)
    assert (batch["x"].shape, batch["x"].dtype) == ((0, 2, 3), torch.float16)
    assert batch["text"] == []
    assert (batch["pair"].left.shape, batch["pair"].left.dtype) == ((0,), torch.int64)
    assert [len(field) for field in batch["pair"].right] == [0, 0]


def test_any_collate_function_gets_an_empty_batch():
    def collate(records):
        ids = [record.pop("ids") for record in records]
        encoded = UserDict(ids=np.stack(ids))
        return Batch(torch.nn.utils.rnn.pad_sequence(ids), encoded, len(ids), "tagging")

    dataset = [{"ids": torch.arange(3)}]
    batch = empty_batch(dataset, collate_fn=collate)
    assert (batch.time_major.shape, batch.encoded["ids"].shape) == ((3, 0), (0, 3))
    assert (type(batch.encoded), batch.size, batch.task) == (UserDict, 0, "tagging")
    assert empty_batch(dataset, collate_fn=list) == []


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(8))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sampler": data.WeightedRandomSampler([1.0] * 8, 8)}, "WeightedRandomSampler"),
        ({"sampler": data.SubsetRandomSampler([0, 1])}, "SubsetRandomSampler"),
        ({"sampler": data.RandomSampler(range(8), replacement=True)}, "RandomSampler"),
        ({"sampler": data.RandomSampler(range(8), num_samples=20)}, "RandomSampler"),
        ({"batch_sampler": [[0, 1], [0, 2]]}, "list"),
        ({"batch_size": None}, "no batch_size"),
        ({"dataset": Stream()}, "Stream"),
    ],
)
def test_a_loader_whose_rate_is_unknown_is_refused(options, cause):
    with pytest.raises(FastDPError, match=cause):
        PoissonLoader.from_data_loader(data.DataLoader(**{"dataset": range(8), **options}))


def test_a_converted_loader_keeps_its_length_and_settings():
    original = data.DataLoader(range(930), 10, shuffle=True, num_workers=1, prefetch_factor=5)
    loader = PoissonLoader.from_data_loader(original)
    assert (len(loader), loader.sample_rate, loader.prefetch_factor) == (93, 1 / 93, 5)
    with pytest.raises(ValueError, match="in_order"):
        PoissonLoader(range(8), sample_rate=0.5, in_order=False)
    with pytest.raises(ValueError, match="sample_rate"):
        PoissonLoader(range(8), sample_rate=2)
