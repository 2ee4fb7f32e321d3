"""Pure-PyTorch kernels: the specification of every op, and the fallback on every device."""

from fastdp.kernels import layer_by_layer
from fastdp.kernels.kernel import Kernel
from fastdp.kernels.reference import (
    conv,
    embedding,
    formed,
    kept,
    linear,
    noise,
    normalization,
    segments,
)
from fastdp.kernels.reference.precision import in_full_precision

_WITH_MATRIX_PRODUCTS = (
    linear.linear_ghost_norms,
    linear.linear_stream_norms,
    linear.linear_sample_grads,
    linear.linear_kept_grads,
    linear.linear_clipped_sum,
    segments.segment_norms,
    segments.segment_products,
    conv.conv_ghost_norms,
    conv.conv_sample_grads,
    conv.conv_kept_grads,
    conv.conv_clipped_sum,
    formed.linear_formed,
    formed.conv_formed,
    formed.segment_formed,
    embedding.tied_cross_terms,
    kept.kept_clipped_sums,
)
_OTHERS = (
    conv.conv_rows,
    embedding.embedding_rows,
    embedding.embedding_norms,
    embedding.embedding_clipped_sum,
    embedding.tied_add_lookups,
    normalization.row_norm_backward,
    normalization.group_norm_backward,
    kept.kept_norms,
    kept.clip_factors,
    noise.add_noise,
)

KERNELS: dict[str, Kernel] = {
    **{run.__name__: Kernel(in_full_precision(run)) for run in _WITH_MATRIX_PRODUCTS},
    **{run.__name__: Kernel(run) for run in _OTHERS},
}
KERNELS["grouped_ghost_norms"] = layer_by_layer.ghost_norms(KERNELS["linear_ghost_norms"])
KERNELS["grouped_clipped_sums"] = layer_by_layer.clipped_sums(KERNELS["linear_clipped_sum"])
KERNELS["grouped_formed"] = layer_by_layer.formed(KERNELS["linear_formed"])


def why_missing(device_type: str) -> str | None:
    """Why this backend cannot run on such a device, or None if it can."""
    return None
