import pytest
import torch
from torch import nn

import fastdp
from fastdp._engine.sample_grads.routes import choose_on_tensor_cores
from tests.truth import mlp, wavy_losses


def planned(model, x, **options):
    clipper = fastdp.Clipper(model, 1.0, **options)
    clipper.backward(wavy_losses(model, x))
    return clipper.plan


@pytest.mark.parametrize(("rows", "route"), [(1, "ghost"), (31, "ghost"), (32, "keep")])
def test_a_linear_layer_is_ghost_while_its_rows_are_smaller_than_its_gradient(rows, route):
    (entry,) = planned(nn.Linear(64, 64, bias=False), torch.randn(2, rows, 64))
    assert entry == ("weight", route, 4 * min(rows * 128, 64 * 64))


@pytest.mark.parametrize(("channels", "size", "route"), [(4, 32, "keep"), (128, 4, "ghost")])
def test_a_convolution_is_ghost_on_small_wide_maps(channels, size, route):
    layer = nn.Conv2d(channels, channels, 3, padding=1)
    assert planned(layer, torch.randn(2, channels, size, size))[0].route == route


@pytest.mark.parametrize(
    ("sizes", "route"),
    [
        ((128, 768, 3072), "ghost"),
        ((128, 768, 50_257), "ghost"),
        ((197, 768, 768), "ghost"),
        ((1024, 768, 3072), "keep"),
        ((1024, 768, 50_257), "keep"),
        ((1024, 1280, 5120), "ghost"),
        ((2048, 2048, 128_256), "keep"),
        ((128, 2048, 16), "keep"),
    ],
    ids=str,
)
def test_tensor_cores_keep_long_sequences_and_narrow_layers(sizes, route):
    assert choose_on_tensor_cores(*sizes) == route
    assert choose_on_tensor_cores(*sizes, can_keep=False) != "keep"


def test_the_plan_prints_names_as_text_and_follows_overrides():
    model = nn.Sequential()
    model.add_module("{a}\n\x1b[0m", mlp(8, 8)[0])
    assert "No plan yet" in str(fastdp.Clipper(model, 1.0).plan)
    lines = str(planned(model, torch.randn(2, 8), routes={"{a}\n\x1b[0m": "stream"})).splitlines()
    assert lines[1].split() == [r"'{a}\n\x1b[0m.weight'", "stream", "64", "proved"]
