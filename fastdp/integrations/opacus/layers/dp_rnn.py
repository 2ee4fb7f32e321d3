"""Torch's recurrent layers, with the arguments and the saved weights of Opacus's."""

import re
from typing import Any

from torch import nn

# Opacus saves each weight under torch's name, and inside a larger model also under one like these.
_CELL_KEY = re.compile(r"(l\d+(?:_reverse)?)\.(ih|hh)\.(weight|bias)")


class _LikeOpacus(nn.RNNBase):
    def forward(self, input: Any, hx: Any = None, *, state_init: Any = None) -> Any:
        return super().forward(input, state_init if hx is None else hx)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            if found := _CELL_KEY.fullmatch(key, len(prefix)):
                cell, matrix, kind = found.groups()
                state_dict.setdefault(f"{prefix}{kind}_{matrix}_{cell}", state_dict.pop(key))
        super()._load_from_state_dict(state_dict, prefix, *rest)


class DPRNN(_LikeOpacus, nn.RNN):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        proj_size: int = 0,
        nonlinearity: str = "tanh",
    ) -> None:
        if proj_size:
            raise ValueError("proj_size is only for DPLSTM")
        sizes = input_size, hidden_size, num_layers
        nn.RNN.__init__(self, *sizes, nonlinearity, bias, batch_first, dropout, bidirectional)


class DPGRU(_LikeOpacus, nn.GRU):
    def __init__(self, *args: Any, proj_size: int = 0, **kwargs: Any) -> None:
        if proj_size:
            raise ValueError("proj_size is only for DPLSTM")
        super().__init__(*args, **kwargs)


class DPLSTM(_LikeOpacus, nn.LSTM):
    pass
