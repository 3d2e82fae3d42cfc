"""Looking after the database: upgrades, backups, moves, checks and retention."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import sqlalchemy as sa

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.codec import Document
from quantab_platform.errors import ConflictError, UnsupportedError, writing
from quantab_platform.lifecycle.retention import Expired, apply_retention
from quantab_platform.store import migrate
from quantab_platform.store.blocks import audit
from quantab_platform.store.database import Store, commit_number
from quantab_platform.store.events import streams
from quantab_platform.store.events.streams import Stream
from quantab_platform.store.upkeep import transfer


@dataclass(frozen=True)
class Upgrade(Document):
    """The schema's revision before and after an upgrade. `previous` is None if the store was created."""

    previous: str | None
    revision: str


@dataclass(frozen=True, kw_only=True)
class StoreStatus(Document):
    url: str
    revision: str
    commit: int
    streams: list[Stream]


@dataclass(frozen=True, kw_only=True)
class StreamCheck:
    """The check of one stream. `problem` says how its blocks differed from its rows before any rebuild."""

    kind: Kind
    name: str
    rows: int
    problem: str | None
    rebuilt: bool


@dataclass(frozen=True)
class DatabaseCheck(Document):
    ok: bool
    streams: list[StreamCheck]
    file_damage: list[str]


class Database:
    """The store's upkeep, as `Platform.db`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def upgrade(self) -> Upgrade:
        """Create the store, or bring it to this release's schema. Safe to run twice, and twice at once."""
        return Upgrade(self._store.upgrade(), migrate.revisions()[-1])

    def status(self) -> StoreStatus:
        with self._store.read() as connection:
            return StoreStatus(
                url=self._store.where,
                revision=migrate.revisions()[-1],
                commit=commit_number(connection),
                streams=streams.listing(connection),
            )

    def backup(self, path: str | Path) -> Path:
        """Copy a SQLite store of any revision as it stands at one commit, while others go on writing."""
        store, target = self._store, Path(path)
        if store.revision() is None:
            raise migrate.missing(store.where)
        if store.path is None:
            raise UnsupportedError(
                "`db backup` copies SQLite files. For PostgreSQL, run "
                "`pg_dump --format=custom --table='quantab_*' DATABASE`."
            )
        if target.exists():
            raise ConflictError(f"{target} exists already. Move it away, or choose another name.")
        with writing(target), TemporaryDirectory(prefix=".backup-", dir=target.parent) as scratch:
            partial = Path(scratch, "store")
            partial.touch(mode=0o600)
            with store.outside_transaction() as source, closing(sqlite3.connect(partial)) as copy:
                try:
                    source.backup(copy)
                except sqlite3.OperationalError as error:
                    raise OSError(str(error)) from error
            partial.rename(target)
        store.finish_erasure()
        return target

    def copy(self, database: str | sa.Engine, advance: Callable[[int], object] = lambda rows: None) -> int:
        """Copy one snapshot of everything into an empty store, and return the number of rows."""
        with (
            closing(Store(database)) as other,
            self._store.read() as source,
            other.write(create=True) as commit,
        ):
            if not transfer.is_empty(commit.connection):
                raise ConflictError(f"The store at {other.where} is not empty. Copy into a new database.")
            return transfer.copy_tables(source, commit.connection, advance)

    def check(self, *, rebuild: bool = False) -> DatabaseCheck:
        """Compare the column blocks with the rows. With `rebuild`, replace the blocks that differ."""
        with self._store.read() as connection:
            damage = audit.file_damage(connection)
            compared = [
                (stream, *audit.compare(connection, stream)) for stream in streams.listing(connection)
            ]
        checks = []
        for stream, count, problem in compared:
            mend = rebuild and problem is not None
            if mend:
                with self._store.write() as commit:
                    audit.rebuild(commit, streams.find(commit.connection, stream.kind, stream.name) or stream)
            checks.append(
                StreamCheck(kind=stream.kind, name=stream.name, rows=count, problem=problem, rebuilt=mend)
            )
        ok = not damage and all(check.rebuilt or not check.problem for check in checks)
        return DatabaseCheck(ok, checks, damage)

    def prune(self) -> Expired:
        """Apply the retention setting now. The monitor does so daily."""
        return apply_retention(self._store)
