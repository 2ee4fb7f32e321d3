"""A seeded generator of random programs, each trained for a few steps against the loop.

A program is a model whose graph, B and T change from step to step. To run many:

    python -m tests.engine.rows.programs FIRST_SEED COUNT
"""

import collections
import functools
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastdp
from tests.engine.rows.oracle import probing_proofs
from tests.truth import TOLERANCE, Loop, assert_sums, loop_over_losses, randomised

WIDTH, STEPS = 4, 4


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Swapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.transpose(0, 1).clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.transpose(0, 1)


def masked_apart(h):
    """Returns `h [B,T,d]` as it is, by way of a mask that no rule sees through."""
    return torch.where(torch.eye(len(h), dtype=torch.bool)[..., None, None], h, 0).sum(1)


# A layer takes the model, its generator and rows `[..., WIDTH]`, and treats each row apart.
LAYERS = [
    lambda m, r, x: r.choice(m.linears)(x).tanh(),
    lambda m, r, x: r.choice(m.linears)(x) + x,
    lambda m, r, x: m.norm(x),
    lambda m, r, x: x * m.scale + m.shift.sin(),
    lambda m, r, x: x + m.gate * r.choice(m.linears)(x),
    lambda m, r, x: F.linear(x, m.table.weight[:WIDTH]).sin(),
    lambda m, r, x: F.linear(x, m.table.weight)[..., 1 : WIDTH + 1].softmax(-1),
    lambda m, r, x: F.linear(x, m.scale[:, None] * F.normalize(m.loose, dim=1)),
    lambda m, r, x: x @ (m.loose * m.loose.detach().sign()),
    lambda m, r, x: torch.cat(m.linears[0](x).chunk(2, -1)[::-1], -1),
    lambda m, r, x: Doubled.apply(m.linears[1](x)).sin(),
]


def layer(m, r, x):
    return r.choice(LAYERS)(m, r, x)


def shuffled(r, count):
    return torch.tensor(r.sample(range(count), count), dtype=torch.int64)


def cuts(r, count):
    points = sorted(r.randint(0, count) for _ in range(r.randint(1, 3)))
    return [stop - start for start, stop in zip([0, *points], [*points, count], strict=True)]


# A wrapper lays `h [B,T,WIDTH]` out in another way, applies `f` row by row, and lays it back.
def time_major(r, f, h):
    return f(h.transpose(0, 1)).permute(1, 0, 2)


def folded(r, f, h):
    return f(h.reshape(-1, WIDTH)).view(h.shape)


def folded_time_major(r, f, h):
    rows = h.transpose(0, 1)
    return f(rows.flatten(0, 1)).view(rows.shape).transpose(0, 1)


def refolded(r, f, h):
    return f(h.reshape(h.shape[1], h.shape[0], WIDTH)).reshape(h.shape)


def two_views(r, f, h):
    one, other = f(torch.cat([h, h.cos()])).chunk(2)
    return one * other


def stacked(r, f, h):
    axis = r.randint(0, 2)
    return sum(f(torch.stack([h, h.cos()], axis)).unbind(axis))


def repeated(r, f, h):
    if r.random() < 0.5:
        return f(h.repeat(2, 1, 1)).view(2, *h.shape).mean(0)
    return f(h.repeat_interleave(2, 0))[::2]


def in_pieces(r, f, h):
    axis = r.randint(0, 1)
    return torch.cat([f(piece) for piece in h.split(cuts(r, h.shape[axis]), axis)], axis)


def sliced(r, f, h):
    rows = h.flatten(0, 1)
    cut = r.randint(0, len(rows))
    return torch.cat([f(rows[:cut]), rows[cut - len(rows) :][: len(rows) - cut]]).view(h.shape)


def one_by_one(r, f, h):
    return torch.stack([f(h[i]) for i in range(len(h))])


def permuted(r, f, h):
    rows, order = h.flatten(0, 1), shuffled(r, h.shape[0] * h.shape[1])
    spread = order[:, None].expand(-1, WIDTH)
    moved = f(r.choice([rows[order], rows.index_select(0, order), rows.gather(0, spread)]))
    empty = torch.zeros_like(moved)
    ways = [
        lambda: moved[order.argsort()],
        lambda: empty.index_copy(0, order, moved),
        lambda: empty.index_put((order,), moved),
        lambda: empty.scatter_add(0, spread, moved),
    ]
    return r.choice(ways)().view(h.shape)


