"""The private versions of TRL's trainers, against TRL's own loss on one record at a time."""

import copy
import dataclasses
import json

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers as hf
import trl

import fastdp
from fastdp.integrations.huggingface import DPTrainer
from fastdp.integrations.trl import DPDPOTrainer, DPSFTTrainer
from fastdp.integrations.trl.preference_losses import LOSSES, SCORES
from tests.integrations.test_huggingface import SHAPE, TOKENS, gpt2, lora, prompt_tuning
from tests.integrations.trainers import (
    DRAWS,
    LEARNING_RATE,
    RECORDS,
    USER_DRAWS,
    USERS,
    VOCABULARY,
    Reference,
    by_user,
    script_draws,
    script_users,
    token_lists,
    weights,
)
from tests.truth import randomised

pytestmark = pytest.mark.slow
datasets.disable_progress_bars()

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}w4 {% generation %}{{ m.content }} w2 "
    "{% endgeneration %}{% else %}w3 {{ m.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}w4 {% endif %}"
)


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w3")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    return hf.TokenizersBackend(tokenizer_object=backend, chat_template=TEMPLATE, **special)


def llama(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SHAPE, **TOKENS, **options))


def words(ids):
    return "".join(f" w{30 + token % 30}" for token in ids)


def turn(role, ids):
    return [{"role": role, "content": words(ids)}]


FORMS = {
    "ids": lambda ids: {"input_ids": ids},
    "text": lambda ids: {"text": words(ids)},
    "completions": lambda ids: {"prompt": words(ids[:2]), "completion": words(ids[2:])},
    "chats": lambda ids: {"messages": turn("user", ids[:2]) + turn("assistant", ids[2:])},
    "pairs": lambda ids: {
        "prompt": words(ids[:2]),
        "chosen": words(ids[2:]),
        "rejected": words((ids[::-1] * 2)[: 1 + ids[0] % 5]),
    },
}


def dataset(form="ids", kept=range(RECORDS)):
    rows = [
        FORMS[form](ids) | {"user": f"u{u}"} for ids, u in zip(token_lists(), USERS, strict=True)
    ]
    return datasets.Dataset.from_list([rows[i] for i in kept])


def make(folder, kind, model, data, config=(), **options):
    """A step is six records, as two batches of three. All else is as TRL has it, but for bf16."""
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "bf16": False}
    settings |= {"max_steps": len(DRAWS), "optim": "sgd", "learning_rate": LEARNING_RATE}
    settings |= {"lr_scheduler_type": "constant", "save_strategy": "no", "disable_tqdm": True}
    settings |= {"use_cpu": not torch.cuda.is_available(), **dict(config)}
    arguments = trl.DPOConfig if issubclass(kind, trl.DPOTrainer) else trl.SFTConfig
    if issubclass(kind, DPTrainer):
        options = {"noise_multiplier": 0.0, "target_delta": 1e-5, "accountant": "rdp"} | options
    args = arguments(str(folder), **settings)
    return kind(model=model, args=args, train_dataset=data, processing_class=tokenizer(), **options)


def own_loss(folder, kind, model, data, config, **options):
    """TRL's loss on a batch of one record, as a function of a float64 copy of the model."""
    packs = dict(config).get("packing")
    config = dict(config) | {"packing": False, "padding_free": False} if packs else config
    if kind is trl.DPOTrainer and not isinstance(model, peft.PeftModel):
        options["ref_model"] = copy.deepcopy(options.get("ref_model", model)).double()
    stock = make(folder, kind, copy.deepcopy(model).double(), data, config, **options)

    def loss(weighted, i):
        batch = stock._prepare_inputs(stock.data_collator([stock.train_dataset[i]]))
        with torch.nn.utils.stateless._reparametrize_module(
            stock.model, dict(weighted.named_parameters()), tie_weights=True
        ):
            return stock.compute_loss(stock.model.eval(), batch)

    return loss


