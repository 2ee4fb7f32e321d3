"""The small runs whose saved forms are in `v1/`.

Those files were written by release 0.1.0 (commit 5da2162), with `python -m tests.formats.runs
FOLDER`. Never write them again: every later version must open them. A new format gets a new folder.
"""

import json
import pickle
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastdp
from fastdp.integrations.opacus.schedulers import ExponentialNoise

SAMPLE_RATE, STEPS, NOISE_MULTIPLIER = 0.25, 4, 1.5


def model_with_every_layer():
    """Each DP layer, a parameter outside them, and a module that is checked before its forward."""
    return nn.Sequential(
        nn.Embedding(7, 8),
        nn.LayerNorm(8),
        nn.RMSNorm(8),
        nn.Conv1d(4, 2, 1),
        nn.InstanceNorm1d(2, affine=True),
        nn.BatchNorm1d(2).requires_grad_(False).eval(),
        nn.Unflatten(2, (2, 4)),
        nn.Conv2d(2, 2, 1),
        nn.InstanceNorm2d(2, affine=True),
        nn.Unflatten(3, (2, 2)),
        nn.Conv3d(2, 2, 1),
        nn.InstanceNorm3d(2, affine=True),
        nn.GroupNorm(1, 2),
        nn.PReLU(),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


def records():
    return torch.arange(64).view(16, 4) ** 2 % 7, torch.arange(16) % 3


def private_run():
    model, engine = model_with_every_layer(), fastdp.PrivacyEngine()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.Adam(trainable),
        data_loader=DataLoader(TensorDataset(*records()), batch_size=4),
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=1.0,
        clipping="adaptive",
        rand_on_empty=True,
    )
    return engine, model, optimizer, loader


def train(model, optimizer, loader):
    for ids, labels in loader:
        optimizer.zero_grad()
        losses = nn.functional.cross_entropy(model(ids), labels, reduction="none")
        optimizer.clipper.backward(losses)
        optimizer.step()


class Classifier(nn.Linear):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        loss = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return {"loss": loss, "logits": logits}


def trainer(folder, steps):
    from transformers import TrainingArguments

    from fastdp.integrations.huggingface import DPTrainer

    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=4,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    return DPTrainer(
        Classifier(4, 3),
        arguments,
        train_dataset=[{"x": x.float(), "labels": y} for x, y in zip(*records(), strict=True)],
        target_delta=1e-5,
        noise_multiplier=NOISE_MULTIPLIER,
        clipper_options={"clipping": "adaptive"},
    )


def model_that_holds_its_clipper():
    """Release 0.1.0 could pickle it until its first backward."""
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
    extra = torch.ones(1, requires_grad=True)
    model.clipper = fastdp.Clipper(model, 1.0, clipping="per_layer", extra_parameters=[extra])
    return model


def write(folder):
    torch.save(model_that_holds_its_clipper(), folder / "model_with_clipper.pt")
    engine, model, optimizer, loader = private_run()
    train(model, optimizer, loader)
    scheduler = ExponentialNoise(optimizer, gamma=0.5)
    scheduler.step()
    engine.save_checkpoint(
        path=folder / "checkpoint.pt", module=model, optimizer=optimizer, noise_scheduler=scheduler
    )
    torch.save(model, folder / "wrapped_model.pt")
    torch.save(model._module, folder / "model.pt")
    torch.save(optimizer.state_dict(), folder / "optimizer_state.pt")
    torch.save(engine.accountant.state_dict(), folder / "accountant_state.pt")
    (folder / "accountant.pickle").write_bytes(pickle.dumps(engine.accountant))
    with tempfile.TemporaryDirectory() as scratch:
        trained = trainer(scratch, STEPS)
        trained.train()
        trained.save_model(scratch)
        (folder / "privacy.json").write_bytes(Path(scratch, "privacy.json").read_bytes())
    expected = {
        "outputs": model(records()[0]).tolist(),
        "max_grad_norm": optimizer.max_grad_norm,
        "epsilon": engine.get_epsilon(1e-5),
        "first_moments": [state["exp_avg"].tolist() for state in optimizer.state.values()][-1],
    }
    (folder / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
