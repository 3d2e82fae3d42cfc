"""Evidence from our own store."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.experiment import Experiment, Window
from quantab_platform.domain.history import HISTORY_US
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import to_us
from quantab_platform.evidence.protocol import Exposed
from quantab_platform.evidence.stored.cohort import NEVER, Cohort, Span, id_field, read_cohort
from quantab_platform.evidence.stored.events import StoredEvents
from quantab_platform.evidence.stored.joining import Join, Joined
from quantab_platform.evidence.stored.newest import Roster
from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import Columns
from quantab_platform.store.events import rows, streams


class StoredEvidence:
    """Reads the column blocks; or, for an earlier commit, the rows and their history."""

    def __init__(
        self,
        connection: sa.Connection,
        experiment: Experiment,
        window: Window,
        now: datetime,
        as_of: int | None,
    ) -> None:
        self._connection, self._experiment, self._window, self._as_of = connection, experiment, window, as_of
        self._now_us = to_us(now)

    def exposed(self) -> Exposed:
        return self._cohort.exposed

    def events(self, metric: Metric) -> StoredEvents:
        return StoredEvents(self._cohort, self._joined(metric.of_events), metric, self._now_us)

    def roster(self, since_us: int) -> Roster:
        return Roster.of(self._cohort, since_us)

    def provenance(self) -> Mapping[str, Any]:
        return {"kind": "store"}

    @cached_property
    def _cohort(self) -> Cohort:
        fields = (id_field(self._experiment), "times", "labels")
        return read_cohort(
            self._scan("exposures", self._experiment.key, fields), self._experiment, self._window
        )

    def _joined(self, metric: Metric) -> Joined:
        span, anyone = Span.of(self._window), any(self._cohort.exposed.users.values())
        join = Join(
            cohort=self._cohort,
            span=span,
            start=int(self._cohort.opens.min()) - HISTORY_US if anyone else NEVER,
            id_field=id_field(self._experiment),
            metric=metric,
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