def assert_equals_the_loop(folder, monkeypatch, kind, model, form, config=(), **options):
    stock, data = kind.__mro__[3], dataset(form)
    reference = {name: options[name] for name in ("ref_model",) if name in options}
    loss = own_loss(folder, stock, model, data, config, **reference)
    if "privacy_unit" in options:
        truth, draws = Reference(model, by_user(loss), range(5)), USER_DRAWS
        script_users(monkeypatch, draws)
    else:
        truth, draws = Reference(model, loss), DRAWS
        script_draws(monkeypatch)
    make(folder, kind, model, data, config, max_grad_norm=truth.bound, **options).train()
    # TRL computes its log-probabilities in float32.
    truth.assert_reached(model, draws, tolerance=3e-4)


PACKING = {"packing": True, "max_length": 14}
BY_USER, FUSED = {"privacy_unit": "user"}, {"fused_loss": True}
SFT = {
    "defaults": (llama, "text", {}, {}),
    "completions": (llama, "completions", {"max_length": 6}, {}),
    "assistant_only": (lora, "chats", {"assistant_only_loss": True}, {}),
    "dft": (gpt2, "ids", {"loss_type": "dft", "label_smoothing_factor": 0.2}, {}),
    "smoothing": (gpt2, "ids", {"label_smoothing_factor": 0.2, "pad_to_multiple_of": 4}, {}),
    "padding_free": (llama, "completions", {"padding_free": True}, {}),
    "packing": (llama, "ids", PACKING, {}),
    "packing_cuts": (gpt2, "ids", {"packing": True, "max_length": 7, "pad_to_multiple_of": 4}, {}),
    "packing_flat": (lora, "chats", PACKING | {"padding_free": True, "loss_type": "dft"}, {}),
    "fused": (gpt2, "completions", {"label_smoothing_factor": 0.2}, FUSED),
    "fused_packing": (gpt2, "ids", PACKING | {"loss_type": "dft"}, FUSED),
    "users": (llama, "completions", {}, BY_USER),
    "users_packing": (lora, "chats", PACKING | {"per_device_train_batch_size": 3}, BY_USER | FUSED),
    "users_packing_tied": (gpt2, "ids", PACKING, BY_USER),
}


@pytest.mark.filterwarnings("ignore:`label_smoothing_factor` is deprecated")
@pytest.mark.parametrize("case", SFT)
def test_fine_tuning_equals_the_loop(case, tmp_path, monkeypatch):
    build, form, config, options = SFT[case]
    assert_equals_the_loop(tmp_path, monkeypatch, DPSFTTrainer, build(), form, config, **options)


def test_a_record_that_is_split_for_packing_stays_one_record(tmp_path, monkeypatch):
    def loss(model, i):
        pieces = [
            piece[None] for piece in torch.tensor(token_lists()[i]).split(4) if len(piece) > 1
        ]
        sums = [fastdp.losses.causal_lm_loss(model(x).logits, x, reduction="sum") for x in pieces]
        return sum(sums)[0] / sum(x.numel() - 1 for x in pieces)

    model, config = llama(), {"packing": True, "packing_strategy": "bfd_split", "max_length": 4}
    truth = Reference(model, loss)
    script_draws(monkeypatch)
    make(tmp_path, DPSFTTrainer, model, dataset(), config, max_grad_norm=truth.bound).train()
    truth.assert_reached(model)


def test_packing_fills_rows_from_the_whole_draw(tmp_path, monkeypatch):
    script_draws(monkeypatch, [list(range(RECORDS))] * 2)
    config = {"packing": True, "max_length": 40, "per_device_train_batch_size": 2}
    (batch,) = make(
        tmp_path, DPSFTTrainer, llama(), dataset(), config, sample_rate=1.0
    ).get_train_dataloader()
    tokens = sum(map(len, token_lists()))
    assert len(batch["input_ids"]) == 2 and batch["input_ids"].numel() <= tokens + 3


DPO = {
    "defaults": (llama, {}, {}),
    "lora": (lora, {"beta": 0.5}, {}),
    "learned_prompt": (prompt_tuning, {"beta": 0.5}, {}),
    "precomputed": (llama, {"precompute_ref_log_probs": True, "ld_alpha": 0.4}, {}),
    "fused": (gpt2, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]}, FUSED),
    "users": (lora, {"max_length": 6}, BY_USER | FUSED),
}


