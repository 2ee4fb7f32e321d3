"""Learns a mask over a frozen, random network privately, on scikit-learn's digits.

The weights never change. Each has a score, and sigmoid(score) scales it. The masked layers take the
stream route, so no per-sample gradient of a mask is ever held.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader, TensorDataset

import fastdp

BATCH, DELTA = 128, 1e-4


class Mask(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.scores = nn.Parameter(torch.zeros_like(weight))

    def forward(self, weight: Tensor) -> Tensor:
        return 2 * self.scores.sigmoid() * weight


def masked_network() -> nn.Module:
    first, second = nn.Linear(64, 256, bias=False), nn.Linear(256, 10, bias=False)
    for layer in (first, second):
        nn.init.kaiming_normal_(layer.weight.requires_grad_(False))
        parametrize.register_parametrization(layer, "weight", Mask(layer.weight))
    return nn.Sequential(first, nn.ReLU(), second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--noise-multiplier", type=float, default=2.0)
    options = parser.parse_args()

    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    x, y = torch.tensor(pixels / 8 - 1).float()[order], torch.tensor(digits)[order]
    train = DataLoader(TensorDataset(x[300:], y[300:]), batch_size=BATCH)

    model = masked_network()
    scores = [parameter for parameter in model.parameters() if parameter.requires_grad]
    clipper = fastdp.Clipper(model, max_grad_norm=1.0)
    optimizer = fastdp.DPOptimizer(
        torch.optim.SGD(scores, lr=10.0), clipper, options.noise_multiplier, BATCH
    )
    loader, accountant = fastdp.PoissonLoader.from_data_loader(train), fastdp.Accountant()
    optimizer.account(loader, accountant)

    def accuracy() -> float:
        with torch.no_grad():
            return (model(x[:300]).argmax(1) == y[:300]).float().mean().item()

    print(f"accuracy before: {accuracy():.1%}")
    for _ in range(options.epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            clipper.backward(F.cross_entropy(model(inputs), labels, reduction="none"))
            optimizer.step()
    print(f"accuracy after {len(accountant)} steps: {accuracy():.1%}")
    print(f"ε = {accountant.get_epsilon(DELTA):.2f} at δ = {DELTA}")
    print(clipper.plan)


if __name__ == "__main__":
    main()
