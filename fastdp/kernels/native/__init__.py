"""The C++ and CUDA kernels of csrc/. Python allocates and the compiled module fills.

Each function has the signature and the meaning of the reference function of the same name.
"""

from fastdp.kernels import layer_by_layer
from fastdp.kernels.kernel import Kernel
from fastdp.kernels.native import conv, kept, linear, noise, normalization, segments
from fastdp.kernels.native.extension import describe, has_cuda, why_missing

__all__ = ["CUDA_KERNELS", "KERNELS", "describe", "has_cuda", "why_missing"]

KERNELS: dict[str, Kernel] = {
    "linear_ghost_norms": Kernel(linear.linear_ghost_norms, linear.accepts_ghost),
    "linear_clipped_sum": Kernel(linear.linear_clipped_sum, linear.accepts_sum),
    "grouped_clipped_sums": Kernel(linear.grouped_clipped_sums, linear.accepts_grouped_sums),
    "grouped_formed": Kernel(linear.grouped_formed, linear.accepts_formed),
    "segment_norms": Kernel(segments.segment_norms, segments.accepts),
    "segment_products": Kernel(segments.segment_products, segments.accepts),
    "conv_ghost_norms": Kernel(conv.conv_ghost_norms, conv.accepts_ghost),
    "conv_sample_grads": Kernel(conv.conv_sample_grads, conv.accepts_conv),
    "conv_clipped_sum": Kernel(conv.conv_clipped_sum, conv.accepts_sum),
    "kept_norms": Kernel(kept.kept_norms, kept.accepts_norms),
    "kept_clipped_sums": Kernel(kept.kept_clipped_sums, kept.accepts_sums),
    "clip_factors": Kernel(kept.clip_factors, kept.accepts_factors),
    "add_noise": Kernel(noise.add_noise, noise.accepts_noise),
    "row_norm_backward": Kernel(normalization.row_norm_backward, normalization.accepts_norm),
    "group_norm_backward": Kernel(normalization.group_norm_backward, normalization.accepts_norm),
}
KERNELS["grouped_ghost_norms"] = Kernel(
    linear.grouped_ghost_norms, layer_by_layer.ghost_norms(KERNELS["linear_ghost_norms"]).accepts
)
# The kernels of csrc/cuda/api.h, and `grouped_ghost_norms`, which calls one. The rest are CPU only.
CUDA_KERNELS = (
    "linear_ghost_norms",
    "grouped_ghost_norms",
    "conv_sample_grads",
    "kept_norms",
    "kept_clipped_sums",
    "clip_factors",
    "add_noise",
)