@pytest.mark.parametrize("case", DPO)
def test_preferences_equal_the_loop(case, tmp_path, monkeypatch):
    build, config, options = DPO[case]
    model = build()
    # With the model itself for its reference, all margins would start at zero.
    options = options if isinstance(model, peft.PeftModel) else options | {"ref_model": build()}
    assert_equals_the_loop(tmp_path, monkeypatch, DPDPOTrainer, model, "pairs", config, **options)


PREFERENCES = [{"loss_type": name} for name in LOSSES]
PREFERENCES += [{"f_divergence_type": name, "loss_type": ["sigmoid", "ipo"]} for name in SCORES]
PREFERENCES += [{"use_weighting": True, "ld_alpha": 0.5, "loss_type": ["hinge", "sft"]}]
PREFERENCES += [{"loss_type": "udpo", "label_smoothing": 0.0}]


@pytest.mark.parametrize("config", PREFERENCES, ids=lambda config: str([*config.values()]))
def test_each_preference_loss_is_trls_on_one_pair(config, tmp_path):
    model, config = llama(), {"label_smoothing": 0.1, "beta": 0.3} | config
    reference = copy.deepcopy(model)
    with torch.no_grad():
        reference.lm_head.weight.mul_(0.7)
    trainer = make(
        tmp_path, DPDPOTrainer, model, dataset("pairs", range(4)), config, ref_model=reference
    )

    def batch(rows):
        return trainer._prepare_inputs(
            trainer.data_collator([trainer.train_dataset[i] for i in rows])
        )

    losses = trainer.compute_loss(model, batch(range(4)))
    for i, loss in enumerate(losses):
        own = trl.DPOTrainer.compute_loss(trainer, model, batch([i]))
        found, expected = (
            torch.autograd.grad(one, model.model.norm.weight, retain_graph=True)
            for one in (loss, own)
        )
        torch.testing.assert_close(
            (loss, found), (own, expected), rtol=2e-4, atol=1e-5 * abs(own.item())
        )


@pytest.mark.parametrize(
    ("kind", "form", "config", "unit"),
    [
        (DPSFTTrainer, "chats", PACKING, None),
        (DPSFTTrainer, "chats", PACKING | {"per_device_train_batch_size": 2}, "user"),
        (DPDPOTrainer, "pairs", {}, None),
        (DPDPOTrainer, "pairs", {}, "user"),
    ],
)
def test_removing_a_unit_moves_the_sum_by_the_bound_at_most(kind, form, config, unit, tmp_path):
    start, bound = lora(), 1e-2

    def clipped_sum(kept):
        model, options = copy.deepcopy(start), {"sample_rate": 1.0, "max_grad_norm": bound}
        once = config | {"max_steps": 1}
        trainer = make(
            tmp_path, kind, model, dataset(form, kept), once, privacy_unit=unit, **options
        )
        trainer.train()
        divisor = trainer.get_total_train_batch_size(trainer.args)
        return (weights(start) - weights(model)) * divisor / LEARNING_RATE

    whole = clipped_sum(range(RECORDS))
    for removed in (1, 4):
        kept = [i for i in range(RECORDS) if (USERS[i] if unit else i) != removed]
        assert 0.99 < (whole - clipped_sum(kept)).norm() / bound < 1.002


@pytest.mark.parametrize(("kind", "form"), [(DPSFTTrainer, "chats"), (DPDPOTrainer, "pairs")])
def test_trls_defaults_train_and_evaluate_as_trl_does(kind, form, tmp_path):
    """They include bf16 and checkpointing, and a model that is loaded by its name."""
    randomised(llama()).save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    config = trl.SFTConfig if kind is DPSFTTrainer else trl.DPOConfig
    args = config(str(tmp_path / "out"), max_steps=2, use_cpu=not torch.cuda.is_available())
    given = {"model": str(tmp_path / "base"), "args": args, "train_dataset": dataset(form)}
    trainer = kind(**given, eval_dataset=dataset(form), target_epsilon=4.0, target_delta=1e-5)
    stock = kind.__mro__[3](**given, eval_dataset=dataset(form))
    ours, theirs = trainer.evaluate(), stock.evaluate()
    shared = [name for name in theirs if "second" not in name and "time" not in name]
    assert set(theirs) - set(ours) == {"eval_num_tokens"} and "eval_mean_token_accuracy" in shared
    assert all(ours.get(name, theirs[name]) == pytest.approx(theirs[name]) for name in shared)
    start = weights(trainer.model)
    trainer.train()
    assert args.bf16 and trainer.model.is_activation_checkpointing
    assert 3.9 < trainer.epsilon <= 4 and not torch.equal(weights(trainer.model), start)
    assert not {"entropy", "num_tokens", "logps/chosen"} & set(trainer.state.log_history[-1])


