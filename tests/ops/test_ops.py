"""Every op against float64 autograd on one sample at a time, and through torch's own checks."""

import random

import pytest
import torch
import torch.nn.functional as F

from fastdp import FastDPError, ops
from fastdp.ops import backends

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
GEOMETRY = ([2, 3], [2, 1], [1, 0], [1, 2], 2)


def sample_grads(function, shape, x, g):
    weight = torch.zeros(shape, dtype=torch.float64, requires_grad=True)
    x, g = x.cpu().double() if x.is_floating_point() else x.cpu(), g.cpu().double()
    pairs = zip(x.split(1), g.split(1), strict=True)
    return torch.stack([torch.autograd.grad(function(a, weight), weight, b)[0] for a, b in pairs])


def squares(grads):
    return grads.flatten(1).square().sum(1)


def assert_close(found, expected, dtype):
    """Sixteen-bit inputs are exact in fp32, so they get no wider a tolerance."""
    assert found.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    tolerance = 1e-12 if dtype == torch.float64 else 2e-5
    atol = tolerance * expected.abs().max().item() / 10
    torch.testing.assert_close(found.cpu().double(), expected, rtol=tolerance, atol=atol)


def factors_for(g):
    factors = torch.rand(len(g), dtype=torch.promote_types(g.dtype, torch.float32), device=g.device)
    factors[0] = 0
    return factors


def assert_sums(clipped_sum, accumulate, truth, g, dtype):
    factors, g = factors_for(g), g.clone()
    g[0] = torch.nan
    expected = torch.tensordot(factors.cpu().double(), truth, 1)
    assert_close(clipped_sum(g, factors), expected, dtype)
    start = torch.randn(expected.shape[::-1], dtype=factors.dtype, device=g.device)
    out = start.clone().permute(*reversed(range(start.dim())))
    expected, version = expected + out.cpu(), out._version
    accumulate(out, g, factors)
    assert_close(out, expected, dtype)
    assert out._version > version


