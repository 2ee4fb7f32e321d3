"""Correlated noise: its bound, its draws, its noise, and what is refused."""

import io
import itertools
import json
import math
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastdp
from fastdp import FastDPError
from fastdp.privacy import private_step, schedules
from fastdp.privacy.correlation import choose, sensitivity, summed_noise
from tests.privacy.correlated import assert_autocovariance, noise_of_steps
from tests.training import (  # noqa: F401
    backward,
    make_private,
    records,
    repeatable_sampling,
    small_model,
    train,
    weights,
)

CORRELATED = {"noise_correlation": 0.8, "sampling_period": 3}


def inverse_filter(correlation, steps):
    return np.linalg.inv(np.eye(steps) - correlation * np.eye(steps, k=-1))


def epsilon_of(*segments, mechanism="rdp", noise=1.0, rate=0.25, **scheme):
    accountant = fastdp.Accountant(mechanism)
    for steps in segments:
        one = fastdp.Accountant(mechanism)
        one.step(noise_multiplier=noise, sample_rate=rate, steps=steps, **scheme or CORRELATED)
        accountant.load_state_dict(one.state_dict())
    return accountant.get_epsilon(1e-5)


@pytest.mark.parametrize("correlation", [0.0, 0.3, 0.9, 0.9999])
@pytest.mark.parametrize(("period", "steps"), [(1, 1), (1, 40), (3, 2), (4, 41), (7, 70), (50, 51)])
def test_s_is_the_largest_spectral_norm_and_leaves_noise_to_spare(correlation, period, steps):
    whitening = inverse_filter(correlation, steps)
    exact = max(np.linalg.norm(whitening[:, r::period], 2) for r in range(min(period, steps)))
    found = sensitivity(correlation, period, steps)
    assert exact <= found <= exact * (1 + 1e-5)
    covariance = np.linalg.inv(whitening.T @ whitening)
    for group in range(period):
        own = np.diag(np.arange(steps) % period == group) / found**2
        assert np.linalg.eigvalsh(covariance - own).min() > -1e-12


def test_s_approaches_its_limit():
    limit = math.sqrt((1 + 0.9**10) / ((1 - 0.9**10) * (1 - 0.9**2)))
    values = [sensitivity(0.9, 10, steps) for steps in (2000, 200_000, 10**9)]
    assert values == sorted(values) and values[1:] == pytest.approx([limit] * 2, rel=1e-6)


@pytest.mark.parametrize(
    ("period", "noise", "s", "epsilon"), [(10, 7.0, 3.30093, 3.107), (20, 8.0, 2.59211, 2.875)]
)
def test_known_values(period, noise, s, epsilon):
    scheme = {"noise_correlation": 0.9, "sampling_period": period}
    assert sensitivity(0.9, period, 2000) == pytest.approx(s, abs=5e-6)
    found = epsilon_of(2000, mechanism="pld", noise=noise, rate=0.01, **scheme)
    assert found == pytest.approx(epsilon, abs=5e-4)


def test_the_summed_noise_is_that_of_the_filter():
    sums = np.tri(30) @ np.linalg.inv(inverse_filter(0.7, 30))
    assert summed_noise(2.0, 0.7, 30) == pytest.approx(2 * np.linalg.norm(sums) / 30**0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("epsilon", "expected"), [(1.0, (0.0, None, 1.0)), (8.0, (0.919, 16, 0.59))]
)
def test_auto_picks_the_least_summed_noise_or_none(epsilon, expected):
    def calibrated(rate, steps):
        target = {"target_epsilon": epsilon, "target_delta": 1e-5}
        return fastdp.Accountant().calibrate(sample_rate=rate, steps=steps, **target)

    assert choose(calibrated, 0.01, 2000, None) == pytest.approx(expected, abs=0.005)


def test_groups_are_random_and_last_across_epochs():
    loader = fastdp.PoissonLoader(range(3000), sample_rate=0.1, steps=50, sampling_period=3)
    draws = [set(batch.tolist()) for _ in range(3) for batch in loader]
    groups = [set().union(*draws[group::3]) for group in range(3)]
    assert sorted(itertools.chain(*groups)) == list(range(3000))
    assert all(abs(len(group) - 1000) < 110 for group in groups)
    assert abs(sum(map(len, draws)) / 150 / 300 - 1) < 0.02
    assert all(abs(sum(i % 3 == 0 for i in group) / len(group) - 1 / 3) < 0.06 for group in groups)
    other = fastdp.PoissonLoader(range(3000), sample_rate=1 / 3, sampling_period=3)
    assert len(set(next(iter(other)).tolist()) & groups[0]) < 450


