"""The calls, on meta tensors, that a bf16 step of each benchmarked GPU model makes to the kernels.

A linear layer is listed with both routes, ghost and keep, whichever the planner gives it.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fastdp.kernels import alignment
from fastdp.kernels.geometry import ConvGeometry
from fastdp.kernels.triton.compile_cases import Call, meta

_HALF = torch.bfloat16
# For each stage: the side of its images and the width of its bottlenecks.
_RESNET_STAGES = ((56, 64), (28, 128), (14, 256), (7, 512))


def _rows(B: int, T: int, width: int) -> Tensor:
    """Returns meta rows with an odd width padded, as the engine passes them to every kernel."""
    return meta(_HALF, B, T, alignment.padded_width(width))[..., :width]


def _kept(grads: Tensor) -> Iterator[Call]:
    label = f"{list(grads.shape[1:])} in {'bf16' if grads.dtype == _HALF else 'fp32'}"
    yield "kept_norms", label, ([grads],)
    yield "kept_clipped_sums", label, ([grads], meta(torch.float, len(grads)), None)


def _linear(B: int, T: int, d: int, p: int) -> Iterator[Call]:
    a, g, label = [_rows(B, T, d)], [_rows(B, T, p)], f"T={T} d={d} p={p}"
    for bias in (True, False):
        yield "grouped_ghost_norms", label + " with a bias" * bias, (a, g, [bias])
    yield "grouped_clipped_sums", label, (a, g, meta(torch.float, B), None)
    for outs in (None, [meta(torch.float, p, d)]) if T > 1 else ():
        yield "grouped_formed", label, (a, g, meta(torch.float, B), outs)
    yield from _kept(meta(_HALF, B, p, d))
    yield from _kept(meta(torch.float, B, p))


def _residual_streams(d: int) -> list[tuple[torch.dtype, str]]:
    """Returns the residual stream's dtypes with labels: bf16, and fp32 as under autocast."""
    return [(_HALF, f"d={d}"), (torch.float, f"d={d} under autocast")]


def _row_norm(B: int, T: int, d: int, centred: bool) -> Iterator[Call]:
    kind = "LayerNorm" if centred else "RMSNorm"
    for dtype, label in _residual_streams(d):
        x = meta(dtype, B, T, d)
        yield "row_norm_backward", f"{kind} {label}", (x, x, meta(dtype, d), 1e-5, centred)


def _embedding(B: int, T: int, d: int, vocabulary: int) -> Iterator[Call]:
    ids, factors, rows = meta(torch.int64, B, T), meta(torch.float, B), meta(torch.float, B, T, d)
    for dtype, label in _residual_streams(d):
        yield "embedding_rows", label, (ids, meta(dtype, B, T, d), -1)
    yield "embedding_clipped_sum", f"d={d}", (ids, rows, vocabulary, -1, factors, None)


def _conv(B: int, side: int, channels: int, p: int, size: int, stride: int) -> Iterator[Call]:
    padding = size // 2 if size > stride else 0
    geometry = ConvGeometry((size,) * 2, (stride,) * 2, (padding,) * 2, (1, 1), 1)
    x = meta(_HALF, B, channels, side, side)
    g = meta(_HALF, B, p, *geometry.output_size(x.shape[2:]))
    label = f"{size}×{size}/{stride} {channels}→{p} at {side}×{side}"
    if channels == 3 and size == stride:
        # The gradient of a patch embedding comes from a transformer, with its channels last.
        g = g.contiguous(memory_format=torch.channels_last)
    # Small images take the ghost route and large ones the keep route. At 14×14 the widths decide.
    if (T := g.shape[2:].numel()) <= 14 * 14:
        yield "conv_rows", label, (x, g, geometry)
        yield from _linear(B, T, channels * geometry.taps, p)
    if T >= 14 * 14:
        yield "conv_kept_grads", label, (x, g, geometry)
        yield from _kept(meta(_HALF, B, p, size, size, channels).movedim(-1, 2))


