"""Stretches of the past, replayed as if an experiment had begun then: who enters, and what they send.

A user enters at their first visit in the stretch. What no formula gives is measured on such replays: the
values of a per-user metric, and the variance that users' earlier events remove.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantab_platform.domain.history import GAP_US, HISTORY_DAYS, HISTORY_US
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.times import DAY_US, duration_us
from quantab_platform.stats.compare import compare_plainly
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce import cells
from quantab_platform.stats.reduce.arrays import ArmData, ArmHistory, ArrayReducer, per_user, subset
from quantab_platform.stats.reduce.cells import Dimensions
from quantab_platform.stats.reduce.protocol import Floats, Ints
from quantab_platform.stats.reduce.user_codes import Codes, mix

_NEVER = 2**62
# One for each weekday.
_MOST_STRETCHES = 7


class Visits(NamedTuple):
    """The moments at which users were seen, and so would have been exposed."""

    users: Codes
    times_us: Ints


class Reduction(NamedTuple):
    """A per-user metric, which has one value for everyone among the `visits`."""

    metric: Metric
    visits: Visits


@dataclass(frozen=True)
class Past:
    """A metric's recent events. Users are small integers from 0, and values are already capped."""

    users: Codes
    times_us: Ints
    values: Floats
    dimensions: Dimensions = field(default_factory=dict)
    per_user: Reduction | None = None

    @property
    def visits(self) -> Visits:
        return self.per_user.visits if self.per_user else Visits(self.users, self.times_us)

    @cached_property
    def size(self) -> int:
        return 1 + int(max(self.users.max(initial=-1), self.visits.users.max(initial=-1)))

    @cached_property
    def bounds_us(self) -> tuple[int, int]:
        """The first visit, and the last visit or event."""
        times = self.visits.times_us
        return (int(times.min()), int(self.times_us.max(initial=times.max()))) if len(times) else (0, 0)

    @property
    def days(self) -> float:
        return (self.bounds_us[1] - self.bounds_us[0]) / DAY_US

    @cached_property
    def whole(self) -> ArmData:
        """What an analysis would read of an experiment that ran all this time."""
        if self.per_user:
            return self.replay(*self.bounds_us)
        return ArmData(self.users, self.values, self.size, None, self.dimensions)

    def take(self, rows: NDArray[Any]) -> "Past":
        events = self.users[rows], self.times_us[rows], self.values[rows]
        return Past(*events, cells.take(self.dimensions, rows), self.per_user)

    def stretches(self, days: float) -> Iterator[tuple[int, int]]:
        """Give the first and last moments of stretches that long, spread evenly over the past."""
        first, last = self.bounds_us
        length = min(round(days * DAY_US), last - first)
        count = min(math.ceil((last - first) / length), _MOST_STRETCHES) if length else 1
        for offset in np.linspace(0, last - first - length, count).astype(np.int64).tolist():
            yield first + offset, first + offset + length

    def replay(self, first_us: int, last_us: int, *, with_history: bool = False) -> ArmData:
        """Give what an analysis would read of all the users who entered in this stretch."""
        visits, entry = self.visits, np.full(self.size, _NEVER)
        inside = np.flatnonzero((visits.times_us >= first_us) & (visits.times_us <= last_us))
        np.minimum.at(entry, visits.users[inside], visits.times_us[inside])
        entered = entry < _NEVER
        codes, size = entered.cumsum(dtype=np.int32) - np.int32(1), int(entered.sum())
        since, metric = self.times_us - entry[self.users], self.per_user.metric if self.per_user else None

        def events(chosen: NDArray[np.bool_]) -> tuple[Codes, Floats]:
            rows = np.flatnonzero(chosen)
            users, values = codes[self.users[rows]], self.values[rows]
            if metric is None:
                return users, values
            cap = math.inf if metric.cap is None else metric.cap
            return np.arange(size, dtype=np.int32), per_user(metric, users, values, size).clip(max=cap)

        counts = (since >= 0) & (self.times_us <= last_us)
        if metric and metric.window:
            counts &= since < duration_us(metric.window)
        data = ArmData(*events(counts), size)
        if not with_history:
            return data
        earlier = events((since < -GAP_US) & (since >= -HISTORY_US))
        return replace(data, history=ArmHistory(*earlier, (last_us - entry[entered]) / DAY_US))

    @property
    def longest_with_history(self) -> float:
        """The days of the longest replay that leaves its users a fair share of history."""
        return max(self.days / 2, self.days - HISTORY_DAYS)

    def history_gain(self, days: float, statistic: Statistic, options: Options) -> float:
        """Give the share of variance that an analysis of the latest `days` removes by users' history."""
        last = self.bounds_us[1]
        data = self.replay(last - round(days * DAY_US), last, with_history=True)
        coins = mix(np.arange(data.size, dtype=np.uint64))
        # One split in 200 is out of balance by chance, and its analysis then drops the history.
        for bit in (1, 2):
            treated = coins & np.uint64(bit) > 0
            halves = ArrayReducer(subset(data, ~treated), subset(data, treated))
            result = compare_plainly(halves, statistic, options)
            if not result.note("history-unbalanced"):
                break
        return float(result.method.parameters.get("variance_reduction", 0.0))
