"""fastdp leaves the process as it found it. Other tests' clippers would hide that."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, sys, torch, fastdp
from torch import nn

model = nn.Sequential(nn.Linear(3, 3), nn.PReLU())
fastdp.Clipper(model, 1.0).backward(model(torch.randn(4, 3)).sum(1))
compiler = ("torch._dynamo", "torch._inductor", "torch._functorch.config", "fastdp._engine.compile")
assert not sys.modules.keys() & compiler, sys.modules.keys() & compiler
del model

import torch._functorch.config as config

def state():
    gc.collect()
    return len(nn.modules.module._global_module_registration_hooks), config.donated_buffer

assert state() == (0, True)
model, other = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), nn.Linear(1, 1)
compiled, last = torch.compile(model, backend="aot_eager"), fastdp.Clipper(other, 1.0)
for _ in range(2):
    clipper = fastdp.Clipper(model, 1.0, schedule="two_pass")
    clipper.backward(compiled(torch.randn(4, 3)))
    clipper.remove()
    model.zero_grad()
    assert state() == ((1, False) if last else (0, True))
    other = last = None
    assert state() == (0, True)
"""


@pytest.mark.slow
def test_the_compiler_loads_on_first_use_and_nothing_outlives_the_last_clipper():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
