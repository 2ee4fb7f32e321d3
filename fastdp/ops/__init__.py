"""The kernels as torch ops, also reachable as `torch.ops.fastdp.*`. See docs/ops.md.

Inputs are fp32, bf16, fp16 or float64. Norms, clip factors, per-sample gradients and sums are
fp32, or float64 for float64 inputs.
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
