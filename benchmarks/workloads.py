"""The models and batches of the whole-step benchmark."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import language_models
import torch
from torch import Tensor, nn

CHECKED_LAYERS = 4


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    classes: int
    # A mixed-precision workload runs under bf16 autocast with AdamW; the others in fp32 with SGD.
    mixed_precision: bool = False
    # If not zero, the inputs are ids. With as many classes, each token has a label.
    vocabulary: int = 0
    # Builds the model that is checked in place of a deep one: the same layers, but fewer of them.
    build_shallow: Callable[[], nn.Module] | None = None

    def model(self, device: str) -> nn.Module:
        torch.manual_seed(0)
        # A billion parameters take many seconds to initialise on the host.
        with torch.device(device):
            return self.build()

    def shallow(self) -> "Workload":
        return self._replace(build=self.build_shallow or self.build)

    def batch(self, device: str) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(1)
        if self.vocabulary:
            inputs = torch.randint(self.vocabulary, self.input_shape, generator=generator)
        else:
            inputs = torch.randn(self.input_shape, generator=generator)
        shape = self.input_shape if self.classes == self.vocabulary else self.input_shape[:1]
        labels = torch.randint(self.classes, shape, generator=generator)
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


def _vit(layers: int, width: int, image: int, classes: int) -> nn.Module:
    from torchvision.models import VisionTransformer

    model = VisionTransformer(image, 16, layers, width // 64, width, 4 * width, num_classes=classes)
    # It starts at zero, which would leave every other layer without a gradient to check.
    nn.init.normal_(model.heads.head.weight, std=0.02)
    return model


def _text(
    build: Callable[..., nn.Module],
    layers: int,
    width: int,
    vocabulary: int,
    batch: tuple[int, int],
    mixed_precision: bool = False,
    **options: int,
) -> Workload:
    classes = 2 if build is language_models.bert else vocabulary
    deep, shallow = (
        functools.partial(build, count, width, vocabulary, batch[1], **options)
        for count in (layers, min(layers, CHECKED_LAYERS))
    )
    return Workload(deep, batch, classes, mixed_precision, vocabulary, shallow)


_bert, _gpt2, _llama = language_models.bert, language_models.gpt2, language_models.llama
CPU_WORKLOADS = {
    "tiny": Workload(lambda: _mlp(20, 50, 5), (64, 20), 5),
    "mlp": Workload(lambda: _mlp(784, 1024, 1024, 10), (256, 784), 10),
    "cnn": Workload(_cnn, (256, 1, 28, 28), 10),
    "resnet": Workload(lambda: _resnet("resnet18", 16, 10), (32, 3, 64, 64), 10),
    "bert": _text(_bert, 4, 512, 30522, (16, 64)),
    "gpt_short": _text(_gpt2, 4, 512, 8192, (8, 128)),
    "gpt_long": _text(_gpt2, 4, 256, 8192, (4, 1024)),
    "lora": _text(_llama, 4, 512, 8192, (4, 256), mlp=1376, lora_rank=16),
}
GPU_WORKLOADS = {
    "resnet50": Workload(lambda: _resnet("resnet50", 32, 1000), (128, 3, 224, 224), 1000, True),
    "vit": Workload(lambda: _vit(12, 768, 224, 1000), (128, 3, 224, 224), 1000, True),
    "bert_base": _text(_bert, 12, 768, 50265, (128, 128), True),
    "gpt2_128": _text(_gpt2, 12, 768, 50257, (256, 128), True, tied=True),
    "gpt2_1024": _text(_gpt2, 12, 768, 50257, (32, 1024), True, tied=True),
    "gpt2_128_padded": _text(_gpt2, 12, 768, 50304, (256, 128), True, tied=True),
    "gpt2_1024_padded": _text(_gpt2, 12, 768, 50304, (32, 1024), True, tied=True),
    "gpt2_large": _text(_gpt2, 36, 1280, 50257, (8, 1024), True, tied=True),
    "gpt2_large_128": _text(_gpt2, 36, 1280, 50257, (64, 128), True, tied=True),
    "llama_1b": _text(_llama, 16, 2048, 32000, (4, 2048), True, mlp=8192),
    "llama_1b_8192": _text(_llama, 16, 2048, 32000, (2, 8192), True, mlp=8192),
    "llama_1b_lora": _text(_llama, 16, 2048, 32000, (4, 2048), True, mlp=8192, lora_rank=16),
    "llama_1b_lora_8192": _text(_llama, 16, 2048, 32000, (2, 8192), True, mlp=8192, lora_rank=16),
}
# The GPU's transformers, small enough to rehearse on a CPU.
TOYS = {
    "toy_vit": Workload(lambda: _vit(1, 128, 32, 10), (4, 3, 32, 32), 10, True),
    "toy_bert": _text(_bert, 1, 128, 101, (4, 16), True),
    "toy_gpt2": _text(_gpt2, 1, 128, 101, (4, 16), True, tied=True),
    "toy_llama": _text(_llama, 1, 128, 96, (2, 16), True, mlp=256),
    "toy_llama_lora": _text(_llama, 1, 128, 96, (4, 16), True, mlp=256, lora_rank=4),
}
SCALED = {
    "small_gpt": _text(_gpt2, 2, 256, 2048, (4, 64), tied=True),
    "small_gpt_batch": _text(_gpt2, 2, 256, 2048, (40, 64), tied=True),
    "small_gpt_length": _text(_gpt2, 2, 256, 2048, (4, 640), tied=True),
    "small_gpt_vocabulary": _text(_gpt2, 2, 256, 20480, (4, 64), tied=True),
}
WORKLOADS = {
    **CPU_WORKLOADS,
    **GPU_WORKLOADS,
    **TOYS,
    **SCALED,
    "lora_checkpointed": _text(
        _llama, 4, 512, 8192, (4, 256), mlp=1376, lora_rank=16, checkpointed=True
    ),
    "gpt2_small": _text(_gpt2, 12, 768, 50257, (8, 512), tied=True),
}