@pytest.fixture(params=["auto", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", request.param)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(6))
def test_linear(seed, dtype, device, backend):
    rng = random.Random(seed)
    samples, rows, d, p = rng.randint(2, 5), rng.choice([1, 3, 20]), rng.choice([5, 1100]), 17
    a = torch.randn(d, samples, rows).to(device, dtype).permute(1, 2, 0)
    g = torch.randn(samples, rows, 2 * p).to(device, dtype)[..., ::2]
    truth, mask = sample_grads(F.linear, (p, d), a, g), torch.rand(p, d, device=device)
    assert_close(ops.linear_ghost_norms(a, g), squares(truth), dtype)
    assert_close(ops.linear_stream_norms(a, g), squares(truth), dtype)
    assert_close(ops.linear_stream_norms(a, g, mask), squares(truth * mask.cpu()), dtype)
    grads, norms = ops.linear_sample_grads(a, g)
    assert_close(grads, truth, dtype)
    assert_close(norms, squares(truth), dtype)
    assert_sums(
        lambda g, c: ops.linear_clipped_sum(a, g, c),
        lambda out, g, c: ops.linear_clip_accumulate_(out, a, g, c),
        *(truth, g, dtype),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_grouped(dtype, device, backend):
    shapes = [(20, 5, 17), (1, 40, 3), (3, 8, 16)]
    a = [torch.randn(4, rows, d).to(device, dtype) for rows, d, _ in shapes]
    g = [torch.randn(4, p, rows).to(device, dtype).mT for rows, _, p in shapes]
    truth = [sample_grads(F.linear, (p, d), a[n], g[n]) for n, (_, d, p) in enumerate(shapes)]
    norms, biases = ops.grouped_ghost_norms(a, g, [True, False, True])
    assert_close(norms, torch.stack(list(map(squares, truth))), dtype)
    assert_close(biases, torch.cat([g[n].double().sum(1).cpu() for n in (0, 2)], 1), dtype)
    assert ops.grouped_ghost_norms(a, g, [False] * 3)[1].shape == (4, 0)
    for n in range(3):
        assert_sums(
            lambda own, c, n=n: ops.grouped_clipped_sums(a, [*g[:n], own, *g[n + 1 :]], c)[n],
            lambda out, own, c, n=n: ops.grouped_clip_accumulate_([out], [a[n]], [own], c),
            *(truth[n], g[n], dtype),
        )


def test_grouped_ops_take_an_empty_batch(device):
    a, g = torch.ones(0, 2, 3, device=device), torch.ones(0, 2, 5, device=device)
    norms, biases = ops.grouped_ghost_norms([a], [g], [True])
    assert (norms.shape, biases.shape) == ((1, 0), (0, 5))
    assert ops.grouped_clipped_sums([a], [g], a[:, 0, 0])[0].tolist() == [[0] * 3] * 5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [4, 200])
def test_conv(channels, dtype, device, backend):
    def convolve(x, weight):
        return F.conv2d(x, weight, None, *GEOMETRY[1:])

    x, shape = torch.randn(3, channels, 5, 8).to(device, dtype), (6, channels // 2, 2, 3)
    g = torch.randn(3, 6, 3, 4).to(device, dtype, memory_format=torch.channels_last)
    truth = sample_grads(convolve, shape, x, g)
    assert_close(ops.conv_ghost_norms(x, g, *GEOMETRY), squares(truth), dtype)
    grads, norms = ops.conv_sample_grads(x, g, *GEOMETRY)
    assert_close(grads, truth, dtype)
    assert_close(norms, squares(truth), dtype)
    assert_sums(
        lambda g, c: ops.conv_clipped_sum(x, g, c, *GEOMETRY),
        lambda out, g, c: ops.conv_clip_accumulate_(out, x, g, c, *GEOMETRY),
        *(truth, g, dtype),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_and_its_tie(dtype, device, backend):
    ids, g = torch.randint(4, (3, 9), device=device), torch.randn(3, 9, 5).to(device, dtype)
    truth = sample_grads(lambda ids, weight: F.embedding(ids, weight, 1), (4, 5), ids, g)
    assert_close(ops.embedding_norms(ids, g, 1), squares(truth), dtype)
    assert_sums(
        lambda g, c: ops.embedding_clipped_sum(ids, g, c, 4, 1),
        lambda out, g, c: ops.embedding_clip_accumulate_(out, ids, g, c, 1),
        *(truth, g, dtype),
    )
    a, out_g = torch.randn(3, 2, 5).to(g), torch.randn(3, 2, 4).to(g)
    cross = 2 * (truth * sample_grads(F.linear, (4, 5), a, out_g)).sum((1, 2))
    assert_close(ops.tied_cross_terms(ids, g, a, out_g, 1), cross, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_kept(dtype, device, backend):
    grads = [torch.randn(4, *shape).to(device, dtype) for shape in [(3, 700), (), (5,)]]
    truth = [grad.cpu().double() for grad in grads]
    assert_close(ops.kept_norms(grads), torch.stack([squares(t[..., None]) for t in truth]), dtype)
    assert_sums(
        lambda g, c: ops.kept_clipped_sums([g], c)[0],
        lambda out, g, c: ops.kept_clip_accumulate_([out], [g], c),
        *(truth[0], grads[0], dtype),
    )


def test_clip_factors(device, backend):
    parts = [[0, 1, 9, torch.inf, torch.nan, 3e38, -1], [0, 0, 16, 1, 1, 3e38, 0]]
    factors, norms = ops.clip_factors(torch.tensor(parts, device=device), 2.0)
    assert factors.tolist() == pytest.approx([1, 1, 0.4, 0, 0, 0, 0])
    assert norms[:3].tolist() == [0, 1, 5]
    assert ops.clip_factors(torch.tensor([1e30], device=device), 1e-30)[0].item() == 0


def arguments(device, dtype):
    """One valid call of each op."""

    def draw(*shape):
        return torch.randn(shape, dtype=dtype, device=device)

    a, g, c, x, conv_g = draw(3, 2, 4), draw(3, 2, 5), draw(3), draw(3, 2, 3, 6), draw(3, 4, 2, 2)
    ids, kept = torch.randint(5, (3, 2), device=device), [draw(3, 2), draw(3, 2, 2)]
    layers = [a, draw(3, 1, 3)], [g, draw(3, 1, 2)]
    return {
        "linear_ghost_norms": (a, g),
        "linear_stream_norms": (a, g, draw(5, 4)),
        "linear_sample_grads": (a, g),
        "linear_clipped_sum": (a, g, c),
        "linear_clip_accumulate_": (draw(5, 4), a, g, c),
        "grouped_ghost_norms": (*layers, [True, False]),
        "grouped_clipped_sums": (*layers, c),
        "grouped_clip_accumulate_": ([draw(5, 4), draw(2, 3)], *layers, c),
        "conv_ghost_norms": (x, conv_g, *GEOMETRY),
        "conv_sample_grads": (x, conv_g, *GEOMETRY),
        "conv_clipped_sum": (x, conv_g, c, *GEOMETRY),
        "conv_clip_accumulate_": (draw(4, 1, 2, 3), x, conv_g, c, *GEOMETRY),
        "embedding_norms": (ids, a, 1),
        "embedding_clipped_sum": (ids, a, c, 5, 1),
        "embedding_clip_accumulate_": (draw(5, 4), ids, a, c, 1),
        "tied_cross_terms": (ids, draw(3, 2, 4), a, g, 1),
        "kept_norms": (kept,),
        "kept_clipped_sums": (kept, c),
        "kept_clip_accumulate_": ([draw(2), draw(2, 2)], kept, c),
        "clip_factors": (torch.tensor([[0.1, 2, 3], [0.2, 1, 5]]).to(a), 1.0),
        "row_norm_backward": (a, draw(3, 2, 4), draw(4), 1e-5, True),
        "group_norm_backward": (a, draw(3, 2, 4), draw(2), 2, 1e-5),
        "add_noise_": (kept, 1.0, 2.0, 3, 4),
    }


DIFFERENTIABLE = [name for name in ops.__all__ if not name.endswith(("_", "backward"))]


def requiring_grad(args):
    leaves, structure = torch.utils._pytree.tree_flatten(args)
    floats = [i for i, x in enumerate(leaves) if torch.is_tensor(x) and x.is_floating_point()]

    def rebuild(*values):
        replaced = dict(enumerate(leaves)) | dict(zip(floats, values, strict=True))
        return torch.utils._pytree.tree_unflatten(replaced.values(), structure)

    return [leaves[i].clone().requires_grad_() for i in floats], rebuild


@pytest.mark.slow
@pytest.mark.parametrize("name", ops.__all__)
def test_opcheck(name, device):
    args = arguments(device, torch.float32)[name]
    if name in DIFFERENTIABLE:
        variables, rebuild = requiring_grad(args)
        args = rebuild(*variables)
    results = torch.library.opcheck(getattr(torch.ops.fastdp, name).default, args)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradcheck(name):
    variables, rebuild = requiring_grad(arguments("cpu", torch.float64)[name])

    def function(*values):
        return tuple(torch.utils._pytree.tree_leaves(getattr(ops, name)(*rebuild(*values))))

    assert torch.autograd.gradcheck(function, variables)
    assert torch.autograd.gradgradcheck(function, variables, fast_mode=True)


def test_an_op_without_a_derivative_says_so():
    x = torch.randn(2, 3, 4, requires_grad=True)
    with pytest.raises(FastDPError, match="no derivative"):
        ops.row_norm_backward(x, x, torch.ones(4), 1e-5, True)[0].sum().backward()


SPOILERS = {
    "integers": lambda t: t.to(torch.int16),
    "an extra axis": lambda t: t[None, None, None],
    "another device": lambda t: t.to("meta"),
    "another dtype": lambda t: t.double(),
    "shorter": lambda t: t[1:],
    "sparse": lambda t: t.to_sparse(),
    "no tensor": lambda t: "text",
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("name", sorted({*ops.__all__} - {"add_noise_", "clip_factors"}))
def test_bad_tensors_never_reach_a_kernel(name, spoiler, monkeypatch):
    monkeypatch.setattr(backends, "run", lambda *args: pytest.fail("a kernel was reached"))
    leaves, structure = torch.utils._pytree.tree_flatten(arguments("cpu", torch.float32)[name])
    for index in (i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf)):
        a_valid_call = (name, spoiler, index) in {
            ("linear_stream_norms", "another dtype", 2),  # A mask may have any float dtype.
            ("embedding_norms", "another dtype", 1),  # Its only float tensor.
            ("embedding_clip_accumulate_", "shorter", 0),  # A smaller vocabulary.
        }
        if not a_valid_call:
            spoiled = [*leaves[:index], SPOILERS[spoiler](leaves[index]), *leaves[index + 1 :]]
            with pytest.raises((ValueError, TypeError)):
                getattr(ops, name)(*torch.utils._pytree.tree_unflatten(spoiled, structure))


X, G, C = torch.ones(3, 2, 5), torch.ones(3, 4, 3), torch.ones(3)
IDS = torch.full((3, 2), 7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.conv_ghost_norms(X, G, [3], [0], [0], [1], 1), "stride"),
        (lambda: ops.conv_ghost_norms(X, G, [3, 3], [1], [0], [1], 1), "kernel_size"),
        (lambda: ops.conv_ghost_norms(X, G, [3], [1], [-1], [1], 1), "padding"),
        (lambda: ops.conv_ghost_norms(X, G, [3], [1], [0], [1], 3), "groups"),
        (lambda: ops.conv_ghost_norms(X, G, [9], [1], [0], [1], 1), "does not fit"),
        (lambda: ops.conv_ghost_norms(X, G, [2], [1], [0], [1], 1), "output_grads"),
        (lambda: ops.embedding_clipped_sum(IDS, X, C, 7), "ids must lie"),
        (lambda: ops.group_norm_backward(X, X, C[:2], 3, 1e-5), "groups"),
        (lambda: ops.linear_clip_accumulate_(C[0].expand(5, 5), X, X, C), "share memory"),
        (lambda: ops.kept_clip_accumulate_([X[0], X[0]], [X, X], C), "twice"),
        (lambda: ops.clip_factors(C, 0.0), "max_norm"),
        (lambda: ops.clip_factors(X, 1.0), "squared_norms"),
        (lambda: ops.kept_norms([]), "at least one"),
        (lambda: ops.grouped_ghost_norms([], [], []), "at least one"),
        (lambda: ops.grouped_ghost_norms([X], [X, X], [True]), "output_grads has 2 entries"),
        (lambda: ops.grouped_ghost_norms([X], [X], [True, True]), "biases has 2 entries"),
        (lambda: ops.grouped_clipped_sums([X, X[1:]], [X, X[1:]], C), "must have 3 samples"),
        (lambda: ops.grouped_clip_accumulate_([torch.ones(5, 5)] * 2, [X, X], [X, X], C), "twice"),
        (lambda: ops.add_noise_([C], -1.0), "std"),
        (lambda: ops.add_noise_([C], 1.0, 0.0), "divisor"),
        (lambda: ops.add_noise_([torch.ones(2, requires_grad=True)], 1.0), "requires grad"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", ops.__all__)
def test_the_reference_reads_nothing_back_from_an_accelerator(name, monkeypatch):
    """Meta tensors have no values to read, so any such read raises."""
    run, results = backends.run, []

    def on_meta_too(kernel, device, *args):
        meta = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), args)
        results.append(backends.package("torch").KERNELS[kernel].run(*meta))
        return run(kernel, device, *args)

    monkeypatch.setattr(backends, "run", on_meta_too)
    getattr(ops, name)(*arguments("cpu", torch.float32)[name])
    assert len(results) == 1
