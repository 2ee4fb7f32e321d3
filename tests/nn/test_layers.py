"""Each DP layer against the loop, over seeded random shapes, strides and dtypes."""

import random

import pytest
import torch
from torch import nn

import fastdp
from tests.truth import Lambda, assert_matches_loop, randomised, stock_copy

DTYPES = (torch.float32, torch.float64, torch.float32, torch.bfloat16, torch.float16)


def shuffled_strides(tensor, rng):
    """The same values with the axes in any order in memory, and sometimes with gaps."""
    order = rng.sample(range(tensor.dim()), tensor.dim())
    laid_out = tensor.permute(order).contiguous()
    if rng.random() < 0.3:
        laid_out = laid_out.repeat_interleave(2, -1)[..., ::2]
    return laid_out.permute([order.index(axis) for axis in range(tensor.dim())])


def draw_linear(rng, samples):
    d, p = rng.randint(1, 40), rng.randint(2, 40)
    rows = [rng.randint(1, 7) for _ in range(rng.randint(0, 2))]
    return nn.Linear(d, p, bias=rng.random() < 0.7), torch.randn(samples, *rows, d)


def draw_conv(rng, samples):
    axes, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 3])

    def per_axis(low, high):
        return tuple(rng.randint(low, high) for _ in range(axes))

    kernel, dilation = per_axis(1, 4 if axes < 3 else 2), per_axis(1, 2)
    padding = rng.choice(["same", "valid", per_axis(0, 2), per_axis(0, 2)])
    layer = getattr(nn, f"Conv{axes}d")(
        groups * rng.randint(1, 4),
        groups * rng.randint(1, 4),
        kernel,
        stride=1 if padding == "same" else per_axis(1, 3),
        padding=padding,
        dilation=dilation,
        groups=groups,
        bias=rng.random() < 0.7,
        padding_mode=rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"]),
    )
    size = [gap * (k - 1) + rng.randint(3, 5) for k, gap in zip(kernel, dilation, strict=True)]
    return layer, torch.randn(samples, layer.in_channels, *size)


def draw_embedding(rng, samples):
    layer = nn.Embedding(
        7, rng.randint(2, 20), rng.choice([None, 0, -1]), sparse=rng.random() < 0.2
    )
    rows = [rng.randint(1, 6) for _ in range(rng.randint(0, 2))]
    ids = torch.randint(7, (samples, *rows), dtype=rng.choice([torch.int64, torch.int32]))
    ids.view(samples, -1)[:, 0] = 3  # No sample is all padding.
    return layer, ids


def draw_row_norm(rng, samples):
    shape = [rng.randint(4, 9) for _ in range(rng.randint(1, 2))]
    rows = [rng.randint(1, 5) for _ in range(rng.randint(0, 2))]
    layers = [nn.LayerNorm(shape, 0.1), nn.LayerNorm(shape, bias=False), nn.RMSNorm(shape, 0.1)]
    return rng.choice(layers), torch.randn(samples, *rows, *shape) + 1


def draw_group_norm(rng, samples):
    groups, axes = rng.randint(1, 3), rng.randint(1, 3)
    channels = groups * rng.randint(1, 4)
    instance = getattr(nn, f"InstanceNorm{axes}d")(channels, 0.1, affine=True)
    size = [rng.randint(4, 6) for _ in range(axes)]
    layer = rng.choice([nn.GroupNorm(groups, channels, 0.1), instance])
    return layer, torch.randn(samples, channels, *size) + 1


def behind_a_layer(layer, x):
    """A layer in front makes the loop check the input gradient as well."""
    if not x.is_floating_point():
        return layer
    gate = nn.Linear(1, 1)
    nn.init.ones_(gate.weight)
    return Lambda(
        lambda m, x: m.layer(x * m.gate(x[..., None])[..., 0].cos()), gate=gate, layer=layer
    )


