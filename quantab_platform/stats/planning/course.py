"""The course that a test would take on traffic like the past's: its users, events and error, day by day."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from quantab_platform.domain.history import HISTORY_DAYS
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.times import DAY_US
from quantab_platform.stats import activity, mix
from quantab_platform.stats.options import FAILED, Options
from quantab_platform.stats.planning.accrual import Accrual, accrue, after
from quantab_platform.stats.planning.replay import Past
from quantab_platform.stats.reduce import cells
from quantab_platform.stats.reduce.arrays import ArmData, Undivided
from quantab_platform.stats.reduce.estimates import numpy_quantiles
from quantab_platform.stats.reduce.protocol import Floats, Ints, counted
from quantab_platform.stats.reduce.user_codes import Codes
from quantab_platform.stats.results import Insufficient, Note
from quantab_platform.stats.ties import FEWEST_USERS, find_ties, is_mass_point

T = TypeVar("T")

LONGEST_DAYS = 365
SHORTEST_HISTORY_DAYS = 1 / 24
_SLICES = (4, 92)
_ALL_BUT_EVERYONE = 0.99
# The lengths of replays, as fractions of the longest. What they measure is interpolated between them.
_LENGTHS = np.array([1 / 28, 1 / 14, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1])
_LENGTHS_WITH_HISTORY = np.array([0, 1 / 8, 1 / 4, 1 / 2, 1])


@dataclass(frozen=True)
class Course:
    """A test of all the traffic, after each of some numbers of days.

    `error` is the standard error of the statistic over all its users, or NaN where it cannot show a change.
    `gain` is the share of that error's square which an analysis removes.
    """

    users: Floats
    events: Floats
    baseline: Floats
    error: Floats
    gain: Floats


@dataclass(frozen=True)
class Scores:
    """A statistic as a mean over events: its error is `slope` times that of the mean of `values`.

    A `share` is of users or events, and lies from 0 to 1.
    """

    baseline: float
    values: Floats
    slope: float = 1.0
    share: bool = False
    parameters: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()


def forecast(past: Past, statistic: Statistic, options: Options) -> "Forecast | Insufficient":
    """Learn from the past, unless its values cannot show a change in this statistic."""
    data = past.whole
    kept, limited = (None, {}) if past.per_user else _kept(data, statistic, options)
    scores = _score(data, kept, statistic, options)
    if isinstance(scores, Insufficient):
        return scores
    scores = replace(scores, parameters={**limited, **scores.parameters})
    if past.per_user:
        return _PerUser(past, statistic, options, scores, past.per_user.metric)
    return _PerEvent(past, statistic, options, scores, kept)


@dataclass(frozen=True)
class Forecast(ABC):
    """What the past says of tests of any length. `scores` are those of the whole past."""

    past: Past
    statistic: Statistic
    options: Options
    scores: Scores
    _measured: dict[tuple[str, float], Any] = field(default_factory=dict, init=False)

    @abstractmethod
    def course(self, days: Floats, arm_users: float = math.inf) -> Course:
        """Follow a test through `days`. Its smaller arm ends with `arm_users`, if that is known."""

    @property
    def paced(self) -> bool:
        """Whether the past is long enough to show how fast users arrive."""
        return self.past.days >= SHORTEST_HISTORY_DAYS

    @property
    def _slices(self) -> int:
        return int(np.clip(round(self.past.days), *_SLICES)) if self.paced else 1

    def _accrue(self, users: Codes, times_us: Ints, scores: Floats) -> Accrual:
        count, span = self._slices, max(self.past.days, SHORTEST_HISTORY_DAYS)
        slices = ((times_us - self.past.bounds_us[0]) * (count / span / DAY_US)).astype(np.int32)
        horizon = math.ceil((LONGEST_DAYS + HISTORY_DAYS) * count / span) if self.paced else 1
        return accrue(users, slices.clip(0, count - 1), scores, count, max(horizon, count))

    def _at(self, totals: Floats, days: Floats | float) -> Floats:
        return after(totals, days * self._slices / self.past.days if self.paced else np.ones_like(days))

    def _once(self, measure: Callable[[float], T], at: float) -> T:
        if (key := (measure.__name__, at)) not in self._measured:
            self._measured[key] = measure(at)
        return cast(T, self._measured[key])

    def _between(self, measure: Callable[[float], float], lengths: Floats, wanted: Floats) -> Floats:
        """Interpolate between replays of these lengths. They are dear, so only those next to one are made."""
        near = _around(lengths, wanted)
        return np.asarray(np.interp(wanted, near, [self._once(measure, each) for each in near]))

    def _replayed_gain(self, part: float) -> float:
        days = part * self.past.longest_with_history
        return days and self.past.history_gain(days, self.statistic, self.options)

    def _history_gain(self, days: Floats, accrual: Accrual) -> Floats:
        """Give the gain that replays measured. Beyond them it may fade as users leave, and never grows."""
        if not (self.options.variance_reduction and self.paced) or self.statistic.kind == "over":
            return np.zeros(len(days))
        longest, a_day = self.past.longest_with_history, self._slices / self.past.days

        def explained(length: Floats | float) -> Floats:
            # The square of a user's correlation between a test and the time before it, up to a factor.
            shared = accrual.shared(HISTORY_DAYS * a_day, length * a_day)
            return np.asarray(shared**2 / self._at(accrual.squares, length).clip(min=1e-300))

        fade = explained(np.maximum(days, longest)) / (float(explained(longest)) or math.inf)
        measured = self._between(self._replayed_gain, _LENGTHS_WITH_HISTORY, days / longest)
        return np.asarray(measured * np.where(days > longest, fade.clip(max=1), 1))


@dataclass(frozen=True)
class _PerEvent(Forecast):
    """A statistic of events. `kept` marks those that are left, if very active users were capped."""

    kept: NDArray[np.bool_] | None

    def course(self, days: Floats, arm_users: float = math.inf) -> Course:
        accrual = self._accrual
        users, events, squares = (
            self._at(each, days) for each in (accrual.users, accrual.events, accrual.squares)
        )
        baseline = np.full(len(days), self.scores.baseline)
        if self.statistic.kind == "over":
            # The longer a test runs, the more of its users have passed the threshold at some time.
            baseline = np.minimum(self._at(accrual.scoring_users, days) / users, 1)
        error = self.scores.slope * np.sqrt(squares * self._looser_cap(days)) / events
        alike = self._once(self._like_for_like, arm_users)
        if alike is None:
            # An analysis within dimensions makes no use of history.
            gain = np.zeros(len(days)) if self.options.within else self._history_gain(days, accrual)
            return Course(users, events, baseline, error, gain)
        return Course(users, events, baseline, error, 1 - self._at(alike.squares, days) / squares)

    @cached_property
    def _events(self) -> Past:
        return self.past if self.kept is None else self.past.take(self.kept)

    @cached_property
    def _values(self) -> Floats:
        return self.scores.values if self.kept is None else self.scores.values[self.kept]

    @cached_property
    def _accrual(self) -> Accrual:
        return self._accrue(self._events.users, self._events.times_us, self._values)

    def _looser_cap(self, days: Floats) -> Floats | float:
        """Give the factor by which the variance differs when a shorter test sets its own cap on users."""
        if self.kept is None or not self.paced:
            return 1.0
        return self._between(self._cap_factor, _LENGTHS, days / self.past.days)

    def _cap_factor(self, part: float) -> float:
        if part == 1:
            return 1.0
        assert self.kept is not None
        past, sums = self.past, np.zeros((2, 2))
        for first, last in past.stretches(part * past.days):
            rows = np.flatnonzero((past.times_us >= first) & (past.times_us <= last))
            data, scores = ArmData(past.users[rows], past.values[rows], past.size), self.scores.values[rows]
            own, _ = _kept(data, self.statistic, self.options)
            for totals, kept in zip(
                sums, (slice(None) if own is None else own, self.kept[rows]), strict=True
            ):
                users = data.users[kept]
                totals += np.square(np.bincount(users, scores[kept])).sum(), len(users)
        (squares, events), (assumed_squares, assumed_events) = sums.tolist()
        return float(squares / assumed_squares * (assumed_events / events) ** 2) if sums.all() else 1.0

    def _like_for_like(self, arm_users: float) -> Accrual | None:
        """Follow the scores less their cells' means. Cells too small for an arm of that size are merged."""
        columns = [column for name, column in self._events.dimensions.items() if name in self.options.within]
        if not columns:
            return None
        _, (placed, _) = cells.place((columns, [column.take(np.arange(0)) for column in columns]))
        counts = np.bincount(self._events.users).astype(np.float64)
        users, (events, squares, cubes) = np.count_nonzero(counts), (np.sum(counts**k) for k in (1, 2, 3))
        part = min(arm_users / users, 0.5)
        alone = part * placed.events >= mix.USERS_IN_A_CELL * squares / events
        alone[-1] = False
        groups = np.where(alone, alone.cumsum(), 0)[placed.places]
        sizes = np.bincount(groups)
        if np.count_nonzero(sizes) < 2:
            return None
        means = np.bincount(groups, self._values) / np.maximum(sizes, 1)
        # The analysis widens its errors for the means that it fits, the more so the smaller the test.
        hidden = min(groups.max() * cubes / squares / (2 * part * events), 0.5)
        alike = (self._values - means[groups]) / math.sqrt(1 - hidden)
        return self._accrue(self._events.users, self._events.times_us, alike)


