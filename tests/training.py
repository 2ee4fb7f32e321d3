"""Small private training runs, for the tests of sampling, accounting and the engine."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import fastdp
from fastdp.privacy import sampling
from tests.truth import mlp


@pytest.fixture(autouse=True)
def repeatable_sampling(monkeypatch):
    """Autouse in each module that imports it. Calling it starts the same draws again."""
    source = random.Random(0)
    monkeypatch.setattr(sampling, "_entropy", source.randbytes)
    return lambda: source.seed(0)


def records(size=120):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(size, 4, generator=generator, dtype=torch.float64)
    return TensorDataset(x, (x[:, 0] > 0).long())


def small_model():
    torch.manual_seed(0)
    return mlp(4, 5, 2).double()


def make_private(engine=None, model=None, loader=None, optimizer=None, **options):
    """Returns the engine, and then what `make_private` returns."""
    engine = engine or fastdp.PrivacyEngine()
    model = small_model() if model is None else model
    return engine, *engine.make_private(
        module=model,
        optimizer=optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5),
        data_loader=DataLoader(records(), batch_size=30) if loader is None else loader,
        **{"noise_multiplier": 1.0, "max_grad_norm": 0.9, **options},
    )


def backward(model, batch):
    F.cross_entropy(model(batch[0]), batch[1]).backward()


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        backward(model, batch)
        optimizer.step()


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
