"""Compares correlated noise with DP-SGD at equal ε on Fashion-MNIST, each with its best settings.

The batch size and the learning rate are tuned on 10,000 held-out training images, in one run each.
The best pair is then trained again with new seeds, and tested.
"""

import argparse
import itertools
import runpy
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fastdp

DELTA, HELD_OUT = 1e-5, 10_000
BATCH_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
Images = tuple[Tensor, Tensor]


class _Batches(TensorDataset):
    """Reads a batch in one call."""

    def __getitems__(self, indices: list[int]) -> Any:
        return self[torch.tensor(indices, dtype=torch.long)]


def _private(data: Images, batch_size: int, rate: float, method: str, **options: Any) -> Any:
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.Tanh(), nn.Linear(64, 10))
    loader = DataLoader(_Batches(*data), batch_size, collate_fn=lambda batch: batch)
    return getattr(fastdp.PrivacyEngine(), method)(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=rate),
        data_loader=loader,
        max_grad_norm=1.0,
        **options,
    )


def calibrated(data: Images, batch_size: int, epochs: int, epsilon: float, correlation: Any) -> Any:
    """The arguments of `make_private` that `make_private_with_epsilon` chooses."""
    target = {"target_epsilon": epsilon, "target_delta": DELTA, "epochs": epochs}
    _, optimizer, loader = _private(
        data, batch_size, 1.0, "make_private_with_epsilon", noise_correlation=correlation, **target
    )
    return {
        "noise_multiplier": optimizer.noise_multiplier,
        "noise_correlation": optimizer.noise_correlation,
        "sampling_period": loader.batch_sampler.scheme.sampling_period,
    }


def accuracy(
    data: Images, test: Images, batch_size: int, rate: float, epochs: int, noise: Any
) -> float:
    """In percent. The learning rate falls to zero in a straight line."""
    model, optimizer, loader = _private(data, batch_size, rate, "make_private", **noise)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, epochs * len(loader))
    for x, y in (batch for _ in range(epochs) for batch in loader):
        optimizer.zero_grad()
        optimizer.clipper.backward(F.cross_entropy(model(x), y, reduction="none"))
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return 100 * (model(test[0]).argmax(1) == test[1]).float().mean().item()


def climb(score: Callable[[int, int], float], start: tuple[int, int]) -> tuple[int, int]:
    """Halves or doubles the batch size and the learning rate, for as long as that helps."""
    scores, here = dict[tuple[int, int], float](), start
    while True:
        for size, rate in itertools.product((-1, 0, 1), repeat=2):
            place = here[0] + size, here[1] + rate
            if place not in scores and 0 <= place[0] < len(BATCH_SIZES):
                scores[place] = score(*place)
        if (best := max(scores, key=scores.__getitem__)) == here:
            return here
        here = best


def study(
    train: Images, test: Images, epochs: int, epsilon: float, correlation: Any, seeds: int
) -> str:
    """One row of the table."""
    data = train[0][HELD_OUT:], train[1][HELD_OUT:]
    held_out, noises = (train[0][:HELD_OUT], train[1][:HELD_OUT]), dict[int, Any]()

    def run(size: int, rate: int, images: Images = held_out, seed: int = 0) -> float:
        if size not in noises:
            noises[size] = calibrated(data, BATCH_SIZES[size], epochs, epsilon, correlation)
        torch.manual_seed(seed)
        return accuracy(data, images, BATCH_SIZES[size], 2.0**rate, epochs, noises[size])

    size, rate = climb(run, (3, 1))
    found, noise = [run(size, rate, test, seed) for seed in range(1, seeds + 1)], noises[size]
    kind = "DP-SGD"
    if correlation:
        kind = f"λ={noise['noise_correlation']}, m={noise['sampling_period']}"
        kind = kind if noise["noise_correlation"] else "auto picks none"
    return (
        f"| {epochs} | {epsilon:g} | {kind} | {BATCH_SIZES[size]} | {2.0**rate:g} "
        f"| {noise['noise_multiplier']:.2f} | {statistics.mean(found):.2f} "
        f"| {min(found):.2f} to {max(found):.2f} |"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 2, 10])
    parser.add_argument("--epsilons", type=float, nargs="+", default=[8.0, 2.0, 0.5])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", type=Path, default=Path("data"), help="to download into")
    args = parser.parse_args(argv)
    load = runpy.run_path(str(Path(__file__).parents[1] / "examples/fashion_mnist.py"))["load"]
    # Centred by a constant, as the data's own mean would not be private.
    train, test = ((x - 0.25, y) for x, y in (load(True, args.data), load(False, args.data)))
    print("| Epochs | ε | Noise | Batch size | Learning rate | σ | Test accuracy, % | Range |")
    print("|--:|--:|---|--:|--:|--:|--:|---|")
    for epochs, epsilon, correlation in itertools.product(
        args.epochs, args.epsilons, (0.0, "auto")
    ):
        print(study(train, test, epochs, epsilon, correlation, args.seeds), flush=True)


if __name__ == "__main__":
    main()
