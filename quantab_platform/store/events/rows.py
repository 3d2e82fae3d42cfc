"""Whole rows of events, exposures and history: reading, moving, and turning them into columns."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import orjson
import sqlalchemy as sa

from quantab_platform.domain.batch import SLOT_MARK, Kind
from quantab_platform.store import bulk
from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import Columns, Labels, groups
from quantab_platform.store.database import Commit
from quantab_platform.store.events.streams import Stream
from quantab_platform.store.tables import RECORDS, history

KEY = ("stream_id", "owner_key", "identity")
PAGE_ROWS = 20_000


class Record(NamedTuple):
    """A stored event or exposure. `label` is an event's dimensions as JSON, or an exposure's variant."""

    stream_id: int
    owner_key: int
    identity: str
    user_key: int | None
    anonymous_key: int | None
    time_us: int
    skew_us: int
    received_us: int
    serial: int
    commit_number: int
    import_id: int | None
    label: str | None
    value: float | None = None

    @property
    def key(self) -> tuple[int, int, str]:
        return self.stream_id, self.owner_key, self.identity

    @property
    def event_id(self) -> str:
        return self.identity.partition(SLOT_MARK)[0]

    @property
    def client_us(self) -> int:
        """The time on the sender's clock. It orders revisions, since correction cannot change it."""
        return self.time_us - self.skew_us

    @property
    def rank(self) -> tuple[int, bool]:
        """Which version of an event stands. At one time, that from after a login is taken to be the later."""
        return self.client_us, self.user_key is not None


def fields(table: sa.Table) -> list[str]:
    return [name for name in Record._fields if name in table.c]


def by_column(records: Sequence[Record], names: Sequence[str]) -> dict[str, Sequence[Any]]:
    return {name: list(map(attrgetter(name), records)) for name in names}


def matching(
    connection: sa.Connection, table: sa.Table, keys: Mapping[str, Sequence[Any]], *, slots: bool = False
) -> list[tuple[int, Record]]:
    """The rows that match the keys, each with its key's position."""
    found = bulk.lookup(connection, table, keys, fields(table), slots=slots)
    return [(row[0], Record(*row[1:])) for row in found]


def still_standing(connection: sa.Connection, kind: Kind, page: Sequence[Record]) -> list[Record]:
    """Those rows of a page, read in an earlier snapshot, that nobody has replaced or removed since."""
    found = matching(connection, RECORDS[kind], by_column(page, KEY))
    return [record for position, record in found if record == page[position]]


def pages(
    connection: sa.Connection, table: sa.Table, stream_id: int, *conditions: sa.ColumnElement[bool]
) -> Generator[list[Record]]:
    """A stream's rows, a page at a time."""
    query = _of_stream(table, stream_id).where(*conditions)
    with connection.execute(query, execution_options={"yield_per": PAGE_ROWS}) as result:
        for page in result.partitions():
            yield [Record(*row) for row in page]


def keyed_pages(
    read: Callable[[], AbstractContextManager[sa.Connection]],
    stream: Stream,
    condition: sa.ColumnElement[bool],
) -> Iterator[list[Record]]:
    """Pages in key order, each from a new `read`, for work that changes rows between them."""
    table = RECORDS[stream.kind]
    place = sa.tuple_(table.c.owner_key, table.c.identity)
    query = first = _of_stream(table, stream.id).where(condition).order_by(*table.c[KEY]).limit(PAGE_ROWS)
    while True:
        with read() as connection:
            page = [Record(*row) for row in connection.execute(query)]
        if not page:
            return
        yield page
        query = first.where(place > sa.tuple_(sa.literal(page[-1].owner_key), sa.literal(page[-1].identity)))


def _of_stream(table: sa.Table, stream_id: int) -> sa.Select[*tuple[Any, ...]]:
    return sa.select(*(table.c[name] for name in fields(table))).where(table.c.stream_id == stream_id)


def scan_as_of(connection: sa.Connection, stream: Stream, commit_number: int) -> Iterator[Columns]:
    """The stream as it stood at a commit, from the rows and their history rather than the blocks."""
    table = RECORDS[stream.kind]
    retired_later = (history.c.commit_number <= commit_number, history.c.retired_commit > commit_number)
    for page in pages(connection, table, stream.id, table.c.commit_number <= commit_number):
        yield to_columns(stream.kind, page)
    for page in pages(connection, history, stream.id, *retired_later):
        yield to_columns(stream.kind, page)


def labels_of(kind: Kind, label: str | None) -> dict[str, str]:
    if label is None:
        return {}
    return {"variant": label} if kind == "exposures" else dict(orjson.loads(label))


def to_columns(kind: Kind, records: Sequence[Record]) -> Columns:
    texts = Labels.of([record.label for record in records])
    parsed = [labels_of(kind, text) for text in texts.names]
    labels = {}
    for name in dict.fromkeys(name for label in parsed for name in label):
        distinct = Labels.of([label.get(name) for label in parsed])
        labels[name] = Labels(distinct.names, distinct.codes.take(texts.codes))
    return Columns(
        users=np.array([record.user_key or 0 for record in records], np.int64),
        anonymous=np.array([record.anonymous_key or 0 for record in records], np.int64),
        times=np.array([record.time_us for record in records], np.int64),
        amounts=np.array([record.value or 0 for record in records], np.float64),
        serials=np.array([record.serial for record in records], np.int64),
        labels=labels,
    )


def remember(commit: Commit, records: Sequence[Record]) -> None:
    """Add rows to the history, as standing until this commit."""
    bulk.insert(
        commit.connection, history, by_column(records, Record._fields), {"retired_commit": commit.number}
    )


def remove(connection: sa.Connection, kind: Kind, records: Sequence[Record]) -> None:
    """Delete standing rows, and cancel them in the blocks."""
    if not records:
        return
    bulk.delete(connection, RECORDS[kind], by_column(records, KEY))
    cancelled = Columns(
        times=np.array([record.time_us for record in records], np.int64),
        serials=np.array([record.serial for record in records], np.int64),
    )
    for stream_id, part in groups(np.array([record.stream_id for record in records])):
        blocks.retract(connection, stream_id, cancelled.take(part))
