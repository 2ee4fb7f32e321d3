import random

import pytest
import torch
import torch.nn.functional as F

from fastdp.kernels import numerics
from fastdp.kernels.geometry import ConvGeometry


def true_grads(x, g, geometry):
    conv = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3]
    shape = geometry.weight_shape(x.shape[1], g.shape[1])
    weight = x.new_zeros(shape, dtype=torch.float64, requires_grad=True)
    grads = [
        torch.autograd.grad(conv(image[None], weight, None, *geometry[1:]), weight, out[None])[0]
        for image, out in zip(x.double(), g.double(), strict=True)
    ]
    return torch.stack(grads)


def check(native, x, g, geometry):
    grads, norms = native.conv_sample_grads(x, g, geometry)
    assert grads.is_contiguous()
    truth, scale = true_grads(x, g, geometry), true_grads(x.abs(), g.abs(), geometry)
    native.check(grads, truth, scale)
    native.check(norms, grads.double().square().flatten(1).sum(1))
    if native.accepts("conv_ghost_norms", x, g, geometry):
        # The margin may raise it, most where rows cancel; only rounding may lower it.
        squares, sizes = (each.square().flatten(1).sum(1) for each in (truth, scale))
        found = native.conv_ghost_norms(x, g, geometry).double()
        assert (found >= squares - 2.0**-21 * sizes).all()
        floor = numerics.total_floor(torch.float32)  # All that is left if only padding is seen.
        assert (found <= squares + 1e-4 * sizes + floor).all()
    factors = native.randn(len(x)).abs()
    if native.accepts("conv_clipped_sum", x, g, geometry, factors, None):
        truth, scale = (torch.tensordot(factors.double(), each, 1) for each in (truth, scale))
        native.check(native.conv_clipped_sum(x, g, geometry, factors, None), truth, scale)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def make(native, size, kernel_size, *, groups, channels=1, p=1, samples=3, dtype=None, **settings):
    stride, padding, dilation = (
        settings.get(name, (default,) * len(size))
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1))
    )
    geometry = ConvGeometry(kernel_size, stride, padding, dilation, groups)
    dtype = dtype or torch.float32
    x = native.randn(samples, groups * channels, *size, dtype=dtype)
    return x, native.randn(samples, groups * p, *geometry.output_size(size), dtype=dtype), geometry


def check_random(native, dtype, choose, **widths):
    axes = choose.randint(1, 3)
    longest, widest = {1: (90, 11), 2: (9, 5), 3: (4, 3)}[axes]
    kernel_size, stride, padding, dilation = (
        tuple(choose.randint(*limits) for _ in range(axes))
        for limits in ((1, widest), (1, 3), (0, choose.choice([0, 3])), (1, choose.choice([1, 3])))
    )
    size = [
        max(1, gap * (k - 1) + 1 - 2 * pad) + choose.randint(0, longest)
        for k, pad, gap in zip(kernel_size, padding, dilation, strict=True)
    ]
    settings = {"stride": stride, "padding": padding, "dilation": dilation, **widths}
    x, g, geometry = make(native, size, kernel_size, samples=2, dtype=dtype, **settings)
    layouts = [torch.clone, channels_last, native.with_gaps]
    check(native, choose.choice(layouts)(x), choose.choice(layouts)(g), geometry)


def test_random_convolutions(native_cpu, dtype):
    choose = random.Random(str(dtype))
    for _ in range(40):
        channels, p = choose.choice([1, 2, 3, 7, 20]), choose.choice([1, 3, 5, 8, 37])
        check_random(native_cpu, dtype, choose, groups=choose.randint(1, 3), channels=channels, p=p)


def test_random_depthwise_convolutions(native, dtype):
    choose = random.Random(str(dtype))
    for _ in range(25):
        groups, p = choose.choice([1, 4, 9, 16, 35]), choose.choice([1, 1, 2, 4])
        check_random(native, dtype, choose, groups=groups, p=p)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("size", [(1, 1), (95, 97), (2, 700)])
def test_small_and_large_depthwise_images(native, layout, size):
    x, g, geometry = make(native, size, (3, 3), groups=9, padding=(1, 1), samples=2)
    check(native, layout(x), layout(g), geometry)


