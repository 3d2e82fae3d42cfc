import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from quantab_platform.errors import InputError, UnsupportedError
from quantab_platform.stats.options import Options
from quantab_platform.stats.planning.accrual import accrue
from quantab_platform.stats.planning.plan import plan
from quantab_platform.stats.planning.replay import Past
from tests.support.traffic import DAY_US, Shop, Traffic

LOYAL, PASSING = Traffic(), Traffic(users=600, stay_days=5)
PLAIN = Options(variance_reduction=False)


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
        (Shop(LOYAL, "any", window_days=3), "mean", "fixed", {"days": 10}),
        (Shop(PASSING, "sum"), "mean", "fixed", {"days": 40}),
    ],
)
def test_simulated_power_is_within_five_points_of_the_promise(traffic, statistic, horizon, asked):
    """One history gives a plan with an error of its own, so the promise is for the average plan."""
    rng, promised, plans, runs = np.random.default_rng(1), asked.get("power", 0.8), 40, 12
    outcomes = []
    for _ in range(plans):
        found = plan(traffic.history(28, rng), statistic, **asked, options=PLAIN)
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
    by_effect = plan(history, "p90", effect=0.15)
    days = by_effect.fixed.days

    assert plan(history, "p90", days=days).fixed.relative == pytest.approx(0.15, rel=0.002)
    assert plan(history, "p90", effect=0.15, days=days / 3).fixed.power < 0.7
    assert plan(history, "p90", days=days).anytime.relative > 0.15
    assert by_effect.baseline == np.quantile(history.values, 0.9)
    json.dumps(by_effect.to_dict(), allow_nan=False)


def test_one_event_a_user_gives_the_textbook_sizes():
    rng = np.random.default_rng(4)
    users, times = np.arange(200_000, dtype=np.int32), np.zeros(200_000, np.int64)
    values = rng.permutation(stats.norm.ppf((users + 0.5) / 200_000, 100, 10))
    factor = (stats.norm.isf(0.025) + stats.norm.isf(0.2)) ** 2
    mean, median, over = (
        plan(Past(users, times, values), statistic, effect=effect, relative=False)
        for statistic, effect in (("mean", 1), ("p50", 1), ("over100", 0.02))
    )

    assert mean.fixed.users == pytest.approx(4 * factor * 100, rel=0.02)
    assert median.fixed.users == pytest.approx(4 * factor * 100 * math.pi / 2, rel=0.04)
    assert over.fixed.users == pytest.approx(4 * factor * 0.25 / 0.02**2, rel=0.02)
    assert (mean.fixed.days, mean.notes[0].code) == (None, "no-pace")


@pytest.mark.parametrize(("effect", "relative"), [(0.005, False), (1.0, True)])
def test_a_rare_rate_that_doubles_has_the_power_that_was_planned(effect, relative):
    users = np.arange(200_000, dtype=np.int32)
    past = Past(users, np.zeros(200_000, np.int64), 1.0 * (users % 200 == 0))
    arm = plan(past, "mean", effect=effect, relative=relative).fixed.users // 2
    control, treatment = np.random.default_rng(1).binomial(arm, [[0.005], [0.01]], (2, 20_000)) / arm
    pooled = (control + treatment) / 2
    z = (treatment - control) / np.sqrt(2 * pooled * (1 - pooled) / arm)
    assert np.mean(z > stats.norm.isf(0.025)) == pytest.approx(0.8, abs=0.02)


def test_the_share_over_a_threshold_grows_with_the_tests_length(history):
    users, times, values = history.users, history.times_us, history.values
    week = times < times.max() / 4
    design = plan(history, "over3000", days=7).fixed

    share = len(set(users[week & (values > 3000)])) / len(set(users[week]))
    assert design.effect / design.relative == pytest.approx(share, abs=0.02)


def test_a_population_that_never_grows_cannot_show_a_small_effect_in_any_time(history):
    found = plan(history, "p90", effect=0.01, options=PLAIN)

    assert found.fixed.days is None
    assert found.fixed.users > 100 * found.history_users
    assert "out-of-reach" in [note.code for note in found.notes]


def test_a_huge_effect_still_needs_users_beyond_the_quantile(history):
    assert plan(history, "p99", effect=10).fixed.users >= 2000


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
    found = plan(Past(*change(history.users, history.times_us, history.values)), statistic)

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
        plan(history, "p50", **asked)


