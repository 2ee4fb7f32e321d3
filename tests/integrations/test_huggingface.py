import copy
import json
import math
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from accelerate import DistributedType
from torch.nn.utils.rnn import pad_sequence

import fastdp
from fastdp.integrations.huggingface import DPSeq2SeqTrainer, DPTrainer, refusals
from fastdp.losses import causal_lm_loss
from tests.integrations.trainers import (
    DRAWS,
    LEARNING_RATE,
    RECORDS,
    USER_DRAWS,
    USERS,
    VOCABULARY,
    Reference,
    assert_noise,
    by_user,
    epsilon_of,
    script_draws,
    script_users,
    token_lists,
    weights,
)

pytestmark = pytest.mark.slow

TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SHAPE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 2, "max_position_embeddings": 16, "initializer_range": 0.3}


def gpt2(kind=hf.GPT2LMHeadModel, **options):
    shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "initializer_range": 0.3}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return kind(hf.GPT2Config(**shape, **dropout, **TOKENS, **options))


def bert(kind, **options):
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return kind(hf.BertConfig(**SHAPE, **dropout, **TOKENS, **options))


def t5():
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(**shape, dropout_rate=0.0, decoder_start_token_id=0, **TOKENS)
    return hf.T5ForConditionalGeneration(config)


def lora(base=None):
    options = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}
    base = base or hf.LlamaForCausalLM(hf.LlamaConfig(**SHAPE, **TOKENS))
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(gpt2(), config)


def records(targets=lambda ids: {"labels": ids}, count=RECORDS):
    return [
        {"input_ids": ids, "attention_mask": [1] * len(ids), **targets(ids)}
        for ids in token_lists(count)
    ]


def collate(batch, side="right"):
    def padded(name):
        values = [torch.tensor(record[name]) for record in batch]
        if not values[0].dim():
            return torch.stack(values)
        return pad_sequence(values, True, -100 if name == "labels" else 0, padding_side=side)

    return {name: padded(name) for name in batch[0]}


def own_loss(data):
    """The model's stock loss, which on one unpadded record is that record's."""

    def loss(model, i):
        batch = collate([data[i]]).items()
        return model(**{k: v.double() if v.is_floating_point() else v for k, v in batch}).loss

    return loss


def make(folder, model=None, data=None, kind=DPTrainer, args=None, **options):
    """Two steps an epoch, each of six records as two batches of three."""
    settings = {
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 2,
        "max_steps": len(DRAWS),
        "optim": "sgd",
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": not torch.cuda.is_available(),
    }
    arguments = hf.Seq2SeqTrainingArguments if kind is DPSeq2SeqTrainer else hf.TrainingArguments
    privacy = {} if "target_epsilon" in options else {"noise_multiplier": 0.0}
    return kind(
        model or gpt2(),
        arguments(str(folder), **settings | (args or {})),
        train_dataset=records() if data is None else data,
        **{"data_collator": collate, "target_delta": 1e-5, "accountant": "rdp"} | privacy | options,
    )


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if "loss" in entry]


def classifier(**options):
    return lambda: bert(hf.BertForSequenceClassification, **options)


TASKS = {
    "causal": (gpt2, lambda ids: {"labels": [-100, *ids[1:]]}),
    "seq2seq": (t5, lambda ids: {"labels": (ids[::-1] * 2)[: 2 + ids[0] % 5]}),
    "masked": (
        lambda: bert(hf.BertForMaskedLM),
        lambda ids: {"labels": [-100 if i % 3 else token for i, token in enumerate(ids)]},
    ),
    "tagging": (
        lambda: bert(hf.BertForTokenClassification, num_labels=3),
        lambda ids: {"labels": [token % 3 for token in ids]},
    ),
    "classes": (classifier(num_labels=3), lambda ids: {"labels": ids[0] % 3}),
    "decoder_classes": (
        lambda: gpt2(hf.GPT2ForSequenceClassification, num_labels=3),
        lambda ids: {"labels": ids[0] % 3},
    ),
    "regression": (classifier(num_labels=1), lambda ids: {"labels": ids[0] / VOCABULARY}),
    "multi_label": (classifier(num_labels=3), lambda ids: {"labels": [t % 2.0 for t in ids[:3]]}),
    "spans": (
        lambda: bert(hf.BertForQuestionAnswering),
        lambda ids: {"start_positions": 1, "end_positions": len(ids) - 1},
    ),
    "lora": (lora, lambda ids: {"labels": ids}),
    "prompt_tuning": (prompt_tuning, lambda ids: {"labels": ids}),
}


