"""Evidence from our own store."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from quantab_platform.domain.experiment import Experiment, Window
from quantab_platform.domain.history import HISTORY_US
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import to_us
from quantab_platform.evidence.protocol import Exposed
from quantab_platform.evidence.stored.cohort import NEVER, Cohort, Span, id_field, read_cohort
from quantab_platform.evidence.stored.events import StoredEvents
from quantab_platform.evidence.stored.joining import Join, Joined
from quantab_platform.evidence.stored.newest import Roster, read_newest
from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import Columns
from quantab_platform.store.cache import Cache
from quantab_platform.store.events import rows, streams

# A snapshot holds on to this much of what it has joined, for the next analysis that shares it.
_HELD_BYTES = 256 << 20


@dataclass
class _Kept:
    """An experiment's latest join of a metric, and what it was made from. Its user holds the `lock`."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    basis: object = None
    join: Join | None = None
    joined: Joined = field(default_factory=Joined)
    bytes: int = 0


class StoredEvidence:
    """Reads the column blocks; or, for an earlier commit, the rows and their history.

    With a `cache`, its events may lie in memory that others use after `close`.
    """

    def __init__(
        self,
        connection: sa.Connection,
        experiment: Experiment,
        window: Window,
        now: datetime,
        as_of: int | None,
        cache: Cache | None = None,
    ) -> None:
        self._connection, self._experiment, self._window, self._as_of = connection, experiment, window, as_of
        self._now_us = to_us(now)
        self._cache = cache if cache and as_of is None else Cache(0)
        self._held: dict[str, StoredEvents] = {}
        self._borrowed = ExitStack()

    def close(self) -> None:
        self._held.clear()
        self._borrowed.close()

    def exposed(self) -> Exposed:
        return self._cohort.exposed

    def events(self, metric: Metric) -> StoredEvents:
        events = self._held.get(key := repr(metric))
        for other in self._held.values():
            if other is not events:
                other.forget()
        if events is None:
            events = StoredEvents(self._cohort, self._joined(metric.of_events), metric, self._now_us)
            if sum(each.joined.bytes for each in (events, *self._held.values())) <= _HELD_BYTES:
                self._held[key] = events
        return events

    def roster(self, since_us: int) -> Roster:
        return Roster.of(self._cohort, since_us)

    def newest(self, roster: Roster, metric: Metric, start_us: int) -> StoredEvents:
        return read_newest(
            self._connection, self._cache, self._experiment, roster, metric, start_us, self._now_us
        )

    def provenance(self) -> Mapping[str, Any]:
        return {"kind": "store"}

    @cached_property
    def _exposure_stream(self) -> streams.Stream | None:
        return streams.find(self._connection, "exposures", self._experiment.key)

    @cached_property
    def _rules(self) -> str:
        return repr((self._experiment, self._window))

    @cached_property
    def _cohort(self) -> Cohort:
        # A stream's record changes with any of its rows.
        key = (self._rules, repr(self._exposure_stream))
        cohort: Cohort | None = self._cache.get(key)
        if cohort is None:
            cohort = read_cohort(self._exposures(), self._experiment, self._window)
            self._cache.offer(key, cohort, cohort.bytes)
        return cohort

    def _exposures(self) -> Iterable[Columns]:
        if (stream := self._exposure_stream) is None:
            return ()
        if self._as_of is not None:
            return rows.scan_as_of(self._connection, stream, self._as_of)
        listed = blocks.overlapping(self._connection, stream.id, None, None)
        return self._standing(listed, (id_field(self._experiment), "times", "labels"))

    def _joined(self, metric: Metric) -> Joined:
        anyone = any(self._cohort.exposed.users.values())
        return self._run(
            Join(
                cohort=self._cohort,
                span=Span.of(self._window),
                start=int(self._cohort.opens.min()) - HISTORY_US if anyone else NEVER,
                id_field=id_field(self._experiment),
                metric=metric,
                with_history=self._experiment.variance_reduction,
            )
        )

    def _run(self, join: Join) -> Joined:
        stream = streams.find(self._connection, "events", join.metric.stream)
        if stream is None:
            return join.add(join.begin(0), ())
        if self._as_of is not None:
            return join.add(join.begin(stream.rows), rows.scan_as_of(self._connection, stream, self._as_of))
        listed = blocks.overlapping(self._connection, stream.id, join.start, join.span.end)
        settled = self._settled(join, blocks.settled(listed))
        loose = [block for block in listed if block.day == blocks.LOOSE or block.retraction]
        joined = join.add(settled, self._standing(loose, join.fields))
        joined.dropped["not_exposed" if join.start == NEVER else "outside_window"] = (
            stream.rows - joined.in_range
        )
        return joined

    def _settled(self, join: Join, listed: list[blocks.Block]) -> Joined:
        """Join the days' blocks, which new events leave alone. The room after them is ours until `close`."""
        key, basis = (self._experiment.key, repr(join.metric)), (self._rules, join.start, listed)
        kept: _Kept | None = self._cache.get(key)
        if kept is None or not kept.lock.acquire(blocking=False):
            kept = _Kept()
            kept.lock.acquire()
        self._borrowed.callback(kept.lock.release)
        earlier = kept.join if kept.basis == basis else None
        kept.join, parts = None, self._standing(listed, join.fields)
        if earlier and earlier.cohort is join.cohort:
            join.settle(kept.joined)
        elif earlier and (change := join.cohort.since(earlier.cohort)):
            kept.joined = join.follow(earlier, kept.joined, change, parts)
            join.settle(kept.joined)
        else:
            kept.joined = join.add(join.begin(sum(block.rows for block in listed), over=kept.joined), parts)
        kept.basis, kept.join, kept.bytes = basis, join, max(kept.bytes, kept.joined.bytes)
        self._cache.offer(key, kept, kept.bytes + join.cohort.bytes)
        return kept.joined

    def _standing(self, listed: Sequence[blocks.Block], fields: Sequence[str]) -> Iterable[Columns]:
        return blocks.standing(self._connection, listed, fields, self._cache)
