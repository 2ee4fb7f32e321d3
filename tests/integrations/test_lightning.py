import copy
import csv
import itertools
import math

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fastdp
from fastdp.integrations.lightning import DPCallback
from fastdp.losses import causal_lm_loss, fused_cross_entropy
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

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def pad(batch):
    return pad_sequence([torch.tensor(ids) for ids in batch], batch_first=True)


def loader(count=RECORDS, batch_size=3, **settings):
    return DataLoader(token_lists(count), batch_size, collate_fn=pad, **settings)


class Tokens(pl.LightningModule):
    """Returns one loss per record. Its step calls the parts, and uses a parameter directly."""

    def __init__(self, width=16):
        super().__init__()
        self.table, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.scale = nn.Parameter(torch.rand(width) + 0.5)

    def loss(self, ids):
        logits = self.head((self.table(ids).cumsum(1) * self.scale).tanh())
        return causal_lm_loss(logits, ids.masked_fill(ids == 0, -100))

    def training_step(self, batch, batch_idx):
        losses = self.loss(batch)
        self.log("loss", losses.mean(), sync_dist=True)
        return losses

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LEARNING_RATE)


class Classifier(Tokens):
    """An ordinary module, with a scalar loss."""

    def forward(self, ids):
        return self.head((self.table(ids) * (ids != 0)[..., None]).sum(1).tanh())

    def loss(self, ids):
        return F.cross_entropy(self(ids), ids[:, 0])


class ThroughParts(Classifier):
    def loss(self, ids):
        return F.cross_entropy(self.head(self.table(ids[:, 1]) * self.scale), ids[:, 0])

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "other": 1}


def reference(module):
    return Reference(module, lambda model, i: model.loss(pad([token_lists()[i]])).sum())


def make(folder, privacy=None, callbacks=(), **settings):
    """With `loader()`, two steps an epoch, each of six records as two batches."""
    privacy = privacy or {}
    noise = {} if "target_epsilon" in privacy else {"noise_multiplier": 0.0}
    callback = DPCallback(**{"target_delta": 1e-5, "accountant": "rdp"} | noise | privacy)
    defaults = {"max_epochs": 2, "accumulate_grad_batches": 2, "devices": 1, "logger": False}
    defaults |= {"enable_progress_bar": False, "enable_model_summary": False}
    defaults["enable_checkpointing"] = any(
        isinstance(c, pl.callbacks.Checkpoint) for c in callbacks
    )
    callbacks = [callback, *callbacks]
    return pl.Trainer(default_root_dir=folder, callbacks=callbacks, **defaults | settings), callback


@pytest.fixture
def without_epsilon(device, monkeypatch):
    """For tests on the device that need no ε. Logging it would import dp-accounting."""
    monkeypatch.setattr(DPCallback, "epsilon", 0.0)


@pytest.mark.usefixtures("without_epsilon")
@pytest.mark.parametrize("kind", [Tokens, Classifier, ThroughParts])
@pytest.mark.parametrize("accumulation", [1, 2, 6])
def test_updates_equal_the_loop_on_padded_batches(kind, accumulation, tmp_path, monkeypatch):
    module = kind()
    truth = reference(module)
    script_draws(monkeypatch)
    privacy = {"max_grad_norm": truth.bound}
    trainer, callback = make(tmp_path, privacy, accumulate_grad_batches=accumulation)
    trainer.fit(module, loader(batch_size=6 // accumulation, shuffle=True))
    truth.assert_reached(module)
    assert trainer.global_step == len(callback.accountant) == len(DRAWS)


@pytest.mark.usefixtures("without_epsilon")
@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("64-true", 1e-10), ("bf16-mixed", 0.05), ("bf16-true", 0.2), ("fp16", 0.01)],
)
def test_precisions(precision, tolerance, tmp_path, monkeypatch, device):
    module, settings, options = Tokens().bfloat16().float(), {"precision": precision}, {}
    truth = reference(module)
    if precision == "fp16":
        scaler, options = torch.GradScaler(device, enabled=False), {"loss_scale": 1024.0}
        settings = {"plugins": MixedPrecision("16-mixed", device, scaler)}
    script_draws(monkeypatch)
    privacy = {"max_grad_norm": truth.bound, "clipper_options": options}
    make(tmp_path, privacy, **settings)[0].fit(module, loader())
    truth.assert_reached(module, tolerance=tolerance)


