"""The models whose steps are counted. Each maps a batch to logits, with classes on the last axis.

The transformers are stand-ins: plain layers with the shapes of the real ones, for meta tensors.
They leave out dropout and rotary positions, and have a LayerNorm without bias for each RMSNorm,
since torch runs that as one kernel on meta tensors too.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD = 64


class Adapted(nn.Module):
    """A frozen linear layer with LoRA."""

    def __init__(self, d: int, p: int, rank: int = 16) -> None:
        super().__init__()
        self.base = nn.Linear(d, p, bias=False).requires_grad_(False)
        self.lora = nn.Sequential(nn.Linear(d, rank, bias=False), nn.Linear(rank, p, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.lora(x)


class Block(nn.Module):
    """`projections` are the widths of one fused, or three separate, attention inputs."""

    def __init__(
        self,
        width: int,
        projections: tuple[int, ...],
        causal: bool,
        gated: bool = False,
        linear: Callable[[int, int], nn.Module] = nn.Linear,
    ) -> None:
        super().__init__()
        self.causal = causal
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=not gated) for _ in range(2))
        self.qkv = nn.ModuleList(linear(width, outputs) for outputs in projections)
        self.mix = linear(width, width)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)
        self.gate = linear(width, 4 * width) if gated else None

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norms[0](x)
        parts = [projection(normed) for projection in self.qkv]
        parts = parts if len(parts) == 3 else list(parts[0].chunk(3, -1))
        heads = [part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts]
        attended = torch.ops.aten._scaled_dot_product_flash_attention(*heads, 0.0, self.causal)[0]
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        hidden = F.gelu(self.up(normed))
        return x + self.down(hidden if self.gate is None else hidden * self.gate(normed))


class Transformer(nn.Module):
    """With `classes` it classifies its first token; without, its output layer is tied."""

    def __init__(
        self,
        tokens: nn.Embedding | nn.Conv2d,
        blocks: list[Block],
        positions: int = 0,
        classes: int = 0,
    ) -> None:
        super().__init__()
        patched = isinstance(tokens, nn.Conv2d)
        width = tokens.weight.shape[0 if patched else 1]
        self.tokens, self.blocks, self.norm = tokens, nn.Sequential(*blocks), nn.LayerNorm(width)
        self.positions = nn.Embedding(positions, width) if positions else None
        self.classes = classes
        self.head = nn.Linear(width, classes or len(tokens.weight), bias=classes > 0)
        if not classes:
            self.head.weight = tokens.weight

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.tokens(inputs)
        if x.dim() == 4:
            # Room for the class token.
            x = F.pad(x.flatten(2).mT, (0, 0, 1, 0))
        if self.positions is not None:
            x = x + self.positions(torch.arange(x.shape[1], device=x.device).expand(x.shape[:2]))
        x = self.norm(self.blocks(x))
        return self.head(x[:, 0] if self.classes else x)


def gpt2(width: int, depth: int) -> nn.Module:
    blocks = [Block(width, (3 * width,), causal=True) for _ in range(depth)]
    return Transformer(nn.Embedding(50_257, width), blocks, positions=1024)


def roberta() -> nn.Module:
    blocks = [Block(768, (768,) * 3, causal=False) for _ in range(12)]
    return Transformer(nn.Embedding(50_265, 768), blocks, positions=514, classes=2)


def vit() -> nn.Module:
    blocks = [Block(768, (3 * 768,), causal=False) for _ in range(12)]
    return Transformer(nn.Conv2d(3, 768, 16, 16), blocks, positions=197, classes=1000)


def llama(lora: bool) -> nn.Module:
    """16 layers of width 2,048, eight key heads, and a tied vocabulary of 128,256."""
    linear = Adapted if lora else lambda d, p: nn.Linear(d, p, bias=False)
    blocks = [Block(2048, (2048, 512, 512), True, gated=True, linear=linear) for _ in range(16)]
    model = Transformer(nn.Embedding(128_256, 2048), blocks)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not lora or ".lora." in name)
    return model


def resnet50() -> nn.Module:
    from torchvision import models

    return models.resnet50(norm_layer=lambda channels: nn.GroupNorm(32, channels))


class Shaped(NamedTuple):
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]


_IMAGES = (128, 3, 224, 224)
# The batch hardly moves the ratio of arithmetic. The language models' batches are assumed.
MODELS = {
    "gpt2-small-128": Shaped(lambda: gpt2(768, 12), (512, 128)),
    "gpt2-small-1024": Shaped(lambda: gpt2(768, 12), (64, 1024)),
    "gpt2-large-128": Shaped(lambda: gpt2(1280, 36), (128, 128)),
    "gpt2-large-1024": Shaped(lambda: gpt2(1280, 36), (16, 1024)),
    "roberta-base": Shaped(roberta, (128, 128)),
    "vit-b16": Shaped(vit, _IMAGES),
    "resnet50": Shaped(resnet50, _IMAGES),
    "llama-1b-2048": Shaped(lambda: llama(lora=False), (8, 2048)),
    "llama-1b-8192": Shaped(lambda: llama(lora=False), (2, 8192)),
    "llama-1b-lora-2048": Shaped(lambda: llama(lora=True), (8, 2048)),
    "llama-1b-lora-8192": Shaped(lambda: llama(lora=True), (2, 8192)),
}
