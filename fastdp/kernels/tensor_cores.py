"""Matrix products of 16-bit operands through cuBLAS, with fp32 results.

A product of two 16-bit numbers is exact in fp32, so only the additions round. Tensor cores
truncate there, which is why callers limit the terms of one product (see docs/numerics.md).
"""

import functools

import torch
from torch import Tensor

HALVES = (torch.bfloat16, torch.float16)
# Enough bf16 numbers, of 8 significant bits each, to hold a value of this dtype exactly.
_PARTS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


@functools.cache
def _has_bf16_cores(device: torch.device) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    # The bound needs fp32 results. Where torch cannot give them, operands are widened instead.
    zeros = torch.zeros(8, 8, dtype=torch.bfloat16, device=device)
    try:
        torch.mm(zeros, zeros, out_dtype=torch.float32)
    except NotImplementedError:
        return False
    return True


def takes(tensor: Tensor) -> bool:
    """Whether `tensor` has 16 bits and is on a GPU that can multiply it with an fp32 result."""
    return tensor.is_cuda and tensor.dtype in HALVES and _has_bf16_cores(tensor.device)


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """`[N,m,k] @ [N,k,n]` in fp32, for operands of one 16-bit dtype."""
    if len(left) == 1:
        # Unlike bmm, mm may split the inner dimension over the GPU's multiprocessors.
        return torch.mm(left[0], right[0], out_dtype=torch.float32)[None]
    return torch.bmm(left, right, out_dtype=torch.float32)


def bf16_parts(values: Tensor, count: int | None = None) -> list[Tensor]:
    """Splits `values` into bf16 tensors that add up to it, largest first.

    The split is exact, unless `count` limits it to that many parts of 8 bits each.
    """
    parts = [values.bfloat16()]
    for _ in range((count or _PARTS[values.dtype]) - 1):
        values = values.float() - parts[-1]
        parts.append(values.bfloat16())
    return parts


def product(left: Tensor, right: Tensor, parts: int | None = None) -> Tensor:
    """`[..., m, k] @ [..., k, n]` in fp32. Operands of different dtypes are split into bf16 parts.

    `parts` limits how many parts an fp32 operand gets. With fewer than three it is rounded.
    """
    lefts, rights = [left], [right]
    if left.dtype != right.dtype:
        lefts, rights = (
            bf16_parts(x, parts if x.dtype == torch.float32 else None) for x in (left, right)
        )
    # Separate products, added smallest first. In one accumulator the small would be truncated away.
    total, *others = (
        multiply(x.reshape(-1, *x.shape[-2:]), y.reshape(-1, *y.shape[-2:]))
        for x in reversed(lefts)
        for y in reversed(rights)
    )
    for term in others:
        total += term
    return total.view(*left.shape[:-1], right.shape[-1])