class Interrupts(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 3:
            raise KeyboardInterrupt


def test_chats_by_user_resume_and_leave_a_statement(tmp_path):
    base, config = llama(), PACKING | {"max_steps": 5, "save_strategy": "steps", "save_steps": 2}

    def trainer(**options):
        adapters = {"peft_config": peft.LoraConfig(r=2), "max_records_per_unit": 2} | BY_USER
        privacy = {"noise_multiplier": None, "target_epsilon": 6.0, "sample_rate": 0.5}
        model = copy.deepcopy(base)
        return make(
            tmp_path, DPSFTTrainer, model, dataset("chats"), config, **adapters | privacy | options
        )

    with pytest.raises(KeyboardInterrupt):
        trainer(callbacks=[Interrupts()]).train()
    with pytest.raises(fastdp.FastDPError, match="Use the same privacy_unit"):
        trainer(privacy_unit=None, max_records_per_unit=None).train(resume_from_checkpoint=True)
    resumed = trainer()
    resumed.train(resume_from_checkpoint=True)
    resumed.save_model()
    saved = json.loads((tmp_path / "privacy.json").read_text())["statement"]
    assert saved == resumed.privacy_statement().to_dict() and saved["versions"]["trl"]
    assert saved["steps"] == 5 and 5.9 < saved["epsilon"] <= 6
    assert saved["unit"] == "all records with one value of 'user'"
    assert {stage["max_records_per_unit"] for stage in saved["stages"]} == {2}
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    assert str(resumed.privacy_statement()) in card and card.count("Epsilon") == 1


def experts():
    sizes = {"moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}
    return hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(**SHAPE, **TOKENS, **sizes, num_key_value_heads=2)
    )


def capped():
    sizes = {"num_key_value_heads": 2, "head_dim": 8}
    return hf.Gemma2ForCausalLM(hf.Gemma2Config(**SHAPE, **TOKENS, **sizes))


class IgnoresPositions(hf.LlamaForCausalLM):
    def forward(self, input_ids, **_):
        return super().forward(input_ids)


def bloom_head():
    """Its attention knows nothing of packing, and lies ahead of all that trains."""
    config = hf.BloomConfig(**TOKENS, hidden_size=16, n_layer=1, n_head=2, initializer_range=0.3)
    model = hf.BloomForCausalLM(config).requires_grad_(False)
    model.transformer.ln_f.requires_grad_(True)
    return model


class ScalesInPlace(hf.LlamaForCausalLM):
    def forward(self, **inputs):
        outputs = super().forward(**inputs)
        outputs.logits.mul_(0.25)
        return outputs


class OwnPreferences(DPDPOTrainer):
    def _compute_loss(self, *args):
        return 2 * super()._compute_loss(*args)


class Mixed(DPTrainer, trl.SFTTrainer):
    pass


class MixedPreferences(DPTrainer, trl.DPOTrainer):
    pass


REFUSED = {
    "'wrapped'": (DPSFTTrainer, llama, {"packing": True, "packing_strategy": "wrapped"}, {}),
    "router_aux_loss_coef=0": (DPSFTTrainer, experts, {}, {}),
    "learned prompt": (DPSFTTrainer, prompt_tuning, {"padding_free": True}, {}),
    "compute_loss_func on packed": (DPSFTTrainer, llama, PACKING, {"compute_loss_func": print}),
    "changes its logits": (DPSFTTrainer, capped, {}, FUSED),
    "packed records apart": (DPSFTTrainer, lambda: IgnoresPositions(llama().config), PACKING, {}),
    "logits change with the record": (DPSFTTrainer, bloom_head, PACKING | {"bf16": True}, {}),
    "changes its logits after": (DPSFTTrainer, lambda: ScalesInPlace(llama().config), {}, FUSED),
    "selective": (DPSFTTrainer, llama, {"gradient_checkpointing_kwargs": {"selective": True}}, {}),
    "_compute_loss of its own": (OwnPreferences, lora, {}, {}),
    "'aot', which sorts": (DPDPOTrainer, lora, {"loss_type": ["sigmoid", "aot"]}, {}),
    "use_weighting": (DPDPOTrainer, lora, {"use_weighting": True}, FUSED),
    "SFTTrainer, whose packing": (Mixed, llama, PACKING, {}),
    "SFTTrainer, whose padding_free": (Mixed, llama, {"padding_free": True}, {}),
    "SFTTrainer, whose loss_type": (Mixed, llama, {"loss_type": "dft"}, {}),
    "DPOTrainer, whose compute_loss": (MixedPreferences, lora, {}, {}),
}


@pytest.mark.filterwarnings("ignore:`compute_loss_func` is deprecated")
@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_the_option_and_change_no_weight(cause, tmp_path, monkeypatch):
    kind, build, config, options = REFUSED[cause]
    model, data = build(), dataset("pairs" if issubclass(kind, trl.DPOTrainer) else "ids")
    start = weights(model)
    script_draws(monkeypatch)
    with pytest.raises(fastdp.FastDPError, match=cause):
        make(tmp_path, kind, model, data, config, **options).train()
    assert torch.equal(weights(model), start)


def test_activation_offloading_is_refused(tmp_path):
    trainer = make(tmp_path, DPSFTTrainer, llama(), dataset())
    trainer.args.activation_offloading = True  # Only now, as TRL needs a GPU to set it up.
    with pytest.raises(fastdp.FastDPError, match="activation_offloading"):
        trainer.train()


def test_adapters_that_were_frozen_stay_so(tmp_path):
    model = lora()
    frozen = [one for name, one in model.named_parameters() if "lora_A" in name]
    trainer = make(tmp_path, DPDPOTrainer, model, dataset("pairs"), noise_multiplier=1.0)
    before = [one.requires_grad_(False).clone() for one in frozen]
    trainer.train()
    torch.testing.assert_close(frozen, before, rtol=0, atol=0)


def test_a_mixture_that_is_not_refused_is_right(tmp_path, monkeypatch):
    model, data = llama(), dataset("completions")
    truth = Reference(model, own_loss(tmp_path, trl.SFTTrainer, model, data, {}))
    script_draws(monkeypatch)
    make(tmp_path, Mixed, model, data, max_grad_norm=truth.bound).train()
    truth.assert_reached(model, tolerance=3e-4)


def test_a_dataset_that_is_packed_already_is_refused(tmp_path):
    packed = trl.pack_dataset(dataset().select_columns("input_ids"), 14)
    with pytest.raises(fastdp.FastDPError, match="packed already"):
        make(tmp_path, DPSFTTrainer, llama(), packed)


def test_an_option_that_trl_has_gained_is_refused_when_set(tmp_path, monkeypatch):
    fields = [("token_weights", bool, False)]
    later = dataclasses.make_dataclass("SFTConfig", fields, bases=(trl.SFTConfig,))
    monkeypatch.setattr(trl, "SFTConfig", later)
    monkeypatch.setattr(DPSFTTrainer, "_config", later)
    make(tmp_path, DPSFTTrainer, llama(), dataset())
    with pytest.raises(fastdp.FastDPError, match="token_weights, which it does not know"):
        make(tmp_path, DPSFTTrainer, llama(), dataset(), {"token_weights": True})


@pytest.mark.parametrize(
    ("unit", "error", "message"),
    [
        ("patient", ValueError, "column 'patient', but the dataset has only"),
        ("partly", ValueError, "Record 2 has no id"),
        (USERS, TypeError, "must be the name of a column"),
    ],
)
def test_bad_units(unit, error, message, tmp_path):
    data = dataset().add_column("partly", [None if i == 2 else i for i in range(RECORDS)])
    with pytest.raises(error, match=message):
        make(tmp_path, DPSFTTrainer, llama(), data, privacy_unit=unit).train()