class Scheduled(Tokens):
    def configure_optimizers(self):
        # Loads the data before the fit starts.
        steps, optimizer = self.trainer.estimated_stepping_batches, super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: float(n < steps - 1))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.loss(batch).mean())


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(num_workers=1)

    def val_dataloader(self):
        return loader()


def test_a_data_module_workers_a_scheduler_and_validation_within_steps(tmp_path, monkeypatch):
    module = Scheduled()
    truth = reference(module)
    script_draws(monkeypatch)
    trainer, _ = make(tmp_path, {"max_grad_norm": truth.bound}, val_check_interval=1)
    trainer.fit(module, Data())
    truth.assert_reached(module, DRAWS[:3])
    # The module is an ordinary one again.
    module.loss(pad(token_lists())).sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


@pytest.mark.usefixtures("without_epsilon")
@pytest.mark.parametrize("count", [RECORDS, RECORDS + 1])
def test_an_empty_draw_is_a_step_of_noise_with_a_constant_divisor(count, tmp_path, monkeypatch):
    updates = []
    for _ in range(2):
        torch.manual_seed(0)
        script_draws(monkeypatch, [[]])
        module = Tokens(width=96)
        start = weights(module)
        privacy = {"noise_multiplier": 2.0, "max_grad_norm": 0.3}
        trainer, callback = make(tmp_path, privacy, max_steps=1)
        trainer.fit(module, loader(count))
        updates.append(weights(module) - start)
        assert_noise(updates[-1], LEARNING_RATE * 2.0 * 0.3 / 6)
        assert callback.accountant.history == ((2.0, 1 / math.ceil(count / 6), 1),)
    assert torch.corrcoef(torch.stack(updates))[0, 1].abs() < 0.1


def test_epsilon_is_logged(tmp_path):
    logger = pl.loggers.CSVLogger(tmp_path)
    privacy = {"noise_multiplier": 2.0, "sample_rate": 0.25}
    trainer, _ = make(tmp_path, privacy, logger=logger, log_every_n_steps=3, max_epochs=1)
    trainer.fit(Tokens(), loader())
    with open(logger.experiment.metrics_file_path) as file:
        logged = [(int(row["step"]), float(row["epsilon"])) for row in csv.DictReader(file)]
    assert logged == [(n - 1, pytest.approx(epsilon_of(2.0, 0.25, n))) for n in (3, 4)]
    assert trainer.callback_metrics["epsilon"] == pytest.approx(logged[-1][1])


class SavesEachBatch(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        trainer.save_checkpoint(f"{trainer.default_root_dir}/{trainer.current_epoch}-{batch_idx}")

    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(f"{trainer.default_root_dir}/{trainer.current_epoch}-end")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    trainer, callback = make(folder, {"target_epsilon": 3.0}, [SavesEachBatch()])
    trainer.fit(Tokens(), loader())
    return callback, folder


def test_the_target_is_met(finished):
    callback, _ = finished
    assert 2.98 < callback.epsilon == epsilon_of(callback.noise_multiplier, 0.5, 4) <= 3


def test_resuming_meets_the_target_with_what_is_spent(finished, tmp_path):
    first, folder = finished
    trainer, callback = make(tmp_path, {"target_epsilon": 4.0}, max_epochs=3)
    trainer.fit(Tokens(), loader(), ckpt_path=folder / "0-end", weights_only=True)
    assert callback.accountant.history[0] == (first.noise_multiplier, 0.5, 2)
    assert len(callback.accountant) == 6 and 3.98 < callback.epsilon <= 4


@pytest.mark.parametrize(
    ("name", "steps"),
    [("0-0", 0), ("0-1", 1), ("0-2", 1), ("0-3", 2), ("0-end", 2), ("1-0", 2), ("1-end", 4)],
)
def test_resuming_from_anywhere_takes_whole_draws(name, steps, finished, tmp_path, monkeypatch):
    path, module = finished[1] / name, Tokens()
    truth = reference(Tokens.load_from_checkpoint(path))
    draws = [DRAWS[0], DRAWS[3]] * 2
    script_draws(monkeypatch, draws)
    trainer, callback = make(tmp_path, {"max_grad_norm": truth.bound})
    trainer.fit(module, loader(), ckpt_path=path)
    assert trainer.global_step == len(callback.accountant) == 4
    if steps < 4:
        truth.assert_reached(module, draws[: 4 - steps])
    assert b"fastdp." not in path.read_bytes()


def test_a_checkpoint_without_its_budget_is_refused(finished, tmp_path):
    checkpoint = torch.load(finished[1] / "0-end")
    del checkpoint["callbacks"]
    torch.save(checkpoint, tmp_path / "plain")
    with pytest.raises(fastdp.FastDPError, match="only 0 steps are accounted"):
        make(tmp_path)[0].fit(Tokens(), loader(), ckpt_path=tmp_path / "plain")


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_checkpoint_from_ordinary_training_is_refused(epochs, tmp_path):
    plain = make(tmp_path, max_epochs=1)[0]
    plain.callbacks.clear()
    plain.fit(ThroughParts(), loader())
    plain.save_checkpoint(tmp_path / "plain")
    trainer, callback = make(tmp_path, max_epochs=epochs)
    if epochs == 2:  # Enough to pass for the checkpoint's steps.
        callback.accountant.step(noise_multiplier=1.0, sample_rate=0.5, steps=10)
    with pytest.raises(fastdp.FastDPError, match="holds no budget"):
        trainer.fit(ThroughParts(), loader(), ckpt_path=tmp_path / "plain")


def test_a_callback_from_the_module_keeps_its_budget(tmp_path):
    class Configured(Scheduled):
        def configure_callbacks(self):
            return make(tmp_path, {"noise_multiplier": 1.0})[1]

    trainer, module = make(tmp_path, max_epochs=1)[0], Configured()
    for epochs in (1, 2):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module, loader())
        trainer.validate(module, loader(), verbose=False)
        trainer.save_checkpoint(tmp_path / "saved")
        resumed = make(tmp_path)[1]
        resumed.load_state_dict(torch.load(tmp_path / "saved")["callbacks"]["fastdp"])
        assert resumed.epsilon == pytest.approx(epsilon_of(1.0, 0.5, 2 * epochs))


