"""Trains the tanh CNN of Tramèr and Boneh (ICLR 2021) privately on Fashion-MNIST.

The script is an Opacus script: `--opacus` changes nothing but the import.
"""

import argparse
import gzip
import importlib
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH_SIZE = 2048
NOISE_MULTIPLIER = 2.15
MAX_GRAD_NORM = 0.1
DELTA = 1e-5


def read_idx(path: Path, header: int) -> Tensor:
    return torch.from_numpy(np.frombuffer(gzip.decompress(path.read_bytes()), "u1")[header:].copy())


def load(train: bool, download_to: Path) -> tuple[Tensor, Tensor]:
    """Images in [0, 1] and labels, from Debian's `dataset-fashion-mnist` or from torchvision."""
    if DEBIAN_FOLDER.is_dir():
        part = "train" if train else "t10k"
        images = read_idx(DEBIAN_FOLDER / f"{part}-images-idx3-ubyte.gz", 16)
        labels = read_idx(DEBIAN_FOLDER / f"{part}-labels-idx1-ubyte.gz", 8)
    else:
        from torchvision.datasets import FashionMNIST

        data = FashionMNIST(download_to, train=train, download=True)
        images, labels = data.data, data.targets
    return images.view(-1, 1, 28, 28) / 255, labels.long()


def tanh_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    guesses = torch.cat([model(part).argmax(1) for part in images.split(500)])
    return (guesses == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opacus", action="store_true", help="train with Opacus instead")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--physical-batch-size", type=int, default=256)
    parser.add_argument("--download-to", type=Path, default=Path.home() / ".cache" / "torchvision")
    args = parser.parse_args()
    if min(args.epochs, args.physical_batch_size) < 1:
        parser.error("--epochs and --physical-batch-size must be at least 1")
    package = "opacus" if args.opacus else "fastdp.integrations.opacus"
    engine = importlib.import_module(package).PrivacyEngine()
    memory = importlib.import_module(f"{package}.utils.batch_memory_manager")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    test = [part.to(device) for part in load(False, args.download_to)]
    torch.manual_seed(0)
    model = tanh_cnn().to(device)
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=4, momentum=0.9),
        data_loader=DataLoader(TensorDataset(*load(True, args.download_to)), BATCH_SIZE),
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=MAX_GRAD_NORM,
    )

    start = time.perf_counter()
    for epoch in range(1, args.epochs + 1):
        with memory.BatchMemoryManager(
            data_loader=loader,
            max_physical_batch_size=args.physical_batch_size,
            optimizer=optimizer,
        ) as physical_batches:
            for images, labels in physical_batches:
                optimizer.zero_grad()
                F.cross_entropy(model(images.to(device)), labels.to(device)).backward()
                optimizer.step()
        score = accuracy(model, *test)
        print(f"epoch {epoch}: test accuracy {score:.2%}", flush=True)
    seconds = time.perf_counter() - start
    print(
        f"{package.partition('.')[0]} on {device}: test accuracy {score:.2%}, "
        f"ε={engine.get_epsilon(DELTA):.3f} at δ={DELTA:g}, {seconds:.0f} s"
    )


if __name__ == "__main__":
    main()