@pytest.mark.parametrize("task", TASKS)
def test_updates_equal_the_loop_on_padded_batches(task, tmp_path, monkeypatch):
    model, data = TASKS[task][0](), records(TASKS[task][1])
    truth = Reference(model, own_loss(data))
    script_draws(monkeypatch)
    # A second clipping, at this bound, would leave almost no update.
    args = {"max_grad_norm": 1e-3}
    make(tmp_path, model, data, args=args, max_grad_norm=truth.bound).train()
    truth.assert_reached(model)


@pytest.mark.parametrize(
    ("build", "args", "tolerance"),
    [
        (gpt2, {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1}, 1e-4),
        (gpt2, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6}, 1e-4),
        (gpt2, {"max_steps": -1, "num_train_epochs": 2, "dataloader_num_workers": 1}, 1e-4),
        (gpt2, {"activation_checkpointing": True}, 1e-4),
        (lora, {"activation_checkpointing": True}, 1e-4),
        (lora, {"bf16": True, "max_steps": 1}, 0.1),
    ],
)
def test_settings_do_not_change_the_update(build, args, tolerance, tmp_path, monkeypatch):
    model, sizes, dtypes = build(), [], set()
    truth = Reference(model, own_loss(records()))
    head = model.get_output_embeddings()

    def watch(module, _, logits):
        sizes.append(len(logits))
        dtypes.update([logits.dtype] if module.training else [])

    head.register_forward_hook(watch)
    script_draws(monkeypatch)
    trainer = make(tmp_path, model, args={"max_grad_norm": truth.bound, **args})
    trainer.train()
    truth.assert_reached(model, DRAWS[: trainer.state.global_step], tolerance=tolerance)
    assert 0 < min(sizes) <= max(sizes) <= trainer.args.per_device_train_batch_size
    assert dtypes == {torch.bfloat16 if "bf16" in args else torch.float32}
    assert model.is_activation_checkpointing == ("activation_checkpointing" in args)


@pytest.mark.parametrize(("build", "passes"), [(gpt2, 2), (lora, 1)])
def test_checkpointing_takes_a_second_pass_unless_only_adapters_train(build, passes, tmp_path):
    model, seen = build(), []

    def watch(module, _, logits):
        if module.training and logits.requires_grad:
            seen.append(own := [])
            logits.register_hook(lambda _: own.append(1))

    model.get_output_embeddings().register_forward_hook(watch)
    make(tmp_path, model, args={"activation_checkpointing": True}).train()
    assert len(seen[-1]) == passes


def test_fp16_has_a_constant_scale_in_place_of_the_scaler(tmp_path, monkeypatch, device):
    model, seen = gpt2(), []
    truth = Reference(model, own_loss(records()))
    script_draws(monkeypatch)
    trainer = make(tmp_path, model, args={"fp16": True}, max_grad_norm=truth.bound)
    # What Accelerate sets up on a GPU.
    trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.GradScaler(device)

    def watch(_, __, logits):
        if logits.requires_grad:
            logits.register_hook(lambda grad: seen.append((grad.dtype, grad.abs().max())))

    model.lm_head.register_forward_hook(watch)
    trainer.train()
    truth.assert_reached(model, tolerance=0.02)
    # Unscaled, a logit's gradient is below 1.
    assert seen[-1][0] == torch.float16 and seen[-1][1] > 10


def summed(outputs, labels, num_items_in_batch=None):
    return causal_lm_loss(outputs.logits, labels, reduction="sum")