def test_fitting_again_adds_to_the_budget_and_testing_does_not(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path)
    trainer, callback = make(tmp_path, {"noise_multiplier": 1.0}, [saver], max_epochs=1)
    module = Scheduled()
    trainer.fit(module, loader())
    trainer.validate(module, loader(), ckpt_path="best", verbose=False)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader())
    assert callback.epsilon == pytest.approx(epsilon_of(1.0, 0.5, 4))


def test_a_target_needs_a_number_of_steps(tmp_path):
    with pytest.raises(ValueError, match="known number of steps"):
        make(tmp_path, {"target_epsilon": 1.0}, max_epochs=-1)[0].fit(Tokens(), loader())


def variant(**members):
    return {"module": type("Variant", (Tokens,), members)}


def on_batch_start(action):
    start = pl.callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *_: action(trainer))
    return {"callbacks": [start]}


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.1)


def token_mean(self, ids):
    return F.cross_entropy(self.head(self.table(ids)).mT, ids, ignore_index=0)


def step_directly(self, epoch, batch_idx, optimizer, closure):
    closure()
    optimizer.optimizer.original_optimizer.step()


def replace_loader(trainer):
    trainer.fit_loop._combined_loader.flattened = [loader()]


class OwnPrecision(Precision):
    pass


class OwnStrategy(pl.strategies.SingleDeviceStrategy):
    pass


