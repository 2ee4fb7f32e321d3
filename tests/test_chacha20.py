"""The truth of the noise tests is itself ChaCha20."""

import random
import struct

import pytest

from tests.chacha20 import blocks

# RFC 8439's section 2.3.2, and the first vector of its appendix A.1.
VECTORS = [
    (
        bytes(range(32)),
        "01000000 00000009 0000004a 00000000",
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
        "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e",
    ),
    (
        bytes(32),
        "00000000 00000000 00000000 00000000",
        "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"
        "da41597c5157488d7724e03fb8d84a376a43b8f41518a11cc387b669b2ee6586",
    ),
]


@pytest.mark.parametrize(("key", "position", "expected"), VECTORS, ids=["2.3.2", "A.1"])
def test_the_vectors_of_rfc_8439(key, position, expected):
    counter, nonce = struct.unpack("<2Q", bytes.fromhex(position))
    assert blocks(key, nonce, counter, 1).astype("<u4").tobytes().hex() == expected


@pytest.mark.parametrize("first", [0, 2**32 - 2, 2**63 + 7])
def test_it_agrees_with_cryptography(first):
    ciphers = pytest.importorskip("cryptography.hazmat.primitives.ciphers")
    draw = random.Random(first)
    key, nonce = draw.randbytes(32), draw.getrandbits(64)
    # A cipher for each block: libraries differ on what follows block 2³² − 1.
    for n, block in enumerate(blocks(key, nonce, first, 4), first):
        algorithm = ciphers.algorithms.ChaCha20(key, struct.pack("<2Q", n, nonce))
        expected = ciphers.Cipher(algorithm, None).encryptor().update(bytes(64))
        assert block.astype("<u4").tobytes() == expected