def test_a_small_mass_point_at_the_quantile_is_noted_and_still_planned_for(history):
    users, times, values = history.users, history.times_us, history.values
    low, median, high = np.quantile(values, [0.492, 0.5, 0.508])
    found = plan(
        Past(users, times, np.where((values > low) & (values < high), median, values)), "p50", days=14
    )

    assert found.fixed.relative == pytest.approx(plan(history, "p50", days=14).fixed.relative, rel=0.05)
    assert [note.code for note in found.notes] == ["mass-point"]


def test_a_per_user_replay_agrees_with_pandas():
    past = Shop(PASSING, "sum", window_days=2).history(28, np.random.default_rng(5))
    past = replace(past, per_user=past.per_user._replace(metric=replace(past.per_user.metric, cap=60)))
    first, last = 10 * DAY_US, 17 * DAY_US
    visits = pd.DataFrame({"user": past.visits.users, "entry": past.visits.times_us})
    entries = visits[visits.entry.between(first, last)].groupby("user").entry.min()
    orders = pd.DataFrame({"user": past.users, "time": past.times_us, "spent": past.values})
    orders = orders.join(entries, on="user").query("entry <= time < entry + 2 * @DAY_US and time <= @last")
    expected = orders.groupby("user").spent.sum().reindex(entries.index, fill_value=0).clip(upper=60)

    assert past.replay(first, last).values == pytest.approx(expected.to_numpy())


def test_a_conversion_grows_with_the_tests_length_unless_it_has_a_window():
    def baselines(window):
        past = Shop(LOYAL, "any", window_days=window).history(28, np.random.default_rng(6))
        return [plan(past, "mean", days=days).fixed.baseline for days in (7, 28, 56)]

    # With exponential rates, x / (1 + x) of users have an event whose mean count is x: orders over visits.
    exact = [0.1 * (1 + 0.3 * days) / (1 + 0.03 * days) for days in (7, 28, 56)]
    assert baselines(None) == pytest.approx(exact, rel=0.12)
    assert max(baselines(1)) < 0.17


def test_history_is_credited_as_far_as_the_past_shows_it(history):
    def gain(past, days, **options):
        return plan(past, "p75", days=days, options=Options(**options)).fixed.variance_reduction

    rng = np.random.default_rng(7)
    leaving = replace(PASSING, users=3000).history(28, rng)
    plain, narrowed = (plan(history, "p75", effect=0.12, options=each).fixed for each in (PLAIN, Options()))

    assert narrowed.days < plain.days
    assert gain(history, 14) > 0.25
    assert gain(history, 100) <= gain(history, 14) + 0.01
    assert gain(leaving, 100) <= gain(leaving, 14) / 2
    assert gain(history, 14, variance_reduction=False) == 0
    assert gain(replace(history, values=rng.permutation(history.values)), 14) < 0.03
    assert plan(history, "p50", days=14, coverage=0.05).fixed.variance_reduction == 0


def test_like_for_like_is_credited_only_for_cells_that_the_test_would_fill():
    within = Options(within=("device",))
    few, many = (
        replace(LOYAL, devices=devices).history(28, np.random.default_rng(8))
        for devices in [(1, 4), tuple(np.geomspace(1, 8, 20))]
    )
    whole, small = (plan(many, "p50", days=28, coverage=part, options=within) for part in (1, 0.1))

    assert (
        plan(few, "p50", options=within).fixed.relative < 0.8 * plan(few, "p50", options=PLAIN).fixed.relative
    )
    assert (whole.fixed.variance_reduction > 0.3, small.fixed.variance_reduction) == (True, 0)
    with pytest.raises(UnsupportedError, match="share of users"):
        plan(few, "over3000", options=within)


def test_very_active_users_are_capped_as_an_analysis_caps_them():
    past = replace(LOYAL, bots=3).history(28, np.random.default_rng(9))
    capped, whole = (
        plan(past, "p50", options=replace(PLAIN, max_events_per_user=cap)) for cap in (None, "off")
    )

    assert capped.method.parameters["users_capped"] == 3
    assert capped.fixed.relative < whole.fixed.relative / 2


def test_a_short_test_is_planned_without_long_replays(history, monkeypatch):
    replayed, replay = [], Past.history_gain

    def noted(past, days, *others):
        replayed.append(days)
        return replay(past, days, *others)

    monkeypatch.setattr(Past, "history_gain", noted)
    found = plan(history, "p50", effect=0.5)

    assert found.anytime.days < 1
    assert replayed == [history.longest_with_history / 8]
