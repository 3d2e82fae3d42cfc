"""The variance foreseen after a week is the one that a comparison finds after four."""

from datetime import timedelta

import numpy as np
import pytest

from quantab_platform import History, Sample, compare
from quantab_platform.domain.metric import Metric
from quantab_platform.stats.planning.growth import Ahead, Sampled, growth
from quantab_platform.stats.planning.replay import Past
from tests.support.traffic import Traffic, first_times, microseconds

MEASURES = {
    "median": {"statistic": "p50"},
    "history": {"with_history": True},
    "history-of-users-who-leave": {"with_history": True, "stay_days": 10},
    "share-of-users": {"statistic": "over8.8"},
    "conversion": {"per_user": "any"},
    "revenue": {"per_user": "sum"},
}


def foreseen_and_true(statistic="mean", per_user=None, with_history=False, stay_days=None, seed=1):
    rng = np.random.default_rng(seed)
    users, days, values = Traffic(40_000, stay_days=stay_days).draw(42, rng)
    days, values = days - 14, np.log(values)
    entry = first_times(users, days, 0)
    if per_user:
        bought = rng.random(len(users)) < 0.1
        users, days, values = users[bought], days[bought], values[bought]
    treated = rng.random(len(entry)) < 0.5

    def sample(members, until):
        rows, before = members[users] & (days >= 0) & (days < until), members[users] & (days < 0)
        if not per_user:
            history = History(users[before], values[before]) if with_history else None
            return Sample(users[rows], values[rows], history=history)
        sums = np.bincount(users[rows], values[rows], len(entry))[members]
        return Sample(np.flatnonzero(members), sums if per_user == "sum" else 1.0 * (sums > 0))

    def compared(until):
        result = compare(*(sample((entry < until) & (treated == arm), until) for arm in (0, 1)), statistic)
        level = result.control.estimate + result.treatment.estimate
        grows = per_user or statistic.startswith("over")
        return result, (result.difference.high - result.difference.low) / (level if grows else 1)

    (result, first), (_, last) = compared(7), compared(28)
    week, entered = (days >= 0) & (days < 7), np.array([np.sum(entry < 7), np.sum(entry < 28)])
    sampled = Sampled(Past(users[week], microseconds(days[week]), values[week]), entered[0])
    ahead = Ahead(np.array([1.0, 4.0]), entered / entered[0], history=2, steady_us=0)
    metric = Metric(name="own", base=per_user and "load", per_user=per_user)
    return np.sqrt(growth(sampled, metric, result, ahead).variance[1]), last / first


@pytest.mark.parametrize("measure", MEASURES)
def test_each_kind_of_statistic(measure):
    foreseen, true = foreseen_and_true(**MEASURES[measure])
    # Four times the noisiest case's standard deviation over seeds, which is just over 4%.
    assert foreseen == pytest.approx(true, rel=0.17)


@pytest.mark.parametrize(
    ("metric", "events_a_user"),
    [
        (Metric(name="once"), 1),
        (Metric(name="early", base="load", per_user="sum", window=timedelta(hours=1)), 3),
    ],
    ids=["one-event-each", "window"],
)
def test_only_new_users_count_where_a_return_adds_nothing(metric, events_a_user):
    rng, users = np.random.default_rng(2), np.arange(1000, dtype=np.int32).repeat(events_a_user)
    past = Past(users, microseconds(7 * rng.random(len(users))), rng.normal(5, 1, len(users)))
    result = compare(
        *(Sample(users[users % 2 == arm], past.values[users % 2 == arm]) for arm in (0, 1)), "mean"
    )
    ahead = Ahead(np.array([1.0, 4.0]), np.array([1.0, 1.25]), history=2, steady_us=0)

    found = growth(Sampled(past, 1000), metric, result, ahead)

    assert (found.variance.tolist(), found.events.tolist()) == ([1, 0.8], [1, 1.25])
