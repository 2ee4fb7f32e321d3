import argparse
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fastdp
from fastdp.integrations.opacus.schedulers import ExponentialNoise, StepGradClip
from tests.training import (
    make_private,
    repeatable_sampling,  # noqa: F401
    small_model,
    train,
    weights,
)
from tests.truth import flat_grad

# Written by fastdp 0.1.0 from `trained()`. Never write it again: every version must open it.
VERSION_1 = Path(__file__).parents[1] / "formats/v1/schedulers_checkpoint.pt"


def fresh(**options):
    engine, model, optimizer, loader = make_private(**options)
    parts = {
        "module": model,
        "optimizer": optimizer,
        "noise_scheduler": ExponentialNoise(optimizer, gamma=0.5),
        "grad_clip_scheduler": StepGradClip(optimizer, step_size=1, gamma=2),
    }
    return engine, parts, loader


def trained(**options):
    engine, parts, loader = fresh(**options)
    train(parts["module"], parts["optimizer"], loader)
    parts["noise_scheduler"].step(), parts["grad_clip_scheduler"].step()
    return engine, parts, loader


def everything(engine, parts):
    optimizer = parts["optimizer"]
    return (
        weights(parts["module"]).tolist(),
        [state["momentum_buffer"].tolist() for state in optimizer.state.values()],
        (optimizer.noise_multiplier, optimizer.max_grad_norm, parts["noise_scheduler"].last_epoch),
        engine.accountant.history,
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_resumed_run_equals_one_that_never_stopped(stream, tmp_path, request):
    path = io.BytesIO() if stream else tmp_path / "run.pt"
    runs = [make(noise_generator=torch.Generator().manual_seed(1)) for make in (trained, fresh)]
    extra = {"epoch": 1, "score": np.float64(0.5)}
    runs[0][0].save_checkpoint(path=path, checkpoint_dict=extra, **runs[0][1])
    if stream:
        path.seek(0)
    assert runs[1][0].load_checkpoint(path=path, **runs[1][1]).items() >= extra.items()
    for _, parts, loader in runs:
        request.getfixturevalue("repeatable_sampling")()
        train(parts["module"], parts["optimizer"], loader)
    assert everything(*runs[0][:2]) == everything(*runs[1][:2])
    assert runs[1][0].accountant.history == ((1.0, 0.25, 4), (0.5, 0.25, 4))


def test_going_back_or_resuming_without_the_optimizer_reuses_no_budget_and_no_noise(tmp_path):
    def start():
        return make_private(noise_generator=torch.Generator().manual_seed(1), sample_rate=1e-12)

    def noise(engine, model, optimizer, loader):
        train(model, optimizer, [next(iter(loader))])
        return tuple(flat_grad(model).tolist())

    run, resumed, path = start(), start(), tmp_path / "run.pt"
    draws = [noise(*run)]
    run[0].save_checkpoint(path=path, module=run[1])
    resumed[0].load_checkpoint(path=path, module=resumed[1])
    draws.append(noise(*resumed))
    resumed[0].load_checkpoint(path=path, module=resumed[1])
    draws.append(noise(*resumed))
    assert len(set(draws)) == len(resumed[0].accountant) == 3


def test_format_version_1_still_opens():
    raw = torch.load(VERSION_1, weights_only=True)
    assert raw["fastdp_checkpoint_version"] == 1
    engine, parts, loader = fresh()
    assert engine.load_checkpoint(path=VERSION_1, **parts)["epoch"] == 1
    found = everything(engine, parts)
    assert found[0] == [x for w in raw["module_state_dict"].values() for x in w.flatten().tolist()]
    assert len(found[1]) == 4
    assert found[2:] == ((0.5, 1.8, 1), ((1.0, 0.25, 4),))
    train(parts["module"], parts["optimizer"], loader)


@pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full backward hook", "ignore:Optimal")
def test_a_checkpoint_of_opacus_loads_with_its_spent_budget(tmp_path):
    opacus = pytest.importorskip("opacus")
    peer_engine, peer, optimizer, loader = make_private(opacus.PrivacyEngine(accountant="rdp"))
    noise = opacus.schedulers.ExponentialNoise(optimizer, gamma=0.5)
    bound = opacus.schedulers.StepGradClip(optimizer, step_size=1, gamma=2)
    train(peer, optimizer, loader)
    noise.step(), bound.step()
    peer_parts = dict(module=peer, optimizer=optimizer, noise_scheduler=noise)
    peer_engine.save_checkpoint(path=tmp_path / "run.pt", grad_clip_scheduler=bound, **peer_parts)

    engine, parts, _ = fresh(engine=fastdp.PrivacyEngine(accountant="rdp"))
    for module in (parts["module"], parts["module"]._module):
        engine.load_checkpoint(path=tmp_path / "run.pt", **{**parts, "module": module})
    assert everything(engine, parts)[:3] == everything(peer_engine, peer_parts)[:3]
    assert engine.get_epsilon(1e-5) == pytest.approx(peer_engine.get_epsilon(1e-5), rel=1e-3)


def edited(**changes):
    file = io.BytesIO()
    torch.save({**torch.load(VERSION_1, weights_only=True), **changes}, file)
    return file.getvalue()


def flipped_weight():
    content = bytearray(VERSION_1.read_bytes())
    with zipfile.ZipFile(VERSION_1) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data/0"))
        content[content.index(archive.read(name))] ^= 1
    return content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: b"", "damaged"),
        (lambda: VERSION_1.read_bytes()[:-100], "damaged"),
        (flipped_weight, "checksum"),
        (lambda: edited(fastdp_checkpoint_version=2), "version 2"),
        (lambda: edited(args=argparse.Namespace()), "Namespace"),
        (lambda: edited(privacy_accountant_state_dict=None), "privacy_accountant"),
        (lambda: edited(privacy_accountant_state_dict={"history": [(1, 2)]}), "accountant"),
        (lambda: edited(module_state_dict={"0.bias": torch.ones(5)}), "Missing key"),
        (lambda: edited(optimizer_state_dict={"state": {}}), "nothing was loaded"),
        (lambda: edited(grad_clip_scheduler_state_dict={"last_epoch": -4}), "last_epoch"),
    ],
)
def test_a_bad_file_gets_a_clear_error_and_changes_nothing(content, message):
    engine, parts, _ = trained(noise_multiplier=3)
    before = everything(engine, parts)
    with pytest.raises(ValueError, match=message):
        engine.load_checkpoint(path=io.BytesIO(content()), **parts)
    assert everything(engine, parts) == before


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    engine, path, model = fastdp.PrivacyEngine(), tmp_path / "run.pt", small_model()
    engine.save_checkpoint(path=path, module=model)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"argparse\.Namespace"):
        extra = {"args": argparse.Namespace()}
        engine.save_checkpoint(path=path, module=nn.Linear(1, 1), checkpoint_dict=extra)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match="weights_only"):
        engine.load_checkpoint(path=path, module=model, torch_load_kwargs={"weights_only": False})