def routed(r, f, h):
    rows = h.flatten(0, 1)
    choices, output = torch.tensor([r.randrange(3) for _ in rows]), torch.zeros_like(rows)
    for expert in range(3):
        (tokens,) = (choices == expert).nonzero(as_tuple=True)
        output = output.index_add(0, tokens, f(rows[tokens]))
    return output.view(h.shape)


def masked(r, f, h):
    mask = torch.tensor([[r.random() < 0.6 for _ in sample] for sample in h])
    output = h.clone()
    output[mask] = f(h[mask])
    return output


def shifted(r, f, h):
    shift = r.randint(-2, 2)
    return f(h.flip(0).roll(shift, 0)).roll(-shift, 0).flip(0)


def padded(r, f, h):
    return f(F.pad(h, (0, 0, 1, 0, 2, 1)))[2:-1, 1:]


def assigned(r, f, h):
    output = h * 1
    output[:, -1:] = f(h[:, -1:])
    return output


def one_hot(r, f, h):
    # Only the values of the mask keep the samples apart, which no rule sees.
    chosen = F.one_hot(shuffled(r, len(h))).bool()[..., None, None]
    rows = f(torch.where(chosen, h, 0).sum(1))
    return torch.where(chosen, rows[:, None], 0).sum(0)


def swapped(r, f, h):
    return f(Swapped.apply(h)).transpose(0, 1)


WRAPPERS = [
    *(time_major, folded, folded_time_major, refolded, two_views, stacked, repeated, in_pieces),
    *(sliced, one_by_one, permuted, routed, masked, shifted, padded, assigned, one_hot, swapped),
    lambda r, f, h: f(h),
]
# These mix the rows of a sample.
SEQUENCE_BLOCKS = [
    lambda m, h: h.cumsum(1) / 2,
    lambda m, h: h + h.mean(1, keepdim=True),
    lambda m, h: (h @ h.mT).softmax(-1) @ m.linears[2](h),
    lambda m, h: F.scaled_dot_product_attention(*[m.linears[2](h)[:, None]] * 3)[:, 0],
    lambda m, h: m.conv(h.mT).mT,
    lambda m, h: h + m.positions[: h.shape[1]],
    lambda m, h: torch.cat([m.shift.expand(len(h), 1, WIDTH), h], 1)[:, :-1] + h,
    lambda m, h: h.sort(1).values,
]
# These mix samples.
MIXERS = [
    lambda r, h: h - h.mean(0),
    lambda r, h: h + h.roll(1, 0),
    lambda r, h: h * h[(torch.arange(len(h)) + 1) % len(h)],
    lambda r, h: h + h.cumsum(0),
    lambda r, h: h + h.softmax(0),
    lambda r, h: torch.cat([h[:-1], h[-1:] + 1e-4 * h[:1]]),
    lambda r, h: h + (h.flatten(1) @ h.flatten(1).T).tanh().mm(h.flatten(1)).view(h.shape),
    lambda r, h: h.index_add(0, torch.tensor([0]), h[-1:]),
    lambda r, h: h + h.flatten(0, 1).roll(1, 0).view(h.shape),
    lambda r, h: h + Doubled.apply(h.flip(0)).roll(len(h) % 2, 0),
]


