"""Both trainers on two real ranks, over gloo on loopback. One launch serves many cases."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
import trl

from tests.integrations import sharded_ranks, two_ranks
from tests.integrations import test_huggingface as huggingface
from tests.integrations import test_lightning as lightning
from tests.integrations import test_trl as with_trl
from tests.integrations.trainers import (
    LEARNING_RATE,
    Reference,
    assert_noise,
    by_user,
    epsilon_of,
    weights,
)

pytestmark = pytest.mark.slow


def launch(script, folder, bounds):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", script.__name__]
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
    ended = launch(two_ranks, tmp_path, [truth.bound for truth in truths.values()])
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


def sharded_truth(folder, case):
    make, build, _, options = sharded_ranks.CASES[case]
    model, loss = two_ranks.seeded(build), huggingface.own_loss(huggingface.records())
    if make is sharded_ranks.fine_tuning:
        data = with_trl.dataset("chats")
        loss = with_trl.own_loss(folder, trl.SFTTrainer, model, data, with_trl.PACKING)
    elif make is sharded_ranks.preferences:
        loss = with_trl.own_loss(folder, trl.DPOTrainer, model, with_trl.dataset("pairs"), {})
    if "privacy_unit" in options:
        return Reference(model, by_user(loss), range(5))
    return Reference(model, loss)


def test_two_sharded_ranks_are_one_process(tmp_path):
    truths = {case: sharded_truth(tmp_path, case) for case in sharded_ranks.CASES}
    ended = launch(sharded_ranks, tmp_path, [truth.bound for truth in truths.values()])
    assert ended.returncode == 0, ended.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for case, truth in truths.items():
        draws = sharded_ranks.draws_of(case)
        if case == "bf16":  # Its learning rate is a hundredth, so that rounding does not add up.
            truth.assert_reached(first[case], draws, divisor=600, tolerance=0.05)
        else:
            truth.assert_reached(first[case], draws, tolerance=3e-4)
    assert_noise(first["noise"] - truths["records"].start, LEARNING_RATE * 2.0 / 6)
    for key in (("users", "FULL"), ("users", "SHARDED"), ("packed_lora", "FULL")):
        straight, resumed, steps = first[key]
        torch.testing.assert_close(resumed, straight, rtol=0, atol=1e-6)
        assert steps == len(sharded_ranks.draws_of(key[0]))
    assert first["evaluations", None] == first["evaluations", "chats"] == 2
    saved = hf.LlamaForCausalLM.from_pretrained(tmp_path / "users/checkpoint-4")
    assert torch.equal(weights(saved), first["users"])
