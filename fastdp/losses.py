"""Per-sample losses, to pass to `Clipper.backward`."""

from fastdp.nn.losses import causal_lm_loss, fused_cross_entropy, token_cross_entropy

__all__ = ["causal_lm_loss", "fused_cross_entropy", "token_cross_entropy"]