def test_a_large_image(native_cpu):
    check(native_cpu, *make(native_cpu, (70, 70), (7, 7), groups=1, channels=3, p=6, samples=1))


def test_expanded_output_gradients(native):
    x, g, geometry = make(native, (6, 6), (3, 3), groups=9)
    check(native, x, g[:1, :1, :1, :1].expand_as(g), geometry)


def check_apart(native, x, g, geometry, value):
    clean = native.conv_sample_grads(x, g, geometry)
    for operand in (0, 1):
        pair = [x.clone(), g.clone()]
        pair[operand][1, -1, 0, 0] = value
        grads, norms = native.conv_sample_grads(*pair, geometry)
        assert not norms[1].isfinite()
        assert torch.equal(grads[::2], clean[0][::2]) and torch.equal(norms[::2], clean[1][::2])


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_a_non_finite_depthwise_sample_stays_apart(native, dtype, non_finite, layout):
    x, g, geometry = make(native, (5, 5), (3, 3), groups=19, padding=(1, 1), dtype=dtype)
    check_apart(native, layout(x), layout(g), geometry, non_finite)


def test_a_non_finite_sample_stays_apart(native_cpu, dtype, non_finite):
    case = make(native_cpu, (5, 5), (3, 3), groups=1, channels=13, p=5, dtype=dtype)
    check_apart(native_cpu, *case, non_finite)


def test_pixels_outside_every_patch_are_ignored(native):
    x, g, geometry = make(native, (8,), (2,), groups=9, stride=(3,))
    clean = native.conv_sample_grads(x, g, geometry)
    x[:, :, 2::3] = torch.nan
    assert all(map(torch.equal, native.conv_sample_grads(x, g, geometry), clean))


def test_a_batch_past_65535(native):
    x, g, geometry = make(native, (1,), (1,), groups=1, samples=65_600)
    grads, norms = native.conv_sample_grads(x, g, geometry)
    assert torch.equal(grads.flatten(), (x * g).flatten())
    assert torch.equal(norms, grads.flatten().square())


def test_offsets_past_32_bits(native):
    x, g, geometry = make(native, (20,), (3,), groups=4, dtype=torch.bfloat16)
    # Only the pages that are written take up memory.
    far = x.new_empty(2**31 + 80).as_strided(x.shape, (2**30, 20, 1))
    check(native, far.copy_(x), g, geometry)


def test_depthwise_repeats(native):
    case = make(native, (24, 24), (3, 3), groups=20)
    native.check_repeats(lambda: native.conv_sample_grads(*case))


def test_repeats(native_cpu):
    case = make(native_cpu, (16, 16), (3, 3), groups=1, channels=16, p=70, samples=1)
    native_cpu.check_repeats(lambda: native_cpu.conv_sample_grads(*case))


def test_a_gpu_takes_only_depthwise_convolutions(native):
    for widths in ({"channels": 2}, {"p": 5}):
        case = make(native, (5,), (3,), groups=2, **widths)
        assert native.accepts("conv_sample_grads", *case) != native.is_gpu
    case = make(native, (5,), (3,), groups=2, dtype=torch.float64)
    assert not native.accepts("conv_sample_grads", *case)


@pytest.mark.parametrize("dropped", [[], [0, 7, 22], range(23)])
def test_a_sum_over_panels_that_span_samples(native_cpu, dtype, dropped):
    native, dropped = native_cpu, list(dropped)
    settings = {"groups": 2, "channels": 40, "p": 37, "samples": 23, "padding": (1, 1)}
    x, g, geometry = make(native, (3, 3), (3, 3), dtype=dtype, **settings)
    factors, start = native.randn(23).abs(), native.randn(74, 40, 3, 3)
    factors[dropped] = 0
    truth, scale = (
        torch.tensordot(factors.double(), true_grads(*pair, geometry), 1)
        for pair in ((x, g), (x.abs(), g.abs()))
    )
    x[dropped], g[dropped] = torch.nan, torch.inf
    native.check(native.conv_clipped_sum(x, g, geometry, factors, None), truth, scale)
    total = native.conv_clipped_sum(x, g, geometry, native.with_gaps(factors), start.clone())
    native.check(total, truth + start, scale + start.abs())
    native.check_repeats(lambda: native.conv_clipped_sum(x, g, geometry, factors, None))
