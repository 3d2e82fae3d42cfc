"""Everything that the store holds about one person: finding it, and deleting it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from quantab_platform.store import bulk
from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import DAY_US
from quantab_platform.store.database import Commit
from quantab_platform.store.events import rejects, rows, streams, users
from quantab_platform.store.events.rejects import StoredReject
from quantab_platform.store.events.rows import KEY, Record
from quantab_platform.store.events.streams import Stream
from quantab_platform.store.tables import RECORDS, history
from quantab_platform.store.tables import rejects as rejects_table


@dataclass(frozen=True)
class Holdings:
    """One person's ids and rows. `shared_ids` came with theirs, but with someone else's too."""

    ids: list[str]
    shared_ids: list[str]
    standing: dict[Stream, list[Record]]
    earlier: dict[Stream, list[Record]]
    rejects: list[StoredReject]


def holdings(connection: sa.Connection, external_id: str) -> Holdings:
    external_id = rejects.storable(external_id)
    key = users.keys_of(connection, [external_id]).get(external_id)
    own, shared = (set(), set()) if key is None else _own_and_shared(connection, key)
    names = users.ids_of(connection, list(own | shared))
    ids = sorted({external_id, *(names[key] for key in own)})
    standing, earlier = {}, {}
    for stream in streams.listing(connection):
        standing[stream] = _carrying(connection, RECORDS[stream.kind], stream, own, shared)
        earlier[stream] = _carrying(connection, history, stream, own, shared)
    return Holdings(ids, sorted(names[key] for key in shared), standing, earlier, _rejects(connection, ids))


def erase(commit: Commit, held: Holdings) -> None:
    connection = commit.connection
    for stream, standing in held.standing.items():
        earlier = held.earlier[stream]
        if not standing and not earlier:
            continue
        rows.remove(connection, stream.kind, standing)
        bulk.delete(connection, history, rows.by_column(earlier, (*KEY, "serial")))
        # Replaced rows may still lie, retracted, in the blocks of their own days.
        blocks.purge(connection, stream.id, {record.time_us // DAY_US for record in standing + earlier})
        streams.shrank(commit, stream.id, len(standing))
    bulk.delete(connection, rejects_table, {"id": [reject.id for reject in held.rejects]})
    users.forget(commit, held.ids)


def _own_and_shared(connection: sa.Connection, key: int) -> tuple[set[int], set[int]]:
    """One person's keys, and those shared with others. A device of several users is no one's own."""
    own, shared = {key}, set[int]()
    owners = users.linked(connection, key, to="user_key")
    (own if len(owners) == 1 else shared).update(owners)
    for user in list(own):
        for anonymous in users.linked(connection, user, to="anonymous_key"):
            (own if len(users.linked(connection, anonymous, to="user_key")) == 1 else shared).add(anonymous)
    return own, shared - own


def _carrying(
    connection: sa.Connection, table: sa.Table, stream: Stream, own: set[int], shared: set[int]
) -> list[Record]:
    owners = list(own | shared)
    found = rows.matching(connection, table, {"stream_id": [stream.id] * len(owners), "owner_key": owners})
    return [record for _, record in found if record.user_key in own or record.anonymous_key in own]


def _rejects(connection: sa.Connection, ids: Sequence[str]) -> list[StoredReject]:
    """Rejects under these ids, and lines too broken to have an id that hold one of them as a whole field."""
    column = rejects_table.c
    unattributed = column.user_id.is_(None) & column.anonymous_id.is_(None)
    mentioned = sa.or_(*(column.content.contains(text, autoescape=True) for text in ids))
    query = rejects_table.select().where(
        column.user_id.in_(ids) | column.anonymous_id.in_(ids) | (unattributed & mentioned)
    )
    field = re.compile(rf"(?<![\w.:-])({'|'.join(map(re.escape, ids))})(?![\w.:-])")
    found = (StoredReject(*row) for row in connection.execute(query))
    return [
        reject for reject in found if reject.user_id or reject.anonymous_id or field.search(reject.content)
    ]
