"""Random geometries, with operands in any memory order, broadcast or with gaps."""

import random

import torch
from torch.nn import functional as F

from fastdp.kernels.geometry import ConvGeometry

DRAWS = 6


def operand(native, draw, dtype, *shape):
    """NaN lies in the gaps, so a read beside the elements shows."""
    stored = [1 if axis and draw.random() < 0.1 else size for axis, size in enumerate(shape)]
    order = draw.sample(range(len(shape)), len(shape)) if draw.random() < 0.6 else range(len(shape))
    tensor = native.randn(*(stored[axis] for axis in order), dtype=dtype)
    if draw.random() < 0.3:
        tensor = native.with_gaps(tensor)
    return tensor.movedim(tuple(range(len(shape))), tuple(order)).expand(shape)


def conv_case(native, draw, dtype):
    axes = draw.randint(1, 3)
    kernel = [draw.choice([1, 1, 2, 3]) for _ in range(axes - 1)] + [draw.choice([1, 3, 4, 9, 11])]
    stride, dilation = ([draw.choice([1, 1, 2, 3]) for _ in kernel] for _ in range(2))
    padding = [draw.choice([0, 1, 3]) for _ in kernel] if draw.random() < 0.5 else [0] * axes
    size = [
        max(1, gap * (k - 1) + 1 - 2 * pad) + draw.randint(0, (70, 8, 4)[axes - 1])
        for k, gap, pad in zip(kernel, dilation, padding, strict=True)
    ]
    groups = draw.choice([1, 2, 9])
    channels, outputs = (
        (1, draw.randint(1, 4)) if native.is_gpu else draw.choices([1, 2, 5, 19], k=2)
    )
    geometry = ConvGeometry(*map(tuple, (kernel, stride, padding, dilation)), groups)
    x = operand(native, draw, dtype, 3, groups * channels, *size)
    return (
        x,
        operand(native, draw, dtype, 3, groups * outputs, *geometry.output_size(size)),
        geometry,
    )


def conv_truth(x, g, geometry):
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3]
    weight = x.new_zeros(geometry.weight_shape(x.shape[1], g.shape[1]), dtype=torch.float64)
    weight.requires_grad_()
    grads = [
        torch.autograd.grad(convolve(one[None], weight, None, *geometry[1:]), weight, own[None])[0]
        for one, own in zip(x.double(), g.double(), strict=True)
    ]
    return torch.stack(grads)


def check_ghost(norms, grads, scales):
    squares, scale = (each.flatten(1).square().sum(1) for each in (grads, scales))
    assert (norms.abs() >= squares * (1 - 1e-5)).all()
    assert (norms <= squares * (1 + 1e-5) + 1e-6).all() and (-norms <= 200 * scale).all()


def check_sum(native, name, operands, grads, scales):
    """Automatic clipping gives factors above 1."""
    factors = native.tensor([300, 0, 1e-3])
    for tensor in operands[:2]:
        tensor[(1, *(slice(None) if step else 0 for step in tensor.stride()[1:]))] = torch.nan
    if native.accepts(name, *operands, factors, None):
        truth, scale = (torch.tensordot(factors.double(), each, 1) for each in (grads, scales))
        native.check(getattr(native, name)(*operands, factors, None), truth, scale, roundings=64)
        out = torch.ones_like(truth, dtype=torch.float32, memory_format=torch.contiguous_format)
        getattr(native, name)(*operands, factors, out)
        native.check(out, truth + 1, scale + 1, roundings=64)


def test_convolutions(native, dtype):
    draw = random.Random(str(dtype))
    for _ in range(DRAWS):
        x, g, geometry = operands = conv_case(native, draw, dtype)
        grads, scales = conv_truth(*operands), conv_truth(x.abs(), g.abs(), geometry)
        found, norms = native.conv_sample_grads(*operands)
        native.check(found, grads, scales, roundings=64)
        native.check(norms, found.double().flatten(1).square().sum(1), roundings=16)
        if native.accepts("conv_ghost_norms", *operands):
            check_ghost(native.conv_ghost_norms(*operands), grads, scales)
        check_sum(native, "conv_clipped_sum", operands, grads, scales)


def test_linear_layers(native, dtype):
    draw = random.Random(str(dtype))
    for _ in range(DRAWS):
        T, widths = draw.choice([1, 2, 7, 16, 33]), draw.choices([1, 3, 17, 97, 200], k=2)
        a, g = operands = [operand(native, draw, dtype, 3, T, width) for width in widths]
        grads, scales = g.double().mT @ a.double(), g.double().abs().mT @ a.double().abs()
        if native.accepts("linear_ghost_norms", a, g):
            check_ghost(native.linear_ghost_norms(a, g), grads, scales)
        check_sum(native, "linear_clipped_sum", operands, grads, scales)
