"""The kernels as torch ops, also reachable as `torch.ops.fastdp.*`. See docs/ops.md.

A batch has B samples of T rows each, such as tokens or patches. A layer has d inputs and p outputs.
gᵢ is sample i's gradient of the layer's weight, and cᵢ is its clip factor.

What holds for every op, unless its docstring says otherwise:

- Inputs are fp32, bf16, fp16 or float64, with any strides, on one device. Activations and output
  gradients share a dtype.
- Norms, `factors`, per-sample gradients, sums and the buffers that sums are added to are fp32, or
  float64 for float64 inputs.
- A sample whose gradient is not finite gets a norm that is not finite, and leaves the other norms
  as they are. In a sum, a sample whose factor is zero adds exactly zero, even if it holds NaN.
- Where a sample's rows nearly cancel, a clipped sum rounds by much of what is left. Ghost, stream
  and embedding norms are then raised by a *margin*, so that the sample stays within the bound. They
  are upper bounds to within rounding, not strictly: docs/numerics.md gives the worst cases.
- An op whose name ends in `_` works in place and returns None. A tensor that it writes must not
  overlap itself, nor require a gradient while grad mode is on.
- The other ops are differentiable twice. Their derivatives ignore the margin. Forward mode raises.
- A wrong type or dtype raises `TypeError`. A wrong shape, device or value raises `ValueError`. Both
  are raised before anything is written.
"""

from fastdp.ops.conv import (
    conv_clip_accumulate_,
    conv_clipped_sum,
    conv_ghost_norms,
    conv_sample_grads,
)
from fastdp.ops.embedding import (
    embedding_clip_accumulate_,
    embedding_clipped_sum,
    embedding_norms,
    tied_cross_terms,
)
from fastdp.ops.grouped import grouped_clip_accumulate_, grouped_clipped_sums, grouped_ghost_norms
from fastdp.ops.kept import clip_factors, kept_clip_accumulate_, kept_clipped_sums, kept_norms
from fastdp.ops.linear import (
    linear_clip_accumulate_,
    linear_clipped_sum,
    linear_ghost_norms,
    linear_sample_grads,
    linear_stream_norms,
)
from fastdp.ops.noise import add_noise_
from fastdp.ops.normalization import group_norm_backward, row_norm_backward

__all__ = [
    "add_noise_",
    "clip_factors",
    "conv_clip_accumulate_",
    "conv_clipped_sum",
    "conv_ghost_norms",
    "conv_sample_grads",
    "embedding_clip_accumulate_",
    "embedding_clipped_sum",
    "embedding_norms",
    "group_norm_backward",
    "grouped_clip_accumulate_",
    "grouped_clipped_sums",
    "grouped_ghost_norms",
    "kept_clip_accumulate_",
    "kept_clipped_sums",
    "kept_norms",
    "linear_clip_accumulate_",
    "linear_clipped_sum",
    "linear_ghost_norms",
    "linear_sample_grads",
    "linear_stream_norms",
    "row_norm_backward",
    "tied_cross_terms",
]
