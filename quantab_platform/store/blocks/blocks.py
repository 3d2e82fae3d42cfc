"""Column blocks: a copy of each stream's rows that is quick to read, kept in the rows' transaction.

New rows land in loose blocks, which may span any time. Once there are enough, they are split by day. Blocks
of a like size merge, so a row is rewritten only a few times. A replaced row stays in its block and is
cancelled by its serial in a retraction block, until its day has enough retractions to be worth a rewrite.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from quantab_platform.domain.times import DAY_US
from quantab_platform.store import bulk
from quantab_platform.store.blocks.encoding import FIELDS, Columns, Integers, concatenate, groups
from quantab_platform.store.cache import Cache
from quantab_platform.store.tables import blocks

# Sorts before every real day, so that one range of the index holds the loose blocks alone.
LOOSE = -(2**31)
# A block this large no longer merges, which bounds a writer's time and memory.
FULL_ROWS = 32_768
SPILL_ROWS = 131_072
FAN_IN = 8
MIN_RETRACTIONS = 1_000
_FETCH_ROWS = 131_072
_FETCH_BLOCKS = 200


class Block(NamedTuple):
    """A block's place and span, without its rows."""

    id: int
    day: int
    retraction: bool
    rows: int
    first_us: int
    last_us: int


_LISTING = sa.select(*(blocks.c[name] for name in Block._fields)).where(
    blocks.c.stream_id == sa.bindparam("stream"),
    blocks.c.day.between(sa.bindparam("first"), sa.bindparam("last")),
)
_INSERT = blocks.insert()


