"""Moves small tensors from the host without waiting for the device."""

import torch
from torch import Tensor


def queued_to(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, where a copy to a GPU is queued behind the work that is there."""
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    # Pinned, or the driver may wait; and a copy, since the owner may change the original.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
