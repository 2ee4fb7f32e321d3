"""One step without noise, at a learning rate of one, moves the weights by the clipped mean."""

import lightning.pytorch as pl
import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset

import fastdp
from fastdp.integrations.huggingface import DPTrainer
from fastdp.integrations.lightning import DPCallback
from tests.cuda.models import CASES, LONG, SAMPLES, prepared
from tests.cuda.support import CUBLAS_KEPT, TABLED_GHOST, TABLED_KEPT, assert_clipped_sum
from tests.cuda.watching import watch
from tests.models import zoo
from tests.truth import TOLERANCE

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
EXACT = {"noise_multiplier": 0.0, "target_delta": 1e-5, "accountant": "rdp", "sample_rate": 1.0}
# The model, its length, the backend, and launches that must be among those of its step.
RUNS = {
    **{name: (name, 6, "auto", set()) for name in CASES},
    "resnet on tables": ("resnet", 6, "triton", TABLED_GHOST | TABLED_KEPT),
    "gpt2 on cublas": ("gpt2", LONG, "torch", CUBLAS_KEPT | {"fastdp.linear_kept_grads"}),
}


def weights(model):
    return {n: p.detach().cpu().clone() for n, p in model.named_parameters() if p.requires_grad}


def assert_stepped(model, before, truth):
    sums = {name: (before[name] - after) * SAMPLES for name, after in weights(model).items()}
    assert_clipped_sum(sums, truth, truth.middle_bound, TOLERANCE[torch.bfloat16])


@pytest.fixture
def arguments(tmp_path):
    def make(precision):
        AcceleratorState._reset_state(reset_partial_state=True)
        settings = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant"}
        settings |= {"max_steps": 1, "per_device_train_batch_size": SAMPLES, precision: True}
        settings |= {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
        args = hf.TrainingArguments(tmp_path, dataloader_pin_memory=False, **settings)
        assert args.device.type == "cuda"
        args._n_gpu = 1  # With several in sight, the Trainer would use DataParallel.
        return args

    yield make
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(params=RUNS)
def run(request, monkeypatch):
    """What `prepared` gives, and the launches to expect."""
    name, length, backend, launches = RUNS[request.param]
    monkeypatch.setenv("FASTDP_BACKEND", backend)
    return *prepared(name, length), launches


def test_the_trainer_follows_the_loop(device, run, arguments):
    model, inputs, losses_fn, truth, launches = run
    before, kind = weights(model), DPTrainer
    keys = ("input_ids", "attention_mask", "labels")
    if len(inputs) == 2:
        keys = ("pixels", "labels")

        class kind(DPTrainer):
            def compute_loss(self, model, inputs):
                return losses_fn(model, *inputs.values())

    records = [dict(zip(keys, record, strict=True)) for record in zip(*inputs, strict=True)]
    settings = {"train_dataset": records, "max_grad_norm": truth.middle_bound, **EXACT}
    with watch() as seen:
        kind(model, arguments("bf16"), **settings).train()
    assert any(torch.bfloat16 in launch.dtypes for launch in seen.named("fastdp."))
    assert seen.names >= launches and not seen.races
    assert_stepped(model, before, truth)


def t5():
    config = zoo.t5().config
    config.num_layers = config.num_decoder_layers = 1
    return hf.T5ForConditionalGeneration(config)


def classifier(kind=hf.BertForSequenceClassification):
    return kind(prepared("bert")[0].config)


def train_on_labels(model, args):
    ids = torch.randint(3, zoo.VOCABULARY, (SAMPLES, 5))
    labels = ids if model.config.is_encoder_decoder else ids[:, 0] % 2
    records = [{"input_ids": x, "labels": y} for x, y in zip(ids, labels, strict=True)]
    DPTrainer(model, args, train_dataset=records, **EXACT).train()


@pytest.mark.parametrize(("build", "precision"), [(t5, "bf16"), (classifier, "fp16")])
def test_a_stock_loss_in_16_bits_is_recognised(device, build, precision, arguments):
    """CUDA's autocast takes the log-softmax of a cross-entropy in 16 bits."""
    model = build()
    before = weights(model)
    train_on_labels(model, arguments(precision))
    assert any(not torch.equal(before[name], after) for name, after in weights(model).items())


def test_an_auxiliary_loss_is_still_refused_in_16_bits(device, arguments):
    class WithPenalty(hf.BertForSequenceClassification):
        def forward(self, input_ids, labels=None):
            output = super().forward(input_ids, labels=labels)
            output["loss"] = output.loss + 0.01
            return output

    with pytest.raises(fastdp.FastDPError, match="not the usual one"):
        train_on_labels(classifier(WithPenalty), arguments("bf16"))


class Wrapped(pl.LightningModule):
    def __init__(self, model, losses_fn):
        super().__init__()
        self.model, self.losses_fn = model, losses_fn

    def training_step(self, batch):
        return self.losses_fn(self.model, *batch)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 1.0)


class OneRank(LightningEnvironment):
    """Starts no process, and looks for no port."""

    creates_processes_externally, main_port = True, 0


def test_lightning_follows_the_loop_under_ddp(device, run, tmp_path, process_group):
    """It wraps the model on a side stream."""
    model, inputs, losses_fn, truth, launches = run
    before = weights(model)
    process_group(ranks=1)
    trainer = pl.Trainer(
        accelerator="cuda",
        devices=1,
        strategy=DDPStrategy(cluster_environment=OneRank(), init_sync=False),
        precision="bf16-mixed",
        max_steps=1,
        barebones=True,
        default_root_dir=tmp_path,
        callbacks=[DPCallback(max_grad_norm=truth.middle_bound, **EXACT)],
    )
    with watch() as seen:
        trainer.fit(Wrapped(model, losses_fn), DataLoader(TensorDataset(*inputs), SAMPLES))
    assert_stepped(model, before, truth)
    assert {launch.stream.stream_id for launch in seen.named("fastdp.")} == {0}
    assert seen.names >= launches and not seen.races
