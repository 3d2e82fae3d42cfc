"""Warehouses for the tests to fill: a PostgreSQL database, or a schema of Parquet tables on Trino."""

import itertools
import uuid
from pathlib import Path

import sqlalchemy as sa

TRINO_URL = "QUANTAB_TEST_TRINO_URL"
TRINO_FOLDER = "QUANTAB_TEST_TRINO_FOLDER"


def write_parquet(frame, path):
    """Polars keeps NaN apart from null, which these tests need."""
    frame.write_parquet(path)
    return path


class Lake:
    def __init__(self, url):
        self.url = url
        self.engine = sa.create_engine(url, poolclass=sa.NullPool)

    def execute(self, statement):
        with self.engine.begin() as connection:
            connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

    def _columns(self, frame, types):
        return ", ".join(
            f"{quoted(name)} {types[str(kind.base_type())]}" for name, kind in frame.schema.items()
        )


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


class PostgresLake(Lake):
    schema = "public"

    def create(self, name, frame):
        types = {"String": "text", "Float64": "double precision", "Int64": "bigint", "Datetime": "timestamp"}
        self.execute(f"CREATE TABLE {quoted(name)} ({self._columns(frame, types)})")
        self.append(name, frame)
        self.execute(f"ANALYZE {quoted(name)}")

    def append(self, name, frame):
        with self.engine.begin() as connection:
            cursor = connection.connection.driver_connection.cursor()
            with cursor.copy(f"COPY {quoted(name)} FROM STDIN (FORMAT csv)") as copy:
                copy.write(frame.write_csv(include_header=False))

    def zoned(self, column):
        return f"{column} AT TIME ZONE 'UTC'"


class TrinoLake(Lake):
    def __init__(self, url, folder):
        self.schema = f"lake_{uuid.uuid4().hex}"
        super().__init__(f"{url}/{self.schema}")
        self._folder, self._numbers = Path(folder) / self.schema, itertools.count()
        self.execute(f"CREATE SCHEMA {self.schema}")

    def create(self, name, frame):
        types = {"String": "varchar", "Float64": "double", "Int64": "bigint", "Datetime": "timestamp(6)"}
        self.declare(name, self._columns(frame, types))
        self.append(name, frame)

    def declare(self, name, columns):
        """Make a table, and return the folder whose Parquet files are its rows."""
        location = self._folder / name
        location.mkdir(parents=True)
        self.execute(
            f"CREATE TABLE {quoted(name)} ({columns}) WITH (format = 'PARQUET', external_location = 'file://{location}')"
        )
        return location

    def append(self, name, frame):
        # Renamed into place, so that no query finds half a file.
        whole = write_parquet(frame, self._folder / f"{next(self._numbers)}.parquet")
        whole.rename(self._folder / name / whole.name)

    def zoned(self, column):
        return f"with_timezone({column}, 'UTC') AT TIME ZONE 'Asia/Kolkata'"
