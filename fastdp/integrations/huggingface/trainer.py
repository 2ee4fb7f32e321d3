"""A `Trainer` whose every step is one Poisson draw, clipped per record, with noise."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import Seq2SeqTrainer, Trainer
from transformers.trainer_utils import seed_worker
from transformers.utils import is_datasets_available

from fastdp._distributed.ddp import unwrapped
from fastdp._engine.clip_functions import Bounds
from fastdp.errors import FastDPError
from fastdp.integrations.coupling_check import CouplingCheck
from fastdp.integrations.huggingface import privacy_files, refusals
from fastdp.integrations.huggingface.fused_head import check_logits
from fastdp.integrations.huggingface.task_losses import (
    check_against_model,
    fused_inputs,
    model_inputs,
    task_losses,
    token_losses,
)
from fastdp.integrations.private_run import PrivateRun
from fastdp.integrations.shadowing import shadowed
from fastdp.integrations.trainer_loader import Part, PartLoader, Split
from fastdp.privacy.accountant import Accountant
from fastdp.privacy.adaptive import AdaptiveBound
from fastdp.privacy.draws import spans
from fastdp.privacy.optimizer import wrapper_chain
from fastdp.privacy.statement import PrivacyStatement
from fastdp.privacy.units import PrivacyUnit

# Takes the place of fp16's GradScaler.
_FP16_LOSS_SCALE = 1024.0
_RECORDS_CHECKED = 4


def _is_checkpointed(model: torch.nn.Module) -> bool:
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())


def _trains_adapters(model: torch.nn.Module) -> bool:
    """Whether it is a PEFT model, of whose layers one pass holds only small gradients."""
    sizes = [(one.numel(), one.requires_grad) for one in model.parameters()]
    trainable = sum(size for size, trains in sizes if trains)
    return hasattr(model, "peft_config") and 2 * trainable < sum(size for size, _ in sizes)


class DPTrainer(Trainer):
    """`transformers.Trainer` with DP-SGD. Other arguments are the `Trainer`'s.

    A step draws each record with one probability, `sample_rate`, and divides the sum by
    `per_device_train_batch_size * gradient_accumulation_steps * world_size`. At the default rate,
    it draws at most that many on average. The weights are (ε, δ)-private for adding or removing
    one record, or one `privacy_unit`. The logged loss is not private.

    Args:
        target_delta: δ, for the target and for the ε in the logs.
        target_epsilon: The noise is chosen so that the last step ends just under it.
        noise_multiplier: σ, instead of a target.
        max_grad_norm: The bound on each record's gradient, by default `args.max_grad_norm`.
        sample_rate: By default, one over the steps in an ordinary epoch.
        accountant: "pld" or "rdp".
        adaptive: How the bound moves under `clipping="adaptive"`.
        clipper_options: For `fastdp.Clipper`, such as `clipping`, `schedule` and `loss_scale`.
        privacy_unit: Makes the records with one id a unit: the name of their column, or the id of
            each record. A step then draws units, and clips the mean gradient of each one's records.
        max_records_per_unit: A unit with more gives each draw a random choice of that many.
        noise_correlation: λ of correlated noise, which is experimental. With `target_epsilon`,
            "auto" picks it and `sampling_period`, or none if it does not pay.
        sampling_period: The number of groups that correlated noise draws from in turn.
        max_batch_size: Cuts each draw to that many units. ε then treats their number as public.
        fused_loss: Trains a language model without holding all its logits.

    Raises:
        FastDPError: For a setting under which the guarantee would not hold, which it names.
        ValueError: Unless exactly one of `target_epsilon` and `noise_multiplier` is given.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments
        >>> from fastdp.integrations.huggingface import DPTrainer
        >>> config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)
        >>> texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (32, 6))]
        >>> trainer = DPTrainer(
        ...     GPT2LMHeadModel(config),
        ...     TrainingArguments("output", max_steps=2, save_strategy="no"),
        ...     train_dataset=texts,
        ...     target_epsilon=8.0,
        ...     target_delta=1e-5,
        ... )
        >>> result = trainer.train()  # It prints its logs.
        {...}
        >>> 7.9 < trainer.epsilon <= 8.0
        True
    """

    # The trainers whose loss and batches this class replaces knowingly.
    _replaces: tuple[type, ...] = (Seq2SeqTrainer,)
    # For the statement.
    _packages: tuple[str, ...] = ("transformers",)

    def __init__(
        self,
        *trainer_args: Any,
        target_delta: float,
        target_epsilon: float | None = None,
        noise_multiplier: float | None = None,
        max_grad_norm: Bounds | None = None,
        sample_rate: float | None = None,
        accountant: str = "pld",
        adaptive: AdaptiveBound | None = None,
        clipper_options: Mapping[str, Any] | None = None,
        privacy_unit: PrivacyUnit | None = None,
        max_records_per_unit: int | None = None,
        noise_correlation: float | str = 0.0,
        sampling_period: int | None = None,
        max_batch_size: int | None = None,
        fused_loss: bool = False,
        **trainer_kwargs: Any,
    ) -> None:
        super().__init__(*trainer_args, **trainer_kwargs)
        if fused_loss and self.compute_loss_func is not None:
            raise ValueError("compute_loss_func needs the logits, which fused_loss does not form")
        self._fused_loss = fused_loss
        self._run = PrivateRun(
            target_epsilon=target_epsilon,
            noise_multiplier=noise_multiplier,
            target_delta=target_delta,
            max_grad_norm=self.args.max_grad_norm if max_grad_norm is None else max_grad_norm,
            sample_rate=sample_rate,
            accountant=accountant,
            adaptive=adaptive,
            clipper_options=clipper_options,
            privacy_unit=privacy_unit,
            max_records_per_unit=max_records_per_unit,
            noise_correlation=noise_correlation,
            sampling_period=sampling_period,
            max_batch_size=max_batch_size,
        )
        self._check_settings()

    @property
    def epsilon(self) -> float:
        """ε so far at `target_delta`, with the steps of any checkpoint that was resumed."""
        return self._run.epsilon

    @property
    def noise_multiplier(self) -> float | None:
        """σ. Under `target_epsilon` it is None until training starts."""
        return self._run.noise_multiplier

    @property
    def accountant(self) -> Accountant:
        return self._run.accountant

    def privacy_statement(self) -> PrivacyStatement:
        """The guarantee so far: `str()` gives it as text, and `to_json()` as JSON."""
        return self._run.statement(*self._packages)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._check_settings()
        # It would have scaled gradients clipped, and skip steps because of the data.
        self.accelerator.scaler = None
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._run.optimizer is not None:
                self._optimizer_holder().optimizer = self._run.optimizer.original_optimizer
                self._run.stop()

    def get_train_dataloader(self) -> Any:
        """Physical batches of at most `per_device_train_batch_size` records."""
        args, dataset = self.args, self.train_dataset
        if dataset is None:
            raise ValueError("Training needs a train_dataset")
        units, (split, collate) = self._run.units_of(dataset), self._batching()
        if _is_arrow_dataset(dataset):
            dataset = self._remove_unused_columns(dataset, description="training")
        else:
            collate = self._get_collator_with_removed_columns(collate, description="training")
        workers = args.dataloader_num_workers
        settings = {
            "collate_fn": collate,
            "num_workers": workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "in_order": args.dataloader_in_order,
            "worker_init_fn": functools.partial(
                seed_worker, num_workers=workers, rank=args.process_index
            ),
        }
        return PartLoader(
            dataset,
            self.get_total_train_batch_size(args),
            args.gradient_accumulation_steps,
            split,
            self._run.sample_rate,
            units,
            settings,
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skips no batch: draws are independent of each other."""
        return dataloader

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], None]:
        """Deals one draw's physical batches out to the `num_batches` calls of `training_step`."""
        batches = []
        for batch in epoch_iterator:
            if self._loader.part.rows:
                batches.append((self._loader.part, batch))
            if self._loader.part.ends_draw:
                break
        if batches:
            self._draw_loss = torch.zeros((), device=device)
        # In order, as that is how their rows are matched with units.
        ends = [len(batches) * (call + 1) // num_batches for call in range(num_batches)]
        return [batches[start:stop] for start, stop in spans(ends)], None

    def training_step(
        self, model: nn.Module, inputs: list[tuple[Part, Any]], num_items_in_batch: None = None
    ) -> Tensor:
        """Adds the clipped gradients of some of a draw's physical batches."""
        clipper = self._run.clipper
        model.train()
        self._optimizer_holder().train()
        for part, batch in inputs:
            refusals.check_padding(batch)
            losses = self._losses(batch)
            if not isinstance(losses, Tensor) or losses.dim() == 0:
                raise FastDPError(
                    "compute_loss and compute_loss_func must return one loss per record, of shape "
                    "[B], not their mean: a mean over the batch's tokens lets one record change "
                    "the gradients of the others. See fastdp.losses."
                )
            part.check_losses(len(losses))
            clipper.backward(losses, owners=self._owners(batch))
            if self._coupling is not None:
                self._coupling.after_backward(part)
            self._draw_loss += losses.detach().sum().to(self._draw_loss) / part.draw_rows
        every = self.args.torch_empty_cache_steps
        if every is not None and self.state.global_step % every == 0:
            clear_device_cache()
        # The draw's mean is logged once. An empty draw repeats the one before it.
        return self._draw_loss * self.accelerator.sync_gradients

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """One loss per record, `[B]`, which depends on that record alone."""
        inner, smoothing = self.accelerator.unwrap_model(model), self.args.label_smoothing_factor
        if self._fused_loss and not return_outputs:
            return token_losses(inner, inputs, smoothing, fused=True, summed=True).means()
        outputs = model(**model_inputs(inner, inputs))
        if self.compute_loss_func is None:
            losses = task_losses(inner, outputs, inputs, smoothing)
        else:
            losses = self.compute_loss_func(outputs, inputs.get("labels"), num_items_in_batch=None)
        return (losses, outputs) if return_outputs else losses

    def floating_point_ops(self, inputs: Any) -> int:
        """Returns zero, since the count would give the sizes of the batches away."""
        return 0

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # It gives the dataset's size away. `train` returns this same dictionary as its metrics.
        logs.pop("train_samples_per_second", None)
        logs["epsilon"] = self.epsilon
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes the spent budget and then the model, so that no weights are saved without it."""
        folder = Path(output_dir or self.args.output_dir or ".")
        if self.args.should_save:
            privacy_files.save(folder, self._run, statement := self.privacy_statement())
            privacy_files.update_card(folder, statement)
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            privacy_files.update_card(folder, statement)  # PEFT has written one.

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Writes the stock card, with the privacy statement."""
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            privacy_files.update_card(Path(self.args.output_dir), self.privacy_statement())

    def _check_settings(self) -> None:
        refusals.check_trainer(self)
        refusals.check_bases(self, DPTrainer, self._replaces)

    def _batching(self) -> tuple[Split, Callable[[Any], Any]]:
        """How draws are split into physical batches, and how those are collated."""
        limit = self.args.per_device_train_batch_size
        return lambda _, draw: draw.within(limit), self.data_collator

    def _owners(self, batch: Mapping[str, Any]) -> Tensor | None:
        """The record of each token, if records are packed."""
        return None

    def _has_company(self) -> bool:
        """Whether records can share a physical batch."""
        return self.args.per_device_train_batch_size > 1

    def _check_loss(self, single_records: Iterable[Mapping[str, Any]]) -> None:
        """Refuses a model for which the built-in loss is not the right one."""
        if self._fused_loss:
            single_records = list(single_records)
            check_logits(self.model, (fused_inputs(self.model, one) for one in single_records))
        if self.compute_loss_func is None and type(self).compute_loss is DPTrainer.compute_loss:
            check_against_model(self.model, single_records)

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: nn.Module | None = None
    ) -> None:
        privacy_files.load(Path(resume_from_checkpoint), self._run)
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save, private = super()._save_optimizer_and_scheduler, self._run.optimizer
        if private is None or not self.is_fsdp_enabled:
            save(output_dir)
            return
        # Torch's distributed checkpoints take a step at a learning rate of zero, to create a state.
        with shadowed(self._optimizer_holder(), "optimizer", private.original_optimizer):
            private.__fastdp_step__.sum.apply(functools.partial(save, output_dir))

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, *args: Any) -> Any:
        if not isinstance(train_dataloader, PartLoader):
            raise FastDPError(
                "get_train_dataloader was overridden, so the batches are not Poisson samples and "
                "no ε holds for them. Pass train_dataset and data_collator instead."
            )
        prepared = super()._prepare_for_training(max_steps, train_dataloader, *args)
        self._loader = train_dataloader
        self._draw_loss = torch.zeros((), device=self.args.device)
        if self.state.global_step < max_steps:
            self._start(max_steps)
        return prepared

    def _start(self, max_steps: int) -> None:
        defaults: dict[str, Any] = {}
        if self.accelerator.mixed_precision == "fp16":
            defaults["loss_scale"] = _FP16_LOSS_SCALE
        if _is_checkpointed(self.model) and not _trains_adapters(self.model):
            defaults["schedule"] = "two_pass"  # One pass would hold every layer's activations.
        self._coupling = (
            CouplingCheck(self.model, self._loader, self._losses) if self._has_company() else None
        )
        holder = self._optimizer_holder()
        inner = holder.optimizer
        model = self.model_wrapped if unwrapped(self.model_wrapped) is self.model else self.model
        holder.optimizer = self._run.start(
            model, inner, self._loader, self.state.global_step, max_steps, **defaults
        )
        for mode in ("train", "eval"):  # Schedule-free optimizers have them.
            if hasattr(inner, mode):
                setattr(holder.optimizer, mode, getattr(inner, mode))
        self.model.eval()
        self._check_loss(map(self._prepare_inputs, self._loader.single_records(_RECORDS_CHECKED)))

    def _losses(self, batch: Any, rows: int | None = None) -> Any:
        with self.compute_loss_context_manager():
            # Not through DDP, whose forward would wait for ranks that have fewer batches.
            return self.compute_loss(self.model, self._prepare_inputs(batch))

    def _optimizer_holder(self) -> Any:
        """Accelerate's innermost wrapper, which schedulers and callbacks go on holding."""
        return wrapper_chain(self.optimizer)[-2]

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # From the last checkpoint of a finished run, the stock loop would take one more step.
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """Does nothing: each record is clipped already, and their sum must stay as it is."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        """Returns None: the sum has no noise yet, so its norm is kept out of the logs."""


class DPSeq2SeqTrainer(DPTrainer, Seq2SeqTrainer):
    """`DPTrainer` with the evaluation by generation of `transformers.Seq2SeqTrainer`."""

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        loss, *rest = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        if loss is not None and self.args.predict_with_generate and not prediction_loss_only:
            # Beside generation, the stock step takes the model's own mean over the batch's tokens.
            loss = super().prediction_step(model, inputs, prediction_loss_only=True)[0]
        return loss, *rest


def _is_arrow_dataset(dataset: Any) -> bool:
    if not is_datasets_available():
        return False
    import datasets

    return isinstance(dataset, datasets.Dataset)
