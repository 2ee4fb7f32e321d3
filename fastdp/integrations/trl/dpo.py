"""TRL's direct preference optimization, with DP-SGD."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from trl import DPOConfig, DPOTrainer
from trl.trainer.utils import use_adapter

from fastdp.integrations.huggingface.task_losses import IGNORED, TokenLosses, token_losses
from fastdp.integrations.trl.base import COMMON_OPTIONS, DPTRLTrainer
from fastdp.integrations.trl.preference_losses import LOSSES, SCORES, Pairs

_REFERENCES = ("ref_chosen_logps", "ref_rejected_logps")


def _halves(values: Tensor) -> Tensor:
    """`[2B, ...]` as `[2, B, ...]`: a batch has all chosen completions, and then all rejected."""
    return values.unflatten(0, (2, -1))


@torch.no_grad()
def _on_policy_weights(tokens: TokenLosses) -> Tensor:
    """Each pair's weight in weighted preference optimization (Zhou et al., 2024)."""
    logits = tokens.outputs["logits"]
    collisions = torch.stack([(2 * row.float().log_softmax(-1)).logsumexp(-1) for row in logits])
    aligned = torch.where(tokens.is_labelled, tokens.losses + collisions, 0)
    return _halves(tokens._replace(losses=-aligned).means()).sum(0).exp()


class DPDPOTrainer(DPTRLTrainer, DPOTrainer):
    """`trl.DPOTrainer` with DP-SGD. It takes that class's arguments, and those of `DPTrainer`.

    A record is a prompt with both its completions. Its loss is the one that TRL gives a batch of
    that pair alone. The reference model must be public, or its own ε adds to this one.

    Raises:
        FastDPError: For an option under which the guarantee would not hold, which it names.

    Example:
        >>> import datasets, peft, tokenizers, transformers, trl
        >>> from fastdp.integrations.trl import DPDPOTrainer
        >>> words = tokenizers.Tokenizer(tokenizers.models.WordLevel({".": 0, "a": 1, "b": 2}, "."))
        >>> words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        >>> tokenizer = transformers.TokenizersBackend(tokenizer_object=words, eos_token=".")
        >>> config = transformers.GPT2Config(vocab_size=3, n_embd=8, n_layer=1, n_head=1)
        >>> pairs = [{"prompt": "a b", "chosen": " a", "rejected": " b"}] * 16
        >>> trainer = DPDPOTrainer(
        ...     transformers.GPT2LMHeadModel(config),
        ...     args=trl.DPOConfig("output", max_steps=2, use_cpu=True),
        ...     train_dataset=datasets.Dataset.from_list(pairs),
        ...     processing_class=tokenizer,
        ...     peft_config=peft.LoraConfig(fan_in_fan_out=True),
        ...     target_epsilon=8.0,
        ...     target_delta=1e-5,
        ... )
        >>> result = trainer.train()  # It prints its logs.
        {...}
        >>> 7.9 < trainer.epsilon <= 8.0
        True
    """

    _replaces, _config = (DPOTrainer,), DPOConfig
    _known_options = COMMON_OPTIONS | {
        *("disable_dropout", "precompute_ref_log_probs", "precompute_ref_batch_size"),
        *("loss_weights", "ld_alpha", "f_divergence_type", "f_alpha_divergence_coef"),
        *("label_smoothing", "beta", "use_weighting", "discopop_tau"),
        *("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"),
    }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if "ref" in getattr(self.model, "peft_config", ()):
            # TRL leaves its copy of a learned prompt trainable, so noise would move the reference.
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad &= "ref" not in name.split(".")

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        if type(self)._compute_loss is not DPOTrainer._compute_loss:  # noqa: SLF001
            yield "a _compute_loss of its own. Override compute_loss, with one loss per record"
        for name in (name for name in self.args.loss_type if name not in LOSSES):
            cause = "sorts the whole batch" if name.startswith("aot") else "it does not know"
            yield f"loss_type={name!r}, which {cause}. Use one of {', '.join(LOSSES)}"
        if (name := self.args.f_divergence_type) not in SCORES:
            yield f"f_divergence_type={name!r}. Use one of {', '.join(SCORES)}"
        if self.args.use_weighting and self._fused_loss:
            yield "both use_weighting, which needs the logits, and fused_loss. Leave one out"
        if self.is_fsdp_enabled and self.ref_model is not None and not self.precompute_ref_logps:
            yield (
                "a sharded reference model, which would wait for ranks that have fewer batches. "
                "Set precompute_ref_log_probs=True, or train a PEFT model"
            )

    def _model_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        unused = ("completion_mask", *_REFERENCES)
        labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, IGNORED)
        labels[:, 0] = IGNORED  # Even after a learned prompt, TRL does not score the first token.
        given = {name: value for name, value in inputs.items() if name not in unused}
        return given | {"labels": labels, "use_cache": False}

    def _log_probs(
        self, model: nn.Module, given: Mapping[str, Any], fused: bool
    ) -> tuple[Tensor, TokenLosses]:
        """Of the completions, `[2,B]`."""
        alpha = self.args.ld_alpha
        summed = alpha is None and not self.args.use_weighting
        tokens = token_losses(model, given, 0.0, fused=fused, summed=summed)
        if alpha is None:
            return -_halves(tokens.losses.sum(1)), tokens
        # Length-desensitised DPO (Liu et al., 2024) discounts what goes beyond the shorter one.
        places = _halves(tokens.is_labelled.cumsum(1))
        is_shared, losses = places <= places[..., -1:].amin(0), _halves(tokens.losses)
        return -torch.where(is_shared, losses, alpha * losses).sum(2), tokens

    @torch.no_grad()
    def _reference(
        self, inputs: Mapping[str, Any], given: Mapping[str, Any], fused: bool
    ) -> Tensor:
        if self.precompute_ref_logps:
            return torch.stack([inputs[name] for name in _REFERENCES])
        with contextlib.ExitStack() as stack:
            if (model := self.ref_model) is None:
                model = self.model
                # Switching adapters back would unfreeze those parts of them that the user froze.
                for frozen in [one for one in model.parameters() if not one.requires_grad]:
                    stack.callback(frozen.requires_grad_, False)
                stack.enter_context(
                    use_adapter(model, "ref" if "ref" in model.peft_config else None)
                )
            return self._log_probs(model, given, fused)[0]

    def _record_losses(
        self, model: nn.Module, inputs: Mapping[str, Any], fused: bool
    ) -> tuple[Tensor, Any]:
        args, given = self.args, self._model_inputs(inputs)
        # First, so that its logits are gone before the graph is made.
        reference = self._reference(inputs, given, fused)
        log_probs, tokens = self._log_probs(model, given, fused)
        log_ratios = log_probs - reference.to(log_probs.device)
        scores = SCORES[args.f_divergence_type](log_ratios, args)
        lengths = _halves(inputs["completion_mask"].sum(1)).to(log_probs.device)
        pairs = Pairs(-_halves(tokens.means()), log_ratios, scores, lengths, args)
        weighted = zip(args.loss_type, self.loss_weights, strict=True)
        losses = torch.stack([weight * LOSSES[name](pairs) for name, weight in weighted]).sum(0)
        return losses * _on_policy_weights(tokens) if args.use_weighting else losses, tokens.outputs
