"""Fine-tunes a pretrained language model privately, with LoRA, on a text file.

Each line that is not blank is one record, the unit of privacy. About a tenth are held out.
"""

import argparse
import re
import sys
import unicodedata
import zlib
from pathlib import Path

# Unlike str.splitlines, this leaves form feeds and Unicode's separators inside their record.
LINE_END = re.compile(r"\r\n|\r|\n")


def read_records(path: Path, encoding: str = "utf-8-sig") -> list[str]:
    """Returns the lines that are not blank, stripped and in Unicode's composed form."""
    advice = "Save it as UTF-8, or name its encoding with --encoding."
    try:
        text = path.read_bytes().decode(encoding)
    except UnicodeDecodeError as error:
        line = len(LINE_END.split(error.object[: error.start].decode(encoding, "replace")))
        raise ValueError(f"Line {line} of {path} is not {encoding} text. {advice}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is not {encoding} text. {advice}")
    # Files that were joined have byte order marks in the middle, and DOS ends a file with Ctrl-Z.
    lines = (line.lstrip("\ufeff").strip() for line in LINE_END.split(text.removesuffix("\x1a")))
    return [unicodedata.normalize("NFC", line) for line in lines if line]


def split(records: list[str]) -> tuple[list[str], list[str]]:
    """By content, so that adding a record moves no other, and copies stay on one side."""
    held_out = [zlib.crc32(record.encode()) % 10 == 0 for record in records]
    training = [record for record, held in zip(records, held_out, strict=True) if not held]
    testing = [record for record, held in zip(records, held_out, strict=True) if held]
    if not training or not testing:
        raise ValueError(f"{len(records)} records are too few to hold a tenth out. Add lines.")
    return training, testing


def finetune(training: list[str], held_out: list[str], args: argparse.Namespace) -> None:
    # These take seconds to import, which --help and a bad file need not wait for.
    import peft
    import torch
    import transformers as hf

    from fastdp.integrations.huggingface import DPTrainer

    tokenizer = hf.AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = hf.AutoModelForCausalLM.from_pretrained(args.model)
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=args.rank,
        lora_alpha=2 * args.rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(layer, hf.Conv1D) for layer in base.modules()),
    )

    def tokenized(records: list[str]) -> list[dict[str, list[int]]]:
        ids = tokenizer(records, truncation=True, max_length=args.max_length).input_ids
        return [{"input_ids": record, "labels": record} for record in ids]

    physical = min(args.batch_size, args.physical_batch_size)
    trainer = DPTrainer(
        model=peft.get_peft_model(base, lora),
        args=hf.TrainingArguments(
            output_dir=args.output,
            per_device_train_batch_size=physical,
            gradient_accumulation_steps=round(args.batch_size / physical),
            num_train_epochs=args.epochs,
            learning_rate=args.learning_rate,
            max_grad_norm=1.0,
            logging_steps=10,
            save_strategy="no",
            use_cpu=not torch.cuda.is_available(),
        ),
        train_dataset=tokenized(training),
        eval_dataset=tokenized(held_out),
        data_collator=hf.DataCollatorForSeq2Seq(tokenizer),  # Pads the labels with -100.
        target_epsilon=args.epsilon,
        target_delta=args.delta,
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"{len(training)} records for training, {len(held_out)} held out")
        print(f"held-out loss: {before:.3f} before, {after:.3f} after (not private)")
        print(f"epsilon {trainer.epsilon:.3f} at delta {args.delta:g}", end=", ")
        print(f"noise multiplier {trainer.noise_multiplier:.3f}, {trainer.state.global_step} steps")
        print(f"the adapter is in {args.output}")


def above_zero(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file with one record on each line")
    parser.add_argument("--encoding", default="utf-8-sig", help="such as cp1252; default: UTF-8")
    parser.add_argument("--show-records", action="store_true", help="print them, and stop")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", default="private-lora", help="the adapter's folder")
    parser.add_argument("--epsilon", type=float, default=8.0)
    parser.add_argument("--delta", type=float, default=1e-5)
    parser.add_argument("--epochs", type=above_zero, default=1)
    parser.add_argument("--batch-size", type=above_zero, default=64, help="for each process")
    parser.add_argument("--physical-batch-size", type=above_zero, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--max-length", type=above_zero, default=32, help="tokens in a record")
    parser.add_argument("--rank", type=above_zero, default=4)
    args = parser.parse_args(argv)
    if not (0 < args.epsilon < float("inf") and 0 < args.delta < 1):
        parser.error("--epsilon must be above 0, and --delta between 0 and 1")
    try:
        records = read_records(args.text, args.encoding)
        if args.show_records:
            print(*map(ascii, records), sep="\n")
            return
        training, held_out = split(records)
    except (OSError, LookupError, ValueError) as error:
        sys.exit(f"error: {error}")
    finetune(training, held_out, args)


if __name__ == "__main__":
    main()