@dataclass(frozen=True)
class _PerUser(Forecast):
    """A statistic of one value for each user who enters. Those values change with the test's length."""

    metric: Metric

    def course(self, days: Floats, arm_users: float = math.inf) -> Course:
        span, users = self.past.days, self._at(self._entries, days)
        # The shortest replay is at most a day, however long the history.
        usual = np.append(min(span * _LENGTHS[0], 1), span * _LENGTHS[1:])
        lengths = np.unique(days.clip(max=span)) if len(days) <= len(usual) else _around(usual, days)
        replayed = np.array([self._once(self._measure, length) for length in lengths]).T
        found = np.stack([np.interp(days, lengths, each) for each in replayed])
        if self.statistic.kind == "mean" and not (self.metric.window or self.metric.cap):
            # Beyond the replays, users go on adding to their values for as long as they return.
            start, later = self._growth(np.array([span])), self._growth(days.clip(min=span))
            found *= later / start if start.all() else 1
        baseline, spread = found
        return Course(users, users, baseline, spread / np.sqrt(users), self._history_gain(days, self._totals))

    @cached_property
    def _entries(self) -> Floats:
        users, times_us = self.past.visits
        return self._accrue(users, times_us, np.zeros(len(users))).users

    @cached_property
    def _totals(self) -> Accrual:
        past = self.past
        sizes = past.values if self.metric.per_user == "sum" else np.ones(len(past.values))
        return self._accrue(past.users, past.times_us, sizes)

    def _growth(self, days: Floats) -> Floats:
        """Give numbers that grow with a test's length as the mean of users' values and their spread do."""
        users, totals = self._at(self._entries, days), self._totals
        if self.metric.per_user == "any":
            mean = (self._at(totals.users, days) / users).clip(max=_ALL_BUT_EVERYONE)
            return np.stack([mean, np.sqrt(mean * (1 - mean))])
        size = self.past.values.mean() if self.metric.per_user == "sum" else 1
        mean, square = size * self._at(totals.events, days) / users, self._at(totals.squares, days) / users
        return np.stack([mean, np.sqrt(np.maximum(square - mean**2, (1 - _ALL_BUT_EVERYONE) * square))])

    def _measure(self, days: float) -> tuple[float, float]:
        """Give the statistic in tests of this length, and its error with one user."""
        values = np.concatenate([self.past.replay(*stretch).values for stretch in self.past.stretches(days)])
        data = ArmData(np.arange(len(values), dtype=np.int32), values, len(values))
        scores = _score(data, None, self.statistic, self.options) if len(values) else None
        if not isinstance(scores, Scores):
            return self.scores.baseline, math.nan
        return scores.baseline, scores.slope * float(scores.values.std())


