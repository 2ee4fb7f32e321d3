"""Steps under CUDA's autocast, and the truth that they must follow."""

import copy

import torch
from torch.utils._python_dispatch import _disable_current_modes

import fastdp
from tests import truth

SCHEDULES = {
    "one_pass": {},
    "two_pass": {"schedule": "two_pass"},
    "per_layer": {"clipping": "per_layer"},
}
# Launches, as the watch names them. cuBLAS takes 16-bit operands to 16 bits, or to fp32.
CUBLAS_KEPT = {"aten.bmm.default"}
CUBLAS_KEPT_SUM = {"aten.mm.dtype"}
CUBLAS_WIDENED = {"aten.mm.dtype", "aten.bmm.dtype"}
# These find their tensors in a table of addresses.
TABLED_GHOST = {"triton.grams.ghost_terms", "triton.horner.clipped_sums"}
TABLED_KEPT = {"triton.kept.piece_squares", "triton.kept.weighted_sums"}


def tabled(route, schedule):
    if route == "keep":
        return TABLED_KEPT
    # Two passes take each layer's norm as it arrives, with a kernel for one layer.
    return {"triton.horner.clipped_sums"} if schedule == "two_pass" else TABLED_GHOST


def mixed(enabled=True):
    return torch.autocast("cuda", torch.bfloat16, enabled)


def on(stream, function, *args):
    """Calls the function on a side stream, with the waits that its user owes."""
    if stream is None:
        return function(*args)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result = function(*args)
    torch.cuda.current_stream().wait_stream(stream)
    return result


def loop(model, inputs, losses_fn=truth.wavy_losses):
    """`truth.loop`, on the CPU with nothing simulated."""
    model, inputs = copy.deepcopy(model).cpu(), [x.cpu() for x in inputs]
    with _disable_current_modes():
        return truth.loop(model, inputs, losses_fn)


def assert_clipped_sum(grads, loop, bound, tolerance, clipping="flat", schedule=None):
    """`grads` maps names to sums. Takes a clipper's options."""
    grads = {name: grad.cpu() for name, grad in grads.items() if grad is not None}
    assert grads.keys() == loop.grads.keys()
    groups = {}
    for name in grads:
        groups.setdefault(name.rpartition(".")[0] if clipping == "per_layer" else "", []).append(
            name
        )
    share = bound / len(groups) ** 0.5
    with _disable_current_modes():
        for names in groups.values():
            rows = {name: loop.grads[name].flatten(1) for name in names}
            norms = torch.cat(list(rows.values()), 1).norm(dim=1)
            factors = (share / norms).clamp(max=1)
            for name, each in rows.items():
                error = (grads[name].double().flatten() - factors @ each).norm()
                # The second term allows for gradients that are zero but for rounding.
                scale = factors @ (each.norm(dim=1) + 0.02 * loop.norms)
                assert error <= tolerance * scale, f"{name} is off by {error / scale:.1e}"


def grads_of(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def private(model, bound=1.0, **options):
    clipper = fastdp.Clipper(model, bound, **options)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return clipper, fastdp.DPOptimizer(torch.optim.SGD(trainable, 1e-3), clipper, 1.0, 4)
