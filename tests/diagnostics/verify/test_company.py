"""Given a loader, `verify` finds what a collate function or the padding couples."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

import fastdp
from tests.truth import Lambda

POOLINGS = {
    "masked sum": lambda states, mask: (states * mask).sum(1),
    "last position": lambda states, mask: states[:, -1],
    "mean": lambda states, mask: (states * mask).mean(1),
    "max": lambda states, mask: states.amax(1),
}


def text_model(pooling, noise=0.0):
    def forward(m, ids):
        pooled = POOLINGS[pooling](m.lstm(m.drop(m.table(ids)))[0], (ids != 0)[..., None])
        return m.head(pooled + noise * torch.randn_like(pooled) if noise else pooled)

    parts = {"table": nn.Embedding(20, 6, padding_idx=0), "drop": nn.Dropout()}
    return Lambda(forward, lstm=nn.LSTM(6, 6, batch_first=True), head=nn.Linear(6, 2), **parts)


def texts(lengths=range(2, 9)):
    return [(torch.randint(1, 20, (length,)), length % 2) for length in lengths]


def pad(records):
    ids, labels = zip(*records, strict=True)
    return pad_sequence(ids, batch_first=True), torch.tensor(labels)


def pad_and_mask(records):
    ids, labels = pad(records)
    return ids.masked_fill((torch.rand(ids.shape) < 0.3) & (ids != 0), 1), labels


def losses(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


@pytest.mark.parametrize(("collate", "noise"), [(pad, 0), (pad, 0.1), (pad_and_mask, 0)])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_only_a_model_that_masks_its_padding_passes(pooling, collate, noise):
    state = torch.get_rng_state
    model, loader = text_model(pooling, noise), DataLoader(texts(), 3, collate_fn=collate)
    before, verdict = state(), fastdp.verify(model, losses, loader)
    assert state().equal(before) and "not checked" not in " ".join(verdict.notes)
    assert bool(verdict) == (pooling == "masked sum")
    assert verdict or "likely cause is padding" in verdict.problems[0]


def test_a_head_of_zeros_hides_it_in_the_loss_but_not_in_the_gradient():
    model = text_model("last position")
    nn.init.zeros_(model.head.weight)
    verdict = fastdp.verify(model, losses, DataLoader(texts(), 3, collate_fn=pad))
    assert verdict.problems[0].startswith("A record's gradient changes")


def test_one_long_record_among_many():
    loader = DataLoader(texts([3] * 200 + [9] + [3] * 200), 3, collate_fn=pad)
    assert not fastdp.verify(text_model("mean"), losses, loader)


@pytest.mark.parametrize(
    "mix", [lambda x: x / x.abs().max(), lambda x: torch.lerp(x, x.flip(0), 0.4 * torch.rand(()))]
)
def test_a_collate_function_that_mixes_records(mix):
    loader = DataLoader(torch.randn(9, 3), 3, collate_fn=lambda rows: mix(torch.stack(rows)))
    verdict = fastdp.verify(nn.Linear(3, 1), lambda model, x: model(x).square(), loader)
    assert "collate function" in verdict.problems[0]


def test_an_iterable_dataset():
    class Stream(IterableDataset):
        def __iter__(self):
            while True:
                yield from texts()

    assert not fastdp.verify(text_model("mean"), losses, DataLoader(Stream(), 3, collate_fn=pad))


@pytest.mark.parametrize(
    ("size", "batch_size", "options", "cause"),
    [(1, 3, {}, "two records"), (5, None, {}, "batch_size"), (5, 3, {"owners": 0}, "owners")],
)
def test_a_loader_that_cannot_serve(size, batch_size, options, cause):
    loader = DataLoader(torch.randn(size, 3), batch_size)
    with pytest.raises(ValueError, match=cause):
        fastdp.verify(nn.Linear(3, 1), lambda model, x: model(x), loader, **options)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("place", ["dataset", "collate"])
@pytest.mark.parametrize(
    "change", [lambda ids: ids.flip(0), lambda ids: ids[:-1]], ids=["values", "length"]
)
def test_a_rare_augmentation_raises_no_alarm(change, place, seed):
    def augmented(record):
        return (change(record[0]) if torch.rand(()) < 0.1 else record[0]), record[1]

    class Augmenting(list):
        def __getitem__(self, index):
            return augmented(super().__getitem__(index))

    torch.manual_seed(seed)
    loader = DataLoader(Augmenting(texts()), 3, collate_fn=pad)
    if place == "collate":
        loader = DataLoader(texts(), 3, collate_fn=lambda rows: pad(map(augmented, rows)))
    assert fastdp.verify(text_model("masked sum"), losses, loader)
