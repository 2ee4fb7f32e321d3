"""The independent truth: float64 autograd on stock torch layers, one sample at a time."""

import copy
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn

import fastdp

# Relative to the sum of the clipped samples' norms. In 16 bits the model's own rounding dominates.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}


class Lambda(nn.Module):
    """A model made of named parts and `function(self, *inputs)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def wavy_losses(model, *inputs):
    """One loss per sample, whose gradient differs at every element of the output."""
    output = model(*inputs).unsqueeze(-1).flatten(1)
    output = output if output.dtype == torch.float64 else output.float()
    phase = torch.arange(output.shape[1], device=output.device) % 5
    return (output + phase).sin().sum(1)


def randomised(model):
    """Norm layers start at weight one and bias zero, which would hide a forgotten factor."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def stock_copy(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        name = type(module).__name__
        if type(module) is getattr(fastdp.nn, name, None):
            module.__class__ = getattr(nn, name)
    return model


def _rows(grads):
    return grads.reshape(len(grads), -1)


class Loop(NamedTuple):
    grads: dict  # Name to [B, *shape].
    norms: torch.Tensor

    @property
    def middle_bound(self):
        """Clips some samples and not the others."""
        return (self.norms.min() + self.norms.max()).item() / 2

    def factors(self, bound):
        return (bound / self.norms).clamp(max=1)


def loop(model, inputs, losses_fn=wavy_losses, dtype=torch.float64):
    truth = stock_copy(model).to("cpu", dtype)
    inputs = [x.detach().to("cpu", dtype) if x.is_floating_point() else x.cpu() for x in inputs]
    trainable = {name: p for name, p in truth.named_parameters() if p.requires_grad}
    grads = {name: [] for name in trainable}
    for i in range(len(inputs[0])):
        truth.zero_grad()
        losses_fn(truth, *(x[i : i + 1] for x in inputs)).sum().backward()
        for name, p in trainable.items():
            grads[name].append(torch.zeros_like(p) if p.grad is None else p.grad.to_dense())
    grads = {name: torch.stack(parts).double() for name, parts in grads.items()}
    return Loop(grads, torch.cat([_rows(g) for g in grads.values()], 1).norm(dim=1))


def assert_sums(model, truth, bound, tolerance=TOLERANCE[torch.float32], stock=None):
    """`stock` is the loop in the model's own dtype: twice its error is allowed on top."""
    factors = truth.factors(bound)
    for name, parameter in model.named_parameters():
        if name not in truth.grads:
            assert parameter.grad is None, f"frozen {name} has a gradient"
            continue
        grads = truth.grads[name]
        found = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        error = (found.cpu().double() - torch.tensordot(factors, grads, 1)).norm()
        # The second term allows for gradients that are zero but for rounding.
        scale = factors @ (_rows(grads).norm(dim=1) + 0.02 * truth.norms)
        own = factors @ _rows(stock.grads[name] - grads).norm(dim=1) if stock else 0
        assert error <= tolerance * scale + 2 * own, f"{name} is off by {error / scale:.1e}"


def assert_matches_loop(model, inputs, losses_fn=wavy_losses, **options):
    dtype = next(model.parameters()).dtype
    truth, tolerance = loop(model, inputs, losses_fn), TOLERANCE[dtype]
    stock = loop(model, inputs, losses_fn, dtype) if dtype.itemsize == 2 else None
    clipper = fastdp.Clipper(model, truth.middle_bound, **options)
    # The second call may reuse what the first has found.
    for _ in range(2):
        model.zero_grad()
        clipper.backward(losses_fn(model, *inputs))
        assert_sums(model, truth, truth.middle_bound, tolerance, stock)
        torch.testing.assert_close(
            clipper.norms.cpu().double(), truth.norms, rtol=4 * tolerance, atol=0
        )
    return clipper


def assert_matches_at_sizes(
    model, draw, sizes=((4, 4), (3, 5), (6, 2), (1, 3), (4, 4)), losses_fn=wavy_losses, **options
):
    """One clipper for `draw(B, T)` of each size. They are equal at first, which misleads most."""
    model.double()
    clipper = fastdp.Clipper(model, 1.0, **options)
    for size in sizes:
        inputs = [x.double() if x.is_floating_point() else x for x in draw(*size)]
        truth = loop(model, inputs, losses_fn)
        clipper.max_grad_norm = truth.middle_bound
        model.zero_grad()
        clipper.backward(losses_fn(model, *inputs))
        assert_sums(model, truth, truth.middle_bound, TOLERANCE[torch.float64])
        torch.testing.assert_close(clipper.norms, truth.norms, rtol=1e-9, atol=0)
    return clipper


def routes_of(clipper):
    return {entry.parameter: entry.route for entry in clipper.plan}


def flat_grad(model):
    parts = [p.grad.double().flatten() for p in model.parameters() if p.grad is not None]
    return torch.cat(parts).cpu()


def mlp(*widths):
    layers = [nn.Linear(widths[0], widths[1])]
    for inputs, outputs in pairwise(widths[1:]):
        layers += [nn.Tanh(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


def every_layer():
    """A model on ids `[B,6]` with each kind of DP layer."""

    def forward(m, ids):
        h = m.rms(m.up(m.layer_norm(m.table(ids))).tanh())
        image = m.instance(m.conv1d(h.mT)).unflatten(2, (2, 3))
        return m.head(m.group(m.conv2d(image)).tanh().flatten(1))

    parts = {
        "table": nn.Embedding(11, 20, padding_idx=0),
        "layer_norm": nn.LayerNorm(20),
        "up": nn.Linear(20, 24),
        "rms": nn.RMSNorm(24, eps=1e-3),
        "conv1d": nn.Conv1d(24, 4, 3, padding=1),
        "instance": nn.InstanceNorm1d(4, affine=True),
        "conv2d": nn.Conv2d(4, 6, 2, padding=1, groups=2),
        "group": nn.GroupNorm(2, 6),
        "head": nn.Linear(72, 3),
    }
    return randomised(Lambda(forward, **parts))


def loop_over_losses(model, losses_fn):
    """For a batch that cannot be taken apart: one float64 backward for each of its losses."""
    model = stock_copy(model).double()
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    each = [
        torch.autograd.grad(loss, trainable.values(), retain_graph=True, materialize_grads=True)
        for loss in losses_fn(model)
    ]
    grads = dict(zip(trainable, map(torch.stack, zip(*each, strict=True)), strict=True))
    return Loop(grads, torch.cat([_rows(g) for g in grads.values()], 1).norm(dim=1))
