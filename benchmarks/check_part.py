"""Runs `python -m fastdp check` on every n-th kernel, so that n processes can share the compiling.

Usage: check_part.py INDEX N [options of the check]
"""

import sys

from fastdp.__main__ import main
from fastdp.ops import backends

if __name__ == "__main__":
    index, parts, *options = sys.argv[1:]
    kernels = list(backends.package("torch").KERNELS)[int(index) :: int(parts)]
    raise SystemExit(main(["check", *options, "--kernel", *kernels]))
