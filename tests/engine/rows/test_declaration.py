"""Packed rows, which a mask keeps apart, are clipped by their declared owners or refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from fastdp import FastDPError
from tests.engine.rows.oracle import layouts_of, passes_of
from tests.truth import Lambda, assert_sums, flat_grad, loop, loop_over_losses, randomised


def attend(m, ids, owners, masked=True):
    starts = F.pad(owners.diff() != 0, (1, 0), value=True)
    places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    h = m.table(ids) + m.positions(places - (places * starts).cummax(1).values)
    q, k, v = m.qkv(m.norm(h)).unflatten(2, (3, 2, 2)).permute(2, 0, 3, 1, 4)
    mask = (owners[:, None, :, None] == owners[:, None, None]) | (not masked)
    mixed = F.scaled_dot_product_attention(q, k * m.key_scale, v, mask.tril())
    return F.linear(h + m.out(mixed.transpose(1, 2).flatten(2)), m.table.weight)


def decoder():
    layers = {
        "table": nn.Embedding(9, 4),
        "positions": nn.Embedding(12, 4),
        "norm": nn.LayerNorm(4),
    }
    layers |= {"qkv": nn.Linear(4, 12), "out": nn.Linear(4, 4)}
    return randomised(Lambda(attend, key_scale=nn.Parameter(torch.ones(2)), **layers)).double()


def losses_of(model, ids, owners, masked=True):
    """Each token's loss counts for the record of the token that it predicts."""
    labels = ids[:, 1:].masked_fill(owners.diff() != 0, -100)
    tokens = F.cross_entropy(model(ids, owners, masked)[:, :-1].mT, labels, reduction="none")
    return tokens.new_zeros(owners.max() + 1).index_add(
        0, owners[:, 1:].flatten(), tokens.flatten()
    )


def packed(lengths, sequences=1):
    owners = torch.repeat_interleave(torch.tensor(lengths)).view(sequences, -1)
    return torch.randint(9, owners.shape), owners


def unpacked_loop(model, ids, owners):
    def alone(model, sample):
        own = ids[owners == sample][None]
        return losses_of(model, own, own * 0)

    return loop(model, [torch.arange(owners.max() + 1)], alone)


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("sequences", [1, 2])
def test_each_step_equals_the_loop_over_unpacked_records(sequences, schedule):
    model = decoder()
    clipper = fastdp.Clipper(model, 1.0, schedule=schedule)
    for step, lengths in enumerate([[3, 3, 3, 3], [2, 3, 5], [4, 2, 2, 2, 2], [7, 2, 3, 6]]):
        ids, owners = packed(lengths, sequences)
        truth = unpacked_loop(model, ids, owners)
        clipper.max_grad_norm = truth.middle_bound
        model.zero_grad()
        passes = passes_of(clipper, losses_of(model, ids, owners), owners=owners)
        assert_sums(model, truth, truth.middle_bound, 1e-11)
        # One of them goes only as far as the output layer, for the tokens that end a record.
        assert (passes > 3) == (step == 0)
        assert layouts_of(clipper)["qkv.weight"] == "declared"
        assert layouts_of(clipper)["out.weight"] == "proved"


@pytest.mark.parametrize("sequences", [1, 2])
def test_without_owners_they_are_probed(sequences):
    model, (ids, owners) = decoder(), packed([2, 3, 5], sequences)
    truth = unpacked_loop(model, ids, owners)
    clipper = fastdp.Clipper(model, truth.middle_bound)
    clipper.backward(losses_of(model, ids, owners))
    assert_sums(model, truth, truth.middle_bound, 1e-11)
    assert layouts_of(clipper)["qkv.weight"] == "probed"


