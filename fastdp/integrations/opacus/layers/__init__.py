"""Opacus's layers. fastdp clips torch's own, so these are torch's, and load Opacus's weights."""

from fastdp.integrations.opacus.layers.dp_multihead_attention import DPMultiheadAttention
from fastdp.integrations.opacus.layers.dp_rnn import DPGRU, DPLSTM, DPRNN

__all__ = ["DPGRU", "DPLSTM", "DPRNN", "DPMultiheadAttention"]
