"""Torch's functions behind its layers, stated with sites.

Each takes `sites` and then the function's own arguments, one of which is a weight. It returns
`NotImplemented` for a form that it does not cover. Other torch calls in here are intercepted too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp._engine.interception.site_factory import Sites
from fastdp._engine.sites import rules
from fastdp._torch_compat.tensors import GROUPED_MM
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide


def linear(sites: Sites, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    plain_bias = bias is None or (bias.shape == weight.shape[:1] and not sites.is_data(bias))
    if weight.dim() == 2 and not sites.is_data(weight) and plain_bias:
        return sites.linear(input, weight, bias)
    product = torch.matmul(input, weight.t())
    return product if bias is None else product + bias.to(product.dtype)


def addmm(
    sites: Sites, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    if beta == 1 and alpha == 1:
        return linear(sites, mat1, mat2.t(), input)
    product = alpha * torch.matmul(mat1, mat2)
    return product + beta * input.to(product.dtype) if beta else product


def grouped_mm(
    sites: Sites,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """Rows that are sorted by expert, times each expert's weight."""
    is_plain = bias is None and out_dtype in (None, input.dtype)
    if offs is None or not is_plain or (input.dim(), mat2.dim()) != (2, 3):
        return NotImplemented
    if not (sites.is_data(input) and sites.is_weight(mat2)):
        return NotImplemented
    transposed = mat2.is_contiguous()
    weight = mat2 if transposed else mat2.mT
    return sites.run(rules.ExpertsRule(offs, transposed), input, weight, None)


def _per_axis(setting: Any, axes: int) -> tuple[int, ...]:
    values = (setting,) if isinstance(setting, int) else tuple(setting)
    return values * axes if len(values) == 1 else values


