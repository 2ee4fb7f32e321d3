import math
import subprocess
import sys

import pytest
from scipy import optimize, stats

from fastdp import Accountant, BudgetExhausted
from fastdp.privacy import accountant as accounting
from fastdp.privacy import epsilon


def after(history, mechanism="pld"):
    accountant = Accountant(mechanism)
    accountant.history = history
    return accountant


def gaussian_epsilon(noise, delta):
    """The exact ε of one Gaussian mechanism (Balle and Wang, 2018)."""

    def excess(eps):
        a, b = 1 / (2 * noise), eps * noise
        return stats.norm.cdf(a - b) - math.exp(eps + stats.norm.logcdf(-a - b)) - delta

    return optimize.brentq(excess, 0, 1e5)


@pytest.mark.parametrize(
    ("steps", "rdp", "pld"),
    [
        ((1.5, 0.04, 2250), 7.329, 6.769),
        ((4, 0.01, 10_000), 1.035, 0.947),
        ((2.15, 2048 / 60000, 1172), 2.605, 2.390),
    ],
)
def test_known_values(steps, rdp, pld):
    assert after([steps], "rdp").get_epsilon(1e-5) == pytest.approx(rdp, abs=6e-4)
    assert after([steps], "prv").get_epsilon(1e-5) == pytest.approx(pld, abs=6e-4)


@pytest.mark.parametrize("noise", [0.05, 1, 300])
def test_without_sampling_epsilon_is_just_above_the_closed_form(noise):
    found = after([(2 * noise, 1.0, 4)]).get_epsilon(1e-6)
    assert 1 <= found / gaussian_epsilon(noise, 1e-6) < 1.005


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1.0, 1 - 1e-12], ids=["unsampled", "by the FFT"])
@pytest.mark.parametrize("steps", [1, 1000, 10**5, 10**7])
@pytest.mark.parametrize("total_noise", [0.5, 4])
def test_epsilon_lies_between_the_closed_form_and_rdp(total_noise, steps, rate, monkeypatch):
    if rate < 1:
        monkeypatch.setattr(epsilon, "_unsampled_epsilon", lambda *_: math.inf)
    history = [(total_noise * steps**0.5, rate, steps)]
    for delta in (1e-3, 1e-6, 1e-9, 1e-10, 1e-11, 1e-13, 1e-15):
        found, exact = after(history).get_epsilon(delta), gaussian_epsilon(total_noise, delta)
        assert exact * (1 - 1e-9) <= found <= after(history, "rdp").get_epsilon(delta), delta
        assert rate < 1 or found < exact * 1.0001


def test_ten_million_steps_at_a_small_rate():
    history = [(50, 1e-4, 10**7)]
    # The central limit, which is all but exact here.
    limit = gaussian_epsilon(50 / (1e-4 * 1e7**0.5), 1e-6)
    assert (
        0.999 * limit < after(history).get_epsilon(1e-6) <= after(history, "rdp").get_epsilon(1e-6)
    )


def test_a_budget_under_a_falling_schedule_computes_epsilon_rarely(monkeypatch):
    calls, compute = [], accounting.rdp_epsilon
    monkeypatch.setattr(accounting, "rdp_epsilon", lambda *args: calls.append(1) or compute(*args))
    accountant = Accountant("rdp", budget=(3.0, 1e-5))
    with pytest.raises(BudgetExhausted):
        for step in range(5000):
            accountant.step(noise_multiplier=150 * 0.9995**step, sample_rate=1.0)
    assert len(accountant) > 2000 and len(calls) < 30 and 2.98 < accountant.get_epsilon(1e-5) <= 3


def test_the_corners_have_answers():
    assert Accountant().get_epsilon(1e-5) == 0
    assert after([(0, 0.1, 1)]).get_epsilon(1e-5) == math.inf
    assert after([(1e300, 0.1, 1)]).get_epsilon(1e-5) == 0
    assert 1e4 < after([(0.01, 0.1, 100)]).get_epsilon(1e-5) < math.inf
    assert 1 < after([(1, 0.01, 100)]).get_epsilon(1e-30) < 20


