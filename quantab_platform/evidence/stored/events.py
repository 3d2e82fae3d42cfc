"""One metric's joined events in memory: their counts, their reducers, and their parts by time or segment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import DAY_US
from quantab_platform.evidence.protocol import (
    CLOCK_SLACK_US,
    MINUTE_US,
    EventCounts,
    Events,
    Presence,
    tenure_end_us,
)
from quantab_platform.evidence.stored.cohort import NEVER, Cohort
from quantab_platform.evidence.stored.joining import Joined
from quantab_platform.evidence.stored.pieces import Piece, Spans
from quantab_platform.stats.low_values import LowValues
from quantab_platform.stats.planning.replay import Past
from quantab_platform.stats.reduce import user_codes
from quantab_platform.stats.reduce.arrays import ArmData, ArmHistory, ArrayReducer, per_user
from quantab_platform.stats.reduce.cells import Dimension
from quantab_platform.stats.reduce.passes import for_both, for_each
from quantab_platform.stats.reduce.protocol import Floats, Reducer
from quantab_platform.store.blocks.encoding import Integers

T = TypeVar("T")


@dataclass(frozen=True)
class StoredEvents:
    """The `Events` of our own store. `whole` has all the metric's events, if these are some of them.

    A per-user metric has the users who `entered` from one time and before another.
    """

    cohort: Cohort
    joined: Joined
    metric: Metric
    now_us: int
    whole: "StoredEvents | None" = None
    entered: tuple[int, int] = (-NEVER, NEVER)
    _reducers: dict[str, ArrayReducer] = field(default_factory=dict, init=False)

    def counts(self) -> EventCounts:
        names, cap = self.cohort.exposed.users, self.metric.of_events.cap
        arms = dict(zip(names, self.joined.current, strict=True))
        return EventCounts(
            exposed=names,
            users={name: self.presence[name].measured for name in names},
            events={name: len(arm.values) for name, arm in arms.items()},
            capped={
                name: 0 if cap is None else int(np.count_nonzero(arm.values > cap))
                for name, arm in arms.items()
            },
            dropped={reason: count for reason, count in sorted(self.joined.dropped.items()) if count},
            presence=self.presence,
        )

    def reduce(self, treatment: str, work: Callable[[Reducer], T]) -> T:
        return work(self._reducer(treatment))

    def forget(self) -> None:
        """Let go of what can be worked out again from the events."""
        self._reducers.clear()

    def sample(self, variant: str) -> tuple[ArmData, float]:
        return self._arm(variant, self._tenure_end_us), 1.0

    def one_user_in(self, stride: int) -> Past:
        arms = [arm.take(np.flatnonzero(arm.users & (stride - 1) == 0)) for arm in self.joined.current]
        users = np.concatenate([arm.users // stride * len(arms) + place for place, arm in enumerate(arms)])
        values, cap = np.concatenate([arm.values for arm in arms]), self.metric.of_events.cap
        times_us = np.concatenate([arm.times for arm in arms])
        return Past(users, times_us, values if cap is None else values.clip(max=cap))

    def during(self, start_us: int, end_us: int) -> "StoredEvents":
        first_us, spans = -NEVER if self.metric.per_user else start_us, self._spans
        current = self._each(lambda arm, place: arm.during(first_us, end_us, spans[place]))
        entered = max(start_us, self.entered[0]), min(end_us, self.entered[1])
        return replace(self._part(current, []), entered=entered)

    def segments(self, dimensions: Sequence[str], limit: int) -> tuple[dict[tuple[str, ...], Events], int]:
        names = [list(self.joined.names[name]) for name in dimensions]
        shape = tuple(map(len, names))
        current, history = (
            [(arm, np.ravel_multi_index([arm.label(name) for name in dimensions], shape)) for arm in arms]
            for arms in (self.joined.current, self.joined.history)
        )
        cells = user_codes.encode(np.concatenate([keys for _, keys in current]))
        ranked = sorted(
            (
                -size,
                tuple(own[code] for own, code in zip(names, np.unravel_index(key, shape), strict=True)),
                key,
            )
            for key, size in zip(cells.labels, np.bincount(cells.codes).tolist(), strict=True)
            if size
        )
        return {
            values: self._part(
                *(
                    [arm.take(np.flatnonzero(keys == key)) for arm, keys in arms]
                    for arms in (current, history)
                )
            )
            for _, values, key in ranked[:limit]
        }, len(ranked)

    def _part(self, current: list[Piece], history: list[Piece]) -> "StoredEvents":
        return replace(
            self, joined=replace(self.joined, current=current, history=history), whole=self.whole or self
        )

    @cached_property
    def presence(self) -> dict[str, Presence]:
        names, sizes = zip(*self.cohort.exposed.users.items(), strict=True)
        found = self._each(lambda arm, place: _presence(arm, sizes[place], self.now_us + CLOCK_SLACK_US))
        return dict(zip(names, found, strict=True))

    @cached_property
    def _spans(self) -> list[Spans]:
        return self._each(lambda arm, _: arm.spans())

    def _each(self, work: Callable[[Piece, int], T]) -> list[T]:
        arms = self.joined.current
        return for_each(
            lambda place: work(arms[place], place), len(arms), sum(len(arm.times) for arm in arms)
        )

    def _reducer(self, treatment: str) -> ArrayReducer:
        # Only the latest is kept, so that memory does not grow with the number of variants.
        if treatment not in self._reducers:
            self.forget()
            names = next(iter(self.cohort.exposed.users)), treatment
            end_us, events = self._tenure_end_us, sum(len(arm.values) for arm in self.joined.current)
            arms = for_both(lambda arm: self._arm(names[arm], end_us), events)
            self._reducers[treatment] = ArrayReducer(*arms, cap=self.metric.cap)
        return self._reducers[treatment]

    @property
    def _tenure_end_us(self) -> int | None:
        """Until when users have been in the experiment, if there is history for that to scale."""
        if not any(len(piece.values) for piece in self.joined.history):
            return None
        return tenure_end_us((self.whole or self).presence.values()) or self.now_us

    def _opens(self, arm: int) -> Integers:
        return self.cohort.opens.compress(self.cohort.arms == arm)

    def _arm(self, variant: str, end_us: int | None) -> ArmData:
        joined, arm = self.joined, list(self.cohort.exposed.users).index(variant)
        current, history = joined.current[arm], None
        users, size = current.users, self.cohort.exposed.users[variant]
        dimensions = {
            name: Dimension(list(numbers), current.label(name))
            for name, numbers in sorted(joined.names.items())
            if len(numbers) > 1
        }
        if end_us is not None:
            tenure = np.maximum(end_us - self._opens(arm), 0) / DAY_US
            history = ArmHistory(joined.history[arm].users, joined.history[arm].values, tenure)
        if self.metric.per_user:
            return self._per_user(arm, ArmData(users, current.values, size, history))
        if history is None and len(users) < size // 4:
            # A short window has few of the users, and each pass would otherwise cover them all.
            users, size = user_codes.compact(users)
            return ArmData(users, current.values, size, None, dimensions)
        counts = current.events(size) if current.seen.rows else None
        return ArmData(users, current.values, size, history, dimensions, counts)

    def _per_user(self, arm: int, events: ArmData) -> ArmData:
        entries = self._opens(arm) + self.cohort.lookback_us
        members = np.flatnonzero((entries >= self.entered[0]) & (entries < self.entered[1]))
        codes, past = np.arange(len(members), dtype=np.int32), events.history

        def values(part: ArmData | ArmHistory) -> Floats:
            return per_user(self.metric, part.users, part.values, events.size)[members]

        if past is not None and past.tenure is not None:
            past = ArmHistory(codes, values(past), past.tenure[members])
        return ArmData(codes, values(events), len(members), past)


def _presence(arm: Piece, size: int, until_us: int) -> Presence:
    last = arm.last_us(size, until_us)
    measured, last = int(np.count_nonzero(last >= 0)), last.compress(last > 0)
    minutes, count = user_codes.compact(last // MINUTE_US)
    newest = np.zeros(count, np.int64)
    np.maximum.at(newest, minutes, last)
    lows = LowValues.of(arm.users, arm.values)
    return Presence(
        measured=measured, last_us=newest, users=np.bincount(minutes, minlength=count), **vars(lows)
    )
