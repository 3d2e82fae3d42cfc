"""Rounding steps and mass points."""

import numpy as np
import pytest
from scipy import stats

from quantab_platform.stats.compare import compare
from quantab_platform.stats.sample import Sample
from quantab_platform.stats.scenario import Scenario
from tests.stats import plain


def changed(scenario, change, seed=1):
    rng = np.random.default_rng(seed)
    return [Sample(sample.users, change(sample.values, rng)) for sample in scenario.draw(rng)]


def piled(samples, value, shares, seed=1):
    rng = np.random.default_rng(seed)
    return [
        Sample(sample.users, np.where(rng.random(len(sample)) < share, value, sample.values))
        for sample, share in zip(samples, shares, strict=True)
    ]


def step_of(samples, statistic="p50", **options):
    return compare(*samples, statistic, **options).method.parameters.get("step", 0)


@pytest.mark.parametrize("statistic", ["p50", "p90"])
@pytest.mark.parametrize("step", [0.5, 1, 8, 100, 400, 1000])
def test_the_step_is_found_and_moves_the_difference_by_less_than_itself(step, statistic):
    # A fine step shows only when there are events enough for each value to repeat.
    result = compare(*Scenario(users=6000 if step > 1 else 40_000, step=step, effect=0.04).draw(1), statistic)
    assert result.method.parameters == {"step": step, "step_source": "detected"}
    assert abs(result.difference.estimate - (result.treatment.estimate - result.control.estimate)) <= step


@pytest.mark.parametrize("users", [200, 6000, 30_000, 300_000])
def test_continuous_data_has_no_step_however_dense(users):
    assert step_of(Scenario(users=users).draw(1)) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda values, rng: values + rng.normal(0, 1e-4, len(values)),
        lambda values, rng: (values / 1000).astype(np.float32).astype(float) * 1000,
        lambda values, rng: np.where(
            rng.random(len(values)) < 0.5, values, values + rng.integers(-50, 50, len(values))
        ),
        lambda values, rng: np.where(rng.random(len(values)) < 0.03, 1e12, values),
    ],
    ids=["float noise", "single precision", "some browsers round", "a sentinel at p99"],
)
def test_the_step_is_found_in_untidy_data(change):
    assert step_of(changed(Scenario(step=100), change)) == pytest.approx(100, rel=1e-4)


def test_a_declared_step_is_used_as_given():
    samples = Scenario(users=500, step=100).draw(1)
    assert compare(*samples, "p50", step=50).method.parameters == {"step": 50, "step_source": "declared"}
    assert step_of(samples, step=0) == 0


def test_the_distance_between_mass_points_is_not_a_step():
    zero_and_cap = changed(
        Scenario(effect=0.1), lambda values, _: np.where(values < 1000, 0, np.minimum(values, 3000))
    )
    assert step_of(zero_and_cap, "p40") == 0
    capped = changed(Scenario(step=100), lambda values, _: np.minimum(values, 5000))
    assert step_of(capped, "p95") == 100


def test_popular_values_that_follow_no_spacing_seldom_have_a_step():
    """Three of them can be evenly spaced by chance, which happens near one quantile in twenty."""
    rng, steps = np.random.default_rng(1), []
    for statistic in ("p25", "p50", "p75", "p90") * 25:
        sizes, popularity = rng.lognormal(9, 1, 60).round(), rng.dirichlet(np.full(60, 0.3))
        arms = Scenario(users=2000).draw(rng)
        steps.append(
            step_of([Sample(a.users, rng.choice(sizes, len(a), p=popularity)) for a in arms], statistic)
        )
    assert np.count_nonzero(steps) <= stats.binom.isf(1e-4, len(steps), 0.05)


def test_coarse_steps_and_many_users_still_cover_the_unrounded_difference():
    """Exact counts stand for endless data, where interpolation's bias is all the error that is left."""
    values = 1400 * np.exp(0.7 * stats.norm.ppf((np.arange(400_000) + 0.5) / 400_000))
    for shift in (37, 100, 200, 330):
        arms = [
            Sample(np.arange(len(values)) + arm * len(values), np.round((values + arm * shift) / 400) * 400)
            for arm in (0, 1)
        ]
        for statistic in ("p25", "p50", "p90"):
            difference = compare(*arms, statistic).difference
            assert 0 < difference.low < shift < difference.high < shift + 60


@pytest.mark.parametrize(("step", "declared"), [(0, None), (1, None), (100, None), (8, 8)])
def test_a_shared_timeout_compares_shares(step, declared):
    samples = piled(Scenario(users=2000, step=step).draw(1), 30_000, (0.04, 0.21))
    result = compare(*samples, "p99", step=declared)
    shares = result.mass_point
    assert (result.status, result.difference, result.p_value) == ("insufficient-data", None, None)
    assert (shares.value, shares.side) == (30_000, "at-or-above")
    assert [shares.control, shares.treatment] == pytest.approx([(s.values >= 30_000).mean() for s in samples])
    # Twice the 95% margin is four standard errors.
    margin = shares.difference.high - shares.difference.estimate
    assert abs(shares.difference.estimate - 0.17) < 2 * margin < 0.03
    assert shares.p_value < 1e-20
    assert [note.code for note in result.notes] == ["mass-point"]


def test_a_shared_zero_compares_the_shares_above_it_clustered_by_user():
    samples = changed(Scenario(users=3000), lambda values, _: np.where(values < 3000, 0, values))
    shares = compare(*samples, "p75").mass_point
    variance = 0
    for sample in samples:
        above = sample.values > 0
        variance += (plain.per_user(sample.users, above - above.mean()) ** 2).sum() / len(sample) ** 2
    assert (shares.value, shares.side) == (0, "above")
    margin = shares.difference.high - shares.difference.estimate
    assert margin == pytest.approx(stats.norm.isf(0.025) * np.sqrt(variance), rel=0.02)


def test_a_cap_is_a_mass_point_even_among_coarse_steps():
    result = compare(*Scenario(step=1000).draw(1), "p99", cap=6000)
    assert (result.status, result.mass_point.value, result.method.parameters["cap"]) == (
        "insufficient-data",
        6000,
        6000,
    )


def test_identical_constants_give_no_number():
    result = compare(Sample(range(200), [3] * 200), Sample(range(200, 400), [3] * 200), "p50")
    assert (result.status, result.mass_point) == ("insufficient-data", None)
    assert "Every event" in result.reason


@pytest.mark.parametrize("step", [0, 1, 1000])
@pytest.mark.parametrize("statistic", ["p50", "p99"])
def test_an_arm_of_timeouts_differs_from_a_normal_one(statistic, step):
    samples = piled(Scenario(users=1500, step=step).draw(1), 30_000, (0.002, 1))
    result = compare(*samples, statistic)
    assert result.p_value < 1e-6
    assert 15_000 < result.difference.low <= result.difference.estimate < 30_000


@pytest.mark.parametrize("step", [0, 1])
def test_equal_quantiles_at_the_edge_of_a_mass_point_are_not_called_different(step):
    """Both true p90s are the timeout, but control only just: its sample's often falls short of it."""
    rng, runs = np.random.default_rng(4), 200
    draws = (piled(Scenario(users=500, step=step).draw(rng), 30_000, (0.102, 0.16), rng) for _ in range(runs))
    assert sum(compare(*samples, "p90").significant for samples in draws) <= stats.binom.isf(
        0.001, runs, 0.05
    )