BAD = {
    "list": (lambda owners: owners.tolist(), TypeError, "not list"),
    "floats": (lambda owners: owners.float(), TypeError, "float32"),
    "bools": (lambda owners: owners > 0, TypeError, "bool"),
    "three axes": (lambda owners: owners[None], ValueError, r"not \[1, 1, 10\]"),
    "too short": (lambda owners: owners[:, 1:], ValueError, "fits the rows of no layer"),
    "empty": (lambda owners: owners[:, :0], ValueError, "fits the rows of no layer"),
    "too high": (lambda owners: owners + 1, ValueError, "holds 3, but there are 3 losses"),
    "negative": (lambda owners: owners - 1, ValueError, "holds -1"),
    "renumbered": (lambda owners: 2 - owners, FastDPError, "contradict owners"),
    "shifted": (lambda owners: owners.roll(1), FastDPError, "contradict owners"),
}


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("case", BAD)
def test_bad_owners_are_named_and_change_nothing(case, warm):
    model, (ids, owners), (spoil, error, message) = decoder(), packed([2, 3, 5]), BAD[case]
    clipper = fastdp.Clipper(model, 1.0)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    if warm:
        clipper.backward(losses_of(model, ids, owners), owners=owners[0].int())
    before = flat_grad(model)
    with pytest.raises(error, match=message):
        clipper.backward(losses_of(model, ids, owners), owners=spoil(owners))
    assert torch.equal(flat_grad(model), before)
    clipper.backward(losses_of(model, ids, owners), owners=owners)


@pytest.mark.parametrize("earlier", [[], [[6]], [[6, 6]]], ids=["first", "one", "one a sequence"])
def test_attention_across_records_is_refused(earlier):
    model = decoder()
    clipper = fastdp.Clipper(model, 1.0)
    for lengths in earlier:
        ids, owners = packed(lengths, len(lengths))
        clipper.backward(losses_of(model, ids, owners, masked=False), owners=owners)
    ids, owners = packed([2, 4, 6], 2)
    for _ in range(2):
        with pytest.raises(FastDPError, match="contradict owners"):
            clipper.backward(losses_of(model, ids, owners, masked=False), owners=owners)


def test_verify_takes_a_packed_batch():
    model, batch = decoder(), packed([2, 3, 5, 4, 6], 2)

    def verdict(losses):
        return fastdp.verify(model, lambda m, batch: losses(m, *batch), batch, owners=batch[1])

    assert (sound := verdict(losses_of)), sound
    assert "contradict" in str(verdict(lambda *args: losses_of(*args, masked=False)))
    assert "coupled" in str(verdict(lambda m, ids, owners: losses_of(m, ids, owners) / ids.sum()))
    with pytest.raises(ValueError, match="no field of the batch"):
        fastdp.verify(model, lambda m, batch: losses_of(m, *batch), batch, owners=batch[1][:, 1:])


def test_a_batch_in_which_one_record_has_a_loss_confirms_nothing():
    model, (ids, owners) = decoder(), packed([4, 4])
    clipper = fastdp.Clipper(model, 1.0)
    clipper.backward(
        losses_of(model, ids, owners, masked=False) * torch.tensor([1, 0]), owners=owners
    )
    with pytest.raises(FastDPError, match="contradict owners"):
        clipper.backward(losses_of(model, ids, owners, masked=False), owners=owners)


@pytest.mark.parametrize("shapes", [[(4, 6), (5, 5), (4, 6)], [(1, 6), (2, 6), (2, 2)]])
def test_a_time_major_layer_when_sizes_coincide(shapes):
    def losses(model):
        apart = (owners[:, :, None] != owners[:, None]).repeat_interleave(2, 0)
        rows = model(x, apart if len(x) > 1 else apart[0]).sin().sum(2)
        return rows.new_zeros(2 * len(x)).index_add(0, owners.flatten(), rows.flatten())

    model = randomised(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)).double()
    clipper = fastdp.Clipper(model, 1.0)
    for sequences, length in shapes:
        owners = 2 * torch.arange(sequences)[:, None] + (torch.arange(length) >= length // 2)
        x = torch.randn(sequences, length, 4).double()
        model.zero_grad()
        clipper.backward(losses(model), owners=owners)
        assert_sums(model, loop_over_losses(model, losses), 1.0, 1e-11)
