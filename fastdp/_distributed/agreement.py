"""Decides which ranks take a step together, and has them agree before any of them does."""

import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastdp._distributed.collectives import ALONE, Ranks, check_group
from fastdp._distributed.topology import Topology
from fastdp.errors import FastDPError

# Comparing the replicas reads every parameter, so it is done once in this many steps.
_COMPARISON_INTERVAL = 64


class _Report(NamedTuple):
    """What a rank tells the others."""

    refused: float = 0
    sensitivity: float = 0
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
    units: float = 0
    scheme: float = 0
    noise_correlation: float = 0
    budget: float = 0
    accounted_steps: float = 0
    steps: float = 0
    cycle: float = 0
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
    "units": f"values of privacy_unit or max_records_per_unit. {_SAME_SETTINGS}",
    "scheme": f"values of sampling_period or max_batch_size. {_SAME_SETTINGS}",
    "noise_correlation": f"values of noise_correlation: {{}}. {_SAME_SETTINGS}",
    "budget": f"privacy budgets. {_SAME_SETTINGS}",
    "accounted_steps": f"numbers of accounted steps: {{}}. {_SAME_CHECKPOINT}",
    "steps": f"numbers of steps behind them: {{}}. {_SAME_CHECKPOINT}",
    "cycle": "places in the cycle of their sampling_period. Make a new loader on every rank.",
    "weights": (
        "weights. Wrap the model in DistributedDataParallel, which copies rank 0's, and give all "
        "ranks the same optimizer settings and checkpoints. For runs of their own, give each its "
        "own process_group."
    ),
}


class Agreement:
    """Keeps the ranks of one optimizer in step. `group` is the optimizer's `process_group`."""

    def __init__(self, topology: Topology, group: Any) -> None:
        self._topology, self._group = topology, check_group(group)
        self._since_comparison = 0

    def ranks(self, of_loader: Ranks | None) -> Ranks:
        """The ranks of this step. A trainer may wrap the model after all else is made."""
        ranks = self._find(of_loader)
        if not ranks.members:
            return ranks
        return ranks.near(slot.parameter.device for slot in self._topology.sum.slots)

    def _find(self, of_loader: Ranks | None) -> Ranks:
        of_model = self._topology.group
        if self._group is None and of_model is None:
            if of_loader is not None:
                return of_loader
            everyone = Ranks.of(likely := self._topology.likely_group)
            if everyone is ALONE or likely is not None:
                return everyone
            raise FastDPError(
                f"This process is one of {everyone}, but nothing says whether they train one "
                "model. Call it through DistributedDataParallel, or give the DPOptimizer a "
                "process_group: the ranks whose batches make up one step, or a group of one."
            )
        ranks = Ranks.of(of_model if self._group is None else self._group)
        if of_model is not None and (wrapped := Ranks.of(of_model)) != ranks:
            raise FastDPError(
                f"The model is wrapped for {wrapped}, but the optimizer's process_group has "
                f"{ranks}. Use one group for both."
            )
        return ranks

    def refuse(self, ranks: Ranks) -> None:
        """Makes the other ranks refuse the step too, when they come to agree on it."""
        self._topology.wait_for_step()
        ranks.exchange(_Report(refused=1))

    def compare_weights_next(self) -> None:
        """Has the next step compare the replicas' weights, as is due after a checkpoint."""
        self._since_comparison = 0

    def agree(self, ranks: Ranks, **facts: float) -> tuple[float, str | None]:
        """Compares `facts` and the models of all ranks, and raises on all if they differ.

        Returns the largest sensitivity, and a common name for their accountants' run if they have
        different ones.
        """
        self._topology.wait_for_step()
        facts |= self._topology.facts(with_weights=self._since_comparison == 0)
        own = _Report(new_run=secrets.randbits(53), **facts)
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
        runs_differ = len({report.run for report in reports}) > 1
        common_run = f"{int(reports[0].new_run):x}" if runs_differ else None
        return max(report.sensitivity for report in reports), common_run


def _differ_within(keys_and_values: Iterable[tuple[float, float]]) -> bool:
    """Whether any key comes with two values."""
    pairs = set(keys_and_values)
    return len(pairs) > len(dict(pairs))
