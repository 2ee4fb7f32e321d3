"""Workloads whose rows are assigned to samples by the data, and one with derived weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import language_models
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdp.losses import causal_lm_loss

WIDTH, VOCABULARY = 256, 2048


class Losses(NamedTuple):
    each: Tensor  # `[B]`.
    owners: Tensor | None = None


class RaggedWorkload(NamedTuple):
    build: Callable[[], nn.Module]
    # Draws a batch from the generator, with its ownership, and runs the model on it.
    losses: Callable[[Any, torch.Generator], Losses]


def _like(model: nn.Module, tensor: Tensor) -> Tensor:
    parameter = next(model.parameters())
    return tensor.to(parameter) if tensor.is_floating_point() else tensor.to(parameter.device)


def _ids(model: nn.Module, generator: torch.Generator, *shape: int) -> Tensor:
    return _like(model, torch.randint(VOCABULARY, shape, generator=generator))


def _counts(generator: torch.Generator, rows: int, samples: int) -> Tensor:
    """Splits the rows at random, with at least one for each sample."""
    cuts = (torch.randperm(rows - 1, generator=generator)[: samples - 1] + 1).sort().values
    return F.pad(F.pad(cuts, (1, 0)), (0, 1), value=rows).diff()


def _decoder() -> nn.Module:
    return language_models.llama(2, WIDTH, VOCABULARY, 1024, mlp=688)


def _tokens(model: Any, generator: torch.Generator, shape: tuple[int, int]) -> Losses:
    ids = _ids(model, generator, *shape)
    return Losses(causal_lm_loss(model(ids), ids))


def _pairs(model: Any, generator: torch.Generator) -> Losses:
    chosen, rejected = _tokens(model, generator, (16, 64)).each.chunk(2)
    return Losses(-F.logsigmoid(rejected - chosen))


def _users(
    model: Any, generator: torch.Generator, rows: int, users: int, largest: int | None = None
) -> Losses:
    """With `largest`, one user has that many records and the others one each."""
    counts = _counts(generator, rows, users)
    if largest is not None:
        counts = torch.tensor([largest] + [1] * (users - 1))
    user = torch.repeat_interleave(counts)[torch.randperm(rows, generator=generator)]
    records = _tokens(model, generator, (rows, 32)).each
    return Losses(records.new_zeros(users).index_add(0, _like(model, user), records))


def _packed(
    model: Any, generator: torch.Generator, length: int = 1024, records: int = 16
) -> Losses:
    counts = _counts(generator, length, records)
    owners, ids = torch.repeat_interleave(counts), _ids(model, generator, 1, length)
    # Transformers masks attention between records where the positions start again.
    positions = torch.arange(length) - (counts.cumsum(0) - counts)[owners]
    logits = model.model(input_ids=ids, position_ids=_like(model, positions)[None]).logits[0]
    labels = ids[0].masked_fill(_like(model, positions == 0), -100).roll(-1)
    tokens = F.cross_entropy(logits, labels, reduction="none")
    return Losses(
        tokens.new_zeros(records).index_add(0, _like(model, owners), tokens), owners[None]
    )


class MessagePassing(nn.Module):
    def __init__(self, width: int = 128, layers: int = 3) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(16, width), nn.Linear(width, 10)
        self.messages = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.updates = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x: Tensor, edges: Tensor, graph: Tensor, graphs: int) -> Tensor:
        nodes = self.first(x)
        for message, update in zip(self.messages, self.updates, strict=True):
            sent = message(nodes).index_select(0, edges[0])
            nodes = F.relu(update(nodes) + torch.zeros_like(nodes).index_add(0, edges[1], sent) / 4)
        return self.last(nodes.new_zeros(graphs, nodes.shape[1]).index_add(0, graph, nodes) / 20)


def _graphs(model: Any, generator: torch.Generator, graphs: int = 128) -> Losses:
    counts = torch.randint(10, 31, (graphs,), generator=generator)
    graph = torch.repeat_interleave(counts)
    # Four edges lead to each node, from anywhere in its graph.
    targets = torch.arange(len(graph)).repeat_interleave(4)
    steps = torch.randint(1 << 20, targets.shape, generator=generator) % counts[graph[targets]]
    edges = torch.stack([(counts.cumsum(0) - counts)[graph[targets]] + steps, targets])
    x = torch.randn(len(graph), 16, generator=generator)
    labels = torch.randint(10, (graphs,), generator=generator)
    logits = model(*(_like(model, tensor) for tensor in (x, edges, graph)), graphs)
    return Losses(F.cross_entropy(logits, _like(model, labels), reduction="none"))


class StandardisedConv(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        variance, mean = torch.var_mean(self.weight, (1, 2, 3), correction=0, keepdim=True)
        weight = (self.weight - mean) * (variance * self.weight[0].numel() + 1e-4).rsqrt()
        return F.conv2d(input, weight, None, self.stride, self.padding)


def _standardised() -> nn.Module:
    widths = [16, *[64] * 4, *[128] * 4, *[256] * 4]
    layers: list[nn.Module] = []
    for before, width in zip([3, *widths], widths, strict=False):
        stride = 2 if width == 2 * before else 1
        layers += [StandardisedConv(before, width, 3, stride, 1, bias=False)]
        layers += [nn.GroupNorm(16, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


def _images(model: Any, generator: torch.Generator) -> Losses:
    x = _like(model, torch.randn(16, 3, 32, 32, generator=generator))
    labels = _like(model, torch.randint(10, (16,), generator=generator))
    return Losses(F.cross_entropy(model(x), labels, reduction="none"))


RAGGED_WORKLOADS = {
    "pairs": RaggedWorkload(_decoder, _pairs),
    "users": RaggedWorkload(_decoder, functools.partial(_users, rows=32, users=8)),
    "packed": RaggedWorkload(_decoder, _packed),
    "experts": RaggedWorkload(
        functools.partial(language_models.mixture, 2, WIDTH, VOCABULARY, 64, 64, 4),
        functools.partial(_tokens, shape=(16, 64)),
    ),
    "graphs": RaggedWorkload(MessagePassing, _graphs),
    "standardised": RaggedWorkload(_standardised, _images),
}
SCALED_USERS = {
    "users_tenfold": RaggedWorkload(_decoder, functools.partial(_users, rows=320, users=80)),
    "users_skewed": RaggedWorkload(
        _decoder, functools.partial(_users, rows=131, users=32, largest=100)
    ),
}
