"""Times a step of the private trainers, as a ratio to TRL's own on the same records.

A step lasts from one `on_step_end` to the next, so it includes loading, collating and logging.
"""

import argparse
import copy
import os
import statistics
import tempfile
import time
from typing import Any, NamedTuple

import language_models
import torch
from measure import environment

VOCABULARY, RECORDS = 8192, 16
_UNTIMED = 3


class Job(NamedTuple):
    kind: str
    config: dict[str, Any]
    privacy: dict[str, Any]


_PACKING, _BY_USER = {"packing": True, "max_length": 256}, {"privacy_unit": "user"}
JOBS = {
    "sft": Job("sft", {}, {}),
    "packed": Job("sft", _PACKING, {}),
    "users": Job("sft", {}, _BY_USER),
    "users_packed": Job("sft", _PACKING, _BY_USER),
    "dpo": Job("dpo", {}, {}),
}
# The clipper's options. Activations are checkpointed throughout, as TRL has it by default.
SETTINGS = {"lora": {}, "full": {}, "full_one_pass": {"schedule": "one_pass"}}


def _records(kind: str, longest: int) -> list[dict[str, Any]]:
    generator = torch.Generator().manual_seed(0)

    def text(most: int) -> str:
        length = int(torch.randint(most // 4, most, (), generator=generator))
        ids = torch.randint(2, VOCABULARY, (length,), generator=generator)
        return "".join(f" w{number}" for number in ids.tolist())

    if kind == "sft":  # Four users, of 2 to 6 records.
        return [{"text": text(longest), "user": i * i % 11 % 5} for i in range(RECORDS)]
    parts = ("prompt", "chosen", "rejected")
    return [{part: text(longest // 2) for part in parts} for _ in range(RECORDS // 2)]


def _trainer(job: Job, setting: str, width: int, steps: int, is_private: bool, folder: str) -> Any:
    hf = language_models.import_transformers()
    import datasets
    import peft
    import tokenizers
    import trl

    from fastdp.integrations.trl import DPDPOTrainer, DPSFTTrainer

    datasets.disable_progress_bars()
    hf.logging.set_verbosity_error()
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    model: Any = language_models.llama(4, width, VOCABULARY, 1024, mlp=11 * width // 4).model
    records = _records(job.kind, width // 4)
    options: dict[str, Any] = {}
    if setting == "lora":
        options["peft_config"] = peft.LoraConfig(r=16, target_modules="all-linear")
    elif job.kind == "dpo":
        options["ref_model"] = copy.deepcopy(model)
    if is_private:
        options |= job.privacy | {"noise_multiplier": 1.0, "target_delta": 1e-5, "sample_rate": 1.0}
        options["clipper_options"] = SETTINGS[setting]
    kinds = {
        "sft": (trl.SFTConfig, trl.SFTTrainer, DPSFTTrainer),
        "dpo": (trl.DPOConfig, trl.DPOTrainer, DPDPOTrainer),
    }
    config, *trainers = kinds[job.kind]
    on_gpu = torch.cuda.is_available()
    args = config(
        folder,
        max_steps=_UNTIMED + steps,
        per_device_train_batch_size=len(records),
        use_cpu=not on_gpu,
        bf16=on_gpu,
        save_strategy="no",
        disable_tqdm=True,
        **job.config,
    )
    trainer = trainers[is_private](
        model=model,
        args=args,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=hf.TokenizersBackend(tokenizer_object=backend, eos_token="w1"),
        **options,
    )
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def _step_seconds(trainer: Any) -> list[float]:
    hf, ends = language_models.import_transformers(), []

    def note_end(*_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    trainer.add_callback(type("Clock", (hf.TrainerCallback,), {"on_step_end": note_end})())
    trainer.train()
    return torch.tensor(ends, dtype=torch.float64).diff()[_UNTIMED - 1 :].tolist()


def measure(job: str, setting: str, width: int, rounds: int, steps: int) -> tuple[float, float]:
    """The median seconds of TRL's step and of the private one. They take turns."""
    seconds: list[list[float]] = [[], []]
    with tempfile.TemporaryDirectory() as folder:
        for is_private in (False, True) * rounds:
            trainer = _trainer(JOBS[job], setting, width, steps, is_private, folder)
            seconds[is_private] += _step_seconds(trainer)
    return statistics.median(seconds[0]), statistics.median(seconds[1])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3, help="timed in each round")
    args = parser.parse_args(argv)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    print(environment("cuda" if torch.cuda.is_available() else "cpu"))
    print("| Job | Setting | TRL, ms | Private, as a ratio |\n|---|---|--:|--:|")
    for job in args.jobs:
        for setting in args.settings:
            stock, private = measure(job, setting, args.width, args.rounds, args.steps)
            print(f"| {job} | {setting} | {1e3 * stock:,.0f} | {private / stock:.2f} |", flush=True)


if __name__ == "__main__":
    main()
