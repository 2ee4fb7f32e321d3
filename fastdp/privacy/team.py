"""Decides which ranks take a step together, and has them agree before any of them does."""

import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fastdp.clipper import Clipper
from fastdp.clipping.ranks import ALONE, Ranks, check_group, digest
from fastdp.clipping.slots import ShardedSlot, Slot
from fastdp.errors import FastDPError
from fastdp.kernels.numerics import wide
from fastdp.privacy.ledger import Ledger

# Comparing the replicas reads every parameter, so it is done once in this many steps.
_COMPARISON_INTERVAL = 64
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Report(NamedTuple):
    """What a rank tells the others."""

    refused: float = 0
    bound: float = 0
    run: float = 0
    new_run: float = 0
    # The ranks with the same shard must have the same weights, and those of one copy the same sums.
    shard: float = 0
    shard_weights: float = 0
    copy: float = 0
    reductions: float = 0
    # These must be the same on all ranks.
    parameters: float = 0
    noise_multiplier: float = 0
    expected_batch_size: float = 0
    max_grad_norm: float = 0
    adaptive: float = 0
    sample_rate: float = 0
    records: float = 0
    order: float = 0
    budget: float = 0
    accounted_steps: float = 0
    steps: float = 0
    weights: float = 0


_SAME_SETTINGS = "Give all ranks the same."
_SAME_CHECKPOINT = "Load the same checkpoint on every rank."
_DISAGREEMENTS = {
    "parameters": (
        "trainable parameters. Each rank must hold the same model: tensor and pipeline "
        "parallelism are not supported."
    ),
    "noise_multiplier": f"noise multipliers: {{}}. {_SAME_SETTINGS}",
    "expected_batch_size": f"expected batch sizes: {{}}. {_SAME_SETTINGS}",
    "max_grad_norm": f"values of max_grad_norm: {{}}. {_SAME_SETTINGS}",
    "adaptive": f"settings for the adaptive bound. {_SAME_SETTINGS}",
    "sample_rate": f"sampling rates: {{}}. {_SAME_SETTINGS}",
    "records": "numbers of records: {}. Give every rank the whole dataset; the loader deals it.",
    "order": (
        "records, or hold them in different orders, so a record could be drawn twice. Give every "
        "rank the same records in the same order: split and shuffle with one seed on all of them."
    ),
    "budget": f"privacy budgets. {_SAME_SETTINGS}",
    "accounted_steps": f"numbers of accounted steps: {{}}. {_SAME_CHECKPOINT}",
    "steps": f"numbers of steps behind them: {{}}. {_SAME_CHECKPOINT}",
    "weights": (
        "weights. Wrap the model in DistributedDataParallel, which copies rank 0's, and give all "
        "ranks the same optimizer settings and checkpoints. For runs of their own, give each its "
        "own process_group."
    ),
}


