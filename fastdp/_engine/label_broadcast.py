"""Refuses a loss in which `[B, 1]` meets `[B]`, so that every sample sees every label.

The labels are constants, so no gradient shows it. The shapes of the call do.
"""

import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor

from fastdp._engine.graph import Edge, behind, is_site_node
from fastdp._torch_compat import nodes, saved_values
from fastdp.errors import FastDPError

# Those that broadcast their arguments and then reduce, by their function and by their node.
_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div"}
_LOSSES |= {"hinge_embedding_loss", "gaussian_nll_loss"}
_LOSS_NODES = {"MseLoss", "SmoothL1Loss", "HuberLoss"}
_MOST_CONSTANTS = 1024


def _after_the_layers(node: Any) -> Iterable[Edge]:
    is_last = is_site_node(node) or len(nodes.outputs_of(node)[0].shape) > 2
    return () if is_last else node.next_functions


def _saved_a_broadcast(node: Any, samples: int) -> bool:
    try:
        both = [saved_values.tensor(node, name) for name in ("self", "target")]
    except saved_values.PackedError:
        return False
    repeats = {tuple(stride == 0 for stride in one.stride()[:2]) for one in both}
    return both[0].shape[:2] == (samples, samples) and repeats == {(True, False), (False, True)}


class BroadcastWatch:
    """Sees the calls that a loss function makes on one model's outputs, and else their nodes."""

    def __init__(self) -> None:
        # Seen in batches of another size, so these have B entries only by chance.
        self._constants: set[Hashable] = set()

    def spreads_labels(
        self, func: Any, tensors: Sequence[Tensor], result: Any, samples: int
    ) -> bool:
        """Whether the call broadcast one operand's samples against another's."""
        if not (isinstance(result, Tensor) and result.requires_grad):
            return False
        if result.dim() < 2 and getattr(func, "__name__", "") not in _LOSSES:
            return False
        for more, fewer in itertools.permutations(tensors[:3], 2):
            gap = more.dim() - fewer.dim()
            if gap <= 0 or not fewer.dim() or (more.shape[0], more.shape[gap]) != (samples, 1):
                continue
            is_spread = result.dim() == more.dim() and result.shape[gap] == fewer.shape[0]
            is_spread |= getattr(func, "__name__", "") in _LOSSES
            is_label = not (more.requires_grad and fewer.requires_grad)
            if is_spread and is_label and self._are_samples(func, fewer.shape[0], samples):
                return True
        return False

    def refuse(self, root: Tensor, samples: int, spread: Collection[int], seen_from: float) -> None:
        """Raises if a node behind `root` spreads labels.

        `spread` has the creation order of each result for which `spreads_labels` was true. It saw
        no call that made a node up to `seen_from`, such as those inside the model.
        """
        starts = [] if root.grad_fn is None else [root.grad_fn]
        for node in behind(starts) if spread else behind(starts, _after_the_layers):
            order = nodes.creation_order(node)
            if order in spread or (order <= seen_from and self._node_spreads(node, samples)):
                raise FastDPError(
                    f"The loss broadcasts [{samples}, 1] against [{samples}], so each sample's "
                    "gradient depends on the labels of all. Give outputs and labels the same "
                    "shape, as with output.squeeze(1). If all samples share that vector, write "
                    "output.expand(-1, len(vector))."
                )

    def _node_spreads(self, node: Any, samples: int) -> bool:
        operation = nodes.operation(node)
        if operation in _LOSS_NODES:
            return _saved_a_broadcast(node, samples)
        if operation != nodes.SUBTRACT:
            return False
        shape = nodes.outputs_of(node)[0].shape
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        inputs = [list(nodes.outputs_of(child)[number].shape) for child, number in edges]
        if len(shape) != 2 or shape[0] != samples:
            return False
        return inputs in ([[samples, 1]], [[samples]]) and self._are_samples(
            operation, shape[1], samples
        )

    def _are_samples(self, call: Hashable, width: int, samples: int) -> bool:
        if width != samples and len(self._constants) < _MOST_CONSTANTS:
            self._constants.add((call, width))
        return width == samples > 1 and (call, width) not in self._constants
