"""Compares a noiseless private step with autograd in float64, one sample at a time."""

import contextlib
import copy
import gc
import os
from collections.abc import Iterable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from methods import METHODS, Setup, mean_loss
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from workloads import Workload

CHECKED_SAMPLES = 4
# A deep fp32 network differs from float64 by this much where a ReLU's input is near zero.
FP32_TOLERANCE = 1e-2
# In bf16, fastdp may be this many times as far from float64 as a loop under autocast is, but never
# beyond the cap. A step without clipping, or without a gradient, is off by 1 or more.
BF16_FACTOR, BF16_CAP = 2.0, 0.5
# Rounding turns a deep ReLU network's gradient far more than it stretches it.
LENGTH_TOLERANCE = 0.05
# Attention with more scores than this is taken one head at a time.
MOST_SCORES = 2**26


class WrongStep(Exception):
    """A method's gradient is not that of the loop."""


class AttentionByHeads(TorchFunctionMode):
    """Holds one head's T×T scores at a time. In float64 a GPU would save those of every head."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        query, key, value, *rest = args
        if query.shape[:-1].numel() * key.shape[-2] <= MOST_SCORES:
            return func(*args, **kwargs)
        heads = zip(*(x.split(1, 1) for x in (query, key, value)), strict=True)
        parts = [checkpoint(func, *head, *rest, use_reentrant=False, **kwargs) for head in heads]
        return torch.cat(parts, 1)


def flat(tensors: Iterable[Tensor | None]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors if tensor is not None])


def sample_loss(setup: Setup, index: int) -> Tensor:
    one = setup._replace(inputs=setup.inputs[index, None])
    exact = next(setup.model.parameters()).dtype == torch.float64
    with AttentionByHeads() if exact else contextlib.nullcontext():
        return mean_loss(one.logits(setup.model), setup.labels[index, None])


def in_float64(setup: Setup) -> Setup:
    inputs = setup.inputs.double() if setup.inputs.is_floating_point() else setup.inputs
    model = copy.deepcopy(setup.model).double()
    return setup._replace(model=model, inputs=inputs, mixed_precision=False)


def _sample_grads(setup: Setup) -> list[Tensor]:
    trainable = [parameter for parameter in setup.model.parameters() if parameter.requires_grad]
    losses = (sample_loss(setup, index) for index in range(len(setup.inputs)))
    return [flat(torch.autograd.grad(loss, trainable)) for loss in losses]


def clipped_mean(grads: list[Tensor], bound: float) -> Tensor:
    total = torch.zeros_like(grads[0], dtype=torch.float64)
    for grad in grads:
        norm = torch.linalg.vector_norm(grad, dtype=torch.float64).item()
        total.add_(grad, alpha=bound / max(norm, bound) / len(grads))
    return total


def distance(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).item()


def _error(method: str, setup: Setup, expected: Tensor, tolerance: float) -> float:
    gc.collect()  # The last method's model and its clipper refer to each other.
    model = copy.deepcopy(setup.model)
    METHODS[method](setup._replace(model=model))()
    found = flat(parameter.grad for parameter in model.parameters())
    error = distance(found, expected)
    length = (torch.linalg.vector_norm(found, dtype=torch.float64) / expected.norm()).item()
    if not (error < tolerance and abs(length - 1) < LENGTH_TOLERANCE):
        raise WrongStep(
            f"in {'bf16' if setup.mixed_precision else 'fp32'}, {method} is {error:.1e} away from "
            f"the float64 loop ({tolerance:.1e} is allowed) and {length:.3f} times as long"
        )
    return error


def _fp32_errors(setup: Setup, methods: list[str], expected: Tensor) -> dict[str, float]:
    # Compiling a GPU's fp32 kernels takes long, and a mixed-precision workload does not time them.
    untimed = setup.mixed_precision and setup.inputs.is_cuda and "FASTDP_BACKEND" not in os.environ
    setup = setup._replace(mixed_precision=False)
    with (
        mock.patch.dict(os.environ, {"FASTDP_BACKEND": "torch"} if untimed else {}),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        return {method: _error(method, setup, expected, FP32_TOLERANCE) for method in methods}


def check(workload: Workload, device: str, methods: list[str]) -> dict[str, dict[str, float]]:
    """Each method's relative error in fp32, and in bf16 if that is timed. Raises `WrongStep`.

    A deep model is checked with fewer layers, at its own widths and length, so that each layer
    takes the route that it is timed on.
    """
    inputs, labels = (part[:CHECKED_SAMPLES] for part in workload.batch(device))
    setup = Setup(workload.shallow().model(device), inputs, labels, workload.mixed_precision, 1, 0)
    grads = _sample_grads(in_float64(setup))
    norms = [grad.norm().item() for grad in grads]
    # One bound clips some samples. The other clips all, so that any wrong norm shows in full.
    some, every = sum(norms) / len(norms), min(norms) / 2
    expected = clipped_mean(grads, some)
    expected_bf16 = clipped_mean(grads, every) if workload.mixed_precision else None
    del grads
    errors = _fp32_errors(setup._replace(max_grad_norm=some), methods, expected)
    found = {method: {"error": error} for method, error in errors.items()}
    if expected_bf16 is not None:
        setup = setup._replace(max_grad_norm=every)
        rounding = distance(clipped_mean(_sample_grads(setup), every), expected_bf16)
        tolerance = min(BF16_FACTOR * rounding, BF16_CAP)
        for method in methods:
            error = _error(method, setup, expected_bf16, tolerance)
            found[method] |= {"bf16_error": error, "bf16_tolerance": tolerance}
    return found