@pytest.mark.parametrize("workers", [0, 1])
def test_draws_that_are_not_stepped_on_do_not_shift_the_cycle(workers):
    dataset = torch.utils.data.TensorDataset(*records(60).tensors, torch.arange(60))
    loader = DataLoader(dataset, batch_size=20, num_workers=workers)
    engine, model, optimizer, loader = make_private(loader=loader, **CORRELATED)
    stepped = []
    for taken in (2, 0, 1, 3, 1):
        next(iter(loader))
        for batch in itertools.islice(loader, taken):
            train(model, optimizer, [batch])
            stepped.append(batch[2].tolist())
    assert stepped[:4] == stepped[3:] and len({*stepped[0], *stepped[1], *stepped[2]}) == 60
    assert len(engine.accountant.__fastdp_stages__) == 1


def wide_run(device, dtype=torch.float32, engine=None, **options):
    model = nn.Sequential(nn.Linear(100, 150), nn.Linear(150, 100)).to(device, dtype)
    loader = DataLoader(torch.zeros(40, 100, device=device, dtype=dtype), batch_size=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    return make_private(engine, model, loader, optimizer, **CORRELATED | options)


def joined(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.mark.parametrize("backend", ["torch", "native", "triton"])
def test_the_noise_has_the_right_autocovariance_on_each_backend(backend, device, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
    _, model, optimizer, loader = wide_run(device)
    step = optimizer.step

    def step_on_the_backend():
        with monkeypatch.context() as patch:
            patch.setenv("FASTDP_BACKEND", backend)
            step()

    monkeypatch.setattr(optimizer, "step", step_on_the_backend)
    assert_autocovariance(noise_of_steps(model, optimizer, loader, joined), 0.8)
    assert fastdp.ops.backends.last_used["add_noise"] == backend


@pytest.mark.parametrize(
    "options",
    [
        {"engine": fastdp.PrivacyEngine(secure_mode=True)},
        {"noise_generator": torch.Generator()},
        {"dtype": torch.bfloat16},
        {"noise_correlation": 0.0},
    ],
)
def test_the_noise_continues_over_epochs_physical_batches_and_bounds(options, device):
    _, model, optimizer, loader = wide_run(device, **options)
    manager = fastdp.BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=4, optimizer=optimizer
    )
    with manager as batches:
        first = noise_of_steps(model, optimizer, batches, joined)
        optimizer.max_grad_norm = 0.4
        series = torch.cat([first, noise_of_steps(model, optimizer, batches, joined)])
    assert_autocovariance(series, optimizer.noise_correlation)


def test_the_steps_are_accounted_as_one_segment_whatever_the_bound():
    engine, model, optimizer, loader = make_private(
        fastdp.PrivacyEngine(accountant="rdp"), **CORRELATED
    )
    for bound in (0.9, 0.5):
        optimizer.max_grad_norm = bound
        train(model, optimizer, loader)
    plain = fastdp.Accountant("rdp")
    plain.step(noise_multiplier=1 / sensitivity(0.8, 3, 8), sample_rate=0.75, steps=3)
    assert engine.get_epsilon(1e-5) == plain.get_epsilon(1e-5) == epsilon_of(8) != epsilon_of(4, 4)
    assert len(engine.accountant) == 8 and engine.accountant.history == plain.history
    statement = engine.privacy_statement(1e-5)
    stage = statement.to_dict()["stages"][0]
    assert (
        CORRELATED | {"sampling": "cyclic_poisson", "noise_multiplier": 1.0}
    ).items() <= stage.items()
    assert "peer reviewed" in str(statement)


def test_a_noiseless_step_is_the_usual_one():
    found = []
    for options in ({}, {"noise_correlation": 0.8, "sampling_period": 1}):
        _, model, optimizer, loader = make_private(noise_multiplier=0.0, sample_rate=1.0, **options)
        train(model, optimizer, (batch for _ in range(3) for batch in loader))
        found.append(weights(model))
    assert torch.equal(*found)


def test_no_key_is_saved_and_a_resumed_run_starts_a_new_segment(device):
    engine, model, optimizer, loader = wide_run(
        device, engine=fastdp.PrivacyEngine(accountant="rdp")
    )
    before, file = noise_of_steps(model, optimizer, loader, joined), io.BytesIO()
    engine.save_checkpoint(path=file, module=model, optimizer=optimizer)
    assert optimizer._step.ledger.segment._secret.encode() not in file.getvalue()
    engine, model, optimizer, loader = wide_run(
        device, engine=fastdp.PrivacyEngine(accountant="rdp")
    )
    engine.load_checkpoint(path=io.BytesIO(file.getvalue()), module=model, optimizer=optimizer)
    assert_independent(before, noise_of_steps(model, optimizer, loader, joined))
    assert engine.get_epsilon(1e-5) == epsilon_of(4, 4) and len(engine.accountant) == 8


def assert_independent(before, after):
    assert_autocovariance(after, 0.8)
    assert (before @ after.T).abs().max() / before.shape[1] < 0.06


def test_a_seeded_run_does_not_repeat_its_noise_with_a_new_optimizer(device):
    engine, series = fastdp.PrivacyEngine(), []
    for _ in range(2):
        state, engine = engine.accountant.state_dict(), fastdp.PrivacyEngine()
        engine.accountant.load_state_dict(state)
        _, *run = wide_run(device, engine=engine, noise_generator=torch.Generator())
        series.append(noise_of_steps(*run, joined))
    assert_independent(*series)


@pytest.mark.parametrize("event", ["fork", "history"])
def test_a_segment_ends_with_a_fork_or_a_rewritten_history(event, device, monkeypatch):
    engine, *run = wide_run(device, engine=fastdp.PrivacyEngine(accountant="rdp"))
    before = noise_of_steps(*run, joined)
    if event == "fork":
        monkeypatch.setattr(os, "getpid", lambda parent=os.getpid: parent() + 1)
    else:
        engine.accountant.history = [(1e6, 0.01, 1), *engine.accountant.history]
    assert_independent(before, noise_of_steps(*run, joined))
    assert engine.get_epsilon(1e-5) == pytest.approx(epsilon_of(4, 4))


def test_a_skipped_batch_is_refused_even_if_the_next_is_as_large():
    loader = fastdp.PoissonLoader(records(), sample_rate=1.0, steps=2, sampling_period=1)
    _, model, optimizer, loader = make_private(loader=loader, expected_batch_size=1)
    with pytest.raises(FastDPError, match="sampling_period must come straight"):
        train(model, optimizer, itertools.islice(loader, 1, None))


def test_a_segment_cannot_be_added_by_hand_in_parts():
    accountant, step = fastdp.Accountant(), {"noise_multiplier": 7.0, "sample_rate": 0.01}
    accountant.step(**step, **CORRELATED)
    with pytest.raises(ValueError, match="in one call"):
        accountant.step(**step, **CORRELATED)
    assert len(accountant) == 1


def test_a_step_that_fails_after_accounting_keeps_its_place_in_the_series(device, monkeypatch):
    engine, model, optimizer, loader = wide_run(device)
    batches = iter(loader)
    first = noise_of_steps(model, optimizer, [next(batches)], joined)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(private_step.PrivateStep, "_release", lambda *_: 1 / 0)
        noise_of_steps(model, optimizer, [next(batches)], joined)
    third = noise_of_steps(model, optimizer, [next(batches)], joined)
    assert abs(first @ third.T) / first.shape[1] < 0.05 and len(engine.accountant) == 3


def test_the_state_has_a_version_that_an_older_reader_refuses():
    engine, model, optimizer, loader = make_private(**CORRELATED)
    assert engine.accountant.state_dict()["version"] == 1
    train(model, optimizer, loader)
    state, loaded = json.loads(json.dumps(engine.accountant.state_dict())), fastdp.Accountant()
    loaded.load_state_dict(state)
    assert state["version"] == 2 and loaded.history == engine.accountant.history
    (run,) = state["schemes"]
    for damage in ({}, {run: []}, {run: [state["schemes"][run][0] | {"segment": None}]}):
        with pytest.raises(ValueError, match="damaged"):
            fastdp.Accountant().load_state_dict(state | {"schemes": damage})


def test_a_budget_stops_at_the_last_step_that_fits():
    engine = fastdp.PrivacyEngine(accountant="rdp", budget=(epsilon_of(7) * 1.00001, 1e-5))
    _, model, optimizer, loader = make_private(engine, **CORRELATED)
    with pytest.raises(fastdp.BudgetExhausted):
        train(model, optimizer, (batch for _ in range(4) for batch in loader))
    assert len(engine.accountant) == 7


@pytest.mark.parametrize(
    ("options", "is_correlated"),
    [
        (CORRELATED, True),
        ({"noise_correlation": "auto"}, True),
        ({"noise_correlation": "auto", "sampling_period": 4}, True),
        ({"noise_correlation": "auto", "clipping": "adaptive", "unclipped_num_std": 9.0}, False),
    ],
)
def test_a_target_is_met(options, is_correlated):
    engine, model = fastdp.PrivacyEngine(accountant="rdp"), small_model()
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters()),
        data_loader=DataLoader(records(600), batch_size=15),
        **{"target_epsilon": 8.0, "target_delta": 1e-5, "epochs": 2, "max_grad_norm": 1.0}
        | options,
    )
    train(model, optimizer, (batch for _ in range(2) for batch in loader))
    assert 7.98 < engine.get_epsilon(1e-5) <= 8
    assert bool(optimizer.noise_correlation) == is_correlated


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampling_period": None}, "needs Poisson sampling with a sampling_period"),
        ({"sampling_period": None, "poisson_sampling": False}, "needs Poisson sampling with"),
        ({"poisson_sampling": False}, "need poisson_sampling=True"),
        ({"sampling_period": 5}, "Make it 4 or less"),
        ({"sampling_period": 0}, "at least 1"),
        ({"clipping": "adaptive"}, "with adaptive clipping"),
        ({"max_batch_size": 40}, "max_batch_size with a sampling_period"),
        ({"noise_correlation": 1.0}, "at most 0.9999"),
        ({"noise_correlation": -0.5}, "noise_correlation"),
        ({"noise_correlation": "auto"}, "Only with a target"),
    ],
)
def test_settings_with_no_known_epsilon_are_refused_and_leave_the_model_alone(options, message):
    model = small_model()
    with pytest.raises(ValueError, match=message):
        make_private(model=model, **CORRELATED | options)
    backward(model, records()[:3])


