"""Stands in for the tensor cores of a GPU, which truncate as they add.

The model follows Khattak and Mikaitis (arXiv 2512.07004). A block of exact products and the
accumulator are aligned to the largest of them, each is cut to 23 bits and a few guard bits after
the point, and their sum is cut to fp32.
"""

from typing import NamedTuple

import numpy
import pytest
import torch

from fastdp.kernels import tensor_cores


class Chip(NamedTuple):
    block: int
    guard_bits: int


CHIPS = {"H100": Chip(16, 2), "A100": Chip(8, 1)}


def _power(values):
    """The largest power of two that is at most each |value|, and zero for zero."""
    return numpy.ldexp(0.5 * (values != 0), numpy.frexp(values)[1])


def _cut(values, step):
    """Towards zero, to multiples of `step`."""
    step = numpy.maximum(step, 2.0**-200)
    return numpy.trunc(values / step) * step


def multiply_add(left, right, total, chip):
    """`total + left @ right` for NumPy matrices, as `chip` takes it."""
    total = total.astype(numpy.float64)
    # Most of a test's tile is padding.
    rows, columns = numpy.flatnonzero(left.any(1)), numpy.flatnonzero(right.any(0))
    if not numpy.isfinite(left).all() or not numpy.isfinite(right).all():
        rows, columns = numpy.arange(len(left)), numpy.arange(right.shape[1])
    left, right = left[rows].astype(numpy.float64).T, right[:, columns].astype(numpy.float64)
    part = total[numpy.ix_(rows, columns)]
    with numpy.errstate(all="ignore"):
        for first in range(0, len(right), chip.block):
            x, y = (
                left[first : first + chip.block, :, None],
                right[first : first + chip.block, None],
            )
            # Products are not normalised, so their exponents are the sums of their factors'.
            largest = numpy.maximum((_power(x) * _power(y)).max(0), _power(part))
            step = largest * 2.0 ** -(23 + chip.guard_bits)
            part = _cut(x * y, step).sum(0) + _cut(part, step)
            part = _cut(part, _power(part) * 2.0**-23)
        total[numpy.ix_(rows, columns)] = part
        return total.astype(numpy.float32)


def _in_torch(monkeypatch, chip):
    def multiply(left, right):
        assert left.dtype == right.dtype and left.dtype in tensor_cores.HALVES
        zeros = numpy.zeros((left.shape[1], right.shape[2]))
        pairs = zip(left.float().numpy(), right.float().numpy(), strict=True)
        return torch.from_numpy(numpy.stack([multiply_add(*pair, zeros, chip) for pair in pairs]))

    monkeypatch.setattr(tensor_cores, "takes", lambda tensor: tensor.dtype in tensor_cores.HALVES)
    monkeypatch.setattr(tensor_cores, "multiply", multiply)


def _in_triton(monkeypatch, chip):
    interpreter = pytest.importorskip("triton.runtime.interpreter")

    def dot(builder, left, right, total, *settings):
        result = multiply_add(left.data, right.data, total.data, chip)
        return interpreter.TensorHandle(result, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


def use_tensor_cores(monkeypatch, backend, chip):
    """Pins `backend`, and has it multiply as `chip` does. A real GPU is left to do as it does."""
    monkeypatch.setenv("FASTDP_BACKEND", backend)
    if not torch.cuda.is_available():
        _in_torch(monkeypatch, CHIPS[chip])
        if backend == "triton":
            _in_triton(monkeypatch, CHIPS[chip])
