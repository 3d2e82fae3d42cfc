"""One metric's events in a warehouse: their counts, their reducers, and a sample of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import sqlalchemy as sa

from quantab_platform.domain.history import HISTORY_US
from quantab_platform.domain.times import DAY_US
from quantab_platform.evidence.protocol import (
    CLOCK_SLACK_US,
    MINUTE_US,
    EventCounts,
    Events,
    Exposed,
    Presence,
    tenure_end_us,
)
from quantab_platform.evidence.stored.cohort import NEVER
from quantab_platform.evidence.warehouse.connection import Warehouse
from quantab_platform.evidence.warehouse.dialects import HASH_RANGE, Expression, Hash, count_if, only
from quantab_platform.evidence.warehouse.reading import Reading, settle
from quantab_platform.evidence.warehouse.reducer import SqlReducer
from quantab_platform.evidence.warehouse.rules import Fate, Rules, Selection, per_user
from quantab_platform.evidence.warehouse.session import Session
from quantab_platform.evidence.warehouse.sketch import Sketch, read_sketch
from quantab_platform.stats.planning.replay import Past
from quantab_platform.stats.reduce.arrays import ArmData, ArmHistory
from quantab_platform.stats.reduce.protocol import Reducer
from quantab_platform.stats.sample import Sample

T = TypeVar("T")

SAMPLE_EVENTS = 500_000
# Products assign variants by a hash of the bare id, which the sample must not follow.
_SAMPLE_SALT = "quantab-sample:"


@dataclass(frozen=True)
class SourceEvents:
    """The `Events` of a warehouse. `whole` has all the metric's events, if these are some of them."""

    warehouse: Warehouse
    rules: Rules
    exposed: Exposed
    first_entry_us: int
    selection: Selection
    whole: "SourceEvents | None" = None
    has_history: bool = True

    def rows(self, with_history: bool) -> sa.Subquery:
        """Later exposures are left for the next look, so that the events match the users already counted."""
        own = self.selection
        if own.metric.per_user:
            events = replace(self._events, selection=self._events.selection._replace(start_us=-NEVER))
            opens_us = own.start_us - self.rules.lookback_us, own.end_us - self.rules.lookback_us
            history = with_history and self.has_history and self._events._has_past
            return per_user(events.rows(history), own.metric, opens_us, history)
        since_us = self.first_entry_us - self.rules.lookback_us - (HISTORY_US if with_history else 0)
        return self.rules.joined(self.selection, since_us, self.exposed.newest_us or 0, self.has_history)

    def counts(self) -> EventCounts:
        if self.selection.metric.per_user:
            return self._events.counts()
        reading = self._session.current
        if reading.snapshot is None:
            reading.catch_up()
        assert reading.snapshot is not None
        arms = dict(zip(self.exposed.users, reading.snapshot.arms, strict=True))
        return EventCounts(
            exposed={name: arm.covariates.users for name, arm in arms.items()},
            users={name: arm.activity.users for name, arm in arms.items()},
            events={name: arm.activity.events for name, arm in arms.items()},
            capped={name: reading.sketch.capped[arm] for arm, name in enumerate(arms)},
            # A later sketch, of a table that has grown, leaves the undated events out.
            dropped=dict(sorted((reading.sketch.dropped | self._sketch.dropped).items())),
            presence=self.presence,
        )

    def reduce(self, treatment: str, work: Callable[[Reducer], T]) -> T:
        arms = (0, list(self.exposed.users).index(treatment))
        reducer = SqlReducer(self._session, self._columns, arms, self._tenure_end_us)
        return settle(self._session.readings, lambda: work(reducer))

    def during(self, start_us: int, end_us: int) -> "SourceEvents":
        own = self.selection
        selection = own._replace(start_us=max(own.start_us, start_us), end_us=min(own.end_us, end_us))
        return replace(self, selection=selection, whole=self.whole or self, has_history=False)

    def segments(self, dimensions: Sequence[str], limit: int) -> tuple[dict[tuple[str, ...], Events], int]:
        row = self._events.rows(False).c
        keys = [row[self.rules.column(name)] for name in dimensions]
        query = (
            sa.select(sa.func.count().over().label("total"), *keys)
            .where(row.fate == int(Fate.COUNTED))
            .group_by(*keys)
        )
        cells: dict[tuple[str, ...], Events] = {}
        found = self.warehouse.fetch(query.order_by(sa.func.count().desc(), *keys), limit)
        for _, *values in found:
            selection = self.selection._replace(segment=dict(zip(dimensions, values, strict=True)))
            cells[tuple(values)] = replace(self, selection=selection, whole=self.whole or self)
        return cells, found[0].total if found else 0

    def sample(self, variant: str) -> tuple[ArmData, float]:
        arm, row, session = list(self.exposed.users).index(variant), self.rows(True).c, self._session
        events = sum(reading.histogram(arm).events for reading in (session.current, session.past))
        bound = min(HASH_RANGE, HASH_RANGE * SAMPLE_EVENTS // max(events, self.exposed.users[variant], 1))
        names, read = list(self._columns), row.fate <= int(Fate.HISTORY)
        # No id leaves the warehouse. A user's events that do not count come back as one row.
        columns = [row.fate, row.value, *(row[self.rules.column(name)] for name in names)]
        kept = [sa.case((read, column)).label(column.name) for column in columns]
        user = (sa.func.dense_rank().over(order_by=row.unit) - 1).label("user")
        chosen = sa.select(user, row.opens_us, *kept).where(row.arm == arm, _lot(row.unit) < bound).subquery()
        found = self.warehouse.fetch(sa.select(chosen, sa.func.count()).group_by(*chosen.c))
        return _arm(found, names, self._tenure_end_us()), bound / HASH_RANGE

    def one_user_in(self, stride: int) -> Past:
        row = self._events.rows(False).c
        query = sa.select(sa.func.dense_rank().over(order_by=row.unit) - 1, row.time_us, row.value)
        found = self.warehouse.fetch(
            query.where(row.fate == int(Fate.COUNTED), _lot(row.unit) < HASH_RANGE // stride)
        )
        users, times_us, values = np.array(list(map(tuple, found)), object).reshape(-1, 3).T
        return Past(users.astype(np.int32), times_us.astype(np.int64), values.astype(np.float64))

    @property
    def _columns(self) -> dict[str, str]:
        """Each dimension's column in `rows`."""
        names = (
            () if self.selection.metric.per_user else (*self.rules.dimensions, *self.selection.metric.within)
        )
        return {name: self.rules.column(name) for name in names}

    @cached_property
    def _events(self) -> "SourceEvents":
        """The single events behind a per-user metric, or else these."""
        metric = self.selection.metric
        return (
            replace(self, selection=self.selection._replace(metric=metric.of_events))
            if metric.per_user
            else self
        )

    @property
    def _has_past(self) -> bool:
        return any(self._session.past.histogram(arm).events for arm in range(len(self.exposed.users)))

    def _tenure_end_us(self) -> int:
        return tenure_end_us((self.whole or self).presence.values()) or self.rules.now_us

    @cached_property
    def _session(self) -> Session:
        return Session(
            Reading(self.warehouse, self.rows, list(self.exposed.users.values()), sketch=self._sketch)
        )

    @cached_property
    def _sketch(self) -> Sketch:
        """Only this scan looks outside the window, for undated events, and only for the whole metric."""
        wider = replace(
            self, selection=self.selection._replace(undated=self.whole is None and self._events is self)
        )
        return read_sketch(self.warehouse, wider.rows(True), sum(self.exposed.users.values()))

    @cached_property
    def presence(self) -> dict[str, Presence]:
        row = self._events.rows(False).c
        by_user = sa.select(
            row.arm,
            only(sa.func.max(row.time_us), row.time_us <= self.rules.now_us + CLOCK_SLACK_US).label(
                "last_us"
            ),
            sa.func.min(row.value).label("least"),
            only(sa.func.max(row.value), row.value < 0).label("negative"),
        )
        users = by_user.where(row.fate == int(Fate.COUNTED)).group_by(row.unit, row.arm).subquery()
        user = sa.select(users, (users.c.last_us - users.c.last_us % MINUTE_US).label("minute")).subquery().c
        query = sa.select(
            user.arm,
            sa.func.max(user.last_us).label("last_us"),
            sa.func.count().label("users"),
            sa.func.count(user.negative).label("negative"),
            count_if(user.least <= 0).label("not_positive"),
            sa.func.min(user.least).label("least"),
            sa.func.max(user.negative).label("greatest"),
        )
        found = self.warehouse.fetch(query.group_by(user.arm, user.minute))
        return {
            name: _presence([minute for minute in found if minute.arm == arm])
            for arm, name in enumerate(self.exposed.users)
        }


def _lot(unit: Expression) -> Expression:
    return Hash(sa.literal(_SAMPLE_SALT) + sa.cast(unit, sa.String()))


def _presence(minutes: Sequence[Any]) -> Presence:
    seen = sorted((minute.last_us, minute.users) for minute in minutes if minute.last_us)
    last_us, users = np.array(seen, np.int64).reshape(-1, 2).T
    ends = [end for minute in minutes if minute.negative for end in (minute.least, minute.greatest)]
    return Presence(
        measured=sum(minute.users for minute in minutes),
        last_us=last_us,
        users=users,
        negative=sum(minute.negative for minute in minutes),
        not_positive=sum(minute.not_positive for minute in minutes),
        negatives=(min(ends), max(ends)) if ends else (),
    )


def _arm(rows: Sequence[Any], dimensions: Sequence[str], tenure_end_us: int) -> ArmData:
    """An arm from rows of user, entry, fate, value, each dimension, and how many events are like that."""
    table = np.array(list(map(tuple, rows)), object).reshape(-1, len(dimensions) + 5)
    users, opens_us, fates, values, *labels, _ = table.repeat(table[:, -1].astype(int), axis=0).T
    users, now, before = users.astype(np.int32), fates == Fate.COUNTED, fates == Fate.HISTORY
    tenure = np.zeros(users.max(initial=-1) + 1)
    tenure[users] = np.maximum(tenure_end_us - opens_us, 0) / DAY_US
    history = ArmHistory(users[before], values[before].astype(np.float64), tenure) if before.any() else None
    current = Sample(
        users[now], values[now], dimensions=dict(zip(dimensions, (own[now] for own in labels), strict=True))
    )
    return ArmData(users[now], current.values, len(tenure), history, current.dimensions)