def _around(lengths: Floats, wanted: Floats) -> Floats:
    """Give those of some rising lengths that it takes to interpolate at the ones wanted."""
    first = max(int(lengths.searchsorted(wanted.min(), "right")) - 1, 0)
    return lengths[first : lengths.searchsorted(wanted.max()) + 1]


def _kept(
    data: ArmData, statistic: Statistic, options: Options
) -> tuple[NDArray[np.bool_] | None, dict[str, int]]:
    """Mark the events that an analysis would keep, if it capped any user, and give its record of that."""
    whole = Undivided(data)
    limited = activity.limited(whole, statistic, options)
    return whole.columns.kept(limited.limit) if limited.limit else None, limited.parameters


def _score(
    data: ArmData, kept: NDArray[np.bool_] | None, statistic: Statistic, options: Options
) -> Scores | Insufficient:
    """Score every event, about the statistic of those that are kept."""
    used = data if kept is None else ArmData(data.users[kept], data.values[kept], data.size)
    if statistic.kind == "quantile":
        return _score_quantile(data.values, used, statistic, options)
    values = used.values
    if statistic.kind == "mean":
        if options.failed and (values == options.failed).any():
            return Insufficient(
                "A mean needs a size for each failure. Give the metric a --cap to count them as."
            )
        if values.min() == values.max():
            return Insufficient(f"Every event has the value {values[0]:g}, so its noise cannot be measured.")
        is_rate = options.hit_value == 1 and bool(((values == 0) | (values == 1)).all())
        return Scores(float(values.mean()), data.values - values.mean(), share=is_rate)
    over = values > statistic.parameter
    affected, everyone = (np.count_nonzero(np.bincount(codes)) for codes in (used.users[over], used.users))
    if min(affected, everyone - affected) < FEWEST_USERS:
        return Insufficient(
            f"{affected:,} of the history's {everyone:,} users passed {statistic.parameter:g}, and planning "
            f"needs {FEWEST_USERS} on each side. Choose another threshold."
        )
    return Scores(affected / everyone, over.astype(np.float64), share=True)


