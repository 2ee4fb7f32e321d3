"""The models and batches of the whole-step benchmark."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    classes: int
    # A mixed-precision workload runs under bf16 autocast with AdamW; the others in fp32 with SGD.
    mixed_precision: bool = False

    def model(self, device: str) -> nn.Module:
        torch.manual_seed(0)
        return self.build().to(device)

    def batch(self, device: str) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(1)
        inputs = torch.randn(self.input_shape, generator=generator)
        labels = torch.randint(self.classes, self.input_shape[:1], generator=generator)
        return inputs.to(device), labels.to(device)


def _mlp(*widths: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Linear(widths[0], widths[1])]
    for inputs, outputs in pairwise(widths[1:]):
        layers += [nn.ReLU(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


def _cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


def _resnet(name: str, groups: int, classes: int) -> nn.Module:
    from torchvision.models import get_model

    return get_model(name, num_classes=classes, norm_layer=lambda c: nn.GroupNorm(groups, c))


WORKLOADS = {
    "tiny": Workload(lambda: _mlp(20, 50, 5), (64, 20), 5),
    "mlp": Workload(lambda: _mlp(784, 1024, 1024, 10), (256, 784), 10),
    "cnn": Workload(_cnn, (256, 1, 28, 28), 10),
    "resnet": Workload(lambda: _resnet("resnet18", 16, 10), (32, 3, 64, 64), 10),
    "resnet50": Workload(lambda: _resnet("resnet50", 32, 1000), (128, 3, 224, 224), 1000, True),
}
CPU_WORKLOADS = ("tiny", "mlp", "cnn", "resnet")
