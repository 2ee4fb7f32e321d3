"""Run by torchrun for `test_torchrun.py`. Each rank saves what it ends with, and then one dies."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

from tests.integrations import test_huggingface as huggingface
from tests.integrations import test_lightning as lightning
from tests.integrations.trainers import script_draws, weights

# Rank 0 has the even records. Each rank is empty once, both are once, and they differ in batches.
DRAWS = [[0, 2, 3, 4, 6, 8, 10], [], [5], [2, 4], [1, 2, 7, 9, 10]]
# Three records for each rank and step.
TRAINER = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
TRAINER |= {"use_cpu": True, "ddp_backend": "gloo", "ddp_timeout": 60}
LIGHTNING = {"accelerator": "cpu", "strategy": "ddp", "devices": 2, "accumulate_grad_batches": 3}


def with_trainer(folder, model, steps, privacy, resume=False, callbacks=None):
    args = TRAINER | {"max_steps": steps, "save_strategy": "steps", "save_steps": 1}
    trainer = huggingface.make(folder, model, args=args, callbacks=callbacks, **privacy)
    trainer.train(str(folder / "checkpoint-1") if resume else None)
    torch.distributed.barrier()
    return trainer


def with_lightning(folder, module, steps, privacy, resume=False):
    trainer, callback = lightning.make(
        folder, privacy, [lightning.SavesEachBatch()], max_steps=steps, max_epochs=-1, **LIGHTNING
    )
    path = folder / "0-2" if resume else None
    trainer.fit(module, lightning.loader(batch_size=1), ckpt_path=path)
    return callback


def seeded(build):
    torch.manual_seed(0)
    return build()


KINDS = {
    "trainer": (with_trainer, lambda: huggingface.gpt2(n_inner=256)),
    "lightning": (with_lightning, lambda: lightning.Tokens(width=96)),
}


class Dies(hf.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == 2 and args.process_index == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def main(folder, bounds):
    rank, found = int(os.environ["RANK"]), {}
    for (kind, (train, build)), bound in zip(KINDS.items(), bounds, strict=True):
        for case, draws, noise in (("exact", DRAWS, 0.0), ("noise", [[]], 2.0)):
            model, privacy = seeded(build), {"noise_multiplier": noise, "max_grad_norm": bound}
            if rank == 1:  # DDP starts all ranks from rank 0's weights.
                model = build()
            with pytest.MonkeyPatch.context() as patch:
                script_draws(patch, [[i for i in draw if i % 2 == rank] for draw in draws])
                train(folder / kind / case, model, len(draws), privacy)
            found[kind, case] = weights(model)
        # With the real sampler.
        train(folder / kind, seeded(build), 1, {"noise_multiplier": 1.5})
        model = seeded(build)
        run = train(folder / kind, model, 3, {"noise_multiplier": 1.5}, resume=True)
        found[kind, "resumed"] = weights(model), run.epsilon
    torch.save(found, folder / f"{rank}.pt")
    privacy = {"noise_multiplier": 1.5}
    with_trainer(folder / "killed", huggingface.gpt2(), 4, privacy, callbacks=[Dies()])


if __name__ == "__main__":
    main(Path(sys.argv[1]), [float(bound) for bound in sys.argv[2:]])
