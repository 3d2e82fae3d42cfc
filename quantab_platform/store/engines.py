"""Engines for the two databases, and their errors in plain words."""

import sqlite3
from pathlib import Path

import sqlalchemy as sa

from quantab_platform.errors import (
    InputError,
    StoreError,
    StoreLockedError,
    StoreUnavailableError,
    UnsupportedError,
)
from quantab_platform.store import postgres

LOCK_WAIT_SECONDS = 30
# The first with RETURNING.
_OLDEST_SQLITE = (3, 35)
_EXAMPLES = "Use sqlite:///quantab.db or postgresql://USER:PASSWORD@HOST/DATABASE."

_LOCKED = "is locked by another program. Try again when that has finished"
_SQLITE_ADVICE = {
    sqlite3.SQLITE_READONLY: "is read-only. Give this user write access to the file and its folder",
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full. Free some space, then try again",
    sqlite3.SQLITE_IOERR: "could not be read or written. Check that the disk has space, then try again",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check that its folder exists and is writable",
}
_SQLITE_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# SQLSTATEs that psycopg does not class as operational: a read-only server, missing privileges, and an idle
# transaction that the server ended.
_POSTGRES_REFUSALS = ("25006", "42501", "25P03")
_POSTGRES_UNTRANSLATABLE = "22P05"
_UTF8_ADVICE = "Make a database with `createdb --encoding=UTF8 --template=template0 NAME`"


def parse_url(text: str) -> sa.URL:
    # The text is never echoed: a URL that does not parse may hold its password anywhere.
    try:
        url = sa.make_url(postgres.with_hosts_in_query(text))
    except (sa.exc.ArgumentError, ValueError):
        raise InputError(f"The database URL cannot be read. {_EXAMPLES}") from None
    if "@" in f"{url.host or ''}{url.database or ''}" and url.password is not None:
        raise InputError("The database URL has more than one @. Write an @ in the password as %40.")
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    return url


def require_supported(url: sa.URL) -> None:
    if url.drivername not in ("sqlite", "sqlite+pysqlite", "postgresql", "postgresql+psycopg"):
        raise InputError(
            f"The store needs SQLite, or PostgreSQL with psycopg 3, not {url.drivername!r}. {_EXAMPLES}"
        )
    if url.get_backend_name() == "sqlite" and sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise UnsupportedError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and the store needs "
            f"{'.'.join(map(str, _OLDEST_SQLITE))} or later. Install quantab in a Python with a newer one, "
            "or use PostgreSQL with --db postgresql://USER:PASSWORD@HOST/DATABASE."
        )


def require_unicode(connection: sa.Connection) -> None:
    """Refuse a database that cannot hold every id and name."""
    if connection.dialect.name == "postgresql":
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"The database {describe(connection.engine.url)} is in {encoding}, "
                f"which cannot hold all text. {_UTF8_ADVICE}, and use that."
            )


def sqlite_path(url: sa.URL) -> Path | None:
    """The file behind a SQLite URL; None for PostgreSQL and for a database in memory."""
    if (
        url.get_backend_name() != "sqlite"
        or url.database in (None, "", ":memory:")
        or url.query.get("mode") == "memory"
    ):
        return None
    name = str(url.database)
    return Path(name.removeprefix("file:") if url.query.get("uri") else name).resolve()


def describe(url: sa.URL) -> str:
    """The URL for messages: no password, and no query, which may hold one."""
    host = url.host or ",".join(postgres.hosts(url)) or None
    return url.set(drivername=url.get_backend_name(), host=host, query={}).render_as_string(
        hide_password=True
    )


def create(url: sa.URL) -> sa.Engine:
    if url.get_backend_name() == "postgresql":
        # Of several servers, the first that answers may be a standby.
        primary = {"target_session_attrs": "read-write"} if len(postgres.hosts(url)) > 1 else {}
        arguments = postgres.connect_arguments(url, **primary)
        try:
            engine = sa.create_engine(
                url, pool_pre_ping=True, hide_parameters=True, connect_args=arguments, max_overflow=25
            )
        except sa.exc.ArgumentError:
            raise InputError(
                "The database URL's hosts and ports cannot be read. Write several as "
                "postgresql://USER:PASSWORD@HOST:PORT,HOST:PORT/DATABASE."
            ) from None
        sa.event.listen(engine, "connect", postgres.adapt_to_pooler)
        return engine
    engine = sa.create_engine(
        url, hide_parameters=True, connect_args={"timeout": LOCK_WAIT_SECONDS}, max_overflow=-1
    )
    sa.event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    # FULL, because an acknowledgement promises that the commit survives a power cut.
    connection.execute("PRAGMA synchronous = FULL")
    # Erased users must not stay readable in free pages.
    connection.execute("PRAGMA secure_delete = ON")
    # Room for a whole chunk of an import, so that its pages are written once.
    connection.execute("PRAGMA cache_size = -16000")
    connection.execute("PRAGMA journal_size_limit = 67108864")


def explain(error: BaseException, url: sa.URL) -> StoreError | None:
    """The expected failure behind a driver's error; None if it is a fault of ours."""
    cause = getattr(error, "orig", None) or error
    where = f"The store at {describe(url)}"
    if isinstance(cause, sqlite3.Error):
        code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
            return StoreLockedError(f"{where} {_LOCKED}.")
        if code in _SQLITE_DAMAGE:
            return StoreError(
                f"{where} is damaged, or not a SQLite database. Check --db, or restore a backup."
            )
        return StoreUnavailableError(f"{where} {_SQLITE_ADVICE[code]}.") if code in _SQLITE_ADVICE else None
    if isinstance(cause, sa.exc.TimeoutError):
        return StoreUnavailableError(f"{where} has no free connection. Try again shortly.")
    if url.get_backend_name() != "postgresql":
        return None
    import psycopg

    state = getattr(cause, "sqlstate", None)
    if state == _POSTGRES_UNTRANSLATABLE:
        return StoreError(
            f"{where} has an encoding that cannot hold this text. {_UTF8_ADVICE}, "
            "and move to it with `quantab db copy URL`."
        )
    if postgres.is_lock_timeout(cause):
        return StoreLockedError(f"{where} {_LOCKED}.")
    refused = state in _POSTGRES_REFUSALS
    # With no statement, the error came from connecting.
    connecting = isinstance(error, sa.exc.DBAPIError) and error.statement is None and not state
    if not (refused or connecting or isinstance(cause, psycopg.OperationalError | psycopg.InterfaceError)):
        return None
    detail = str(cause).strip().partition("\n")[0]
    return StoreUnavailableError(
        f"{where} is unavailable: {detail}. Check the server and the URL, then try again."
    )
