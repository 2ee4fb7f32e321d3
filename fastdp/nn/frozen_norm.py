"""BatchNorm that keeps its statistics, for fine-tuning a pretrained model."""

import torch.nn.functional as F
from torch import Tensor, nn

from fastdp._torch_compat.modules import BatchNorm


class FrozenBatchNorm(nn.Module):
    """Normalises with the running statistics of `norm`, also in training. Its affine part trains.

    It has the state of a BatchNorm, so either loads the other's `state_dict`.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: BatchNorm) -> None:
        super().__init__()
        self.num_features, self.eps = norm.num_features, norm.eps
        self.weight, self.bias = norm.weight, norm.bias
        for name, buffer in norm.named_buffers(recurse=False):
            self.register_buffer(name, buffer)

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, training=False, eps=self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"
