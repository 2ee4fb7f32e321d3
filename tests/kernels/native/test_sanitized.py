"""Runs this folder's tests under AddressSanitizer, with csrc/cuda compiled for the host."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
ISA_FLAGS = {"baseline": [], "avx2": AVX2, "avx512": ["-march=skylake-avx512"]}


def gcc(*arguments, folder=None):
    command = ["g++", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(folder, isas):
    csrc = ROOT / "csrc"
    common = ["-std=c++17", "-fPIC", "-c", f"-I{csrc}", f"-I{HERE / 'shim'}"]
    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    digests = ['-DFASTDP_INTERFACE_DIGEST=""', '-DFASTDP_SOURCE_DIGEST=""']
    checked = ["-O1", "-g1", *SANITIZERS]
    units = [
        [csrc / "bindings.cpp", "-fvisibility=hidden", *includes],
        [csrc / "build_info.cpp", *digests],
        [csrc / "cpu/dispatch.cpp"],
        [csrc / "cpu/threads.cpp", "-fopenmp"],
        [HERE / "shim/fibers.cpp", "-O2", "-fcf-protection=none"],
        ["-xc++", csrc / "cuda/kernels.cu", *checked],
        *([csrc / "cpu/kernels.cpp", f"-DFASTDP_ISA={i}", *ISA_FLAGS[i], *checked] for i in isas),
    ]
    for n, unit in enumerate(units):
        gcc(*common, *unit, "-o", f"{n}.o", folder=folder)
    # The dispatcher then finds the baseline kernels under the other names too.
    table = {isa: f"_ZN6fastdp3cpu{len(isa) + 8}kernels_{isa}E" for isa in ISA_FLAGS}
    aliases = [f"-Wl,--defsym={table[i]}={table['baseline']}" for i in table if i not in isas]
    module = folder / "_C.so"
    gcc("-shared", "-fopenmp", *SANITIZERS, *folder.glob("*.o"), *aliases, "-o", module)
    return module


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux")
def test_cuda_source_and_cpu_kernels_under_address_sanitizer(tmp_path):
    # The sanitizer sees every access only at the baseline: the others use masked instructions.
    isas = list(ISA_FLAGS) if os.environ.get("FASTDP_TEST_ALL_ISAS") else ["baseline"]
    # With the C++ runtime, or the sanitizer cannot intercept exceptions in a C program.
    runtimes = [gcc(f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    environment = {
        **os.environ,
        "FASTDP_TEST_MODULE": str(build(tmp_path, isas)),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTEST_ADDOPTS": "",
    }
    selection = " or ".join(["emulated", *isas])
    options = ["-v", "-x", "--capture=sys", "-p", "no:cacheprovider", "-k", selection]
    command = [sys.executable, "-m", "pytest", HERE, *options]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[:5000]
    for name in ("linear", "conv", "kept", "noise", "launches"):
        assert re.search(rf"test_{name}\.py::\S+emulated\S* PASSED", done.stdout), name
