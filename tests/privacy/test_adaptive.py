"""The bound finds the quantile, and the count is paid for."""

import math

import pytest
import torch
from torch import nn

import fastdp
from fastdp import AdaptiveBound, FastDPError
from tests.training import make_private, repeatable_sampling, train  # noqa: F401


def private(width=1, noise=0.0, batch=100, bound=1.0, **settings):
    """With `losses = model(x)`, a sample's gradient is its x."""
    model = nn.Linear(width, 1, bias=False)
    clipper = fastdp.Clipper(model, bound, clipping="adaptive")
    inner, adaptive = torch.optim.SGD(model.parameters(), 0), AdaptiveBound(**settings)
    return model, clipper, fastdp.DPOptimizer(inner, clipper, noise, batch, 0, adaptive=adaptive)


def test_it_settles_on_the_quantile():
    model, clipper, optimizer = private(noise=1.0, bound=0.01, quantile=0.8, learning_rate=0.5)
    for _ in range(120):
        optimizer.zero_grad()
        clipper.backward(model(torch.linspace(0, 10, 100)[:, None]))
        optimizer.step()
    assert clipper.max_grad_norm == pytest.approx(8, abs=0.8)


def test_one_update_over_physical_batches_with_padding_and_a_dropped_batch():
    model, clipper, optimizer = private(batch=10, quantile=0.3)
    clipper.backward(model(torch.zeros(9, 1)))
    model.zero_grad(set_to_none=False)
    clipper.backward(model(torch.tensor([[0.5], [2.0], [math.nan]])))
    clipper.backward(model(torch.tensor([[3.0], [0.1]])), torch.tensor([True, False]))
    optimizer.step()
    assert clipper.max_grad_norm == pytest.approx(math.exp(-0.2 * (-1 / 10 + 0.5 - 0.3)))


def test_gradients_and_count_together_cost_the_noise_multiplier():
    model, clipper, optimizer = private(width=200, noise=2.0, batch=4, bound=3.0, count_noise=1.25)
    counts, grads = [], []
    for _ in range(1000):
        clipper.max_grad_norm = 3.0
        optimizer.zero_grad()
        optimizer.step()
        counts.append(math.log(clipper.max_grad_norm / 3) / -0.2 * 4)
        grads.append(model.weight.grad[0] * 4 / 3)
    counts, grads = torch.tensor(counts), torch.stack(grads)
    assert counts.std().item() == pytest.approx(1.25, rel=0.06)
    assert grads.std() ** -2 + (2 * 1.25) ** -2 == pytest.approx(2.0**-2, rel=0.005)
    assert torch.cat([counts[None], grads.T]).corrcoef()[0, 1:].abs().max() < 0.15


def test_a_count_that_costs_too_much_is_refused():
    with pytest.raises(FastDPError, match="count_noise"):
        private(noise=2.0, count_noise=1.0)


def test_the_engine_accounts_for_it_and_saves_the_bound(tmp_path):
    options = {"clipping": "adaptive", "unclipped_num_std": 0.8, "target_unclipped_quantile": 0.9}
    engine, model, optimizer, loader = make_private(**options)
    train(model, optimizer, loader)
    flat, *run = make_private()
    train(*run)
    assert engine.get_epsilon(1e-5) == flat.get_epsilon(1e-5)
    engine.save_checkpoint(path=tmp_path / "saved", module=model, optimizer=optimizer)
    engine, model, resumed, _ = make_private(**options)
    engine.load_checkpoint(path=tmp_path / "saved", module=model, optimizer=resumed)
    assert resumed.max_grad_norm == optimizer.max_grad_norm != 0.9


def test_the_engine_takes_opacuss_list_of_bounds():
    _, _, optimizer, _ = make_private(clipping="per_layer", max_grad_norm=[1.0, 1.0, 1.0, 1.0])
    assert optimizer.max_grad_norm == 2
