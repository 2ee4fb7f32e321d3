"""Opacus's public names, against Opacus itself where it has a result to compare with."""

import importlib
import pickle
import random
from pathlib import Path

import opacus
import opacus.accountants.analysis.rdp
import opacus.layers
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastdp
from fastdp.integrations.opacus import layers, validators
from fastdp.integrations.opacus.accountants.analysis import rdp
from fastdp.integrations.opacus.lightning import DPLightningDataModule
from fastdp.integrations.opacus.utils import module_utils, uniform_sampler
from fastdp.integrations.opacus.validators import errors
from fastdp.privacy import sampling
from tests.training import (
    backward,
    make_private,
    records,
    small_model,
    train,
    weights,
)
from tests.truth import Lambda, assert_matches_loop, randomised

OURS = "fastdp.integrations.opacus"
SCRIPTS = sorted((Path(__file__).parent / "opacus_scripts").glob("*.py"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_runs_with_only_its_imports_changed(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, theirs, ours = script.read_text(), {"__name__": "script"}, {"__name__": "script"}
    exec(text, theirs)
    exec(text.replace("from opacus", f"from {OURS}"), ours)
    assert type(ours["engine"]) is fastdp.PrivacyEngine
    assert ours["engine"].accountant.history == ((1.0, 1 / 3, 6),)
    assert ours["epsilon"] == pytest.approx(theirs["epsilon"], rel=0.01)
    assert weights(ours["net"]).isfinite().all()


def test_every_path_and_name_is_one_of_opacuss():
    folder = Path(importlib.import_module(OURS).__file__).parent
    own = {"checkpoints", "criterion", "private_loader", "unsupported"}
    for path in (path for path in folder.rglob("*.py") if path.stem not in own):
        parts = [part for part in path.relative_to(folder).with_suffix("").parts if part[0] != "_"]
        ours, theirs = (
            importlib.import_module(".".join([top, *parts])) for top in (OURS, "opacus")
        )
        names = set(getattr(ours, "__all__", ())) - {"wrap_data_loader"}
        assert [name for name in names if not hasattr(theirs, name)] == [], path


@pytest.mark.parametrize(
    ("path", "name", "way_out"),
    [
        ("accountants", "GaussianAccountant", "PRVAccountant"),
        ("optimizers", "DistributedDPOptimizer", "make_private"),
        ("grad_sample.functorch", "make_functional", "loss.backward"),
        ("utils.fsdp_utils", "FSDP2Wrapper", "fully_shard"),
    ],
)
def test_what_is_not_supported_names_the_way_out(path, name, way_out):
    with pytest.raises(fastdp.FastDPError, match=f"no {name}.*{way_out}"):
        getattr(importlib.import_module(f"{OURS}.{path}"), name)(1, anything=2)


RECURRENT = {"num_layers": 2, "bidirectional": True, "batch_first": True}
LAYERS = [
    ("DPRNN", RECURRENT | {"nonlinearity": "relu"}),
    ("DPGRU", RECURRENT),
    ("DPLSTM", RECURRENT),
    ("DPMultiheadAttention", {}),
    (
        "DPMultiheadAttention",
        {"add_bias_kv": True, "add_zero_attn": True, "kdim": 3, "bias": False},
    ),
]


def call(model, x):
    if "Attention" not in type(model.layer).__name__:
        return model.layer(x, state_init=None)[0]
    x = x.transpose(0, 1)
    return model.layer(x, x[..., : model.layer.kdim], x)[0].transpose(0, 1)


@pytest.mark.parametrize(("name", "options"), LAYERS)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_layer_loads_what_opacuss_has_saved_and_is_clipped(name, options, is_nested):
    theirs, ours = (
        Lambda(call, layer=getattr(top, name)(4, 2, **options)) for top in (opacus.layers, layers)
    )
    source, target = (randomised(theirs), ours) if is_nested else (theirs.layer, ours.layer)
    target.load_state_dict(source.state_dict())
    x = torch.randn(3, 5, 4)
    torch.testing.assert_close(ours(x), theirs(x))
    assert_matches_loop(ours.double(), [x.double()])


def test_the_renyi_formulas_are_opacuss():
    given = {"q": 0.02, "noise_multiplier": 1.1, "steps": 500}
    theirs, orders = opacus.accountants.analysis.rdp, [2, 5, 8.0, 32]
    found, expected = (top.compute_rdp(**given, orders=orders) for top in (rdp, theirs))
    assert found == pytest.approx(expected) and rdp.compute_rdp(**given, orders=5.0) == found[1]
    spent = [top.get_privacy_spent(orders=orders, rdp=found, delta=1e-5) for top in (rdp, theirs)]
    assert spent[0] == pytest.approx(spent[1])


def test_a_loader_with_opacuss_sampler_is_accounted():
    def loader(size):
        options = {"num_samples": size, "sample_rate": 0.004, "steps": 5}
        return DataLoader(
            records(), batch_sampler=uniform_sampler.UniformWithReplacementSampler(**options)
        )

    engine, model, optimizer, batches = make_private(loader=loader(120), expected_batch_size=1)
    train(model, optimizer, batches)  # Some of them are empty.
    assert engine.accountant.history == ((1.0, 0.004, 5),)
    with pytest.raises(ValueError, match="draws from 100 records, but the dataset has 120"):
        make_private(loader=loader(100), expected_batch_size=1)


def test_registered_validators_and_fixers_are_used(monkeypatch):
    for registry in ("VALIDATORS", "FIXERS"):
        monkeypatch.setattr(fastdp.ModuleValidator, registry, {})

    @validators.register_module_validator([nn.Linear])
    def has_no_bias(layer):
        return [] if layer.bias is None else [errors.NotYetSupportedModuleError("It has a bias")]

    @validators.register_module_fixer(nn.Linear)
    def without_bias(layer, dtype):
        return nn.Linear(layer.in_features, layer.out_features, bias=False, dtype=dtype)

    model = fastdp.convert(small_model())
    with pytest.raises(errors.UnsupportedModuleError, match="It has a bias"):
        make_private(model=model)
    fixed = fastdp.ModuleValidator.fix(model, dtype=torch.float64)
    assert fastdp.ModuleValidator.is_valid(fixed) and len(list(fixed.parameters())) == 2
    with pytest.raises(TypeError, match="num_grups"):
        fastdp.ModuleValidator.fix(nn.BatchNorm1d(2), num_grups=2)


def test_the_validators_errors_have_opacuss_classes():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Embedding(2, 2, max_norm=1.0))
    kinds = [errors.ShouldReplaceModuleError, errors.IllegalModuleConfigurationError]
    assert list(map(type, fastdp.ModuleValidator.validate(model))) == kinds
    assert all(
        issubclass(kind, ValueError) and issubclass(kind, fastdp.FastDPError) for kind in kinds
    )


def test_the_helpers_for_modules():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2, bias=False))
    assert [name for name, _ in module_utils.trainable_modules(model)] == ["1"]
    assert [name for name, _ in module_utils.trainable_parameters(model)] == ["1.weight"]
    state, clone = model.state_dict(), module_utils.clone_module(model)
    assert module_utils.are_state_dict_equal(state, clone.state_dict())
    assert not module_utils.are_state_dict_equal(state, randomised(clone).state_dict())


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_the_data_module_is_of_the_given_ones_package(package):
    base = importlib.import_module(package).LightningDataModule
    data = DPLightningDataModule(base.from_datasets(records(), records(), batch_size=30))
    assert isinstance(data, base) and data.train_dataloader().sample_rate == 0.25
    assert data.val_dataloader().batch_size == 30


