# Tensors are passed as addresses, and nothing is checked: see csrc/common/jobs.h for the layouts.
from collections.abc import Sequence
from typing import TypeAlias

from fastdp.kernels.geometry import ConvGeometry

_Ints: TypeAlias = Sequence[int]
_Target: TypeAlias = tuple[int, int, int]  # CUDA device or -1, stream, CPU threads
_Data: TypeAlias = tuple[int, int]  # address, dtype
_Rows: TypeAlias = tuple[int, int, _Ints, _Ints]  # address, dtype, three sizes, three strides
_Layers: TypeAlias = Sequence[_Rows]
_Segments: TypeAlias = tuple[_Rows, _Rows, int, int, int]  # a, g, order, bounds, segments
# The input with its shape and strides, the output gradients [B,P,T] and their shape before that.
_Conv: TypeAlias = tuple[_Data, _Ints, _Ints, _Rows, _Ints, ConvGeometry]

INTERFACE_DIGEST: str
SOURCE_DIGEST: str
OPENMP: bool

def isa() -> str: ...
def limit_isa(name: str, /) -> None: ...
def caches() -> tuple[int, int]: ...
def assume_caches(first: int, second: int, /) -> None: ...
def why_cuda_unusable(device: int, /) -> str | None: ...
def linear_ghost_norms(target: _Target, a: _Layers, g: _Layers, norms: int, /) -> None: ...
def linear_clipped_sums(
    target: _Target,
    a: _Layers,
    g: _Layers,
    factors: int,
    factors_stride: int,
    sums: _Ints,
    accumulate: bool,
    /,
) -> None: ...
def linear_formed(
    target: _Target,
    a: _Layers,
    g: _Layers,
    factors: int,
    factors_stride: int,
    sums: Sequence[_Ints],
    norms: int,
    /,
) -> None: ...
def segment_norms(target: _Target, rows: _Segments, ghost_rows: int, norms: int, /) -> None: ...
def segment_products(target: _Target, rows: _Segments, factors: int, products: int, /) -> None: ...
def kept_norms(
    target: _Target, grads: _Ints, dtype: int, sizes: _Ints, samples: int, norms: int, /
) -> None: ...
def kept_clipped_sums(
    target: _Target,
    grads: _Ints,
    dtype: int,
    sizes: _Ints,
    samples: int,
    factors: int,
    factors_stride: int,
    sums: _Ints,
    accumulate: bool,
    /,
) -> None: ...
def clip_factors(
    target: _Target,
    squares: int,
    parts: int,
    samples: int,
    max_norm: float,
    factors: int,
    norms: int,
    /,
) -> None: ...
def add_noise(
    target: _Target,
    tensors: _Ints,
    dtype: int,
    sizes: _Ints,
    std: float,
    divisor: float,
    key: _Ints,
    nonce: int,
    first_tile: int,
    correlation: float,
    /,
) -> None: ...
def row_norm_backward(
    target: _Target,
    x: _Data,
    g: _Data,
    dx: _Data,
    weight: int,
    shape: _Ints,
    parts: int,
    eps: float,
    centred: bool,
    weight_grads: int,
    bias_grads: int,
    /,
) -> None: ...
def group_norm_backward(
    target: _Target,
    x: _Data,
    g: _Data,
    dx: _Data,
    weight: int,
    shape: _Ints,
    groups: int,
    eps: float,
    weight_grads: int,
    bias_grads: int,
    /,
) -> None: ...
def conv_sample_grads(target: _Target, conv: _Conv, grads: int, norms: int, /) -> None: ...
def conv_ghost_norms(target: _Target, conv: _Conv, norms: int, /) -> None: ...
def conv_clipped_sum(
    target: _Target, conv: _Conv, factors: int, total: int, accumulate: bool, /
) -> None: ...
