"""Tiny configurations of stock models, each as it comes from its library."""

from collections.abc import Callable
from typing import NamedTuple

import peft
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from timm.models import ConvNeXt, VisionTransformer
from torch import nn

import fastdp
from fastdp.losses import causal_lm_loss, token_cross_entropy
from tests.truth import Lambda

VOCABULARY, CLASSES, PROMPT = 61, 5, 2


class Case(NamedTuple):
    build: Callable  # () -> model
    inputs: Callable  # (B, T) -> tensors, batch first
    losses: Callable  # (model, *inputs) -> [B]
    sizes: tuple = ((4, 4), (3, 6), (5, 3))  # (B, T), which are equal at first.
    slow_share: float = 0.01


def moved(model):
    """Off the initial ones and zeros, which would hide a forgotten factor."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                spread = 0.1 if parameter.dim() < 2 else 0.3 * parameter[0].numel() ** -0.5
                parameter.add_(spread * torch.randn_like(parameter))
    return model


def text(samples, length):
    """Ids, an attention mask and labels, padded on the right to different lengths."""
    lengths = length - torch.arange(samples) % (length - 1)
    mask = torch.arange(length) < lengths[:, None]
    ids = torch.randint(3, VOCABULARY, (samples, length))
    ids[0, -1] = ids[0, 0]
    return [ids * mask, mask.long(), ids.masked_fill(~mask, -100)]


def masked_text(samples, length):
    ids, mask, labels = text(samples, length)
    labels[:, 1::3] = -100
    return [ids, mask, labels]


def text_pairs(samples, length):
    return [*text(samples, length)[:2], text(samples, length)[2].flip(0)]


def images(shape):
    """`shape(T)` is the height and the width."""
    return lambda b, t: [torch.randn(b, 3, *shape(t)), torch.randint(CLASSES, (b,))]


def causal(model, ids, mask, labels):
    logits = model(input_ids=ids, attention_mask=mask).logits
    # A learned prompt comes first, and has no labels.
    return causal_lm_loss(logits, F.pad(labels, (logits.shape[1] - ids.shape[1], 0), value=-100))


def masked(model, ids, mask, labels):
    return token_cross_entropy(model(input_ids=ids, attention_mask=mask).logits, labels)


def translated(model, ids, mask, labels):
    shifted = F.pad(labels.clamp(min=0), (1, -1))
    output = model(input_ids=ids, attention_mask=mask, decoder_input_ids=shifted)
    return token_cross_entropy(output.logits, labels)


def tagged(model, ids, mask, labels):
    return token_cross_entropy(model(ids, mask), labels)


def classified(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
}


def gpt2():
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=16, **dropout, **TOKENS)
    return moved(hf.GPT2LMHeadModel(config))


def bert():
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return moved(hf.BertForMaskedLM(hf.BertConfig(**SHAPE, **dropout, **TOKENS)))


def t5():
    shape = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(**shape, dropout_rate=0.0, decoder_start_token_id=0, **TOKENS)
    return moved(hf.T5ForConditionalGeneration(config))


def llama():
    return moved(hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=2, **SHAPE, **TOKENS)))


def lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear")
    return peft.get_peft_model(llama(), config)


def prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=PROMPT)
    return peft.get_peft_model(gpt2(), config)


def vit():
    """Three patches and the class token."""
    shape = {"img_size": (4, 12), "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 4}
    return moved(VisionTransformer(**shape, num_classes=CLASSES, init_values=0.5))


def convnext():
    return moved(ConvNeXt(num_classes=CLASSES, depths=(1,) * 4, dims=(8, 16, 16, 32)))


def swin():
    shape = {"patch_size": [2, 2], "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4]}
    options = {"window_size": [2, 2], "stochastic_depth_prob": 0.0, "num_classes": CLASSES}
    return moved(torchvision.models.SwinTransformer(**shape, **options))


def resnet():
    return moved(torchvision.models.resnet18(num_classes=CLASSES))


def resnet_with_frozen_statistics():
    model = resnet()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 2)
            module.eval()
    return model


def tagger(forward, body, width=16):
    table, head = nn.Embedding(VOCABULARY, 16, padding_idx=0), nn.Linear(width, VOCABULARY)
    return moved(Lambda(forward, table=table, body=body, head=head))


def transformer_encoder():
    def forward(m, ids, mask):
        return m.head(m.body(m.table(ids), src_key_padding_mask=mask == 0))

    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
    return tagger(forward, nn.TransformerEncoder(layer, 2))


def lstm():
    def forward(m, ids, mask):
        return m.head(m.body(m.table(ids.T))[0]).transpose(0, 1)

    return tagger(forward, nn.LSTM(16, 8, 2, bidirectional=True))


# ResNet-18 has no narrow form, so its batches are few and small. Its first stage is T by T.
_RESNET = images(lambda t: (4 * t, 4 * t)), classified, ((3, 3), (2, 9))

ZOO = {
    "gpt2": Case(gpt2, text, causal),
    "bert": Case(bert, masked_text, masked),
    "t5": Case(t5, text_pairs, translated),
    "llama": Case(llama, text, causal),
    "lora_fresh": Case(lora, text, causal),
    "lora_moved": Case(lambda: moved(lora()), text, causal),
    "prompt_tuning": Case(prompt_tuning, text, causal, ((4, 4), (5, 5 - PROMPT), (PROMPT, 6))),
    "vit": Case(vit, images(lambda t: (4, 12)), classified),
    "convnext": Case(convnext, images(lambda t: (32, 8 * t + 8)), classified),
    "swin": Case(swin, images(lambda t: (2 * t, 2 * t)), classified),
    "resnet_group_norm": Case(lambda: fastdp.ModuleValidator.fix(resnet()), *_RESNET),
    "resnet_frozen_statistics": Case(resnet_with_frozen_statistics, *_RESNET),
    "transformer_encoder": Case(transformer_encoder, text, tagged),
    "lstm": Case(lstm, text, tagged, slow_share=1.0),
}


def slow_share(model, clipper):
    """The share of the trainable parameters that took a slow rule."""
    sizes = {name: p.numel() for name, p in model.named_parameters() if p.requires_grad}
    slow = {entry.parameter for entry in clipper.plan if entry.route == "slow"}
    return sum(sizes[name] for name in slow) / sum(sizes.values())
