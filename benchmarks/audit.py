"""Audits ε in one training run, by the method of Steinke, Nasr and Jagielski (arXiv 2305.08846).

Each canary has a weight to itself. A coin decides whether its gradient points along that weight, or
is zero. The auditor sees every update and guesses some coins. Enough right guesses refute an ε.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from scipy import optimize, special, stats
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fastdp
from fastdp import ops

TARGET, DELTA, CONFIDENCE = 2.0, 1e-6, 0.95
# A canary's gradient has this many times the clipping bound.
_GAIN = 10.0
_BATCHES, _EPOCHS = 10, 10


def training_options(records: int) -> dict[str, dict[str, Any]]:
    batch = records // _BATCHES
    return {
        "plain": {},
        "correlated": {"noise_correlation": 0.8, "sampling_period": 5},
        # About one draw in twenty is cut.
        "truncated": {"max_batch_size": round(batch + 1.6 * batch**0.5)},
    }


@contextlib.contextmanager
def _too_little_noise() -> Iterator[None]:
    add = ops.noise._add
    with mock.patch.object(ops.noise, "_add", lambda sums, std, *rest: add(sums, std / 8, *rest)):
        yield


@contextlib.contextmanager
def _no_clipping() -> Iterator[None]:
    factors = ops.clip_factors
    with mock.patch.object(ops, "clip_factors", lambda squares, _: factors(squares, 1e6)):
        yield


FAULTS: dict[str, Any] = {
    "none": contextlib.nullcontext,
    "an eighth of the noise": _too_little_noise,
    "no clipping": _no_clipping,
}


class WithCanaries(nn.Module):
    """A classifier for ordinary records, beside one weight for each canary."""

    def __init__(self, canaries: int) -> None:
        super().__init__()
        self.classifier = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
        self.canaries = nn.Embedding(canaries, 1)

    def forward(self, x: Tensor, y: Tensor, canary: Tensor, gain: Tensor) -> Tensor:
        ordinary = F.cross_entropy(self.classifier(x), y, reduction="none") * (canary < 0)
        return ordinary - gain * self.canaries(canary.clamp(min=0)).squeeze(1)


def lower_bound(canaries: int, guesses: int, right: int, delta: float = DELTA) -> float:
    """The largest ε that so many right guesses refute, at `CONFIDENCE`."""

    def excess(epsilon: float) -> float:
        """The paper's bound on the chance of as many under (ε, δ), less the chance allowed."""
        tails = stats.binom.sf(np.arange(right - 1, -2, -1), guesses, special.expit(epsilon))
        slope = ((tails[1:] - tails[0]) / np.arange(1, right + 1)).max(initial=0)
        return tails[0] + 2 * canaries * delta * slope - (1 - CONFIDENCE)

    return 0.0 if excess(0.0) >= 0 else optimize.brentq(excess, 0, 30)


def _scores(updates: Tensor, correlation: float) -> Tensor:
    """The filter that best finds a constant in each column of `updates`, under this noise."""
    steps = len(updates)
    mixing = torch.eye(steps) - correlation * torch.diag(torch.ones(steps - 1), -1)
    return torch.linalg.solve(mixing @ mixing.T, torch.ones(steps)) @ updates


class Audit(NamedTuple):
    reported: float
    guesses: int
    right: int
    lower_bound: float


def audit(training: str, fault: str, canaries: int) -> Audit:
    ordinary = canaries // 4
    is_in, x = torch.rand(canaries) < 0.5, torch.randn(canaries + ordinary, 8)
    numbers = torch.cat([torch.arange(canaries), torch.full((ordinary,), -1)])
    dataset = TensorDataset(x, (x[:, 0] > 0).long(), numbers, F.pad(_GAIN * is_in, (0, ordinary)))
    model, engine = WithCanaries(canaries), fastdp.PrivacyEngine()
    _, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        data_loader=DataLoader(dataset, batch_size=len(x) // _BATCHES),
        target_epsilon=TARGET,
        target_delta=DELTA,
        epochs=_EPOCHS,
        max_grad_norm=1.0,
        **training_options(len(x))[training],
    )
    weights = [model.canaries.weight.detach().flatten().clone()]
    with FAULTS[fault]():
        for batch in (batch for _ in range(_EPOCHS) for batch in loader):
            optimizer.zero_grad()
            model(*batch).mean().backward()
            optimizer.step()
            weights.append(model.canaries.weight.detach().flatten().clone())
    # The number of guesses is fixed beforehand, so the confidence needs no correction.
    scores, guesses = (
        _scores(torch.stack(weights).diff(dim=0), optimizer.noise_correlation),
        canaries // 20,
    )
    right = int(is_in[scores.topk(guesses).indices].sum())
    return Audit(engine.get_epsilon(DELTA), guesses, right, lower_bound(canaries, guesses, right))


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if sound training is refuted, or a planted fault is not."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--canaries", type=int, default=8000)
    args, failed = parser.parse_args(argv), False
    print("| Training | Planted fault | Reported ε | Right guesses | Lower bound on ε |")
    print("|---|---|--:|--:|--:|")
    for training in training_options(0):
        for fault in FAULTS:
            found = audit(training, fault, args.canaries)
            failed |= (found.lower_bound > found.reported) != (fault != "none")
            print(
                f"| {training} | {fault} | {found.reported:.2f} | {found.right} of {found.guesses} "
                f"| {found.lower_bound:.2f} |",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
