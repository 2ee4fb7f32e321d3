"""Reports the gradient norms of a small CNN on scikit-learn's digits, which are public."""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastdp


def digits() -> DataLoader:
    pixels, labels = load_digits(return_X_y=True)
    images = torch.as_tensor(pixels / 8 - 1, dtype=torch.float32).view(-1, 1, 8, 8)
    return DataLoader(TensorDataset(images, torch.as_tensor(labels)), 64, shuffle=True)


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(1, 16, 3, padding=1), nn.GroupNorm(4, 16)
        self.conv2, self.norm2 = nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.GroupNorm(4, 32)
        self.head = nn.Linear(512, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        hidden = self.norm1(self.conv1(images)).tanh()
        return self.head(self.norm2(self.conv2(hidden)).tanh().flatten(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", help="also draw the norms to this file; needs matplotlib")
    options = parser.parse_args()
    torch.manual_seed(0)
    model, loader = Net(), digits()

    # Norms change as a model learns. Watch them over a little ordinary training.
    monitor = fastdp.NormMonitor(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in (1, 2):
        seen = fastdp.NormReport(monitor)
        for images, labels in loader:
            F.cross_entropy(model(images), labels).backward()
            seen.add_last_backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"Median norm in epoch {epoch}: {seen.quantile(0.5):.3g}")

    # What would a bound of 5 do to the model as it is now?
    clipper = fastdp.Clipper(model, max_grad_norm=5.0)
    report = fastdp.NormReport(clipper)
    for images, labels in loader:
        report.add(F.cross_entropy(model(images), labels, reduction="none"))
    print(f"\n{report}")
    if options.plot:
        report.plot(options.plot)


if __name__ == "__main__":
    main()
