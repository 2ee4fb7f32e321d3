"""Fine-tunes a chat model privately for each user, with LoRA and packing.

The chats are a JSON Lines file in UTF-8. Each line has "messages", a list of {"role", "content"},
and "user", whose value is the unit of privacy. Run the same command again to resume.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

_TURN = ("role", "content")


def _checked(line: str) -> dict[str, Any]:
    chat = json.loads(line)
    if not isinstance(chat, dict):
        raise ValueError("it is not a JSON object")
    user, messages = chat.get("user"), chat.get("messages")
    if type(user) not in (str, int) or not str(user).strip():
        raise ValueError('"user" must be a string or an integer')
    turns = messages if isinstance(messages, list) else []
    fields = [
        turn.get(name) if isinstance(turn, dict) else None for turn in turns for name in _TURN
    ]
    if not fields or not all(isinstance(field, str) for field in fields):
        raise ValueError('"messages" must be a list of {"role": text, "content": text}')
    # So that 7, "7" and "7 " are one user.
    return {
        "user": str(user).strip(),
        "messages": [{key: turn[key] for key in _TURN} for turn in turns],
    }


def read_chats(path: Path) -> list[dict[str, Any]]:
    chats = []
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    for number, line in enumerate(lines, 1):
        try:
            chats += [_checked(line)] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"Line {number} of {path} is not a chat: {error}") from None
    if not chats:
        raise ValueError(f"{path} holds no chats")
    return chats


def finetune(chats: list[dict[str, Any]], args: argparse.Namespace) -> None:
    # These take seconds to import, which --help and a bad file need not wait for.
    import datasets
    import peft
    import torch
    import trl
    from transformers.trainer_utils import get_last_checkpoint

    from fastdp.integrations.trl import DPSFTTrainer

    trainer = DPSFTTrainer(
        model=args.model,
        args=trl.SFTConfig(
            output_dir=args.output,
            packing=True,
            max_length=args.max_length,
            per_device_train_batch_size=2,  # Rows of max_length in memory at once.
            gradient_accumulation_steps=(args.users_per_step + 1) // 2,
            max_steps=args.steps,
            learning_rate=args.learning_rate,
            save_steps=args.save_steps,
            save_total_limit=2,
            logging_steps=args.save_steps,
            use_cpu=not torch.cuda.is_available(),
            bf16=torch.cuda.is_available(),
            model_init_kwargs={"dtype": torch.float32},
        ),
        train_dataset=datasets.Dataset.from_list(chats),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear"),
        privacy_unit="user",
        max_records_per_unit=args.chats_per_user,
        target_epsilon=args.epsilon,
        target_delta=args.delta,
        fused_loss=True,
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))
    trainer.save_model()
    trainer.create_model_card()
    if trainer.is_world_process_zero():
        print(trainer.privacy_statement())
        print(f"\nThe adapter, privacy.json and the model card are in {args.output}")


def above_zero(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--output", default="private-chats", help="for the adapter and checkpoints")
    parser.add_argument("--epsilon", type=float, default=8.0)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--steps", type=above_zero, default=8)
    parser.add_argument("--save-steps", type=above_zero, default=2)
    parser.add_argument("--users-per-step", type=above_zero, default=8, help="for each process")
    parser.add_argument("--chats-per-user", type=above_zero, default=2, help="in one step")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--max-length", type=above_zero, default=512, help="tokens in a row")
    args = parser.parse_args(argv)
    if not (0 < args.epsilon < float("inf") and 0 < args.delta < 1):
        parser.error("--epsilon must be above 0, and --delta between 0 and 1")
    try:
        chats = read_chats(args.chats)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    finetune(chats, args)


if __name__ == "__main__":
    main()
