"""Both trainers on two real ranks, over gloo on loopback. One launch serves all cases."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.integrations import test_huggingface as huggingface
from tests.integrations import test_lightning as lightning
from tests.integrations import two_ranks
from tests.integrations.trainers import LEARNING_RATE, Reference, assert_noise, epsilon_of

pytestmark = pytest.mark.slow


def launch(folder, bounds):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", two_ranks.__name__]
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        [*command, str(folder), *map(repr, bounds)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, **environment, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_two_ranks_are_one_process(tmp_path):
    models = {kind: two_ranks.seeded(build) for kind, (_, build) in two_ranks.KINDS.items()}
    truths = {
        "trainer": Reference(models["trainer"], huggingface.own_loss(huggingface.records())),
        "lightning": lightning.reference(models["lightning"]),
    }
    ended = launch(tmp_path, [truth.bound for truth in truths.values()])
    assert (tmp_path / "1.pt").exists(), ended.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for kind, truth in truths.items():
        truth.assert_reached(first[kind, "exact"], two_ranks.DRAWS)
        assert_noise(first[kind, "noise"] - truth.start, LEARNING_RATE * 2.0 * truth.bound / 6)
        assert first[kind, "resumed"][1] == pytest.approx(epsilon_of(1.5, 0.5, 3))

    # A rank was killed in the third step. One process takes the last two.
    assert ended.returncode != 0 and "SIGKILL" in ended.stderr
    trainer = huggingface.make(tmp_path / "killed", noise_multiplier=3.0)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.accountant.history == ((1.5, 0.5, 2), (3.0, 0.5, 2))
