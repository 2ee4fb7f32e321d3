"""Opacus's helpers for modules."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from fastdp.nn.copies import copy_model as clone_module


def trainable_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return ((name, one) for name, one in module.named_parameters() if one.requires_grad)


def trainable_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that have a trainable parameter of their own."""
    for name, part in module.named_modules():
        if any(one.requires_grad for one in part.parameters(recurse=False)):
            yield name, part


def are_state_dict_equal(sd1: Mapping[str, Tensor], sd2: Mapping[str, Tensor]) -> bool:
    """Whether they have the same keys, and values that are equal to rounding."""
    pairs = ((value, sd2[key]) for key, value in sd1.items())
    return sd1.keys() == sd2.keys() and all(
        a.shape == b.shape and torch.allclose(a, b) for a, b in pairs
    )


__all__ = ["are_state_dict_equal", "clone_module", "trainable_modules", "trainable_parameters"]