class Team:
    """The ranks of one optimizer."""

    def __init__(self, clipper: Clipper, group: Any) -> None:
        self._clipper, self._group = clipper, check_group(group)
        self._since_comparison = 0

    def find(self, ledger: Ledger | None) -> Ranks:
        """Looked up at each step, since a trainer may wrap the model after all else is made."""
        ranks = self._find(ledger)
        if not ranks.members:
            return ranks
        return ranks.near(slot.parameter.device for slot in self._clipper._slots)

    def _find(self, ledger: Ledger | None) -> Ranks:
        sharding = self._clipper._sharding
        wrappers = self._clipper._replication.group if sharding is None else sharding.group
        if self._group is None and wrappers is None:
            if ledger is not None:
                return ledger.ranks
            if (everyone := Ranks.of()) is ALONE:
                return ALONE
            raise FastDPError(
                f"This process is one of {everyone}, but nothing says whether they train one "
                "model. Wrap it in DistributedDataParallel, or give the DPOptimizer a "
                "process_group: the ranks whose batches make up one step, or a group of one."
            )
        ranks = Ranks.of(wrappers if self._group is None else self._group)
        if wrappers is not None and (wrapped := Ranks.of(wrappers)) != ranks:
            raise FastDPError(
                f"The model is wrapped for {wrapped}, but the optimizer's process_group has "
                f"{ranks}. Use one group for both."
            )
        return ranks

    def refuse(self, ranks: Ranks) -> None:
        """Makes the other ranks refuse the step too, when they come to agree on it."""
        self._meet()
        ranks.exchange(_Report(refused=1))

    def compare_next(self) -> None:
        self._since_comparison = 0

    def agree(self, ranks: Ranks, ledger: Ledger | None, bound: float, **settings: float) -> float:
        """Returns the largest of the ranks' `bound`s."""
        self._meet()
        own = _Report(bound=bound, **settings, **self._model_facts(), **_ledger_facts(ledger))
        reports = [_Report(*row) for row in ranks.exchange(own)]
        for rank, report in zip(ranks.members or (0,), reports, strict=True):
            if report.refused:
                raise FastDPError(f"Rank {rank} refused this step, so no rank has taken it.")
        for name, message in _DISAGREEMENTS.items():
            values = [getattr(report, name) for report in reports]
            if len(set(values)) > 1:
                listed = ", ".join(f"{value:.12g}" for value in values)
                raise FastDPError(f"The ranks have different {message.format(listed)}")
        if _differ_within((report.shard, report.shard_weights) for report in reports):
            raise FastDPError(
                "The replicas of a shard have different weights. fully_shard does not copy rank "
                "0's: give all ranks the same seed or checkpoint, and the same optimizer settings."
            )
        if _differ_within((report.copy, report.reductions) for report in reports):
            raise FastDPError(
                "Only some ranks have cleared their gradients, whose shards hold the samples of "
                "all. Call zero_grad() on every rank."
            )
        self._since_comparison = (self._since_comparison + 1) % _COMPARISON_INTERVAL
        if ledger is not None and len({report.run for report in reports}) > 1:
            ledger.accountant._begin_run(f"{int(reports[0].new_run):x}")
        return max(report.bound for report in reports)

    def _meet(self) -> None:
        if self._clipper._sharding is not None:
            self._clipper._sharding.meet()

    def _model_facts(self) -> dict[str, float]:
        slots, sharding = self._clipper._slots, self._clipper._sharding
        trainable = [slot.stored for slot in slots if slot.stored.requires_grad]
        layout = [(tuple(parameter.shape), wide(parameter.dtype)) for parameter in trainable]
        facts: dict[str, float] = {
            "parameters": digest((layout, self._clipper._clip_function.kind)),
            "max_grad_norm": self._clipper.max_grad_norm,
        }
        if sharding is not None:
            facts["shard"], facts["copy"] = sharding.shards.index, sharding.replicas.index
            facts["reductions"] = digest(sharding.sums.reductions(slots))
        if self._since_comparison == 0:
            facts["weights"] = _checksum(s for s in slots if not isinstance(s, ShardedSlot))
            if sharding is not None and sharding.replicas.size > 1:
                facts["shard_weights"] = _checksum(s for s in slots if isinstance(s, ShardedSlot))
        return facts


def _checksum(slots: Iterable[Slot]) -> int:
    """Sums of integers do not depend on the order that a device takes them in."""
    weights = (slot.local.detach() for slot in slots)
    sums = [weight.view(_INTEGERS[weight.itemsize]).sum() for weight in weights]
    # Read together, which is one wait for the device.
    return digest(torch.stack([one.to(sums[0].device) for one in sums]).tolist() if sums else [])


def _differ_within(keys_and_values: Iterable[tuple[float, float]]) -> bool:
    pairs = set(keys_and_values)
    return len(pairs) > len(dict(pairs))


def _ledger_facts(ledger: Ledger | None) -> dict[str, float]:
    if ledger is None:
        return {}
    accountant = ledger.accountant
    return {
        "sample_rate": ledger.source.sample_rate or 0,
        "records": ledger.source.num_samples,
        "order": ledger.records_digest,
        "budget": digest(accountant._budget and (accountant._budget, accountant.mechanism())),
        "accounted_steps": len(accountant),
        "run": digest(accountant._run),
        "new_run": secrets.randbits(53),
    }
