import copy

import pytest
import torch
import transformers

import fastdp
from tests.engine.rows.oracle import layouts_of, passes_of
from tests.models.zoo import ZOO, causal, gpt2, moved, slow_share, text
from tests.truth import assert_sums, loop

pytestmark = pytest.mark.slow


def assert_step(model, clipper, case, inputs, truth):
    model.zero_grad()
    passes = passes_of(clipper, case.losses(model, *inputs))
    assert_sums(model, truth, clipper.max_grad_norm)
    torch.testing.assert_close(clipper.norms.double(), truth.norms, rtol=4e-5, atol=0)
    assert set(layouts_of(clipper).values()) == {"proved"}
    return passes


@pytest.mark.parametrize("name", ZOO)
def test_one_clipper_matches_the_loop_at_every_size(name):
    case, clipper = ZOO[name], None
    model = case.build()
    untouched = copy.deepcopy(model)
    for size in case.sizes:
        inputs = case.inputs(*size)
        truth = loop(untouched, inputs, case.losses)
        clipper = clipper or fastdp.Clipper(model, truth.middle_bound)
        assert assert_step(model, clipper, case, inputs, truth) == 1
        assert slow_share(model, clipper) < case.slow_share


def test_lora_stays_exact_when_it_leaves_zero():
    case = ZOO["lora_fresh"]
    model, inputs = case.build(), case.inputs(4, 4)
    clipper = fastdp.Clipper(model, loop(model, inputs, case.losses).middle_bound)
    for _ in range(2):
        assert_step(model, clipper, case, inputs, loop(model, inputs, case.losses))
        moved(model)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_gradient_checkpointing(name, schedule):
    case = ZOO[name]
    model, batches = case.build(), [case.inputs(*size) for size in case.sizes]
    truths = [loop(model, inputs, case.losses) for inputs in batches]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    clipper = fastdp.Clipper(model, truths[0].middle_bound, schedule=schedule)
    for inputs, truth in zip(batches, truths, strict=True):
        assert_step(model, clipper, case, inputs, truth)


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_the_built_in_averaged_loss_is_refused(name):
    model, (ids, mask, labels) = ZOO[name].build(), ZOO[name].inputs(4, 5)
    clipper = fastdp.Clipper(model, 1.0)
    with pytest.raises(fastdp.FastDPError, match=r"clipper\.backward"):
        model(input_ids=ids, attention_mask=mask, labels=labels).loss.backward()
    with pytest.raises(ValueError, match="one per sample"):
        clipper.backward(model(input_ids=ids, attention_mask=mask, labels=labels).loss)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["t5", "llama", "lora_fresh", "swin"])
def test_verify_passes(name):
    case = ZOO[name]
    verdict = fastdp.verify(case.build(), lambda m, b: case.losses(m, *b), case.inputs(4, 4))
    assert verdict, verdict


def test_verify_copes_with_dropout_and_finds_a_token_count_divisor():
    config = gpt2().config
    config.attn_pdrop = config.resid_pdrop = 0.2
    model, keys = transformers.GPT2LMHeadModel(config), ("ids", "mask", "labels")
    batch = transformers.BatchEncoding(dict(zip(keys, text(4, 4), strict=True)))
    verdict = fastdp.verify(model, lambda m, b: causal(m, **b), batch)
    assert verdict, verdict
    verdict = fastdp.verify(model, lambda m, b: causal(m, **b) / b.mask.sum(), batch)
    assert any("coupled" in problem for problem in verdict.problems)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_lora_with_checkpointing_on_pairs():
    def losses(model, ids):
        ids = ids.transpose(0, 1).flatten(0, 1)
        chosen, rejected = causal(model, ids, None, ids).chunk(2)
        return -torch.nn.functional.logsigmoid(rejected - chosen)

    model = ZOO["lora_moved"].build()
    untouched = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()
    clipper = fastdp.Clipper(model, 0.1)
    for pairs in (3, 2, 1):
        ids = torch.randint(3, 60, (pairs, 2, 5))
        model.zero_grad()
        assert passes_of(clipper, losses(model, ids)) == 1
        assert_sums(model, loop(untouched, [ids], losses), 0.1, 1e-4)
