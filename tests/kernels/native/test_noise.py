import math
import struct

import numpy as np
import pytest
import torch
from scipy import stats

from fastdp.kernels.reference import noise as reference
from tests import chacha20

KEY = [0x03020100 + 0x04040404 * n for n in range(7)] + [0xFFFEFDFC]
NONCE = 0xF1234567_89ABCDEF


def true_noise(size, first_tile=0, nonce=NONCE):
    """From an independent ChaCha20, with Box-Muller in float64."""
    key, tiles = struct.pack("<8I", *KEY), math.ceil(size / 256)
    words = chacha20.blocks(key, nonce, 16 * first_tile, 16 * tiles).reshape(-1, 16, 8, 2)
    even, odd = words[..., 0], words[..., 1]
    radius = np.sqrt(-2 * np.log((even * 256 + odd % 256 + 0.5) / 2**40))
    angle = 2 * np.pi * (odd // 256 + 0.5) / 2**24
    pairs = np.stack([radius * np.cos(angle), radius * np.sin(angle)], -1)
    return torch.from_numpy(pairs.reshape(-1, 16, 16).transpose(0, 2, 1).flatten()[:size])


def draw(native, size, first_tile=0, key=KEY, nonce=NONCE):
    values = torch.zeros(size, device=native.device)
    native.add_noise([values], 1.0, 1.0, key, nonce, first_tile)
    return values.cpu()


@pytest.mark.parametrize("first_tile", [0, 2**28 - 3, 2**32 - 3, 2**59])
def test_the_stream_is_chacha20(native, first_tile):
    native.check(draw(native, 9000, first_tile), true_noise(9000, first_tile))


# Found by searching the stream: tiles whose words give the largest radii, and the smallest.
@pytest.mark.parametrize(("tile", "extreme"), [(18232714, "large"), (15160990, "small")])
def test_extreme_words(native, tile, extreme):
    truth = true_noise(256, tile)
    radii = truth.view(8, 2, 16).norm(dim=1)
    assert radii.max() > 6.4 if extreme == "large" else radii.min() < 1e-4
    native.check(draw(native, 256, tile), truth)


@pytest.mark.parametrize("sizes", [[1, 255, 256, 257, 15, 4097, 17], list(range(1, 400, 2))])
def test_adds_divides_and_rounds_once(native, dtype, sizes):
    tensors = [native.randn(size, dtype=dtype) for size in sizes]
    before, tile = [tensor.cpu().double() for tensor in tensors], 5
    native.add_noise(tensors, 0.75, 3.0, KEY, NONCE, tile)
    for tensor, start in zip(tensors, before, strict=True):
        noise = 0.75 * true_noise(len(start), tile)
        native.check(tensor.cpu(), (start + noise) / 3, (start.abs() + noise.abs()) / 3)
        tile += math.ceil(len(start) / 256)


def test_matches_the_reference(native):
    tensors = [native.randn(size) for size in (300, 5, 1000)]
    expected = [tensor.clone() for tensor in tensors]
    native.add_noise(tensors, 2.0, 4.0, KEY, NONCE, 7)
    reference.add_noise(expected, 2.0, 4.0, KEY, NONCE, 7)
    torch.testing.assert_close(tensors, expected)


@pytest.mark.parametrize("divisor", [1.0, 2.0, 3.0, 1000.0, 0.75])
def test_16_bit_results_round_as_torch_does(native, divisor):
    bits = torch.arange(-(2**15), 2**15).short()
    for values in (bits.view(torch.bfloat16), bits.view(torch.float16)):
        result = values.to(native.device, copy=True)
        native.add_noise([result], 0.0, divisor, KEY, NONCE, 0)
        expected = (values.float() / torch.tensor([divisor])).to(values.dtype)
        torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_neighbouring_memory_is_left_alone(native, dtype):
    whole = native.randn(600, dtype=dtype).zero_()
    native.add_noise([whole[1:20], whole[301:560]], 1.0, 1.0, KEY, NONCE, 0)
    assert whole.nonzero().flatten().tolist() == [*range(1, 20), *range(301, 560)]


def test_repeats(native):
    def run():
        tensors = [torch.zeros(size, device=native.device) for size in (9000, 3, 20_000, 700)]
        native.add_noise(tensors, 1.0, 1.0, KEY, NONCE, 0)
        return tensors

    native.check_repeats(run)


def test_the_distribution_and_its_tails(native):
    size = 1 << 22
    z = draw(native, size).double()
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert abs((z**power).mean() - mean) < 4 * math.sqrt(variance / size)
    assert stats.chisquare(torch.special.ndtr(z).histc(1000, 0, 1)).pvalue > 1e-3
    for threshold in (3, 4, 4.5):
        for count in ((z > threshold).sum(), (z < -threshold).sum()):
            assert stats.binomtest(int(count), size, stats.norm.sf(threshold)).pvalue > 1e-3
    # Neighbouring blocks, the two values of a pair, and neighbouring tiles.
    for values in (z, (z * z - 1) / math.sqrt(2)):
        for lag in (1, 16, 256):
            assert abs(values[lag:] @ values[:-lag]) < 4 * math.sqrt(size)


def test_every_word_of_key_and_nonce_matters(native):
    keys = [[word ^ (n == changed) for n, word in enumerate(KEY)] for changed in range(8)]
    streams = [draw(native, 512, key=key) for key in (KEY, *keys)]
    streams += [draw(native, 512, nonce=NONCE ^ bit) for bit in (1, 1 << 32)]
    assert torch.stack(streams).corrcoef().triu(1).abs().max() < 0.2


def test_correlated_noise_takes_in_the_stream_of_the_nonce_before(native, dtype):
    tensors, nonce = [native.randn(size, dtype=dtype) for size in (300, 5, 4097)], 2**32
    before, tile = [tensor.cpu().double() for tensor in tensors], 5
    native.add_noise(tensors, 0.75, 3.0, KEY, nonce, tile, 0.875)
    for tensor, start in zip(tensors, before, strict=True):
        z, earlier = (0.75 * true_noise(len(start), tile, one) for one in (nonce, nonce - 1))
        size = start.abs() + z.abs() + earlier.abs()
        native.check(tensor.cpu(), (start + z - 0.875 * earlier) / 3, size / 3)
        tile += math.ceil(len(start) / 256)
