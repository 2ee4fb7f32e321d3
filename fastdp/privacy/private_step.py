"""From the clipped sum to the noisy gradient: check, agree, account, and then release."""

import functools
from collections import deque
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fastdp._distributed.agreement import Agreement
from fastdp._distributed.collectives import Ranks, digest
from fastdp._distributed.topology import Topology
from fastdp._engine.hooks import weakly
from fastdp._engine.unclipped_count import UnclippedCount
from fastdp._engine.units import UnitRows
from fastdp._torch_compat.tensors import foreach_div_
from fastdp.clipper import Clipper, topology_of
from fastdp.errors import FastDPError
from fastdp.ops.checks import positive
from fastdp.ops.noise import check_scale
from fastdp.privacy import step_guard
from fastdp.privacy.adaptive import AdaptiveBound
from fastdp.privacy.ledger import Ledger
from fastdp.privacy.leftovers import Leftovers
from fastdp.privacy.mechanism import add_correlated_gaussian_noise_, add_gaussian_noise_
from fastdp.privacy.scheme import Scheme, checked_correlation


def _checked_adaptive(adaptive: AdaptiveBound | None, topology: Topology) -> AdaptiveBound | None:
    if not isinstance(adaptive, AdaptiveBound | None):
        raise TypeError(f"adaptive must be a fastdp.AdaptiveBound, not {type(adaptive).__name__}")
    if topology.sum.has_adaptive_bound:
        return adaptive or AdaptiveBound()
    if adaptive is not None:
        raise ValueError('adaptive needs a Clipper with clipping="adaptive"')
    return None


