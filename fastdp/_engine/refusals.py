"""The errors for a graph that cannot be clipped exactly. Each names the one cause that applies."""

from typing import Any

from torch import Tensor
from torch.jit import ScriptModule
from torch.nn import Parameter

from fastdp._engine.graph import behind, is_site_node
from fastdp._engine.parameters import Slot
from fastdp._torch_compat import nodes
from fastdp.errors import GAN_RECIPE, FastDPError

# How samples can come to share a row, for `mixed`.
MIXED_LATER = (
    "a row has a gradient from more than one sample's loss. Something between that layer and the "
    "losses mixes samples, as batch statistics or a contrastive loss do. Each loss must depend on "
    "its own sample alone. If a mask keeps packed samples apart, pass owners= to clipper.backward, "
    "which under a PrivacyEngine is optimizer.clipper.backward."
)
REORDERED = (
    "the rows are not in the order of the losses, so each loss has another sample's input. That "
    "mixes samples: keep the batch in one order from the input to the losses."
)
SHARED_RESULT = (
    "the result is one for the whole batch, and has a gradient from more than one sample's loss. "
    "That mixes samples. If it is computed from parameters alone, combine it with the batch inside "
    "the model's forward."
)
BECOMES_WEIGHT = (
    "the result is computed from the batch and then serves as another layer's weight, so it has a "
    "gradient from more than one sample's loss. That mixes samples: compute weights from "
    "parameters alone."
)

# Why interception may not have seen a use of a parameter, for `stray`.
ADDED_LATER = (
    "It was added after the Clipper was made, and is watched from now on: run the step again."
)
INTERCEPTION_WAS_OFF = (
    "Where earlier steps used only DP layers, other calls were not watched. They are from now on: "
    "run the step again."
)
MAY_BE_CONSTANT = (
    "If that layer has only now been given an input that all samples share, run the step again: it "
    "was not watched."
)
COMPILED = (
    "Under torch.compile, this use outside a DP layer has no rule. Freeze the parameter, or leave "
    "its module out of torch.compile."
)
_SCRIPTED = "TorchScript hides its calls. Freeze the parameter, or use the module unscripted."
_OUTSIDE = (
    "It is used outside the model's forward, or under torch.func. Use it through torch's functions "
    "inside a module's forward, and put weight decay in the optimizer."
)


def outside_the_model(leaf: Tensor) -> FastDPError:
    return FastDPError(
        f"The losses depend on a trainable tensor of shape {list(leaf.shape)} that is not a "
        "parameter of the clipper's model, and its gradient would not be clipped. Make it part of "
        "the model, give it to the Clipper in extra_parameters, freeze it or detach it."
        + (f" {GAN_RECIPE}" if isinstance(leaf, Parameter) else "")
    )


def mixed(slot: Slot, how: str) -> FastDPError:
    return FastDPError(f"Where parameter {slot.name!r} is used, {how}")


def contradicted(slot: Slot) -> FastDPError:
    return FastDPError(
        f"The gradients contradict owners: where parameter {slot.name!r} is used, a row has a "
        "gradient from another sample's loss than its declared owner's. Give each row the sample "
        "whose loss it counts for, and let no row attend to another sample's."
    )


def not_repeatable(slot: Slot) -> FastDPError:
    return FastDPError(
        f"The gradient at the layer of parameter {slot.name!r} differs from one backward pass to "
        "the next, as with dropout under checkpoint(preserve_rng_state=False), or an "
        "autograd.Function that overwrites what it saved. Make its backward repeatable."
    )


def stray(slot: Slot, root: Tensor, unwatched: str | None) -> FastDPError:
    """For a parameter that gets an ordinary gradient. `unwatched` is a cause known elsewhere."""
    path = _ordinary_path(slot.parameter, root)
    custom = [node for node in path if nodes.is_custom_function(node)]
    if slot.owner is not None and issubclass(slot.owner, ScriptModule):
        cause = _SCRIPTED
    elif custom and nodes.is_compiled(custom[0]):
        cause = COMPILED
    elif custom:
        cause = (
            f"It goes into the custom autograd.Function {nodes.operation(custom[0])!r}, which also "
            "takes sample data. Freeze the parameter, or write that step with torch's functions."
        )
    else:
        cause = unwatched or _OUTSIDE
    owner = f" (of a {slot.owner.__name__})" if slot.owner else ""
    return FastDPError(
        f"Parameter {slot.name!r}{owner} is used where fastdp cannot see it, so its gradient "
        f"cannot be clipped per sample. {cause}"
    )


def _ordinary_path(parameter: Tensor, root: Tensor) -> list[Any]:
    """The nodes that use the parameter with no site between, up to where they meet sample data."""
    graph = behind(filter(None, [root.grad_fn]))
    users: dict[Any, list[tuple[Any, int]]] = {}
    for node, edges in graph.items():
        for position, (child, _) in enumerate(edges):
            users.setdefault(child, []).append((node, position))
    data = (node for node in graph if is_site_node(node) and node.on_data)
    on_data = behind(data, lambda node: users.get(node, ()))

    def onward(node: Any) -> list[tuple[Any, int]]:
        edges = () if node in on_data else users.get(node, ())
        return [edge for edge in edges if not is_site_node(edge[0])]

    leaves = (node for node in graph if type(node) is nodes.LEAF and node.variable is parameter)
    return list(behind(leaves, onward))
