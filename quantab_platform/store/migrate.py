"""Which revision a database is at, and moving it to this release's."""

import threading
from functools import cache
from pathlib import Path

import sqlalchemy as sa

from quantab_platform.errors import StoreError
from quantab_platform.store.engines import require_unicode

VERSION_TABLE = "quantab_alembic_version"
_ADVISORY_LOCK = int.from_bytes(b"quantab")
# Alembic keeps the running migration in module globals.
_ALEMBIC = threading.Lock()


def folder() -> Path:
    """The migrations: inside an installed wheel, or beside the package in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "_migrations" if (package / "_migrations").is_dir() else package.parent / "migrations"


@cache
def revisions() -> tuple[str, ...]:
    """Oldest first. Read from the files' names, because importing Alembic would slow every command."""
    return tuple(sorted(path.name.partition("_")[0] for path in folder().glob("versions/[0-9]*.py")))


def current(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.execute(sa.text(f"SELECT version_num FROM {VERSION_TABLE}")).scalar()


def missing(where: str) -> StoreError:
    return StoreError(
        f"There is no store at {where}. Name yours with --db or QUANTAB_DATABASE_URL, "
        "or start one with `quantab experiment create`, `quantab ingest` or `quantab db upgrade`."
    )


def require_head(revision: str | None, where: str) -> None:
    if revision is None:
        raise missing(where)
    _refuse_newer(revision, where)
    if revision != revisions()[-1]:
        raise StoreError(
            f"The store at {where} has an older schema ({revision}; this release needs {revisions()[-1]}). "
            "Back it up, then run `quantab db upgrade`."
        )


def _refuse_newer(revision: str | None, where: str) -> None:
    if revision is not None and revision not in revisions():
        raise StoreError(
            f"The store at {where} was written by a newer release of quantab (schema {revision!r}). "
            "Install that release, or a later one."
        )


def upgrade(connection: sa.Connection, where: str, target: str = "head") -> str | None:
    """Migrate inside the caller's write transaction, and return the revision that was found."""
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":
        # A migration may compute for long between two statements.
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
    found = current(connection)
    _refuse_newer(found, where)
    if found is None:
        require_unicode(connection)
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(folder()).replace("%", "%%"))
    with _ALEMBIC:
        command.upgrade(config, target)
    return found
