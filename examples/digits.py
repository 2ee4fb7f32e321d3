"""Trains a small CNN privately on scikit-learn's digits, and times it against ordinary training."""

import argparse
import copy
import statistics
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from tqdm import tqdm

import fastdp
from fastdp.ops import backends

EXPECTED_BATCH_SIZE = 256
NOISE_MULTIPLIER = 2.0
MAX_GRAD_NORM = 1.0
LEARNING_RATE = 0.1
DELTA = 1e-5


def load(device: str) -> list[Tensor]:
    """Training images, test images, training labels and test labels."""
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 8 - 1).astype("float32").reshape(-1, 1, 8, 8)
    parts = train_test_split(images, labels, test_size=0.2, random_state=0, stratify=labels)
    return [torch.as_tensor(part, device=device) for part in parts]


def small_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.Tanh()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.GroupNorm(4, 32), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(512, 10)),
    )


def now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    train_x, test_x, train_y, test_y = load(device)
    torch.manual_seed(0)
    model = small_cnn().to(device)
    twin = copy.deepcopy(model)  # Trained without privacy on the same batches, for comparison.
    twin_optimizer = torch.optim.SGD(twin.parameters(), LEARNING_RATE / 4, momentum=0.9)

    clipper = fastdp.Clipper(model, MAX_GRAD_NORM)
    optimizer = fastdp.DPOptimizer(
        torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9),
        clipper,
        noise_multiplier=NOISE_MULTIPLIER,
        expected_batch_size=EXPECTED_BATCH_SIZE,
    )
    loader = fastdp.PoissonLoader(
        TensorDataset(train_x, train_y), sample_rate=EXPECTED_BATCH_SIZE / len(train_x), steps=steps
    )
    accountant = fastdp.Accountant()
    optimizer.account(loader, accountant)

    def private_step(x: Tensor, y: Tensor) -> None:
        optimizer.zero_grad()
        clipper.backward(F.cross_entropy(model(x), y, reduction="none"))
        optimizer.step()

    def ordinary_step(x: Tensor, y: Tensor) -> None:
        twin_optimizer.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        twin_optimizer.step()

    seconds: dict[object, list[float]] = {private_step: [], ordinary_step: []}
    for index, (x, y) in enumerate(tqdm(loader, desc="training")):
        # Whichever runs first pays for preparing torch's kernels for a new batch size.
        for step in (private_step, ordinary_step)[:: 1 if index % 2 else -1]:
            start = now(device)
            step(x, y)
            seconds[step].append(now(device) - start)

    with torch.no_grad():
        private, ordinary = ((m(test_x).argmax(1) == test_y).float().mean() for m in (model, twin))
    private_ms, ordinary_ms = (1e3 * statistics.median(times) for times in seconds.values())
    print(clipper.plan)
    print(
        f"test accuracy: {private:.1%} private (σ={NOISE_MULTIPLIER}), {ordinary:.1%} non-private"
    )
    print(f"privacy: ε={accountant.get_epsilon(DELTA):.2f} at δ={DELTA:g}, after {steps} steps")
    print(f"backend: {' + '.join(sorted(set(backends.last_used.values())))} on {device}")
    print(
        f"step time: {private_ms:.2f} ms private, {ordinary_ms:.2f} ms non-private "
        f"({private_ms / ordinary_ms:.2f} times)"
    )


if __name__ == "__main__":
    main()
