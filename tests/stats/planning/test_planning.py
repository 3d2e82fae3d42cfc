import json
import math

import numpy as np
import pytest
from scipy import stats

from quantab_platform.errors import InputError
from quantab_platform.stats.planning.accrual import accrue
from quantab_platform.stats.planning.plan import plan
from tests.support.traffic import Traffic

LOYAL, PASSING = Traffic(), Traffic(users=600, stay_days=5)


@pytest.fixture(scope="module")
def history():
    return LOYAL.history(28, np.random.default_rng(1))


@pytest.mark.parametrize(
    ("traffic", "statistic", "horizon", "asked"),
    [
        (Traffic(step=200), "p90", "fixed", {"days": 7, "split": 0.3}),
        (LOYAL, "p50", "anytime", {"effect": 0.2, "coverage": 0.6}),
        (PASSING, "p75", "fixed", {"days": 40, "power": 0.9}),
        (LOYAL, "mean", "fixed", {"effect": -0.11}),
    ],
)
def test_simulated_power_is_within_five_points_of_the_promise(traffic, statistic, horizon, asked):
    """One history gives a plan with an error of its own, so the promise is for the average plan."""
    rng, promised, plans, runs = np.random.default_rng(1), asked.get("power", 0.8), 40, 12
    outcomes = []
    for _ in range(plans):
        found = plan(*traffic.history(28, rng), statistic, **asked)
        design = getattr(found, horizon)
        assert design.power == pytest.approx(promised, abs=0.002)
        results = [traffic.experiment(found, horizon, rng) for _ in range(runs)]
        outcomes += [(r.significant, (r.control.users + r.treatment.users) / design.users) for r in results]
    power, users = np.mean(outcomes, axis=0)
    simulation_error = math.sqrt(promised * (1 - promised) / (plans * runs))

    assert power == pytest.approx(promised, abs=0.05 + simulation_error)
    assert users == pytest.approx(1, rel=0.05)


def test_accrual_averages_every_window_of_the_history():
    rng = np.random.default_rng(3)
    users, slices = rng.integers(0, [[40_000], [6]], (2, 60_000), np.int32)
    scores = rng.normal(size=60_000) + users % 2 - 0.5
    found = accrue(users, slices, scores, 6, 6)

    assert (found.users[6], found.events[6]) == pytest.approx((len(set(users)), 60_000), rel=0.01)
    assert found.squares[6] == pytest.approx(np.square(np.bincount(users, scores)).sum())
    windows = [(slices >= start) & (slices < start + 2) for start in range(5)]
    assert found.users[2] == pytest.approx(np.mean([len(set(users[rows])) for rows in windows]), rel=0.01)


def test_effect_days_and_power_each_follow_from_the_other_two(history):
    by_effect = plan(*history, "p90", effect=0.15)
    days = by_effect.fixed.days

    assert plan(*history, "p90", days=days).fixed.relative == pytest.approx(0.15, rel=0.002)
    assert plan(*history, "p90", effect=0.15, days=days / 3).fixed.power < 0.7
    assert plan(*history, "p90", days=days).anytime.relative > 0.15
    assert by_effect.baseline == np.quantile(history[2], 0.9)
    json.dumps(by_effect.to_dict(), allow_nan=False)


def test_one_event_a_user_gives_the_textbook_sizes():
    rng = np.random.default_rng(4)
    users, times = np.arange(200_000, dtype=np.int32), np.zeros(200_000, np.int64)
    values = rng.permutation(stats.norm.ppf((users + 0.5) / 200_000, 100, 10))
    factor = (stats.norm.isf(0.025) + stats.norm.isf(0.2)) ** 2
    mean, median, over = (
        plan(users, times, values, statistic, effect=effect, relative=False)
        for statistic, effect in (("mean", 1), ("p50", 1), ("over100", 0.02))
    )

    assert mean.fixed.users == pytest.approx(4 * factor * 100, rel=0.02)
    assert median.fixed.users == pytest.approx(4 * factor * 100 * math.pi / 2, rel=0.04)
    assert over.fixed.users == pytest.approx(4 * factor * 0.25 / 0.02**2, rel=0.02)
    assert (mean.fixed.days, mean.notes[0].code) == (None, "no-pace")


def test_the_share_over_a_threshold_grows_with_the_tests_length(history):
    users, times, values = history
    week = times < times.max() / 4
    design = plan(*history, "over3000", days=7).fixed

    share = len(set(users[week & (values > 3000)])) / len(set(users[week]))
    assert design.effect / design.relative == pytest.approx(share, abs=0.02)


def test_a_population_that_never_grows_cannot_show_a_small_effect_in_any_time(history):
    found = plan(*history, "p90", effect=0.01)

    assert found.fixed.days is None
    assert found.fixed.users > 100 * found.history_users
    assert "out-of-reach" in [note.code for note in found.notes]


def test_a_huge_effect_still_needs_users_beyond_the_quantile(history):
    assert plan(*history, "p99", effect=10).fixed.users >= 2000


@pytest.mark.parametrize(
    ("change", "statistic", "words"),
    [
        (lambda u, t, v: (u[:0], t[:0], v[:0]), "p50", "0 users"),
        (lambda u, t, v: (u, t, v), "p99.9", "10,000"),
        (lambda u, t, v: (u, t, np.minimum(v, 3000)), "p90", "many events share"),
        (lambda u, t, v: (u, t, 0 * v), "mean", "Every event"),
        (lambda u, t, v: (u, t, v), "over900000", "another threshold"),
        (lambda u, t, v: (u, 0 * t, v), "p50", "under an hour"),
    ],
)
def test_a_history_that_cannot_support_a_plan_says_why(history, change, statistic, words):
    found = plan(*change(*history), statistic)

    assert (found.status, found.fixed) == ("insufficient-data", None)
    assert words in found.reason


@pytest.mark.parametrize(
    "asked",
    [
        {"effect": 0},
        {"effect": -1},
        {"effect": math.nan},
        {"days": 0},
        {"power": 80},
        {"split": 1},
        {"coverage": 0},
    ],
)
def test_an_impossible_question_is_refused(history, asked):
    with pytest.raises(InputError, match=f"{next(iter(asked))} must be"):
        plan(*history, "p50", **asked)


def test_a_small_mass_point_at_the_quantile_is_noted_and_still_planned_for(history):
    users, times, values = history
    low, median, high = np.quantile(values, [0.492, 0.5, 0.508])
    found = plan(users, times, np.where((values > low) & (values < high), median, values), "p50", days=14)

    assert found.fixed.relative == pytest.approx(plan(*history, "p50", days=14).fixed.relative, rel=0.05)
    assert [note.code for note in found.notes] == ["mass-point"]
