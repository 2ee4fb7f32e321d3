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


def mixed(enabled=True):
    return torch.autocast("cuda", torch.bfloat16, enabled)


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
