"""For each operation that `nodes` names, a call that must make a node of that name."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

# Each is given a matrix `[2,2]` that requires a gradient, and the integers `[1, 0]`.
Example = Callable[[Tensor, Tensor], Tensor]

# These work along axis 1, which `nodes.indexed_axis` must find.
ALONG_AXIS_1: dict[str, Example] = {
    "Index": lambda x, i: x[:, i],
    "IndexSelect": lambda x, i: x.index_select(1, i),
    "Gather": lambda x, i: x.gather(1, i[None]),
    "Sort": lambda x, i: x.sort(-1).values,
    "Topk": lambda x, i: x.topk(1, 1).values,
    "IndexAdd": lambda x, i: x.index_add(1, i, x),
    "IndexCopy": lambda x, i: x.index_copy(1, i, x),
    "IndexReduce": lambda x, i: x.index_reduce(1, i, x, "amax"),
    "Scatter": lambda x, i: x.scatter(1, i[None], x),
    "ScatterAdd": lambda x, i: x.scatter_add(1, i[None], x),
    "ScatterReduce": lambda x, i: x.scatter_reduce(1, i[None], x, "amax"),
}
EXAMPLES: dict[str, Example] = {
    **ALONG_AXIS_1,
    "Take": lambda x, i: x.take(i),
    "Embedding": lambda x, i: F.embedding(i, x),
    "MaskedSelect": lambda x, i: x.masked_select(x > 0),
    "MaskedScatter": lambda x, i: x.masked_scatter(x > 0, x),
    "IndexPut": lambda x, i: x.index_put((i,), x),
    "IndexPutImpl": lambda x, i: aten._index_put_impl_(x.clone(), [i], x),
    "SegmentReduce": lambda x, i: torch.segment_reduce(x, "sum", lengths=2 * i),
    "NllLoss": lambda x, i: F.nll_loss(x, i),
    "NllLoss2D": lambda x, i: F.nll_loss(x[..., None, None], i[:, None, None]),
    "ToCopy": lambda x, i: x.double(),
    "Clone": lambda x, i: x.clone(),
    "Alias": lambda x, i: aten.alias(x),
    "NativeDropout": lambda x, i: torch.native_dropout(x, 0.0, False)[0],
    "View": lambda x, i: x.view(4),
    "UnsafeView": lambda x, i: aten._unsafe_view(x, [4]),
    "ReshapeAlias": lambda x, i: aten._reshape_alias(x, [4], [1]),
    "T": lambda x, i: x.t(),
    "Transpose": lambda x, i: x.transpose(0, 1),
    "Permute": lambda x, i: x.permute(1, 0),
    "Squeeze": lambda x, i: x.squeeze(),
    "Unsqueeze": lambda x, i: x.unsqueeze(0),
    "Slice": lambda x, i: x[1:],
    "Select": lambda x, i: x[1],
    "Split": lambda x, i: x.split(1)[0],
    "UnsafeSplit": lambda x, i: x.unsafe_split(1)[0],
    "SplitWithSizes": lambda x, i: x.split([1, 1])[0],
    "Cat": lambda x, i: torch.cat([x, x]),
    "Stack": lambda x, i: torch.stack([x, x]),
    "Add": lambda x, i: x + 1,
    "Sub": lambda x, i: x - 1,
    "Rsub": lambda x, i: 1 - x,
    "Neg": lambda x, i: -x,
    "Mul": lambda x, i: x * 2,
    "Div": lambda x, i: x / 2,
    "Mm": lambda x, i: x.mm(x),
    "Sum": lambda x, i: x.sum(),
    "Mean": lambda x, i: x.mean(),
    "Max": lambda x, i: x.max(),
    "Min": lambda x, i: x.min(),
}
