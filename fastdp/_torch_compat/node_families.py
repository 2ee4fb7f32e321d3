"""Sorts autograd's nodes into families, by how their gradients move between elements.

`_engine/rows/` has one rule for each family. A node that is not listed is probed, so a torch that
renames one is slower and no less exact. `tests/engine/rows/test_rules.py` probes every listed one.
"""

import enum
import functools
import re
from collections.abc import Collection
from typing import Any

import torch

from fastdp._torch_compat import nodes


class Family(enum.Enum):
    """The value of each lists its operations."""

    # Element k of the output, in row-major order, comes from element k of the only input.
    SAME_ORDER = """
        View UnsafeView ReshapeAlias Squeeze Unsqueeze Alias Clone ToCopy
        Abs Acos Asin Asinh Atan Atanh Ceil Celu Cos Cosh Digamma Elu Erf Erfc Erfinv Exp Exp2 Expm1
        Floor FusedDropout Gelu Hardshrink Hardsigmoid Hardswish Hardtanh LeakyRelu Lgamma Log Log10
        Log1P Log2 LogSigmoid Logit Mish NanToNum NativeDropout Neg Reciprocal Relu Round Rsqrt Sgn
        Sigmoid Sign Silu Sin Sinh Softplus Softshrink Sqrt Tan Tanh Threshold Tril Triu Zero"""
    # Element by element, after broadcasting. A loss with a reduction has a scalar output.
    BROADCAST = """
        Add Addcdiv Addcmul Atan2 Clamp ClampMax ClampMin Copy Div Expand Fill Fmax Fmin Fmod Hypot
        Lerp Logaddexp MaskedFill Maximum Minimum Mul Pow PreluKernel Remainder Rsub Sub Where Xlogy
        BinaryCrossEntropy BinaryCrossEntropyWithLogits HuberLoss MseLoss SmoothL1Loss
        SoftMarginLoss"""
    MATRIX_TRANSPOSE = "T"
    TRANSPOSE = "Transpose"
    PERMUTE = "Permute"
    # Over the axes `dim`, or over all.
    REDUCTION = """
        Amax Amin LinalgVectorNorm Logsumexp Max Mean Median Min Nansum Prod Std StdMean Sum Var
        VarMean"""
    # Mixes along the axis `dim`, and no other.
    ALONG_AXIS = "Cummax Cummin Cumprod Cumsum Glu LogSoftmax Logcumsumexp SafeSoftmax Softmax"
    # The last two inputs are matrices or batches of them, and any other is added.
    MATRIX_PRODUCT = "Addmm Baddbmm Bmm Mm"
    # Treats each index of its first input's first axis apart.
    BATCHED = "Convolution GridSampler2D Mv NativeGroupNorm"
    GROUPED_PRODUCT = "GroupedMm"
    # Its output lacks the classes, which are axis 1 of its input.
    NLL_LOSS = "NllLoss NllLoss2D"
    # Works on the last one, two or three axes of its only input.
    LAST_AXIS = """
        ReflectionPad1D ReplicationPad1D UpsampleLinear1D UpsampleNearest1D"""
    LAST_TWO_AXES = """
        AdaptiveAvgPool2D AdaptiveMaxPool2D AvgPool2D MaxPool2DWithIndices ReflectionPad2D
        ReplicationPad2D UpsampleBicubic2D UpsampleBilinear2D UpsampleNearest2D
        UpsampleNearestExact2D"""
    LAST_THREE_AXES = """
        AdaptiveAvgPool3D AvgPool3D MaxPool3DWithIndices PixelShuffle PixelUnshuffle
        UpsampleNearest3D UpsampleTrilinear3D"""
    ROW_NORM = "FusedRmsNorm NativeLayerNorm"
    BATCH_NORM = "CudnnBatchNorm NativeBatchNorm"
    # Query, key, value and perhaps a bias, each `[batch, heads, rows, ...]`.
    ATTENTION = """
        ScaledDotProductCudnnAttention ScaledDotProductEfficientAttention
        ScaledDotProductFlashAttention ScaledDotProductFlashAttentionForCpu"""

    SLICE = "Slice"
    SELECT = "Select"
    SPLIT = "Split SplitWithSizes UnsafeSplit"
    UNBIND = "Unbind"
    CONCATENATE = "Cat"
    STACK = "Stack"
    FLIP = "Flip"
    ROLL = "Roll"
    PAD = "ConstantPadNd"
    REPEAT = "Repeat"

    INDEX = "Index"
    INDEX_PUT = "IndexPut IndexPutImpl"
    INDEX_SELECT = "IndexSelect"
    INDEX_ADD = "IndexAdd IndexCopy IndexReduce"
    GATHER = "Gather"
    SORT = "Sort Topk"
    SCATTER = "Scatter ScatterAdd ScatterReduce"

    # Its input's strides cannot be read, but it saves no tensor: running it once is a proof.
    STRIDED = "AsStrided"
    # These have no operations to list.
    LEAF = 1
    SITE = 2
    IDENTITY = 3  # Output k is input k.
    OPAQUE = 4  # A custom function or a compiled graph.
    UNKNOWN = 5

    # An enum's own is a Python function, and each node of each step is looked up by its family.
    __hash__ = object.__hash__


FAMILIES = {
    name: family
    for family in Family
    if isinstance(family.value, str)
    for name in family.value.split()
}
# Not the nodes of second derivatives or of nested tensors, whose names begin alike.
_PLAIN_NAME = re.compile(r"(?:torch::autograd::)?(\w+)Backward[\ds]")
_FSDP_HOOK = "torch.distributed.fsdp.", "RegisterPostBackwardFunction"


@functools.cache
def _of_name(name: str) -> Family:
    if "CppNode<" in name:
        return Family.OPAQUE
    plain = _PLAIN_NAME.fullmatch(name)
    return FAMILIES.get(plain[1], Family.UNKNOWN) if plain else Family.UNKNOWN


# The family of each type of node that has but one.
_by_type: dict[type, Family] = {nodes.LEAF: Family.LEAF}


def family_of(node: Any) -> Family:
    kind: Any = type(node)
    if family := _by_type.get(kind):
        return family
    if not issubclass(kind, torch.autograd.function.FunctionCtx):
        family = _of_name(name := node.name())
        # The nodes that torch gives no type of their own share one.
        if kind.__name__ != name.rpartition("::")[2]:
            return family
    elif getattr(kind, "is_site", False):
        family = Family.SITE
    else:
        function = kind._forward_cls
        is_hook = function.__module__.startswith(_FSDP_HOOK[0])
        family = (
            Family.IDENTITY if is_hook and function.__name__ == _FSDP_HOOK[1] else Family.OPAQUE
        )
    _by_type[kind] = family
    return family


def families_of(graph: Collection[Any]) -> list[Family]:
    """`family_of` for each node, with no Python call for those of a known type."""
    families: list[Any] = list(map(_by_type.get, map(type, graph)))
    return families if None not in families else list(map(family_of, graph))
