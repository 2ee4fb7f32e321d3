"""Calls that must make a node of a given name: all in `nodes`, and some with settings."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

# Each is given a matrix `[2,2]` that requires a gradient, and the integers `[1, 0]`.
Example = Callable[[Tensor, Tensor], Tensor]

# These work along axis 1, which they must have saved as "dim".
ALONG_AXIS_1: dict[str, Example] = {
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
    "Index": lambda x, i: x[:, i],
    "MaskedSelect": lambda x, i: x.masked_select(x > 0),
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
    "Slice": lambda x, i: x[:, -2:1:2],
    "Select": lambda x, i: x[1],
    "Split": lambda x, i: x.split(1)[0],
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
    "Flip": lambda x, i: x.flip(1),
    "Roll": lambda x, i: x.roll(-1, 1),
    "ConstantPadNd": lambda x, i: F.pad(x, (1, 2)),
    "Amax": lambda x, i: x.amax(-1),
    "NativeLayerNorm": lambda x, i: F.layer_norm(x, [2]),
    "NativeBatchNorm": lambda x, i: F.batch_norm(x, None, None, training=True),
}
# What the rules for rows read from some of those nodes.
SETTINGS: dict[str, dict[str, object]] = {
    "Slice": {"dim": 1, "start": -2, "end": 1, "step": 2},
    "Select": {"index": 1},
    "Flip": {"dims": (1,)},
    "Roll": {"dims": (1,), "shifts": (-1,)},
    "ConstantPadNd": {"pad": (1, 2)},
    "Amax": {"dim": (-1,)},
    "NativeLayerNorm": {"normalized_shape": (2,)},
    "NativeBatchNorm": {"training": True},
}