def in_chunks(model, optimizer, batches):
    for x, y in batches:
        for start in range(0, len(x), 7):
            optimizer.signal_skip_step(do_skip=start + 7 < len(x))
            backward(model, (x[start : start + 7], y[start : start + 7]))
            optimizer.step()
            (model if start % 2 else optimizer).zero_grad()


def test_skipped_steps_join_the_parts_of_a_batch(monkeypatch):
    found = []
    for loop in (train, in_chunks):
        monkeypatch.setattr(sampling, "_entropy", random.Random(0).randbytes)
        engine, model, optimizer, loader = make_private(noise_generator=torch.Generator())
        loop(model, optimizer, loader)
        found.append((weights(model), len(engine.accountant)))
    torch.testing.assert_close(*found)


@pytest.mark.filterwarnings("ignore")
def test_skipped_steps_join_disjoint_batches_as_in_opacus():
    found = []
    for engine in (opacus.PrivacyEngine(), fastdp.PrivacyEngine()):
        options = {"poisson_sampling": False, "noise_multiplier": 0.0}
        _, model, optimizer, loader = make_private(engine, **options)
        for skips in (True, True, False, False):
            optimizer.signal_skip_step(skips)
        train(model, optimizer, loader)
        found.append(weights(model))
    torch.testing.assert_close(*found, rtol=0, atol=1e-6)


