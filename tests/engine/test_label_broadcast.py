"""A loss in which every sample sees every label is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from tests.truth import Lambda, flat_grad, mlp

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")

LOSSES = {
    "mse": F.mse_loss,
    "module": nn.HuberLoss(),
    "l1": F.l1_loss,
    "poisson": F.poisson_nll_loss,
    "by hand": lambda z, y: (z - y).square().mean(),
    "labels first": lambda z, y: (y * z).relu().mean(),
    "third operand": lambda z, y: torch.where(z > 0, z, y).mean(),
    "weights": lambda z, y: (F.mse_loss(z, y[:, None], reduction="none") * y.abs()).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_scalar_loss(name):
    model, x, y = mlp(4, 3, 1), torch.randn(8, 4), torch.randn(8)
    fastdp.Clipper(model, 1.0)
    with pytest.raises(fastdp.FastDPError, match=r"broadcasts \[8, 1\] against \[8\]"):
        LOSSES[name](model(x), y).backward()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("axis", [0, 1])
def test_one_loss_for_each_sample(axis):
    model, x, y = mlp(4, 3, 1), torch.randn(8, 4), torch.randn(8)
    clipper, z = fastdp.Clipper(model, 1.0), model(x)
    squares = (z - y if axis else z[:, 0] - y[:, None]).square()
    with pytest.raises(fastdp.FastDPError, match="broadcasts"):
        clipper.backward(squares.mean(axis))


@pytest.mark.parametrize("name", ["mse", "module", "by hand"])
def test_a_loss_inside_the_model(name):
    model = Lambda(lambda m, x, y: LOSSES[name](m.layers(x), y), layers=mlp(4, 3, 1))
    fastdp.Clipper(model, 1.0)
    with pytest.raises(fastdp.FastDPError, match="broadcasts"):
        model(torch.randn(8, 4), torch.randn(8)).backward()


@pytest.mark.parametrize("call", [nn.Module.__call__, nn.Sequential.forward])
def test_a_vector_that_all_samples_share_has_a_way_out(call):
    model, x, y = mlp(4, 3, 1), torch.randn(8, 4), torch.randn(8)
    clipper = fastdp.Clipper(model, 1.0)
    with pytest.raises(fastdp.FastDPError, match=r"output\.expand"):
        clipper.backward((call(model, x) - y).square().mean(1))
    clipper.backward((call(model, x).expand(-1, len(y)) - y).square().mean(1))
    assert flat_grad(model).any()


def test_a_metric_and_a_constant_that_has_the_batchs_size_by_chance_pass():
    model, thresholds = mlp(4, 3, 1), torch.linspace(-1, 1, 5)
    clipper = fastdp.Clipper(model, 1.0)
    for size in (4, 5):
        model.zero_grad()
        z = model(torch.randn(size, 4))
        assert (z - torch.randn(size)).abs().mean() > 0
        clipper.backward((z - thresholds).sigmoid().sum(1))
        assert flat_grad(model).any()