REFUSED = {
    "manual optimization": variant(automatic_optimization=False) | {"accumulate_grad_batches": 1},
    "backward": variant(backward=lambda self, loss: loss.backward()),
    "configure_gradient_clipping": variant(configure_gradient_clipping=lambda *_, **__: None),
    "dataloader_iter": variant(training_step=lambda self, dataloader_iter: None),
    "0 optimizers": variant(configure_optimizers=lambda self: None),
    "LBFGS": variant(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters())),
    "not in the optimizer": variant(configure_optimizers=lambda self: sgd(self.head)),
    "returns no loss": variant(training_step=lambda self, batch, batch_idx: None),
    "valid tokens.*may return the losses": variant(loss=token_mean),
    "3 records gave 1 losses": variant(loss=lambda self, ids: Tokens.loss(self, ids)[:1]),
    "stepped directly": variant(optimizer_step=step_directly),
    "gradient_clip_val": {"gradient_clip_val": 1.0},
    "GradScaler": {"plugins": MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu"))},
    "OwnPrecision": {"plugins": OwnPrecision()},
    "OwnStrategy": {"strategy": OwnStrategy(), "accelerator": "cpu"},
    "overfit_batches": {"overfit_batches": 2},
    "reload_dataloaders": {"reload_dataloaders_every_n_epochs": 1},
    "multiple of 2": {"limit_train_batches": 3},
    "LearningRateFinder": {"callbacks": [pl.callbacks.LearningRateFinder()]},
    "BatchSizeFinder": variant(batch_size=3, train_dataloader=lambda self: loader())
    | {"callbacks": [pl.callbacks.BatchSizeFinder()], "loader": None},
    "StochasticWeightAveraging": {"callbacks": [pl.callbacks.StochasticWeightAveraging(0.1)]},
    "GradientAccumulationScheduler": {
        "callbacks": [pl.callbacks.GradientAccumulationScheduler({0: 2})]
    },
    "loader that was replaced": on_batch_start(replace_loader),
    "optimizer that was replaced": on_batch_start(
        lambda trainer: setattr(trainer, "optimizers", [sgd(trainer.model)])
    ),
    "accumulate_grad_batches that changes": on_batch_start(
        lambda trainer: setattr(trainer, "accumulate_grad_batches", 1)
    ),
    "from a dict": {"loader": {"a": loader(), "b": loader()}},
    "PoissonLoader": {"loader": fastdp.PoissonLoader(token_lists(), sample_rate=0.5)},
    "WeightedRandomSampler": {
        "loader": loader(sampler=torch.utils.data.WeightedRandomSampler([1.0] * 12, 12))
    },
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_change_no_weight(cause, tmp_path, monkeypatch):
    settings = dict(REFUSED[cause])
    module, batches = settings.pop("module", Tokens)(), settings.pop("loader", loader())
    start = weights(module)
    script_draws(monkeypatch)
    trainer, callback = make(tmp_path, **settings)
    with pytest.raises(fastdp.FastDPError, match=cause):
        trainer.fit(module, batches)
    assert torch.equal(weights(module), start) and not len(callback.accountant)
    assert all(parameter.grad is None for parameter in module.parameters())


def test_several_optimizers_or_callbacks_are_errors(tmp_path):
    two = variant(configure_optimizers=lambda self: [sgd(self), sgd(self)])["module"]
    with pytest.raises(RuntimeError, match="multiple optimizers"):
        make(tmp_path)[0].fit(two(), loader())
    with pytest.raises(RuntimeError, match="more than one stateful callback"):
        make(tmp_path, callbacks=[copy.deepcopy(make(tmp_path)[1])])


@pytest.mark.parametrize(
    ("strategy", "cause"),
    [
        (lambda: pl.strategies.DDPStrategy(start_method="spawn"), "spawned or forked"),
        (lambda: pl.strategies.DDPStrategy(ddp_comm_hook=print), "ddp_comm_hook"),
        (lambda: type("Sharded", (pl.strategies.DDPStrategy,), {})(), "Sharded"),
    ],
)
def test_other_kinds_of_ranks_are_refused(strategy, cause, tmp_path):
    trainer, callback = make(tmp_path, strategy=strategy(), accelerator="cpu", devices=2)
    with pytest.raises(fastdp.FastDPError, match=cause):
        callback.setup(trainer, Tokens(), "fit")


class PoolsPadding(Classifier):
    def forward(self, ids):
        return self.head(self.table(ids).mean(1))


class SpreadsLabels(Tokens):
    def loss(self, ids):
        return (self.head(self.table(ids[:, 0]))[:, :1] * ids[:, 1]).sin().mean(1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize(("kind", "cause"), [(PoolsPadding, "padding"), (SpreadsLabels, "labels")])
def test_coupled_records_are_refused_before_a_weight_moves(
    kind, cause, precision, tmp_path, monkeypatch
):
    script_draws(monkeypatch)
    module, (trainer, callback) = kind(), make(tmp_path, precision=precision)
    data = (
        loader()
        if kind is PoolsPadding
        else DataLoader(torch.tensor([t[:3] for t in token_lists()]), 3)
    )
    with pytest.raises(fastdp.FastDPError, match=f"likely cause.*{cause}"):
        trainer.fit(module, data)
    assert trainer.global_step == len(callback.accountant) == 0


class Noisy(Classifier):
    """Has dropout, and noise that eval mode does not switch off."""

    def forward(self, ids):
        hidden = (self.table(ids) * (ids != 0)[..., None]).sum(1).tanh()
        return self.head(F.dropout(hidden, 0.3, self.training) + torch.randn_like(hidden))


class Fused(Tokens):
    def loss(self, ids):
        hidden, labels = self.table(ids).cumsum(1) * self.scale, ids.masked_fill(ids == 0, -100)
        return fused_cross_entropy(hidden, self.head.weight, labels, self.head.bias, shift=True)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("kind", [Tokens, Noisy, Fused])
def test_chance_and_rounding_raise_no_alarm(kind, precision, tmp_path, recwarn):
    trainer, callback = make(tmp_path, precision=precision)
    trainer.fit(module := kind(), loader())
    assert len(callback.accountant) == 4 and module.training
    assert not [one for one in recwarn if "could not compare" in str(one.message)]


def test_a_loss_that_cannot_be_compared_is_warned_of(tmp_path):
    class Annealed(Tokens):
        calls = itertools.count(1)

        def loss(self, ids):
            return super().loss(ids) * next(self.calls)

    with pytest.warns(UserWarning, match="could not compare"):
        make(tmp_path)[0].fit(Annealed(), loader())


def test_batch_memory_manager_under_a_stock_loop_takes_every_step(tmp_path):
    class Stock(Classifier):
        def configure_optimizers(self):
            return optimizer

    module, engine = Stock(), fastdp.PrivacyEngine()
    _, optimizer, draws = engine.make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), 0.1),
        data_loader=loader(160, 16),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    settings = {"data_loader": draws, "max_physical_batch_size": 8, "optimizer": optimizer}
    module.log = lambda *_, **__: None
    with fastdp.BatchMemoryManager(**settings) as batches:
        pl.Trainer(max_epochs=4, barebones=True, devices=1).fit(module, batches)
    assert len(engine.accountant) == 40


