"""A scalar `loss.backward()`, whose samples are the first axis of the model's input."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdp._engine import exact_means, graph
from fastdp._engine.input_marks import is_broadcast
from fastdp._engine.loss_terms import Split, Terms, find_terms, input_shapes, refusal, terms_of_mean
from fastdp._engine.objective import Objective
from fastdp._engine.parameters import Slots
from fastdp._engine.rows.layouts import SILENT, Regular
from fastdp._engine.rows.proof import Proof
from fastdp._engine.rows.tally import Tally
from fastdp._engine.sites import contract
from fastdp._engine.transfers import queued_to
from fastdp._torch_compat import nodes, saved_values
from fastdp._torch_compat.tensors import base_of
from fastdp.errors import GAN_RECIPE, FastDPError


class Batch(NamedTuple):
    """What a scalar loss needs to know of one forward call's input."""

    samples: int | None  # None if it cannot be told.
    is_contiguous: bool = False
    # If the input is some rows of a larger batch: that batch's id, and where they start.
    part: tuple[int, int] | None = None


def batch_of(inputs: list[Tensor], outputs: list[Tensor]) -> Batch:
    """The batch is the first tensor argument, unless that is `[1, ...]` for all samples."""
    inputs = [tensor for tensor in inputs if tensor.dim()]
    if not inputs:
        return Batch(None)
    first = inputs[0]
    if first.shape[0] == 1:
        larger = [one for one in inputs if one.shape[0] != 1 and not is_broadcast(one, [first])]
        rows = next((output.shape[0] for output in outputs if output.dim()), None)
        if larger and rows != 1:
            confirmed = [one for one in larger if one.shape[0] == rows]
            if not confirmed:
                return Batch(None)
            first = confirmed[0]
    if first.layout is not torch.strided:
        return Batch(first.shape[0])
    base = base_of(first)
    if base is None or base.shape[1:] != first.shape[1:]:
        return Batch(first.shape[0], first.is_contiguous())
    return Batch(first.shape[0], first.is_contiguous(), (id(base), int(first.storage_offset())))


def _outermost_axis(site: Any) -> int | None:
    """The axis of a layer's input with the largest stride, where a transposed batch has samples."""
    saved = saved_values.function_tensors(site) if site.first_weight else []
    strides = saved[0].stride()[: site.row_axes] if saved else ()
    return strides.index(max(strides)) if strides else None


