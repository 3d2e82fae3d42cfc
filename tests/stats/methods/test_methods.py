"""The methods beside the default, through `compare`."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from quantab_platform import Sample, compare
from quantab_platform.errors import UnsupportedError
from quantab_platform.stats.methods.per_arm import difference_of, relative_of
from quantab_platform.stats.results import Interval
from quantab_platform.stats.scenario import Scenario

VALID = ["cluster-delta", "bootstrap"]
INDEPENDENT = ["naive", "order-statistic", "resampling-free"]
OTHER_STATISTICS = [(None, "mean"), (None, "over3000")]
every_method = pytest.mark.parametrize("method", VALID + INDEPENDENT)


@pytest.fixture(scope="module")
def arms():
    return Scenario(effect=0.035).draw(1)


def width(interval):
    return interval.high - interval.low


def ends(interval):
    return interval.low, interval.high


def z_of(p_value):
    """Noise is even on this scale. It stops at 2, since a few thousand shuffles say little of more."""
    return min(stats.norm.isf(p_value / 2), 2)


def test_two_websites_with_one_mean_differ_at_p50_and_p95():
    steady = Sample(np.arange(1000), np.full(1000, 0.5))
    uneven = Sample(np.arange(1000, 2000), np.repeat([0.0, 5.0], [900, 100]))
    mean, p50, p95 = results = [compare(steady, uneven, statistic) for statistic in ("mean", "p50", "p95")]

    assert [(r.control.estimate, r.treatment.estimate) for r in results] == [(0.5, 0.5), (0.5, 0), (0.5, 5)]
    assert (mean.difference.estimate, mean.p_value) == (0, 1)
    assert p50.difference.high < 0 < p95.difference.low


@pytest.mark.parametrize(("percent", "ranks"), [(50, [13_217, 13_539]), (90, [23_983, 24_177])])
def test_order_statistic_uses_the_ranks_of_the_worked_example(percent, ranks):
    values = np.arange(1.0, 26_756)
    result = compare(
        Sample(values, values), Sample(-values, values + 9), f"p{percent}", method="order-statistic"
    )

    assert result.method.parameters["ranks"][0] == ranks
    assert result.method.parameters["arm_intervals"][0] == ranks
    assert np.ptp(stats.binom.cdf(np.subtract(ranks, 1), 26_755, percent / 100)) >= 0.95


@pytest.mark.parametrize("method", VALID)
@pytest.mark.parametrize("statistic", ["p50", "p90"])
def test_valid_methods_agree_with_the_default(arms, method, statistic):
    default, result = compare(*arms, statistic), compare(*arms, statistic, method=method, seed=1)

    assert result.method.valid
    assert result.difference.estimate == default.difference.estimate
    assert width(result.difference) == pytest.approx(width(default.difference), rel=0.15)
    assert width(result.relative) == pytest.approx(width(default.relative), rel=0.15)
    assert z_of(result.p_value) == pytest.approx(z_of(default.p_value), abs=0.3)


def test_bootstrap_matches_the_loop_that_resamples_and_shuffles_whole_users():
    control, treatment = Scenario(users=400, effect=0.07).draw(2)
    values = np.concatenate([control.values, treatment.values])
    users, rng = np.concatenate([control.users, treatment.users]), np.random.default_rng(3)

    def resampled(sample):
        copies = np.bincount(rng.integers(0, 400, 400), minlength=400)
        return np.median(np.repeat(sample.values, copies[sample.users % 400]))

    def gap(labels):
        return abs(np.median(values[labels[users]]) - np.median(values[~labels[users]]))

    labels = np.arange(800) >= 400
    low, high = np.quantile([resampled(treatment) - resampled(control) for _ in range(3000)], [0.025, 0.975])
    p_value = np.mean([gap(rng.permutation(labels)) >= gap(labels) for _ in range(3000)])
    result = compare(control, treatment, "p50", method="bootstrap", resamples=10_000, seed=4)

    assert ends(result.difference) == pytest.approx((low, high), abs=0.05 * (high - low))
    # The method shuffles a linear form of the gap. With 400 users, the gap itself strays about 0.1 in z.
    assert z_of(result.p_value) == pytest.approx(z_of(p_value), abs=0.35)


@pytest.mark.parametrize("method", ["bootstrap", "resampling-free"])
def test_the_recorded_seed_reproduces_a_result(arms, method):
    def run(seed):
        return compare(*arms, method=method, resamples=200, seed=seed)

    first = run(None)

    assert run(first.method.parameters["seed"]) == first
    assert run(1).difference != run(2).difference


@every_method
@pytest.mark.parametrize("step", [0, 8, 100])
def test_row_order_labels_and_unit_change_nothing(method, step):
    arms, rng = Scenario(users=800, effect=0.05, step=step).draw(5), np.random.default_rng(6)
    names = np.array([f"user-{number}" for number in rng.permutation(1600)])
    orders = [(arm, rng.permutation(len(arm))) for arm in arms]
    changed = [Sample(names[arm.users[rows]], arm.values[rows] / 1000) for arm, rows in orders]
    first, second = (compare(*pair, "p75", method=method, resamples=200, seed=7) for pair in (arms, changed))

    assert second.p_value == pytest.approx(first.p_value, rel=1e-6)
    assert 1000 * second.difference.low == pytest.approx(first.difference.low, rel=1e-6)
    assert second.relative.high == pytest.approx(first.relative.high, rel=1e-6)


@every_method
def test_ties_are_spread_as_the_default_spreads_them(method):
    arms = Scenario(users=3000, step=400, shift=100).draw(8)
    default, result = compare(*arms, "p50"), compare(*arms, "p50", method=method, seed=1)

    assert result.method.parameters["step"] == 400
    assert result.difference.estimate == pytest.approx(default.difference.estimate)
    assert 30 < width(result.difference) < 200


@every_method
def test_a_quantile_on_a_mass_point_is_refused_naming_the_default(method):
    control, treatment = Scenario(users=1000, effect=1).draw(9)
    cap = np.quantile(control.values, 0.96)
    one_arm, both_arms = (
        compare(control, treatment, name, method=method, cap=cap) for name in ("p90", "p98")
    )

    assert one_arm.status == "insufficient-data"
    assert "cluster-score" in one_arm.reason
    assert both_arms.mass_point.difference.low > 0


@pytest.mark.parametrize("method", INDEPENDENT)
def test_independent_methods_say_how_much_they_understate(arms, method):
    default, result = compare(*arms, "p50"), compare(*arms, "p50", method=method, seed=1)
    understated = result.method.parameters["error_understated_by"]

    assert (result.method.valid, result.method.unit) == (False, "event")
    assert understated == pytest.approx(0.47, abs=0.03)
    assert understated == pytest.approx(1 - width(result.difference) / width(default.difference), abs=0.06)
    assert result.method.parameters["design_effect"] == pytest.approx((1 - understated) ** -2)


@pytest.mark.parametrize("method", INDEPENDENT)
def test_independent_methods_are_right_with_one_event_a_user(method):
    scenario = Scenario(users=100_000, events_per_user=1)
    result = compare(*scenario.draw(10), "p50", method=method, seed=1, resamples=4000)
    density = stats.lognorm.pdf(1400, math.hypot(0.55, 0.45), scale=1400)

    assert (result.method.valid, result.notes) == (True, ())
    assert width(result.difference) == pytest.approx(2 * 1.96 * math.sqrt(0.5 / 1e5) / density, rel=0.12)


def test_the_mean_has_the_error_of_a_regression_clustered_by_user(arms):
    from statsmodels.regression.linear_model import OLS

    users, values = (np.concatenate([getattr(arm, name) for arm in arms]) for name in ("users", "values"))
    design = np.column_stack([np.ones(len(users)), users >= 6000])
    fit = OLS(values, design).fit(cov_type="cluster", cov_kwds={"groups": users})
    result = compare(*arms, "mean")

    assert result.method.name == "cluster-delta"
    assert ends(result.difference) == pytest.approx(fit.conf_int()[1], abs=0.005 * fit.bse[1])


def test_the_mean_of_one_event_a_user_is_welchs_test_where_that_is_the_more_cautious():
    rng = np.random.default_rng(11)
    first, second = rng.normal(10, 1, 40), rng.normal(11, 5, 25)
    result = compare(Sample(range(40), first), Sample(range(40, 65), second), "mean")
    welch = stats.ttest_ind(second, first, equal_var=False)

    assert result.p_value == pytest.approx(welch.pvalue, rel=1e-9)
    assert ends(result.difference) == pytest.approx(welch.confidence_interval(), rel=1e-9)


@pytest.mark.parametrize("values", [np.arange(5), np.full(50, 0.1)])
def test_a_mean_without_enough_users_or_variation_gives_no_number(values):
    users = np.arange(len(values))
    result = compare(Sample(users, values), Sample(users + 100, 3 * values), "mean")

    assert (result.status, result.p_value) == ("insufficient-data", None)


def test_a_user_who_dominates_a_mean_is_noted():
    control, treatment = Scenario(users=200).draw(12)
    treatment.values[0] = 1e8

    assert [note.code for note in compare(control, treatment, "mean").notes] == ["dominant-user"]


@pytest.mark.parametrize(("method", "statistic"), [*((m, "p90") for m in VALID), *OTHER_STATISTICS])
def test_repeated_looks_widen_an_interval_and_one_side_narrows_it(arms, method, statistic):
    fixed, anytime, greater, less = (
        compare(*arms, statistic, method=method, seed=1, **options)
        for options in ({}, {"horizon": "anytime"}, {"alternative": "greater"}, {"alternative": "less"})
    )

    assert width(anytime.difference) / width(fixed.difference) == pytest.approx(3.1 / 1.96, rel=0.1)
    assert width(greater.difference) / width(fixed.difference) == pytest.approx(1.645 / 1.96, rel=0.08)
    assert anytime.p_value > fixed.p_value
    assert min(greater.p_value, less.p_value) == pytest.approx(fixed.p_value / 2, abs=0.03)
    assert fixed.p_value > 0.7 or (greater.p_value < less.p_value) == (fixed.difference.estimate > 0)
    assert less.p_value == pytest.approx(1 - greater.p_value, abs=0.002)


def test_resampling_free_refuses_repeated_looks(arms):
    with pytest.raises(UnsupportedError, match="cluster-score"):
        compare(*arms, method="resampling-free", horizon="anytime")


def test_resamples_rise_until_a_small_alpha_can_be_reached():
    arms = Scenario(users=200, effect=1).draw(13)
    result = compare(*arms, "p50", method="bootstrap", alpha=0.002, resamples=100, seed=1)

    assert (result.method.parameters["resamples"], result.p_value) == (10_000, 1 / 10_001)
    assert [note.code for note in result.notes] == ["more-resamples"]
    with pytest.raises(UnsupportedError, match="cluster-score"):
        compare(*arms, "p50", method="bootstrap", alpha=1e-9)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    seed=st.integers(0, 1000),
    scenario=st.builds(
        Scenario,
        users=st.integers(2, 120),
        step=st.sampled_from([0, 1, 500, 3000]),
        pareto=st.sampled_from([None, 0.7]),
    ),
    offset=st.sampled_from([0, -1400, -1e5, 1e12]),
    horizon=st.sampled_from(["fixed", "anytime"]),
    asked=st.sampled_from([*((m, "p50") for m in VALID + INDEPENDENT[:2]), *OTHER_STATISTICS]),
)
def test_any_data_gives_an_ordered_interval_or_a_reason(seed, scenario, offset, horizon, asked):
    arms = [Sample(arm.users, arm.values + offset) for arm in scenario.draw(seed)]
    result = compare(*arms, asked[1], method=asked[0], horizon=horizon, resamples=50, seed=seed)

    json.dumps(result.to_dict(), allow_nan=False)
    assert (result.reason is None) == (result.status == "ok")
    for interval in filter(None, (result.difference, result.relative)):
        assert interval.low <= interval.estimate <= interval.high
        assert 0 < result.p_value <= 1


@settings(derandomize=True, max_examples=300)
@given(st.floats(-5, 5), *[st.floats(0.01, 3)] * 4)
def test_a_relative_bound_is_the_ratio_whose_difference_just_reaches_zero(estimate, a, b, c, d):
    control, treatment = Interval(2, 2 - a, 2 + b), Interval(estimate, estimate - c, estimate + d)
    relative = relative_of(control, treatment)

    for end in ("low", "high"):
        if math.isfinite(ratio := 1 + getattr(relative, end)):
            scaled = Interval(2 * ratio, *sorted((control.low * ratio, control.high * ratio)))
            assert abs(getattr(difference_of(scaled, treatment), end)) < 1e-6 * (1 + abs(ratio))
        else:
            assert control.low <= 0


def test_the_delta_method_refuses_lumpy_data():
    """File sizes, say: no single lump holds the median fast, but they leave it no density."""
    users = np.arange(3000) // 50
    sizes = np.exp(np.linspace(7, 9, 60) + np.random.default_rng(5).normal(0, 0.01, 60))[users]
    result = compare(
        Sample(users, sizes), Sample(users + 60, sizes * 1.003), "p50", method="cluster-delta", step=0
    )
    assert "cluster-delta is not reliable" in result.reason