def append(connection: sa.Connection, stream_id: int, rows: Columns) -> None:
    if not len(rows):
        return
    loose = _listing(connection, stream_id, LOOSE, LOOSE)
    if len(rows) + sum(block.rows for block in loose) < SPILL_ROWS:
        _add(connection, stream_id, LOOSE, rows, loose)
        return
    rows = concatenate([*_withdraw(connection, loose), rows])
    for day, part in groups(rows.times // DAY_US):
        peers = [block for block in _listing(connection, stream_id, day, day) if not block.retraction]
        _add(connection, stream_id, day, rows.take(part), peers)


def retract(connection: sa.Connection, stream_id: int, rows: Columns) -> None:
    """Cancel rows, given their times and serials."""
    crowded = []
    for day, part in groups(rows.times // DAY_US):
        listed = _listing(connection, stream_id, day, day)
        peers = [block for block in listed if block.retraction]
        _add(connection, stream_id, day, rows.take(part), peers, retraction=True)
        pending = len(part) + sum(block.rows for block in peers)
        if pending >= max(MIN_RETRACTIONS, sum(block.rows for block in listed) // FAN_IN):
            crowded.append(day)
    purge(connection, stream_id, crowded)


def purge(connection: sa.Connection, stream_id: int, days: Iterable[int]) -> None:
    """Rewrite these days' blocks without their retracted rows."""
    listed = [block for day in set(days) for block in _listing(connection, stream_id, day, day)]
    retractions = [block for block in listed if block.retraction]
    if not retractions:
        return
    gone = _serials_by_day(connection, retractions)
    for block in _listing(connection, stream_id, LOOSE, LOOSE) + listed:
        if block.retraction or block.day not in gone:
            continue
        (only_serials,) = _read(connection, [block], ("times", "serials"))
        stays = np.isin(only_serials.serials, gone[block.day], invert=True)
        if not stays.all():
            (rows,) = _withdraw(connection, [block])
            if stays.any():
                _add(connection, stream_id, block.day, rows.take(np.flatnonzero(stays)), [])
    bulk.delete(connection, blocks, {"id": [block.id for block in retractions]})


def revive(connection: sa.Connection, stream_id: int, rows: Columns) -> None:
    """Append rows that stood here before, whose old retractions must not cancel them again."""
    stale = []
    for day, part in groups(rows.times // DAY_US):
        retractions = [block for block in _listing(connection, stream_id, day, day) if block.retraction]
        if retractions and np.isin(rows.serials[part], _serials_by_day(connection, retractions)[day]).any():
            stale.append(day)
    purge(connection, stream_id, stale)
    append(connection, stream_id, rows)


def drop(connection: sa.Connection, stream_id: int) -> None:
    connection.execute(blocks.delete().where(blocks.c.stream_id == stream_id))


def scan(
    connection: sa.Connection,
    stream_id: int,
    fields: Sequence[str] = FIELDS,
    start_us: int | None = None,
    end_us: int | None = None,
) -> Iterator[Columns]:
    """The standing rows of every block that overlaps [start, end). The caller trims them to that range."""
    return standing(connection, overlapping(connection, stream_id, start_us, end_us), fields)


def standing(
    connection: sa.Connection, listed: Sequence[Block], fields: Sequence[str], cache: Cache | None = None
) -> Iterator[Columns]:
    """These blocks' rows, less those that the retractions among them cancel.

    A writer must pass no `cache`, since the ids of a commit that fails are given out again.
    """
    gone = _serials_by_day(connection, [block for block in listed if block.retraction])
    held = [block for block in listed if not block.retraction]
    yield from _read(connection, [block for block in held if block.day not in gone], fields, cache)
    touched = [block for block in held if block.day in gone]
    read = _read(connection, touched, sorted({*fields, "serials"}), cache)
    for block, rows in zip(touched, read, strict=True):
        yield rows.take(np.flatnonzero(np.isin(rows.serials, gone[block.day], invert=True)))


def overlapping(
    connection: sa.Connection, stream_id: int, start_us: int | None, end_us: int | None
) -> list[Block]:
    """Blocks that may hold rows in [start, end), and their days' retractions, by rising id."""
    start = -(2**62) if start_us is None else start_us
    end = 2**62 if end_us is None else end_us
    listed = _listing(connection, stream_id, LOOSE, LOOSE)
    listed += _listing(connection, stream_id, start // DAY_US, end // DAY_US)
    return sorted(
        block for block in listed if block.retraction or (block.last_us >= start and block.first_us < end)
    )


def settled(listed: Sequence[Block]) -> list[Block]:
    """The days' blocks, which new rows leave alone, and those retractions that may cancel a row of theirs."""
    days = [block for block in listed if block.day != LOOSE and not block.retraction]
    return days + [
        block
        for block in listed
        if block.retraction
        and any(other.first_us <= block.last_us and block.first_us <= other.last_us for other in days)
    ]


def newest_us(connection: sa.Connection, stream_id: int) -> int | None:
    """The time of the stream's latest standing row."""
    newest = None
    for block in sorted(overlapping(connection, stream_id, None, None), key=lambda block: -block.last_us):
        if newest is not None and block.last_us <= newest:
            break
        if not block.retraction:
            near = scan(connection, stream_id, ("times",), block.first_us, block.last_us + 1)
            times = [rows.times[rows.times >= block.first_us] for rows in near]
            newest = max((int(part.max()) for part in times if len(part)), default=newest)
    return newest


def _listing(connection: sa.Connection, stream_id: int, first_day: int, last_day: int) -> list[Block]:
    found = connection.execute(_LISTING, {"stream": stream_id, "first": first_day, "last": last_day})
    return [Block(*row) for row in found]


def _add(
    connection: sa.Connection,
    stream_id: int,
    day: int,
    rows: Columns,
    peers: list[Block],
    *,
    retraction: bool = False,
) -> None:
    """Store one block, merged with its peers of the same size class once there are enough of them."""
    while len(rows) < FULL_ROWS:
        size = _size_class(len(rows))
        alike = [block for block in peers if block.rows < FULL_ROWS and _size_class(block.rows) <= size]
        if sum(_size_class(block.rows) == size for block in alike) < FAN_IN - 1:
            break
        rows = concatenate([*_withdraw(connection, alike), rows])
        peers = [block for block in peers if block not in alike]
    if day != LOOSE and not retraction:
        # In user order, an analysis walks its per-user arrays forwards instead of at random.
        rows = rows.take(np.argsort(np.where(rows.users, rows.users, rows.anonymous), kind="stable"))
    place = {"stream_id": stream_id, "day": day, "retraction": retraction, "rows": len(rows)}
    span = {"first_us": int(rows.times.min()), "last_us": int(rows.times.max())}
    connection.execute(_INSERT, place | span | rows.pack())


def _size_class(rows: int) -> int:
    return (rows.bit_length() - 1) // (FAN_IN.bit_length() - 1)


def _read(
    connection: sa.Connection, listed: Sequence[Block], fields: Sequence[str], cache: Cache | None = None
) -> Iterator[Columns]:
    """The blocks by rising id, fetched a few at a time."""
    for batch in _batches(sorted(listed)):
        found = {block: cache.get((block, *fields)) if cache else () for block in batch}
        if missing := [block for block in batch if not found[block]]:
            fetched = bulk.fetch_blobs(connection, blocks, [block.id for block in missing], fields)
            for block, blobs in zip(missing, fetched, strict=True):
                found[block] = blobs
                if cache:
                    cache.offer((block, *fields), blobs, sum(map(len, blobs)))
        for blobs in found.values():
            yield Columns.unpack(dict(zip(fields, blobs, strict=True)))


def _batches(listed: Sequence[Block]) -> Iterator[list[Block]]:
    batch, rows = [], 0
    for block in listed:
        batch.append(block)
        rows += block.rows
        if rows >= _FETCH_ROWS or len(batch) == _FETCH_BLOCKS or block is listed[-1]:
            yield batch
            batch, rows = [], 0


def _withdraw(connection: sa.Connection, listed: Sequence[Block]) -> list[Columns]:
    parts = list(_read(connection, listed, FIELDS))
    bulk.delete(connection, blocks, {"id": [block.id for block in listed]})
    return parts


def _serials_by_day(connection: sa.Connection, retractions: list[Block]) -> dict[int, Integers]:
    """Retracted serials for each day. A loose block may hold a row of any day, so LOOSE has them all."""
    parts = defaultdict(list)
    read = _read(connection, retractions, ("times", "serials"))
    for block, rows in zip(sorted(retractions), read, strict=True):
        parts[block.day].append(rows.serials)
        parts[LOOSE].append(rows.serials)
    return {day: np.concatenate(serials) for day, serials in parts.items()}


def rows_since(connection: sa.Connection, since_us: int) -> float:
    """About how many rows of any stream are from this time on, taking a block's to be evenly spread."""
    query = sa.select(blocks.c.rows, blocks.c.first_us, blocks.c.last_us).where(
        blocks.c.last_us >= since_us, ~blocks.c.retraction
    )
    return float(
        sum(
            rows * min(1, (last_us - since_us + 1) / (last_us - first_us + 1))
            for rows, first_us, last_us in connection.execute(query)
        )
    )
