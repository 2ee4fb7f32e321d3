"""Words too rare for any search of the stream to find."""

import itertools
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent


def test_the_ends_of_both_words(tmp_path):
    compiler, program = shlex.split(os.environ.get("CXX", "c++")), tmp_path / "box_muller"
    flags = ["-std=c++17", "-O1", f"-I{HERE.parents[2] / 'csrc'}"]
    subprocess.run([*compiler, *flags, HERE / "box_muller.cpp", "-o", program], check=True)
    powers = [2**bit + step for bit in range(32) for step in (-1, 0)]
    evens = [*powers, *(2**32 - 1 - power for power in powers), 0xB504F333, 0xB504F400]
    # Either side of each eighth of a turn, with both ends of the low byte.
    odds = [(n * 2**29 + step) % 2**32 for n in range(8) for step in (-256, -1, 0, 255)]
    words = np.array(list(itertools.product(evens, odds)))
    text = "\n".join(f"{even} {odd}" for even, odd in words)
    printed = subprocess.run([program], input=text, capture_output=True, text=True, check=True)
    values = np.loadtxt(printed.stdout.splitlines())

    even, odd = words.T
    radius = np.sqrt(-2 * np.log((even * 256 + odd % 256 + 0.5) / 2**40))
    angle = 2 * np.pi * (odd // 256 + 0.5) / 2**24
    truth = np.stack([radius * np.cos(angle), radius * np.sin(angle)] * 2, 1)
    np.testing.assert_allclose(values, truth, rtol=8 * 2.0**-24)
    assert values.max() > 7.5 and values.min() < -7.5
