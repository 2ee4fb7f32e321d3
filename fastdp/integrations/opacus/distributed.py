"""Opacus's wrapper for several ranks. Torch's `DistributedDataParallel` does just as well."""

import torch
import torch.distributed as dist
from torch import nn

from fastdp._distributed.ddp import PlainWrapper
from fastdp.nn.convert import check_model


class DifferentiallyPrivateDistributedDataParallel(PlainWrapper):
    """Gives every rank the weights and buffers of rank 0. The optimizer reduces the gradients."""

    def __init__(self, model: nn.Module) -> None:
        check_model(model)
        with torch.no_grad():
            for tensor in (*model.parameters(), *model.buffers()):
                dense = tensor.detach().contiguous()
                dist.broadcast(dense, 0)
                tensor.copy_(dense)
        super().__init__(model)
