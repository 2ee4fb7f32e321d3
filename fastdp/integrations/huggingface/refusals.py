"""Refuses the `Trainer` settings and batches under which the guarantee would not hold."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers import Trainer

from fastdp.errors import FastDPError
from fastdp.integrations.huggingface._compat import check_private_methods, has_own_sampler

_ONE_OR_DDP = "Train on one device, or on several with torchrun and DDP"


def _problems(trainer: Trainer) -> Iterator[str]:
    args, kind = trainer.args, trainer.accelerator.distributed_type.name
    if kind in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA"):
        yield f"{kind}, which runs backward or the step in its own way. {_ONE_OR_DDP}"
    if args.parallelism_config is not None or trainer.is_distributed_loading_by_transformers:
        yield f"tensor, context or sequence parallelism. {_ONE_OR_DDP}"
    if args.n_gpu > 1:
        yield f"DataParallel, which one process with several visible GPUs uses. {_ONE_OR_DDP}"
    if args.torch_compile:
        yield "torch_compile, whose wrapper the private step bypasses. Call model.compile() instead"
    if args.auto_find_batch_size:
        yield (
            "auto_find_batch_size, which restarts when the data exhausts the memory. Lower "
            "per_device_train_batch_size and raise gradient_accumulation_steps"
        )
    if args.train_sampling_strategy != "random":
        yield f"train_sampling_strategy={args.train_sampling_strategy!r}: ε needs Poisson batches"
    if has_own_sampler(trainer):
        yield "a _get_train_sampler of its own: ε needs Poisson batches"
    if args.include_num_input_tokens_seen != "no":
        yield "include_num_input_tokens_seen, which logs the size of each batch"
    if trainer.neftune_noise_alpha is not None:
        yield "neftune_noise_alpha, whose noise depends on the longest record in the batch"
    optimizer = getattr(args.optim, "value", args.optim)
    if "lomo" in optimizer or "layerwise" in optimizer:
        yield f"optim={optimizer!r}, which updates during backward, before there is noise"


def check_trainer(trainer: Trainer) -> None:
    check_private_methods()
    for problem in _problems(trainer):
        raise FastDPError(f"{type(trainer).__name__} cannot train privately with {problem}.")


def check_padding(batch: Any) -> None:
    if not isinstance(batch, Mapping):
        raise TypeError(f"data_collator must return a mapping, not {type(batch).__name__}")
    for name in ("attention_mask", "decoder_attention_mask"):
        mask = batch.get(name)
        if isinstance(mask, Tensor) and mask.dim() == 2 and (mask[:, 1:] > mask[:, :1]).any():
            raise FastDPError(
                f"The batch's {name} is padded on the left, so a record's positions and loss "
                "would depend on the length of the others. Set tokenizer.padding_side = 'right'."
            )
