import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastdp
from fastdp import FastDPError
from tests.training import (
    backward,
    make_private,
    records,
    repeatable_sampling,  # noqa: F401
    small_model,
    train,
    weights,
)
from tests.truth import Lambda, assert_sums, flat_grad, loop

pytestmark = pytest.mark.filterwarnings("ignore:Secure RNG", "ignore:Full back", "ignore:Optimal")
OURS = "fastdp.integrations.opacus"


def cnn():
    layers = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers).double(), torch.randn(100, 1, 4, 4).double()


def text_model():
    layers = nn.Embedding(9, 6), nn.LayerNorm(6), nn.Linear(6, 4), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(20, 3)).double(), torch.randint(9, (100, 5))


@pytest.mark.parametrize(
    ("build", "mode", "reduction"),
    [(cnn, "hooks", "mean"), (text_model, "hooks", "sum"), (text_model, "ghost", "mean")],
)
def test_50_steps_without_noise_follow_opacus(build, mode, reduction):
    opacus = pytest.importorskip("opacus")
    model, inputs = build()
    original = DataLoader(TensorDataset(inputs, torch.randint(3, (100,))), 10)
    criterion, start = nn.CrossEntropyLoss(reduction=reduction), weights(model)
    options = {"noise_multiplier": 0, "max_grad_norm": 3, "loss_reduction": reduction}
    options |= {"loader": original, "criterion": criterion}
    peer_engine, peer, peer_optimizer, _ = make_private(
        opacus.PrivacyEngine(), copy.deepcopy(model), **options
    )
    engine, model, optimizer, *ghost, loader = make_private(
        model=model, grad_sample_mode=mode, **options
    )
    for each in (optimizer, peer_optimizer):
        each.param_groups[0]["lr"] = 0.1 if reduction == "mean" else 0.01
    norms = []
    for x, y in (batch for _ in range(5) for batch in loader):
        (ghost[0] if ghost else criterion)(model(x), y).backward()
        criterion(peer(x), y).backward()
        norms.append(optimizer.clipper.norms)
        for each in (optimizer, peer_optimizer):
            each.step(), each.zero_grad()
    assert 0.05 < (torch.cat(norms) > 3).float().mean() < 0.95
    # Opacus adds 1e-6 to each norm.
    assert (weights(model) - weights(peer)).norm() < 1e-5 * (weights(peer) - start).norm()
    assert list(engine.accountant.history) == peer_engine.accountant.history == [(0, 0.1, 50)]
    assert model.state_dict().keys() == peer.state_dict().keys()


def test_opacus_arguments_are_all_taken_with_their_defaults():
    opacus = pytest.importorskip("opacus")
    for name, method in inspect.getmembers(opacus.PrivacyEngine, inspect.isroutine):
        if not name.startswith("_") or name == "__init__":
            ours = inspect.signature(getattr(fastdp.PrivacyEngine, name)).parameters
            for key, theirs in inspect.signature(method).parameters.items():
                assert ours[key].kind == theirs.kind
                assert key == "criterion" or ours[key].default == theirs.default


def script(package):
    def part(name):
        return importlib.import_module(package + name)

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model = part(".validators").ModuleValidator.fix(model).double()
    engine = part("").PrivacyEngine(accountant="rdp")
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.Adam(model.parameters()),
        data_loader=DataLoader(records(), 30),
        target_epsilon=2,
        target_delta=1e-5,
        epochs=3,
        max_grad_norm=1.0,
    )
    schedulers = part(".schedulers")
    schedules = [
        schedulers.ExponentialNoise(optimizer, gamma=1.1),
        schedulers.StepNoise(optimizer, step_size=2, gamma=0.9),
        schedulers.LambdaGradClip(optimizer, scheduler_function=lambda epoch: 1 + epoch),
    ]
    for _ in range(3):
        with part(".utils.batch_memory_manager").BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=16, optimizer=optimizer
        ) as batches:
            train(model, optimizer, batches)
        for schedule in schedules:
            schedule.step()
    assert isinstance(optimizer, part(".optimizers").DPOptimizer)
    assert isinstance(loader, part(".data_loader").DPDataLoader)
    assert type(model.to_standard_module()) is nn.Sequential
    noise = part(".accountants.utils").get_noise_multiplier(
        target_epsilon=1, target_delta=1e-5, sample_rate=0.1, epochs=2
    )
    accountant = part(".accountants").RDPAccountant()
    accountant.history = [(noise, 0.1, 20)]
    spent = accountant.get_privacy_spent(delta=1e-5, alphas=[2, 4, 8])
    return engine.get_epsilon(1e-5), optimizer.noise_multiplier, optimizer.max_grad_norm, *spent