class Stateful(Tokens):
    """Sets up in a hook, counts its steps, caches a table, and has no eval mode."""

    steps, cache = 0, None

    def on_train_epoch_start(self):
        self.seen, self.rows = [], torch.zeros(())

    def training_step(self, batch):
        assert self.training
        self.steps += 1
        self.seen.append(len(batch))
        self.rows += len(batch)
        if self.cache is None or len(self.cache) < batch.shape[1]:
            self.cache = torch.ones(batch.shape[1]).to(self.scale)
        assert self.cache.dtype == self.scale.dtype
        return self.loss(batch) * (1 + self.steps / 5000)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_the_comparison_leaves_the_module_as_it_was(precision, tmp_path, monkeypatch, recwarn):
    script_draws(monkeypatch, [[0, 1, 2, 3], [4, 5, 6]])
    make(tmp_path, precision=precision, max_epochs=1)[0].fit(module := Stateful(), loader())
    assert module.steps == len(module.seen) == 4 and module.rows == sum(module.seen) == 7
    assert not [one for one in recwarn if "could not compare" in str(one.message)]


def test_padding_of_texts_that_the_step_tokenises(tmp_path, monkeypatch):
    class Texts(PoolsPadding):
        def training_step(self, texts):
            ids = pad([[1] * len(text) for text in texts])
            return F.cross_entropy(self(ids), ids[:, 0], reduction="none")

    script_draws(monkeypatch)
    with pytest.raises(fastdp.FastDPError, match="likely cause is padding"):
        make(tmp_path)[0].fit(Texts(), DataLoader(["long"] * 8 + ["s"] + ["long"] * 3, 3))


@pytest.mark.parametrize("kind", [Tokens, Classifier])
def test_users_are_clipped_whole(kind, tmp_path, monkeypatch):
    module = kind()
    truth = Reference(module, by_user(reference(module).loss), range(5))
    script_users(monkeypatch, USER_DRAWS)
    privacy = {"max_grad_norm": truth.bound, "privacy_unit": USERS}
    trainer, callback = make(tmp_path, privacy, max_epochs=4, accumulate_grad_batches=3)
    trainer.fit(module, loader(batch_size=2))
    truth.assert_reached(module, USER_DRAWS)
    assert callback.privacy_statement().to_dict()["unit"] == "all records with one id"


def test_correlated_noise_goes_on_across_epochs(tmp_path):
    privacy = {"target_epsilon": 8.0, "noise_correlation": 0.6, "sampling_period": 3}
    trainer, callback = make(tmp_path, privacy, max_epochs=3)
    trainer.fit(Tokens(), loader(count=24))
    (stage,) = callback.privacy_statement().to_dict()["stages"]
    assert (stage["steps"], stage["noise_correlation"]) == (12, 0.6)
    assert 7.98 < callback.epsilon <= 8
