"""The segment ops on each backend, against a float64 loop over the segments."""

import itertools

import pytest
import torch

from fastdp.ops import backends
from fastdp.ops.segments import segment_norms, segment_products

# Empty, short and long segments, across the kernels' tiles. The first two indices are in none.
LENGTHS = [0, 1, 3, 0, 17, 40, 2, 90]


@pytest.fixture(params=backends.BACKENDS)
def backend(request, monkeypatch, device):
    device = "cpu" if request.param == "native" else device
    if reason := backends.package(request.param).why_missing(device):
        pytest.skip(reason)
    monkeypatch.setenv("FASTDP_BACKEND", request.param)
    backends.last_used.clear()
    yield device
    assert set(backends.last_used.values()) <= {request.param}


def draw(device, T, d, p, dtype=torch.float32):
    bounds = torch.tensor([2, *LENGTHS]).cumsum(0)
    count = int(bounds[-1])
    a, g = torch.randn(count, d, T).mT, torch.randn(count, T, p + 1)[..., 1:]
    order = torch.randperm(count)
    a[order[:2]] = g[order[:2]] = torch.nan
    return a.to(device, dtype), g.to(device, dtype), order.to(device), bounds.to(device)


def looped(a, g, order, bounds):
    pieces = (order[start:stop] for start, stop in itertools.pairwise(bounds.tolist()))
    return torch.stack([torch.einsum("ntp,ntd->pd", g[i].double(), a[i].double()) for i in pieces])


@pytest.mark.parametrize("ghost_rows", [0, 20, 1000])
@pytest.mark.parametrize(
    ("T", "d", "p", "dtype"), [(1, 35, 70, torch.float32), (3, 9, 17, torch.bfloat16)]
)
def test_norms(backend, T, d, p, dtype, ghost_rows):
    args = draw(backend, T, d, p, dtype)
    found, expected = segment_norms(*args, ghost_rows).double(), looped(*args).square().sum((1, 2))
    # The margin is at most 4u·S², and S² is about the rows times the squared norm.
    assert (found >= expected * (1 - 1e-6)).all()
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_products_leave_out_rows_whose_factor_is_zero(backend, dtype):
    a, g, order, bounds = draw(backend, 3, 70, 19, dtype)
    close = {"rtol": 1e-5, "atol": 1e-4}
    found = segment_products(a, g, order, bounds)
    torch.testing.assert_close(found.double(), looped(a, g, order, bounds), **close)
    factors = torch.rand(len(a), device=backend)
    factors[order[5::7]] = 0
    expected = looped(a, g.double() * factors[:, None, None], order, bounds)
    a[order[5::7]], g[order[5::7]] = torch.nan, torch.inf
    found = segment_products(a, g, order, bounds, factors)
    torch.testing.assert_close(found.double(), expected, **close)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_segment_with_nan_spoils_no_other(backend):
    a, g, order, bounds = draw(backend, 1, 5, 4)
    a[order[bounds[[2, 7]]]] = torch.nan
    spoilt = ~segment_norms(a, g, order, bounds, 20).isfinite()
    assert spoilt.nonzero().flatten().tolist() == [2, 7]


def test_a_streamed_gradient_of_many_outputs():
    args = draw("cpu", 1, 7, 1700)
    expected = looped(*args).square().sum((1, 2))
    torch.testing.assert_close(segment_norms(*args, 0).double(), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "spoil", [lambda o, b: (o + 1, b), lambda o, b: (o, b + 1), lambda o, b: (o, b.flip(0))]
)
def test_the_cpu_kernels_refuse_indices_beyond_the_rows(spoil, monkeypatch):
    if reason := backends.package("native").why_missing("cpu"):
        pytest.skip(reason)
    monkeypatch.setenv("FASTDP_BACKEND", "native")
    a, g, *indices = draw("cpu", 1, 5, 4)
    with pytest.raises(ValueError, match="beyond the rows"):
        segment_norms(a, g, *spoil(*indices), 20)
