"""A metric's events for all users, whatever experiments they are in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from quantab_platform.domain.experiment import IdColumn
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.text import shell_word, suggestion
from quantab_platform.domain.times import DAY_US, duration_us
from quantab_platform.errors import NotFoundError
from quantab_platform.evidence.protocol import NOT_SET
from quantab_platform.evidence.stored.cohort import NEVER
from quantab_platform.evidence.stored.joining import Joined, matching
from quantab_platform.stats.failures import with_failures
from quantab_platform.stats.planning.replay import Past, Reduction, Visits
from quantab_platform.stats.reduce.cells import Dimension
from quantab_platform.stats.reduce.user_codes import compact
from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import Columns, Integers
from quantab_platform.store.events import streams
from quantab_platform.store.events.streams import Stream


@dataclass(frozen=True)
class Population:
    """A metric's past, and the id that most of its events have.

    For a per-user metric, `seen_in` names the streams whose users count. `refusal` says why those cannot
    stand for all who would be exposed.
    """

    past: Past
    id_column: IdColumn
    seen_in: tuple[str, ...] = ()
    refusal: str | None = None


def read_population(
    connection: sa.Connection,
    metric: Metric,
    id_column: IdColumn | None = None,
    recent: timedelta | None = None,
    users_from: Metric | None = None,
) -> Population:
    """Every event, or those of the `recent` time up to the metric's newest.

    Without `id_column`, an event belongs to its user_id or, failing that, to its anonymous_id. A per-user
    metric is of everyone with an event of `users_from`, or by default with any event or exposure, under the
    id that most of its own events have.
    """
    stream = _stream(connection, metric)
    end_us = int(stream.newest_us or 0) + 1
    reader = _Reader(
        connection, id_column, -NEVER if recent is None else end_us - duration_us(recent), end_us
    )
    events, commonest = reader.events(stream, metric.of_events)
    if metric.per_user is None:
        return Population(replace(events, users=compact(events.users)[0]), commonest)
    if id_column is None:
        # Under both kinds of id, a visitor who signs in to buy would count twice.
        return read_population(connection, metric, commonest, recent, users_from)

    if users_from:
        seen = {users_from.name: reader.visits(_stream(connection, users_from), users_from, matches=True)}
    else:
        seen = {
            f"exposures to {each.name}" if each.kind == "exposures" else each.name: reader.visits(
                each, metric if each.id == stream.id else None, matches=False
            )
            for each in streams.listing(connection)
        }
    others = Visits(*map(np.concatenate, zip(*seen.values(), strict=True)))
    start_us = _common_start(events.times_us, others.times_us)
    events = events.take(events.times_us >= start_us)
    since = others.times_us >= start_us
    keys, times = others.users[since], others.times_us[since]
    codes, size = compact(np.concatenate([keys, events.users]))
    own = codes[len(keys) :]
    visits = (
        Visits(codes[: len(keys)], times) if users_from else Visits(codes, np.append(times, events.times_us))
    )
    past = replace(events, users=own, per_user=Reduction(metric, visits))
    names = tuple(name for name, found in seen.items() if len(found.users) or name == stream.name)
    if users_from:
        return Population(past, commonest, (users_from.name,))
    having, elsewhere = (np.bincount(each, minlength=size) > 0 for each in (own, codes[: len(keys)]))
    return Population(
        past, commonest, names, _refusal(metric, int(having.sum()), int(elsewhere[having].sum()))
    )


def _stream(connection: sa.Connection, metric: Metric) -> Stream:
    stream = streams.find(connection, "events", metric.stream)
    if stream is None or stream.newest_us is None:
        known = [each.name for each in streams.listing(connection, "events") if each.rows]
        raise NotFoundError(
            f"The store has no events of {metric.stream!r}.{suggestion(metric.stream, known)} "
            f"Load some with `quantab ingest events FILE --metric {shell_word(metric.stream)}`."
        )
    return stream


def _common_start(events_us: Integers, visits_us: Integers) -> int:
    """When both the events and the visits were being collected. Before that, a rate would be 0% or 100%."""
    if not (len(events_us) and len(visits_us)):
        return -NEVER
    early, late = sorted((int(events_us.min()), int(visits_us.min())))
    return late if late - early > DAY_US else early


def _refusal(metric: Metric, having: int, seen_elsewhere: int) -> str | None:
    if 2 * seen_elsewhere >= having:
        return None
    return (
        f"{having - seen_elsewhere:,} of the {having:,} users with an event of {metric.stream} appear "
        "nowhere else in the store, so it does not show how many users have none. Load an event that every "
        "user sends, such as a page view, under the same ids."
    )


@dataclass(frozen=True)
class _Reader:
    """Reads the rows that have an id, from `start_us` and before `end_us`. Users keep the store's keys."""

    connection: sa.Connection
    id_column: IdColumn | None
    start_us: int
    end_us: int

    def events(self, stream: Stream, metric: Metric) -> tuple[Past, IdColumn]:
        # Filled in place: joining the blocks afterwards would hold every event twice.
        keys, times = np.empty(stream.rows, np.int32), np.empty(stream.rows, np.int64)
        values, names = np.empty(stream.rows), Joined().names
        codes = {name: np.empty(stream.rows, np.int32) for name in metric.within}
        count = signed_in = 0
        fields = ("amounts", "labels") if metric.where or metric.within else ("amounts",)
        for part, owners, keep in self._scan(stream, fields):
            keep &= matching(part, metric.where)
            rows = slice(None) if keep.all() else np.flatnonzero(keep)
            filled = slice(count, count + int(np.count_nonzero(keep)))
            keys[filled], times[filled], values[filled] = owners[rows], part.times[rows], part.amounts[rows]
            for name, column in codes.items():
                column[filled] = part.label(name).renumbered(names[name], NOT_SET)[rows]
            count, signed_in = filled.stop, signed_in + int(np.count_nonzero(part.users[rows]))
        values = with_failures(values[:count], metric)
        if metric.cap is not None:
            np.minimum(values, metric.cap, out=values)
        dimensions = {name: Dimension(list(names[name]), column[:count]) for name, column in codes.items()}
        commonest = self.id_column or ("user_id" if 2 * signed_in >= count else "anonymous_id")
        return Past(keys[:count], times[:count], values, dimensions), commonest

    def visits(self, stream: Stream, metric: Metric | None, *, matches: bool) -> Visits:
        """A stream's rows: all of them, or those that are the metric's events, or those that are not."""
        keys, times = [np.empty(0, np.int32)], [np.empty(0, np.int64)]
        for part, owners, keep in self._scan(stream, ("labels",) if metric and metric.where else ()):
            if metric:
                keep &= matching(part, metric.where) == matches
            keys.append(owners[keep].astype(np.int32))
            times.append(part.times[keep])
        return Visits(np.concatenate(keys), np.concatenate(times))

    def _scan(
        self, stream: Stream, fields: Sequence[str]
    ) -> Iterator[tuple[Columns, Integers, NDArray[np.bool_]]]:
        fields = ("users", "anonymous", "times", *fields)
        for part in blocks.scan(self.connection, stream.id, fields, self.start_us, self.end_us):
            owners = _owners(part, self.id_column)
            yield part, owners, (owners != 0) & (part.times >= self.start_us) & (part.times < self.end_us)


def _owners(part: Columns, id_column: IdColumn | None) -> Integers:
    if id_column == "anonymous_id":
        return part.anonymous
    return part.users if id_column or part.users.all() else np.where(part.users, part.users, part.anonymous)
