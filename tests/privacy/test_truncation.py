"""Truncated Poisson sampling."""

import dp_accounting as dp
import pytest
import torch
from scipy import stats

import fastdp
from tests.training import make_private, repeatable_sampling, train  # noqa: F401


def library_epsilon(*stages):
    accountant = dp.pld.PLDAccountant(dp.NeighboringRelation.REPLACE_SPECIAL, 1e-3)
    for size, rate, limit, noise, steps in stages:
        accountant.compose(dp.TruncatedSubsampledGaussianDpEvent(size, rate, limit, noise), steps)
    return accountant.get_epsilon(1e-5)


@pytest.mark.parametrize(("limit", "epsilon"), [(1100, 3.8432), (1150, 2.5864), (1200, 2.5839)])
def test_known_values(limit, epsilon):
    accountant, sizes = fastdp.Accountant(), {"max_batch_size": limit, "dataset_size": 100_000}
    accountant.step(noise_multiplier=1.0, sample_rate=0.01, steps=2000, **sizes)
    assert -5e-5 < accountant.get_epsilon(1e-5) - epsilon < 3e-4


def test_a_large_draw_is_cut_to_a_uniform_choice():
    loader = fastdp.PoissonLoader(range(20), sample_rate=0.5, steps=4000, max_batch_size=9)
    draws = list(loader)
    sizes = torch.tensor([len(set(draw.tolist())) for draw in draws])
    assert sizes.max() == 9
    assert (sizes == 9).float().mean() == pytest.approx(stats.binom.sf(8, 20, 0.5), abs=0.03)
    assert stats.chisquare(torch.cat(draws).bincount().numpy()).pvalue > 1e-3


def test_training_is_accounted_by_the_library_and_says_what_it_assumes():
    engine, model, optimizer, loader = make_private(noise_multiplier=2.0, max_batch_size=31)
    train(model, optimizer, loader)
    optimizer.noise_multiplier = 3.0
    train(model, optimizer, loader)
    expected = library_epsilon((120, 0.25, 31, 2.0, 4), (120, 0.25, 31, 3.0, 4))
    assert engine.get_epsilon(1e-5) == pytest.approx(expected, rel=2e-3)
    facts = engine.privacy_statement(1e-5).to_dict()
    assert (
        "no gradient" in facts["neighbouring_relation"] and "as public" in facts["not_covered"][0]
    )
    assert facts["stages"][0]["sampling"] == "truncated_poisson"
    loaded = fastdp.Accountant()
    loaded.load_state_dict(engine.accountant.state_dict())
    assert loaded.get_epsilon(1e-5) == engine.get_epsilon(1e-5)


def test_calibration_and_the_budget_count_the_truncation():
    sampling = {"sample_rate": 0.25, "max_batch_size": 31, "dataset_size": 120}
    accountant = fastdp.Accountant(budget=(3.0, 1e-5))
    noise = accountant.calibrate(target_epsilon=3.0, target_delta=1e-5, steps=6, **sampling)
    assert library_epsilon((120, 0.25, 31, noise, 6)) == pytest.approx(2.995, abs=0.01)
    accountant.step(noise_multiplier=noise, steps=6, **sampling)
    with pytest.raises(fastdp.BudgetExhausted):
        accountant.step(noise_multiplier=noise, **sampling)


def test_what_cannot_account_it_is_refused():
    with pytest.raises(ValueError, match="'rdp' accountant cannot account max_batch_size"):
        make_private(fastdp.PrivacyEngine(accountant="rdp"), max_batch_size=31)
    with pytest.raises(ValueError, match="must be given together"):
        fastdp.Accountant().step(noise_multiplier=1.0, sample_rate=0.1, max_batch_size=31)
    with pytest.raises(TypeError, match="no argument max_size"):
        fastdp.Accountant().step(noise_multiplier=1.0, sample_rate=0.1, max_size=31)


@pytest.mark.parametrize(
    "scheme",
    [
        {"max_batch_size": 12, "dataset_size": 100},
        {"noise_correlation": 0.8, "sampling_period": 2},
    ],
)
def test_a_copied_history_gives_the_same_epsilon(scheme):
    first, second = fastdp.Accountant(), fastdp.Accountant()
    first.step(noise_multiplier=3.0, sample_rate=0.1, steps=10, **scheme)
    first.step(noise_multiplier=3.0, sample_rate=0.1, steps=10)
    second.history = first.history
    assert second.get_epsilon(1e-5) == pytest.approx(first.get_epsilon(1e-5), rel=1e-6)


@pytest.mark.parametrize("limit", [*range(594, 599), 1000, 2000])
def test_a_limit_that_is_all_but_never_reached_costs_nothing(limit):
    plain, limited = fastdp.Accountant(), fastdp.Accountant()
    steps = {"noise_multiplier": 3.0, "sample_rate": 0.1, "steps": 10}
    plain.step(**steps)
    limited.step(**steps, max_batch_size=limit, dataset_size=1000)
    assert limited.get_epsilon(1e-5) == pytest.approx(plain.get_epsilon(1e-5), rel=1e-4)