class ScalarObjective(Objective):
    """A scalar loss. The probe switches samples off where their terms enter the reductions."""

    reductions: Collection[Any] = ()
    # Whether the model's input lies in memory sample after sample.
    is_stored_by_sample = False
    # In 16 bits: the nodes that average over samples, with hooks that leave the samples out.
    _undoing: Sequence[tuple[Any, Callable[..., Any]]] = ()
    batch_of = staticmethod(batch_of)

    def find_terms(self, loss_reduction: str, calls: int) -> None:
        """Finds the reductions over samples, or refuses the loss of that many forward calls."""
        terms = self._terms_of(loss_reduction, calls)
        if terms.counting and exact_means.has_16_bits(self.survey):
            self.root_seed = self.seed / self.samples
            self._undoing = []
            for node, count in terms.counting.items():
                share = (terms_of_mean(node) if count is None else count) / self.samples
                self._undoing.append((node, exact_means.dividing_by(share, node)))

    def run_length_or_none(self, term: graph.Edge, shape: Sequence[int]) -> int | None:
        """`run_length`, if the term can be split into the records."""
        return self.run_length(term, shape) if shape and not shape[0] % self.records else None

    def _terms_of(self, loss_reduction: str, calls: int) -> Terms:
        def find(*, opens_stacks: bool) -> Terms:
            split = Split(self.records, self.run_length_or_none)
            terms = find_terms(self.root, split, loss_reduction, opens_stacks=opens_stacks)
            self.reductions, self.common_terms = terms.reductions, terms.common
            return terms

        try:
            terms = find(opens_stacks=False)
        except FastDPError:
            pass
        else:
            if not terms.closed_stacks or (calls == 1 and self._has_a_scalar_for_each_sample()):
                return terms
        return find(opens_stacks=True)

    def _has_a_scalar_for_each_sample(self) -> bool:
        """Whether a stack holds the samples' losses, and not as many terms of the whole batch."""
        states = {
            site: state for site, state in Proof(self, None, ()).sites.items() if site.on_data
        }
        if not all(map(Tally(states.values(), self.samples, ()).is_proved, states.values())):
            return False
        first = min(states, key=nodes.creation_order, default=None)
        if first is None or getattr(states[first], "count", 0) > 1:
            return True
        # The first layer has one scalar to itself, as it would for one sample or for one head.
        calls = sum(site.key == first.key for site in states)
        if calls > 1 and first.shape[0] % self.samples == 0:
            raise refusal("its stack of scalars could hold the samples, or views of the batch")
        return calls > 1

    def mixed(self, parameter: Tensor, how: str) -> FastDPError:
        batch_first = "Under loss.backward(), the terms of the loss must also be batch-first."
        return super().mixed(parameter, f"{how} {batch_first}")

    def terms(self) -> list[graph.Edge]:
        edges = (edge for node in self.reductions for edge in node.next_functions)
        return [edge for edge in edges if edge[0] is not None]

    def non_finite_losses(self) -> Tensor | None:
        return None

    def check_anchor(self, anchored: set[Hashable]) -> None:
        """Refuses a batch whose first site does not confirm that the terms are batch-first.

        The layouts follow from that assumption, so on their own they would only echo it.
        """
        if self.unit_of is not None:
            return  # It was checked with each record as a sample.
        sites = (site for site in self.survey.sites if site not in self.common_terms)
        live = [site for site in sites if site.on_data and site.layout is not SILENT]
        first = min(live, key=nodes.creation_order, default=None)
        if first is None or first.layout is None:
            return
        shapes = [shape for node in self.reductions for shape in input_shapes(node)]
        has_one_term_each = all(shape[0] == self.samples for shape in shapes)
        is_plausible = has_one_term_each or first.layout == Regular(0, self.samples)
        if not (is_plausible and self._is_samples_axis(first, anchored)):
            raise refusal(
                f"the rows at parameter {self.slot(first.leaves[0]).name!r} are not batch-first, "
                "so nothing tells which of its terms belong to which sample"
            )

    def _is_samples_axis(self, site: Any, anchored: set[Hashable]) -> bool:
        """Whether the layout's axis is the samples', where another may have their number too."""
        if site.layout.axis == 0:
            if not self.is_stored_by_sample or self.samples not in site.shape[1 : site.row_axes]:
                return True
            outermost = _outermost_axis(site)
            return not outermost or site.shape[outermost] != self.samples
        key = graph.fingerprint(self.survey)
        if site.shape[0] != self.samples:
            anchored.add(key)
        return key in anchored or _outermost_axis(site) == site.layout.axis

    def _seeds(self, only: Tensor | None) -> Tensor:
        # One record has no reduction that would tell it from others.
        return (
            super()._seeds(only)
            if self.records == 1
            else torch.full_like(self.root, self.root_seed)
        )

    def _scaling(self, node: Any, factors: Tensor) -> Callable[..., Any]:
        """A hook for a reduction, which multiplies the gradient of each record's terms."""

        def scaled(term: graph.Edge, grad: Tensor) -> Tensor:
            by_record = grad.reshape(-1, self.records, self.run_length(term, grad.shape))
            column = queued_to(factors.to(grad.dtype), grad.device)[:, None]
            return (by_record * column).view(grad.shape)

        return lambda grads, _: tuple(
            grad if grad is None or not grad.numel() else scaled(term, grad)
            for term, grad in zip(node.next_functions, grads, strict=True)
        )

    def backward(
        self,
        receiver: contract.Receiver,
        *,
        only: Tensor | None = None,
        leaves: Sequence[Tensor] | None = None,
    ) -> None:
        hooks = [node.register_hook(hook) for node, hook in self._undoing]
        if (factors := self._factors(only)) is not None:
            hooks += [node.register_hook(self._scaling(node, factors)) for node in self.reductions]
        try:
            super().backward(receiver, only=only, leaves=leaves)
        finally:
            for hook in hooks:
                hook.remove()


def objective_of(
    loss: Tensor,
    batches: list[Batch],
    options: dict[str, Any],
    loss_reduction: str,
    loss_scale: float,
    slots: Slots,
    kind: type[ScalarObjective],
) -> ScalarObjective | None:
    """Checks `loss.backward(**options)`. Returns None if it reaches no parameter in `slots`.

    `batches` has the input of each forward call behind the loss. Their rows are paired by index.
    """
    samples, *other_sizes = {batch.samples for batch in batches}
    seed = loss_scale * (max(samples or 1, 1) if loss_reduction == "mean" else 1)
    objective = kind(loss, samples or 0, seed, slots)
    if not objective.reached:
        return None
    objective.is_stored_by_sample = all(batch.is_contiguous for batch in batches)
    objective.retains_graph = bool(options.get("retain_graph"))
    for option, value in options.items():
        if value is not None and value is not False and option != "retain_graph":
            raise refusal(f"it was given {option}")
    if other_sizes:
        error = refusal("it is not a scalar over one batch, as its forward calls differ in size")
        raise FastDPError(f"{error} {GAN_RECIPE}")
    if samples is None or loss.numel() != 1:
        raise refusal("it is not a scalar over one batch, the samples' axis of the model's input")
    if samples > 1:
        objective.find_terms(loss_reduction, len(batches))
    parts = {batch.part for batch in batches if batch.part is not None and samples}
    if len({whole for whole, _ in parts}) < len(parts) and len(objective.reductions) != 1:
        raise refusal("it adds up several forward calls on different parts of one batch")
    return objective
