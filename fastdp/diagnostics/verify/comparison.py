"""Checks fastdp, and its premise, on the user's own model and loss."""

import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fastdp._engine.rows.declaration import check_owners
from fastdp.clipper import Clipper
from fastdp.diagnostics.magnitudes import norm
from fastdp.diagnostics.verify import company
from fastdp.diagnostics.verify.batches import Batch
from fastdp.diagnostics.verify.collation import Records
from fastdp.diagnostics.verify.coupling import CouplingSearch, differ
from fastdp.diagnostics.verify.replica import RandomState, Replica
from fastdp.diagnostics.verify.verdict import ParameterResult, Verdict
from fastdp.errors import FastDPError
from fastdp.nn.convert import check_model
from fastdp.ops import tensor_cores
from fastdp.ops.checks import positive

# By the least precise dtype that the forward pass uses: Llama's norms stay in float32.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2}
_COARSEST_TOLERANCE = 6e-2
# The share of the whole gradient's norm that allows for a parameter whose own is only rounding.
_FLOOR = 0.02
_RECORDS_MEASURED, _RECORDS_IN_THE_BATCH = 1024, 6
_KEPT_IN_BF16 = (
    "If you train in 16 bits on this device, the keep route stores each sample's gradient in bf16. "
    "That is as exact as autocast's own gradients, about 2e-3, and the bound still holds."
)


def verify(
    model: nn.Module,
    losses_fn: Callable[..., Tensor],
    batch: Any,
    *,
    batch_dim: Any = 0,
    owners: Tensor | None = None,
    extra_parameters: Iterable[Tensor] | Mapping[str, Tensor] | None = None,
    max_grad_norm: float | None = None,
    ignore_index: int = -100,
    tolerance: float | None = None,
    **clipper_options: Any,
) -> Verdict:
    """Compares fastdp with a float64 loop over single samples, and looks for coupled samples.

    It works on copies: the model, its gradients, its clipper and the random generators stay as
    they are. The result is true if nothing was found, prints as a table, and is not private.

    Args:
        model: In the mode in which it will train.
        losses_fn: `losses_fn(model, batch)` returns one loss per sample, from the model it is
            given. With `extra_parameters`, their copies are its third argument: a dict or a list.
        batch: At least two samples, as a tensor or in tuples, lists, mappings and dataclasses.
            Better, a `DataLoader`: its records are then also compared alone and among longer
            ones, which shows a loss that depends on the padding.
        batch_dim: The axis of the samples. A tensor of another size there is shared by all. A
            tuple or dict like the batch gives one axis per field, or None for a shared one.
        owners: For a packed batch, as for `Clipper.backward`. The fields that start with its shape
            are taken to hold the packed rows.
        extra_parameters: As for `Clipper`.
        max_grad_norm: By default the median norm, so that only some samples are clipped.
        ignore_index: The label that the loss skips.
        tolerance: The relative error allowed. By default it follows the model's precision.
        clipper_options: Passed to `Clipper`.

    Raises:
        ValueError: If `losses_fn` does not return `[B]`, or the batch has fewer than two samples.
            What fastdp refuses in the model is not raised, but is a problem in the result.

    Example:
        >>> model, batch = nn.Linear(4, 1), torch.randn(8, 4)
        >>> bool(fastdp.verify(model, lambda model, x: model(x).square(), batch))
        True
        >>> bool(fastdp.verify(model, lambda model, x: model(x - x.mean(0)).square(), batch))
        False
    """
    check_model(model)
    if not callable(losses_fn):
        raise TypeError(f"losses_fn must be callable, not {type(losses_fn).__name__}")
    for name, value in (("max_grad_norm", max_grad_norm), ("tolerance", tolerance)):
        if value is not None:
            positive(name, value)
    if clipper_options.get("clipping", "flat") != "flat":
        raise ValueError("verify compares flat clipping only: leave out clipping=")
    extras = _listed(extra_parameters)
    state = RandomState()
    try:
        with torch.inference_mode(False), torch.enable_grad():
            replicate = functools.partial(Replica, model, extras, losses_fn)
            if not isinstance(batch, DataLoader):
                run = _Verification(replicate, batch, batch_dim, owners, tolerance)
            elif owners is not None:
                raise ValueError("owners describes one packed batch: pass that, not its DataLoader")
            else:
                records = Records.of(batch, _RECORDS_MEASURED)
                pairs = records.telling(records.spread(_RECORDS_MEASURED))
                indices = [*itertools.chain(*pairs), *records.spread(_RECORDS_IN_THE_BATCH)]
                if not pairs:
                    raise ValueError(f"verify needs at least two records, not {len(indices)}")
                data = records.collated(list(dict.fromkeys(indices))[:_RECORDS_IN_THE_BATCH])
                run = _Verification(replicate, data, batch_dim, None, tolerance)
                run.check_company(records, pairs)
            return run.verdict(max_grad_norm, ignore_index, clipper_options)
    finally:
        state.restore()


