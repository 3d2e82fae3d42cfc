import json
from datetime import timedelta

import numpy as np
import pytest
from scipy import stats

from quantab_platform.analysis.model import Analysis
from quantab_platform.domain.times import to_us
from quantab_platform.reporting.terminal.results import render_analysis
from quantab_platform.stats import sequential
from quantab_platform.stats.options import Options
from tests.support.data import START, add_events, add_exposures
from tests.support.monitored import on_sqlite
from tests.support.traffic import Traffic, first_times, microseconds

USERS, DAYS, SPREAD = 2000, 10, 400


@pytest.fixture
def run(platform, clock):
    """Ten days of one load a user, whose means differ by exactly `effect` ms. Gives the analysis."""

    def start(effect, entry_days=DAYS, **options):
        platform.metrics.add("load", unit="ms")
        platform.experiments.create("exp", ["control=50", "treatment=50"], metrics=["load:mean"], **options)
        users = np.arange(USERS)
        entries, loads = (to_us(START) + microseconds(days * users / USERS) for days in (entry_days, DAYS))
        values = stats.norm.ppf((users // 2 + 0.5) / (USERS / 2), 2000, SPREAD) + effect * (users % 2)
        add_exposures(platform.store, "exp", users, np.array(["control", "treatment"])[users % 2], entries)
        add_events(platform.store, "load", users, values, loads)
        clock.now = START + timedelta(days=DAYS)
        return platform.analyze("exp")

    return start


def text_of(analysis):
    return " ".join(render_analysis(analysis).split())


def power(effect, more_days):
    users = USERS * (1 + more_days / DAYS)
    critical = sequential.critical_value(Options(horizon="anytime"), users)
    return stats.norm.sf(critical - effect / (2 * SPREAD / np.sqrt(users)))


def test_the_days_left_give_the_change_seen_its_power(platform, run):
    analysis = run(40)
    [need] = analysis.outlook.needs

    assert power(40, need.seen_days) == pytest.approx(0.8, abs=0.03)
    assert (need.worth_finding, need.worth_finding_days) == (pytest.approx(100), 0)
    assert "already data enough" in text_of(analysis)
    assert Analysis.from_dict(json.loads(json.dumps(analysis.to_dict()))).outlook == analysis.outlook
    assert platform.analyze("exp", measures=["load:p50"]).outlook is None
    platform.experiments.stop("exp", "done")
    assert platform.analyze("exp").outlook is None


def test_a_guardrails_tolerance_is_the_change_worth_finding(platform, run):
    run(1)
    platform.guardrails.add("exp", "load:mean", "30ms")
    analysis = platform.analyze("exp")
    outlook = analysis.outlook

    assert (outlook.until, outlook.needs[0].seen_days) == ("visible", None)
    assert power(30, outlook.days) == pytest.approx(0.8, abs=0.03)
    assert f"About {outlook.days} more days" in text_of(analysis)


def test_a_population_that_has_all_entered_is_out_of_reach(platform, run):
    run(40, entry_days=1)
    platform.guardrails.add("exp", "load:mean", "30ms")
    analysis = platform.analyze("exp")

    assert (analysis.outlook.until, analysis.outlook.days) == ("out-of-reach", None)
    assert "Out of reach" in text_of(analysis)


def test_a_declared_end_sets_the_days_and_the_change_that_will_show(run):
    analysis = run(10, end=START + timedelta(days=4 * DAYS))
    textbook = (stats.norm.isf(0.025) + stats.norm.isf(0.2)) * 2 * SPREAD / np.sqrt(4 * USERS)

    assert (analysis.outlook.until, analysis.outlook.days) == ("end", 3 * DAYS)
    assert analysis.outlook.needs[0].detectable == pytest.approx(textbook, rel=0.04)
    assert "seen so far is too small" in text_of(analysis)


def test_a_clear_change_needs_no_more_days(run):
    assert run(200).outlook.to_dict() == {"until": "decided", "days": 0, "needs": []}


def test_an_experiment_without_data_has_no_estimate(platform):
    platform.experiments.create("exp", ["control=50", "treatment=50"], metrics=["load:mean"])
    assert platform.analyze("exp").outlook.to_dict() == {"until": "unknown", "days": None, "needs": []}


# Each has its kinds of users, the day on which four weeks are foreseen, and that of a ramp from 50%, if any.
COURSES = {
    "fixed": ([Traffic(10_000)], 7, 0),
    "fixed-late": ([Traffic(4000)], 21, 0),
    "leaving-slowly": ([Traffic(30_000, stay_days=20)], 7, 0),
    "passing-through": ([Traffic(10_000, stay_days=2)], 7, 0),
    "a-busy-few": ([Traffic(18_000, visits_a_day=0.05), Traffic(2000, visits_a_day=1.2)], 7, 0),
    "ramped": ([Traffic(6000)], 12, 5),
}


def foreseen_and_true(platform, clock, kinds, today, ramp_day, seed=1):
    rng = np.random.default_rng(seed)
    drawn = [kind.draw(28, rng) for kind in kinds]
    users = np.concatenate([own * len(kinds) + place for place, (own, _, _) in enumerate(drawn)])
    days, values = (np.concatenate([each[column] for each in drawn]) for column in (1, 2))
    covered, treated = rng.random((2, users.max() + 1)) < 0.5
    rows = covered[users] | (days >= ramp_day)
    users, days, values = users[rows], days[rows], np.log(values[rows])

    options = {"end": START + timedelta(days=28), "variance_reduction": False, "alpha": 0.001}
    coverage = 0.5 if ramp_day else 1
    platform.experiments.create("exp", ["a=1", "b=1"], metrics=["load:mean"], coverage=coverage, **options)
    entry = first_times(users, days, 0)
    entered, past = np.flatnonzero(entry < today), days < today
    variants = np.where(treated[entered], "b", "a")
    add_exposures(platform.store, "exp", entered, variants, to_us(START) + microseconds(entry[entered]))
    add_events(platform.store, "load", users[past], values[past], to_us(START) + microseconds(days[past]))
    if ramp_day:
        clock.now = START + timedelta(days=ramp_day)
        platform.experiments.ramp("exp", 1)
    clock.now = START + timedelta(days=today)
    [need] = platform.analyze("exp").outlook.needs

    # The standard error of a difference of two halves' means, from all four weeks' sums by user.
    error = 2 * np.linalg.norm(np.bincount(users, values - values.mean())) / len(values)
    return need.detectable, (stats.norm.isf(0.0005) + stats.norm.isf(0.2)) * error


@on_sqlite
@pytest.mark.parametrize("course", COURSES)
def test_the_change_foreseen_is_the_one_that_returning_users_then_show(platform, clock, course):
    foreseen, true = foreseen_and_true(platform, clock, *COURSES[course])
    # Four times the noisiest course's standard deviation over seeds, which is 2%.
    assert foreseen == pytest.approx(true, rel=0.08)
