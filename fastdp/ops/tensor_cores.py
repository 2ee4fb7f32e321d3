"""Internal ops for 16-bit layers on tensor cores.

They are not registered with torch, since their results may be views, and are rounded or laid out
for speed.
"""

from typing import Any

from torch import Tensor

from fastdp.kernels import numerics, tensor_cores
from fastdp.kernels.geometry import ConvGeometry
from fastdp.ops import backends, conv
from fastdp.ops.library import launch
from fastdp.ops.linear import check_rows


def serve(tensor: Tensor) -> bool:
    """Whether a layer with such operands takes the routes for tensor cores.

    Triton's interpreter stands in for a GPU, so it takes them too.
    """
    if tensor.dtype not in tensor_cores.HALVES:
        return False
    return tensor_cores.takes(tensor) or backends.requested() == "triton"


def _kept(kernel: str, data: tuple[Any, ...], shape: tuple[int, ...]) -> Tensor:
    x = data[0]
    dtype = numerics.kept_dtype(x.dtype)
    return launch(kernel, data[:2], data, lambda: x.new_zeros((len(x), *shape), dtype=dtype))


def linear_kept_grads(activations: Tensor, output_grads: Tensor) -> Tensor:
    """Computes each sample's gradient gᵢ = GᵢᵀAᵢ `[B,p,d]`, rounded to bf16."""
    _, p, d = check_rows(activations, output_grads)
    return _kept("linear_kept_grads", (activations, output_grads), (p, d))


def conv_kept_grads(activations: Tensor, output_grads: Tensor, geometry: ConvGeometry) -> Tensor:
    """Computes each sample's gradient of a convolution with one group, rounded to bf16."""
    _, shape = conv.check_images(activations, output_grads, *geometry)
    return _kept("conv_kept_grads", (activations, output_grads, geometry), shape)


def tied_add_lookups_(grads: Tensor, ids: Tensor, output_grads: Tensor) -> None:
    """Adds an embedding's gᵢ to the kept `grads [B,vocabulary,d]` of its tied layer."""
    data = (ids, output_grads, grads)
    launch("tied_add_lookups", data, data, lambda: grads)


def conv_rows(
    activations: Tensor, output_grads: Tensor, geometry: ConvGeometry
) -> tuple[Tensor, Tensor]:
    """Restates a convolution with one group as a linear layer.

    Returns its patches `[B,T,d]` and its output gradients `[B,T,p]`.
    """
    data = (activations, output_grads)
    conv.check_images(*data, *geometry)

    def blank() -> tuple[Tensor, Tensor]:
        rows = output_grads.flatten(2).mT
        return rows.new_zeros(*rows.shape[:2], activations.shape[1] * geometry.taps), rows

    return launch("conv_rows", data, (*data, geometry), blank)
