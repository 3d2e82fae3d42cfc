"""The store: snapshots to read from, and numbered commits that writers take turns at."""

import os
import shutil
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sqlalchemy as sa

from quantab_platform.domain.times import to_us
from quantab_platform.errors import StoreLockedError, StoreUnavailableError
from quantab_platform.store import engines, migrate, postgres
from quantab_platform.store.bulk import driver
from quantab_platform.store.cache import Cache
from quantab_platform.store.tables import counter, probes

Clock = Callable[[], datetime]

_POLL_SECONDS = 0.001
_READER_WAIT_MS = 1_000
# As much as the largest upload.
_ROOM_BYTES = 4 << 20
_PRIVATE = 0o600
_CHANGING = ("has_tombstones", "last_serial", "last_user_key")
_NEXT_COMMIT = (
    counter.update()
    .values(commit_number=counter.c.commit_number + 1)
    .returning(counter.c.commit_number, counter.c.salt, *(counter.c[name] for name in _CHANGING))
)
_SAVE_COUNTER = counter.update()


def utc_now() -> datetime:
    return datetime.now(UTC)


@dataclass
class Commit:
    """A write transaction. While it lasts no other writer runs, so what it reads stays true.

    The fields after `number` mirror the counter row. They are written back once, when the commit ends.
    """

    connection: sa.Connection
    at: datetime
    number: int
    salt: str
    has_tombstones: bool
    last_serial: int
    last_user_key: int

    @property
    def at_us(self) -> int:
        return to_us(self.at)


def commit_number(connection: sa.Connection) -> int:
    """The last commit that this snapshot sees."""
    return int(connection.execute(sa.select(counter.c.commit_number)).scalar_one())


