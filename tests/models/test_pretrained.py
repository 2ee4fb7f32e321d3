import copy
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fastdp
from fastdp.losses import causal_lm_loss

NAME = "distilbert/distilgpt2"
TEXTS = ["The patient was sent home on Monday.", "Rain is expected.", "She paid the bill in cash."]


@pytest.mark.download
def test_distilgpt2_trains_and_survives_saving_and_copying(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    model = AutoModelForCausalLM.from_pretrained(NAME)

    def logits(model):
        return model(**batch).logits.detach()

    stock, keys = logits(model), list(model.state_dict())
    assert torch.equal(logits(fastdp.convert(model)), stock)
    clipper = fastdp.Clipper(model, 1.0)
    torch.testing.assert_close(logits(model), stock)
    assert list(model.state_dict()) == keys

    inner = torch.optim.SGD(model.parameters(), 0.05)
    optimizer = fastdp.DPOptimizer(
        inner, clipper, noise_multiplier=1e-3, expected_batch_size=len(TEXTS), seed=0
    )
    model.train()
    for _ in range(2):
        clipper.backward(causal_lm_loss(model(**batch).logits, labels))
        optimizer.step()
        optimizer.zero_grad()
    trained = logits(model.eval())
    assert causal_lm_loss(trained, labels).mean() < causal_lm_loss(stock, labels).mean() - 0.1
    # The tied table of 50,257 rows is never held for each sample.
    assert max(entry.bytes_per_sample for entry in clipper.plan) < model.lm_head.weight.numel()

    model.save_pretrained(tmp_path)
    for restore in (
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path),
        lambda: copy.deepcopy(model),
        lambda: pickle.loads(pickle.dumps(model)),
    ):
        other = restore()
        assert other.lm_head.weight is other.transformer.wte.weight
        torch.testing.assert_close(logits(other), trained)
        # A copy has no clipper, so an ordinary backward pass reaches its parameters.
        other(**batch, labels=labels).loss.backward()
        assert all(parameter.grad is not None for parameter in other.parameters())
    assert all(parameter.grad is None for parameter in model.parameters())
    (tmp_path / "model.safetensors").unlink()  # Pytest keeps its last folders.