def test_a_refused_call_leaves_the_loader_as_it_was():
    loader = fastdp.PoissonLoader(records(), sample_rate=0.25)
    with pytest.raises(ValueError, match="with adaptive clipping"):
        make_private(loader=loader, expected_batch_size=30, clipping="adaptive", **CORRELATED)
    assert loader.batch_sampler.scheme.sampling_period is None


@pytest.mark.parametrize("correlation", [0.0, "auto"])
def test_a_period_that_only_adds_noise_is_warned_of(correlation):
    model = small_model()
    with pytest.warns(UserWarning, match="more noise than without one"):
        fastdp.PrivacyEngine(accountant="rdp").make_private_with_epsilon(
            module=model,
            optimizer=torch.optim.SGD(model.parameters()),
            data_loader=DataLoader(records(600), batch_size=15),
            **{"target_epsilon": 0.5, "target_delta": 1e-5, "epochs": 20, "max_grad_norm": 1.0},
            **{"noise_correlation": correlation, "sampling_period": 40},
        )


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_a_schedule_for_the_noise_is_refused(correlation):
    engine, model, optimizer, loader = make_private(
        noise_correlation=correlation, sampling_period=3
    )
    with pytest.raises(ValueError, match="with a schedule for the noise"):
        schedules.ExponentialNoise(optimizer, gamma=0.9)
    train(model, optimizer, loader)
    optimizer.noise_multiplier, start = 2.0, weights(model)
    with pytest.raises(FastDPError, match="changed from 1 to 2"):
        train(model, optimizer, loader)
    assert torch.equal(weights(model), start) and len(engine.accountant) == 4


def test_an_optimizer_on_its_own_needs_its_loader():
    model = small_model()
    clipper, start = fastdp.Clipper(model, 1.0), weights(model)
    optimizer = fastdp.DPOptimizer(
        torch.optim.SGD(model.parameters()), clipper, 1.0, 30, noise_correlation=0.8
    )
    with pytest.raises(FastDPError, match="private only on batches with a sampling_period"):
        train(model, optimizer, [records()[:3]])
    with pytest.raises(ValueError, match="needs Poisson sampling with a sampling_period"):
        optimizer.account(fastdp.PoissonLoader(records(), sample_rate=0.25), fastdp.Accountant())
    assert torch.equal(weights(model), start)
    loader = fastdp.PoissonLoader(records(), sample_rate=0.25, sampling_period=3)
    optimizer.account(loader, accountant := fastdp.Accountant("rdp"))
    train(model, optimizer, loader)
    assert accountant.get_epsilon(1e-5) == epsilon_of(4)
