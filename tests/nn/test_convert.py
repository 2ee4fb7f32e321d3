import copy
import io

import pytest
import torch
from torch import nn

import fastdp
from tests.truth import (
    assert_matches_loop,
    assert_sums,
    every_layer,
    flat_grad,
    loop,
    mlp,
    stock_copy,
    wavy_losses,
)


def test_convert_keeps_parameters_keys_types_and_outputs():
    model, ids = every_layer(), torch.randint(11, (3, 6))
    parameters, keys, output = list(model.parameters()), list(model.state_dict()), model(ids)
    kinds = [type(layer) for layer in model.children()]
    assert fastdp.convert(model) is model
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    assert torch.equal(model(ids), output)
    for layer, kind in zip(model.children(), kinds, strict=True):
        assert isinstance(layer, kind)
        assert type(layer) is getattr(fastdp.nn, kind.__name__)


def test_dp_layers_can_be_built_directly():
    model = nn.Sequential(fastdp.nn.Conv1d(2, 3, 2), fastdp.nn.RMSNorm(4), fastdp.nn.Linear(4, 2))
    assert_matches_loop(model, [torch.randn(4, 2, 5)])


def test_a_subclass_keeps_its_own_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert type(fastdp.convert(Doubled(2, 2))) is Doubled


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def removed(model):
    fastdp.Clipper(model, 1.0).remove()
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("detach", [copy.deepcopy, saved_and_loaded, removed])
def test_without_a_clipper_the_layers_are_ordinary(detach):
    model, x = mlp(3, 4, 2), torch.randn(5, 3)
    stock = stock_copy(model)
    fastdp.Clipper(model, 1e-3)
    ordinary = detach(model)
    for each in (ordinary, stock):
        each(x).square().sum().backward()
    assert type(ordinary(x)) is torch.Tensor
    assert torch.equal(flat_grad(ordinary), flat_grad(stock))


def test_convert_takes_only_modules():
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        fastdp.convert([nn.Linear(2, 2)])


@pytest.mark.parametrize("rows", [(), (2,), (40,), (2, 3)])
def test_the_linear_layer_of_gpt2(rows):
    stock = pytest.importorskip("transformers.pytorch_utils").Conv1D
    model, x = nn.Sequential(stock(5, 4), nn.Tanh(), stock(3, 5)), torch.randn(4, *rows, 4)
    output, truth = model(x), loop(model, [x])
    clipper = fastdp.Clipper(model, truth.middle_bound)
    assert isinstance(model[0], stock) and type(model[0]) is not stock
    torch.testing.assert_close(model(x), output)
    torch.testing.assert_close(model[0](x=x.flatten(0, -2)[0]), model[0](x).flatten(0, -2)[0])
    clipper.backward(wavy_losses(model, x))
    assert_sums(model, truth, truth.middle_bound)
    torch.save(model, saved := io.BytesIO())
    saved.seek(0)
    assert torch.equal(torch.load(saved, weights_only=False)(x), output)
