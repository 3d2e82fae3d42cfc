"""Cells that look at each simulated experiment again and again.

Running the real test at each of 1,000 looks would take hours. So two cheaper statistics rule out the looks
at which it is far from firing, and the real test decides the rest. A test checks their margins.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from quantab_platform.domain.statistic import Statistic
from quantab_platform.guardrails.bounds import judge
from quantab_platform.stats import sequential
from quantab_platform.stats.aa.check import score_p_value
from quantab_platform.stats.compare import compare_reduced
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.arrays import ArmData, ArmHistory, ArrayReducer
from quantab_platform.stats.scenario import Scenario
from tests.calibration.study import Cell, Limits
from tests.support.traffic import Traffic

DAYS = 28
# Covers the one event at the quantile, and the interpolation in a guardrail's bound.
SLACK = 0.15
ANYTIME = Options(horizon="anytime")
PASSING, LOYAL = Traffic(users=1000, visits_a_day=0.6, stay_days=5), Traffic(users=1000, visits_a_day=0.6)


@dataclass(frozen=True)
class Stream:
    """One experiment's events in order of time, with treatment slower by exactly `harm`."""

    users: np.ndarray
    times: np.ndarray
    values: np.ndarray
    treated: np.ndarray
    harm: float

    @classmethod
    def draw(cls, traffic, rng, harm=0.0, ramp=False):
        users, times, values = traffic.draw(DAYS, rng)
        bucket, coin = rng.random((2, users.max() + 1))[:, users]
        coverage = np.array([0.02, 0.1, 0.5, 1])[(times * 4 / DAYS).astype(int)] if ramp else 1
        rows = np.flatnonzero(bucket < coverage)
        rows = rows[np.argsort(times[rows])]
        return cls(users[rows], times[rows], values[rows], coin[rows] < 0.5, harm)

    def looks(self, count):
        """The number of events by each of `count` evenly spaced looks."""
        return self.times.searchsorted(np.arange(1, count + 1) * DAYS / count)

    def reducer(self, events):
        users, values, treated = self.users[:events], self.values[:events], self.treated[:events]
        size = self.users.max() + 1
        slower = ArmData(users[treated], values[treated] * (1 + self.harm), size)
        return ArrayReducer(ArmData(users[~treated], values[~treated], size), slower)

    def running_z(self, statistic, looks):
        """The running z at each look, and how far from it the real test's can be."""
        first = self._so_far(np.ones(len(self.users))) == 1
        weights = np.ones(len(first))
        if statistic.kind == "quantile":
            level = statistic.parameter
            scores = level - (self.values <= Scenario().quantiles(level)[0])
        elif statistic.kind == "mean":
            scores = self.values - 1400 * np.exp((0.55**2 + 0.45**2) / 2)
        else:
            over = self.values > statistic.parameter
            scores, weights = 1.0 * (over & (self._so_far(over) == 1)), first

        def by_look(terms):
            return [np.append(0, (terms * arm).cumsum())[looks] for arm in (~self.treated, self.treated)]

        sums, sizes = by_look(scores), np.maximum(by_look(weights), 1)
        squares = by_look(scores * (2 * self._so_far(scores) - scores))
        if statistic.kind == "over":
            squares = [hits * (1 - hits / size) for hits, size in zip(sums, sizes, strict=True)]
        error = np.sqrt(np.maximum(squares[0] / sizes[0] ** 2 + squares[1] / sizes[1] ** 2, 1e-300))
        # Moving from the true quantile to the sample's changes z by about the fourth root of 1/users.
        return (sums[1] / sizes[1] - sums[0] / sizes[0]) / error, 4.5 / np.maximum(
            sum(by_look(first)), 1
        ) ** 0.25

    def score_z(self, level, events):
        """cluster-score's z without the corrections, which only ever shrink it."""
        users, values, treated = self.users[:events], self.values[:events], self.treated[:events]
        rank = math.ceil(level * events) - 1
        residuals = np.bincount(2 * users + treated, level - (values <= np.partition(values, rank)[rank]))
        arms = [
            residuals[arm::2] / max(size, 1)
            for arm, size in enumerate((events - treated.sum(), treated.sum()))
        ]
        return (arms[1].sum() - arms[0].sum()) / math.sqrt(arms[0] @ arms[0] + arms[1] @ arms[1] or 1)

    def _so_far(self, terms):
        """Each event's term plus those of its user's earlier events."""
        order = np.argsort(self.users.astype(np.uint16), kind="stable")
        running, totals = np.empty(len(order)), np.bincount(self.users, terms)
        running[order] = terms[order].cumsum()
        return running - (totals.cumsum() - totals)[self.users]


