"""Deleting everything that the store holds about one person, and nothing of anyone else."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import orjson
import sqlalchemy as sa

from quantab_platform.domain.batch import SLOT_MARK
from quantab_platform.domain.times import DAY_US
from quantab_platform.store import bulk, tables
from quantab_platform.store.blocks import blocks
from quantab_platform.store.database import Commit
from quantab_platform.store.events import rejects, rows, streams, users
from quantab_platform.store.events.rows import Record
from quantab_platform.store.events.streams import Stream
from quantab_platform.store.events.users import IdKind
from quantab_platform.store.tables import RECORDS, history
from quantab_platform.store.upkeep import holdings
from quantab_platform.store.upkeep.holdings import Person
from quantab_platform.store.upkeep.redaction import Redaction, holds_any, redact_records

Choice = Callable[[sa.Table], sa.ColumnElement[bool]]
# A row as it is to be, or None if it is to go.
Change = Callable[[Record], Record | None]


def erase(commit: Commit, person: Person) -> None:
    connection = commit.connection
    everything = streams.listing(connection)
    redaction = Redaction(person.texts, _own_values(connection, everything, person))
    for stream in everything:
        _change(commit, stream, person.owns, lambda record: None)
        if person.others:
            _change(commit, stream, person.lent, partial(_without_device, person, stream))
        if stream.kind == "events" and redaction.distinctive:
            _redact_dimensions(commit, stream, redaction)
    _erase_rejects(connection, person)
    redact_records(connection, redaction)
    for kind, ids in sorted(person.ids.items()):
        users.forget(commit, kind, ids)


def _own_values(connection: sa.Connection, everything: list[Stream], person: Person) -> Iterator[str]:
    """The values of dimensions on the rows that carry the person's ids."""
    ids = [stream.id for stream in everything if stream.kind == "events"]
    for table in (tables.events, history):
        for chosen in (person.owns, person.lent):
            labels = sa.select(table.c.label).distinct().where(table.c.stream_id.in_(ids), chosen(table))
            for label in connection.scalars(labels):
                yield from rows.labels_of("events", label).values()


def _change(commit: Commit, stream: Stream, chosen: Choice, change: Change) -> None:
    """Change or delete the chosen rows and their history, leaving nothing of them as they were."""
    connection, table = commit.connection, RECORDS[stream.kind]
    days, removed = set[int](), 0
    earlier = sa.select(history).where(history.c.stream_id == stream.id, chosen(history))
    for row in connection.execute(earlier).mappings().all():
        old = Record(**{name: row[name] for name in Record._fields})
        if (new := change(old)) != old:
            statement = history.delete() if new is None else history.update().values(new._asdict())
            connection.execute(statement.where(history.c.id == row["id"]))
            # Replaced rows may still lie, retracted, in the blocks of their own days.
            days.add(old.time_us // DAY_US)
    for page in rows.keyed_pages(lambda: nullcontext(connection), stream, chosen(table)):
        changed = {old: new for old in page if (new := change(old)) != old}
        kept = [new for new in changed.values() if new is not None]
        rows.remove(connection, stream.kind, list(changed))
        bulk.insert(connection, table, rows.by_column(kept, rows.fields(table)))
        blocks.revive(connection, stream.id, rows.to_columns(stream.kind, kept))
        days.update(old.time_us // DAY_US for old in changed)
        removed += len(changed) - len(kept)
    if days:
        blocks.purge(connection, stream.id, days)
        streams.shrank(commit, stream.id, removed, min(days) * DAY_US)


def _without_device(device: Person, stream: Stream, record: Record) -> Record:
    """A user's row less an erased anonymous id, which may be its owner, and ends an exposure's identity."""
    (key,), (text,) = device.devices, device.texts
    identity = record.identity
    if stream.kind == "exposures":
        identity = record.event_id.removesuffix(text)
    if stream.kind == "exposures" or record.owner_key == key:
        # The user may have a row with that identity already.
        identity += f"{SLOT_MARK}d{key}"
    return record._replace(
        owner_key=record.user_key if record.user_key and record.owner_key == key else record.owner_key,
        identity=identity,
        anonymous_key=None if record.anonymous_key == key else record.anonymous_key,
    )


def _redact_dimensions(commit: Commit, stream: Stream, redaction: Redaction) -> None:
    """Redact other people's rows, such as their views of this person's profile."""

    def redacted(record: Record) -> Record:
        old = rows.labels_of("events", record.label)
        new = {name: redaction.value(text) for name, text in old.items()}
        return record if new == old else record._replace(label=orjson.dumps(new).decode())

    # The blocks list their distinct values, which spares most streams a scan of their rows.
    parts = blocks.scan(commit.connection, stream.id, ("times", "labels"))
    values = (text for part in parts for column in part.labels.values() for text in column.names if text)
    is_mentioned = any(redaction.value(text) != text for text in values)

    def chosen(table: sa.Table) -> sa.ColumnElement[bool]:
        return holds_any(table.c.label, redaction.distinctive if is_mentioned or table is history else ())

    _change(commit, stream, chosen, redacted)


def _erase_rejects(connection: sa.Connection, person: Person) -> None:
    table = tables.rejects
    bulk.delete(connection, table, {"id": [reject.id for reject in holdings.own_rejects(connection, person)]})
    # Those that are left with an anonymous id of theirs have someone else's user id.
    anonymous_ids = set(person.ids.get(IdKind.ANONYMOUS, ()))
    beside = sa.select(*table.c["id", "anonymous_id", "content"]).where(table.c.anonymous_id.is_not(None))
    for reject in [row for row in connection.execute(beside) if row.anonymous_id in anonymous_ids]:
        cleared = {"anonymous_id": None, "content": rejects.without_anonymous_id(reject.content)}
        connection.execute(table.update().where(table.c.id == reject.id), cleared)