def test_a_skipped_step_cannot_join_two_poisson_batches():
    _, model, optimizer, loader = make_private()
    optimizer.signal_skip_step()
    with pytest.raises(fastdp.FastDPError, match="would join two Poisson batches"):
        train(model, optimizer, loader)


@pytest.mark.parametrize("wrap_model", [True, False])
def test_with_hooks_disabled_a_backward_passes_through_the_model(wrap_model):
    critic, generator = small_model(), nn.Linear(3, 4).double()
    critic[0].bias.requires_grad_(False)
    noise = torch.randn(6, 3).double()
    expected = torch.autograd.grad(critic(generator(noise)).mean(), generator.weight)[0]
    _, handle, optimizer, loader = make_private(model=critic, wrap_model=wrap_model)
    backward(critic, next(batches := iter(loader)))
    before = critic[0].weight.grad.clone()
    handle.disable_hooks()
    critic(generator(noise)).mean().backward()
    torch.testing.assert_close((generator.weight.grad, critic[0].weight.grad), (expected, before))
    with pytest.raises(fastdp.FastDPError, match="enable_hooks"):
        optimizer.step()
    handle.enable_hooks()
    optimizer.step()
    train(critic, optimizer, batches)
    assert handle.hooks_enabled and not critic[0].bias.requires_grad


GAN_STEPS = {
    "two backward calls": lambda D, G, real: [D(x).mean().backward() for x in (real, 0 * real)],
    "one joined batch": lambda D, G, real: D(torch.cat([real, 0 * real])).mean().backward(),
    "fakes of another number": lambda D, G, real: (
        D(real).mean() - D(0 * real[:3]).mean()
    ).backward(),
    "hooks left on": lambda D, G, real: D(G(real)).mean().backward(),
    "create_graph": lambda D, G, x: torch.autograd.grad(
        D(x.requires_grad_()).sum(), x, create_graph=True
    ),
}


@pytest.mark.parametrize("form", GAN_STEPS)
def test_other_forms_of_a_gans_step_point_to_the_recipe(form):
    _, critic, _, loader = make_private()
    with pytest.raises(fastdp.FastDPError, match=r"docs/gans\.md"):
        GAN_STEPS[form](critic, nn.Linear(4, 4).double(), next(iter(loader))[0])


def test_a_gradient_penalty_through_torch_func_equals_the_loop():
    def losses(critic, real, fake):
        slopes = torch.func.grad(lambda x: critic(x).sum())((real + fake) / 2)
        return critic(fake) - critic(real) + (slopes.flatten(1).norm(dim=1) - 1).square()

    parts = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 1)
    critic = randomised(nn.Sequential(*parts, nn.Flatten(0))).double()
    assert_matches_loop(critic, torch.randn(2, 5, 1, 5, 5).double().unbind(), losses)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_to_standard_module_gives_torchs_own_classes_back():
    model = small_model()
    kinds = list(map(type, model.modules()))
    _, wrapped, optimizer, loader = make_private(model=model)
    train(wrapped, optimizer, loader)
    assert wrapped.to_standard_module() is model and list(map(type, model.modules())) == kinds
    assert b"fastdp" not in pickle.dumps(model)
    x = torch.randn(2, 4).double()
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))


def test_to_standard_module_restores_every_layer_but_not_under_a_newer_clipper():
    model = nn.ModuleList(getattr(nn, name)(4, 4, 4) for name in ("Conv1d", "Conv2d", "Conv3d"))
    model += [
        nn.Embedding(2, 2),
        nn.LayerNorm(2),
        nn.RMSNorm(2),
        nn.GroupNorm(1, 2),
        nn.InstanceNorm2d(2),
    ]
    kinds = list(map(type, model))
    older, newer = (make_private(model=model)[1] for _ in range(2))
    older.to_standard_module()
    assert all(type(layer).__module__ == "fastdp.nn.layers" for layer in model)
    newer.to_standard_module()
    assert list(map(type, model)) == kinds
