"""A settled step never makes the host wait for the device, but for what docs/gpu.md lists."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import fastdp
from fastdp.losses import fused_cross_entropy
from tests.cuda.support import SCHEDULES, assert_clipped_sum, grads_of, loop, mixed, private
from tests.cuda.watching import watch
from tests.truth import TOLERANCE, Lambda, every_layer, mlp, wavy_losses


def waits_of(step):
    step()
    with watch() as seen:
        step()
    assert seen.named("fastdp.add_noise")
    return seen.waits


def stepper(model, losses_fn, keep=None, **options):
    clipper, optimizer = private(model, **options)

    def step():
        with mixed():
            losses = losses_fn(model)
        clipper.backward(losses, keep)
        optimizer.step()
        optimizer.zero_grad()

    return step


def language_model():
    def forward(m, ids):
        return fused_cross_entropy(m.body(m.table(ids)), m.table.weight, ids, shift=True)

    return Lambda(forward, table=nn.Embedding(11, 8), body=mlp(8, 8, 8))


@pytest.mark.parametrize("clipping", ["flat", "automatic"])
def test_every_layer(device, clipping):
    model, ids = every_layer().to(device), torch.randint(11, (3, 6), device=device)
    assert not waits_of(stepper(model, lambda m: wavy_losses(m, ids), clipping=clipping))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_padded_batches_with_the_fused_loss(device, schedule):
    model = language_model().to(device)
    clipper, optimizer = private(model, **SCHEDULES[schedule])
    loader = fastdp.PoissonLoader(TensorDataset(torch.randint(11, (5, 4))), sample_rate=1.0)
    optimizer.account(loader, fastdp.Accountant("rdp"))
    settings = {"data_loader": loader, "optimizer": optimizer, "max_physical_batch_size": 3}

    def step():
        with fastdp.BatchMemoryManager(**settings, pad=True) as batches:
            for (ids,) in batches:
                with mixed():
                    losses = model(ids.pin_memory().to(device, non_blocking=True))
                clipper.backward(losses)
                optimizer.step()
                optimizer.zero_grad()

    assert not waits_of(step)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_mask_from_the_cpu_drops_its_samples(device, schedule):
    model, x = mlp(4, 8, 2).to(device), torch.randn(3, 4, device=device)
    truth, options = loop(model, [x[::2]]), SCHEDULES[schedule]
    clipper = fastdp.Clipper(model, truth.middle_bound, **options)
    clipper.backward(wavy_losses(model, x))
    model.zero_grad()
    with watch() as seen:
        clipper.backward(wavy_losses(model, x), keep=torch.tensor([True, False, True]))
    assert not seen.waits
    tolerance = TOLERANCE[torch.float32]
    assert_clipped_sum(grads_of(model), truth, truth.middle_bound, tolerance, **options)


def with_weight(function, *shape):
    return Lambda(function, weight=nn.Parameter(torch.randn(shape)))


WITHOUT_WAITS = {
    "dropout on a weight": lambda: with_weight(
        lambda m, x: F.linear(x, F.dropout(m.weight, 0.3)), 9, 4
    ),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "rows of a weight for each sample": lambda: with_weight(
        lambda m, x: x * m.weight.repeat(len(x), 1, 1).tanh(), 1, 2, 4
    ),
    "lstm": lambda: Lambda(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 4, batch_first=True)),
}


@pytest.mark.parametrize("name", WITHOUT_WAITS)
def test_derived_and_shared_weights(device, name):
    model, x = WITHOUT_WAITS[name]().to(device), torch.randn(3, 2, 4, device=device)
    assert not waits_of(stepper(model, lambda m: wavy_losses(m, x)))


def test_dropout_on_a_weight_follows_the_loop(device):
    def forward(m, x):
        m.dropped = F.dropout(m.weight, 0.5)
        return F.linear(x, m.dropped)

    model, x = with_weight(forward, 9, 4).to(device), torch.randn(3, 2, 4, device=device)
    clipper = fastdp.Clipper(model, 2.0)
    clipper.backward(wavy_losses(model, x))
    mask = 2.0 * (model.dropped != 0).cpu()
    masked = with_weight(lambda m, x: F.linear(x, m.weight * mask), 9, 4)
    masked.load_state_dict(model.state_dict())
    assert_clipped_sum(grads_of(model), loop(masked, [x]), 2.0, TOLERANCE[torch.float32])


def test_the_adaptive_bound_waits_once(device):
    model, x = mlp(4, 8, 2).to(device), torch.randn(3, 4, device=device)
    keep = torch.tensor([True, False, True])
    waits = waits_of(stepper(model, lambda m: wavy_losses(m, x), keep, clipping="adaptive"))
    assert waits == {"fastdp/privacy/private_step.py:_release_and_adapt: _local_scalar_dense": 1}


@pytest.mark.parametrize("samples", [2, 5])
def test_the_slow_rule_waits_twice_for_any_batch(device, samples):
    model = with_weight(lambda m, x: torch.cdist(x, m.weight), 5, 4).to(device)
    x = torch.randn(samples, 4, device=device)
    assert waits_of(stepper(model, lambda m: wavy_losses(m, x))).total() == 2


def test_a_compiled_graph_waits_once_for_all_its_index_vectors(device):
    def forward(m, x, y, z):
        return sum(F.cross_entropy(m.body(x), labels, reduction="none") for labels in (y, z))

    model, x = Lambda(forward, body=nn.Linear(4, 3)).to(device), torch.randn(3, 4, device=device)
    labels = torch.tensor([[1, 0, 2], [2, 2, 0]], device=device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    y, z = (row.clone() for row in labels)
    assert waits_of(stepper(model, lambda _: compiled(x, y, z))).total() == 1


def test_bags_with_offsets_wait_once(device):
    model, ids = nn.EmbeddingBag(7, 4).to(device), torch.randint(7, (6,), device=device)
    offsets = torch.tensor([0, 2, 3], device=device)
    assert waits_of(stepper(model, lambda m: wavy_losses(m, ids, offsets))).total() == 1


@pytest.mark.parametrize(("rows", "waits"), [(3, 1), (5, 0)])
def test_labels_that_could_be_positions_wait_once(device, rows, waits):
    """Only a model that needs interception has its inputs looked at."""

    def forward(m, x, y):
        return F.cross_entropy((x * m.weight).mean(1), y, reduction="none")

    model, x = with_weight(forward, 4).to(device), torch.randn(3, rows, 4, device=device)
    y = torch.tensor([0, 2, 1], device=device)
    assert waits_of(stepper(model, lambda m: m(x, y))).total() == waits


@pytest.mark.parametrize("waits", [0, 1])
def test_loss_backward_waits_only_for_the_mean_of_a_cross_entropy(device, waits):
    model, x = mlp(4, 8, 2).to(device), torch.randn(3, 4, device=device)
    y, (_, optimizer) = torch.tensor([0, 1, 1], device=device), private(model)

    def step():
        losses = F.cross_entropy(model(x), y, reduction="mean" if waits else "none")
        (losses if waits else losses.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert waits_of(step).total() == waits


def test_sums_behind_16_bit_gradients(device):
    model, ids = every_layer().to(device, torch.bfloat16), torch.randint(11, (3, 6), device=device)
    clipper, optimizer = private(model)

    def step():
        for _ in range(2):
            clipper.backward(wavy_losses(model, ids))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    assert not waits_of(step)
