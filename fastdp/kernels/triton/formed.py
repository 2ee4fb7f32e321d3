"""Gradients that are formed for some samples. `reference/formed.py` specifies each function."""

from torch import Tensor

from fastdp.kernels import factor_rows
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.triton import configs, conv, grouped
from fastdp.kernels.triton.factored import Layer
from fastdp.kernels.triton.launch import launch
from fastdp.kernels.triton.linear import layer_of
from fastdp.kernels.triton.table import tensor_table

# About this many programs start and return in a launch for norms, which takes microseconds.
_PROGRAMS = 1 << 14


def _workers(tiles: int, layers: int, B: int, summing: bool) -> int:
    """How many programs share the tiles of one sample, or in a sum of one layer."""
    most = 4 * configs.BUSY_PROGRAMS // layers if summing else _PROGRAMS // (layers * B)
    return min(tiles, max(most, 4))


def _one_layer(
    layer: Layer,
    factors: Tensor,
    out: Tensor | None,
    mask: Tensor | None = None,
    segments: tuple[Tensor, Tensor] | None = None,
    each: int | None = None,
) -> Tensor:
    """`out` is `[matrices,p,d]`."""
    tiles = configs.product_tiles(layer.p, layer.axes > 0)
    workers = _workers(layer.groups * tiles.needed(layer.p, layer.d), 1, layer.B, out is not None)
    squares = layer.empty(layer.B, workers) if out is None else None
    launch(
        "formed.one_layer", workers * (layer.B if out is None else 1), layer.device,
        layer.a, layer.window, layer.g, segments,
        None if mask is None else (mask, 0, 0, *mask.stride()), factors.contiguous(), squares,
        None if out is None else (out, *out.stride()),
        workers, layer.B, each or layer.B, layer.T, layer.d, layer.p, layer.groups,
        **layer.options(), **tiles._replace(stages=1).options,
    )  # fmt: skip
    return out if squares is None else squares.sum(1)  # type: ignore[return-value]


def linear_formed(
    a: Tensor, g: Tensor, mask: Tensor | None, factors: Tensor, out: Tensor | None
) -> Tensor:
    result = _one_layer(layer_of(a, g), factors, None if out is None else out[None], mask)
    return result if out is None else out


def conv_formed(
    x: Tensor, g: Tensor, geometry: ConvGeometry, factors: Tensor, out: Tensor | None
) -> Tensor:
    layer = conv.layer(x, g, geometry)
    if out is None:
        return _one_layer(layer, factors, None)
    total = out if out.is_contiguous() else out.new_zeros(out.shape)
    _one_layer(layer, factors, total.view(layer.groups, layer.p, layer.d))
    return out if total is out else out.add_(total)


def segment_formed(
    a: Tensor,
    g: Tensor,
    order: Tensor,
    bounds: Tensor,
    each: int,
    factors: Tensor,
    out: Tensor | None,
) -> Tensor:
    layer = layer_of(a, g)._replace(B=len(bounds) - 1)
    return _one_layer(layer, factors, out, None, (order, bounds), each)


def grouped_formed(
    activations: list[Tensor],
    output_grads: list[Tensor],
    factors: Tensor,
    outs: list[Tensor] | None,
) -> Tensor | None:
    """For 16-bit layers, in one launch."""
    a, g = grouped.operands(activations), grouped.operands(output_grads)
    B, device, tiles = factors.shape[0], factors.device, configs.FORMED_GROUPED
    factors, stride = factor_rows.in_memory(factors)
    layers = list(zip(a.fields, g.fields, strict=True))
    most = max(tiles.needed(*shape) for shape in {(y[3], x[3]) for x, y in layers})
    workers, entries = _workers(most, len(layers), B, outs is not None), []
    for number, (x, y) in enumerate(layers):
        total = (outs[number].data_ptr(), *outs[number].stride()) if outs else (0, 0, 0)
        entries.append((*x, *y, activations[number].shape[1], *total, number * stride))
    pieces = workers if outs else B * workers
    squares = None if outs else factors.new_empty(len(layers), B, workers)
    launch(
        "formed.many_layers", len(layers) * pieces, device,
        tensor_table(entries, [pieces] * len(layers), device), activations[0].new_empty(0),
        factors, squares, pieces, workers, B, **tiles.options,
    )  # fmt: skip
    return None if squares is None else squares.sum(2)
