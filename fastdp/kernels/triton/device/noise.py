# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors
"""Gaussian noise from the ChaCha20 stream that `reference/noise.py` defines."""

import triton
import triton.language as tl

from fastdp.kernels.triton.device.table import find_entry, pointer


@triton.jit
def _rotate(x, BITS: tl.constexpr):
    return (x << BITS) | (x >> (32 - BITS))


@triton.jit
def _quarter(a, b, c, d):
    a += b
    d = _rotate(d ^ a, 16)
    c += d
    b = _rotate(b ^ c, 12)
    a += b
    d = _rotate(d ^ a, 8)
    c += d
    return a, _rotate(b ^ c, 7), c, d


@triton.jit
def _halves(pair):
    return pair.to(tl.uint32), (pair >> 32).to(tl.uint32)


@triton.jit
def _add(values, places, count, noise, divisor):
    value = tl.load(values + places, places < count).to(tl.float32)
    tl.store(values + places, tl.div_rn(value + noise, divisor), places < count)


@triton.jit
def _keystream(k0, k1, k2, k3, nonce, counter):
    """The 16 words of each of the blocks that `counter` numbers."""
    wide, zero = tl.zeros(counter.shape, tl.int64), tl.zeros(counter.shape, tl.uint32)
    x0, x1, x2, x3 = zero + 0x61707865, zero + 0x3320646E, zero + 0x79622D32, zero + 0x6B206574
    x4, x5 = _halves(wide + k0)
    x6, x7 = _halves(wide + k1)
    x8, x9 = _halves(wide + k2)
    x10, x11 = _halves(wide + k3)
    x12, x13 = _halves(counter)
    x14, x15 = _halves(wide + nonce)
    s = (x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, x10, x11, x12, x13, x14, x15)
    for _ in range(10):
        x0, x4, x8, x12 = _quarter(x0, x4, x8, x12)
        x1, x5, x9, x13 = _quarter(x1, x5, x9, x13)
        x2, x6, x10, x14 = _quarter(x2, x6, x10, x14)
        x3, x7, x11, x15 = _quarter(x3, x7, x11, x15)
        x0, x5, x10, x15 = _quarter(x0, x5, x10, x15)
        x1, x6, x11, x12 = _quarter(x1, x6, x11, x12)
        x2, x7, x8, x13 = _quarter(x2, x7, x8, x13)
        x3, x4, x9, x14 = _quarter(x3, x4, x9, x14)
    return (
        x0 + s[0], x1 + s[1], x2 + s[2], x3 + s[3], x4 + s[4], x5 + s[5], x6 + s[6], x7 + s[7],
        x8 + s[8], x9 + s[9], x10 + s[10], x11 + s[11],
        x12 + s[12], x13 + s[13], x14 + s[14], x15 + s[15],
    )  # fmt: skip


@triton.jit
def _box_muller(even, odd, std):
    n = (even.to(tl.int64) << 8) | (odd & 0xFF).to(tl.int64)
    radius = std * tl.sqrt_rn(-2 * tl.log((n.to(tl.float32) + 0.5) * 2.0**-40))
    angle = ((odd >> 8).to(tl.float32) + 0.5) * (6.283185307179586 * 2.0**-24)
    return radius * tl.cos(angle), radius * tl.sin(angle)


@triton.jit(do_not_specialize=["tensors", "k0", "k1", "k2", "k3", "nonce"])
def add_gaussians(
    table, tensors, like, std, divisor, correlation,
    k0: tl.int64, k1: tl.int64, k2: tl.int64, k3: tl.int64, nonce: tl.int64,
    BLOCKS: tl.constexpr, CORRELATED: tl.constexpr,
):  # fmt: skip
    """values ← (values + std·(z − correlation·z′)) / divisor, where z′ has the nonce before.

    The entries are `(address, count, first tile)`. One program takes BLOCKS cipher blocks of 16
    values of one tensor.
    """
    entry, piece = find_entry(table, tensors, 3, tl.program_id(0))
    values, count, first_tile = pointer(entry, like), tl.load(entry + 1), tl.load(entry + 2)
    block = piece * BLOCKS + tl.arange(0, BLOCKS)
    words = _keystream(k0, k1, k2, k3, nonce, first_tile * 16 + block)
    if CORRELATED:
        earlier = _keystream(k0, k1, k2, k3, nonce - 1, first_tile * 16 + block)
    places = block // 16 * 256 + block % 16
    for k in tl.static_range(8):
        first, second = _box_muller(words[2 * k], words[2 * k + 1], std)
        if CORRELATED:
            first_before, second_before = _box_muller(earlier[2 * k], earlier[2 * k + 1], std)
            first, second = first - correlation * first_before, second - correlation * second_before
        _add(values, places + 32 * k, count, first, divisor)
        _add(values, places + 32 * k + 16, count, second, divisor)
