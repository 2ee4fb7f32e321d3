"""The noise kernel against an independent ChaCha20."""

import struct

import numpy as np
import pytest
import torch

from tests import chacha20
from tests.kernels.triton.support import run

# Halves that are small, and halves with the sign bit set, take different types as arguments.
KEY = [0xFFFFFFF0, 0xFFFFFFEF, 0x80000000, 0, 0x12345678, 0x7FFFFFFF, 1, 0]


def gaussians(nonce, first_tile, count):
    """Values of the stream that `reference/noise.py` describes, in float64."""
    key, tiles = struct.pack("<8I", *KEY), -(-count // 256)
    words = chacha20.blocks(key, nonce, 16 * first_tile, 16 * tiles).reshape(-1, 16, 8, 2)
    first, second = words[..., 0], words[..., 1]
    radius = np.sqrt(-2 * np.log((first * 256 + second % 256 + 0.5) / 2**40))
    angle = 2 * np.pi * (second // 256 + 0.5) / 2**24
    values = np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1).reshape(-1, 16, 16)
    return torch.from_numpy(values.transpose(0, 2, 1).flatten()[:count])


@pytest.mark.parametrize(
    ("nonce", "first_tile"), [(1, 0), (2**63 + 5, 2**28 - 1)], ids=["start", "counter carries"]
)
def test_stream(device, dtype, nonce, first_tile):
    sizes, tiles = (2100, 1, 256), (0, 9, 10)
    buffer = torch.randn(sum(sizes) + 1, device=device).to(dtype)
    before = buffer.cpu().double()
    run("add_noise", list(buffer[:-1].split(sizes)), 2.0, 3.0, KEY, nonce, first_tile)
    z = torch.cat([gaussians(nonce, first_tile + t, n) for t, n in zip(tiles, sizes, strict=True)])
    after, expected = buffer.cpu().double(), (before[:-1] + 2 * z) / 3
    torch.testing.assert_close(after[:-1], expected, rtol=torch.finfo(dtype).eps, atol=4e-6)
    assert after[-1] == before[-1]


@pytest.mark.parametrize("nonce", [1, 2**32])
def test_correlated_stream(device, dtype, nonce):
    values = torch.randn(2100, device=device).to(dtype)
    before = values.cpu().double()
    run("add_noise", [values], 2.0, 3.0, KEY, nonce, 4, 0.875)
    z = gaussians(nonce, 4, 2100) - 0.875 * gaussians(nonce - 1, 4, 2100)
    expected = (before + 2 * z) / 3
    torch.testing.assert_close(
        values.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=8e-6
    )