def test_an_opacus_script_runs_with_other_imports():
    pytest.importorskip("opacus")
    assert script(OURS) == pytest.approx(script("opacus"), rel=0.01)


@pytest.mark.parametrize("page", ["privacy.md", "opacus.md"])
def test_the_examples_in_the_docs_print_their_epsilon(page, capsys):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    expected = fastdp.Accountant()
    expected.history = [(1.5, 0.05, 20)]
    assert float(capsys.readouterr().out) == expected.get_epsilon(1e-5)


def test_calibration_counts_what_is_spent():
    engine = fastdp.PrivacyEngine(accountant="rdp")
    _, model, optimizer, loader = make_private(engine, noise_multiplier=3.0)
    train(model, optimizer, loader)
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=optimizer,
        data_loader=loader,
        target_epsilon=1.2,
        target_delta=1e-5,
        epochs=1,
        max_grad_norm=1.0,
    )
    train(model, optimizer, loader)
    assert 1.19 <= engine.get_epsilon(1e-5) <= 1.2


def test_the_ghost_criterion_averages_each_sample_over_its_own_tokens():
    def losses(model, ids, labels):
        each = F.cross_entropy(model(ids).mT, labels, reduction="none")
        return 2 * each.sum(1) / (labels != -100).sum(1)

    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7)).double()
    ids, labels = torch.randint(7, (2, 6, 5))
    labels[::2, 2:] = -100
    truth = loop(model, [ids, labels], losses)
    _, wrapped, _, criterion, loader = make_private(
        model=model,
        loader=DataLoader(TensorDataset(ids, labels), 6),
        max_grad_norm=truth.middle_bound,
        grad_sample_mode="ghost",
    )
    for x, y in loader:
        logits = wrapped(x)
        loss = criterion(logits.view(-1, 7), y.view(-1), shape=logits.shape)
        (1 - (-4 * loss + loss - loss) / 2).backward()
    assert 2 * loss.item() == pytest.approx(losses(model, ids, labels).mean().item())
    assert_sums(model, truth, truth.middle_bound, 1e-11)


def test_the_divisor_and_a_given_rate_do_not_depend_on_the_datasets_size():
    for size in (120, 121):
        loader = DataLoader(records(size), 30)
        assert make_private(loader=loader)[2].expected_batch_size == 30
        *_, optimizer, loader = make_private(loader=loader, sample_rate=0.1, expected_batch_size=12)
        assert (optimizer.expected_batch_size, loader.sample_rate, len(loader)) == (12, 0.1, 10)


