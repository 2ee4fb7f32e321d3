"""The ghost norm, on a GPU for short sequences only, and the clipped sum on a CPU."""

import torch
from torch import Tensor

from fastdp.kernels import factor_rows, layer_by_layer
from fastdp.kernels.native import arguments, panels
from fastdp.kernels.native.arguments import DTYPES, addresses, all_rows, new_floats
from fastdp.kernels.native.extension import compiled
from fastdp.kernels.pages import with_huge_pages

# The largest T for any dtype and strides. On a GPU the whole Gram must fit a thread's registers.
MAX_CPU_ROWS, MAX_CUDA_ROWS = 16, 8
# Beyond this, the tiled kernel would add more terms in sequence than the other kernels do.
MAX_TILED_WIDTH = 180_000


def accepts_ghost(a: Tensor, g: Tensor) -> bool:
    longest = MAX_CPU_ROWS if a.is_cpu else MAX_CUDA_ROWS
    if a.shape[1] <= longest:
        return a.dtype in DTYPES and g.dtype is a.dtype
    return a.is_cpu and all(
        x.dtype is torch.float32 and x.stride(2) == 1 and x.shape[2] <= MAX_TILED_WIDTH
        for x in (a, g)
    )


def _ghost_norms(activations: list[Tensor], output_grads: list[Tensor], norms: Tensor) -> Tensor:
    compiled.linear_ghost_norms(
        arguments.target(norms), all_rows(activations), all_rows(output_grads), norms.data_ptr()
    )
    return norms


def linear_ghost_norms(a: Tensor, g: Tensor) -> Tensor:
    return _ghost_norms([a], [g], new_floats(a, a.shape[0]))


def grouped_ghost_norms(
    activations: list[Tensor], output_grads: list[Tensor], biases: list[bool]
) -> tuple[Tensor, Tensor]:
    norms = new_floats(activations[0], len(activations), activations[0].shape[0])
    _ghost_norms(activations, output_grads, norms)
    return norms, layer_by_layer.bias_grads(output_grads, biases)


def accepts_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor | None) -> bool:
    if not g.is_cpu or g.dtype not in DTYPES or not (out is None or out.is_contiguous()):
        return False
    d, p = a.shape[2], g.shape[2]
    if g.numel() * d <= panels.SMALL_WORK:
        return True
    # With wide vectors it keeps up with MKL, if each thread has enough columns or outputs.
    shares = max(d, p) // panels.PANEL_COLUMNS
    return d >= 24 and shares >= torch.get_num_threads() and compiled.isa().startswith("avx")


def linear_clipped_sum(a: Tensor, g: Tensor, factors: Tensor, out: Tensor | None) -> Tensor:
    total = with_huge_pages(new_floats(a, g.shape[2], a.shape[2])) if out is None else out
    return _clipped_sums([a], [g], factors, [total], out is not None)[0]


def accepts_grouped_sums(
    activations: list[Tensor],
    output_grads: list[Tensor],
    factors: Tensor,
    outs: list[Tensor] | None,
) -> bool:
    layers = zip(*layer_by_layer.of_each_form(activations, output_grads), strict=True)
    fit = all(accepts_sum(a, g, factors, None) for a, g in layers)
    return fit and all(map(Tensor.is_contiguous, outs or ()))


def grouped_clipped_sums(
    activations: list[Tensor],
    output_grads: list[Tensor],
    factors: Tensor,
    outs: list[Tensor] | None,
) -> list[Tensor]:
    layers = zip(activations, output_grads, strict=True)
    sums = outs or [factors.new_empty(g.shape[2], a.shape[2]) for a, g in layers]
    return _clipped_sums(activations, output_grads, factors, sums, outs is not None)


def _clipped_sums(
    activations: list[Tensor],
    output_grads: list[Tensor],
    factors: Tensor,
    sums: list[Tensor],
    accumulate: bool,
) -> list[Tensor]:
    factors, stride = factor_rows.in_memory(factors)
    a, g = all_rows(activations), all_rows(output_grads)
    compiled.linear_clipped_sums(
        arguments.target(factors), a, g, factors.data_ptr(), stride, addresses(sums), accumulate
    )
    return sums


def accepts_formed(activations: list[Tensor], *_: object) -> bool:
    """Whatever the sizes and the sums, so that a gradient is formed alike for norm and sum."""
    return activations[0].is_cpu and activations[0].dtype in DTYPES


def grouped_formed(
    activations: list[Tensor],
    output_grads: list[Tensor],
    factors: Tensor,
    outs: list[Tensor] | None,
) -> Tensor | None:
    norms = new_floats(factors, 0 if outs else len(activations), factors.shape[0])
    factors, stride = factor_rows.in_memory(factors)
    a, g = all_rows(activations), all_rows(output_grads)
    sums = [(out.data_ptr(), *out.stride()) for out in outs or ()]
    compiled.linear_formed(
        arguments.target(factors), a, g, factors.data_ptr(), stride, sums, norms.data_ptr()
    )
    return None if outs else norms
