"""How a running test's variance will fall, learnt from how a sample of its users has returned so far.

A user's events are alike, so the variance has a part for each event and one for each pair of a user's events.
The first always falls as events come. The second falls only as users leave and others take their place.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from quantab_platform.domain.metric import Metric
from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats.planning.accrual import accrue, after, bending_fade
from quantab_platform.stats.planning.replay import Past
from quantab_platform.stats.reduce.arm_columns import ArmColumns
from quantab_platform.stats.reduce.passes import dot
from quantab_platform.stats.reduce.protocol import Floats
from quantab_platform.stats.results import Result

_SLICES = 8
_FEWEST_REPEATS = 0.05


class Sampled(NamedTuple):
    """The events of some of a test's users. They are so many `users`, counting those who have none."""

    past: Past
    users: float


@dataclass(frozen=True)
class Ahead:
    """How many times the present `events` and `users` there will be on each of some days, from today.

    Traffic has been as it will be since `steady_us`. It brings `history` times the present events in the days
    that variance reduction looks back.
    """

    events: Floats
    users: Floats
    history: float
    steady_us: int


class Growth(NamedTuple):
    """A result's `variance` and its `events` on each of those days, as multiples of the present ones.

    If the statistic grows with the test's length, the variance is that of its relative change.
    """

    variance: Floats
    events: Floats


def growth(sample: Sampled, metric: Metric, result: Result, ahead: Ahead) -> Growth:
    """Foresee by how users have returned. Where that cannot matter, or does not show, only new ones count."""
    statistic = Statistic.parse(result.statistic)
    if _grows_by_returns(sample, metric, statistic):
        variance = _variance(sample, metric, statistic, result.method.parameters, ahead)
        if variance is not None and variance[0] > 0:
            # A share's variance vanishes as it nears 100%, but so does the room for a change.
            left = np.maximum(variance / variance[0], 1 / ahead.events)
            return Growth(left, ahead.users if metric.per_user else ahead.events)
    return Growth(1 / ahead.users, ahead.users)


def _grows_by_returns(sample: Sampled, metric: Metric, statistic: Statistic) -> bool:
    if metric.window or (metric.per_user and (statistic.kind != "mean" or metric.cap)):
        return False
    measured = np.count_nonzero(np.bincount(sample.past.users))
    repeats = len(sample.past.users) - measured
    # With far fewer repeats than chance would give, the event is one that comes once to a user.
    return bool(repeats > measured**2 / (2 * sample.users) * _FEWEST_REPEATS)


def _variance(
    sample: Sampled, metric: Metric, statistic: Statistic, parameters: Mapping[str, Any], ahead: Ahead
) -> Floats | None:
    """Give the variance on each day ahead, up to a factor."""
    past = sample.past
    if limit := parameters.get("events_per_user_cap"):
        past = past.take(ArmColumns(past.users, past.times_us.astype(np.float64), past.size).kept(limit))
    scores, steady = _scores(past.values, metric, statistic), past.times_us >= ahead.steady_us
    if not scores[steady].any():
        return None
    # Slices with equal numbers of events are blind to daily cycles and to pauses.
    times_us = past.times_us[steady]
    edges_us = np.sort(times_us)[(len(times_us) - 1) * np.arange(1, _SLICES) // _SLICES]
    slices = edges_us.searchsorted(times_us).astype(np.int32)
    # After a ramp, the test goes on like a steady one that has as many events.
    ages, before = (_SLICES / steady.mean() * each for each in (ahead.events, ahead.history))
    horizon = math.ceil(ages.max() + before)
    accrual = accrue(past.users[steady], slices, scores[steady], _SLICES, horizon, bending_fade)

    def grown(present: float, totals: Floats) -> Floats:
        then = after(totals, ages)
        return np.asarray(present + then - then[0])

    sums, counts = np.bincount(past.users, scores), np.bincount(past.users)
    squares = grown(dot(sums, sums), accrual.squares)
    measured = grown(float(np.count_nonzero(counts)), accrual.users)
    if statistic.kind == "over" or metric.per_user == "any":
        users = sample.users * ahead.users if metric.per_user else measured
        return 1 / grown(float(np.count_nonzero(sums)), accrual.scoring_users) - 1 / users
    if metric.per_user:
        total = float(sums.sum())
        return squares / (total * ahead.events) ** 2 - 1 / (sample.users * ahead.users) if total else None
    gain, shared = parameters.get("variance_reduction"), accrual.shared(before, ages)
    pairs, covariance = dot(counts, counts - 1), squares - dot(scores, scores) * ahead.events
    if gain and pairs and shared[0] > 0 and covariance.min() > 0:
        # History explains what it shares with the test. That includes the event with which a user enters.
        explained = shared**2 * (1 + measured / (pairs * covariance / covariance[0]))
        squares = squares - gain * squares[0] * explained / explained[0]
    return squares / ahead.events**2


def _scores(values: Floats, metric: Metric, statistic: Statistic) -> Floats:
    """Give what each event adds to its user's part in the statistic."""
    if metric.per_user:
        return values if metric.per_user == "sum" else np.ones(len(values))
    if statistic.kind == "over":
        return (values > statistic.parameter).astype(np.float64)
    if statistic.kind == "quantile":
        values = (values <= np.quantile(values, statistic.parameter, method="lower")).astype(np.float64)
    return np.asarray(values - values.mean())
