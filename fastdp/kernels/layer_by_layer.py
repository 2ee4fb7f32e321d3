"""Makes a backend's kernels for lists of linear layers out of its kernels for one layer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fastdp.kernels.kernel import Kernel
from fastdp.kernels.numerics import wide


def ghost_norms(one_layer: Kernel) -> Kernel:
    """Builds a `grouped_ghost_norms` kernel that calls `linear_ghost_norms` for each layer."""

    def grouped_ghost_norms(
        activations: list[Tensor], output_grads: list[Tensor], biases: list[bool]
    ) -> tuple[Tensor, Tensor]:
        """Each layer's `linear_ghost_norms`, `[N,B]`, and the gradients of the biases.

        Those are Σₜ Gᵢ[t] for each layer that `biases` marks, side by side: `[B, Σp]`.
        """
        squares = torch.stack(list(map(one_layer.run, activations, output_grads)))
        marked = (g for g, bias in zip(output_grads, biases, strict=True) if bias)
        sums = [g.sum(1, dtype=wide(g.dtype)) for g in marked]
        return squares, torch.cat(sums, 1) if sums else squares.new_empty(squares.shape[1], 0)

    def accepts(activations: list[Tensor], output_grads: list[Tensor], biases: Any) -> bool:
        return all(map(one_layer.accepts, activations, output_grads))

    return Kernel(grouped_ghost_norms, accepts)


def _calls(
    activations: list[Tensor],
    output_grads: list[Tensor],
    factors: Tensor,
    outs: list[Tensor] | None,
) -> Iterator[tuple[Any, ...]]:
    for i, (a, g) in enumerate(zip(activations, output_grads, strict=True)):
        yield a, g, factors, None if outs is None else outs[i]


def clipped_sums(one_layer: Kernel) -> Kernel:
    """Builds a `grouped_clipped_sums` kernel that calls `linear_clipped_sum` for each layer."""

    def grouped_clipped_sums(
        activations: list[Tensor],
        output_grads: list[Tensor],
        factors: Tensor,
        outs: list[Tensor] | None,
    ) -> list[Tensor]:
        """Each layer's `linear_clipped_sum`, added to `outs` or else as new contiguous tensors."""
        return [one_layer.run(*call) for call in _calls(activations, output_grads, factors, outs)]

    def accepts(*args: Any) -> bool:
        return all(one_layer.accepts(*call) for call in _calls(*args))

    return Kernel(grouped_clipped_sums, accepts)


def formed(one_layer: Kernel) -> Kernel:
    """Builds a `grouped_formed` kernel that calls `linear_formed` for each layer."""

    def grouped_formed(
        activations: list[Tensor],
        output_grads: list[Tensor],
        factors: Tensor,
        outs: list[Tensor] | None,
    ) -> Tensor | None:
        """Each layer's `linear_formed`: added to `outs`, or else the squared norms `[N,B]`."""
        calls = _calls(activations, output_grads, factors, outs)
        results = [one_layer.run(a, g, None, *rest) for a, g, *rest in calls]
        return torch.stack(results) if outs is None else None

    def accepts(*args: Any) -> bool:
        return all(one_layer.accepts(a, g, None, *rest) for a, g, *rest in _calls(*args))

    return Kernel(grouped_formed, accepts)
