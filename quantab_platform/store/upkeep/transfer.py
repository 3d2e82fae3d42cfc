"""Moving data out of a store: row by row with text ids, or whole into another store."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from quantab_platform.domain.times import from_us, iso
from quantab_platform.store import bulk
from quantab_platform.store.events import rows, users
from quantab_platform.store.events.rows import Record
from quantab_platform.store.events.streams import Stream
from quantab_platform.store.tables import RECORDS, blocks, counter, metadata

_BLOCKS_A_PAGE = 8


def as_file_rows(
    connection: sa.Connection, stream: Stream, records: Sequence[Record]
) -> list[dict[str, Any]]:
    """Rows with the fields that `ingest` reads."""
    keys = {key for record in records for key in (record.user_key, record.anonymous_key) if key}
    ids = users.ids_of(connection, list(keys))
    labels = {label: rows.labels_of(stream.kind, label) for label in {record.label for record in records}}
    return [
        {
            "user_id": ids.get(record.user_key or 0),
            "anonymous_id": ids.get(record.anonymous_key or 0),
            "timestamp": iso(from_us(record.time_us)),
            **(
                {"metric": stream.name, "value": record.value, "event_id": record.event_id}
                if stream.kind == "events"
                else {"experiment": stream.name}
            ),
            **labels[record.label],
        }
        for record in records
    ]


def file_rows(connection: sa.Connection, stream: Stream) -> Iterator[list[dict[str, Any]]]:
    for page in rows.pages(connection, RECORDS[stream.kind], stream.id):
        yield as_file_rows(connection, stream, page)


def is_empty(connection: sa.Connection) -> bool:
    tables = (table for table in metadata.tables.values() if table is not counter)
    return not any(connection.execute(table.select().limit(1)).first() for table in tables)


def copy_tables(source: sa.Connection, target: sa.Connection, advance: Callable[[int], object]) -> int:
    """Copy every table into an empty store of the same revision, and return the number of rows."""
    target.execute(counter.delete())
    copied = 0
    for table in metadata.sorted_tables:
        size = _BLOCKS_A_PAGE if table is blocks else rows.PAGE_ROWS
        keys = table.c.keys()
        for page in source.execute(table.select(), execution_options={"yield_per": size}).partitions():
            if table in RECORDS.values():
                bulk.insert(target, table, dict(zip(keys, zip(*page, strict=True), strict=True)))
            else:
                target.execute(table.insert(), [dict(zip(keys, row, strict=True)) for row in page])
            copied += len(page)
            advance(copied)
        if target.dialect.name == "postgresql" and (key := table.autoincrement_column) is not None:
            sequence = sa.func.pg_get_serial_sequence(table.name, key.name)
            target.execute(sa.select(sa.func.setval(sequence, sa.func.max(key))))
    return copied