@pytest.mark.parametrize("secure", [False, True])
def test_noise_has_its_scale_and_ignores_the_global_seed(secure):
    def noise():
        torch.manual_seed(0)
        model, engine = nn.Linear(200, 200), fastdp.PrivacyEngine(secure_mode=secure)
        *_, optimizer, loader = make_private(engine, model, sample_rate=1e-12, noise_multiplier=2)
        next(iter(loader))
        seen = []
        optimizer.attach_step_hook(lambda _: seen.append(flat_grad(model)))
        optimizer.step()
        return seen[0]

    draws = torch.stack([noise(), noise()])
    assert draws.std(1).tolist() == pytest.approx([2 * 0.9 / 30] * 2, rel=0.025)
    assert draws.corrcoef()[0, 1].abs() < 0.04


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"clipping": "nonsense"}, ValueError, "clipping"),
        ({"grad_sample_mode": "no_op"}, ValueError, "grad_sample_mode"),
        ({"privacy_unit": [0]}, ValueError, "has 1 ids for"),
        ({"force_functorch": True}, TypeError, "force_functorch"),
        ({"noise_multiplier": -1}, ValueError, "noise_multiplier"),
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm"),
        ({"loss_reduction": "none"}, ValueError, "loss_reduction"),
        ({"loss_reduction": "sum", "grad_sample_mode": "ghost"}, ValueError, "reduction"),
        ({"loss_reduction": "sum", "expected_batch_size": 3}, ValueError, "expected_batch_size"),
        ({"poisson_sampling": False, "sample_rate": 0.1}, ValueError, "sample_rate"),
        ({"loader": fastdp.PoissonLoader([1], sample_rate=1)}, ValueError, "expected_batch_size"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, ValueError, "module's"),
        (
            {
                "engine": fastdp.PrivacyEngine(secure_mode=True),
                "noise_generator": torch.Generator(),
            },
            ValueError,
            "secure_mode",
        ),
    ],
)
def test_what_is_not_supported_is_refused_and_leaves_the_model_alone(options, error, message):
    model = small_model()
    with pytest.raises(error, match=message):
        make_private(model=model, **options)
    assert type(model[0]) is nn.Linear


def test_without_a_wrapper_the_model_itself_trains_until_cleanup():
    model = small_model()
    engine, hooks, optimizer, loader = make_private(model=model, wrap_model=False)
    train(model, optimizer, loader)
    assert len(engine.accountant) == 4
    hooks.cleanup()
    backward(model, records()[:])


def test_a_copy_of_the_private_model_is_an_ordinary_one():
    _, model, optimizer, loader = make_private()
    backward(copy.deepcopy(model), records()[:])
    train(model, optimizer, loader)


def test_a_model_that_changes_after_set_up_trains_or_is_refused():
    def forward(m, x):
        return m.adapter(m.body(x)) if hasattr(m, "adapter") else m.body(x)

    model = Lambda(forward, body=small_model().float())
    model.body[0].requires_grad_(False)
    _, _, optimizer, loader = make_private(model=model)
    model.double().requires_grad_(True)
    batches = iter(loader)
    batch = next(batches)
    truth = loop(model, batch, lambda m, x, y: F.cross_entropy(m(x), y))
    backward(model, batch)
    assert_sums(model, truth, 0.9, 1e-11)
    optimizer.step()
    model.adapter = nn.Linear(2, 2).double()
    with pytest.raises(FastDPError, match="adapter"):
        train(model, optimizer, batches)


def scheduled_adamw(prepare, **options):
    model = small_model()
    inner = torch.optim.AdamW(model.parameters(), lr=0.1, **options)
    engine, model, optimizer, loader = make_private(
        model=model, optimizer=inner, noise_generator=torch.Generator().manual_seed(1)
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, loader, scheduler = prepare(model, optimizer, loader, scheduler)
    for batch in loader:
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: backward(model, batch))
        scheduler.step()
    assert inner.param_groups[0]["lr"] == 0.1 / 16
    assert engine.accountant.history == ((1.0, 0.25, 4),)
    with fastdp.BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=8, optimizer=optimizer
    ) as batches:
        train(model, optimizer, prepare(batches, None)[0])
    assert len(engine.accountant) == 8
    return weights(model)


@pytest.mark.parametrize("variant", ["fused", "accelerate"])
def test_fused_adamw_and_accelerate_change_nothing(variant, request):
    expected = scheduled_adamw(lambda *parts: parts)
    request.getfixturevalue("repeatable_sampling")()
    if variant == "fused":
        found = scheduled_adamw(lambda *parts: parts, fused=True)
    else:
        accelerate = pytest.importorskip("accelerate")
        request.addfinalizer(lambda: accelerate.state.AcceleratorState._reset_state(True))
        found = scheduled_adamw(accelerate.Accelerator(cpu=True).prepare)
    torch.testing.assert_close(found, expected)