def _listed(extras: Any) -> dict[str, Tensor] | list[Tensor] | None:
    if extras is None:
        return None
    extras = dict(extras.items()) if hasattr(extras, "items") else list(extras)
    for x in extras.values() if isinstance(extras, dict) else extras:
        if not (isinstance(x, Tensor) and x.is_leaf and x.is_floating_point()):
            raise TypeError("extra_parameters must hold floating-point leaf tensors")
    return extras


class _Truth(NamedTuple):
    sums: dict[str, Tensor]
    sizes: dict[str, float]  # Σ cᵢ‖gᵢ‖, of each parameter's part of gᵢ.
    norms: list[float]


class _Verification:
    def __init__(
        self,
        replicate: Callable[[torch.dtype], Replica],
        data: Any,
        axes: Any,
        owners: Tensor | None,
        tolerance: Any,
    ) -> None:
        self.notes: list[str] = []
        self.problems: list[str] = []
        self._replicate, self._start = replicate, RandomState()
        try:
            self.replica = replicate(torch.float64)
            self.losses, dtype = self.replica.watched(data)
        # MPS refuses float64 with a TypeError, and an RNN an fp32 input with a ValueError.
        except (RuntimeError, TypeError, ValueError) as error:
            self._start.restore()
            self.replica = replicate(torch.float32)
            self.losses, dtype = self.replica.watched(data)
            self.notes.append(f"Compared in float32, since float64 failed: {error}")
        self.random = self.replica.drew_random_numbers()
        shape = self.losses.shape
        if not shape or shape[1:] not in ((), (1,)):
            raise ValueError(
                f"losses_fn must return shape [B] or [B, 1], one loss per sample, not "
                f"{list(shape)}. A model's built-in loss averages over the batch: compute the "
                "losses from its logits, as fastdp.losses does."
            )
        if shape[0] < 2:
            raise ValueError(f"verify needs at least two samples, not {shape[0]}")
        if not self.replica.parameters:
            raise ValueError("The model has no trainable parameter")
        if tensor_cores.serve(self.losses.new_empty(0, dtype=torch.bfloat16)):
            self.notes.append(_KEPT_IN_BF16)
        if owners is not None:
            check_owners(owners, shape[0])
        self.batch = Batch(data, shape[0], axes, owners)
        self.tolerance = tolerance or _TOLERANCES.get(dtype, _COARSEST_TOLERANCE)

    def verdict(self, bound: float | None, ignore_index: int, options: dict[str, Any]) -> Verdict:
        results: list[ParameterResult] = []
        if self._differ(self.replica.losses(self.batch.data).detach(), self.losses):
            self.problems.append(
                "Two runs on the same batch gave different losses. The model or the loss keeps "
                "state outside its buffers, or draws from a generator of its own."
            )
        else:
            alone = self._check_single_samples()
            try:
                results = self._compare(bound, options, alone)
            except FastDPError as error:
                self.problems.append(f"fastdp refuses this. {error}")
            # Only what the clipper accepted is known to put no gradient on the user's tensors.
            self._check_coupling(ignore_index, backward=bool(results))
        return Verdict(tuple(results), tuple(self.problems), tuple(self.notes), self.tolerance)

    def check_company(self, records: Records, pairs: list[tuple[int, int]]) -> None:
        replica = self.replica

        def evaluate(batch: Any, rows: int) -> company.Outcome:
            state, losses = RandomState(), replica.losses(batch)
            if not replica.drew_random_numbers():
                state.restore()  # The comparison tells draws by the state that it has set.
            grads = company.gradients_of(losses, list(replica.parameters.values()))
            return company.Outcome(losses.detach(), grads, self.tolerance)

        with replica.in_eval_mode() if self.random else contextlib.nullcontext():
            found = company.compare(records, pairs, evaluate)
        if found.coupling is not None:
            self.problems.append(found.coupling)
        elif not found.was_compared:
            self.notes.append(
                "Records could not be compared alone with records in a batch, since their losses "
                "are random or cannot be computed apart. So the padding was not checked."
            )

    def _differ(self, losses: Tensor, others: Tensor) -> bool:
        return differ(losses, others, self.tolerance, self.losses)

    def _check_single_samples(self) -> bool:
        """Returns whether the loop can run each sample as a batch of its own."""
        replica, batch = self.replica, self.batch
        if batch.owners is not None:
            self.notes.append("The batch is packed, so the loop takes one loss at a time from it.")
            return False
        if self.random:
            self.notes.append(
                "The forward pass draws random numbers, so the loop replays the whole batch with "
                "the same draws and takes one sample's loss at a time."
            )
        with replica.in_eval_mode() if self.random else contextlib.nullcontext():
            try:
                together = replica.losses(batch.data).detach()
                if replica.drew_random_numbers():
                    return False
                singles = (replica.losses(batch.take([i])) for i in range(batch.samples))
                alone = torch.cat([loss.detach().reshape(1) for loss in singles])
            except (RuntimeError, ValueError, LookupError, AssertionError) as error:
                self.notes.append(
                    "A batch of one sample failed, so the loop takes one loss at a time from the "
                    f"whole batch. Check batch_dim. The error was: {error}"
                )
                return False
        if self._differ(alone, together):
            self.problems.append(
                "A sample's loss alone differs from its loss in the batch. It depends on the other "
                "samples, on their number or on its place among them, or batch_dim is wrong."
            )
        return not self.random

    def _compare(
        self, bound: float | None, options: dict[str, Any], alone: bool
    ) -> list[ParameterResult]:
        # The clipper gets its own copy, so that nothing it does reaches the loop.
        self._start.restore()
        private = self._replicate(self.replica.dtype)
        if private.extras is not None:
            options = {**options, "extra_parameters": private.extras}

        packing = {} if self.batch.owners is None else {"owners": self.batch.owners}

        def steps(limit: float, count: int) -> Iterator[tuple[Clipper, list[float]]]:
            clipper = Clipper(private.model, limit, **options)
            for _ in range(count):
                clipper.backward(private.losses(self.batch.data), **packing)
                assert clipper.norms is not None
                yield clipper, clipper.norms.tolist()
            clipper.remove()

        ((_, norms),) = steps(1.0, 1)
        bound = bound or statistics.median([n for n in norms if 0 < n < math.inf] or [1.0])
        truth = self._loop(bound, alone)
        total = sum(min(n, bound) for n in truth.norms if math.isfinite(n))
        if not total:
            self.problems.append("No sample has a finite, non-zero gradient to compare.")
        errors, routes, norms_differ = dict.fromkeys(truth.sums, 0.0), {}, False
        # A second step may reuse what the first has found.
        for clipper, norms in steps(bound, 2):
            routes = {entry.parameter: entry.route for entry in clipper.plan}
            for name, found in private.take_grads().items():
                error = norm([found - truth.sums[name]]) / (truth.sizes[name] + _FLOOR * total or 1)
                errors[name] = max(errors[name], math.inf if math.isnan(error) else error)
            norms_differ |= any(
                abs(found - true) > 4 * self.tolerance * max(true, bound)
                for found, true in zip(norms, truth.norms, strict=True)
            )
        results = []
        for name, error in errors.items():
            status = "WRONG" if error > self.tolerance else "ok" if truth.sizes[name] else "no grad"
            results.append(ParameterResult(name, routes.get(name, "-"), error, status))
        if wrong := [result.name for result in results if result.status == "WRONG"]:
            self.problems.append(f"The clipped sum differs from the loop's for {_some(wrong)}.")
        elif norms_differ:
            self.problems.append("The per-sample norms differ from the loop's.")
        return results

    def _loop(self, bound: float, alone: bool) -> _Truth:
        replica, batch = self.replica, self.batch
        sums = {name: torch.zeros_like(x) for name, x in replica.parameters.items()}
        truth = _Truth(sums, dict.fromkeys(sums, 0.0), [])
        for i in range(batch.samples):
            loss = replica.losses(batch.take([i])) if alone else replica.losses(batch.data)[i]
            grads = replica.gradients(loss.sum())
            sizes = {name: norm([grad]) for name, grad in grads.items()}
            size = math.hypot(*sizes.values())
            truth.norms.append(size)
            if 0 < size < math.inf:
                for name in sums:
                    sums[name].add_(grads.pop(name), alpha=min(1, bound / size))
                    truth.sizes[name] += min(1, bound / size) * sizes[name]
        if dropped := sum(not math.isfinite(size) for size in truth.norms):
            self.notes.append(f"Samples left out for a non-finite gradient: {dropped}.")
        return truth

    def _check_coupling(self, ignore_index: int, backward: bool) -> None:
        search = CouplingSearch(self.replica, self.batch, self.tolerance, ignore_index, backward)
        search.run()
        if search.used_eval_mode:
            self.notes.append(
                "The random draws depend on the data, so coupling was looked for in eval mode."
            )
        if search.causes:
            self.problems.append(
                "Samples are coupled: a sample's loss or gradient moved when the other samples "
                f"got {_some(list(search.causes))}. Look for statistics over the batch, mixing of "
                "its rows, or a divisor such as its count of valid tokens."
            )
        if search.written:
            self.problems.append(
                f"The forward pass writes data into {_some(list(search.written))}, without noise."
            )
        if not search.trials:
            self.problems.append("No changed batch could be compared, so coupling was not checked.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
