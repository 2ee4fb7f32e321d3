"""TRL's supervised fine-tuning, with DP-SGD."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow.compute
from torch import Tensor, nn
from trl import SFTConfig, SFTTrainer

from fastdp.integrations.huggingface.task_losses import has_learned_prompt, token_losses
from fastdp.integrations.huggingface.trainer import DPTrainer
from fastdp.integrations.trainer_loader import Split
from fastdp.integrations.trl.base import COMMON_OPTIONS, DPTRLTrainer
from fastdp.integrations.trl.packing import LABEL_COUNTS, OWNERS, Packer, check_kept_apart


class DPSFTTrainer(DPTRLTrainer, SFTTrainer):
    """`trl.SFTTrainer` with DP-SGD. It takes that class's arguments, and those of `DPTrainer`.

    A record's loss is the one that TRL gives a batch of that record alone. With `packing` or
    `padding_free`, records are drawn first and the draw is packed, so ε is for the records given.

    Raises:
        FastDPError: For an option under which the guarantee would not hold, which it names.

    Example:
        >>> import datasets, tokenizers, transformers, trl
        >>> from fastdp.integrations.trl import DPSFTTrainer
        >>> words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
        >>> tokenizer = transformers.TokenizersBackend(tokenizer_object=words, eos_token="end")
        >>> config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)
        >>> notes = {"input_ids": torch.randint(16, (64, 6)), "patient": torch.arange(64) // 4}
        >>> trainer = DPSFTTrainer(
        ...     transformers.GPT2LMHeadModel(config),
        ...     trl.SFTConfig("output", max_steps=2, packing=True, use_cpu=True),
        ...     train_dataset=datasets.Dataset.from_dict(notes),
        ...     processing_class=tokenizer,
        ...     privacy_unit="patient",
        ...     target_epsilon=8.0,
        ...     target_delta=1e-5,
        ... )
        >>> result = trainer.train()  # It prints its logs.
        {...}
        >>> trainer.privacy_statement().to_dict()["unit"]
        "all records with one value of 'patient'"
    """

    _replaces, _config = (SFTTrainer,), SFTConfig
    _known_options = COMMON_OPTIONS | {
        *("chat_template_path", "dataset_text_field", "dataset_kwargs", "eos_token"),
        *("shuffle_dataset", "packing", "packing_strategy", "eval_packing"),
        *("completion_only_loss", "assistant_only_loss"),
    }

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, *rest: Any
    ) -> Any:
        """Leaves the training records unpacked, but cut as packing would cut them."""
        if packing and rest[-1] == "train" and args.max_length is not None:
            args, packing = copy.copy(args), False
            args.truncation_mode = "keep_start"
            args.max_length = args.max_length if args.packing_strategy == "bfd" else sys.maxsize
        return super()._prepare_dataset(dataset, processing_class, args, packing, *rest)

    @property
    def _packs(self) -> bool:
        return self.args.packing and not self._skip_prepare_dataset

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        if self.args.loss_type not in ("nll", "dft"):
            yield f"loss_type={self.args.loss_type!r}. Use 'nll' or 'dft'"
        if self._packs and self.args.packing_strategy not in ("bfd", "bfd_split"):
            yield (
                f"packing_strategy={self.args.packing_strategy!r}, which lets one record attend to "
                "another. Use 'bfd' or 'bfd_split'"
            )
        if (self.args.gradient_checkpointing_kwargs or {}).get("selective"):
            yield "selective checkpointing, which allows only one backward pass. Leave it out"
        if "seq_lengths" in (getattr(self.train_dataset, "column_names", None) or ()):
            yield (
                "a dataset that is packed already, whose ε would be for its rows. Pass the records "
                "themselves, and set packing=True"
            )
        if (self._packs or self.padding_free) and self.compute_loss_func is not None:
            yield "compute_loss_func on packed records, which it cannot tell apart. Pad them"
        if (self._packs or self.padding_free) and has_learned_prompt(self.model):
            yield "a learned prompt before packed records, of which only the first would see it"

    def _batching(self) -> tuple[Split, Callable[[Any], Any]]:
        split, collate = super()._batching()
        if not self._packs:
            return split, self._packer() if self.padding_free else collate
        packer = self._packer()
        ids = self.train_dataset.select_columns("input_ids").with_format("arrow")[:]["input_ids"]
        rows = [packer.rows_taken(n) for n in pyarrow.compute.list_value_length(ids).to_pylist()]
        limit = self.args.per_device_train_batch_size
        return lambda _, draw: draw.within(limit, rows.__getitem__), packer

    def _check_loss(self, single_records: Iterable[Mapping[str, Any]]) -> None:
        super()._check_loss(single_records)
        if not (self._packs or self.padding_free):
            return

        def logits_of(batch: dict[str, Any]) -> Tensor:
            inputs = self._model_inputs(self._prepare_inputs(batch)) | {"labels": None}
            return self.model(**inputs)["logits"]

        is_rounded = self.accelerator.mixed_precision != "no" or self.model.dtype.itemsize < 4
        vocabulary = self.model.config.get_text_config().vocab_size
        check_kept_apart(self._packer(), logits_of, vocabulary, has_16_bits=is_rounded)

    def _packer(self) -> Packer:
        length = self.args.max_length if self._packs else None
        return Packer(self.data_collator, length, self.padding_free)

    def _owners(self, batch: Mapping[str, Any]) -> Tensor | None:
        return batch.get(OWNERS)

    def _has_company(self) -> bool:
        return self._packs or super()._has_company()

    def _model_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        given = {
            name: value for name, value in inputs.items() if name not in (OWNERS, LABEL_COUNTS)
        }
        return given | {"use_cache": False}

    def _record_losses(
        self, model: nn.Module, inputs: Mapping[str, Any], fused: bool
    ) -> tuple[Tensor, Any]:
        given, is_dft = self._model_inputs(inputs), self.args.loss_type == "dft"
        if self.compute_loss_func is not None:
            return DPTrainer.compute_loss(self, model, given, return_outputs=True)
        smoothing = 0.0 if is_dft else self.args.label_smoothing_factor
        summed = not is_dft and OWNERS not in inputs
        found = token_losses(model, given, smoothing, fused=fused, summed=summed)
        if is_dft:
            # Dynamic fine-tuning (Wu et al., 2025) weights each token by its probability.
            found = found._replace(losses=found.losses * (-found.losses.detach()).exp())
        if OWNERS not in inputs:
            return found.means(), found.outputs
        owners, counts = (inputs[name].to(found.losses.device) for name in (OWNERS, LABEL_COUNTS))
        sums = found.losses.new_zeros(len(counts)).index_add(
            0, owners.flatten(), found.losses.flatten()
        )
        return sums / counts.clamp(min=1), found.outputs
