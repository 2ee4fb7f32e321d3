"""What the private versions of TRL's trainers share."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import TrainingArguments

from fastdp.errors import FastDPError
from fastdp.integrations.huggingface.fused_head import check_logits
from fastdp.integrations.huggingface.trainer import DPTrainer
from fastdp.integrations.shadowing import shadowed

# The options of every config that are right as they are, or are refused by name.
COMMON_OPTIONS = {
    *("model_init_kwargs", "trust_remote_code", "router_aux_loss_coef", "dataset_num_proc"),
    *("max_length", "truncation_mode", "padding_free", "pad_to_multiple_of", "pad_token"),
    *("loss_type", "activation_offloading"),
}


def _default(field: dataclasses.Field) -> Any:
    factory = field.default_factory
    return field.default if factory is dataclasses.MISSING else factory()


class DPTRLTrainer(DPTrainer):
    """Trains by fastdp's loss for each record, and evaluates by TRL's own loss and metrics."""

    _packages = ("transformers", "trl")
    # TRL's config, and those of its options that have been checked against this class.
    _config: type
    _known_options: set[str]
    _is_evaluating = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not isinstance(kwargs.get("privacy_unit"), str | None):
            raise TypeError(
                "privacy_unit must be the name of a column, as TRL may drop and reorder records"
            )
        super().__init__(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        with shadowed(self, "_is_evaluating", True):
            loss, *rest = super().prediction_step(*args, **kwargs)
        self._metrics["eval"].pop("num_tokens", None)  # It would count the training's.
        return loss.mean(), *rest

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        """One loss per record, `[B]`: the one that TRL gives a batch of that record alone."""
        if self._is_evaluating:
            return super(DPTrainer, self).compute_loss(model, inputs, return_outputs)
        losses, outputs = self._record_losses(
            model, inputs, self._fused_loss and not return_outputs
        )
        return (losses, outputs) if return_outputs else losses

    def _record_losses(
        self, model: nn.Module, inputs: Mapping[str, Any], fused: bool
    ) -> tuple[Tensor, Any]:
        """Also returns the model's outputs, unless the loss is fused."""
        raise NotImplementedError

    def _problems(self) -> Iterator[str]:
        """The options that cannot be private, each with the way out."""
        stock = {field.name for field in dataclasses.fields(TrainingArguments)}
        for field in dataclasses.fields(self._config):
            is_new = field.name not in stock | self._known_options
            if is_new and getattr(self.args, field.name) != _default(field):
                yield f"{field.name}, which it does not know. Leave it out, or upgrade fastdp"
        if self.args.activation_offloading:
            yield "activation_offloading, whose tensors last for one backward pass. Leave it out"
        if self.aux_loss_enabled:
            yield (
                "the experts' load-balancing loss, which is a statistic of the whole batch. Set "
                "router_aux_loss_coef=0"
            )

    def _check_settings(self) -> None:
        super()._check_settings()
        for problem in self._problems():
            raise FastDPError(f"{type(self).__name__} cannot train privately with {problem}.")

    def _model_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """What the model is given of a batch, with the labels."""
        raise NotImplementedError

    def _check_loss(self, single_records: Iterable[Mapping[str, Any]]) -> None:
        if self._fused_loss:
            batches = map(self._model_inputs, single_records)
            check_logits(self.model, ({**inputs, "labels": None} for inputs in batches))
