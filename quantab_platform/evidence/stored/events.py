"""One metric's joined events in memory: their counts, their reducers, and their parts by time or segment."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from quantab_platform.evidence.protocol import (
    CLOCK_SLACK_US,
    MINUTE_US,
    EventCounts,
    Events,
    Presence,
    tenure_end_us,
)
from quantab_platform.evidence.stored.cohort import Cohort
from quantab_platform.evidence.stored.joining import Joined, Piece
from quantab_platform.stats.reduce import user_codes
from quantab_platform.stats.reduce.arrays import ArmData, ArmHistory, ArrayReducer
from quantab_platform.stats.reduce.cells import Dimension
from quantab_platform.stats.reduce.protocol import Reducer
from quantab_platform.store.blocks.encoding import DAY_US

T = TypeVar("T")


@dataclass(frozen=True)
class StoredEvents:
    """The `Events` of our own store. `whole` has all the metric's events, if these are some of them."""

    cohort: Cohort
    joined: Joined
    cap: float | None
    now_us: int
    whole: "StoredEvents | None" = None
    _reducers: dict[str, ArrayReducer] = field(default_factory=dict, init=False)

    def counts(self) -> EventCounts:
        control, *treatments = names = self.cohort.exposed.users
        arms, users = dict(zip(names, self.joined.current, strict=True)), dict[str, int]()
        for name in treatments:
            first, second = self._reducer(name).activity()
            users |= {control: first.users, name: second.users}
        return EventCounts(
            exposed=names,
            users=users,
            events={name: len(arm.values) for name, arm in arms.items()},
            capped={
                name: 0 if self.cap is None else int(np.count_nonzero(arm.values > self.cap))
                for name, arm in arms.items()
            },
            dropped={reason: count for reason, count in sorted(self.joined.dropped.items()) if count},
            presence=self.presence,
        )

    def reduce(self, treatment: str, work: Callable[[Reducer], T]) -> T:
        return work(self._reducer(treatment))

    def sample(self, variant: str) -> tuple[ArmData, float]:
        return self._arm(variant), 1.0

    def during(self, start_us: int, end_us: int) -> "StoredEvents":
        current = [
            arm.take(np.flatnonzero((arm.times >= start_us) & (arm.times < end_us)))
            for arm in self.joined.current
        ]
        return replace(
            self, joined=replace(self.joined, current=current, history=[]), whole=self.whole or self
        )

    def segments(self, dimension: str, limit: int) -> tuple[dict[str, Events], int]:
        """As `Evidence.segments`."""
        joined, numbers = self.joined, self.joined.names[dimension]
        sizes = sum(np.bincount(arm.label(dimension), minlength=len(numbers)) for arm in joined.current)
        ranked = sorted(
            (-size, text) for text, size in zip(numbers, np.asarray(sizes).tolist(), strict=True) if size
        )
        cells: dict[str, Events] = {}
        for _, text in ranked[:limit]:
            current, history = (
                [arm.take(np.flatnonzero(arm.label(dimension) == numbers[text])) for arm in arms]
                for arms in (joined.current, joined.history)
            )
            cells[text] = replace(self, joined=replace(joined, current=current, history=history), whole=self)
        return cells, len(ranked)

    @cached_property
    def presence(self) -> dict[str, Presence]:
        arms = zip(self.cohort.exposed.users.items(), self.joined.current, strict=True)
        return {name: _presence(arm, size, self.now_us + CLOCK_SLACK_US) for (name, size), arm in arms}

    def _reducer(self, treatment: str) -> ArrayReducer:
        # Only the latest is kept, so that memory does not grow with the number of variants.
        if treatment not in self._reducers:
            self._reducers.clear()
            control = next(iter(self.cohort.exposed.users))
            self._reducers[treatment] = ArrayReducer(self._arm(control), self._arm(treatment), cap=self.cap)
        return self._reducers[treatment]

    def _arm(self, variant: str) -> ArmData:
        joined, arm = self.joined, list(self.cohort.exposed.users).index(variant)
        current, history = joined.current[arm], None
        users, size = current.users, self.cohort.exposed.users[variant]
        dimensions = {
            name: Dimension(list(numbers), current.label(name))
            for name, numbers in sorted(joined.names.items())
            if len(numbers) > 1
        }
        if any(len(piece.values) for piece in joined.history):
            end_us = tenure_end_us((self.whole or self).presence.values()) or self.now_us
            tenure = np.maximum(end_us - self.cohort.opens[self.cohort.arms == arm], 0) / DAY_US
            history = ArmHistory(joined.history[arm].users, joined.history[arm].values, tenure)
        elif len(users) < size // 4:
            # A short window has few of the users, and each pass would otherwise cover them all.
            users, size = user_codes.compact(users)
        return ArmData(users, current.values, size, history, dimensions)


def _presence(arm: Piece, size: int, until_us: int) -> Presence:
    last = np.zeros(size, np.int64)
    ahead = arm.times.max(initial=0) > until_us
    np.maximum.at(last, arm.users, np.where(arm.times > until_us, 0, arm.times) if ahead else arm.times)
    last = last[last > 0]
    minutes, count = user_codes.compact(last // MINUTE_US)
    newest = np.zeros(count, np.int64)
    np.maximum.at(newest, minutes, last)
    low = arm.take(np.flatnonzero(arm.values <= 0))
    negative = low.take(np.flatnonzero(low.values))
    return Presence(
        last_us=newest,
        users=np.bincount(minutes, minlength=count),
        negative=user_codes.compact(negative.users)[1],
        not_positive=user_codes.compact(low.users)[1],
        negatives=(float(negative.values.min()), float(negative.values.max()))
        if len(negative.values)
        else (),
    )
