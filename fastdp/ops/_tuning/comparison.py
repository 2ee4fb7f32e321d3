"""Compares a kernel with the reference in float64, on arguments from `synthetic`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdp._containers import tensors_in
from fastdp.kernels import numerics, reference
from fastdp.ops._tuning import signatures
from fastdp.ops._tuning.signatures import Arguments

# Tolerances are relative to a result's largest entry, or to each squared norm. This one exceeds the
# error of fp32 sums of thousands of terms, and still catches one rounding to TF32 or 16 bits.
_FP32 = 1e-4
_TF32 = 2.0**-9
# Gradients that are kept in bf16 are as exact as autocast's own: one rounding, of about 2e-3.
# cuBLAS may also add the parts of a long product in bf16, as it does for those.
_KEPT_IN_BF16 = 2.0**-8
# Tensor cores truncate as they add, so their error grows in step with a sample's rows.
_EACH_ROW = 2.0**-25
# In fp32, √(−2 ln u) is off by up to 2⁻¹² where u rounds to 1.
_NOISE = 5e-4
_MARKED_NORMS = (
    "linear_ghost_norms",
    "linear_stream_norms",
    "segment_norms",
    "grouped_ghost_norms",
    "conv_ghost_norms",
)


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    return change(value) if isinstance(value, Tensor) else value


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _in_float64(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _results(run: Callable[..., Any], arguments: Arguments) -> list[Tensor]:
    """Runs a kernel on copies of its output buffers, and returns them, or else its results."""
    own = {
        role: _mapped(value, _copy) if role in signatures.WRITTEN else value
        for role, value in arguments.items()
    }
    returned = run(*own.values())
    return signatures.written(own) or tensors_in(returned)


def _margin(arguments: Arguments) -> Tensor:
    """Returns twice the base margin of an embedding, with that of any layer that it is tied to."""
    s = arguments["g"].norm(dim=2).sum(1)
    if "out_a" in arguments:
        s = s + (arguments["out_a"].norm(dim=2) * arguments["out_g"].norm(dim=2)).sum(1)
    return 2 * numerics.BASE_ROUNDINGS * numerics.unit_roundoff(torch.float32) * s * s


def _tolerance(kernel: str, arguments: Arguments) -> float:
    if layers := signatures.layers(arguments):
        return _FP32 + max(g.shape[1] for _, g in layers) * _EACH_ROW
    if kernel in ("segment_products", "segment_formed"):
        return _FP32 + arguments["g"].shape[:2].numel() * _EACH_ROW
    if not kernel.startswith(("linear", "conv")):
        return _NOISE if kernel == "add_noise" else _FP32
    g = arguments["g"]
    if kernel.endswith("kept_grads") and g.itemsize == 2:
        return _KEPT_IN_BF16
    rows = g.shape[2:].numel() if "geometry" in arguments else g.shape[1]
    tf32 = g.dtype == torch.float32 and signatures.allows_tf32(kernel)
    return (_TF32 if tf32 and kernel.endswith("sample_grads") else _FP32) + rows * _EACH_ROW


def _share(got: Tensor, want: Tensor, below: Tensor, above: Tensor) -> float:
    """Returns the largest ratio of an error to its allowance `below` or `above` the true value.

    Along the first axis, `got` and `want` must be non-finite in the same places, or it is infinite.
    """
    got_finite, finite = (x.isfinite().reshape(len(x), -1).all(1) for x in (got, want))
    if not torch.equal(got_finite, finite):
        return math.inf
    error = got - want
    shares = error.abs().div_(torch.where(error < 0, below, above).clamp_(min=1e-300))
    return float(torch.where(finite, shares.reshape(len(got), -1).amax(1), 0).max())


def _share_of_squares(got: Tensor, want: Tensor, margin: Tensor | float = 0.0) -> float:
    """`_share` for squared norms. The margin is allowed only upwards: too low breaks the bound."""
    got, want = got.flatten(), want.flatten()
    return _share(got, want, _FP32 * want, _FP32 * want + margin)


def _share_of_values(got: Tensor, want: Tensor, tolerance: float) -> float:
    if not want.numel():
        return 0.0
    got, want = torch.atleast_1d(got, want)
    sizes = want.abs().nan_to_num_(0, 0, 0)
    largest = sizes.max().clamp(min=1)
    allowed = sizes.mul_(torch.finfo(got.dtype).eps).add_(tolerance * largest)
    return _share(got, want, allowed, allowed)


class Comparison:
    """Holds one call and its float64 result, to compare kernels with. `args` are not modified."""

    def __init__(self, kernel: str, args: Sequence[Any]) -> None:
        self._kernel, self._arguments = kernel, signatures.named(kernel, args)
        exact = {role: _mapped(value, _in_float64) for role, value in self._arguments.items()}
        self._expected = _results(reference.KERNELS[kernel].run, exact)
        self._margin: Tensor | float = numerics.negligible(torch.float32)
        if kernel in ("embedding_norms", "tied_cross_terms"):
            self._margin = _margin(exact) + self._margin

    def _dtypes(self) -> list[torch.dtype]:
        if buffers := signatures.written(self._arguments):
            return [buffer.dtype for buffer in buffers]
        data = next(x for x in tensors_in(list(self._arguments.values())) if x.is_floating_point())
        if self._kernel.endswith("kept_grads"):
            return [numerics.kept_dtype(data.dtype)]
        if self._kernel == "conv_rows":
            return [data.dtype] * 2
        dtypes = [numerics.wide(data.dtype)] * len(self._expected)
        return [data.dtype, *dtypes[1:]] if self._kernel.endswith("backward") else dtypes

    def results(self, run: Callable[..., Any]) -> list[Tensor]:
        return _results(run, self._arguments)

    def error(self, results: list[Tensor]) -> float:
        """Returns the worst error as a multiple of the tolerance, so a kernel passes up to 1.

        It is infinite for a wrong shape or dtype, and where only one side is finite.
        """
        kernel, expected = self._kernel, self._expected
        forms = [(want.shape, dtype) for want, dtype in zip(expected, self._dtypes(), strict=True)]
        if [(got.shape, got.dtype) for got in results] != forms:
            return math.inf
        got, want = results[0], expected[0]
        if kernel == "tied_cross_terms":
            # It has either sign, and can be near zero by chance.
            allowed = _FP32 * want.abs().nan_to_num(0, 0, 0).max() + self._margin
            return _share(got, want, allowed, allowed)
        gives_norms = signatures.must_repeat(kernel) and not signatures.written(self._arguments)
        if kernel in ("kept_norms", "embedding_norms") or gives_norms:
            return _share_of_squares(got, want, self._margin)
        tolerance = _tolerance(kernel, self._arguments)
        pairs = list(zip(results, expected, strict=True))
        if kernel in _MARKED_NORMS:
            # Near the threshold a sample may be marked or not, but its size is the same.
            biases = [_share_of_values(*pair, tolerance) for pair in pairs[1:]]
            return max([_share_of_squares(got.abs(), want.abs(), self._margin), *biases])
        if kernel.endswith("sample_grads"):
            # The bound needs the norms of the values that were kept, however those were rounded.
            kept = got.double().square_().flatten(1).sum(1)
            return max(_share_of_values(got, want, tolerance), _share_of_squares(results[1], kept))
        return max(_share_of_values(*pair, tolerance) for pair in pairs)


def describe(error: float) -> str:
    if math.isinf(error):
        return "its result has the wrong shape or dtype, or non-finite values in the wrong places"
    return f"it differs from float64 by {error:.3g} times what rounding explains"
