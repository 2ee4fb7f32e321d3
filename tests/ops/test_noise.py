import hashlib

import numpy as np
import pytest
import torch
from scipy import stats

from fastdp import FastDPError, ops
from tests import chacha20


@pytest.fixture(params=["auto", "torch"], autouse=True)
def backend(request, monkeypatch):
    monkeypatch.setenv("FASTDP_BACKEND", request.param)


def independent_noise(seed, step, tiles):
    key = hashlib.sha256(f"fastdp noise {seed}".encode()).digest()
    words = chacha20.blocks(key, step, 0, 16 * tiles)
    first, second = words.reshape(tiles, 16, 8, 2).transpose(3, 0, 2, 1)
    radius = np.sqrt(-2 * np.log((first * 256 + second % 256 + 0.5) / 2**40))
    angle = 2 * np.pi * (second // 256 + 0.5) / 2**24
    return torch.from_numpy(np.stack([radius * np.cos(angle), radius * np.sin(angle)], 2).ravel())


def noise(count, device="cpu", **options):
    values = torch.zeros(count, device=device)
    ops.add_noise_([values], 1.0, **options)
    return values.cpu()


def test_the_stream_is_chacha20_and_each_tensor_has_its_own_part(device):
    plain, wide = torch.randn(300, device=device), torch.randn(10, dtype=torch.float64)
    transposed, gapped = torch.randn(4, 5, device=device).T, torch.randn(14, device=device)
    halved, untouched = torch.randn(600, device=device).bfloat16(), gapped[1::2].clone()
    tensors = [plain, torch.zeros(0), transposed, gapped[::2], halved, wide]
    in_memory_order = [plain, transposed.T, gapped[::2], halved, wide]
    before = [t.flatten().cpu().double().clone() for t in in_memory_order]
    ops.add_noise_(tensors, 3.0, 4.0, seed=-5, step=2**40 + 1)
    z = independent_noise(-5, 2**40 + 1, 8)
    for tensor, old, tile in zip(in_memory_order, before, (0, 2, 3, 4, 7), strict=True):
        expected = (old + 3 * z[256 * tile :][: len(old)]) / 4
        torch.testing.assert_close(tensor.flatten().cpu(), expected.to(tensor.dtype))
    assert torch.equal(gapped[1::2], untouched)


def test_a_long_stream_matches_across_chunks(device):
    expected = independent_noise(1, 0, 5000).float()
    # Near u = 1 the radius magnifies fp32's rounding of u.
    torch.testing.assert_close(noise(len(expected), device, seed=1), expected, rtol=0, atol=4e-4)


def test_the_distribution_and_its_tails(device):
    z = noise(1 << 23, device, seed=2).double()
    assert stats.kstest(z[: 1 << 20].numpy(), "norm").pvalue > 1e-3
    assert z.var().item() == pytest.approx(1, abs=2e-3)
    for threshold in (1, 2, 3, 4, 4.5):
        for side in (z, -z):
            beyond = int((side > threshold).sum())
            assert stats.binomtest(beyond, len(z), stats.norm.sf(threshold)).pvalue > 1e-4
    for lag in (1, 16, 32, 256):
        for values in (z, z * z - 1):
            assert abs((values[lag:] * values[:-lag]).mean() / values.var()) < 2e-3


def test_the_key_comes_from_the_operating_system(monkeypatch):
    torch.manual_seed(0)
    first = noise(64)
    torch.manual_seed(0)
    assert not (noise(64) == first).any()
    monkeypatch.setattr("os.urandom", lambda size: hashlib.sha256(b"fastdp noise 9").digest())
    assert torch.equal(noise(64), noise(64, seed=9))


def test_noise_is_refused_while_a_cuda_graph_is_captured(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    monkeypatch.setattr("torch.cuda.is_current_stream_capturing", lambda: True)
    with pytest.raises(FastDPError, match="CUDA graph"):
        noise(4)
