"""A metric's events for all users, whatever experiments they are in."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import sqlalchemy as sa

from quantab_platform.domain.experiment import IdColumn
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.text import shell_word, suggestion
from quantab_platform.domain.times import duration_us
from quantab_platform.errors import NotFoundError
from quantab_platform.evidence.stored.joining import matching, with_failures
from quantab_platform.stats.reduce.user_codes import Codes, compact
from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import Columns, Floats, Integers
from quantab_platform.store.events import streams


@dataclass(frozen=True)
class Population:
    """A metric's events, with user codes from 0 to `size` − 1 and values lowered to its cap."""

    users: Codes
    times_us: Integers
    values: Floats
    size: int


def read_population(
    connection: sa.Connection,
    metric: Metric,
    id_column: IdColumn | None = None,
    recent: timedelta | None = None,
) -> Population:
    """Every event, or those of the `recent` time up to the metric's newest.

    Without `id_column`, an event belongs to its user_id or, failing that, to its anonymous_id.
    """
    stream = streams.find(connection, "events", metric.stream)
    if stream is None or stream.newest_us is None:
        known = [each.name for each in streams.listing(connection, "events") if each.rows]
        raise NotFoundError(
            f"The store has no events of {metric.stream!r}.{suggestion(metric.stream, known)} "
            f"Load some with `quantab ingest events FILE --metric {shell_word(metric.stream)}`."
        )
    start_us = None if recent is None else stream.newest_us - duration_us(recent) + 1
    fields = ("users", "anonymous", "times", "amounts", *(["labels"] if metric.where else []))
    # Filled in place: joining the blocks afterwards would hold every event twice.
    keys, times = np.empty(stream.rows, np.int64), np.empty(stream.rows, np.int64)
    values = np.empty(stream.rows)
    count = 0
    for part in blocks.scan(connection, stream.id, fields, start_us):
        owners = _owners(part, id_column)
        keep = (owners != 0) & matching(part, metric.where)
        if start_us is not None:
            keep &= part.times >= start_us
        rows = slice(None) if keep.all() else np.flatnonzero(keep)
        filled = slice(count, count + int(np.count_nonzero(keep)))
        keys[filled], times[filled], values[filled] = owners[rows], part.times[rows], part.amounts[rows]
        count = filled.stop
    values = with_failures(values[:count], metric)
    if metric.cap is not None:
        np.minimum(values[:count], metric.cap, out=values[:count])
    users, size = compact(keys[:count])
    return Population(users, times[:count], values[:count], size)


def _owners(part: Columns, id_column: IdColumn | None) -> Integers:
    if id_column == "anonymous_id":
        return part.anonymous
    return part.users if id_column or part.users.all() else np.where(part.users, part.users, part.anonymous)
