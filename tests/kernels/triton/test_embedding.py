"""Embedding kernels against float64 autograd, one sample at a time."""

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.triton.support import assert_near, loop, run, squared_norms, transposed


@pytest.mark.parametrize("padding_idx", [-1, 2])
def test_norms_and_sums(device, dtype, padding_idx):
    # Token 3 fills more than one step, and token 4 is never seen.
    ids = [[0, 1, 2, 3, 3, 0, 1], [3, 3, 2, 3, 3, 3, 3], [5, 0, 2, 1, 0, 5, 2]]
    ids = torch.tensor(ids, device=device).T.contiguous().T
    g = torch.randn(7, 520, 3, device=device).to(dtype).permute(2, 0, 1)
    padding = None if padding_idx < 0 else padding_idx
    truth = loop(lambda ids, w: F.embedding(ids, w, padding), (6, 520), ids, g)
    g[0, 0, 0] = g[ids == padding_idx] = float("nan")
    squares = run("embedding_norms", ids, g, padding_idx)
    assert squares[0].isnan()
    assert_near(squares[1:], squared_norms(truth[1:]))
    factors = torch.tensor([0, 0.3, 1], device=device)
    total = torch.tensordot(factors.double(), truth, 1)
    assert_near(run("embedding_clipped_sum", ids, g, 6, padding_idx, factors, None), total)
    out = transposed(6, 520, device=device)
    total += out
    assert run("embedding_clipped_sum", ids, g, 6, padding_idx, factors, out) is out
    assert_near(out, total)


def test_cancelling_rows_keep_the_bound(device):
    ids, row = torch.zeros(1, 5, dtype=torch.int64, device=device), torch.randn(40, device=device)
    g = torch.stack([1e4 * row, -7e3 * row, 1e-3 * row, -1e3 * row, -2e3 * row])[None]
    factors = run("embedding_norms", ids, g, -1).rsqrt()
    assert run("embedding_clipped_sum", ids, g, 1, -1, factors, None).norm() < 1 + 1e-5


def test_tokens_out_of_range_write_nothing(device):
    """On a GPU the check of the ids is asynchronous, so the kernel may meet bad ones."""
    buffer, ones = torch.zeros(5, 3, device=device), torch.ones(1, 3, 3, device=device)
    ids = torch.tensor([[-2, 0, 2]], device=device)
    run("embedding_clipped_sum", ids, ones, 2, -1, ones[0, 0, :1], buffer[2:4])
    assert buffer.sum(1).tolist() == [0, 0, 3, 0, 0]


def test_lookups_join_a_tied_layer_that_keeps(device, dtype):
    ids = torch.randint(5, (4, 3), device=device).T
    g = torch.randn(3, 1030, 4, device=device).to(dtype).mT
    grads = torch.randn(3, 8, 1032, device=device).bfloat16()[:, :5, :1030]
    lookups = loop(lambda ids, weight: F.embedding(ids, weight), (5, 1030), ids, g)
    expected = lookups + grads
    run("tied_add_lookups", ids, g, grads)
    # The interpreter truncates to bf16.
    torch.testing.assert_close(grads.double(), expected, rtol=2**-7, atol=1e-6)