def _convolve(sites: Sites, rule: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if sites.is_data(weight) or sites.is_data(bias):
        return NotImplemented
    if x.dim() < weight.dim():
        return sites.run(rule, x[None], weight, bias)[0]
    return sites.run(rule, x, weight, bias)


def conv(
    sites: Sites,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    axes = weight.dim() - 2
    stride, dilation = _per_axis(stride, axes), _per_axis(dilation, axes)
    if padding == "same" and set(stride) == {1}:
        totals = [gap * (k - 1) for gap, k in zip(dilation, weight.shape[2:], strict=True)]
        padding = [total // 2 for total in totals]
        if any(total % 2 for total in totals):
            input = F.pad(input, [end for total in reversed(totals) for end in (0, total % 2)])
    elif isinstance(padding, str) and padding != "valid":
        return NotImplemented
    padding = _per_axis(0 if padding == "valid" else padding, axes)
    return _convolve(sites, rules.ConvRule(stride, padding, dilation, groups), input, weight, bias)


def conv_transpose(
    sites: Sites,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    stride, padding, dilation, output_padding = (
        _per_axis(one, weight.dim() - 2) for one in (stride, padding, dilation, output_padding)
    )
    rule = rules.TransposedConvRule(stride, padding, dilation, groups, output_padding)
    return _convolve(sites, rule, input, weight, bias)


def lookup_refusal(max_norm: float | None, scale_grad_by_freq: bool) -> str | None:
    """Says why an embedding with these options cannot train privately, if it cannot."""
    if max_norm is not None:
        return (
            "max_norm rewrites the rows of the tokens seen, which writes the data into the model "
            "without noise. Set max_norm=None."
        )
    if scale_grad_by_freq:
        return (
            "scale_grad_by_freq divides by counts over the whole batch, which mixes samples. Set "
            "scale_grad_by_freq=False."
        )
    return None


def _check_lookup(max_norm: float | None, scale_grad_by_freq: bool) -> None:
    if cause := lookup_refusal(max_norm, scale_grad_by_freq):
        raise FastDPError(f"A lookup in a trainable table is refused. {cause}")


def _lookup(sites: Sites, table: Tensor, ids: Tensor, padding_idx: int | None = None) -> Tensor:
    rule = rules.EmbeddingRule(-1 if padding_idx is None else padding_idx % len(table))
    if ids.dim() == 0:
        return sites.run(rule, ids[None], table, None)[0]
    return sites.run(rule, ids, table, None)


def embedding(
    sites: Sites,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    _check_lookup(max_norm, scale_grad_by_freq)
    return _lookup(sites, weight, input, padding_idx)


def index(sites: Sites, table: Tensor, ids: Any) -> Any:
    """`table[ids]`."""
    if isinstance(ids, tuple) and all(isinstance(i, slice) and i == slice(None) for i in ids[1:]):
        ids = ids[0] if ids else None
    if not (isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64) and table.numel()):
        return NotImplemented
    ids = ids.to(table.device)
    rows = table if table.dim() == 2 else table.reshape(len(table), -1)
    found = _lookup(sites, rows, torch.where(ids < 0, ids + len(table), ids))
    return found if table.dim() == 2 else found.reshape((*ids.shape, *table.shape[1:]))


def index_select(sites: Sites, input: Tensor, dim: int, index: Tensor) -> Any:
    return input[index.reshape(-1)] if dim in (0, -input.dim()) else NotImplemented


def embedding_bag(
    sites: Sites,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """Looks up the bags, padded to one length, and reduces them afterwards."""
    _check_lookup(max_norm, scale_grad_by_freq)
    misused = (per_sample_weights is not None and mode != "sum") or input.is_nested
    if (
        misused
        or not sites.is_weight(weight)
        or (offsets is None) != (input.dim() == 2)
        or not input.numel()
    ):
        return NotImplemented
    valid = torch.ones_like(input, dtype=torch.bool)
    if offsets is not None:
        ends = offsets if include_last_offset else F.pad(offsets, (0, 1), value=len(input))
        longest = max(1, *ends.diff().tolist(), 1)
        places = ends[:-1, None] + torch.arange(longest, device=input.device)
        valid, places = places < ends[1:, None], places.clamp(max=len(input) - 1)
        input = input[places]
        if per_sample_weights is not None:
            per_sample_weights = per_sample_weights[places]
    if padding_idx is not None:
        valid = valid & (input != padding_idx % len(weight))
    rows, valid = _lookup(sites, weight, input), valid[..., None]
    if mode == "max":
        return torch.where(valid.any(1), torch.where(valid, rows, -torch.inf).max(1).values, 0)
    if per_sample_weights is not None:
        # Padding is taken from a neighbouring bag, whose values must not get in even as 0·NaN.
        rows = rows * torch.where(valid, per_sample_weights[..., None], 0)
    total = torch.where(valid, rows, 0).sum(1)
    return total / valid.sum(1).clamp(min=1) if mode == "mean" else total


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, channels: bool) -> Tensor:
    def aligned(tensor: Tensor) -> Tensor:
        return tensor.view(-1, *[1] * (x.dim() - 2)) if channels else tensor

    scaled = x if weight is None else x * aligned(weight)
    return (scaled if bias is None else scaled + aligned(bias)).to(x.dtype)


def _fusable(sites: Sites, weight: Tensor | None, bias: Tensor | None) -> bool:
    return weight is not None and not sites.is_data(weight) and not sites.is_data(bias)


def _row_norm(
    sites: Sites, rule: rules.RowNormRule, x: Tensor, weight: Any, bias: Tensor | None
) -> Tensor:
    if x.dim() == weight.dim():
        return sites.run(rule, x[None], weight, bias)[0]
    return sites.run(rule, x, weight, bias)


def layer_norm(
    sites: Sites,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    if weight is None and bias is None:
        return NotImplemented
    if not _fusable(sites, weight, bias):
        return _affine(F.layer_norm(input, normalized_shape, eps=eps), weight, bias, False)
    return _row_norm(
        sites, rules.RowNormRule(eps, True, len(normalized_shape)), input, weight, bias
    )


def rms_norm(
    sites: Sites,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    if not _fusable(sites, weight, None):
        return NotImplemented
    eps = torch.finfo(wide(input.dtype)).eps if eps is None else eps
    return _row_norm(
        sites, rules.RowNormRule(eps, False, len(normalized_shape)), input, weight, None
    )


def group_norm(
    sites: Sites,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    if weight is None and bias is None:
        return NotImplemented
    if not _fusable(sites, weight, bias):
        return _affine(F.group_norm(input, num_groups, eps=eps), weight, bias, True)
    return sites.run(rules.GroupNormRule(eps, num_groups), input, weight, bias)


def _with_statistics(normalise: Callable[..., Tensor]) -> Callable[..., Any]:
    """Splits `torch.batch_norm` or `torch.instance_norm` into normalising and an affine map."""

    def run(sites: Sites, x: Tensor, weight: Any, bias: Any, *statistics: Any) -> Any:
        if weight is None and bias is None:
            return NotImplemented
        return _affine(normalise(x, None, None, *statistics), weight, bias, True)

    return run


def prelu(sites: Sites, input: Tensor, weight: Tensor) -> Any:
    slopes = weight.view(-1, *[1] * (input.dim() - 2))
    return torch.where(input > 0, input, (slopes * input).to(input.dtype))


# By the name of torch's built-in function or method.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "addmm": addmm,
    GROUPED_MM: grouped_mm,
    **{f"conv{n}d": conv for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": conv_transpose for n in (1, 2, 3)},
    "__getitem__": index,
    "index_select": index_select,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "group_norm": group_norm,
    "batch_norm": _with_statistics(torch.batch_norm),
    "instance_norm": _with_statistics(torch.instance_norm),
    "prelu": prelu,
}
# Their built-in forms have lost the options that must be refused.
PYTHON_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.embedding: embedding,
    F.embedding_bag: embedding_bag,
}
