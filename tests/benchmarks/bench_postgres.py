"""`analyze` beside the usual warehouse query in PostgreSQL."""

import shutil

import psycopg

from quantab_platform import Platform
from tests.benchmarks import stored
from tests.benchmarks.bench_analyze import COLUMNS, QUERY, agree, open_baseline
from tests.benchmarks.harness import Row, measure
from tests.support import postgres

SHAPES = ("plain",)
POSTGRES_QUERY = QUERY.format(quantiles="percentile_cont(ARRAY[0.5, 0.9]) WITHIN GROUP (ORDER BY value)")
SETTINGS = ("shared_buffers=2GB", "work_mem=1GB", "max_wal_size=16GB")


def run(size, shape, folder):
    home, url = stored.build(folder, size, shape)
    with (
        postgres.Postgres(settings=SETTINGS) as server,
        psycopg.connect(server.url(), autocommit=True) as connection,
    ):
        _load(connection, home)
        theirs = measure(lambda: connection.execute(POSTGRES_QUERY).fetchall())
        stores = {"SQLite": url}
        # Copying 100 million rows into a second store would take longer than all the rest.
        if size != "tenfold":
            stores["PostgreSQL"] = server.create_database()
            with Platform(url) as platform:
                platform.db.copy(stores["PostgreSQL"])
            connection.execute("CHECKPOINT")
        return [_row(name, where, theirs) for name, where in stores.items()]


def _row(name, url, theirs):
    with Platform(url) as platform:
        ours = measure(lambda: platform.analyze(stored.KEY), 5)
    agree(ours.value, theirs.value)
    return Row(f"analyze, {name} store", "PostgreSQL query", ours.seconds, theirs.seconds, 20, ours.peak_mb)


def _load(connection, home):
    connection.execute(
        "CREATE TABLE exposures (user_id int, timestamp timestamp, experiment text, variant text)"
    )
    connection.execute("CREATE TABLE events (user_id int, timestamp timestamp, metric text, value float8)")
    path = home / "rows.csv"
    with open_baseline(home) as database:
        for table in COLUMNS:
            database.execute(f"COPY {table} TO '{path}' (HEADER false)")
            with (
                path.open("rb") as file,
                connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv)") as copy,
            ):
                shutil.copyfileobj(file, copy)
            path.unlink()
    connection.execute("VACUUM ANALYZE")
