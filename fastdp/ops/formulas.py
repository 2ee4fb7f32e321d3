"""Each op's result in plain PyTorch, without margins. Autograd derives the ops' gradients here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.reference.conv import patches, pixels
from fastdp.kernels.reference.precision import widen


def _squares(grads: Tensor) -> Tensor:
    return widen(grads).square().unsqueeze(-1).flatten(1).sum(1)


def linear_ghost_norms(a: Tensor, g: Tensor) -> Tensor:
    a, g = widen(a), widen(g)
    return ((a @ a.mT) * (g @ g.mT)).flatten(1).sum(1)


def linear_sample_grads(a: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    grads = widen(g).mT @ widen(a)
    return grads, _squares(grads)


def linear_stream_norms(a: Tensor, g: Tensor, mask: Tensor | None) -> Tensor:
    grads = widen(g).mT @ widen(a)
    return _squares(grads if mask is None else grads * mask)


def linear_clipped_sum(a: Tensor, g: Tensor, factors: Tensor) -> Tensor:
    return (widen(g) * factors[:, None, None]).flatten(0, 1).T @ widen(a).flatten(0, 1)


def grouped_ghost_norms(
    activations: Sequence[Tensor], output_grads: Sequence[Tensor], biases: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    squares = torch.stack(list(map(linear_ghost_norms, activations, output_grads)))
    sums = [
        widen(g if bias else g[..., :0]).sum(1)
        for g, bias in zip(output_grads, biases, strict=True)
    ]
    return squares, torch.cat(sums, 1)


def grouped_clipped_sums(
    activations: Sequence[Tensor], output_grads: Sequence[Tensor], factors: Tensor
) -> list[Tensor]:
    layers = zip(activations, output_grads, strict=True)
    return [linear_clipped_sum(a, g, factors) for a, g in layers]


def conv_ghost_norms(x: Tensor, g: Tensor, geometry: ConvGeometry) -> Tensor:
    return linear_ghost_norms(patches(x, geometry), pixels(g, geometry.groups))


def conv_sample_grads(x: Tensor, g: Tensor, geometry: ConvGeometry) -> tuple[Tensor, Tensor]:
    grads, squares = linear_sample_grads(patches(x, geometry), pixels(g, geometry.groups))
    return grads.reshape(x.shape[0], *geometry.weight_shape(x.shape[1], g.shape[1])), squares


def conv_clipped_sum(x: Tensor, g: Tensor, factors: Tensor, geometry: ConvGeometry) -> Tensor:
    return torch.tensordot(factors, conv_sample_grads(x, g, geometry)[0], 1)


def embedding_norms(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    g = widen(g) * (ids != padding_idx)[..., None]
    return ((g @ g.mT) * (ids[:, :, None] == ids[:, None, :])).sum((1, 2))


def embedding_clipped_sum(
    ids: Tensor, g: Tensor, factors: Tensor, vocabulary: int, padding_idx: int
) -> Tensor:
    rows = widen(g) * ((ids != padding_idx) * factors[:, None])[..., None]
    return rows.new_zeros(vocabulary, g.shape[2]).index_add(0, ids.flatten(), rows.flatten(0, 1))


def tied_cross_terms(
    ids: Tensor, g: Tensor, out_a: Tensor, out_g: Tensor, padding_idx: int
) -> Tensor:
    g = widen(g) * (ids != padding_idx)[..., None]
    picked = out_g.gather(2, ids[:, None].expand(-1, out_g.shape[1], -1))
    return 2 * (picked * (widen(out_a) @ g.mT)).sum((1, 2))


def kept_norms(grads: Sequence[Tensor]) -> Tensor:
    return torch.stack([_squares(grad) for grad in grads])


def kept_clipped_sums(grads: Sequence[Tensor], factors: Tensor) -> list[Tensor]:
    return [torch.tensordot(factors, widen(grad), 1) for grad in grads]


def clip_factors(squares: Tensor, max_norm: float) -> tuple[Tensor, Tensor]:
    total = torch.atleast_2d(squares).sum(0)
    return max_norm * total.clamp(min=max_norm**2).rsqrt(), total.sqrt()
