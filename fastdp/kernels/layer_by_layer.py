"""Makes a backend's kernels for lists of linear layers out of its kernels for one layer."""

import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from fastdp.kernels import factor_rows
from fastdp.kernels.kernel import Kernel
from fastdp.kernels.numerics import wide

_shape_of = attrgetter("shape")


def places_of_forms(*lists: Sequence[Tensor]) -> list[int]:
    """One place in the lists for each combination of shapes and strides. A model repeats a few."""
    columns = [map(read, one) for one in lists for read in (_shape_of, Tensor.stride)]
    return list(dict(zip(zip(*columns, strict=True), itertools.count())).values())


def of_each_form(
    activations: Sequence[Tensor], output_grads: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """As few of the layers as tell whether a kernel accepts them all. They share a dtype."""
    places = places_of_forms(activations, output_grads)
    return [activations[i] for i in places], [output_grads[i] for i in places]


def bias_grads(output_grads: list[Tensor], biases: list[bool]) -> Tensor:
    """Σₜ Gᵢ[t] for each layer that `biases` marks, side by side: `[B, Σp]`."""
    first = output_grads[0]
    sums = [g.sum(1, dtype=wide(g.dtype)) for g in itertools.compress(output_grads, biases)]
    return torch.cat(sums, 1) if sums else first.new_empty((len(first), 0), dtype=wide(first.dtype))


def ghost_norms(one_layer: Kernel) -> Kernel:
    """Builds a `grouped_ghost_norms` kernel that calls `linear_ghost_norms` for each layer."""

    def grouped_ghost_norms(
        activations: list[Tensor], output_grads: list[Tensor], biases: list[bool]
    ) -> tuple[Tensor, Tensor]:
        """Each layer's `linear_ghost_norms`, `[N,B]`, and the `bias_grads`."""
        squares = torch.stack(list(map(one_layer.run, activations, output_grads)))
        return squares, bias_grads(output_grads, biases)

    def accepts(activations: list[Tensor], output_grads: list[Tensor], biases: Any) -> bool:
        return all(map(one_layer.accepts, *of_each_form(activations, output_grads)))

    return Kernel(grouped_ghost_norms, accepts)


def _calls(
    activations: list[Tensor],
    output_grads: list[Tensor],
    factors: Tensor,
    outs: list[Tensor] | None,
) -> Iterator[tuple[Any, ...]]:
    for i, (a, g) in enumerate(zip(activations, output_grads, strict=True)):
        yield a, g, factor_rows.of_entry(factors, i), None if outs is None else outs[i]


def _calls_to_accept(
    activations: list[Tensor], output_grads: list[Tensor], factors: Tensor, _: object
) -> Iterator[tuple[Any, ...]]:
    """One call of each form. The kernels that are put together here take sums of any strides."""
    for a, g in zip(*of_each_form(activations, output_grads), strict=True):
        yield a, g, factors, None


def clipped_sums(one_layer: Kernel) -> Kernel:
    """Builds a `grouped_clipped_sums` kernel that calls `linear_clipped_sum` for each layer."""

    def grouped_clipped_sums(
        activations: list[Tensor],
        output_grads: list[Tensor],
        factors: Tensor,
        outs: list[Tensor] | None,
    ) -> list[Tensor]:
        """Each layer's `linear_clipped_sum`, added to `outs` or else as new contiguous tensors.

        The factors are those of `factor_rows`.
        """
        return [one_layer.run(*call) for call in _calls(activations, output_grads, factors, outs)]

    def accepts(*args: Any) -> bool:
        return all(one_layer.accepts(*call) for call in _calls_to_accept(*args))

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
        return all(one_layer.accepts(a, g, None, *rest) for a, g, *rest in _calls_to_accept(*args))

    return Kernel(grouped_formed, accepts)
