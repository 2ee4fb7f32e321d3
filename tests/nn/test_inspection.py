"""What is refused on sight."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastdp
from fastdp import FastDPError
from tests.truth import Lambda, assert_matches_loop, mlp, wavy_losses


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (nn.BatchNorm1d(3), "BatchNorm"),
        (nn.BatchNorm2d(3, affine=False), "BatchNorm"),
        (nn.BatchNorm1d(3, track_running_stats=False).eval(), "BatchNorm"),
        (nn.SyncBatchNorm(3), "BatchNorm"),
        (nn.InstanceNorm2d(3, track_running_stats=True), "running statistics"),
        (nn.Embedding(3, 3, max_norm=1.0).requires_grad_(False), "max_norm"),
        (nn.EmbeddingBag(3, 3, max_norm=1.0), "max_norm"),
        (nn.Embedding(3, 3, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (nn.DataParallel(nn.Linear(3, 3)), "DataParallel"),
        (torch.ao.quantization.FakeQuantize(), "observer"),
        (nn.LazyLinear(3), "lazy"),
        (nn.Linear(3, 3, dtype=torch.complex64), "complex64"),
    ],
)
def test_refused_by_name_and_left_untouched(part, cause):
    model = Lambda(None, first=nn.Linear(3, 3), culprit=part)
    with pytest.raises(FastDPError, match=f"(?s)'culprit'.*{cause}"):
        fastdp.Clipper(model, 1.0)
    assert type(model.first) is nn.Linear


def test_frozen_batch_norm_works_and_is_stopped_before_it_trains():
    norm = nn.BatchNorm1d(4).requires_grad_(False).eval()
    model, x = nn.Sequential(nn.Linear(3, 4), norm, nn.Linear(4, 2)), torch.randn(5, 3)
    assert_matches_loop(model, [x])
    with pytest.raises(FastDPError, match="BatchNorm"):
        model.train()(x)
    assert not norm.running_mean.any()


def test_batch_norm_added_later_is_refused():
    model = mlp(3, 2)
    clipper = fastdp.Clipper(model, 1.0)
    model.insert(0, nn.BatchNorm1d(3, affine=False))
    with pytest.raises(FastDPError, match="BatchNorm"):
        clipper.backward(wavy_losses(model, torch.randn(4, 3)))


def test_int8_with_outlier_columns_is_refused():
    """With the name and the state of bitsandbytes' layer."""
    layer = type("Linear8bitLt", (nn.Linear,), {})(3, 3).requires_grad_(False)
    layer.state, model = SimpleNamespace(threshold=6.0), nn.Sequential(layer, nn.Linear(3, 2))
    with pytest.raises(FastDPError, match=r"outlier columns.*NF4"):
        fastdp.Clipper(model, 1.0)
    layer.state.threshold = 0.0
    assert_matches_loop(model, [torch.randn(4, 3)])


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantization_is_refused():
    model = nn.Sequential(torch.ao.nn.quantized.dynamic.Linear(3, 3), nn.Linear(3, 2))
    with pytest.raises(FastDPError, match="scale from the whole batch"):
        fastdp.Clipper(model, 1.0)


def _with_batch_norm(model):
    model[1] = nn.BatchNorm1d(4, affine=False)


def _with_another_class(model):
    model[1].__class__ = nn.DataParallel


def _with_a_trainable_complex(model):
    model.spare.requires_grad_(True)


def _with_another_dtype(model):
    model[0].bias.grad, model[0].bias.data = None, model[0].bias.data.to(torch.complex64)


def _with_a_child_deep_down(model):
    model.empty.append(nn.Embedding(3, 3, max_norm=1.0))


def _in_training(model):
    model.norm.train()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_with_batch_norm, "BatchNorm"),
        (_with_another_class, "DataParallel"),
        (_with_a_trainable_complex, "plain real"),
        (_with_another_dtype, "plain real"),
        (_with_a_child_deep_down, "max_norm"),
        (_in_training, "BatchNorm"),
    ],
)
def test_a_change_after_many_steps_is_noticed_at_once_and_again(change, cause):
    body = mlp(3, 4, 2)
    model = Lambda(lambda m, x: m.body[2](m.body[0](x)), body=body)
    body.spare = nn.Parameter(torch.zeros(1, dtype=torch.complex64), requires_grad=False)
    body.empty, body.norm = nn.ModuleList(), nn.BatchNorm1d(2, affine=False).eval()
    clipper = fastdp.Clipper(model, 1.0)
    for _ in range(3):
        clipper.backward(wavy_losses(model, torch.randn(4, 3)))
    losses = wavy_losses(model, torch.randn(4, 3))
    change(body)
    for _ in range(2):
        with pytest.raises(FastDPError, match=cause):
            clipper.backward(losses)