class Summing(DPTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return summed(model(inputs["input_ids"]), inputs["labels"])


@pytest.mark.parametrize("how", [{"compute_loss_func": summed}, {"kind": Summing}])
def test_a_loss_of_the_users_own(how, tmp_path, monkeypatch):
    model, data = gpt2(), records()
    truth = Reference(model, lambda m, i: own_loss(data)(m, i) * (len(data[i]["labels"]) - 1))
    script_draws(monkeypatch)
    make(tmp_path, model, max_grad_norm=truth.bound, **how).train()
    truth.assert_reached(model)


def test_label_smoothing_is_the_stock_trainers(tmp_path, monkeypatch):
    model, data, smoother = gpt2(), records(), hf.trainer_pt_utils.LabelSmoother(0.2)

    def loss(model, i):
        ids = torch.tensor([data[i]["input_ids"]])
        return smoother(model(ids), ids, shift_labels=True)

    truth = Reference(model, loss)
    script_draws(monkeypatch)
    make(tmp_path, model, args={"label_smoothing_factor": 0.2}, max_grad_norm=truth.bound).train()
    truth.assert_reached(model)


def test_logs_hold_epsilon_and_the_mean_loss_but_no_norm_or_batch_size(tmp_path, monkeypatch):
    model, data = gpt2(), records()
    losses = torch.stack([own_loss(data)(model, i) for i in range(RECORDS)]).detach()
    script_draws(monkeypatch)
    args = {"learning_rate": 0.0, "eval_strategy": "epoch", "per_device_eval_batch_size": 5}
    trainer = make(tmp_path, model, args=args, noise_multiplier=2.0, eval_dataset=data)
    for entry in (trainer.train().metrics, *trainer.state.log_history):
        assert "train_samples_per_second" not in entry
    assert logged(trainer, "epsilon") == [epsilon_of(2.0, 0.5, n) for n in (1, 2, 3, 4)]
    means = [losses[DRAWS[i]].mean().item() for i in (0, 0, 2, 3)]
    assert logged(trainer, "loss") == pytest.approx(means, rel=1e-5)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(losses.mean().item(), rel=1e-5)
    assert not any("grad_norm" in entry for entry in trainer.state.log_history)
    assert trainer.state.total_flos == 0


@pytest.mark.parametrize("count", [RECORDS, RECORDS + 1])
def test_an_empty_draw_is_a_step_of_noise_with_a_constant_divisor(count, tmp_path, monkeypatch):
    updates = []
    for _ in range(2):
        script_draws(monkeypatch, [[]])
        model = gpt2(n_inner=256)
        start, args = weights(model), {"max_steps": 1, "max_grad_norm": 0.3}
        trainer = make(tmp_path, model, records(count=count), args=args, noise_multiplier=2.0)
        trainer.train()
        updates.append(weights(model) - start)
        assert_noise(updates[-1], LEARNING_RATE * 2.0 * 0.3 / 6)
        assert trainer.accountant.history == ((2.0, 1 / math.ceil(count / 6), 1),)
    # The Trainer has set the same global seed for both.
    assert torch.corrcoef(torch.stack(updates))[0, 1].abs() < 0.1


def test_batches_are_poisson_draws_at_the_accounted_rate(tmp_path):
    trainer = make(tmp_path, data=records(count=40), sample_rate=0.1, data_collator=list)
    loader, sizes = trainer.get_train_dataloader(), []
    for _ in range(100):
        sizes += [loader.part.draw_rows for _ in loader if loader.part.ends_draw]
    sizes = torch.tensor(sizes).double()
    assert len(sizes) == 1000 and loader.draws.sample_rate == 0.1
    assert abs(sizes.mean() - 4) < 0.35 and abs(sizes.var() - 3.6) < 1


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    args = {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
    trainer = make(folder, args=args | {"learning_rate": 1e-3}, target_epsilon=3.0)
    trainer.train()
    return trainer, folder


def test_the_target_is_met(finished):
    trainer, folder = finished
    assert 2.98 < trainer.epsilon == epsilon_of(trainer.noise_multiplier, 0.5, 4) <= 3
    saved = json.loads((folder / "checkpoint-2" / "privacy.json").read_text())
    assert saved["epsilon"] == epsilon_of(trainer.noise_multiplier, 0.5, 2)


@pytest.mark.parametrize("step", [1, 2, 4])
def test_resuming_keeps_the_budget(step, finished, tmp_path):
    first, folder = finished
    trainer = make(tmp_path, args={"optim": "adamw_torch"}, target_epsilon=3.0)
    trainer.train(str(folder / f"checkpoint-{step}"))
    assert len(trainer.accountant) == trainer.state.global_step == 4
    assert trainer.accountant.history[0] == (first.noise_multiplier, 0.5, step)
    assert 2.98 < trainer.epsilon <= 3
    assert {state["step"].item() for state in trainer.optimizer.state.values()} == {4}


def test_a_spent_target_is_not_exceeded(finished, tmp_path):
    trainer = make(tmp_path, args={"optim": "adamw_torch", "max_steps": 6}, target_epsilon=3.02)
    with pytest.warns(UserWarning, match="is spent already"):
        trainer.train(str(finished[1] / "checkpoint-4"))
    assert len(trainer.accountant) == 6 and trainer.epsilon <= 3.02


def test_resuming_draws_fresh_noise(tmp_path, monkeypatch):
    script_draws(monkeypatch, [])
    args = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    first = make(tmp_path, args=args, noise_multiplier=1.0)
    first.train()
    second = make(tmp_path / "second", args=args, noise_multiplier=1.0)
    second.train(str(tmp_path / "checkpoint-1"))
    common = weights(hf.GPT2LMHeadModel.from_pretrained(tmp_path / "checkpoint-1"))
    noise = torch.stack([weights(trainer.model).cpu() - common for trainer in (first, second)])
    assert noise.std(1).tolist() == pytest.approx([LEARNING_RATE / 6] * 2, rel=0.1)
    assert torch.corrcoef(noise)[0, 1].abs() < 0.1
    # Training again adds to the budget.
    second.train()
    assert second.epsilon == pytest.approx(epsilon_of(1.0, 0.5, 4))


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (None, fastdp.FastDPError, "privacy.json is missing"),
        ('{"version": 1, "acc', ValueError, "Cannot resume from"),
        ('{"version": 2}', ValueError, "newer fastdp"),
        ('{"version": 1, "accountant": null}', ValueError, "damaged"),
        ('{"version": 1, "accountant": {"history": []}}', fastdp.FastDPError, "only 0 steps"),
    ],
)
def test_a_checkpoint_without_its_budget_is_refused(content, error, message, finished, tmp_path):
    path = shutil.copytree(finished[1] / "checkpoint-2", tmp_path / "copy") / "privacy.json"
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(error, match=message):
        make(tmp_path, args={"optim": "adamw_torch"}, noise_multiplier=1.0).train(str(path.parent))