def _score_quantile(
    values: Floats, used: ArmData, statistic: Statistic, options: Options
) -> Scores | Insufficient:
    level, reducer = statistic.parameter, Undivided(used)
    ties, baseline = find_ties(reducer, level, options), float(numpy_quantiles(reducer, [level])[0][0])
    # An error in the density is squared in the plan, so its band is wider than a test's own would be.
    tail = min(level, 1 - level)
    reach = tail * min(0.9, max(0.1, (len(used.values) * tail) ** -0.2))
    low, centre, high = reducer.pooled_quantiles([level - reach, level, level + reach], ties.step).tolist()
    if options.failed and high - low > FAILED / 2:
        return Insufficient(f"So many events failed that {statistic} is at or next to a failure.")
    notes: tuple[Note, ...] = ()
    if is_mass_point(reducer, ties, baseline, level, options):
        shared = f"{statistic} is {baseline:g}, a value that many events share (a timeout, a cap or zero)"
        if np.mean(ties.same(used.values, baseline)) >= reach / 2:
            return Insufficient(
                f"{shared}, so it cannot show a change. Plan for another percentile, or for a share of users."
            )
        notes = (Note("mass-point", f"{shared}. The plan holds only if the variant moves that value too."),)
    below = counted(values, centre, ties.step) - counted(used.values, centre, ties.step).mean()
    return Scores(baseline, below, (high - low) / (2 * reach), parameters=ties.parameters, notes=notes)
