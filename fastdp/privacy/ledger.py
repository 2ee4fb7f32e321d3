"""Ties every step to exactly one fresh draw, and has the accountant record it."""

import bisect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp._distributed.collectives import Ranks, digest
from fastdp._distributed.dataset_digest import records_digest
from fastdp._engine.clipped_sum import ClippedSum, PartialSum
from fastdp._engine.hooks import weakly
from fastdp._engine.units import PartOfUnit, UnitRows
from fastdp.errors import GAN_RECIPE, FastDPError
from fastdp.privacy.accountant import Accountant
from fastdp.privacy.epsilon import Steps
from fastdp.privacy.method import Method
from fastdp.privacy.sampling import Epoch, NotingSampler, PhysicalBatch
from fastdp.privacy.scheme import Scheme
from fastdp.privacy.segment import Segment
from fastdp.privacy.stages import Stage

_NEVER_STEPPED = "holds a batch that was never stepped"


def _refusal(cause: str, hint: str = "") -> FastDPError:
    return FastDPError(
        f"This step cannot be accounted: {cause}. Each batch of the private loader, empty or not, "
        "must go through backward once and then optimizer.step(), in the order drawn. Under a "
        "PrivacyEngine, use the loader and the optimizer that make_private returned. For large "
        f"batches use BatchMemoryManager. {hint}".rstrip()
    )