def test_a_schedule_of_many_values_stays_cheap_and_errs_upwards():
    noises = [60 * 0.9995**step for step in range(2000)]
    epsilon._step_pld.cache_clear()
    found = after([(noise, 1.0, 1) for noise in noises]).get_epsilon(1e-5)
    assert epsilon._step_pld.cache_info().misses <= 32
    exact = gaussian_epsilon(sum(noise**-2 for noise in noises) ** -0.5, 1e-5)
    assert exact <= found < 1.03 * exact


def test_grouping_never_lowers_a_rate_or_raises_noise():
    history = [epsilon.Steps(1 + i / 7, 1 / (2 + i), 1) for i in range(200)]
    kinds = [kind for kind in epsilon._kinds(history) for _ in range(kind.steps)]
    for kind, step in zip(kinds, history, strict=True):
        assert kind.noise_multiplier <= step.noise_multiplier
        assert kind.sample_rate >= step.sample_rate


@pytest.mark.parametrize(
    ("mechanism", "target"), [("pld", 1e-3), ("pld", 3), ("rdp", 3), ("pld", 1e4)]
)
def test_calibration_ends_just_under_the_target(mechanism, target):
    noise = Accountant(mechanism).calibrate(
        target_epsilon=target, target_delta=1e-5, sample_rate=0.05, steps=400
    )
    assert 0.99 * target <= after([(noise, 0.05, 400)], mechanism).get_epsilon(1e-5) <= target


def test_calibration_beyond_reach_answers_or_says_so():
    plan = {"target_delta": 1e-12, "sample_rate": 1.0, "steps": 1000}
    assert Accountant().calibrate(target_epsilon=1e300, **plan) == 2**-6
    with pytest.raises(ValueError, match="No noise multiplier"):
        Accountant().calibrate(target_epsilon=1e-12, **plan)


@pytest.mark.parametrize("gamma", [1, 0.999])
def test_a_budget_stops_at_the_last_step_that_fits(gamma, monkeypatch):
    calls, compute = [], accounting.rdp_epsilon
    monkeypatch.setattr(accounting, "rdp_epsilon", lambda *a: calls.append(1) or compute(*a))
    accountant, noise = Accountant("rdp", budget=(2, 1e-5)), 60.0
    with pytest.raises(BudgetExhausted, match="budget of 2"):
        for _ in range(5000):
            noise *= gamma
            accountant.step(noise_multiplier=noise, sample_rate=1.0)
    assert len(calls) < len(accountant) / 5
    one_more = after([*accountant.history, (noise, 1.0, 1)], "rdp")
    assert accountant.get_epsilon(1e-5) <= 2 < one_more.get_epsilon(1e-5)


def test_loading_a_state_refunds_nothing_and_counts_nothing_twice():
    def step(accountant, steps):
        accountant.step(noise_multiplier=1.0, sample_rate=0.1, steps=steps)

    first, second = Accountant(), Accountant("rdp")
    step(first, 5)
    early = first.state_dict()
    step(first, 2)
    first.load_state_dict(early)
    assert len(first) == 7
    step(second, 3)
    for state in (early, first.state_dict(), early):
        second.load_state_dict(state)
    assert len(second) == 10


@pytest.mark.parametrize(
    "state",
    [
        {},
        {"version": 3, "runs": {}},
        {"version": 1, "runs": {"a": [(1.0, 0.1, 3)], "b": [(1.0, 0.1, -3)]}},
        {"history": [(math.nan, 0.1, 3)]},
        {"history": [(1.0, 1.5, 3)]},
    ],
)
def test_a_bad_state_changes_nothing(state):
    accountant = Accountant()
    with pytest.raises(ValueError, match="accountant's state"):
        accountant.load_state_dict(state)
    assert not accountant.history


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="understate"):
        Accountant("gdp")
    with pytest.raises(TypeError, match="budget"):
        Accountant(budget=3)
    with pytest.raises(ValueError, match="delta"):
        Accountant().get_epsilon(1)


@pytest.mark.slow
def test_importing_fastdp_does_not_import_the_accounting_library():
    check = "import sys, fastdp; sys.exit('dp_accounting' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