class Store:
    """One database, by URL or through a host's Engine. Nothing connects until it is used."""

    def __init__(self, database: str | sa.URL | sa.Engine, clock: Clock = utc_now) -> None:
        self._cleanup = ExitStack()
        self._owned = not isinstance(database, sa.Engine)
        self.engine = database if isinstance(database, sa.Engine) else self._open(database)
        engines.require_supported(self.engine.url)
        self.now = clock
        self.path = engines.sqlite_path(self.engine.url)
        self.where = engines.describe(self.engine.url)
        self.cache = Cache()
        self._checked = False
        self._write_failed = False
        # Exists while SQLite's files hold old pages with erased data.
        self._erased_mark = self.path and Path(f"{self.path}-erased")

    def _open(self, database: str | sa.URL) -> sa.Engine:
        url = engines.parse_url(database) if isinstance(database, str) else database
        engines.require_supported(url)
        if url.get_backend_name() == "sqlite" and engines.sqlite_path(url) is None:
            # A database in memory belongs to one connection, but snapshots and threads need several.
            folder = self._cleanup.enter_context(TemporaryDirectory(prefix="quantab-"))
            url = sa.URL.create("sqlite", database=f"{folder}/quantab.db")
        engine = engines.create(url)
        self._cleanup.callback(engine.dispose)
        return engine

    def close(self) -> None:
        """Release our connections. A host's Engine stays open."""
        self.cache.clear()
        self._cleanup.close()

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """A connection that sees the store as it stood at one commit."""
        self.require()
        try:
            with self._transaction(writing=False) as connection:
                yield connection
        finally:
            self.finish_erasure()

    @contextmanager
    def write(self, *, create: bool = False) -> Iterator[Commit]:
        """The next commit: durable when the block ends, and rolled back whole if it raises."""
        self.require(create=create)
        try:
            with write_turn(self.path), self._transaction(writing=True) as connection:
                found = _next_commit(connection)
                commit = Commit(connection, self.now(), *found)
                yield commit
                counts = {name: getattr(commit, name) for name in _CHANGING}
                if any(count != getattr(found, name) for name, count in counts.items()):
                    connection.execute(_SAVE_COUNTER, counts)
        except StoreUnavailableError:
            self._write_failed = True
            raise
        self.finish_erasure()

    def probe(self) -> None:
        """Fail as a write would now, by making a commit that changes nothing.

        A small commit can fit where no upload does, so after any failure this one has to find room.
        """
        with self.write() as commit:
            if self.path and shutil.disk_usage(self.path.parent).free < _ROOM_BYTES:
                raise StoreUnavailableError(
                    f"The disk of the store at {self.where} is full. Free some space."
                )
            if doubtful := self._write_failed:
                commit.connection.execute(probes.insert(), {"ballast": os.urandom(_ROOM_BYTES)})
                commit.connection.execute(probes.delete())
        if doubtful:
            self._write_failed = False

    def require(self, *, create: bool = False) -> None:
        """Fail unless a store of this release is there. With `create`, a missing one is made."""
        if self._checked:
            return
        if create and self.revision() is None:
            self.upgrade()
        migrate.require_head(self.revision(), self.where)
        self._checked = True

    def revision(self) -> str | None:
        """The schema's revision, or None without a store. Asking creates no file."""
        if self.path and not self.path.exists():
            return None
        with self._transaction(writing=False) as connection:
            return migrate.current(connection)

    def upgrade(self, target: str = "head") -> str | None:
        """Create or migrate the schema in one transaction, and return the revision that was found."""
        with write_turn(self.path):
            if self.path and not self.path.exists():
                # It will hold ids and webhook secrets. SQLite gives its other files the same mode.
                self.path.touch(_PRIVATE)
            if self.path and self._owned:
                with self.outside_transaction() as sqlite:
                    # Halves the page reads of a scan. It only takes effect on a new file.
                    sqlite.execute("PRAGMA page_size = 8192")
                    sqlite.execute("PRAGMA journal_mode = WAL")
            with self._transaction(writing=True) as connection:
                return migrate.upgrade(connection, self.where, target)

    @contextmanager
    def erase(self) -> Iterator[Commit]:
        """A commit after which SQLite's old pages are overwritten, as soon as no reader needs them."""
        with self.write() as commit:
            yield commit
            if self._erased_mark:
                self._erased_mark.touch(_PRIVATE)
        if self.holds_erased_pages:
            self._empty_log(wait=True)

    @property
    def holds_erased_pages(self) -> bool:
        return self._erased_mark is not None and os.access(self._erased_mark, os.F_OK)

    def finish_erasure(self) -> None:
        """Finish an erasure that a reader held up. Every process tries, so the last to read succeeds."""
        if self.holds_erased_pages:
            self._empty_log(wait=False)

    def _empty_log(self, *, wait: bool) -> None:
        # If the store is busy or read-only, the mark stays for the next to try.
        with (
            suppress(StoreUnavailableError, OSError),
            write_turn(self.path, wait=wait),
            self.outside_transaction() as sqlite,
        ):
            (usual_ms,) = sqlite.execute("PRAGMA busy_timeout").fetchone()
            sqlite.execute(f"PRAGMA busy_timeout = {_READER_WAIT_MS if wait else 0}")
            try:
                ((held_up, _, _),) = sqlite.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            finally:
                sqlite.execute(f"PRAGMA busy_timeout = {usual_ms:d}")
            if self._erased_mark and not held_up:
                self._erased_mark.unlink(missing_ok=True)

    @contextmanager
    def outside_transaction(self) -> Iterator[sqlite3.Connection]:
        """SQLite's own connection, for the few things that cannot run in a transaction."""
        with self._explained(), self.engine.connect() as connection:
            yield driver(connection)

    @contextmanager
    def _transaction(self, *, writing: bool) -> Iterator[sa.Connection]:
        with self._explained(), self.engine.connect() as connection:
            is_postgres = connection.dialect.name == "postgresql"
            if is_postgres:
                connection.execution_options(
                    isolation_level="READ COMMITTED" if writing else "REPEATABLE READ"
                )
            with connection.begin(), _dropped_if_interrupted(connection):
                if is_postgres:
                    # A writer waits twice, in `_next_commit`.
                    wait = engines.LOCK_WAIT_SECONDS / (2 if writing else 1)
                    postgres.limit_waits(driver(connection), wait, writing=writing)
                else:
                    # The driver sends no BEGIN before a SELECT, and a host's Engine may have sent a weak one.
                    driver(connection).rollback()
                    driver(connection).execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                yield connection

    @contextmanager
    def _explained(self) -> Iterator[None]:
        already = sys.exception()
        try:
            yield
        except Exception as error:
            # A library that fails to tidy up after Ctrl-C hides it, and the store is not at fault.
            cause = error.__context__
            while cause is not None and cause is not already:
                if isinstance(cause, KeyboardInterrupt):
                    raise cause from None
                cause = cause.__context__
            if (explained := engines.explain(error, self.engine.url)) is None:
                raise
            raise explained from error


