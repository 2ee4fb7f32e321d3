"""The loss that a Hugging Face model gives a batch of one record, for each record of a batch.

The model's own loss is averaged over the batch's tokens, so it is only ever used to check this one.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdp.errors import FastDPError
from fastdp.integrations.huggingface.fused_head import through_head
from fastdp.kernels.numerics import wide
from fastdp.losses import fused_cross_entropy, token_cross_entropy

_SPAN = ("start_positions", "end_positions")
_TARGETS = ("labels", "shift_labels", *_SPAN)
IGNORED = -100


def _unknown(model: nn.Module, cause: str) -> FastDPError:
    return FastDPError(
        f"No loss for each record is known for {type(_base(model)).__name__}: {cause}. Pass "
        "compute_loss_func(outputs, labels, num_items_in_batch), or override compute_loss, and "
        "return one loss per record, of shape [B]."
    )


def _base(model: Any) -> Any:
    """The model inside PEFT's wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _is_encoder_decoder(model: nn.Module) -> bool:
    return getattr(getattr(_base(model), "config", None), "is_encoder_decoder", False)


def model_inputs(model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the targets from a batch, unless the model builds its decoder's inputs from them."""
    builds = _is_encoder_decoder(model) and inputs.get("decoder_input_ids") is None
    unused = set(_TARGETS) - ({"labels"} if builds else set())
    return {name: value for name, value in inputs.items() if name not in unused}


def fused_inputs(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """`model_inputs` with no targets at all, as the model would apply its own loss to them."""
    given = model_inputs(model, inputs)
    if "labels" in given:
        if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
            raise FastDPError("fused_loss needs decoder_input_ids in this model's batches")
        given["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(
            given.pop("labels")
        )
    return given


def _output(model: nn.Module, outputs: Any, name: str) -> Tensor:
    found = outputs.get(name) if isinstance(outputs, Mapping) else None
    if not isinstance(found, Tensor):
        raise _unknown(model, f"its output has no tensor named {name!r}")
    return found


def has_learned_prompt(model: nn.Module) -> bool:
    return getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)


def _targets(model: nn.Module, rows: Tensor, inputs: Mapping[str, Any]) -> Tensor:
    """The token that each of `rows`, which are logits or hidden states, is to predict."""
    shifted = inputs.get("shift_labels") is not None
    labels = inputs["shift_labels" if shifted else "labels"]
    if labels.dim() == 2 and has_learned_prompt(model):
        # It comes first, and has no labels.
        labels = F.pad(labels, (max(rows.shape[1] - labels.shape[1], 0), 0), value=IGNORED)
    if labels.shape != rows.shape[:-1] or labels.is_floating_point():
        raise _unknown(
            model, f"logits {list(rows.shape)} have {labels.dtype} labels {list(labels.shape)}"
        )
    generates = getattr(_base(model), "can_generate", bool)()
    if generates and not shifted and not _is_encoder_decoder(model):
        return F.pad(labels, (0, 1), value=IGNORED)[..., 1:]
    return labels


class TokenLosses(NamedTuple):
    """A language model's cross-entropies."""

    losses: Tensor  # `[B,T]`, or the sum of each sequence as `[B,1]`.
    is_labelled: Tensor  # `[B,T]`.
    outputs: Any  # The model's, unless the loss was fused.

    def means(self) -> Tensor:
        return self.losses.sum(1) / self.is_labelled.sum(1).clamp(min=1)


def token_losses(
    model: nn.Module, inputs: Mapping[str, Any], smoothing: float, *, fused: bool, summed: bool
) -> TokenLosses:
    """Calls a language model. With `summed`, only the sum of each sequence's losses is needed."""
    options: dict[str, Any] = {"reduction": "sum", "label_smoothing": smoothing}
    targets: list[Tensor] = []

    def as_samples(rows: Tensor) -> tuple[Tensor, Tensor]:
        targets.append(_targets(model, rows, inputs).to(rows.device))
        return (rows, targets[-1]) if summed else (rows.flatten(0, 1), targets[-1].flatten())

    def fused_losses(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows, labels = as_samples(hidden)
        return fused_cross_entropy(rows, weight, labels, bias, **options)

    if fused:
        outputs, losses = None, through_head(model, fused_inputs(model, inputs), fused_losses)
    else:
        outputs = model(**model_inputs(model, inputs))
        logits = _output(model, outputs, "logits")
        losses = token_cross_entropy(*as_samples(logits), **options).view(len(logits), -1)
    return TokenLosses(losses, targets[-1] != IGNORED, outputs)


def _sequence_losses(model: nn.Module, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    logits, labels = logits.to(wide(logits.dtype)), labels.to(logits.device)
    problem = getattr(getattr(_base(model), "config", None), "problem_type", None)
    one_each = labels.numel() == len(logits)
    regression = problem == "regression" or (problem is None and logits.shape[1] == 1)
    if not regression and one_each and not labels.is_floating_point():
        return token_cross_entropy(logits, labels.flatten(), label_smoothing=smoothing)
    if labels.numel() != logits.numel():
        raise _unknown(model, f"logits {list(logits.shape)} have labels {list(labels.shape)}")
    labels = labels.to(logits.dtype).view(logits.shape)
    if regression:
        return F.mse_loss(logits, labels, reduction="none").mean(1)
    if problem == "single_label_classification":
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    return F.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)


def _span_losses(model: nn.Module, outputs: Any, inputs: Mapping[str, Any]) -> Tensor:
    halves = []
    for name in _SPAN:
        logits = _output(model, outputs, name.replace("positions", "logits"))
        length, mask = logits.shape[1], inputs.get("attention_mask")
        positions = inputs[name].flatten().clamp(min=0)
        if mask is not None and mask.shape == logits.shape:
            # The stock softmax takes in the padding, whose length is another record's.
            logits, length = logits.masked_fill(mask == 0, -torch.inf), mask.sum(1)
        positions = positions.masked_fill(positions >= length, IGNORED)
        halves.append(token_cross_entropy(logits, positions))
    return (halves[0] + halves[1]) / 2


def task_losses(
    model: nn.Module, outputs: Any, inputs: Mapping[str, Any], label_smoothing: float = 0.0
) -> Tensor:
    """Each record's loss `[B]`, for language models, tagging, classes, regression and spans."""
    if all(name in inputs for name in _SPAN):
        return _span_losses(model, outputs, inputs)
    if inputs.get("labels") is None and inputs.get("shift_labels") is None:
        raise _unknown(model, f"the batch has no 'labels', only {sorted(inputs)}")
    logits = _output(model, outputs, "logits")
    if logits.dim() == 2:
        return _sequence_losses(model, logits, inputs["labels"], label_smoothing)
    return token_cross_entropy(
        logits, _targets(model, logits, inputs), label_smoothing=label_smoothing
    )


class _WideCrossEntropy(TorchFunctionMode):
    """CUDA's autocast takes its log-softmax in 16 bits, whose rounding could hide a small term."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy and torch.is_autocast_enabled(args[0].device.type):
            args = (args[0].to(wide(args[0].dtype)), *args[1:])
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def check_against_model(model: nn.Module, single_records: Iterable[Mapping[str, Any]]) -> None:
    """Refuses a model whose own loss is another, such as one with an auxiliary term."""
    precision = max(torch.finfo(p.dtype).eps for p in model.parameters() if p.is_floating_point())
    for inputs in single_records:
        with _WideCrossEntropy():
            outputs = model(**inputs)
        # The stock loss of a span takes in any padding that the record has of its own.
        unmasked = {name: value for name, value in inputs.items() if name != "attention_mask"}
        found = task_losses(model, outputs, unmasked).sum().item()
        own = _output(model, outputs, "loss").sum().item()
        # A record with no labels has a stock loss of NaN, which passes.
        if abs(found - own) > max(4 * precision, 1e-5) * max(abs(own), 1):
            raise _unknown(model, "its own loss on one record is not the usual one for its task")
