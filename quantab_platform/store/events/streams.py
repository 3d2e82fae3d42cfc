"""Streams: the events of one metric, or the exposures of one experiment. Data may precede definitions."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.codec import Document
from quantab_platform.domain.times import HOUR_US, from_us
from quantab_platform.store import bulk
from quantab_platform.store.blocks import blocks
from quantab_platform.store.database import Commit
from quantab_platform.store.tables import changes, streams

_EVER_US = -(2**31) * HOUR_US


@dataclass(frozen=True)
class Stream(Document):
    """One metric's events or one experiment's exposures. `last_commit` moves with every change to them."""

    json_names = dict.fromkeys(("id", "first_commit", "last_commit", "newest_us", "received_us"))
    json_extras = ("newest",)

    id: int
    kind: Kind
    name: str
    rows: int
    first_commit: int
    last_commit: int
    newest_us: int | None
    received_us: int

    @property
    def newest(self) -> datetime | None:
        return None if self.newest_us is None else from_us(self.newest_us)


_FIND = streams.select().where(streams.c.kind == sa.bindparam("kind"), streams.c.name == sa.bindparam("name"))
_NEWEST = sa.bindparam("newest", type_=sa.BigInteger)
_GROW = (
    streams.update()
    .where(streams.c.id == sa.bindparam("stream"))
    .values(
        rows=streams.c.rows + sa.bindparam("added"),
        last_commit=sa.bindparam("commit"),
        received_us=sa.bindparam("now"),
        newest_us=sa.case((streams.c.newest_us > _NEWEST, streams.c.newest_us), else_=_NEWEST),
    )
)
_NOTE_CHANGE = sa.text(
    f"INSERT INTO {changes.name} VALUES (:stream, :hour, :commit) "
    "ON CONFLICT (stream_id, hour) DO UPDATE SET commit_number = excluded.commit_number"
)


def find(connection: sa.Connection, kind: Kind, name: str) -> Stream | None:
    row = connection.execute(_FIND, {"kind": kind, "name": name}).first()
    return None if row is None else Stream(*row)


def listing(connection: sa.Connection, kind: Kind | None = None, *, changed_since: int = 0) -> list[Stream]:
    query = (
        streams.select().where(streams.c.last_commit > changed_since).order_by(streams.c.kind, streams.c.name)
    )
    return [
        Stream(*row) for row in connection.execute(query.where(streams.c.kind == kind) if kind else query)
    ]


def events_changed_from(connection: sa.Connection, commit_number: int) -> dict[str, int]:
    """For each metric that a later commit changed, the start of the earliest hour that it may have."""
    later = (changes.c.stream_id == streams.c.id, changes.c.commit_number > commit_number)
    first_hour = sa.select(changes.c.hour).where(*later).order_by(changes.c.hour).limit(1).scalar_subquery()
    query = sa.select(streams.c.name, first_hour).where(
        streams.c.kind == "events", streams.c.last_commit > commit_number
    )
    return {name: hour * HOUR_US for name, hour in connection.execute(query) if hour is not None}


def last_commit_before(connection: sa.Connection, stream: Stream, end_us: int | None) -> int:
    """The last commit that may have changed a row from before `end_us`, to the hour; 0 if there is none."""
    if end_us is None:
        return stream.last_commit
    earlier = (changes.c.stream_id == stream.id, changes.c.hour <= (end_us - 1) // HOUR_US)
    return connection.scalar(sa.select(sa.func.max(changes.c.commit_number)).where(*earlier)) or 0


def ensure(commit: Commit, kind: Kind, names: Iterable[str]) -> dict[str, int]:
    """Each name's stream id, adding the streams that are new."""
    wanted = list(dict.fromkeys(names))
    found = bulk.lookup(commit.connection, streams, {"kind": [kind] * len(wanted), "name": wanted}, ["id"])
    ids = {wanted[position]: stream_id for position, stream_id in found}
    for name in wanted:
        if name not in ids:
            new = streams.insert().values(
                kind=kind,
                name=name,
                rows=0,
                first_commit=commit.number,
                last_commit=commit.number,
                received_us=commit.at_us,
            )
            ids[name] = commit.connection.execute(new.returning(streams.c.id)).scalar_one()
    return ids


def grew(commit: Commit, stream_id: int, added: int, oldest_us: int, newest_us: int) -> None:
    change = {"stream": stream_id, "commit": commit.number}
    commit.connection.execute(_NOTE_CHANGE, {**change, "hour": oldest_us // HOUR_US})
    commit.connection.execute(_GROW, {**change, "added": added, "now": commit.at_us, "newest": newest_us})


def shrank(commit: Commit, stream_id: int, removed: int, oldest_us: int | None = _EVER_US) -> None:
    """Note that rows from `oldest_us` on went or changed. With None, no experiment needed them."""
    if oldest_us is not None:
        change = {"stream": stream_id, "hour": oldest_us // HOUR_US, "commit": commit.number}
        commit.connection.execute(_NOTE_CHANGE, change)
    commit.connection.execute(
        streams.update()
        .where(streams.c.id == stream_id)
        .values(
            rows=streams.c.rows - removed,
            last_commit=commit.number,
            newest_us=blocks.newest_us(commit.connection, stream_id),
        )
    )