def fires(stream, statistic, options, events):
    reducer = stream.reducer(events)
    if min(arm.users for arm in reducer.activity()) < 2:
        return False
    if stream.harm:
        return judge(reducer, statistic, options, tolerance=stream.harm, relative=True).state == "breached"
    if statistic.kind == "quantile":
        return score_p_value(reducer, statistic, options) < options.alpha
    return compare_reduced(reducer, statistic, options).significant


def close_looks(stream, statistic, options, count):
    """Yield the number of events at each look where the test could fire."""
    looks = stream.looks(count)
    z, margin = stream.running_z(statistic, looks)
    towards, sides = (
        (np.positive, replace(options, alternative="greater")) if stream.harm else (np.abs, options)
    )
    for look in np.flatnonzero((towards(z) + margin > 1.6) & (looks > 0)):
        critical = sequential.critical_value(sides, looks[look])
        if towards(z[look]) + margin[look] > critical and (
            statistic.kind != "quantile"
            or towards(stream.score_z(statistic.parameter, looks[look])) + SLACK > critical
        ):
            yield looks[look]


def false_alarms(draw, statistic, options, counts, rng):
    stream, parsed, fired = draw(rng), Statistic.parse(statistic), False
    for count in counts:
        # The 100 looks are among the 1,000, so an alarm at one of them is an alarm in both.
        looks = close_looks(stream, parsed, options, count)
        fired = fired or any(fires(stream, parsed, options, events) for events in looks)
        yield statistic, f"{count:,} looks", fired


def false_alarms_with_history(rng):
    """Users enter at their first event after two weeks of history. The real test runs at every look."""
    users, times, values = replace(LOYAL, users=600).draw(14 + DAYS, rng)
    entries = np.full(600, np.inf)
    np.minimum.at(entries, users[times >= 14], times[times >= 14])
    treated, past = rng.random(600) < 0.5, (times < entries[users]) & (times >= entries[users] - 14)

    def arm(chosen, now):
        codes, inside = chosen.cumsum(dtype=np.int32) - 1, chosen[users]
        before, since = inside & past, inside & (times >= 14) & (times < now)
        history = ArmHistory(codes[users[before]], values[before], now - entries[chosen])
        return ArmData(codes[users[since]], values[since], int(chosen.sum()), history)

    def fires_at(now):
        reducer = ArrayReducer(*(arm(side & (entries < now), now) for side in (~treated, treated)))
        return score_p_value(reducer, Statistic.parse("p75"), ANYTIME) < ANYTIME.alpha

    yield "p75", "14 looks", any(map(fires_at, 14 + np.arange(2, DAYS + 1, 2)))


DRAWS = {
    "users who come and go": partial(Stream.draw, PASSING),
    "a fixed population": partial(Stream.draw, LOYAL),
    "a guardrail, with harm exactly at its 5% tolerance": partial(Stream.draw, PASSING, harm=0.05),
    "coverage rising from 2% to 100%": partial(Stream.draw, replace(PASSING, users=2500), ramp=True),
}


def cells():
    table, limits = (
        "False alarms over many looks",
        {f"{n:,} looks": Limits(high=0.05) for n in (14, 100, 1000)},
    )
    for (name, draw), statistic in zip(DRAWS.items(), ("p90", "p50", "p90", "p75"), strict=True):
        yield Cell(table, name, partial(false_alarms, draw, statistic, ANYTIME, (100, 1000)), limits)
    loyal = DRAWS["a fixed population"]
    for name, statistic in (
        ("a fixed population, mean", "mean"),
        ("a fixed population, share of users", "over3000"),
    ):
        yield Cell(table, name, partial(false_alarms, loyal, statistic, ANYTIME, [100]), limits)
    yield Cell(table, "a fixed population with history", false_alarms_with_history, limits)
    trial = partial(false_alarms, DRAWS["users who come and go"], "p90", Options(), [100])
    yield Cell(table, "for contrast, the fixed-horizon test repeated", trial, {"100 looks": Limits(low=0.2)})
