"""A refusal names the one cause that applies."""

import pytest
import torch
from torch import nn

import fastdp
from tests.truth import Lambda, mlp, wavy_losses

CAUSES = ("outside the model's forward", "custom autograd", "TorchScript", "added after")
CAUSES += ("only DP layers", "torch.compile")


class Scales(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.sum(0)


def scaled(function):
    return Lambda(function, layer=nn.Linear(3, 3), scale=nn.Parameter(torch.ones(3)))


def causes_named(clipper, losses):
    with pytest.raises(fastdp.FastDPError, match="cannot see it") as raised:
        clipper.backward(losses)
    return [cause for cause in CAUSES if cause in str(raised.value)]


def test_a_use_outside_the_forward_beside_an_innocent_custom_function():
    model = scaled(lambda m, x: m.layer(x))
    clipper = fastdp.Clipper(model, 1.0)
    losses = Scales.apply(model.layer(torch.randn(4, 3)) * model.scale, torch.ones(3)).sum(1)
    assert causes_named(clipper, losses) == ["outside the model's forward"]


def test_a_custom_function():
    model = scaled(lambda m, x: Scales.apply(m.layer(x), m.scale.exp()))
    clipper = fastdp.Clipper(model, 1.0)
    assert causes_named(clipper, wavy_losses(model, torch.randn(4, 3))) == ["custom autograd"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module():
    model = nn.Sequential(nn.Linear(3, 3), torch.jit.script(nn.Linear(3, 3)))
    clipper = fastdp.Clipper(model, 1.0)
    assert causes_named(clipper, wavy_losses(model, torch.randn(4, 3))) == ["TorchScript"]


def test_a_compiled_graph():
    model = scaled(lambda m, x: m.layer(x) * m.scale.cumsum(0))
    clipper, compiled = fastdp.Clipper(model, 1.0), torch.compile(model, backend="aot_eager")
    assert causes_named(clipper, wavy_losses(compiled, torch.randn(4, 3))) == ["torch.compile"]


@pytest.mark.parametrize("cause", ["added after", "only DP layers"])
def test_a_model_that_has_changed(cause):
    model, x = Lambda(lambda m, x: m.layer(x), layer=nn.Linear(3, 3)), torch.randn(4, 3)
    clipper = fastdp.Clipper(model, 1.0)
    clipper.backward(wavy_losses(model, x))
    model.scale = nn.Parameter(torch.ones(3)) if cause == "added after" else model.layer.bias
    model.function = lambda m, x: m.layer(x) * m.scale
    assert causes_named(clipper, wavy_losses(model, x)) == [cause]
    clipper.backward(wavy_losses(model, x))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_input_is_refused_unless_its_layer_is_frozen(layout):
    model, x = mlp(4, 3, 1), torch.randn(5, 4).to_sparse(layout=layout)
    clipper = fastdp.Clipper(model, 1.0)
    with pytest.raises(fastdp.FastDPError, match="sparse input"):
        model(x)
    model[0].requires_grad_(False)
    clipper.backward(model(x.to_dense()))
    norms = clipper.norms
    clipper.backward(model(x))
    torch.testing.assert_close(clipper.norms, norms)
