"""Deleting what is older than a cutoff, in short commits."""

from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from quantab_platform.store import bulk
from quantab_platform.store.blocks import blocks
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.events import rows, streams
from quantab_platform.store.events.rows import Record
from quantab_platform.store.events.streams import Stream
from quantab_platform.store.events.users import ERASED_USER
from quantab_platform.store.tables import RECORDS, history, links, rejects, users
from quantab_platform.store.tables import blocks as blocks_table
from quantab_platform.store.tables import streams as streams_table


def earliest_us(connection: sa.Connection) -> dict[int, int]:
    """For each stream that has blocks, the earliest time in them."""
    return _earliest(connection, blocks_table.c.first_us)


def earliest_history_us(connection: sa.Connection) -> dict[int, int]:
    return _earliest(connection, history.c.time_us)


def _earliest(connection: sa.Connection, time: sa.Column[int]) -> dict[int, int]:
    stream_id = time.table.c.stream_id
    firsts = connection.execute(sa.select(stream_id, sa.func.min(time)).group_by(stream_id))
    return {row[0]: row[1] for row in firsts}


def expired_pages(store: Store, stream: Stream, cutoff_us: int) -> Iterable[list[Record]]:
    with store.read() as connection:
        # The blocks tell at once whether the rows are worth a scan.
        if not blocks.overlapping(connection, stream.id, None, cutoff_us):
            return []
    return rows.keyed_pages(store.read, stream, RECORDS[stream.kind].c.time_us < cutoff_us)


def delete_page(commit: Commit, stream: Stream, page: Sequence[Record]) -> int:
    standing = rows.still_standing(commit.connection, stream.kind, page)
    rows.remove(commit.connection, stream.kind, standing)
    streams.shrank(commit, stream.id, len(standing), oldest_us=None)
    _drop_unused_ids(commit.connection, {record.user_key or record.owner_key for record in standing})
    return len(standing)


def delete_traces(store: Store, stream: Stream, cutoff_us: int) -> None:
    """Delete the old history, and the old rows that only retractions hide."""
    with store.write() as commit:
        old = history.delete().where(history.c.stream_id == stream.id, history.c.time_us < cutoff_us)
        owners = commit.connection.scalars(
            old.returning(sa.func.coalesce(history.c.user_key, history.c.owner_key))
        )
        _drop_unused_ids(commit.connection, set(owners))
        listed = blocks.overlapping(commit.connection, stream.id, None, cutoff_us)
    for day in {block.day for block in listed if block.retraction}:
        with store.write() as commit:
            blocks.purge(commit.connection, stream.id, [day])


def delete_rejects(commit: Commit, cutoff_us: int) -> int:
    return commit.connection.execute(rejects.delete().where(rejects.c.received_us < cutoff_us)).rowcount


def _drop_unused_ids(connection: sa.Connection, keys: set[int]) -> None:
    """Delete the ids that no row uses any more, since an id is personal data too."""
    any_stream = sa.select(streams_table.c.id)
    key = users.c.user_key
    devices = sa.select(links.c.anonymous_key).where(links.c.user_key == key).correlate(users)
    in_use = [sa.exists().where(links.c.anonymous_key == key, links.c.user_key != ERASED_USER)]
    for table in (*RECORDS.values(), history):
        stored = sa.exists().where(table.c.stream_id.in_(any_stream))
        # An event that was revised across a login lies under its anonymous id.
        in_use += [
            stored.where(table.c.owner_key == key),
            stored.where(table.c.owner_key.in_(devices), table.c.user_key == key),
        ]
    pending = sorted(keys)
    while pending:
        page, pending = pending[: rows.PAGE_ROWS], pending[rows.PAGE_ROWS :]
        unused = users.delete().where(users.c.user_key.in_(page), ~sa.or_(*in_use))
        gone = {"user_key": list(connection.scalars(unused.returning(users.c.user_key)))}
        pending += [anonymous for _, anonymous in bulk.lookup(connection, links, gone, ["anonymous_key"])]
        bulk.delete(connection, links, gone)
        bulk.delete(connection, links, {"anonymous_key": gone["user_key"]})
