"""Each rule against autograd itself: an element gets a gradient from its owner alone."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from fastdp._engine import graph
from fastdp._engine.rows import ownership
from fastdp._engine.rows.ownership import NOBODY, SHARED, UNPROVED, Owners
from fastdp._engine.rows.proof import Proof
from fastdp._torch_compat import nodes
from fastdp._torch_compat.node_families import FAMILIES, Family, family_of

aten, SAMPLES = torch.ops.aten, 2
INDEX, SHUFFLED = torch.tensor([3, 0, 0, 2]), torch.tensor([2, 0, 3, 1])
SPREAD = torch.randint(4, (4, 4, 4), generator=torch.Generator().manual_seed(0))
MASK = SPREAD[0] > 1

UNARY = """abs acos asin asinh atan atanh ceil celu cos cosh digamma elu erf erfc erfinv exp exp2
    expm1 floor gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu lgamma log log10 log1p
    log2 log_sigmoid logit mish nan_to_num neg reciprocal relu round rsqrt sgn sigmoid sign silu sin
    sinh softplus softshrink sqrt tan tanh tril triu alias clone squeeze"""
BINARY = """add atan2 clamp_max clamp_min div fmax fmin fmod hypot logaddexp maximum minimum mul pow
    remainder rsub sub xlogy"""
LOSSES = "binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss"
REDUCTIONS = "amax amin logsumexp mean nansum prod std sum var"
ALONG = "cumprod cumsum log_softmax logcumsumexp softmax"


def each_axis(name, call):
    return {f"{name} {axis}": lambda x, y, axis=axis: call(x, y, axis) for axis in (0, 1, -1)}


def of(names, call):
    return {name: lambda x, y, name=name: call(name, x, y) for name in names.split()}


def assigned(x, y, index, values):
    x = x.clone()
    x[index] = values(y)
    return x


# Each is given two tensors `[4,4,4]`, so that no rule can tell the axes apart by their sizes.
CALLS = {
    **of(UNARY, lambda name, x, y: getattr(aten, name)(x)),
    **of(BINARY, lambda name, x, y: getattr(aten, name)(x, y[:, :1])),
    **of(LOSSES, lambda name, x, y: getattr(F, name)(x, y, reduction="none")),
    "view": lambda x, y: x.view(2, 32),
    "views": lambda x, y: aten._reshape_alias(aten._unsafe_view(x, [8, 8]), [64], [1])[None],
    "cast": lambda x, y: x.float(),
    "dropout": lambda x, y: torch.native_dropout(x, 0.1, True)[0],
    "threshold": lambda x, y: F.threshold(x, 0.2, 0) + y.clone().zero_(),
    "ternary": lambda x, y: (
        x.addcmul(y, y[0]).addcdiv(y, x[:, :1]).lerp(y, x[0, 0]).clamp(x, y + 9)
    ),
    "copy": lambda x, y: x.clone().copy_(y[0]) + x.clone().fill_(y[0, 0, 0]),
    "expand": lambda x, y: x[:, :1].expand(2, 4, 4, 4),
    "where": lambda x, y: torch.where(MASK, x[..., :1], y).masked_fill(MASK, 0),
    "prelu": lambda x, y: F.prelu(x - 0.5, y[0, 0]),
    "soft margin": lambda x, y: F.soft_margin_loss(x, y.detach(), reduction="none"),
    "t": lambda x, y: x.view(8, 8).t(),
    "transpose": lambda x, y: x.transpose(0, -1),
    "permute": lambda x, y: x.permute(1, -1, 0),
    **{
        label: call
        for name in REDUCTIONS.split() + ALONG.split()
        for label, call in each_axis(
            name, lambda x, y, a, name=name: getattr(torch, name)(x, a)
        ).items()
    },
    **each_axis("max", lambda x, y, a: x.max(a).values + y.min(a, True).values.squeeze(a)),
    **each_axis("median", lambda x, y, a: x.median(a).values),
    **each_axis("norm", lambda x, y, a: x.norm(dim=a, keepdim=True)),
    **each_axis("moments", lambda x, y, a: sum(torch.var_mean(x, a)) + sum(torch.std_mean(y, a))),
    **each_axis("extrema", lambda x, y, a: x.cummax(a).values + y.cummin(a).values),
    **each_axis("glu", lambda x, y, a: F.glu(x, a)),
    **each_axis("safe softmax", lambda x, y, a: aten._safe_softmax(x, a)),
    "two reduced": lambda x, y: x.sum((0, -1)),
    "all reduced": lambda x, y: x.sum(None, keepdim=True) * y,
    "mm": lambda x, y: x.view(8, 8).mm(y.view(8, 8)),
    "addmm": lambda x, y: y.view(8, 8)[0].addmm(x.view(8, 8), y.view(8, 8)),
    "bmm": lambda x, y: x.bmm(y),
    "baddbmm": lambda x, y: x[0].baddbmm(x, y),
    "mv": lambda x, y: x[0].mv(y[0, 0]),
    "conv": lambda x, y: F.conv1d(x, y[..., :3], padding=1),
    "grid": lambda x, y: F.grid_sample(x[:, None], y.view(4, 4, 2, 2), align_corners=False),
    "grouped": lambda x, y: F.grouped_mm(
        x.float().view(16, 4), y.float(), offs=torch.tensor([2, 8, 9, 16], dtype=torch.int32)
    ),
    "grouped columns": lambda x, y: F.grouped_mm(
        x.float().view(4, 16), y.float().view(16, 4), offs=torch.tensor([4, 8, 12, 16]).int()
    ),
    "group norm": lambda x, y: F.group_norm(x, 2, y[0, 0], y[0, 1]),
    "nll": lambda x, y: F.nll_loss(x[0], INDEX, reduction="none"),
    "nll 2d": lambda x, y: F.nll_loss(x, SPREAD[0], reduction="none"),
    **{
        f"{mode} {axes}": lambda x, y, mode=mode, axes=axes: F.pad(x, (1, -1) * axes, mode)
        for mode, axes in itertools.product(("reflect", "replicate"), (1, 2))
    },
    **{
        f"{mode} {len(shape)}": lambda x, y, mode=mode, shape=shape: F.interpolate(
            x.view(shape), scale_factor=1.5, mode=mode
        )
        for shape, modes in {
            (4, 4, 4): "nearest linear",
            (4, 2, 2, 4): "nearest nearest-exact bilinear bicubic",
            (2, 2, 2, 2, 4): "nearest trilinear",
        }.items()
        for mode in modes.split()
    },
    **of("avg_pool2d max_pool2d", lambda name, x, y: getattr(F, name)(x, 3, 1, 1)),
    **of("avg_pool3d max_pool3d", lambda name, x, y: getattr(F, name)(x.view(2, 2, 4, 4), 2, 1)),
    **of("adaptive_avg_pool2d adaptive_max_pool2d", lambda name, x, y: getattr(F, name)(x, 2)),
    "adaptive 3d": lambda x, y: F.adaptive_avg_pool3d(x.view(2, 2, 4, 4), 2),
    **of(
        "pixel_shuffle pixel_unshuffle", lambda name, x, y: getattr(F, name)(x.view(4, 4, 2, 2), 2)
    ),
    "layer norm": lambda x, y: F.layer_norm(x, [4], y[0, 0]),
    "layer norm of two": lambda x, y: F.layer_norm(x, [4, 4]),
    "batch norm": lambda x, y: F.batch_norm(x, None, None, y[0, 0], training=True),
    "frozen batch norm": lambda x, y: F.batch_norm(x, *y.detach()[0, :2]),
    "instance norm": lambda x, y: F.instance_norm(x),
    "attention": lambda x, y: F.scaled_dot_product_attention(
        *(z.view(2, 2, 4, 4) for z in (x, y, x * y))
    ),
    "shared keys": lambda x, y: F.scaled_dot_product_attention(
        x.view(2, 4, 2, 4), *[y.view(2, 2, 4, 4)] * 2, enable_gqa=True
    ),
    "slices": lambda x, y: x[1:3, -3::2, :-2] + y[::2, 2:, -2:],
    **each_axis("select", lambda x, y, a: x.select(a, -1) + y.select(a, 1)),
    **each_axis("split", lambda x, y, a: x.split(2, a)[1] + y.unsafe_split(2, a)[0]),
    **each_axis("sizes", lambda x, y, a: torch.cat(x.split([1, 0, 3], a)[::-1], a)),
    **each_axis("unbind", lambda x, y, a: torch.stack(x.unbind(a)[::-1], 1)),
    **each_axis(
        "cat",
        lambda x, y, a: torch.cat(
            [x.detach().narrow(a, 0, 1), x, y.detach(), y, y.detach().narrow(a, 0, 3)], a
        ),
    ),
    **each_axis("flip", lambda x, y, a: x.flip(a)),
    **each_axis("roll", lambda x, y, a: x.roll(-1, a)),
    "flat roll": lambda x, y: x.roll(5),
    "pad": lambda x, y: F.pad(x, (1, -1, -2, 0, 1, 3)),
    "repeat": lambda x, y: x.repeat(2, 2, 1, 3),
    "index": lambda x, y: x[INDEX - 4] + y[:, INDEX],
    "two indices": lambda x, y: x[INDEX, SHUFFLED] + y[:, INDEX, SHUFFLED],
    "indices apart": lambda x, y: x[INDEX[:, None], :, SHUFFLED],
    "mask": lambda x, y: x[MASK][:4] + y[:, MASK][:, :4],
    "put": lambda x, y: assigned(x, y, SHUFFLED, lambda y: y),
    "put apart": lambda x, y: assigned(x, y, (SHUFFLED, slice(None), INDEX), lambda y: y[0]),
    "put by mask": lambda x, y: assigned(x, y, MASK, lambda y: y.view(16, 4)[: MASK.sum()]),
    "put one row": lambda x, y: aten._index_put_impl_(x.clone(), [MASK], y[0, 0]),
    **each_axis("index select", lambda x, y, a: x.index_select(a, INDEX)),
    **each_axis("index add", lambda x, y, a: x.index_add(a, INDEX, y).index_copy(a, SHUFFLED, x)),
    **each_axis("index reduce", lambda x, y, a: x.index_reduce(a, INDEX, y, "mean")),
    **each_axis("gather", lambda x, y, a: x.gather(a, SPREAD)),
    **each_axis("gather less", lambda x, y, a: x.gather(a, SPREAD[:2, :2, :2])),
    **each_axis("sort", lambda x, y, a: x.sort(a).values.narrow(a, 0, 2) + y.topk(2, a).values),
    **each_axis("scatter", lambda x, y, a: x.scatter_add(a, SPREAD, y).scatter(a, SPREAD, 1.0)),
    **each_axis(
        "scatter rows", lambda x, y, a: x.scatter_reduce(a, INDEX.expand(4, 4, 4), y, "amax")
    ),
    "strided": lambda x, y: x.as_strided((4, 4), (1, 16), 4),
    # These have no rule.
    "in place on a view": lambda x, y: assigned(x, y, (slice(None), 0), lambda y: y[1]),
    "diagonal": lambda x, y: x.diagonal(0, 1, 2) + y.diagonal(0, 0, 1),
    "masked scatter": lambda x, y: x.masked_scatter(MASK[..., None], y),
    "fft": lambda x, y: torch.fft.fft(x, dim=1).abs(),
}


def states_behind(output, owners, leaves):
    """Carries `owners` of the output to the leaves."""
    survey = graph.survey(output)
    proof = Proof(SimpleNamespace(samples=SAMPLES, survey=survey, terms=list), None, ())
    proof._carry(survey, [((output.grad_fn, output.output_nr), owners)])
    return [proof.leaves.get(id(leaf)) for leaf in leaves]


def seeds(shape):
    """Regular owners along each axis and folded, tables over one and two axes, and one owner."""
    for axis, size in enumerate(shape):
        inner = math.prod(shape[axis + 1 :])
        if size % SAMPLES == 0:
            yield from (Owners(inner * run, SAMPLES) for run in {1, size // SAMPLES})
        for count in {size, math.prod(shape[: axis + 1])}:
            yield Owners(inner, count, torch.randint(NOBODY, SAMPLES, (count,)))
    yield Owners(1, 1, torch.tensor([1]))


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("case", CALLS)
def test_no_gradient_comes_from_another_sample(case):
    leaves = [(0.1 + 0.8 * torch.rand(4, 4, 4).double()).requires_grad_() for _ in range(2)]
    output, proved = CALLS[case](*leaves), 0
    for owners in seeds(output.shape):
        states = states_behind(output, owners, leaves)
        for sample in range(SAMPLES):
            seed = torch.randn_like(output) * (owners.grid(output.shape) == sample)
            grads = torch.autograd.grad(output, leaves, seed, retain_graph=True, allow_unused=True)
            for state, grad in zip(states, grads, strict=True):
                if grad is not None and state is not UNPROVED:
                    grid = state.grid(grad.shape).expand_as(grad)
                    assert not grad[(grid != sample) & (grid != SHARED)].any()
                    proved += owners.count > 1 and bool((grid == sample).any())
    assert proved or case.startswith(("flat roll", "gather less", "grouped columns"))


def on_meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)


def attention(name, *bias):
    def call(x):
        return getattr(aten, f"_scaled_dot_product_{name}_attention")(x, x * 1, x * 1, *bias)[0]

    return call


# Only CUDA has kernels for these. Each takes `[2,2,8,8]`, and mixes along the axes listed.
ON_CUDA = {
    "flash": (attention("flash"), [2, 3]),
    "efficient": (attention("efficient", None, True), [2, 3]),
    "cudnn": (attention("cudnn", None, True), [2, 3]),
    "dropout": (lambda x: aten._fused_dropout(x, 0.5)[0], []),
    "batch norm": (
        lambda x: aten.cudnn_batch_norm(x, *on_meta(4, 2).detach(), True, 0.1, 1e-5)[0],
        [0, 2, 3],
    ),
}


def on_fake_cuda(case):
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(2, 2, 8, 8, dtype=torch.bfloat16, device="meta", requires_grad=True)
        return x, ON_CUDA[case][0](x)


@pytest.mark.parametrize("case", ON_CUDA)
def test_cudas_nodes(case):
    x, output = on_fake_cuda(case)
    assert family_of(output.grad_fn) is not Family.UNKNOWN
    for axis in range(4):
        owners = Owners(math.prod(x.shape[axis + 1 :]), SAMPLES)
        (state,) = states_behind(output, owners, [x])
        assert ownership.is_same(state, UNPROVED if axis in ON_CUDA[case][1] else owners)


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_every_operation_with_a_rule_is_tested():
    leaves = [torch.rand(4, 4, 4).double().requires_grad_() for _ in range(2)]
    outputs = [call(*leaves) for call in CALLS.values()] + [
        on_fake_cuda(case)[1] for case in ON_CUDA
    ]
    tested = {nodes.operation(node) for node in graph.behind(one.grad_fn for one in outputs)}
    # On any other device it is a composite. tests/cuda/test_rows.py has it.
    assert FAMILIES.keys() - tested == {"FusedRmsNorm"}


def test_a_second_derivative_does_not_borrow_the_rule_of_its_name():
    x = torch.randn(3, 3, requires_grad=True)
    (grad,) = torch.autograd.grad(x[0].sin().sum(), x, create_graph=True)
    assert nodes.operation(grad.grad_fn) == "Select"
    assert family_of(grad.grad_fn) is Family.UNKNOWN
