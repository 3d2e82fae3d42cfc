"""A read-only connection to a source, with its failures in plain words and without its credentials."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from quantab_platform.domain.secrets import reveal, scrub
from quantab_platform.domain.source import Source
from quantab_platform.domain.text import printable
from quantab_platform.errors import (
    InputError,
    QuantabError,
    StoreLockedError,
    StoreUnavailableError,
    UnsupportedError,
)
from quantab_platform.evidence.warehouse.dialects import DIALECTS, ColumnKind, Dialect, Query
from quantab_platform.store.engines import parse_url
from quantab_platform.store.postgres import is_lock_timeout

MAX_ROWS = 5_000_000

_EXAMPLES = "postgresql://USER:PASSWORD@HOST/DATABASE or trino://USER@HOST:8080/CATALOG/SCHEMA"
_PRECISION = re.compile(r"\(.*\)")
_SECRET_PARAMETERS = re.compile(r"password|token|secret|credential|headers")


class Warehouse:
    """Runs queries, and counts them and the rows that come back."""

    def __init__(self, source: Source, url: sa.URL, connection: sa.Connection) -> None:
        self.source = source
        self.statements = 0
        self.rows = 0
        self._url = url
        self._connection = connection

    @property
    def engine(self) -> str:
        return self._connection.dialect.name

    def fetch(self, query: Query, most: int | None = None) -> Sequence[Any]:
        with _explained(self.source, self._url):
            rows = self._connection.execute(query.limit(most or MAX_ROWS + 1)).all()
        self.statements += 1
        self.rows += len(rows)
        if len(rows) > MAX_ROWS:
            raise UnsupportedError(
                f"The source {self.source.name!r} would have to return over {MAX_ROWS:,} rows at once. "
                "Ask for fewer statistics; or, if the values are rounded but carry noise in their last "
                "digits, name a view that rounds them."
            )
        return rows

    def table(self, name: str) -> tuple[sa.TableClause, dict[str, ColumnKind]]:
        """A table or view, written `name`, `schema.name` or `catalog.schema.name`, and its columns."""
        *path, last = name.split(".")
        schema = ".".join(map(self._connection.dialect.identifier_preparer.quote_identifier, path))
        table = sa.table(sa.quoted_name(last, True), schema=sa.quoted_name(schema, False) or None)
        query = sa.select(sa.text("*")).select_from(table).where(sa.false())
        with (
            _explained(self.source, self._url, f"the table {name!r}"),
            self._connection.execute(query) as result,
        ):
            types = {column[0]: _PRECISION.sub("", str(column[1])) for column in result.cursor.description}
        for column in types:
            table.append_column(sa.column(sa.quoted_name(column, True)))
        known = DIALECTS[self.engine].kinds
        return table, {column: known.get(code, "other") for column, code in types.items()}


@contextmanager
def connect(source: Source) -> Iterator[Warehouse]:
    url = _url(source)
    dialect = DIALECTS[url.get_backend_name()]
    engine = _engine(source, url, dialect)
    with _explained(source, url):
        connection = engine.connect()
    try:
        with _explained(source, url):
            connection.execution_options(**dialect.options)
            for setting in dialect.settings:
                connection.exec_driver_sql(setting)
        yield Warehouse(source, url, connection)
    finally:
        # There is nothing to commit, and a rollback would fail on a server that has gone away.
        connection.invalidate()
        connection.close()


def _url(source: Source) -> sa.URL:
    text = reveal(source.url, os.environ)
    try:
        url = parse_url(text)
    except InputError:
        raise InputError(
            f"The url of the source {source.name!r} cannot be read. Write it like {_EXAMPLES}, "
            "with an @ in the password as %40."
        ) from None
    if url.get_backend_name() not in DIALECTS:
        raise UnsupportedError(
            f"The source {source.name!r} is {url.get_backend_name()}, and only PostgreSQL and Trino are "
            f"supported. Use {_EXAMPLES}, or export the rows and run `quantab ingest`."
        )
    return url


def _engine(source: Source, url: sa.URL, dialect: Dialect) -> sa.Engine:
    try:
        return sa.create_engine(url, poolclass=sa.NullPool, connect_args=dialect.connect_arguments(url))
    except (ImportError, sa.exc.NoSuchModuleError):
        raise UnsupportedError(
            f"The source {source.name!r} needs the driver {url.drivername}, which is not installed. "
            f"{dialect.install}"
        ) from None
    except (ValueError, sa.exc.ArgumentError) as error:
        raise InputError(
            f"The url of the source {source.name!r} cannot be used: {_detail(error, url)}. "
            f"Write it like {_EXAMPLES}."
        ) from None


@contextmanager
def _explained(source: Source, url: sa.URL, subject: str = "its tables") -> Iterator[None]:
    try:
        yield
    # Trino's client raises its HTTP errors outside the DB-API's classes.
    except Exception as error:  # noqa: BLE001
        # Not chained, because a traceback would show the driver's own words.
        raise _failure(source, url, subject, error) from None


def _failure(source: Source, url: sa.URL, subject: str, error: Exception) -> QuantabError:
    detail = _detail(error, url)
    if is_lock_timeout(getattr(error, "orig", None)):
        return StoreLockedError(
            f"The source {source.name!r} cannot read {subject}: another program holds a lock there. "
            "Try again when that has finished."
        )
    if isinstance(error, sa.exc.ProgrammingError | sa.exc.DataError | sa.exc.NotSupportedError):
        return InputError(
            f"The source {source.name!r} cannot read {subject}: {detail}. Check the names in its config "
            "and its user's right to read them, then run `quantab apply` again."
        )
    return StoreUnavailableError(
        f"The source {source.name!r} is unavailable: {detail}. Check the server and the url, then try again."
    )


def _detail(error: Exception, url: sa.URL) -> str:
    cause = getattr(error, "orig", None) or error
    text = str(getattr(cause, "message", None) or cause).strip().partition("\n")[0]
    in_query = [
        value
        for name, values in url.normalized_query.items()
        if _SECRET_PARAMETERS.search(name)
        for value in values
    ]
    for secret in filter(None, [url.password, *in_query]):
        text = text.replace(secret, "***")
    return printable(scrub(text))[:500].rstrip(".")