class Ledger:
    """Matches each backward and step with the oldest batch that the sampler has drawn.

    Between the physical batches of one draw it holds the sum itself, so that the `zero_grad()` of
    an ordinary training loop does not lose it.
    """

    def __init__(
        self, clipped: ClippedSum, source: NotingSampler, accountant: Accountant, dataset: object
    ) -> None:
        self.source, self.accountant, self._sum = source, accountant, clipped
        self.method = source.method
        # Under a sampling period, that of the last step.
        self.segment: Segment | None = None
        # Taken now, as a collate function may later change the records that its rank draws.
        self._records_digest = records_digest(dataset)
        # The epoch of the draw in progress, and the rows of its oldest batch that are in the sums.
        self._epoch: Epoch | None = None
        self._rows = 0
        self._has_backward = False
        # The whole batches that are in the sums too. Only disjoint ones can share a step.
        self.earlier_batches = 0
        self._held = PartialSum()
        self._spans_batches = False
        # The rows of the oldest batch that a skipped step has set aside.
        self._skipped_rows = 0
        # The unclipped gradient of a unit that is too large for one backward.
        self._open_unit: dict[Any, Tensor] = {}
        # False for the padding of the batch at hand, and that batch.
        self.sample_mask: Tensor | None = None
        self._masked: PhysicalBatch | None = None
        # The sampler may outlive the model, and must not keep it in memory.
        source.on_delivery = weakly(self._set_mask)
        clipped.invalidate("dates from before its batches were accounted")

    @property
    def mid_draw(self) -> bool:
        """Whether the last step only set a physical batch aside."""
        return self._spans_batches and self._epoch is self.source.epoch

    @property
    def has_rows(self) -> bool:
        """Whether there has been a backward since the last step."""
        return self._has_backward

    @property
    def most_rows(self) -> int:
        """The size of the largest batch that has reached the loop, or may have, without a step."""
        epoch = self.source.epoch
        if epoch is None:
            return 0
        arrived = math.inf if epoch.delivered is None else epoch.delivered
        return max((batch.rows for batch in epoch.waiting if batch.number < arrived), default=0)

    @property
    def ranks(self) -> Ranks:
        """The ranks that the records of the batches at hand were dealt to."""
        return self.source.ranks if self.source.epoch is None else self.source.epoch.ranks

    @property
    def scheme(self) -> Scheme:
        """How the batches at hand were drawn."""
        return self.source.scheme if self.source.epoch is None else self.source.epoch.scheme

    def facts(self) -> dict[str, float]:
        """What the ranks compare about their loaders and accountants before a step."""
        return {
            "sample_rate": self.source.sample_rate or 0,
            "records": self.source.num_samples,
            "order": self._records_digest,
            "units": 0 if self.source.units is None else self.source.units.digest,
            "scheme": digest(self.scheme),
            "cycle": digest((self._oldest("step()").group, self.segment and self.segment.steps)),
            "budget": digest(self.accountant.__fastdp_budget__),
            "accounted_steps": len(self.accountant),
            "run": digest(self.accountant.__fastdp_run__()),
        }

    def join_run(self, name: str) -> None:
        """Accounts further steps under a name that all ranks share."""
        self.accountant.__fastdp_run__(name)

    def check_unit(self) -> None:
        """Refuses to add steps for one unit of privacy to those for another."""
        own = self.method.unit_in_words
        for method in (stage.method for stage in self.accountant.__fastdp_stages__):
            if method is not None and method.unit_in_words != own:
                raise FastDPError(
                    f"The steps so far protect {method.unit_in_words}, and these would protect "
                    f"{own}, so their ε would hold for neither. Use the same privacy_unit."
                )

    def units_of(self, rows: int) -> UnitRows | None:
        """The units of the next `rows` of the batch that is due, unless each is one record."""
        if self.source.units is None or not rows:
            return None
        batch = self._due(rows)
        assert batch.bounds is not None
        self._require_newest(batch, "units", "privacy_unit")
        if rows != batch.rows and not self.source.is_split_in_order:
            raise _refusal(
                f"backward got {rows} of the batch's {batch.rows} records, whose units are unknown"
            )
        start = batch.start + self._rows
        stop = min(start + rows, batch.start + batch.samples)
        first = bisect.bisect_right(batch.bounds, start) - 1
        bounds = batch.bounds[first : bisect.bisect_left(batch.bounds, stop) + 1]
        part = None
        if (bounds[0], bounds[-1]) != (start, stop):
            if len(bounds) > 2:
                raise _refusal("backward got some of one unit's records together with another's")
            self._open_unit = {} if start == bounds[0] else self._open_unit
            part = PartOfUnit(self._open_unit, stop == bounds[-1])
        edges = torch.tensor(bounds, device="cpu")
        unit_of = torch.repeat_interleave(edges.clamp(start, stop).diff())
        # The mask of a padded batch takes its padding out of the unit that it has here.
        padding = (0, rows - len(unit_of))
        sizes = F.pad(edges.diff()[unit_of], padding, value=1)
        return UnitRows(F.pad(unit_of, padding), sizes, len(bounds) - 1, part)

    def before_backward(self, rows: int) -> None:
        """Refuses a backward that is not of the batch that is due, and else counts its rows."""
        self._due(rows)
        self._restore_sums()
        self._rows, self._has_backward = self._rows + rows, True

    def _due(self, rows: int) -> PhysicalBatch:
        batch = self._oldest("backward")
        if self._can_accumulate(batch):
            self._close_batch(batch)
            self.earlier_batches += 1
            batch = self._oldest("backward")
        if self._rows + rows > batch.rows or (batch.padded and rows != batch.rows):
            earlier = f" after {self._rows} since the last step" if self._rows else ""
            raise _refusal(
                f"backward got {rows} samples{earlier}, but the batch that is due has "
                f"{batch.rows}, so they are not that batch",
                GAN_RECIPE if self._rows + rows == 2 * batch.rows else "",
            )
        if self._masked is not (batch if batch.padded else None):
            self._clear_mask()
            raise _refusal(
                "the padding of its batch is unknown, as padded batches must come straight from "
                "fastdp's loader, with none skipped or read ahead"
            )
        if self.scheme.sampling_period is not None:
            self._require_newest(batch, "groups", "sampling_period")
        return batch

    def _require_newest(self, batch: PhysicalBatch, unknown: str, setting: str) -> None:
        """Refuses a backward that could be of a later batch with as many rows."""
        assert self._epoch is not None
        if self._epoch.delivered not in (None, batch.number + 1):
            raise _refusal(
                f"the {unknown} of its records are unknown, as batches with a {setting} must come "
                "straight from fastdp's loader, with none skipped or read ahead"
            )

    def before_step(self, *, skips: bool) -> bool:
        """Returns whether the step is to be taken. If not, it sets the sum aside."""
        batch = self._oldest("step()")
        is_whole = self._rows == batch.rows or not batch.samples
        if not (is_whole or skips):
            raise _refusal(
                f"the batch that is due has {batch.rows} samples, but backward got {self._rows}"
            )
        if skips and is_whole and batch.ends_draw and self.source.sample_rate is not None:
            raise _refusal(
                "signal_skip_step would join two Poisson batches, which may share records"
            )
        self._restore_sums()
        if batch.ends_draw and not skips:
            return True
        self._held = self._sum.set_aside()
        if is_whole:
            self._close_batch(batch)
        self._skipped_rows, self._has_backward = self._rows, False
        self._spans_batches |= bool(self._held.grads)
        return False

    def account_draw(
        self, noise_multiplier: float, method: Method, correlation: float, draws_before: int
    ) -> None:
        """Accounts the complete draw. `noise_multiplier` is the noise over the sensitivity."""
        batch, epoch, rate = self._oldest("step()"), self._epoch, self.source.sample_rate
        assert epoch is not None
        if rate is not None and epoch.scheme.sampling_period is not None:
            segment, accounted = self.segment, self.accountant.__fastdp_stages__
            if segment is None or not segment.goes_on(batch.group, accounted):
                scheme = epoch.scheme._replace(noise_correlation=correlation)
                segment = Segment(scheme, noise_multiplier, batch.group, draws_before)
            entry = Steps(noise_multiplier, rate, 1)
            self.accountant.__fastdp_add__(Stage(entry, method, segment.scheme))
            segment.steps += 1
            self.segment, self.source.next_group = segment, segment.next_group
        elif rate is not None:
            entry = Steps(noise_multiplier, rate, 1)
            self.accountant.__fastdp_add__(Stage(entry, method, epoch.scheme))
        elif noise_multiplier < epoch.accounted_noise:
            # A record is in one batch of the epoch, so it pays for the least noisy step only.
            self.accountant.__fastdp_add__(Stage(Steps(noise_multiplier, 1.0, 1), method))
            epoch.accounted_noise = noise_multiplier
        self.earlier_batches = 0
        self._close_batch(batch)

    def sums_cleared(self) -> None:
        """Follows `zero_grad()`. The batch may be tried again, unless more of its draw was lost."""
        if self._spans_batches and not self._held.grads:
            assert self._epoch is not None
            self._epoch.abandoned = True
            self._spans_batches = False
        if self._rows:
            self._sum.invalidate("was not cleared with the others")
        if not self._held.grads:
            self.earlier_batches = 0
        self._rows, self._has_backward = self._skipped_rows, False

    def abandon_draw(self) -> None:
        """Drops a draw that was left halfway, as by a `break`. Nothing of it has been released."""
        if self._sum.is_unreleased:
            self._sum.invalidate(_NEVER_STEPPED)
        if self._spans_batches and self._epoch is not None:
            self._epoch.abandoned = True
        self._epoch, self._rows, self._held, self._spans_batches = None, 0, PartialSum(), False
        self._has_backward, self.earlier_batches = False, 0
        self._skipped_rows, self._open_unit = 0, {}

    def _can_accumulate(self, batch: PhysicalBatch) -> bool:
        """Whether `batch` has had its backward, and the next one is here and shares no record."""
        assert self._epoch is not None
        waiting, is_done = self._epoch.waiting, self._has_backward and self._rows == batch.rows
        has_next = len(waiting) > 1 and waiting[1].number != self._epoch.delivered
        return self.source.sample_rate is None and batch.ends_draw and is_done and has_next

    def _oldest(self, call: str) -> PhysicalBatch:
        """The batch that is due. It refuses `call` if there is none."""
        epoch = self.source.epoch
        if epoch is not self._epoch:
            self.abandon_draw()
            self._epoch = epoch
        if not (self._has_backward or self._spans_batches or self.earlier_batches):
            # However the last step ended, as by Ctrl-C, nothing of it may join this draw.
            self._sum.require_released(_NEVER_STEPPED)
        if epoch is not None and epoch.abandoned:
            raise _refusal(
                "the earlier physical batches of its draw were dropped, so the loader must be "
                "iterated anew"
            )
        if epoch is None or not epoch.waiting or epoch.waiting[0].number == epoch.delivered:
            raise _refusal(f"{call} came without a fresh batch of the private loader")
        return epoch.waiting[0]

    def _close_batch(self, batch: PhysicalBatch) -> None:
        assert self._epoch is not None
        self._epoch.waiting.popleft()
        self._rows, self._has_backward, self._spans_batches = 0, False, not batch.ends_draw
        self._skipped_rows = 0
        self._clear_mask()

    def _restore_sums(self) -> None:
        self._sum.restore(self._held)
        self._held = PartialSum()

    def _set_mask(self) -> None:
        """Sets the mask when a batch arrives, since padding must be known before its backward."""
        epoch = self.source.epoch
        assert epoch is not None and epoch.delivered is not None
        self._clear_mask()
        # Padded batches all have one size, so only their timing can tell which one is meant.
        batch = epoch.waiting[0] if epoch.waiting else None
        if batch is not None and batch.padded and batch.number == epoch.delivered - 1:
            self.sample_mask, self._masked = torch.arange(batch.rows) < batch.samples, batch

    def _clear_mask(self) -> None:
        self.sample_mask = self._masked = None