class Program(nn.Module):
    """The generator that `forward` is given decides its graph."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(7, WIDTH), nn.LayerNorm(WIDTH)
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.scale, self.shift = (nn.Parameter(torch.ones(WIDTH)) for _ in range(2))
        self.loose, self.positions = (nn.Parameter(torch.randn(n, WIDTH)) for n in (WIDTH, 9))
        randomised(self).gate = nn.Parameter(torch.zeros(1))

    def block(self, h, seed):
        r = random.Random(seed)
        if r.random() < 0.25:
            return r.choice(SEQUENCE_BLOCKS)(self, h)
        return r.choice(WRAPPERS)(r, lambda rows: layer(self, r, rows), h)

    def forward(self, x, ids, seed, mixes=False):
        r = random.Random(seed)
        # Every step uses a loose parameter, or the clipper would stop watching for them.
        h = (x + self.table(ids)) * self.scale
        blocks = r.randint(1, 4)
        mixing_at = r.randrange(blocks)
        for number in range(blocks):
            if mixes and number == mixing_at:
                h = random.Random(seed).choice(MIXERS)(r, h)
            if r.random() < 0.15:
                h = checkpoint(self.block, h, r.random(), use_reentrant=False)
            else:
                h = self.block(h, r.random())
        return h


def by_user(r, each, users):
    """Adds up the records' losses `each`, whose users are in order."""
    counts = torch.bincount(users).tolist()
    ways = [
        lambda: each.new_zeros(len(counts)).index_add(0, users, each),
        lambda: each.new_zeros(len(counts)).scatter_add(0, users, each),
        lambda: torch.stack([part.sum() for part in each.split(counts)]),
        lambda: torch.stack([each[users == user].sum() for user in range(len(counts))]),
        lambda: torch.segment_reduce(each, "sum", lengths=torch.tensor(counts)),
    ]
    return r.choice(ways)()


def losses_of(model, x, ids, users, seed, mixes=False):
    h = model(x, ids, seed, mixes)
    each = (h + torch.arange(WIDTH)).sin().sum((1, 2))
    return each if users is None else by_user(random.Random(seed), each, users)


def without(truth, sample):
    """The same loop, had that sample no gradient."""
    others = (torch.arange(len(truth.norms)) != sample).double()
    grads = {
        name: (grad.movedim(0, -1) * others).movedim(-1, 0) for name, grad in truth.grads.items()
    }
    return Loop(grads, truth.norms * others)


def run(seed):
    """Runs one program. Returns counts of its steps, by how they went."""
    r, counts = random.Random(seed), collections.Counter()
    torch.manual_seed(seed)
    model = Program().double()
    clipper = fastdp.Clipper(model, 1.0, schedule=r.choice(["one_pass", "one_pass", "two_pass"]))
    graphs = [r.random(), r.random()]
    for _ in range(STEPS):
        # Often B = T, or B = WIDTH, or both.
        records = r.choice([1, 2, 3, WIDTH, WIDTH, 6])
        length, graph = r.choice([1, 2, 5, WIDTH, records]), r.choice(graphs)
        x, ids = torch.randn(records, length, WIDTH).double(), torch.randint(7, (records, length))
        users = None
        if r.random() < 0.35:
            users = torch.tensor([0, *(r.random() < 0.6 for _ in range(records - 1))]).cumsum(0)
        truth = loop_over_losses(
            model, functools.partial(losses_of, x=x, ids=ids, users=users, seed=graph)
        )
        if users is None and records > 1 and r.random() < 0.5:
            model.zero_grad()
            try:
                clipper.backward(losses_of(model, x, ids, None, graph, mixes=True))
            except fastdp.FastDPError as error:
                assert "mixes samples" in str(error)
                assert all(parameter.grad is None for parameter in model.parameters())
                counts["mixing refused"] += 1
            else:
                raise AssertionError("mixing was accepted")
        if r.random() < 0.2:
            record = r.randrange(records)
            x[record, r.randrange(length)] = torch.nan
            truth = without(truth, record if users is None else users[record])
            counts["with NaN"] += 1
        bound = clipper.max_grad_norm = truth.middle_bound or 1.0
        model.zero_grad()
        clipper.backward(losses_of(model, x, ids, users, graph))
        assert_sums(model, truth, bound, 100 * TOLERANCE[torch.float64])
        known = {entry.layout for entry in clipper.plan}
        counts[next(one for one in ("probed", "assumed", "proved") if one in known)] += 1
        if r.random() < 0.3:
            model.gate.data.fill_(r.choice([0.0, 0.5]))
    return counts


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    total, failed = collections.Counter(), []
    with probing_proofs():
        for seed in range(first, first + count):
            try:
                total += run(seed)
            except Exception as error:
                print(f"seed {seed}: {type(error).__name__}: {str(error)[:150]}")
                failed.append(seed)
    print(f"{count} programs, {len(failed)} failed. Steps: {dict(total)}")
    sys.exit(bool(failed))
