"""Ties every step to exactly one fresh draw, and has the accountant record it."""

import weakref

import torch
from torch import Tensor

from fastdp.clipper import Clipper
from fastdp.clipping.ranks import Ranks
from fastdp.errors import FastDPError
from fastdp.privacy.accountant import Accountant
from fastdp.privacy.records import records_digest
from fastdp.privacy.sampling import Epoch, NotingSampler, PhysicalBatch


def _refusal(cause: str) -> FastDPError:
    return FastDPError(
        f"This step cannot be accounted: {cause}. Each batch of the private loader, empty or not, "
        "must go through backward once and then optimizer.step(), in the order drawn. For large "
        "batches use BatchMemoryManager."
    )


class Ledger:
    """Follows the sampler's notes: the rows of each backward must be those of the oldest batch.

    Between the physical batches of one draw it holds the sums itself, so that the `zero_grad()`
    of an ordinary training loop does not lose them.
    """

    def __init__(
        self, clipper: Clipper, source: NotingSampler, accountant: Accountant, dataset: object
    ) -> None:
        self.source, self.accountant, self._clipper = source, accountant, clipper
        # Taken now, as a collate function may later change the records that its rank draws.
        self.records_digest = records_digest(dataset)
        # The epoch of the draw in progress, and the rows of its oldest batch that are in the sums.
        self._epoch: Epoch | None = None
        self._rows = 0
        self._held: list[tuple[Tensor, Tensor]] = []
        self._spans_batches = False
        # The batch whose padding the clipper has been told of.
        self._masked: PhysicalBatch | None = None
        # The sampler may outlive the model, and must not keep it in memory.
        set_mask = weakref.WeakMethod(self._set_mask)
        source.on_delivery = lambda: (method := set_mask()) and method()
        clipper._sums.taint(clipper._slots, "dates from before its batches were accounted")

    @property
    def mid_draw(self) -> bool:
        """Whether the last step only set a physical batch aside."""
        return self._spans_batches and self._epoch is self.source.epoch

    @property
    def has_rows(self) -> bool:
        """Whether there has been a backward since the last step."""
        return self._rows > 0

    @property
    def ranks(self) -> Ranks:
        """Those that the records of the batches at hand were dealt to."""
        return self.source.ranks if self.source.epoch is None else self.source.epoch.ranks

    def before_backward(self, rows: int) -> None:
        batch = self._oldest("backward")
        if self._rows + rows > batch.rows or (batch.padded and rows != batch.rows):
            earlier = f" after {self._rows} since the last step" if self._rows else ""
            raise _refusal(
                f"backward got {rows} samples{earlier}, but the batch that is due has "
                f"{batch.rows}, so a batch was reused, skipped, accumulated or drawn elsewhere"
            )
        if self._masked is not (batch if batch.padded else None):
            self._clear_mask()
            raise _refusal(
                "the padding of its batch is unknown, as padded batches must come straight from "
                "fastdp's loader, with none skipped or read ahead"
            )
        self._restore_sums()
        self._rows += rows

    def before_step(self) -> bool:
        """Whether the draw is complete. If not, its sums are set aside and the batch is closed."""
        batch = self._oldest("step()")
        if self._rows != batch.rows and batch.samples:
            raise _refusal(
                f"the batch that is due has {batch.rows} samples, but backward got {self._rows}"
            )
        self._restore_sums()
        if not batch.ends_draw:
            self._clipper._sums.check()
            for slot in self._clipper._slots:
                if slot.stored.grad is not None:
                    self._held.append((slot.stored, slot.stored.grad))
                    slot.stored.grad = None
            self._close_batch(batch)
        return batch.ends_draw

    def record(self, noise_multiplier: float) -> None:
        """Accounts the complete draw. `noise_multiplier` is the noise over the sensitivity."""
        batch, epoch, rate = self._oldest("step()"), self._epoch, self.source.sample_rate
        assert epoch is not None
        if rate is not None:
            self.accountant.step(noise_multiplier=noise_multiplier, sample_rate=rate)
        elif noise_multiplier < epoch.accounted_noise:
            # A record is in one batch of the epoch, so it pays for the least noisy step only.
            self.accountant.step(noise_multiplier=noise_multiplier, sample_rate=1.0)
            epoch.accounted_noise = noise_multiplier
        self._close_batch(batch)

    def sums_cleared(self) -> None:
        """The batch may be tried again, unless earlier parts of its draw were lost with it."""
        if self._spans_batches and not self._held:
            assert self._epoch is not None
            self._epoch.abandoned = True
            self._spans_batches = False
        if self._rows:
            self._clipper._sums.taint(self._clipper._slots, "was not cleared with the others")
        self._rows = 0

    def abandon_draw(self) -> None:
        """Drops a draw that was left halfway, as by a `break`. Nothing of it has been released."""
        if self._rows or (self._spans_batches and not self._held):
            self._clipper._sums.taint(self._clipper._slots, "holds a batch that was never stepped")
        if self._spans_batches and self._epoch is not None:
            self._epoch.abandoned = True
        self._epoch, self._rows, self._held, self._spans_batches = None, 0, [], False

    def _oldest(self, call: str) -> PhysicalBatch:
        epoch = self.source.epoch
        if epoch is not self._epoch:
            self.abandon_draw()
            self._epoch = epoch
            self._clipper._sums.check()
        if epoch is not None and epoch.abandoned:
            raise _refusal(
                "the earlier physical batches of its draw were dropped, so the loader must be "
                "iterated anew"
            )
        if epoch is None or not epoch.waiting or epoch.waiting[0].number == epoch.delivered:
            raise _refusal(
                f"{call} came without a fresh batch, so a batch was reused or drawn elsewhere"
            )
        return epoch.waiting[0]

    def _close_batch(self, batch: PhysicalBatch) -> None:
        assert self._epoch is not None
        self._epoch.waiting.popleft()
        self._rows, self._spans_batches = 0, not batch.ends_draw
        self._clear_mask()

    def _restore_sums(self) -> None:
        for parameter, grad in self._held:
            parameter.grad = grad
        self._held = []

    def _set_mask(self) -> None:
        """Padding must be known before backward starts, so it is set when a batch arrives."""
        epoch = self.source.epoch
        assert epoch is not None and epoch.delivered is not None
        self._clear_mask()
        # Padded batches all have one size, so only their timing can tell which one is meant.
        batch = epoch.waiting[0] if epoch.waiting else None
        if batch is not None and batch.padded and batch.number == epoch.delivered - 1:
            self._clipper._keep, self._masked = torch.arange(batch.rows) < batch.samples, batch

    def _clear_mask(self) -> None:
        if self._masked is not None:
            self._clipper._keep = self._masked = None
