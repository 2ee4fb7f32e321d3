"""Refuses the `Trainer` settings and batches under which the guarantee would not hold."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers import Trainer

from fastdp.errors import FastDPError
from fastdp.integrations.huggingface._compat import check_private_methods, has_own_sampler

_SUPPORTED = "Train on one device, or on several with torchrun, and for FSDP2 with fsdp=True"
# A trainer that defines one of these has a loss or batches of its own.
_REPLACED = ("compute_loss", "training_step", "get_train_dataloader", "get_batch_samples")


def _problems(trainer: Trainer) -> Iterator[str]:
    args, kind = trainer.args, trainer.accelerator.distributed_type.name
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        yield f"{kind}, which runs backward or the step in its own way. {_SUPPORTED}"
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if kind == "FSDP" and getattr(plugin, "fsdp_version", 1) != 2:
        yield "FSDP1, which flattens the parameters. Set fsdp_config={'version': 2}"
    if args.parallelism_config is not None:
        yield f"a parallelism_config, as for tensor or context parallelism. {_SUPPORTED}"
    if trainer.is_distributed_loading_by_transformers:
        yield f"a model that its distributed_config has split. Load it whole. {_SUPPORTED}"
    if args.n_gpu > 1:
        yield f"DataParallel, which one process with several visible GPUs uses. {_SUPPORTED}"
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


def _ignored_by_mixing(trainer: Any, base: type) -> str | None:
    """What `base` would have done, and does not behind a `DPTrainer`."""
    if (base.__module__.partition(".")[0], base.__name__) != ("trl", "SFTTrainer"):
        return next((name for name in _REPLACED if name in vars(base)), None)
    args, columns = trainer.args, getattr(trainer.train_dataset, "column_names", None) or ()
    options = {
        "packing": args.packing or "seq_lengths" in columns,
        "padding_free": args.padding_free,
        "loss_type": args.loss_type != "nll",
        "router_aux_loss_coef": trainer.aux_loss_enabled,
        "activation_offloading": args.activation_offloading,
    }
    return next((name for name, is_set in options.items() if is_set), None)


def check_bases(trainer: Trainer, private: type, known: tuple[type, ...]) -> None:
    """Refuses a mixture with another trainer, whose loss or batches `private` would hide."""
    bases = type(trainer).__mro__
    for base in bases[bases.index(private) + 1 :]:
        is_known = any(issubclass(one, base) for one in known)
        if not is_known and (ignored := _ignored_by_mixing(trainer, base)):
            raise FastDPError(
                f"{bases[0].__name__} mixes DPTrainer with {base.__name__}, whose {ignored} it "
                "cannot follow. For TRL, use DPSFTTrainer or DPDPOTrainer from "
                "fastdp.integrations.trl. Otherwise subclass DPTrainer alone, and return one loss "
                "per record from compute_loss."
            )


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
