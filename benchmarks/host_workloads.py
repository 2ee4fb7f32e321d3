"""Transformers so narrow that their steps are all Python: 12 layers of width 16."""

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from language_models import import_transformers
from torch import Tensor, nn

LAYERS, WIDTH, VOCABULARY, PATCH = 12, 16, 64, 4
SAMPLES, ROWS = 4, 2
_SIZES = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 2}


class HostWorkload(NamedTuple):
    build: Callable[[int], nn.Module]  # Takes the number of layers.
    losses: Callable[[nn.Module, int, int], Tensor]  # Takes B and T, and draws a batch.


def _gpt2(layers: int) -> nn.Module:
    hf = import_transformers()
    sizes = {"n_layer": layers, "n_embd": WIDTH, "n_head": 2, "vocab_size": VOCABULARY}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = hf.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, use_cache=False)
    config.n_positions = 64
    return hf.GPT2LMHeadModel(config)


def _bert(layers: int) -> nn.Module:
    hf = import_transformers()
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = hf.BertConfig(**_SIZES, **dropouts, num_hidden_layers=layers, vocab_size=VOCABULARY)
    config.max_position_embeddings = 64
    return hf.BertForSequenceClassification(config)


def _vit(layers: int) -> nn.Module:
    hf = import_transformers()
    config = hf.ViTConfig(**_SIZES, num_hidden_layers=layers, image_size=PATCH, patch_size=PATCH)
    return hf.ViTForImageClassification(config)


def _lora(layers: int) -> nn.Module:
    hf = import_transformers()
    from peft import LoraConfig, get_peft_model

    config = hf.LlamaConfig(
        **_SIZES, num_hidden_layers=layers, vocab_size=VOCABULARY, use_cache=False
    )
    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(hf.LlamaForCausalLM(config), lora)


def _token_losses(model: Any, samples: int, rows: int) -> Tensor:
    ids, labels = torch.randint(VOCABULARY, (2, samples, rows))
    return F.cross_entropy(model(input_ids=ids).logits.mT, labels, reduction="none").mean(1)


def _text_losses(model: Any, samples: int, rows: int) -> Tensor:
    logits = model(input_ids=torch.randint(VOCABULARY, (samples, rows))).logits
    return F.cross_entropy(logits, torch.randint(2, (samples,)), reduction="none")


def _image_losses(model: Any, samples: int, rows: int) -> Tensor:
    """An image has one size, which gives it two rows: a patch and the class token."""
    logits = model(torch.randn(samples, 3, PATCH, PATCH).to(model.dtype)).logits
    return F.cross_entropy(logits, torch.randint(2, (samples,)), reduction="none")


HOST_WORKLOADS = {
    "gpt2": HostWorkload(_gpt2, _token_losses),
    "bert": HostWorkload(_bert, _text_losses),
    "vit": HostWorkload(_vit, _image_losses),
    "lora": HostWorkload(_lora, _token_losses),
}


def sizes(changing: bool) -> Iterator[tuple[int, int]]:
    """B and T for each step. If they change, B is a Poisson draw around 6 and T from 2 to 8."""
    draws = random.Random(0)
    while changing:
        yield max(2, sum(draws.random() < 0.06 for _ in range(100))), draws.randint(2, 8)
    while True:
        yield SAMPLES, ROWS