def _group_norm(B: int, side: int, channels: int) -> Iterator[Call]:
    x, label = meta(_HALF, B, channels, side * side), f"group={channels // 32}×{side * side}"
    yield "group_norm_backward", label, (x, x, meta(_HALF, channels), 32, 1e-5)
    # Autocast gives it a convolution's bf16 output, and has it return fp32.
    args = (x, x.float(), meta(torch.float, channels), 32, 1e-5)
    yield "group_norm_backward", f"{label} under autocast", args


def _transformer(B: int, T: int, d: int, attention: Sequence[int]) -> Iterator[Call]:
    for inputs, outputs in (*((d, p) for p in attention), (d, d), (d, 4 * d), (4 * d, d)):
        yield from _linear(B, T, inputs, outputs)
    yield from _row_norm(B, T, d, centred=True)
    yield "clip_factors", f"B={B}", (meta(torch.float, 148, B), 1.0)
    yield "add_noise", "in fp32", ([meta(torch.float, d * d)], 1.0, 1.0, [0] * 8, 0, 0, 0.0)


def _language_model(B: int, T: int, d: int, vocabulary: int) -> Iterator[Call]:
    yield from _embedding(B, T, d, vocabulary)
    yield from _linear(B, T, d, vocabulary)
    ids, kept = meta(torch.int64, B, T), meta(_HALF, B, vocabulary, d)
    for dtype, label in _residual_streams(d):
        yield "tied_add_lookups", label, (ids, meta(dtype, B, T, d), kept)


def _gpt2(d: int, tokens: int) -> Iterator[Call]:
    for T in (128, 1024):
        yield from _transformer(tokens // T, T, d, [3 * d])
        for vocabulary in (50_257, 50_304):
            yield from _language_model(tokens // T, T, d, vocabulary)


def _roberta() -> Iterator[Call]:
    yield from _transformer(128, 128, 768, [768])
    yield from _embedding(128, 128, 768, 50_265)
    for p in (768, 2):
        yield from _linear(128, 1, 768, p)


def _vit() -> Iterator[Call]:
    yield from _conv(128, 224, 3, 768, 16, 16)
    yield from _transformer(128, 197, 768, [3 * 768])
    yield from _linear(128, 1, 768, 1000)


def _resnet50() -> Iterator[Call]:
    B, before, channels = 128, 56, 64
    yield from _conv(B, 224, 3, 64, 7, 2)
    yield from _group_norm(B, 112, 64)
    for side, width in _RESNET_STAGES:
        # A stage's first block takes the last stage's images. The others are all alike.
        for size, inputs in ((before, channels), (side, 4 * width)):
            yield from _conv(B, size, inputs, width, 1, 1)
            yield from _group_norm(B, size, width)
            yield from _conv(B, size, width, width, 3, size // side)
        yield from _conv(B, before, channels, 4 * width, 1, before // side)
        yield from _conv(B, side, width, 4 * width, 1, 1)
        yield from _group_norm(B, side, 4 * width)
        before, channels = side, 4 * width
    yield from _linear(B, 1, channels, 1000)


def _llama() -> Iterator[Call]:
    for B, T in ((8, 2048), (2, 8192)):
        yield from _transformer(B, T, 2048, [2048, 512])
        yield from _row_norm(B, T, 2048, centred=False)
        for vocabulary in (32_000, 128_256):
            yield from _language_model(B, T, 2048, vocabulary)


def _lora() -> Iterator[Call]:
    for B, T in ((8, 2048), (2, 8192)):
        for width in (512, 2048, 8192):
            yield from _linear(B, T, width, 16)
            yield from _linear(B, T, 16, width)


def calls() -> Iterator[Call]:
    """Yields every model's calls, with the model's name at the end of each label."""
    models = {
        "GPT-2 small": _gpt2(768, 65_536),
        "GPT-2 large": _gpt2(1280, 16_384),
        "RoBERTa": _roberta(),
        "ViT-B/16": _vit(),
        "ResNet-50": _resnet50(),
        "Llama 1B": _llama(),
        "LoRA": _lora(),
    }
    for model, own in models.items():
        yield from ((name, f"{label} ({model})", args) for name, label, args in own)