class PrivateStep:
    """What a `DPOptimizer` does before its inner optimizer steps.

    Attributes:
        steps: How many times noise has been drawn. With a seed, it selects the next noise.
        averages_batches: Whether the divisor grows with the disjoint batches that share a step.
        noise_draws: The noise is the sum of this many Gaussians.
        ledger: Ties each step to one draw of a loader, if the steps are accounted.
        steps_elsewhere: The steps of a loaded state that came without its accountant's.
        skips: For each of the next steps, whether it only sets the sum aside.
    """

    def __init__(
        self,
        inner: Optimizer,
        clipper: Clipper,
        seed: int | None,
        adaptive: AdaptiveBound | None,
        process_group: Any,
        correlation: float,
    ) -> None:
        self.correlation = checked_correlation(correlation)
        self._inner, self._clipper, self._seed = inner, clipper, seed
        self._topology = topology_of(clipper)
        self.sum = self._topology.sum
        self.adaptive = _checked_adaptive(adaptive, self._topology)
        if self.correlation and self.adaptive is not None:
            raise ValueError(
                "No ε is known for noise_correlation with adaptive clipping. Use a fixed bound."
            )
        self.agreement = Agreement(self._topology, process_group)
        self.steps, self.noise_draws = 0, 1
        self.steps_elsewhere, self.averages_batches = 0, True
        self.ledger: Ledger | None = None
        self.skips: deque[bool] = deque()
        self.leftovers = Leftovers(self.sum)
        self.count: UnclippedCount | None = None

    def start(self, sigma: float, divisor: float) -> None:
        """Checks the parameters, and takes part in each backward call from now on."""
        self.sum.refresh()
        self._check_all_clipped()
        self._check_scale(sigma * self._clipper.max_grad_norm, divisor)
        self.sum.reset_sensitivity()
        # Weakly, so that an optimizer which was dropped no longer has a say in backward.
        self.sum.hooks.sample_mask.register(weakly(self._padding))
        self.sum.hooks.units.register(weakly(self._units))
        self.sum.hooks.before_writing.register(weakly(self._before_writing))
        self.sum.hooks.after_writing.register(weakly(self.leftovers.note_written))
        if self.adaptive is not None:
            bound = functools.partial(getattr, self._clipper, "max_grad_norm")
            self.count = UnclippedCount(self.sum, bound)

    @property
    def has_period(self) -> bool:
        """Whether its batches have a sampling period, or must have one."""
        return bool(self.correlation or (self.ledger and self.ledger.scheme.sampling_period))

    def check_scheme(self, scheme: Scheme, sample_rate: float | None) -> None:
        """Refuses batches that are drawn in a way that does not suit the noise."""
        if self.correlation:
            scheme._replace(noise_correlation=self.correlation).checked(sample_rate or 1.0)

    def use_ledger(self, ledger: Ledger) -> None:
        """Accounts each step from now on, and refuses a step of any ordinary optimizer."""
        self.ledger = ledger
        step_guard.guard(self)
        if self.sum.keeper is not None:
            self.keep()

    def keep(self) -> None:
        """Stays in force while the clipper does, even if the optimizer is dropped or ignored."""
        self.sum.keeper, self.leftovers.is_strict = self, True

    def make_noisy_gradient(self, noise_multiplier: float, expected_batch_size: float) -> bool:
        """Turns the sum in `.grad` into the noisy gradient, and returns True.

        If more physical batches of the draw are to come, it sets the sum aside and returns False.
        """
        ledger = self.ledger
        ranks = self.agreement.ranks(None if ledger is None else ledger.ranks)
        try:
            self.leftovers.check()
            skips = bool(self.skips) and self.skips.popleft()
            if ledger is not None and not ledger.before_step(skips=skips):
                return False
            sigma = positive("noise_multiplier", noise_multiplier, or_zero=True)
            divisor = positive("expected_batch_size", expected_batch_size)
            if ledger is not None and self.averages_batches:
                divisor *= 1 + ledger.earlier_batches
            self._check(ranks, sigma, divisor)
        except Exception:
            self.agreement.refuse(ranks)
            raise
        sensitivity = self._agreed_sensitivity(ranks, sigma, divisor)
        if ledger is not None:
            # Before the noise, so that nothing is ever released without being accounted.
            method = ledger.method._replace(
                clipping=self.sum.clipping,
                max_grad_norm=sensitivity if self.adaptive is None else None,
                seeded=self._seed is not None,
            )
            if self._seed is not None:
                # A run that resumed without the optimizer's state must not repeat its noise.
                self.steps = max(self.steps, len(ledger.accountant))
            ledger.account_draw(sigma, method, self.correlation, self.steps)
        self.leftovers.note_releasing()
        if self.adaptive is None:
            self._release(ranks, sensitivity, sigma, divisor, [])
        else:
            self._release_and_adapt(ranks, sensitivity, sigma, divisor)
        self.leftovers.note_noisy()
        return True

    def _release(
        self, ranks: Ranks, sensitivity: float, sigma: float, divisor: float, extra: list[Tensor]
    ) -> None:
        """Adds noise to the sum and to `extra`, and adds them up over the ranks."""
        scale: dict[str, Any] = {"sensitivity": sensitivity, "noise_multiplier": sigma}
        scale |= {"divisor": divisor, "draws": self.noise_draws}
        segment = None if self.ledger is None else self.ledger.segment

        def add_noise(totals: dict[Any, Tensor]) -> None:
            # Counted first, so that a step which fails halfway does not lend its noise to the next.
            step, self.steps = self.steps, self.steps + 1
            shares = self._topology.shares(totals, ranks, self._seed)
            shares[-1].sums.extend(extra)
            for number, (sums, holders, seed) in enumerate(shares):
                if not sums:
                    continue
                # Only one holder draws noise, so that all end with the very same values.
                if holders.index:
                    foreach_div_(sums, divisor)
                elif not self.correlation:
                    add_gaussian_noise_(sums, **scale, seed=seed, step=step)
                else:
                    assert segment is not None
                    add_correlated_gaussian_noise_(
                        sums,
                        **scale,
                        correlation=self.correlation,
                        secret=segment.secret(seed, number),
                        step=segment.steps - 1,
                    )
                holders.sum_(sums)

        self.sum.release(add_noise)

    def _release_and_adapt(
        self, ranks: Ranks, sensitivity: float, sigma: float, divisor: float
    ) -> None:
        """Also releases the count of unclipped samples, and moves the bound by it."""
        assert self.adaptive is not None and self.count is not None
        gradient_sigma, count_std = self.adaptive.split(sigma, divisor)
        # The count shares the gradients' draw, in units that give it its own standard deviation.
        unit = gradient_sigma * sensitivity / count_std or 1.0
        first = next((slot for slot in self.sum.slots if slot.stored.requires_grad), None)
        counts = [] if first is None else [self.count.take(first.parameter.device) * unit]
        self._release(ranks, sensitivity, gradient_sigma, divisor, counts)
        for count in counts:
            fraction, bound = count.item() / unit + 0.5, self._clipper.max_grad_norm
            self._clipper.max_grad_norm = self.adaptive.next_bound(bound, fraction)

    def _agreed_sensitivity(self, ranks: Ranks, sigma: float, divisor: float) -> float:
        """The largest sensitivity on any rank. It refuses ranks that differ in their settings."""
        if ranks.size == 1 and not self._topology.is_sharded:
            return self.sum.sensitivity
        sensitivity, common_run = self.agreement.agree(
            ranks,
            sensitivity=self.sum.sensitivity,
            noise_multiplier=sigma,
            expected_batch_size=divisor,
            steps=self.steps,
            noise_correlation=self.correlation,
            adaptive=digest(self.adaptive),
            **({} if self.ledger is None else self.ledger.facts()),
        )
        if self.ledger is not None and common_run is not None:
            self.ledger.join_run(common_run)
        return sensitivity

    def _check(self, ranks: Ranks, sigma: float, divisor: float) -> None:
        """Raises if this rank has a reason to refuse the step."""
        self.sum.refresh()
        if self.ledger is not None and self.ledger.ranks != ranks:
            raise FastDPError(
                f"The step is taken by {ranks}, but the loader dealt its records to "
                f"{self.ledger.ranks}, so they were not sampled at its rate. Give the loader "
                "the same process_group, and iterate it only once that group exists."
            )
        self._check_accounted()
        self._check_segment(sigma)
        optimized = self._check_all_clipped()
        for slot in self.sum.slots:
            if slot.stored.requires_grad and id(slot.stored) not in optimized:
                raise FastDPError(
                    f"Parameter {slot.name!r} is trainable but not in the optimizer, so it would "
                    "not train. Freeze it, add it with optimizer.add_param_group(), or give a list "
                    "of optimizers in place of one."
                )
        if self.sum.is_unreleased and not any(slot.stored.requires_grad for slot in self.sum.slots):
            raise FastDPError(
                "Every parameter was frozen between backward and step(), as by disable_hooks(), so "
                "the batch would be lost. Call enable_hooks() first."
            )
        self.sum.check()
        if self.adaptive is not None:
            sigma = self.adaptive.split(sigma, divisor)[0]
        self._check_scale(sigma * self.sum.sensitivity, divisor)

    def _check_segment(self, sigma: float) -> None:
        ledger = self.ledger
        if ledger is None:
            if self.correlation:
                raise FastDPError(
                    "noise_correlation is private only on batches with a sampling_period. Call "
                    "optimizer.account(loader, accountant) with such a PoissonLoader."
                )
            return
        self.check_scheme(ledger.scheme, ledger.source.sample_rate)
        if ledger.segment is not None and ledger.segment.noise_multiplier != sigma:
            raise FastDPError(
                f"The noise multiplier was changed from {ledger.segment.noise_multiplier:g} to "
                f"{sigma:g}, but with a sampling_period it must stay. Leave the schedule out."
            )

    def _check_scale(self, std: float, divisor: float) -> None:
        std *= 1 + self.correlation
        trainable = (slot.stored for slot in self.sum.slots if slot.stored.requires_grad)
        for dtype in {parameter.dtype for parameter in trainable}:
            check_scale(
                std, divisor, dtype, "noise_multiplier * max_grad_norm", "expected_batch_size"
            )

    def _check_accounted(self) -> None:
        if self.sum.keeper is not None and self.sum.keeper is not self:
            raise FastDPError(
                "This DPOptimizer is not the one that accounts the model's steps. Use the one that "
                "make_private returned, or call account(data_loader, accountant) on this one."
            )
        if self.ledger is not None:
            self.ledger.check_unit()
        if self.ledger is not None and self.steps_elsewhere:
            # Without sampling, a whole epoch is accounted as one step.
            least = self.steps_elsewhere if self.ledger.source.sample_rate else 1
            if (known := len(self.ledger.accountant)) < least:
                raise FastDPError(
                    f"The optimizer's loaded state has taken {self.steps_elsewhere} steps, but "
                    f"only {known} are accounted, so ε would be too low. Load the accountant's "
                    "state too, as engine.load_checkpoint does, or add the steps with "
                    "accountant.step()."
                )
            self.steps_elsewhere = 0

    def _check_all_clipped(self) -> set[int]:
        """Raises if the inner optimizer could move an unclipped parameter. Returns its ids."""
        ids, clipped = set(), {id(slot.stored) for slot in self.sum.slots}
        for index, group in enumerate(self._inner.param_groups):
            for parameter in group["params"]:
                ids.add(id(parameter))
                if id(parameter) not in clipped and (
                    parameter.requires_grad or parameter.grad is not None
                ):
                    raise FastDPError(
                        f"The optimizer's group {index} holds a parameter of shape "
                        f"{list(parameter.shape)} that is not in the clipper's model, so it would "
                        "train without clipping. Build the optimizer from model.parameters()."
                    )
        return ids

    def _padding(self) -> Tensor | None:
        return None if self.ledger is None else self.ledger.sample_mask

    def _units(self, records: int) -> UnitRows | None:
        is_in_charge = self.sum.keeper is None or self.sum.keeper is self
        return self.ledger.units_of(records) if self.ledger is not None and is_in_charge else None

    def _before_writing(self, records: int) -> None:
        if self.sum.keeper is None or self.sum.keeper is self:
            self.leftovers.check()
            if self.ledger is not None:
                self.ledger.before_backward(records)
