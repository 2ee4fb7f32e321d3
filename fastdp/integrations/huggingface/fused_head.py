"""Has a language model's output layer compute the fused loss in place of its logits."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastdp.errors import FastDPError
from fastdp.integrations.shadowing import shadowed
from fastdp.nn.layers import Linear


def _refusal(cause: str) -> FastDPError:
    return FastDPError(f"fused_loss cannot be used, as {cause}. Leave it out.")


def _head_of(model: Any) -> nn.Linear:
    head = getattr(model, "get_output_embeddings", lambda: None)()
    if getattr(type(head), "forward", None) not in (nn.Linear.forward, Linear.forward):
        found = "no output embeddings" if head is None else f"a {type(head).__name__} for its head"
        raise _refusal(f"the model has {found}, and not a plain linear layer")
    assert head is not None
    return head


@torch.no_grad()
def check_logits(model: nn.Module, batches: Iterable[Mapping[str, Any]]) -> None:
    """Refuses a model whose logits are not what its head returns, as when it caps them."""
    seen: list[Tensor] = []
    with _head_of(model).register_forward_hook(lambda *call: seen.append(call[-1].clone())):
        for inputs in batches:
            seen.clear()
            logits = model(**inputs).get("logits")
            is_alike = logits is not None and [one.shape for one in seen] == [logits.shape]
            if not (is_alike and torch.allclose(seen[0].to(logits), logits, 0, 0, equal_nan=True)):
                raise _refusal("the model changes its logits after the output layer")


def through_head(
    model: nn.Module,
    inputs: Mapping[str, Any],
    losses_of: Callable[[Tensor, Tensor, Tensor | None], Tensor],
) -> Tensor:
    """Calls the model, and returns `losses_of(hidden, weight, bias)` of its output layer."""
    head, found = _head_of(model), list[Tensor]()

    def forward(hidden: Tensor) -> Tensor:
        found.append(losses_of(hidden, head.weight, head.bias).view(len(hidden), -1, 1))
        return found[-1]

    with shadowed(head, "forward", forward):
        returned = model(**inputs)["logits"]
    if [one.shape for one in found] != [returned.shape]:
        raise _refusal("the model changes its logits after the output layer")
    if returned is not found[0]:
        # FSDP gathers the weights for backward when the output gets a gradient, and may round it.
        returned = found[0].detach() + (returned - returned.detach())
    return returned.squeeze(2)
