"""Run by torchrun for `test_torchrun.py`: the Hugging Face trainers under FSDP2."""

import os
import sys
from pathlib import Path

import pytest
import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import FSDPModule

from tests.integrations import test_huggingface as huggingface
from tests.integrations import test_trl as with_trl
from tests.integrations.trainers import USERS, script_draws, script_users
from tests.integrations.two_ranks import DRAWS, TRAINER, seeded

USER_DRAWS = [[0, 1, 2, 4], [], [1], [0, 2, 3]]
SHARDED = TRAINER | {"fsdp": True}
PACKING = with_trl.PACKING | SHARDED


def tied_llama():
    return with_trl.llama(tie_word_embeddings=True)


def plain(folder, model, args=(), **options):
    data = [one | {"user": user} for one, user in zip(huggingface.records(), USERS, strict=True)]
    return huggingface.make(folder, model, data, args=SHARDED | dict(args), **options)


def fine_tuning(folder, model, args=(), **options):
    data = with_trl.dataset("chats")
    return with_trl.make(
        folder, with_trl.DPSFTTrainer, model, data, PACKING | dict(args), **options
    )


def preferences(folder, model, args=(), **options):
    data = with_trl.dataset("pairs")
    return with_trl.make(
        folder, with_trl.DPDPOTrainer, model, data, SHARDED | dict(args), **options
    )


BY_USER, FUSED = with_trl.BY_USER, with_trl.FUSED
PAIRS = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1}
CASES = {
    "records": (plain, lambda: huggingface.gpt2(n_inner=256), PAIRS, {}),
    "users": (plain, with_trl.llama, PAIRS, BY_USER | FUSED),
    "packed": (fine_tuning, tied_llama, {}, BY_USER),
    "packed_lora": (fine_tuning, huggingface.lora, {}, FUSED),
    "pairs": (preferences, huggingface.lora, PAIRS, {}),
    "bf16": (plain, tied_llama, PAIRS | {"bf16": True, "learning_rate": 0.005}, FUSED),
}


def shard_on_cpus():
    """Accelerate turns FSDP on for accelerators only. This sets what it would set for them."""
    start = AcceleratorState.__init__

    def start_sharded(state, *args, fsdp_plugin=None, **kwargs):
        start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = start_sharded


def whole_weights(model):
    assert isinstance(model, FSDPModule)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    shards = (one.detach() for one in model.parameters() if one.requires_grad)
    return torch.cat([one.full_tensor().double().flatten() for one in shards])


def trained(folder, case, draws, args=(), resume=None, **options):
    make, build, own_args, own_options = CASES[case]
    rank, args = int(os.environ["RANK"]), own_args | {"max_steps": len(draws)} | dict(args)
    trainer = make(folder, seeded(build), args, **own_options | options)
    with pytest.MonkeyPatch.context() as patch:
        draws = draws[2:] if resume else draws
        if "privacy_unit" in own_options:
            script_users(patch, draws)
        else:
            script_draws(patch, [[i for i in draw if i % 2 == rank] for draw in draws])
        trainer.train(resume)
    torch.distributed.barrier()
    return trainer


def draws_of(case):
    return USER_DRAWS if "privacy_unit" in CASES[case][3] else DRAWS


def main(folder, bounds):
    shard_on_cpus()
    found = {}
    for case, bound in zip(CASES, bounds, strict=True):
        saving = {"save_strategy": "steps", "save_steps": 2}
        trainer = trained(folder / case, case, draws_of(case), saving, max_grad_norm=bound)
        found[case] = whole_weights(trainer.model)
    for case, kind in (("users", "FULL"), ("users", "SHARDED"), ("packed_lora", "FULL")):
        place, draws = folder / f"{case}-{kind}", draws_of(case)
        args = saving | {"optim": "adamw_torch", "learning_rate": 0.01}
        args["fsdp_config"] = {"state_dict_type": f"{kind}_STATE_DICT"}
        straight = trained(place, case, draws, args)
        resumed = trained(place, case, draws, args, resume=str(place / "checkpoint-2"))
        models = (whole_weights(trainer.model) for trainer in (straight, resumed))
        found[case, kind] = *models, len(resumed.accountant)
    noisy = trained(folder / "noise", "records", [[]], noise_multiplier=2.0, max_grad_norm=1.0)
    found["noise"] = whole_weights(noisy.model)
    for make, form in ((plain, None), (fine_tuning, "chats")):
        data = huggingface.records() if form is None else with_trl.dataset(form)
        args = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 2}
        trainer = make(folder / "eval", seeded(tied_llama), args, eval_dataset=data)
        trainer.train()
        found["evaluations", form] = sum("eval_loss" in log for log in trainer.state.log_history)
    torch.save(found, folder / f"{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [float(bound) for bound in sys.argv[2:]])
