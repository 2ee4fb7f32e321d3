"""One tiny model of each family, with a batch and its per-sample gradients in float64."""

import copy
import functools

import torch
import transformers as hf
from torch import nn
from torchvision.models.resnet import BasicBlock

from tests.cuda.support import loop
from tests.models import zoo

SAMPLES = 3
# From this length on, GPT-2's layers keep their gradients without being asked.
LONG = 80


def gpt2():
    config = zoo.gpt2().config
    config.n_layer, config.n_positions = 1, LONG
    return zoo.moved(hf.GPT2LMHeadModel(config))


def bert():
    config = zoo.bert().config
    config.num_hidden_layers = 1
    return zoo.moved(hf.BertForMaskedLM(config))


def vit():
    model = zoo.vit()
    del model.blocks[1:]
    return model


def resnet():
    norm = functools.partial(nn.GroupNorm, 2)
    stem = nn.Conv2d(3, 8, 3, padding=1, bias=False), norm(8), nn.SiLU()
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), norm(16))
    block = BasicBlock(8, 16, 2, shortcut, norm_layer=norm)
    # A ReLU whose input rounds to the other side of zero would hide an error of that size.
    block.relu = nn.SiLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, zoo.CLASSES)
    return zoo.moved(nn.Sequential(*stem, block, *head))


def llama_with_lora():
    model = zoo.moved(zoo.lora())
    del model.get_base_model().model.layers[1:]
    return model


CASES = {
    "gpt2": zoo.Case(gpt2, zoo.text, zoo.causal),
    "bert": zoo.Case(bert, zoo.masked_text, zoo.masked),
    "vit": zoo.ZOO["vit"]._replace(build=vit),
    "resnet": zoo.Case(resnet, zoo.images(lambda t: (t, t)), zoo.classified),
    "llama_with_lora": zoo.Case(llama_with_lora, zoo.text, zoo.causal),
}


@functools.cache
def _prepared(name, length):
    case = CASES[name]
    torch.manual_seed(0)
    model, inputs = case.build(), case.inputs(SAMPLES, length)
    return model, inputs, loop(model, inputs, case.losses)


def prepared(name, length=6):
    """On the CPU: the model, its inputs, its loss function and the loop."""
    model, inputs, truth = _prepared(name, length)
    return copy.deepcopy(model), inputs, CASES[name].losses, truth
