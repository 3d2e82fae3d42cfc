"""The default method against a plain implementation, and what must hold whatever the data."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from quantab_platform.stats import rounding
from quantab_platform.stats.compare import compare, compare_reduced
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.arrays import ArrayReducer
from quantab_platform.stats.reduce.protocol import Reducer
from quantab_platform.stats.results import Result
from quantab_platform.stats.sample import Sample
from quantab_platform.stats.scenario import Scenario
from tests.stats import plain

CASES = {
    "article": Scenario(effect=0.035),
    "small": Scenario(users=250, effect=0.1),
    "uneven spread": Scenario(users=3600, treatment_users=400, spread=1.15),
    "tail": Scenario(users=2000, tail=0.4),
    "very active": Scenario(users=3000, pareto=1.4),
    "8 ms": Scenario(users=2000, step=8, shift=40),
    "400 ms": Scenario(users=2000, step=400, shift=100),
    "partly rounded": Scenario(users=2000, step=400, rounded_users=0.5),
}


def ends(interval):
    return [interval.estimate, interval.low, interval.high]


@pytest.mark.parametrize("level", [0.5, 0.9])
@pytest.mark.parametrize("case", CASES)
def test_matches_the_plain_implementation(case, level, monkeypatch):
    monkeypatch.setattr(rounding, "_WIDEST_STEPS", 0)
    samples, step = CASES[case].draw(3), CASES[case].step
    result = compare(*samples, f"p{level * 100:g}", max_events_per_user="off")
    assert result.method.parameters.get("step", 0) == step
    # Without a step the two may split one event differently, which moves z by one event's worth.
    one_event = 1e-6 if step else (min(map(len, samples)) * level * (1 - level)) ** -0.5
    z, critical = abs(plain.score_z(*samples, level, step)), stats.norm.isf(0.025)
    assert stats.norm.isf(result.p_value / 2) == pytest.approx(z, abs=one_event)
    # An interval ends where the test just rejects, give or take 2% for its interpolated standard error.
    for side, end in ((1, "low"), (-1, "high")):
        shift, ratio = getattr(result.difference, end), 1 + getattr(result.relative, end)
        for hypothesis in [{"shift": shift}, {"scale": ratio}][: 1 if step else 2]:
            # One very active user can leave an end unbounded.
            if np.isfinite(shift + ratio) or not CASES[case].pareto:
                z = plain.score_z(*samples, level, step, **hypothesis)
                assert side * z == pytest.approx(critical, abs=0.02 * critical + one_event)


def test_estimates_are_numpy_quantiles_and_their_difference():
    samples = Scenario(users=500, effect=0.1).draw(1)
    result = compare(*samples, "p99")
    control, treatment = (np.quantile(sample.values, 0.99) for sample in samples)
    assert (result.control.estimate, result.treatment.estimate) == (control, treatment)
    assert result.difference.estimate == treatment - control
    assert result.relative.estimate == pytest.approx(treatment / control - 1)
    assert (result.control.users, result.control.events) == (500, len(samples[0]))
    assert (result.method.name, result.method.valid, result.method.parameters) == ("cluster-score", True, {})


scenarios = st.builds(
    Scenario,
    users=st.sampled_from([25, 100, 400]),
    treatment_users=st.sampled_from([30, 300]),
    effect=st.sampled_from([0, 0.15, -0.3, 20]),
    spread=st.sampled_from([1, 0.1, 2]),
    step=st.sampled_from([0, 1, 100, 1000]),
    pareto=st.sampled_from([None, 1.1]),
    history_events=st.sampled_from([0, 6]),
)
percentiles = st.sampled_from(["p10", "p50", "p75", "p90"])
seeds = st.integers(0, 10**6)


@given(scenarios, percentiles, seeds, st.sampled_from(["fixed", "anytime"]), st.sampled_from([None, 2500]))
@settings(max_examples=200)
def test_the_p_value_and_both_intervals_agree(scenario, statistic, seed, horizon, cap):
    result = compare(*scenario.draw(seed), statistic, horizon=horizon, cap=cap)
    assert Result.from_dict(json.loads(json.dumps(result.to_dict(), allow_nan=False))) == result
    for interval in filter(None, (result.difference, result.relative)):
        assert interval.low <= interval.estimate <= interval.high
        assert result.significant != interval.contains(0)


@given(scenarios, percentiles, seeds, st.sampled_from([1e-9, 1e-3, 1 / 60, 1e6]))
def test_unit_row_order_and_labels_do_not_matter(scenario, statistic, seed, unit):
    rng = np.random.default_rng(seed)
    samples, names = scenario.draw(rng), rng.permutation(1000).astype(str)
    orders = [rng.permutation(len(sample)) for sample in samples]
    changed = [Sample(names[s.users[o]], s.values[o] * unit) for s, o in zip(samples, orders, strict=True)]
    before, after = compare(*samples, statistic, variance_reduction=False), compare(*changed, statistic)
    assert (after.status, [n.code for n in after.notes]) == (before.status, [n.code for n in before.notes])
    if before.status == "ok":
        assert after.p_value == pytest.approx(before.p_value, rel=1e-4)
        assert np.divide(ends(after.difference), unit) == pytest.approx(
            ends(before.difference), rel=1e-5, abs=1e-4
        )


@given(scenarios, percentiles, seeds)
@settings(max_examples=50)
def test_swapping_the_arms_mirrors_the_result(scenario, statistic, seed):
    control, treatment = scenario.draw(seed)
    forward, backward = compare(control, treatment, statistic), compare(treatment, control, statistic)
    assert forward.status == backward.status
    if forward.status == "ok":
        assert backward.p_value == pytest.approx(forward.p_value, rel=1e-6)
        estimate, low, high = ends(forward.difference)
        assert ends(backward.difference) == pytest.approx([-estimate, -high, -low], abs=1e-6)


odd_values = st.one_of(st.sampled_from([0.0, 1.0, 2.0, -1.0, 1e100, -1e100, 5e-324]), st.floats(-1e6, 1e6))


@given(
    st.lists(odd_values, min_size=1, max_size=6),
    st.lists(odd_values, min_size=1, max_size=6),
    percentiles,
    seeds,
)
@settings(max_examples=200)
def test_degenerate_values_give_a_sound_result_or_a_reason(first, second, statistic, seed):
    rng = np.random.default_rng(seed)
    control = Sample(rng.integers(0, 80, 300), rng.choice(first, 300))
    result = compare(control, Sample(rng.integers(80, 160, 200), rng.choice(first + second, 200)), statistic)
    assert Result.from_dict(json.loads(json.dumps(result.to_dict(), allow_nan=False))) == result
    if result.status == "ok":
        assert 0 < result.p_value <= 1
        assert result.difference.low <= result.difference.estimate <= result.difference.high
    else:
        assert result.reason


@pytest.mark.parametrize(
    ("treatment", "statistic", "reason"),
    [
        (Sample([], []), "p50", "'treatment' has no events"),
        (Sample([-1] * 500, np.arange(500)), "p50", "only one user"),
        (
            Sample(-1 - np.arange(90), np.arange(90)),
            "p90",
            "90 events, and needs 100 or more for 10 users above",
        ),
        (
            Sample(-1 - np.arange(90), np.arange(90)),
            "p10",
            "90 events, and needs 100 or more for 10 users below",
        ),
        (Sample([-1, -2], [5, 7]), "p90", "Treatment has only 2 users with events"),
        (Sample([-1, -2] * 500, np.arange(1000)), "p90", "of its quantile. Collect more users."),
        (Sample(-1 - np.arange(15), np.arange(15)), "p90", "above its quantile. Collect more users."),
        (Sample(-1 - np.arange(5000) // 100, np.arange(5000)), "p90", "has only 6 users at or above"),
    ],
)
def test_too_little_data_gives_a_reason_and_no_number(treatment, statistic, reason):
    result = compare(Scenario(users=500).draw(1)[0], treatment, statistic)
    assert (result.status, result.difference, result.relative, result.p_value) == (
        "insufficient-data",
        None,
        None,
        None,
    )
    assert reason in result.reason
    assert (result.control.users, result.treatment.events) == (500, len(treatment))


def test_ten_users_on_each_side_are_enough():
    control, treatment = (Sample(np.arange(100) + first, np.arange(100) + 0.5) for first in (0, 100))
    assert compare(control, treatment, "p90").status == "ok"


def test_there_is_no_relative_change_from_a_control_that_is_not_positive():
    control, treatment = (Sample(s.users, s.values - 5000) for s in Scenario(users=300).draw(1))
    result = compare(control, treatment, "p50")
    assert (result.status, result.relative) == ("ok", None)


def test_an_end_that_the_data_cannot_bound_is_null():
    result = compare(*Scenario(users=60).draw(1), "p50", horizon="anytime", planned_events=10**7)
    assert result.to_dict()["difference"] == {
        "estimate": result.difference.estimate,
        "low": None,
        "high": None,
    }


def test_a_dominant_user_is_noted():
    control, treatment = Scenario(users=2000).draw(1)
    bot = Sample(np.r_[treatment.users, [-1] * 900], np.r_[treatment.values, np.linspace(200, 300, 900)])
    assert compare(control, treatment, "p50").notes == ()
    assert [note.code for note in compare(control, bot, "p50", max_events_per_user="off").notes] == [
        "dominant-user"
    ]


def test_a_one_sided_test_halves_the_p_value_and_gives_one_sided_bounds():
    samples = Scenario(users=1000, effect=0.08).draw(1)
    both = compare(*samples, "p50", alpha=0.1)
    greater, less = (compare(*samples, "p50", alternative=side) for side in ("greater", "less"))
    assert [greater.p_value, less.p_value] == pytest.approx([both.p_value / 2, 1 - both.p_value / 2])
    assert ends(greater.difference) == pytest.approx(ends(both.difference))


def test_the_events_are_reduced_in_one_small_question():
    reducer = Mock(spec=Reducer, wraps=ArrayReducer.from_samples(*Scenario(users=30_000, effect=0.2).draw(1)))
    assert compare_reduced(reducer, "p90", Options()).significant
    [call] = reducer.moments.call_args_list
    assert len(call.args[0][0]) <= 8
    assert reducer.window.call_count == reducer.user_counts.call_count == 0


@pytest.mark.parametrize(
    ("scenario", "level"),
    [
        (Scenario(users=100), 0.9),
        (Scenario(users=500, pareto=1.2), 0.5),
        (Scenario(users=1000, step=400, shift=130), 0.5),
        (Scenario(users=900, treatment_users=100, spread=1.6), 0.5),
        (Scenario(users=500, tail=1.0), 0.9),
    ],
)
def test_intervals_cover_the_truth(scenario, level):
    rng, runs = np.random.default_rng(11), 300
    results = [compare(*scenario.draw(rng), f"p{level * 100:g}") for _ in range(runs)]
    control, treatment = scenario.quantiles(level)
    for name, truth in (("difference", treatment - control), ("relative", treatment / control - 1)):
        misses = sum(not getattr(r, name).contains(truth) for r in results if r.status == "ok")
        assert 0 < misses <= stats.binom.isf(0.001, runs, 0.05)
