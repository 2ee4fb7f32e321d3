"""A backward that writes over its saved tensors or its gradients, as Liger's kernels do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastdp._engine import overwrites
from tests.truth import Lambda, assert_matches_loop


class Gate(torch.autograd.Function):
    """Stores its gradients over its inputs."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return F.silu(a) * b

    @staticmethod
    def backward(ctx, grad):
        a, b = (saved.data for saved in ctx.saved_tensors)
        s = a.sigmoid()
        for saved, new in zip(
            (a, b), (grad * b * s * (1 + a * (1 - s)), grad * a * s), strict=True
        ):
            saved.copy_(new)
        return a, b


class Tanh(torch.autograd.Function):
    """Stores its gradient over its output, which the next layer's site holds."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(output := x.tanh())
        return output

    @staticmethod
    def backward(ctx, grad):
        output = ctx.saved_tensors[0].data
        return output.copy_(grad * (1 - output.square()))


class Triple(torch.autograd.Function):
    """Scales the gradient in place, which a residual connection has given to a site too."""

    @staticmethod
    def forward(ctx, x):
        return 3 * x

    @staticmethod
    def backward(ctx, grad):
        return grad.data.mul_(3)


class Harmless(Triple):
    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


MODELS = {
    "inputs": lambda m, x: m.c(Gate.apply(m.a(x), m.b(x))),
    "output": lambda m, x: m.c(Tanh.apply(m.a(x))) + m.b(x),
    "gradient": lambda m, x: m.c(Triple.apply(m.a(x)) + m.b(x)),
    "harmless": lambda m, x: m.c(Harmless.apply(m.a(x)) + m.b(x)),
}


def model_of(kind):
    return Lambda(MODELS[kind], **{name: nn.Linear(9, 9) for name in "abc"})


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("kind", MODELS)
def test_it_matches_the_loop(kind, schedule):
    assert_matches_loop(model_of(kind), [torch.randn(6, 2, 9)], schedule=schedule)


def test_a_harmless_function_is_copied_for_only_until_it_has_been_seen():
    model, x = model_of("harmless"), torch.randn(6, 2, 9)
    assert_matches_loop(model, [x])
    output = Harmless.apply(x.requires_grad_())
    assert not overwrites.shield([output.grad_fn])
