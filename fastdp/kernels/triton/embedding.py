"""Embeddings, by sorting instead of atomics. `reference/embedding.py` specifies each function."""

import torch
from torch import Tensor

from fastdp.kernels.triton.launch import cdiv, launch

# Several rows a step, or a frequent token would wait on one load after another.
_ROWS, _TILE = 4, 512


def _runs(ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts `ids` along its last axis, so that equal tokens form runs.

    Returns the sorted tokens, each one's original index, and the index at which its run ends.
    """
    tokens, places = ids.contiguous().sort(stable=True)
    return tokens, places, torch.searchsorted(tokens, tokens, right=True)


def embedding_rows(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    B, T, d = g.shape
    rows = g.new_empty((B, T, d), dtype=torch.float32)
    launch(
        "embedding.run_rows", B * T, g.device, *_runs(ids), (g, *g.stride()), rows,
        T, d, padding_idx, ROWS=_ROWS, TILE=_TILE,
    )  # fmt: skip
    return rows


def embedding_norms(ids: Tensor, g: Tensor, padding_idx: int) -> Tensor:
    B, T, d = g.shape
    squares = g.new_empty((B, T), dtype=torch.float32)
    launch(
        "embedding.run_squares", B * T, g.device, *_runs(ids), (g, *g.stride()), squares,
        T, d, padding_idx, ROWS=_ROWS, TILE=_TILE,
    )  # fmt: skip
    return squares.sum(1)


def embedding_clipped_sum(
    ids: Tensor, g: Tensor, vocabulary: int, padding_idx: int, factors: Tensor, out: Tensor | None
) -> Tensor:
    B, T, d = g.shape
    if out is None:
        out = g.new_zeros((vocabulary, d), dtype=torch.float32)
    launch(
        "embedding.run_sums", B * T * cdiv(d, _TILE), g.device, *_runs(ids.flatten()),
        (g, *g.stride()), factors.contiguous(), (out, *out.stride()),
        T, d, padding_idx, vocabulary, ROWS=_ROWS, TILE=_TILE,
    )  # fmt: skip
    return out


def tied_add_lookups(ids: Tensor, g: Tensor, out: Tensor) -> Tensor:
    B, T, d = g.shape
    launch(
        "embedding.run_into_kept", B * T, g.device, *_runs(ids), (g, *g.stride()),
        (out, *out.stride()), T, d, out.shape[1], ROWS=_ROWS, TILE=_TILE,
    )  # fmt: skip
    return out