DRAWS = (draw_linear, draw_conv, draw_embedding, draw_row_norm, draw_group_norm)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("draw", "seed"), [(d, seed) for d in DRAWS for seed in range(60 if d is draw_conv else 20)]
)
def test_layer_matches_the_loop(draw, seed, backend, device, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", backend)
    rng, dtype = random.Random(seed), DTYPES[seed % len(DTYPES)]
    torch.manual_seed(seed)
    layer, x = draw(rng, rng.randint(1, 6))
    model = randomised(behind_a_layer(layer, x) if seed % 2 else layer).to(device, dtype)
    x = shuffled_strides(x.to(device, dtype if x.is_floating_point() else None), rng)
    assert_matches_loop(
        model,
        [x],
        routes=rng.choice([None, "ghost", "keep", "stream"]),
        schedule=rng.choice(["one_pass", "two_pass"]),
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("seed", range(8))
def test_outputs_are_torchs_own_and_empty_batches_pass(draw, seed):
    layer, x = draw(random.Random(seed), 3)
    expected = randomised(layer)(x)
    clipper = fastdp.Clipper(layer, 1.0)
    torch.testing.assert_close(layer(x), expected, rtol=1e-6, atol=1e-6)
    clipper.backward(layer(x[:0]).flatten(1).sum(1))
    assert clipper.norms.shape == (0,)
    assert not any(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_rms_norm_keeps_torchs_default_eps(dtype):
    layer, x = nn.RMSNorm(8, dtype=dtype), (1e-3 * torch.randn(3, 8)).to(dtype)
    expected = layer(x)
    fastdp.Clipper(layer, 1.0)
    assert torch.equal(layer(x), expected)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("route", ["ghost", "keep"])
@pytest.mark.parametrize(
    "settings",
    [
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": 2, "padding_mode": "circular"},
        {"kernel_size": (3, 1), "padding": (1, 0)},
        {"kernel_size": (2, 4), "padding": "same"},
        {"kernel_size": (3, 5), "padding": "same"},
        {"kernel_size": 3, "groups": 64, "padding": 1},
        {"kernel_size": 3, "stride": (1, 2), "dilation": (2, 1), "padding": 1},
    ],
)
def test_wide_convolutions(settings, route, device):
    """With this many channels the ghost norm comes from the pixel Gram."""
    model = nn.Conv2d(64, 64, **settings).to(device, memory_format=torch.channels_last)
    assert_matches_loop(model, [torch.randn(3, 64, 5, 6, device=device)], routes=route)
    assert model.weight.grad.stride() == model.weight.stride()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(4, 4), (4,)),
        (nn.Conv1d(4, 4, 1), (4, 5)),
        (nn.LayerNorm((4, 5)), (4, 5)),
        (nn.InstanceNorm1d(4, affine=True), (4, 5)),
    ],
)
def test_an_input_without_a_batch_axis_is_one_sample(layer, shape):
    x, clipper = torch.randn(shape), fastdp.Clipper(layer, 1.0)
    torch.testing.assert_close(layer(x), stock_copy(layer)(x))
    with pytest.raises(fastdp.FastDPError, match="more than one sample"):
        clipper.backward(layer(x).view(4, -1).sum(1))


def test_an_embeddings_memory_follows_the_tokens():
    model, ids = nn.Embedding(1_000_000, 5), torch.randint(1_000_000, (16_000, 1))
    clipper = fastdp.Clipper(model, 1.0)
    clipper.backward(model(ids).square().sum((1, 2)) / 2)
    rows = model.weight.detach()[ids[:, 0]].double()
    clipped = rows / rows.norm(dim=1, keepdim=True).clamp(min=1)
    expected = torch.zeros(1_000_000, 5).double().index_add_(0, ids[:, 0], clipped)
    torch.testing.assert_close(model.weight.grad, expected.float())
    assert clipper.plan[0].bytes_per_sample == 8 + 5 * 4
