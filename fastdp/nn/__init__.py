"""DP layers. Each is the torch layer of the same name until a `Clipper` is attached to it.

Each takes the arguments, shapes and `state_dict` of its torch layer, and gives the same output.
With a clipper, its backward hands over what the per-sample gradients follow from, in place of the
summed gradient. Building a model from these is optional: a `Clipper` converts torch's layers.

Example:
    >>> model = nn.Sequential(fastdp.nn.Linear(4, 8), nn.ReLU(), fastdp.nn.LayerNorm(8))
    >>> isinstance(model[0], nn.Linear)
    True
    >>> model(torch.randn(5, 4)).shape
    torch.Size([5, 8])
"""

from fastdp.nn.layers import (
    Conv1d,
    Conv2d,
    Conv3d,
    Embedding,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    Linear,
    RMSNorm,
)

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "Embedding",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "Linear",
    "RMSNorm",
]
