"""Evidence from our own store."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import sqlalchemy as sa

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.experiment import Experiment, Window
from quantab_platform.domain.history import HISTORY_US
from quantab_platform.domain.metric import Metric
from quantab_platform.evidence.protocol import EventCounts, Events, Exposed
from quantab_platform.evidence.stored.cohort import NEVER, Cohort, Span, id_field, read_cohort
from quantab_platform.evidence.stored.joining import Join, Joined, Piece
from quantab_platform.stats.reduce.arrays import ArmData, ArmHistory, ArrayReducer
from quantab_platform.stats.reduce.protocol import Reducer
from quantab_platform.stats.sample import History, Sample
from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import DAY_US, Columns
from quantab_platform.store.events import rows, streams

T = TypeVar("T")


class StoredEvidence:
    """Reads the column blocks; or, for an earlier commit, the rows and their history."""

    def __init__(
        self, connection: sa.Connection, experiment: Experiment, window: Window, as_of: int | None
    ) -> None:
        self._connection, self._experiment, self._window, self._as_of = connection, experiment, window, as_of

    def exposed(self) -> Exposed:
        return self._cohort.exposed

    def events(self, metric: Metric) -> Events:
        return StoredEvents(self._cohort, self._joined(metric, None), metric.cap)

    def segments(self, metric: Metric, dimension: str, limit: int) -> tuple[dict[str, Events], int]:
        joined = self._joined(metric, dimension)
        sizes = np.sum(
            [np.bincount(arm.segments, minlength=len(joined.segments)) for arm in joined.current], axis=0
        )
        ranked = sorted(
            (-int(sizes[number]), text) for text, number in joined.segments.items() if sizes[number]
        )
        cells: dict[str, Events] = {}
        for _, text in ranked[:limit]:
            current, history = (
                [_cell(arm, joined.segments[text]) for arm in arms]
                for arms in (joined.current, joined.history)
            )
            cells[text] = StoredEvents(
                self._cohort, replace(joined, current=current, history=history), metric.cap
            )
        return cells, len(ranked)

    def provenance(self) -> Mapping[str, Any]:
        return {"kind": "store"}

    @cached_property
    def _cohort(self) -> Cohort:
        fields = (id_field(self._experiment), "times", "labels")
        return read_cohort(
            self._scan("exposures", self._experiment.key, fields), self._experiment, self._window
        )

    def _joined(self, metric: Metric, by: str | None) -> Joined:
        span, anyone = Span.of(self._window), any(self._cohort.exposed.users.values())
        join = Join(
            cohort=self._cohort,
            span=span,
            start=int(self._cohort.opens.min()) - HISTORY_US if anyone else NEVER,
            id_field=id_field(self._experiment),
            where=metric.where,
            by=by,
            with_history=self._experiment.variance_reduction,
        )
        joined = join.run(self._scan("events", metric.stream, join.fields, join.start, span.end))
        if self._as_of is None and (stream := streams.find(self._connection, "events", metric.stream)):
            joined.dropped["outside_window" if anyone else "not_exposed"] = stream.rows - joined.in_range
        return joined

    def _scan(
        self, kind: Kind, name: str, fields: Sequence[str], start: int = -NEVER, end: int = NEVER
    ) -> Iterator[Columns]:
        stream = streams.find(self._connection, kind, name)
        if stream is None:
            return iter(())
        if self._as_of is not None:
            return rows.scan_as_of(self._connection, stream, self._as_of)
        return blocks.scan(self._connection, stream.id, fields, start, end)


class StoredEvents:
    def __init__(self, cohort: Cohort, joined: Joined, cap: float | None) -> None:
        self._cohort, self._joined, self._cap = cohort, joined, cap
        self._names = list(cohort.exposed.users)
        self._reducers: dict[str, ArrayReducer] = {}

    def counts(self) -> EventCounts:
        arms = dict(zip(self._names, self._joined.current, strict=True))
        users: dict[str, int] = {}
        for name in self._names[1:]:
            control, treatment = self._reducer(name).activity()
            users |= {self._names[0]: control.users, name: treatment.users}
        cap = np.inf if self._cap is None else self._cap
        return EventCounts(
            exposed=self._cohort.exposed.users,
            users=users,
            events={name: len(arm.values) for name, arm in arms.items()},
            capped={name: int(np.count_nonzero(arm.values > cap)) for name, arm in arms.items()},
            dropped={reason: count for reason, count in sorted(self._joined.dropped.items()) if count},
            newest_us=self._joined.newest_us,
        )

    def reduce(self, treatment: str, work: Callable[[Reducer], T]) -> T:
        return work(self._reducer(treatment))

    def sample(self, variant: str) -> tuple[Sample, float]:
        arm = self._names.index(variant)
        current, earlier = self._joined.current[arm], self._joined.history[arm]
        cap = np.inf if self._cap is None else self._cap
        history = History(earlier.users, np.minimum(earlier.values, cap)) if len(earlier.values) else None
        return Sample(current.users, np.minimum(current.values, cap), history=history), 1.0

    def _reducer(self, treatment: str) -> ArrayReducer:
        # Only the latest is kept, so that memory does not grow with the number of variants.
        if treatment not in self._reducers:
            self._reducers = {
                treatment: ArrayReducer(self._arm(0), self._arm(self._names.index(treatment)), cap=self._cap)
            }
        return self._reducers[treatment]

    def _arm(self, arm: int) -> ArmData:
        joined, history = self._joined, None
        if joined.newest_us is not None and any(len(piece.values) for piece in joined.history):
            # The extra second gives a weight to users whose events all came at the moment of their entry.
            tenure_us = joined.newest_us + 1_000_000 - self._cohort.opens[self._cohort.arms == arm]
            history = ArmHistory(
                joined.history[arm].users, joined.history[arm].values, np.maximum(tenure_us, 0) / DAY_US
            )
        size = self._cohort.exposed.users[self._names[arm]]
        return ArmData(joined.current[arm].users, joined.current[arm].values, size, history=history)


def _cell(arm: Piece, number: int) -> Piece:
    chosen = np.flatnonzero(arm.segments == number)
    return Piece(arm.users.take(chosen), arm.values.take(chosen), arm.segments[:0])