@contextmanager
def _dropped_if_interrupted(connection: sa.Connection) -> Iterator[None]:
    """Ctrl-C can leave PostgreSQL's driver within a command, unable to roll back. Closing does that too."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if connection.dialect.name == "postgresql":
            connection.invalidate()
        raise


def _next_commit(connection: sa.Connection) -> sa.Row[*tuple[Any, ...]]:
    """Lock the counter's row. On PostgreSQL, a holder that froze is ended halfway through the wait."""
    try:
        return connection.execute(_NEXT_COMMIT).one()
    except sa.exc.OperationalError as error:
        if not postgres.is_lock_timeout(error.orig):
            raise
    driver(connection).rollback()
    postgres.limit_waits(driver(connection), engines.LOCK_WAIT_SECONDS / 2, writing=True)
    postgres.end_frozen_writer(driver(connection), engines.LOCK_WAIT_SECONDS / 3)
    return connection.execute(_NEXT_COMMIT).one()


@contextmanager
def write_turn(database: Path | None, *, wait: bool = True) -> Iterator[None]:
    """A SQLite writer's turn: a lock file, held from BEGIN until the commit's checkpoint has ended.

    SQLite's own wait backs off to 100 ms, and misses the gaps in an import. And before 3.51.3 a checkpoint
    that races with another connection's write can damage the file; under this lock they never overlap.
    """
    deadline = time.monotonic() + (engines.LOCK_WAIT_SECONDS if wait else 0)
    with ExitStack() as turn:
        if database:
            # Whoever holds the second file is next, so an import cannot take turn after turn.
            with _locked(database, "-next", deadline):
                turn.enter_context(_locked(database, "-lock", deadline))
        yield


@contextmanager
def _locked(database: Path, suffix: str, deadline: float) -> Iterator[None]:
    try:
        mode = database.stat().st_mode & 0o666 if database.exists() else _PRIVATE
        descriptor = os.open(f"{database}{suffix}", os.O_RDONLY | os.O_CREAT, mode)
    except OSError as error:
        raise StoreUnavailableError(
            f"Cannot write in {database.parent}: {error.strerror}. "
            "Check that the store's folder exists, has space, and is writable by this user."
        ) from error
    try:
        while not _set_lock(descriptor, held=True):
            if time.monotonic() > deadline:
                raise StoreLockedError(
                    f"The store is locked: another quantab process has been writing to {database} "
                    f"for {engines.LOCK_WAIT_SECONDS} seconds. Try again when it has finished."
                )
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        # Closing is not enough if the host forked meanwhile: its child would keep the lock.
        _set_lock(descriptor, held=False)
        os.close(descriptor)


def _set_lock(descriptor: int, *, held: bool) -> bool:
    """Take or release a lock; False if another has it. On Windows, SQLite's own wait has to do."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN)
        except BlockingIOError:
            return False
    return True