def test_an_adapted_bound_is_resumed(tmp_path):
    bounds = []

    class Watch(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            bounds.append(optimizer.optimizer.max_grad_norm)

    options = {"clipper_options": {"clipping": "adaptive"}, "noise_multiplier": 0.1}
    args = {"save_strategy": "steps", "save_steps": 3, "max_grad_norm": 0.01}
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        make(tmp_path, args=args, callbacks=[Watch()], **options).train(checkpoint)
    assert bounds[0] == 0.01 != bounds[3] == bounds[4]


def test_what_is_saved_does_not_mention_fastdp_and_loads_into_stock_classes(tmp_path):
    base = hf.LlamaForCausalLM(hf.LlamaConfig(**SHAPE, **TOKENS))
    ids = torch.tensor(token_lists()[:1])
    for name, model, load in (
        ("full", gpt2(), hf.AutoModelForCausalLM.from_pretrained),
        ("lora", lora(copy.deepcopy(base)), lambda p: peft.PeftModel.from_pretrained(base, p)),
    ):
        args = {"save_strategy": "steps", "save_steps": 4}
        make(tmp_path / name, model, args=args, noise_multiplier=0.1).train()
        folder = tmp_path / name / "checkpoint-4"
        # Archives of torch.save hold their paths, and their pickles without compression.
        assert not any(b"fastdp." in file.read_bytes() for file in folder.iterdir())
        loaded = load(folder)
        assert not any("fastdp" in type(module).__module__ for module in loaded.modules())
        torch.testing.assert_close(loaded(ids).logits, model.cpu()(ids).logits)
        # The trained model is an ordinary one again.
        model(ids, labels=ids).loss.backward()
        assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


def test_seq2seq_evaluates_by_generation(tmp_path):
    args = {"predict_with_generate": True, "max_steps": 1}
    trainer = make(tmp_path, t5(), kind=DPSeq2SeqTrainer, args=args, noise_multiplier=1.0)
    trainer.train()
    predicted = trainer.predict(records()[:1], max_new_tokens=3).predictions
    ids = torch.tensor(token_lists()[:1], device=trainer.args.device)
    assert predicted[:, :4].tolist() == trainer.model.generate(ids, max_new_tokens=3).tolist()
    assert trainer.epsilon == epsilon_of(1.0, 0.5, 1)


def test_a_given_optimizer_and_its_scheduler_are_used(tmp_path, monkeypatch):
    model, modes = gpt2(), []
    truth = Reference(model, own_loss(records()))
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    optimizer.train, optimizer.eval = lambda: modes.append("train"), lambda: modes.append("eval")
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step < 3))
    script_draws(monkeypatch)
    options = {"optimizers": (optimizer, scheduler), "eval_dataset": records()}
    args = {"eval_strategy": "epoch", "max_grad_norm": truth.bound}
    make(tmp_path, model, args=args, **options).train()
    truth.assert_reached(model, DRAWS[:3])
    assert set(modes) == {"train", "eval"}


