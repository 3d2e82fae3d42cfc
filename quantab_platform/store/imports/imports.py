"""The record of each file that was loaded, and how far it got."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.codec import Document
from quantab_platform.domain.times import from_us, iso
from quantab_platform.errors import ConflictError, NotFoundError
from quantab_platform.store import bulk
from quantab_platform.store.database import Commit
from quantab_platform.store.events.rejects import storable
from quantab_platform.store.tables import import_streams, imports

ImportState = Literal["running", "finished", "undoing", "undone"]


@dataclass(frozen=True)
class Import(Document):
    """One file's load. `position` of its staged rows are committed, and `counts` is what became of them.

    `first_us` and `last_us` span the usable times of the whole file, committed or not. They are None if it
    has none, or if release 0.1.0 loaded it.
    """

    json_names = dict.fromkeys(
        ("fingerprint", "started_us", "touched_us", "position", "counts", "first_us", "last_us")
    )

    id: int
    kind: Kind
    source: str
    fingerprint: str
    state: ImportState
    started_us: int
    touched_us: int
    position: int
    counts: dict[str, int]
    first_us: int | None
    last_us: int | None

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "started": iso(from_us(self.started_us)), **self.counts}


def begin(
    commit: Commit,
    kind: Kind,
    source: str,
    fingerprint: str,
    *,
    first_us: int | None = None,
    last_us: int | None = None,
) -> Import:
    """The import for a file with these options: the same one as before, unless that was undone.

    A `running` one resumes at its position. A `finished` one is being loaded again, and keeps its counts.
    """
    same = imports.select().where(
        imports.c.fingerprint == fingerprint, imports.c.kind == kind, imports.c.state != "undone"
    )
    if row := commit.connection.execute(same).first():
        record = _refuse_undone(Import(*row))
        # The span may be unknown so far, or longer now: a time that was too far ahead becomes usable.
        _update(commit, record.id, first_us=first_us, last_us=last_us)
        return get(commit.connection, record.id)
    new = imports.insert().values(
        kind=kind,
        source=storable(source),
        fingerprint=fingerprint,
        state="running",
        started_us=commit.at_us,
        touched_us=commit.at_us,
        position=0,
        counts={},
        first_us=first_us,
        last_us=last_us,
    )
    return get(commit.connection, commit.connection.execute(new.returning(imports.c.id)).scalar_one())


def progress(commit: Commit, import_id: int, position: int, counts: Mapping[str, int]) -> None:
    """Record, in a chunk's own commit, how far the import has come and its totals so far."""
    record = _refuse_undone(get(commit.connection, import_id))
    if record.state == "running" and position >= record.position:
        _update(commit, import_id, position=position, counts=dict(counts))


def finish(commit: Commit, import_id: int) -> None:
    _refuse_undone(get(commit.connection, import_id))
    set_state(commit, import_id, "finished")


def set_state(commit: Commit, import_id: int, state: ImportState) -> None:
    _update(commit, import_id, state=state)


def get(connection: sa.Connection, import_id: int) -> Import:
    query = imports.select().where(imports.c.id == import_id)
    row = connection.execute(query).first() if 0 < import_id < 2**31 else None
    if row is None:
        raise NotFoundError(f"There is no import {import_id}. See `quantab ingest list`.")
    return Import(*row)


def listing(connection: sa.Connection, *states: ImportState) -> list[Import]:
    query = imports.select().where(imports.c.state.in_(states)) if states else imports.select()
    return [Import(*row) for row in connection.execute(query.order_by(imports.c.id))]


def unfinished(connection: sa.Connection) -> list[Import]:
    return listing(connection, "running", "undoing")


def undone_ids(connection: sa.Connection) -> set[int]:
    return {record.id for record in listing(connection, "undoing", "undone")}


def stream_ids(connection: sa.Connection, import_id: int) -> set[int]:
    """The streams that the import has had rows for."""
    query = sa.select(import_streams.c.stream_id).where(import_streams.c.import_id == import_id)
    return set(connection.scalars(query))


def add_streams(connection: sa.Connection, import_id: int, ids: Iterable[int]) -> None:
    new = list(set(ids) - stream_ids(connection, import_id))
    bulk.insert(connection, import_streams, {"stream_id": new}, {"import_id": import_id})


def _update(commit: Commit, import_id: int, **values: object) -> None:
    commit.connection.execute(
        imports.update().where(imports.c.id == import_id).values(touched_us=commit.at_us, **values)
    )


def _refuse_undone(record: Import) -> Import:
    if record.state in ("undoing", "undone"):
        raise ConflictError(
            f"Import {record.id} of {record.source} is being undone. "
            f"Complete that with `quantab ingest undo {record.id}`, then load the file again."
        )
    return record
