"""Torch's attention layer, with the saved weights of Opacus's."""

from typing import Any

import torch
from torch import nn


class DPMultiheadAttention(nn.MultiheadAttention):
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Inside a larger model, Opacus saves a linear layer for each of queries, keys and values.
        for kind in ("weight", "bias"):
            keys = [f"{prefix}{part}linear.{kind}" for part in "qkv"]
            if all(key in state_dict for key in keys):
                parts = [state_dict.pop(key) for key in keys]
                if kind == "bias" or self.in_proj_weight is not None:
                    state_dict[f"{prefix}in_proj_{kind}"] = torch.cat(parts)
                else:
                    names = (f"{prefix}{part}_proj_weight" for part in "qkv")
                    state_dict.update(zip(names, parts, strict=True))
        for part in "kv":
            if (bias := state_dict.pop(f"{prefix}seq_bias_{part}.bias", None)) is not None:
                state_dict[f"{prefix}bias_{part}"] = bias.view(1, 1, -1)
        super()._load_from_state_dict(state_dict, prefix, *rest)
