"""Training on several ranks, and the one-sample loop that it must equal."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset

import fastdp
from tests.distributed.pair import from_all
from tests.training import records
from tests.truth import loop, wavy_losses

# For each step and rank, the sizes of its physical batches.
UNEVEN = [([], [5]), ([2], [9]), ([3, 0, 1], [0]), ([11], [2, 2]), ([], []), ([4], [4])]


def private(model, bound=1.0, noise=0.0, *, clipper=None, **options):
    clipper = clipper or fastdp.Clipper(model, bound)
    sgd = torch.optim.SGD(model.parameters(), lr=0.5)
    return fastdp.DPOptimizer(sgd, clipper, noise, 8, **options)


def tokens(size):
    return torch.randint(11, (size, 6))


def rows(size):
    return torch.randn(size, 4, dtype=torch.float64)


def cpu_mesh():
    return DeviceMesh.from_group(dist.group.WORLD, "cpu")


def sharded(model, units=None, mesh=None, **options):
    """By default each child with parameters is a unit, and so is the model."""
    if units is None:
        units = [child for child in model.children() if list(child.parameters())]
    for unit in (*units, model):
        fully_shard(unit, mesh=mesh or cpu_mesh(), **options)
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def flat(tensors):
    return torch.cat([whole(tensor.detach()).flatten() for tensor in tensors])


def assert_same_bits(value):
    first, *others = from_all(value)
    assert all(torch.equal(first, other) for other in others), "the ranks differ"


def clipped_sums(truth, bounds):
    """`bounds` is C, or maps the name of each layer to its own."""
    if not isinstance(bounds, dict):
        return {
            name: torch.tensordot(truth.factors(bounds), g, 1) for name, g in truth.grads.items()
        }
    sums = {}
    for layer, bound in bounds.items():
        own = {name: g for name, g in truth.grads.items() if name.rpartition(".")[0] == layer}
        norms = torch.cat([g.reshape(len(g), -1) for g in own.values()], 1).norm(dim=1)
        factors = (bound / norms).clamp(max=1)
        sums |= {name: torch.tensordot(factors, g, 1) for name, g in own.items()}
    return sums


def reference_step(reference, inputs, bounds, rate, losses_fn=wavy_losses):
    """One step of SGD without noise, where `rate` is the learning rate over the divisor."""
    if len(inputs[0]):
        sums = clipped_sums(loop(reference, inputs, losses_fn), bounds)
        for name, total in sums.items():
            reference.get_parameter(name).data -= rate * total


def assert_trains_like_loop(
    model, optimizer, reference, draw, bounds, *, steps=UNEVEN, scalar=False, tolerance=1e-10
):
    """`optimizer` is SGD without noise, and `reference` is the model as one process holds it."""
    rate = optimizer.param_groups[0]["lr"] / optimizer.expected_batch_size
    start = flat(reference.parameters())
    for sizes in steps:
        batches = [[draw(size) for size in own] for own in sizes]
        optimizer.zero_grad()
        for x in batches[dist.get_rank()]:
            losses = wavy_losses(model, x) if len(x) else torch.zeros(0)
            if scalar and len(x):
                losses.mean().backward()
            else:
                optimizer.clipper.backward(losses)
        optimizer.step()
        everything = torch.cat([draw(0), *(x for own in batches for x in own)])
        reference_step(reference, [everything], bounds, rate)
        found, wanted = flat(model.parameters()), flat(reference.parameters())
        assert_same_bits(found)
        error = (found - wanted).norm() / ((wanted - start).norm() + 1e-30)
        assert error <= tolerance, f"off by {error:.1e} after {sizes}"


def numbered_loader(size=24, batch_size=6):
    return DataLoader(TensorDataset(*records(size).tensors, torch.arange(size)), batch_size)


def cross_entropies(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


def assert_epochs_like_loop(model, optimizer, batches, reference, epochs=3):
    """For what `make_private` made of `numbered_loader`. Returns the sizes of each rank's draws."""
    reference, sizes, drawn = copy.deepcopy(reference), [], []
    rate = optimizer.param_groups[0]["lr"] / optimizer.expected_batch_size
    for _ in range(epochs):
        for x, y, numbers in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            drawn += numbers.tolist()
            if optimizer.accumulating:
                continue
            by_rank, drawn = from_all(drawn), []
            sizes.append([len(own) for own in by_rank])
            everything = [number for own in by_rank for number in own]
            assert len(set(everything)) == len(everything), "a record was drawn twice"
            inputs = batches.dataset[everything][:2]
            reference_step(reference, inputs, optimizer.max_grad_norm, rate, cross_entropies)
    torch.testing.assert_close(
        flat(model.parameters()), flat(reference.parameters()), rtol=0, atol=1e-12
    )
    assert_same_bits(flat(model.parameters()))
    return sizes


def assert_standard_normal(values):
    """Tight enough to tell the variance of one process from that of two, or of half of one."""
    assert len(values) >= 20_000
    assert abs(values.mean()) < 0.04 and abs(values.var() - 1) < 0.06, values.var()
