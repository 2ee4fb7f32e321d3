"""The DP layer for a layer of Hugging Face Transformers. It is imported once a model has one."""

from torch import Tensor
from transformers import pytorch_utils

from fastdp._engine.sites import rules
from fastdp.nn.layers import DPLayer

_RULE = rules.LinearRule(transposed=True)


class Conv1D(DPLayer, pytorch_utils.Conv1D):
    """GPT-2's linear layer on `[B, ..., d]`, whose weight is `[d,p]`."""

    def forward(self, x: Tensor) -> Tensor:  # Transformers names the argument differently.
        return DPLayer.forward(self, x)

    def _call(self, input: Tensor) -> tuple[rules.Rule, Tensor, bool]:
        return (_RULE, input[None], True) if input.dim() == 1 else (_RULE, input, False)
