import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda import simulation


def test_the_cuda_tests_pass_on_the_simulated_device(request):
    if reason := simulation.why_missing():
        (pytest.fail if os.environ.get("FASTDP_REQUIRE_SIMULATED_CUDA") else pytest.skip)(reason)
    command = [sys.executable, "-m", "pytest", "-q", "--simulate-cuda", str(Path(__file__).parent)]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
