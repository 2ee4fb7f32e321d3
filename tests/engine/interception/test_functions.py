"""Weights that are used through functions, loose parameters, and torch's other modules."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import fastdp
from fastdp import FastDPError
from tests.truth import (
    Lambda,
    assert_matches_at_sizes,
    assert_matches_loop,
    assert_sums,
    loop,
    mlp,
    randomised,
    routes_of,
    stock_copy,
    wavy_losses,
)

D = 4


def sequences(samples, length):
    return [torch.randn(samples, length, D)]


def with_parameters(function):
    shapes = {
        "w": (D, D),
        "v": (D,),
        "s": (),
        "token": (1, 1, D),
        "table": (6, D),
        "heads": (2, D, D),
    }
    parts = {name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()}
    return Lambda(lambda m, x: function(m, m.first(x)), first=nn.Linear(D, D), **parts)


def assigned(m, h):
    out = h.new_zeros(len(h), h.shape[1] + 1, D)
    out[:, 0] = m.v
    out[:, 1:] = h
    return out.cumsum(1)


def in_place(m, h):
    h += m.table[: h.shape[1]]
    return h.mul_(m.v)


def masked_assignment(m, h):
    h[h[..., 0] > 0] = m.v
    return h


def relative_bias(m, h):
    steps = torch.arange(h.shape[1])
    return m.table[(steps[:, None] - steps).clamp(-2, 3)][..., :2].permute(2, 0, 1)


def heads(h):
    return h[:, None].expand(-1, 2, -1, -1)


@torch.no_grad()
def largest(weight):
    return weight.flatten().abs().max()


def ids(h):
    return (h[..., 0].detach().abs() * 7).long() % 6


FAST = {
    "matmul": lambda m, h: h @ m.w,
    "matmul with a transpose": lambda m, h: h @ m.w.T,
    "matmul from the left": lambda m, h: m.w @ h.mT,
    "matmul with a vector": lambda m, h: h @ m.v,
    "addmm on folded rows": lambda m, h: torch.addmm(m.v, h.flatten(0, 1), m.w).view(h.shape),
    "scaled addmm": lambda m, h: torch.addmm(m.v, h[:, 0], m.w, beta=0.5, alpha=2),
    "linear with keywords": lambda m, h: F.linear(h, weight=m.w, bias=m.v),
    "linear with a bias from data": lambda m, h: F.linear(h[:, 0], m.w, h[:, -1]),
    "a layer's weight, again": lambda m, h: h.tanh() @ m.first.weight,
    "cast weight": lambda m, h: F.linear(h, m.w.clone().to(h.dtype).t()),
    "rows of a weight": lambda m, h: F.linear(h, m.table[:2]) * F.linear(h.sin(), m.table[4:]),
    "overlapping rows": lambda m, h: F.linear(h, m.table[:4]) * F.linear(h.sin(), m.table[2:]),
    "one of a stack": lambda m, h: F.linear(F.linear(h, m.heads[0]).tanh(), m.heads[1]),
    "a matrix for each head": lambda m, h: heads(h) @ m.heads,
    "einsum": lambda m, h: torch.einsum("btd,hed->bhte", h, m.heads),
    "einsum with an ellipsis": lambda m, h: torch.einsum("de,...d->...e", m.w, h),
    "tied lookup": lambda m, h: (F.embedding(ids(h), m.table, padding_idx=1) + h) @ m.table.T,
    "indexed table": lambda m, h: h * m.table[ids(h) - 3],
    "index_select": lambda m, h: h[:, 0] * m.table.index_select(0, ids(h)[:, 0]),
    "scale from a view without gradient": lambda m, h: h * m.v * largest(m.w),
    "squeezed": lambda m, h: (m.s * h[:, 0, :1].squeeze()).view(-1, 1),
    "layer scale": lambda m, h: h + m.v * h.tanh(),
    "scalar": lambda m, h: (h * m.s.exp() - m.s) / (2 + m.s.sin()),
    "reflected operators": lambda m, h: (1 - m.v) * h + 2 ** (m.v * h.tanh()) + 1 / (3 + m.v.sin()),
    "RMSNorm by hand": lambda m, h: (1 + m.v) * (h * h.square().mean(-1, keepdim=True).rsqrt()),
    "channels first": lambda m, h: h.mT * m.v[:, None],
    "time-major": lambda m, h: (h.transpose(0, 1) * m.v).transpose(0, 1),
    "class token": lambda m, h: torch.cat([m.token.expand(len(h), -1, -1), h], 1).cumsum(1),
    "repeated token": lambda m, h: torch.cat([m.token.repeat(len(h), 2, 1), h], 1).cumsum(1),
    "interleaved": lambda m, h: h * m.token.repeat_interleave(len(h), 0),
    "token through a layer": lambda m, h: h * m.first(m.token.expand(len(h), 1, D)),
    "position table": lambda m, h: h + m.table[: h.shape[1]],
    "interpolated table": lambda m, h: (
        h + F.interpolate(m.table.T[None], h.shape[1], mode="linear").mT
    ),
    "assigned": assigned,
    "in place": in_place,
    "where": lambda m, h: torch.where(h[..., :1] > 0, m.v, h),
    "masked_fill": lambda m, h: h.masked_fill(h > 0, m.s),
    "addcmul": lambda m, h: torch.addcmul(m.token, h, m.v),
    "relative bias": lambda m, h: (heads(h) @ heads(h).mT + relative_bias(m, h)).softmax(-1),
    "attention bias": lambda m, h: F.scaled_dot_product_attention(
        *[heads(h)] * 3, relative_bias(m, h)
    ),
    "learned queries": lambda m, h: F.scaled_dot_product_attention(m.table[None], h, h),
    "weight decay": lambda m, h: h + m.first.bias.square().sum(),
    "layer norm": lambda m, h: F.layer_norm(h, (D,), m.v, m.w[0]) + F.layer_norm(h, (D,), bias=m.v),
    "rms norm": lambda m, h: F.rms_norm(h, (D,), 1 + m.v),
    "group norm": lambda m, h: F.group_norm(h.mT, 2, m.v, m.w[1]),
    "conv": lambda m, h: F.conv1d(h.mT, m.heads.view(D, D, 2), m.v, padding="same"),
    "a weight that lends its dtype": lambda m, h: h.to(m.w).type_as(m.v) + m.v.new_ones(D),
}
SLOW = {
    "complex filter": lambda m, h: torch.fft.irfft(
        torch.fft.rfft(h) * torch.view_as_complex(m.table[:3, :2].contiguous())
    ),
    "complex matmul": lambda m, h: (torch.fft.fft(h) @ torch.polar(m.w.exp(), m.heads[0])).imag,
    "bilinear": lambda m, h: F.bilinear(h, h.sin(), m.heads, m.v[:2]),
    "per-head einsum": lambda m, h: torch.einsum("bhtd,hde->bhte", heads(h), m.heads),
    "per-head bmm": lambda m, h: (
        torch.bmm(h.flatten(0, 1).expand(2, -1, -1), m.heads).view(2, *h.shape).transpose(0, 1)
    ),
    "table through a layer": lambda m, h: h * m.first(m.table)[ids(h)],
    "cdist": lambda m, h: torch.cdist(h, m.table),
    "gather": lambda m, h: h[..., 0] * m.v.expand(len(h), D).gather(1, ids(h) % D),
    "masked assignment": masked_assignment,
    "stacked copies": lambda m, h: h * torch.stack([m.v] * len(h))[:, None],
    "columns of a weight": lambda m, h: F.linear(h[..., :2], m.w[:, :2]),
    "product of weights": lambda m, h: F.linear(h, m.w @ m.heads[0]),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("case", FAST | SLOW)
def test_functions_match_the_loop(case, schedule):
    model = with_parameters((FAST | SLOW)[case])
    x = sequences(3, 2)[0]
    expected = model(x)
    clipper = assert_matches_at_sizes(model, sequences, schedule=schedule)
    assert ("slow" in routes_of(clipper).values()) == (case in SLOW)
    torch.testing.assert_close(model.float()(x), expected)


@pytest.mark.parametrize("case", ["matmul", "scalar", "class token", "position table", "cdist"])
def test_under_autocast(case):
    model, (x,) = with_parameters((FAST | SLOW)[case]), sequences(4, 3)
    truth = loop(model, [x])
    with torch.autocast("cpu"):
        expected = model(x)
        clipper = fastdp.Clipper(model, truth.middle_bound)
        assert model(x).dtype == expected.dtype
        losses = wavy_losses(model, x)
    clipper.backward(losses)
    assert_sums(model, truth, truth.middle_bound, 6e-2)


@pytest.mark.parametrize(
    "case", ["class token", "position table", "relative bias", "bilinear", "stacked copies"]
)
def test_a_sample_with_nan_adds_nothing(case):
    model, (x,) = with_parameters((FAST | SLOW)[case]), sequences(4, 3)
    x[2, 1, 0] = torch.nan
    fastdp.Clipper(model, 1.0).backward(wavy_losses(model, x))
    assert_sums(model, loop(model, [x[[0, 1, 3]]]), 1.0)


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize(
    "case", ["matmul", "RMSNorm by hand", "relative bias", "bilinear", "product of weights"]
)
def test_a_checkpointed_function_is_intercepted_again(case, schedule):
    function = (FAST | SLOW)[case]
    model = with_parameters(lambda m, h: checkpoint(function, m, h, use_reentrant=False))
    assert_matches_at_sizes(model, sequences, schedule=schedule)


def test_an_overflow_inside_the_slow_rule_is_refused_rather_than_shared():
    model, (x,) = with_parameters(lambda m, h: F.bilinear(h, h, m.heads).tanh()), sequences(4, 3)
    x[2] = 1e30
    clipper = fastdp.Clipper(model, 1.0)
    losses = wavy_losses(model, x)
    try:
        clipper.backward(losses)
    except FastDPError as error:
        assert "bilinear" in str(error)
        assert model.heads.grad is None
    else:
        torch.testing.assert_close(
            clipper.norms[[0, 1, 3]].double(), loop(model, [x[[0, 1, 3]]]).norms, rtol=1e-4, atol=0
        )


def test_parameters_that_the_loss_uses():
    def losses(model, x):
        logits = model(x) @ model.table.T
        return logits.logsumexp(-1).sum(1) * (-model.s).exp() + model.s

    assert_matches_at_sizes(with_parameters(lambda m, h: h), sequences, losses_fn=losses)


def test_submodules_that_are_called_without_the_model():
    model = Lambda(None, inner=with_parameters(FAST["class token"]))
    assert_matches_at_sizes(model, sequences, losses_fn=lambda m, x: wavy_losses(m.inner, x))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x) + F.linear(x.sin(), self.weight)


def frozen_statistics(layer):
    layer.running_mean.normal_(), layer.running_var.uniform_(0.5, 2)
    return layer.eval()


def recurrent(m, x):
    output, state = m.layer(x if m.layer.batch_first else x.transpose(0, 1))
    last = torch.cat(state, -1) if isinstance(state, tuple) else state
    return (
        torch.cat(
            [
                output if m.layer.batch_first else output.transpose(0, 1),
                output.new_zeros(len(x), 0, output.shape[2]),
            ],
            1,
        ).sum(1)
        * last.sum((0, 2))[:, None]
    )


def packed(m, x):
    lengths = 1 + (x[:, 0, 0].abs() * 9).long() % x.shape[1]
    output, state = m.layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
    return (
        pad_packed_sequence(output, True)[0].sum(1)
        * state[-1].sum(-1).view(-1, len(x)).sum(0)[:, None]
    )


def cell(m, x):
    state = None
    for step in x.unbind(1):
        state = m.layer(step, state)
    return state[0] if isinstance(state, tuple) else state


def attend(m, x, **options):
    rows = x if m.layer.batch_first else x.transpose(0, 1)
    output = m.layer(rows, rows.sin(), rows.cos(), **options)[0]
    return output if m.layer.batch_first else output.transpose(0, 1)


def bags(m, x):
    tokens, lengths = ids(x), (x[:, 0, 1].abs() * 9).long() % (x.shape[1] + 1)
    valid = torch.arange(x.shape[1]) < lengths[:, None]
    weights = x[..., 2][valid] if m.layer.mode == "sum" else None
    return m.layer(tokens[valid], lengths.cumsum(0) - lengths, weights) + m.layer(tokens)


def channels(m, x):
    return m.layer(x.mT)


def image(m, x):
    return m.layer(x.mT[..., None].repeat(1, 1, 1, 2))


MODULES = {
    "subclass": (lambda: Doubled(D, 3), lambda m, x: m.layer(x)),
    "PReLU": (lambda: nn.PReLU(D), channels),
    "PReLU with one slope": (lambda: nn.PReLU(), channels),
    "frozen BatchNorm": (lambda: frozen_statistics(nn.BatchNorm1d(D)), channels),
    "frozen InstanceNorm": (
        lambda: frozen_statistics(nn.InstanceNorm1d(D, affine=True, track_running_stats=True)),
        channels,
    ),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(D, 6, 3, 2, 1, 1, groups=2), channels),
    "ConvTranspose2d": (
        lambda: nn.ConvTranspose2d(D, 2, (3, 2), (2, 1), (1, 0), (1, 2), dilation=3),
        image,
    ),
    "ConvTranspose3d": (
        lambda: nn.ConvTranspose3d(D, 2, 2, 2),
        lambda m, x: m.layer(x.mT[..., None, None]),
    ),
    "EmbeddingBag sum": (lambda: nn.EmbeddingBag(6, 3, mode="sum"), bags),
    "EmbeddingBag mean": (lambda: nn.EmbeddingBag(6, 3, padding_idx=2), bags),
    "EmbeddingBag max": (lambda: nn.EmbeddingBag(6, 3, mode="max"), bags),
    "attention": (lambda: nn.MultiheadAttention(D, 2), attend),
    "attention, batch first": (
        lambda: nn.MultiheadAttention(D, 2, batch_first=True),
        lambda m, x: attend(m, x, need_weights=False),
    ),
    "attention with added keys": (
        lambda: nn.MultiheadAttention(D, 2, add_bias_kv=True, add_zero_attn=True),
        attend,
    ),
    "LSTM": (lambda: nn.LSTM(D, 3, 2, bidirectional=True, proj_size=2), recurrent),
    "GRU": (lambda: nn.GRU(D, 3, 2, batch_first=True), recurrent),
    "RNN": (lambda: nn.RNN(D, 3, bias=False, nonlinearity="relu"), recurrent),
    "packed LSTM": (lambda: nn.LSTM(D, 3, bidirectional=True), packed),
    "packed GRU": (lambda: nn.GRU(D, 3), packed),
    "LSTMCell": (lambda: nn.LSTMCell(D, 3), cell),
    "GRUCell": (lambda: nn.GRUCell(D, 3), cell),
    "RNNCell": (lambda: nn.RNNCell(D, 3), cell),
}


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("case", MODULES)
def test_torchs_other_modules_match_the_loop(case, schedule):
    build, forward = MODULES[case]
    model = randomised(Lambda(forward, layer=build()))
    clipper = assert_matches_at_sizes(model, sequences, schedule=schedule)
    assert "slow" not in routes_of(clipper).values()


def test_a_learned_initial_state():
    def forward(m, x):
        return m.layer(x, m.initial.expand(1, len(x), 3).contiguous())[0]

    model = Lambda(
        forward, layer=nn.GRU(D, 3, batch_first=True), initial=nn.Parameter(torch.randn(3))
    )
    assert routes_of(assert_matches_at_sizes(model, sequences))["initial"] == "keep"


def test_dropout_is_the_one_that_the_forward_drew():
    model, (x,) = (
        with_parameters(lambda m, h: F.dropout(h + F.dropout(m.token)) @ m.w),
        sequences(4, 3),
    )
    stock = stock_copy(model)
    torch.manual_seed(1)
    losses = wavy_losses(stock, x)
    rows = [torch.autograd.grad(one, [stock.token, stock.w], retain_graph=True) for one in losses]
    clipper = fastdp.Clipper(model, 1e6)
    torch.manual_seed(1)
    clipper.backward(wavy_losses(model, x))
    torch.testing.assert_close(model.token.grad, sum(row[0] for row in rows))
    torch.testing.assert_close(model.w.grad, sum(row[1] for row in rows))


def test_a_tied_table_never_becomes_a_per_sample_matrix():
    model = Lambda(
        lambda m, ids: m.table(ids).tanh() @ m.table.weight.T, table=nn.Embedding(5000, 8)
    )
    (entry,) = assert_matches_loop(model, [torch.randint(5000, (3, 2))]).plan
    assert entry.bytes_per_sample < model.table.weight.nbytes / 3


def is_intercepted(model, clipper):
    seen = []
    model.function, forward = (
        lambda m, x: seen.append(torch._C._len_torch_function_stack()) or forward(m, x),
        model.function,
    )
    clipper.backward(wavy_losses(model, torch.randn(4, 3)))
    model.function = forward
    return seen == [1]


def test_plain_layers_are_intercepted_only_once():
    scale = nn.Parameter(torch.ones(2), requires_grad=False)
    model = Lambda(lambda m, x: m.body(x) * m.scale, body=mlp(3, 4, 2), scale=scale)
    clipper = fastdp.Clipper(model, 1.0)
    assert [is_intercepted(model, clipper) for _ in range(3)] == [True, False, False]
    scale.requires_grad_(True)
    assert is_intercepted(model, clipper)
    assert scale.grad.any()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_interrupted_forward_leaves_nothing_behind(error):
    def fails(m, h):
        raise error

    model, (x,) = with_parameters(FAST["layer scale"]), sequences(4, 3)
    clipper, working = fastdp.Clipper(model, 1.0), model.function
    model.function = fails
    with pytest.raises(error):
        model(x)
    model.function = working
    clipper.backward(wavy_losses(model, x))
    assert torch._C._len_torch_function_stack() == 0
    assert_sums(model, loop(model, [x]), 1.0)


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}])
def test_functional_lookups_that_couple_samples_are_refused(option):
    model = with_parameters(lambda m, h: F.embedding(ids(h), m.table, **option))
    before = model.table.clone()
    fastdp.Clipper(model, 1.0)
    with pytest.raises(FastDPError, match=next(iter(option))):
        model(*sequences(4, 3))
    assert torch.equal(model.table, before)


def test_an_empty_batch_passes_where_a_weight_is_repeated():
    def forward(m, h):
        return m.v.repeat(*h.shape[:2], 1).add_(h)

    model = with_parameters(forward)
    fastdp.Clipper(model, 1.0).backward(wavy_losses(model, *sequences(0, 3)))
    assert not model.v.grad.any()


def test_a_hook_on_a_derived_weight_is_refused():
    def forward(m, h):
        (scale := m.v.exp()).register_hook(lambda grad: grad * 2)
        return h * scale

    model = with_parameters(forward)
    fastdp.Clipper(model, 1.0)
    with pytest.raises(FastDPError, match="hook"):
        model(*sequences(4, 3))


def test_a_checkpoint_frees_its_activations_without_the_garbage_collector():
    seen = []

    def segment(m, h):
        seen.append(weakref.ref((inner := h.tanh()).untyped_storage()))
        return (m.v * inner).sin()

    model = with_parameters(lambda m, h: checkpoint(segment, m, h, use_reentrant=False))
    clipper = fastdp.Clipper(model, 1.0, schedule="two_pass")
    gc.disable()
    try:
        losses = wavy_losses(model, *sequences(4, 3))
        assert seen[0]() is None
        clipper.backward(losses)
        losses = weakref.ref(losses)
        assert losses() is None
        assert not any(storage() for storage in seen)
    finally:
        gc.enable()
