"""ChaCha20 as RFC 8439 writes it, for the noise tests. It shares no code with fastdp."""

import numpy as np

COLUMNS = [(0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15)]
DIAGONALS = [(0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)]


def _quarter_round(x, a, b, c, d):
    for total, term, mixed, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
        x[total] += x[term]
        x[mixed] ^= x[total]
        x[mixed] = x[mixed] << bits | x[mixed] >> (32 - bits)


def blocks(key, nonce, first, count):
    """The words `[count, 16]` from block `first` on. Counter and nonce have 64 bits each."""
    head, tail = b"expand 32-byte k" + key, nonce.to_bytes(8, "little")
    states = b"".join(head + n.to_bytes(8, "little") + tail for n in range(first, first + count))
    start = np.frombuffer(states, "<u4").reshape(count, 16).T
    x = start.copy()
    for _ in range(10):
        for words in COLUMNS + DIAGONALS:
            _quarter_round(x, *words)
    return (x + start).T.astype(np.int64)
