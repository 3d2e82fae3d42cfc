"""Evidence from a warehouse."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import sqlalchemy as sa

from quantab_platform.domain.experiment import Experiment, Window
from quantab_platform.domain.history import HISTORY_US
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.source import Source
from quantab_platform.evidence.protocol import EventCounts, Events, Exposed
from quantab_platform.evidence.warehouse.connection import Warehouse, connect
from quantab_platform.evidence.warehouse.dialects import HASH_RANGE, Hash, SortedArray
from quantab_platform.evidence.warehouse.exposed import read_exposed
from quantab_platform.evidence.warehouse.reading import Reading, settle
from quantab_platform.evidence.warehouse.reducer import SqlReducer
from quantab_platform.evidence.warehouse.rules import Fate, Rules, Selection
from quantab_platform.evidence.warehouse.session import Session
from quantab_platform.stats.reduce.protocol import Floats, Ints, Reducer
from quantab_platform.stats.sample import History, Sample

T = TypeVar("T")

SAMPLE_EVENTS = 500_000
# Products assign variants by a hash of the bare id, which the sample must not follow.
_SAMPLE_SALT = "quantab-sample:"


@contextmanager
def open_source(
    source: Source, experiment: Experiment, window: Window, now: datetime
) -> Iterator["SourceEvidence"]:
    with connect(source) as warehouse:
        yield SourceEvidence(warehouse, Rules(warehouse, experiment, window, now))


class SourceEvidence:
    def __init__(self, warehouse: Warehouse, rules: Rules) -> None:
        self._warehouse, self._rules = warehouse, rules
        self._exposed, self._first_entry_us = read_exposed(warehouse, rules)

    def exposed(self) -> Exposed:
        return self._exposed

    def events(self, metric: Metric) -> Events:
        return self._events(Selection(metric))

    def segments(self, metric: Metric, dimension: str, limit: int) -> tuple[dict[str, Events], int]:
        row, events = self._rows(Selection(metric, dimension), False).c, sa.func.count().label("events")
        newest_us = sa.func.max(sa.func.max(row.time_us)).over().label("newest_us")
        query = (
            sa.select(row.segment, events, sa.func.count().over().label("segments"), newest_us)
            .where(row.fate == int(Fate.COUNTED))
            .group_by(row.segment)
            .order_by(events.desc(), row.segment)
        )
        found = self._warehouse.fetch(query, limit)
        cells = {
            cell.segment: self._events(Selection(metric, dimension, cell.segment), cell.newest_us)
            for cell in found
        }
        return cells, found[0].segments if found else 0

    def provenance(self) -> Mapping[str, Any]:
        warehouse = self._warehouse
        return {
            "kind": "warehouse",
            "name": warehouse.source.name,
            "engine": warehouse.engine,
            "statements": warehouse.statements,
            "rows_returned": warehouse.rows,
        }

    def _events(self, selection: Selection, newest_us: int | None = None) -> Events:
        return SourceEvents(self._warehouse, partial(self._rows, selection), self._exposed.users, newest_us)

    def _rows(self, selection: Selection, with_history: bool) -> sa.Subquery:
        """Later exposures are left for the next look, so that the events match the users already counted."""
        since_us = self._first_entry_us - self._rules.lookback_us - (HISTORY_US if with_history else 0)
        return self._rules.joined(selection, since_us, self._exposed.newest_us or 0)


class SourceEvents:
    """A metric's events in a warehouse, or one segment of them.

    `newest_us` is the whole metric's newest event, if these are one segment of it.
    """

    def __init__(
        self,
        warehouse: Warehouse,
        rows: Callable[[bool], sa.Subquery],
        exposed: Mapping[str, int],
        newest_us: int | None = None,
    ) -> None:
        self._warehouse, self._rows, self._exposed, self._newest_us = warehouse, rows, exposed, newest_us
        self._names = list(exposed)

    def counts(self) -> EventCounts:
        reading = self._session.current
        if reading.snapshot is None:
            reading.catch_up()
        assert reading.snapshot is not None
        arms = dict(zip(self._names, reading.snapshot.arms, strict=True))
        return EventCounts(
            exposed={name: arm.covariates.users for name, arm in arms.items()},
            users={name: arm.activity.users for name, arm in arms.items()},
            events={name: arm.activity.events for name, arm in arms.items()},
            capped={name: reading.sketch.capped[arm] for arm, name in enumerate(self._names)},
            dropped=dict(sorted(reading.sketch.dropped.items())),
            newest_us=reading.sketch.newest_us,
        )

    def reduce(self, treatment: str, work: Callable[[Reducer], T]) -> T:
        session = self._session
        newest_us = self._newest_us or session.current.sketch.newest_us
        # The extra second gives a weight to users whose events all came at the moment of their entry.
        tenure_end_us = None if newest_us is None else newest_us + 1_000_000
        reducer = SqlReducer(session, session.current, (0, self._names.index(treatment)), tenure_end_us)
        return settle(session.readings, lambda: work(reducer))

    def sample(self, variant: str) -> tuple[Sample, float]:
        arm, row = self._names.index(variant), self._rows(True).c
        events = sum(reading.histogram(arm).events for reading in (self._session.current, self._session.past))
        bound = min(HASH_RANGE, HASH_RANGE * SAMPLE_EVENTS // max(events, 1))
        salted = sa.literal(_SAMPLE_SALT) + sa.cast(row.unit, sa.String())
        query = (
            sa.select(
                *(SortedArray(row.value, row.fate == int(fate)) for fate in (Fate.COUNTED, Fate.HISTORY))
            )
            .where(row.arm == arm, row.fate <= int(Fate.HISTORY), Hash(salted) < bound)
            .group_by(row.unit)
        )
        # No id leaves the warehouse. Users are numbered in the order of their values, so a seed repeats.
        users = sorted((now or [], before or []) for now, before in self._warehouse.fetch(query))
        current, past = (_flattened([user[part] for user in users]) for part in (0, 1))
        return Sample(*current, history=History(*past) if len(past[0]) else None), bound / HASH_RANGE

    @cached_property
    def _session(self) -> Session:
        return Session(Reading(self._warehouse, self._rows, list(self._exposed.values())))


def _flattened(users: Sequence[Sequence[float]]) -> tuple[Ints, Floats]:
    sizes = np.fromiter(map(len, users), np.int64)
    return np.repeat(np.arange(len(users)), sizes), np.fromiter(chain.from_iterable(users), np.float64)
