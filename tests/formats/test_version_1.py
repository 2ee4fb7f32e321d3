"""What release 0.1.0 saved opens whole, and training goes on from it."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import fastdp
from fastdp.integrations.opacus import GradSampleModule
from fastdp.integrations.opacus.schedulers import ExponentialNoise
from tests.formats import runs

SAVED = Path(__file__).with_name("v1")
EXPECTED = json.loads((SAVED / "expected.json").read_text(encoding="utf-8"))
HISTORY = ((runs.NOISE_MULTIPLIER, runs.SAMPLE_RATE, runs.STEPS),)


def assert_has_the_saved_weights(model):
    torch.testing.assert_close(model(runs.records()[0]), torch.tensor(EXPECTED["outputs"]))


def assert_has_the_saved_state(optimizer):
    assert optimizer.max_grad_norm == EXPECTED["max_grad_norm"]
    assert list(optimizer.state.values())[-1]["exp_avg"].tolist() == EXPECTED["first_moments"]
    assert optimizer.state_dict()["fastdp"]["steps"] == runs.STEPS


@pytest.mark.parametrize("name", ["model.pt", "wrapped_model.pt"])
def test_a_pickled_model_is_an_ordinary_one_and_takes_a_new_clipper(name):
    model, (ids, labels) = torch.load(SAVED / name, weights_only=False), runs.records()
    assert_has_the_saved_weights(model)
    layers = {type(module) for module in model.modules()}
    assert layers >= {getattr(fastdp.nn, layer) for layer in fastdp.nn.__all__}
    if name == "wrapped_model.pt":
        assert type(model) is GradSampleModule
        model = model.to_standard_module()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.double().zero_grad()
    nn.functional.cross_entropy(model(ids), labels, reduction="sum").backward()
    ordinary = [parameter.grad for parameter in trainable]
    model.zero_grad()
    clipper = fastdp.Clipper(model, 1e9)
    clipper.backward(nn.functional.cross_entropy(model(ids), labels, reduction="none"))
    torch.testing.assert_close([parameter.grad for parameter in trainable], ordinary)


@pytest.mark.parametrize("source", ["release", "pickle", "deepcopy"])
def test_a_model_that_holds_its_clipper(source):
    x, model = torch.tensor([[1.0, 1.0]]), runs.model_that_holds_its_clipper()
    model.clipper.backward(model(x))
    if source == "release":
        model = torch.load(SAVED / "model_with_clipper.pt", weights_only=False)
    model = copy.deepcopy(model) if source == "deepcopy" else pickle.loads(pickle.dumps(model))
    assert model(x).item() == 6
    with pytest.raises(fastdp.FastDPError, match="Make a new Clipper"):
        model.clipper.backward(model(x))
    model.clipper.remove()
    model.zero_grad()
    fastdp.Clipper(model, 3**0.5 / 2).backward(model(x))
    torch.testing.assert_close(model.weight.grad, x / 2)


def test_the_engines_checkpoint():
    engine, model, optimizer, loader = runs.private_run()
    scheduler = ExponentialNoise(optimizer, gamma=0.5)
    engine.load_checkpoint(
        path=SAVED / "checkpoint.pt", module=model, optimizer=optimizer, noise_scheduler=scheduler
    )
    assert_has_the_saved_weights(model)
    assert_has_the_saved_state(optimizer)
    assert engine.accountant.history == HISTORY
    runs.train(model, optimizer, loader)
    assert engine.accountant.history == (*HISTORY, (runs.NOISE_MULTIPLIER / 2, *HISTORY[0][1:]))


def test_the_optimizers_state():
    engine, _, optimizer, _ = runs.private_run()
    optimizer.load_state_dict(torch.load(SAVED / "optimizer_state.pt"))
    assert_has_the_saved_state(optimizer)
    assert engine.accountant.history == HISTORY


def test_the_accountants_state_and_its_pickle():
    loaded = fastdp.Accountant()
    loaded.load_state_dict(torch.load(SAVED / "accountant_state.pt"))
    for accountant in (loaded, pickle.loads((SAVED / "accountant.pickle").read_bytes())):
        assert accountant.history == HISTORY
        assert accountant.get_epsilon(1e-5) == pytest.approx(EXPECTED["epsilon"], rel=0.01)
        accountant.step(noise_multiplier=1.0, sample_rate=0.5)
        assert len(accountant) == runs.STEPS + 1


def test_the_trainers_privacy_file(tmp_path):
    pytest.importorskip("transformers")
    checkpoint = tmp_path / "checkpoint"
    untrained = runs.trainer(checkpoint, 1)
    untrained.save_model()
    untrained.state.train_batch_size = 4
    untrained.save_state()
    shutil.copy(SAVED / "privacy.json", checkpoint)
    trainer = runs.trainer(tmp_path, 1)
    trainer.train(resume_from_checkpoint=str(checkpoint))
    assert trainer.accountant.history == (*HISTORY, (*HISTORY[0][:2], 1))
