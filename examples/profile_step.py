"""Shows where the private step of a small CNN spends its time."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fastdp

BATCH_SIZE = 128


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 32, 3, stride=2, padding=1), nn.GroupNorm(8, 32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, stride=2, padding=1), nn.GroupNorm(8, 64), nn.ReLU()),
            *(nn.Conv2d(64, 128, 3, stride=2, padding=1), nn.GroupNorm(8, 128), nn.ReLU()),
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(images))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--schedule", choices=("one_pass", "two_pass"), default="one_pass")
    parser.add_argument("--steps", type=int, default=22)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()

    model = Net().to(options.device)
    clipper = fastdp.Clipper(model, max_grad_norm=1.0, schedule=options.schedule)
    optimizer = fastdp.DPOptimizer(
        torch.optim.AdamW(model.parameters()),
        clipper,
        noise_multiplier=1.0,
        expected_batch_size=BATCH_SIZE,
    )

    with fastdp.profile(clipper) as profile:
        for _ in range(options.steps):
            images = torch.randn(BATCH_SIZE, 3, 32, 32, device=options.device)
            labels = torch.randint(10, (BATCH_SIZE,), device=options.device)
            clipper.backward(F.cross_entropy(model(images), labels, reduction="none"))
            optimizer.step()
            optimizer.zero_grad()

    print(profile)
    if options.json:
        options.json.write_text(profile.to_json())


if __name__ == "__main__":
    main()
