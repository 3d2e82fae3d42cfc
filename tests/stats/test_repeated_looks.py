"""Always-valid boundaries, the correction for many comparisons, and the health tests."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from quantab_platform.errors import InputError
from quantab_platform.stats import health, multiplicity, sequential
from quantab_platform.stats.options import Options

ANYTIME = Options(horizon="anytime")


@given(
    st.sampled_from([0.2, 0.05, 1e-4]),
    st.sampled_from(["fixed", "anytime"]),
    st.sampled_from(["two-sided", "greater", "less"]),
    st.integers(20, 10**10),
)
def test_the_p_value_at_the_critical_value_is_alpha(alpha, horizon, alternative, events):
    options = Options(alpha=alpha, horizon=horizon, alternative=alternative)
    z = sequential.critical_value(options, events) * (-1 if alternative == "less" else 1)
    assert sequential.p_value(z, options, events) == pytest.approx(alpha)
    assert sequential.p_value(-z, options, events) > 0.5 or not options.one_sided
    assert 0 < sequential.p_value(1e6 * z, options, events) < alpha


def test_the_anytime_p_value_is_the_reciprocal_of_a_normal_mixture():
    events, z = 40_000, 3.1
    x = events * (-2 * np.log(0.05) + np.log(1 - 2 * np.log(0.05))) / ANYTIME.planned_events
    mixture, _ = integrate.quad(
        lambda m: np.exp(m * z - m * m / 2) * stats.norm.pdf(m, scale=np.sqrt(x)), -30, 30
    )
    assert sequential.p_value(z, ANYTIME, events) == pytest.approx(1 / mixture)


@pytest.mark.parametrize("alternative", ["two-sided", "greater"])
def test_a_random_walk_seldom_crosses_in_a_thousand_looks(alternative):
    looks = np.arange(1, 1001)
    z = np.random.default_rng(1).normal(size=(3000, 1000)).cumsum(axis=1) / np.sqrt(looks)
    options = Options(horizon="anytime", alternative=alternative)
    boundary = [sequential.critical_value(options, 500 * look) for look in looks]
    assert 0.015 < ((z if options.one_sided else abs(z)) > boundary).any(axis=1).mean() < 0.05


def test_the_correction_divides_alpha_and_is_recorded():
    assert multiplicity.correct(ANYTIME) == ANYTIME
    options = multiplicity.correct(ANYTIME, variants=2, measures=5)
    assert options.alpha == options.correction["effective_alpha"] == 0.005
    assert (options.correction["family_size"], options.correction["family_alpha"]) == (10, 0.05)
    with pytest.raises(InputError, match="1 or more"):
        multiplicity.correct(ANYTIME, variants=0)


def test_any_number_of_phases_spends_a_bounded_budget():
    phases = [multiplicity.correct(ANYTIME, phases=number) for number in range(1, 200)]
    assert sum(phase.alpha for phase in phases) == pytest.approx(phases[-1].correction["alpha_spent"])
    assert phases[-1].correction["alpha_spent"] < 1.65 * 0.05


def test_the_sample_ratio_is_a_beta_binomial_bayes_factor():
    factors = [stats.betabinom.pmf(860, 1000, 0.9 * c, 0.1 * c) for c in (2, 100, 10_000)]
    assert health.sample_ratio([860, 140], [90, 10]) == pytest.approx(
        stats.binom.pmf(860, 1000, 0.9) / np.mean(factors)
    )


@pytest.mark.parametrize(
    ("counts", "weights", "fails"),
    [
        ([0, 0], [1, 1], False),
        ([5, 0], [1, 1], False),
        ([20, 0], [1, 1], True),
        ([500, 500, 0], [1, 1, 1], True),
        ([50, 0], [99, 1], False),
        ([500_400, 499_600], [50, 50], False),
        ([503_000, 497_000], [50, 50], True),
        ([100, 0], [1, 0], False),
        ([100, 1], [1, 0], True),
    ],
)
def test_sample_ratios(counts, weights, fails):
    assert (health.sample_ratio(counts, weights) < health.ALPHA) == fails


def test_sound_experiments_stay_healthy_over_many_looks():
    """At a level of 0.05 rather than 0.001, so that a few hundred runs can show an excess."""
    rng, runs, alarms = np.random.default_rng(2), 150, np.zeros(3)
    for _ in range(runs):
        entries = rng.multinomial(rng.integers(0, 400, 20), [0.7, 0.2, 0.1])
        exposed, measured = entries.cumsum(axis=0), rng.binomial(entries, 0.6).cumsum(axis=0)
        looks = [
            (
                health.sample_ratio(exposed[look], [7, 2, 1]),
                health.steady_split(entries[: look + 1]) or 1,
                health.event_coverage(exposed[look], measured[look]) or 1,
            )
            for look in range(20)
        ]
        alarms += np.min(looks, axis=0) < 0.05
    assert alarms.max() <= stats.binom.isf(0.01, runs, 0.05)


@pytest.mark.parametrize(
    "shares",
    [
        [0.1] * 12 + [0.5] * 12,
        [0] * 2 + [0.5] * 22,
        [0.5] * 11 + [0] * 2 + [0.5] * 11,
        [0.5] * 23 + [0],
        [0.5] * 900 + [0.4] * 200,
    ],
    ids=["ramp", "late start", "outage", "early end", "many buckets"],
)
def test_a_split_that_changes_is_caught(shares):
    treated = np.random.default_rng(1).binomial(100, shares)
    assert health.steady_split(np.column_stack([100 - treated, treated])) < health.ALPHA


def test_rising_coverage_is_a_steady_split():
    assert health.steady_split([[10, 9], [0, 0], [240, 255], [5010, 4990]]) == 1


def test_a_variant_that_sends_nothing_is_caught_early():
    assert health.event_coverage([20, 20], [17, 0]) < health.ALPHA
    assert health.event_coverage([6000, 6000], [5400, 5100]) < health.ALPHA
    assert health.event_coverage([6000, 6000], [6000, 6000]) == 1


def test_health_is_not_checked_without_something_to_compare():
    assert [health.steady_split(table) for table in ([], [[5, 7]], [[5, 0], [7, 0]])] == [None] * 3
    assert health.event_coverage([10, 0], [5, 0]) is health.event_coverage([10, 10], [0, 0]) is None


@pytest.mark.parametrize(
    "call",
    [
        lambda: health.sample_ratio([1, 2], [1]),
        lambda: health.sample_ratio([1, -2], [1, 1]),
        lambda: health.steady_split([1, 2]),
        lambda: health.event_coverage([1, 2], [2, 2]),
    ],
)
def test_impossible_counts_are_refused(call):
    with pytest.raises(InputError):
        call()
