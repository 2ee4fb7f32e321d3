"""Hugging Face models as functions from ids to logits, without dropout."""

import importlib
import sys
from typing import Any

import torch
from torch import Tensor, nn


def import_transformers() -> Any:
    """Imports it so that it does not take this folder's `kernels` for an optional package."""
    held = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("transformers.integrations.hub_kernels")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": held} if held else {})
    return importlib.import_module("transformers")


class OnIds(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # For peers that need each sample to look its own positions up.
        self.explicit_positions = False

    def forward(self, ids: Tensor, hidden_only: bool = False) -> Tensor:
        options = {}
        if self.explicit_positions:
            options["position_ids"] = torch.arange(ids.shape[1], device=ids.device).repeat(
                len(ids), 1
            )
            if hasattr(self.model.config, "type_vocab_size"):
                options["token_type_ids"] = torch.zeros_like(ids)
        if hidden_only:
            return self.model.get_decoder()(input_ids=ids, **options).last_hidden_state
        return self.model(input_ids=ids, **options).logits


def bert(layers: int, width: int, vocabulary: int, length: int) -> nn.Module:
    hf = import_transformers()
    config = hf.BertConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        max_position_embeddings=max(length, 512),
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return OnIds(hf.BertForSequenceClassification(config))


def gpt2(layers: int, width: int, vocabulary: int, length: int, tied: bool = False) -> nn.Module:
    hf = import_transformers()
    config = hf.GPT2Config(
        vocab_size=vocabulary,
        n_embd=width,
        n_layer=layers,
        n_head=width // 64,
        n_positions=max(length, 1024),
        tie_word_embeddings=tied,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )
    return OnIds(hf.GPT2LMHeadModel(config))


def llama(
    layers: int,
    width: int,
    vocabulary: int,
    length: int,
    mlp: int,
    lora_rank: int = 0,
    checkpointed: bool = False,
) -> nn.Module:
    hf = import_transformers()
    config = hf.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        max_position_embeddings=length,
        use_cache=False,
    )
    model: Any = hf.LlamaForCausalLM(config)
    if checkpointed:
        # Transformers has renamed it.
        name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
        getattr(model, f"{name}_checkpointing_enable")({"use_reentrant": False})
    if lora_rank:
        from peft import LoraConfig, get_peft_model

        # Adapters that start at zero would spare some of the work.
        lora = LoraConfig(r=lora_rank, target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(model, lora)
    return OnIds(model)


def mixture(
    layers: int, width: int, vocabulary: int, experts: int, expert_width: int, each_token: int
) -> nn.Module:
    hf = import_transformers()
    config = hf.Qwen3MoeConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 64,
        num_experts=experts,
        moe_intermediate_size=expert_width,
        num_experts_per_tok=each_token,
        use_cache=False,
    )
    return OnIds(hf.Qwen3MoeForCausalLM(config))