class OwnLoader(DPTrainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 3, collate_fn=collate)


class OwnSampler(DPTrainer):
    def _get_train_sampler(self, train_dataset=None):
        return torch.utils.data.WeightedRandomSampler([1.0] * RECORDS, RECORDS)


class StockLoss(DPTrainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


class Penalised(hf.GPT2LMHeadModel):
    def forward(self, input_ids, attention_mask, labels=None):
        outputs = super().forward(input_ids, attention_mask=attention_mask, labels=labels)
        if labels is not None:
            outputs.loss = outputs.loss + 1e-3 * outputs.logits.square().mean()
        return outputs


class StepsDirectly(hf.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        optimizer.optimizer.original_optimizer.step()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(records())


def packed(batch):
    return {name: torch.tensor([[x for one in batch for x in one[name]][:16]]) for name in batch[0]}


def unshifted():
    shape = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    return hf.BartForCausalLM(hf.BartConfig(**shape, init_std=0.3, **TOKENS))


REFUSED = {
    "auto_find_batch_size": {"args": {"auto_find_batch_size": True}},
    "group_by_length": {"args": {"train_sampling_strategy": "group_by_length"}},
    "include_num_input_tokens_seen": {"args": {"include_num_input_tokens_seen": "all"}},
    "neftune": {"args": {"neftune_noise_alpha": 5.0}},
    "lomo": {"args": {"optim": "lomo"}},
    "torch_compile": {"args": {"torch_compile": True}},
    "use_reentrant": {
        "args": {
            "activation_checkpointing": True,
            "activation_checkpointing_kwargs": {"use_reentrant": True},
        }
    },
    "get_train_dataloader": {"kind": OwnLoader},
    "_get_train_sampler": {"kind": OwnSampler},
    "one loss per record, of shape": {"kind": StockLoss},
    "not their mean": {"compute_loss_func": lambda *args, **_: summed(*args).mean()},
    "Penalised: its own loss": {"model": lambda: gpt2(Penalised)},
    "BartForCausalLM: its own loss": {"model": unshifted},
    "has no 'labels'": {"data": records(lambda ids: {})},
    "padded on the left": {"data_collator": lambda batch: collate(batch, "left")},
    "2 records gave 1 losses": {"data_collator": packed},
    "cannot be sampled": {"data": Stream()},
    "stepped directly": {"callbacks": [StepsDirectly()]},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_change_no_weight(cause, tmp_path, monkeypatch):
    options = dict(REFUSED[cause])
    model = options.pop("model", gpt2)()
    start = weights(model)
    script_draws(monkeypatch)
    with pytest.raises(fastdp.FastDPError, match=cause):
        make(tmp_path, model, **options).train()
    assert torch.equal(weights(model).cpu(), start)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("kind", ["DEEPSPEED", "FSDP", "DataParallel"])
def test_other_kinds_of_parallelism_are_refused(kind, tmp_path, monkeypatch):
    """They need GPUs, so only the state that they would leave is set."""
    trainer = make(tmp_path)
    if kind == "DataParallel":
        trainer.args._n_gpu = 2
    else:
        monkeypatch.setattr(trainer.accelerator.state, "distributed_type", DistributedType[kind])
    with pytest.raises(fastdp.FastDPError, match=kind):
        trainer.train()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"noise_multiplier": None}, ValueError, "either target_epsilon or"),
        ({"noise_multiplier": 1.0, "target_epsilon": 1.0}, ValueError, "not both"),
        ({"target_epsilon": -1.0}, ValueError, "target_epsilon"),
        ({"target_delta": 1.0}, ValueError, "target_delta"),
        ({"sample_rate": 2}, ValueError, "sample_rate"),
        ({"args": {"max_grad_norm": 0}}, ValueError, "max_grad_norm"),
        ({"clipper_options": {"shedule": "two_pass"}}, TypeError, "shedule"),
    ],
)
def test_bad_arguments(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        make(tmp_path, **options)


def test_the_extras_are_imported_lazily_and_named_when_missing():
    script = """
import importlib, sys, fastdp
assert not {"transformers", "accelerate", "lightning"} & set(sys.modules)
sys.modules.update(transformers=None, lightning=None)
for name in ("huggingface", "lightning"):
    try:
        importlib.import_module("fastdp.integrations." + name)
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "'.[hf]'" in output.stdout and "'.[lightning]'" in output.stdout, output.stderr


@pytest.mark.parametrize("change", ["renamed", "no longer called", "other parameters"])
@pytest.mark.parametrize("name", ["_prepare_for_training", "_clip_grad_norm"])
def test_a_trainer_whose_private_methods_have_changed_is_refused(
    name, change, tmp_path, monkeypatch
):
    if change == "renamed":
        monkeypatch.delattr(hf.Trainer, name)
    elif change == "other parameters":
        monkeypatch.setattr(hf.Trainer, name, lambda self, other: None)
    else:
        caller = "_run_epoch" if name == "_clip_grad_norm" else "_inner_training_loop"
        monkeypatch.setattr(hf.Trainer, caller, lambda self: None)
    monkeypatch.setattr(
        refusals, "check_private_methods", refusals.check_private_methods.__wrapped__
    )
    with pytest.raises(fastdp.FastDPError, match=r"relies on Trainer\._(prepare_for|clip_grad)"):
        make(tmp_path, noise_multiplier=1.0)


def longrope(switch):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    switches = {"original_max_position_embeddings": switch}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors, **switches}
    return hf.Phi3ForCausalLM(hf.Phi3Config(**SHAPE, **TOKENS, **switches, rope_parameters=rope))


def mean_over_padding(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].mT
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none").mean(1)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("case", ["longrope", "mean"])
def test_a_loss_that_depends_on_the_padding_is_refused(case, bf16, tmp_path, monkeypatch):
    script_draws(monkeypatch)
    options = {
        "longrope": lambda: {"model": longrope(6)},
        "mean": lambda: {"compute_loss_func": mean_over_padding},
    }[case]()
    trainer = make(tmp_path, args={"bf16": bf16}, **options)
    before = weights(trainer.model)
    with pytest.raises(fastdp.FastDPError, match="likely cause is padding"):
        trainer.train()
    assert weights(trainer.model).equal(before) and trainer.epsilon == 0


def test_a_long_record_that_the_first_check_missed_is_refused_when_drawn(tmp_path, monkeypatch):
    data = records(count=1000)
    data[500] = {name: 4 * values[:3] for name, values in data[500].items()}
    script_draws(monkeypatch, [[0, 1], [2, 500]])
    trainer = make(tmp_path, longrope(10), data)
    with pytest.raises(fastdp.FastDPError, match="likely cause is padding"):
        trainer.train()
    assert len(trainer.accountant) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_and_random_masks_raise_no_alarm(dtype, tmp_path, recwarn):
    def masking(batch):
        batch = collate(batch)
        hidden = (torch.rand(batch["labels"].shape) < 0.4) & (batch["attention_mask"] > 0)
        labels = batch["labels"].masked_fill(~hidden, -100)
        return {**batch, "input_ids": batch["input_ids"].masked_fill(hidden, 1), "labels": labels}

    model = hf.BertForMaskedLM(hf.BertConfig(**SHAPE, **TOKENS)).to(dtype)
    trainer = make(tmp_path, model, data_collator=masking)
    trainer.train()
    assert len(trainer.accountant) == 4
    assert not [one for one in recwarn if "could not compare" in str(one.message)]


def test_generation_does_not_change_the_evaluation_loss(tmp_path):
    model, found = t5(), []
    for generates in (False, True):
        args = {"predict_with_generate": generates, "generation_max_length": 3}
        options = {"eval_dataset": records(), "compute_metrics": lambda _: {}}
        trainer = make(tmp_path, model, kind=DPSeq2SeqTrainer, args=args, **options)
        found.append(trainer.evaluate()["eval_loss"])
    assert found[0] == pytest.approx(found[1], rel=1e-6)


@pytest.mark.parametrize("task", ["causal", "seq2seq", "masked", "lora", "prompt_tuning"])
def test_the_fused_loss_gives_the_same_update_without_logits(task, tmp_path, monkeypatch):
    model, data, widths = TASKS[task][0](), records(TASKS[task][1]), set()
    truth = Reference(model, own_loss(data))
    model.get_output_embeddings().register_forward_hook(
        lambda head, _, output: widths.update([output.shape[-1]] if head.training else [])
    )
    script_draws(monkeypatch)
    make(tmp_path, model, data, max_grad_norm=truth.bound, fused_loss=True).train()
    truth.assert_reached(model)
    assert widths == {1}


def test_the_fused_loss_needs_a_language_model(tmp_path):
    model, data = TASKS["classes"][0](), records(TASKS["classes"][1])
    with pytest.raises(fastdp.FastDPError, match="no output embeddings"):
        make(tmp_path, model, data, fused_loss=True).train()


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_users_are_clipped_whole_in_batches_of_any_size(size, tmp_path, monkeypatch):
    model, sizes = gpt2(), []
    data = [record | {"user": user} for record, user in zip(records(), USERS, strict=True)]
    truth = Reference(model, by_user(own_loss(records())), range(5))
    model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    script_users(monkeypatch, USER_DRAWS)
    args = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 6 // size}
    make(tmp_path, model, data, args=args, max_grad_norm=truth.bound, privacy_unit="user").train()
    truth.assert_reached(model, USER_DRAWS)
    assert max(sizes) <= size


def test_the_statement_is_saved_and_kept_current_in_the_card(tmp_path):
    column = "a\n```\n<b>user</b>"
    data = [record | {column: user} for record, user in zip(records(), USERS, strict=True)]
    trainer = make(
        tmp_path, data=data, noise_multiplier=2.0, target_delta=0.25, privacy_unit=column
    )
    with pytest.warns(UserWarning, match="δ=0.25 is not small"):
        trainer.train()
        trainer.create_model_card()
        card = tmp_path / "README.md"
        card.write_bytes(card.read_bytes() + b"My own caf\xe9.\n")
        trainer.train()
    trainer.save_model()
    statement, text = trainer.privacy_statement(), card.read_text("utf-8", errors="replace")
    assert f"```text\n{statement}\n```" in text and text.count("Epsilon") == 1
    assert card.read_bytes().endswith(b"My own caf\xe9.\n") and text.count("\n```") == 2
    saved = json.loads((tmp_path / "privacy.json").read_text())
    assert saved["statement"] == statement.to_dict() and saved["statement"]["steps"] == 8


@pytest.mark.parametrize(
    "options",
    [
        {"noise_correlation": 0.7, "sampling_period": 4},
        {"noise_correlation": "auto"},
        {"max_batch_size": 7, "accountant": "pld"},
    ],
    ids=["correlated", "auto", "truncated"],
)
def test_other_noise_and_sampling_meet_the_target_also_when_resumed(options, tmp_path):
    def run(checkpoint=None):
        args = {"max_steps": 24, "save_strategy": "steps", "save_steps": 10, "logging_steps": 100}
        trainer = make(tmp_path, data=records(count=72), args=args, target_epsilon=12.0, **options)
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        return trainer.privacy_statement().to_dict()

    for facts, lengths in ((run(), [24]), (run("checkpoint-10"), [10, 14])):
        assert 11.98 < facts["epsilon"] <= 12
        assert [stage["steps"] for stage in facts["stages"]] == lengths
        assert all(facts["stages"][0][name] for name in options.keys() - {"accountant"})
