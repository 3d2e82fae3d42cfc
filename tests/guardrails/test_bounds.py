"""Guardrail states, with the cases that hide harm from a plain test."""

import json

import numpy as np
import pytest
from scipy import stats

from quantab_platform.domain.codec import encode
from quantab_platform.errors import InputError
from quantab_platform.guardrails.bounds import judge
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.arrays import ArrayReducer
from quantab_platform.stats.sample import Sample
from quantab_platform.stats.scenario import Scenario


def look(samples, statistic="p90", cap=None, tolerance=0.05, relative=True, better="lower"):
    reducer = ArrayReducer.from_samples(*samples, cap=cap)
    judgement = judge(
        reducer,
        statistic,
        Options(cap=cap, horizon="anytime"),
        better=better,
        tolerance=tolerance,
        relative=relative,
    )
    assert json.loads(json.dumps(encode(judgement), allow_nan=False))["state"] == judgement.state
    return judgement


def timeouts(shares, users=3000):
    rng = np.random.default_rng(1)
    return [
        Sample(sample.users, np.where(rng.random(len(sample)) < share, 30_000, sample.values))
        for sample, share in zip(Scenario(users=users).draw(rng), shares, strict=True)
    ]


def with_bot(sample, values):
    return Sample(np.r_[sample.users, [-1] * len(values)], np.r_[sample.values, values])


@pytest.mark.parametrize("statistic", ["p50", "p90", "mean", "over3000"])
@pytest.mark.parametrize(
    ("effect", "lower_is_better", "higher_is_better"),
    [(0.25, "breached", "safe"), (-0.25, "safe", "breached")],
)
def test_harm_is_in_the_bad_direction(statistic, effect, lower_is_better, higher_is_better):
    samples = Scenario(effect=effect).draw(1)
    lower, higher = look(samples, statistic), look(samples, statistic, better="higher")
    assert (lower.state, higher.state) == (lower_is_better, higher_is_better)
    assert lower.harm == lower.result.relative
    assert (higher.harm.low, higher.harm.high) == (-lower.harm.high, -lower.harm.low)
    assert lower.result.method.horizon == "anytime"


def test_states_follow_the_bounds_of_an_absolute_tolerance():
    samples = Scenario(shift=800).draw(1)
    harm = look(samples, relative=False).harm
    tolerances = (harm.low - 1, harm.low + 1, harm.high - 1, harm.high + 1)
    states = [look(samples, tolerance=tolerance, relative=False).state for tolerance in tolerances]
    assert states == ["breached", "watching", "watching", "safe"]
    assert look(Scenario(users=8).draw(1)).state == "insufficient-data"


def test_the_detectable_harm_breaches_about_half_the_time():
    rng = np.random.default_rng(1)
    detectable = np.mean([look(Scenario(users=1500).draw(rng), "p50").detectable for _ in range(10)])
    states = [look(Scenario(users=1500, effect=detectable).draw(rng), "p50").state for _ in range(100)]
    assert 30 <= states.count("breached") <= 70


@pytest.mark.parametrize("cap", [None, 30_000])
@pytest.mark.parametrize(
    ("shares", "state"),
    [((0.04, 0.21), "breached"), ((0.04, 0.04), "insufficient-data"), ((0.21, 0.04), "insufficient-data")],
)
def test_a_shared_timeout_is_never_safe_and_breaches_if_it_grew(shares, state, cap):
    assert look(timeouts(shares), "p99", cap).state == state


@pytest.mark.parametrize("statistic", ["p50", "p90", "p99", "mean", "over3000"])
@pytest.mark.parametrize("control_share", [0, 0.04])
def test_an_arm_of_timeouts_breaches(statistic, control_share):
    assert look(timeouts((control_share, 1), users=1000), statistic).state == "breached"


@pytest.mark.parametrize(("statistic", "better", "value"), [("p99", "lower", 30_000), ("p1", "higher", 0)])
def test_a_canary_too_small_for_its_quantile_breaches_only_on_gross_harm(statistic, better, value):
    control, canary = Scenario(treatment_users=40).draw(1)
    assert look((control, canary), statistic, better=better).state == "insufficient-data"
    judgement = look((control, Sample(canary.users, np.full(len(canary), value))), statistic, better=better)
    assert (judgement.state, judgement.result.difference) == ("breached", None)
    assert "100% of treatment's events" in judgement.result.reason


def test_a_cap_just_above_controls_quantile_does_not_hide_harm():
    samples = Scenario(effect=0.5).draw(1)
    judgement = look(samples, cap=1.02 * np.quantile(samples[0].values, 0.9))
    assert judgement.harm.high < 0.1
    assert judgement.state == "breached"
    assert judgement.result.mass_point.difference.low > 0.1


def test_a_rise_from_zero_breaches_a_relative_tolerance():
    samples = [Sample(s.users, np.maximum(s.values - 2500, 0)) for s in Scenario(effect=0.6).draw(1)]
    judgement = look(samples, "p70")
    assert (judgement.result.control.estimate, judgement.state, judgement.relative) == (0, "breached", False)


@pytest.mark.parametrize("statistic", ["p50", "p90", "mean"])
def test_a_bot_does_not_hide_harm(statistic):
    control, treatment = Scenario(effect=0.2).draw(1)
    judgement = look((control, with_bot(treatment, np.linspace(100, 200, 9000))), statistic)
    assert judgement.state == "breached"
    assert 45 < judgement.result.method.parameters["events_per_user_cap"] < 70
    assert judgement.result.notes[-1].code == "activity-capped"


def test_a_bot_that_owns_the_tail_does_not_hide_harm():
    control, treatment = Scenario(users=300, effect=2).draw(1)
    assert look((with_bot(control, np.linspace(5e4, 6e4, 900)), treatment)).state == "breached"


def test_a_slow_bot_is_not_harm():
    control, treatment = Scenario().draw(1)
    judgement = look((control, with_bot(treatment, np.linspace(8000, 9000, 2000))))
    assert judgement.state != "breached"
    assert judgement.harm.contains(0)
    assert judgement.result.method.parameters["users_capped"] == 1


def test_harm_exactly_at_the_tolerance_is_seldom_decided_either_way():
    """Users enter and return over twelve looks."""
    rng, runs, seen = np.random.default_rng(3), 100, []
    for _ in range(runs):
        samples = Scenario(users=800, effect=0.05).draw(rng)
        entry = rng.random(1600)
        times = [rng.uniform(entry[sample.users], 1) for sample in samples]
        looks = (
            [Sample(s.users[t <= now], s.values[t <= now]) for s, t in zip(samples, times, strict=True)]
            for now in np.linspace(0.2, 1, 12)
        )
        seen += {look(so_far, "p50").state for so_far in looks}
    assert seen.count("watching") == runs
    assert max(seen.count("breached"), seen.count("safe")) <= stats.binom.isf(0.05, runs, 0.05)


@pytest.mark.parametrize("bad", [{"tolerance": -1}, {"tolerance": float("nan")}, {"better": "faster"}])
def test_a_meaningless_guardrail_is_refused(bad):
    with pytest.raises(InputError):
        look(Scenario(users=20).draw(1), **bad)
