"""`analyze` beside the usual warehouse query, in DuckDB and in PostgreSQL."""

import shutil
import sys
from contextlib import closing

import duckdb
import numpy as np
import psycopg

from quantab_platform import Platform
from tests.benchmarks import stored
from tests.benchmarks.bench_collector import keep_posting
from tests.benchmarks.harness import QUANTAB, Row, measure, measure_process
from tests.support import postgres

SHAPES = ("plain", "ties", "active", "crowded", "batches")
QUERY = """
WITH entry AS (
    SELECT user_id, min(variant) AS variant, min(timestamp) AS entered
    FROM exposures WHERE experiment = 'lazy-images' GROUP BY user_id HAVING min(variant) = max(variant)
), joined AS MATERIALIZED (
    SELECT variant, user_id, value FROM events JOIN entry USING (user_id)
    WHERE metric = 'page_load' AND timestamp >= entered
), quantiles AS (
    SELECT variant, {quantiles} AS q FROM joined GROUP BY variant
), per_user AS (
    SELECT variant, user_id, count(*) AS n,
           count(*) FILTER (WHERE value <= q[1]) AS s50, count(*) FILTER (WHERE value <= q[2]) AS s90
    FROM joined JOIN quantiles USING (variant) GROUP BY variant, user_id
), moments AS (
    SELECT variant, count(*) AS users, sum(n) AS events, sum(n * n) AS nn,
           sum(s50) AS s50, sum(s50 * s50) AS ss50, sum(s50 * n) AS sn50,
           sum(s90) AS s90, sum(s90 * s90) AS ss90, sum(s90 * n) AS sn90
    FROM per_user GROUP BY variant
)
SELECT q, moments.* FROM moments JOIN quantiles USING (variant) ORDER BY variant
"""
DUCKDB_QUERY = QUERY.format(quantiles="quantile_cont(value, [0.5, 0.9])")
POSTGRES_QUERY = QUERY.format(quantiles="percentile_cont(ARRAY[0.5, 0.9]) WITHIN GROUP (ORDER BY value)")
COLD_DUCKDB = (
    "import duckdb, sys; print(duckdb.connect(sys.argv[1], read_only=True).execute(sys.argv[2]).fetchall())"
)
POSTGRES_SETTINGS = ("shared_buffers=2GB", "work_mem=1GB", "max_wal_size=16GB")
COLUMNS = {
    "exposures": "user_id, timestamp, experiment, variant",
    "events": "user_id, timestamp, metric, value",
}


def run(size, shape, folder):
    home, url = stored.build(folder, size, shape)
    # The new batches stay, so the baseline's tables are kept beside the store, and in step with it.
    tables, users, rng = home / "baseline.duckdb", stored.known_users(home, 100), np.random.default_rng()
    repeats = 1 if size == "tenfold" else 5
    with Platform(url) as platform, closing(duckdb.connect(tables)) as database:
        for table, columns in COLUMNS.items():
            files = f"read_parquet('{home}/{table}-*.parquet', union_by_name = true)"
            database.execute(f"CREATE TABLE IF NOT EXISTS {table} AS SELECT {columns} FROM {files}")

        def add_batch():
            database.append("events", stored.new_batch(platform, users, rng))

        platform.analyze(stored.KEY)
        database.execute(DUCKDB_QUERY).fetchall()
        ours = measure(lambda: platform.analyze(stored.KEY), repeats, before=add_batch)
        theirs = measure(lambda: database.execute(DUCKDB_QUERY).fetchall(), repeats)
        events = _agree(ours.value, theirs.value)
        rows = [
            Row(
                "analyze, open Platform",
                "DuckDB query",
                ours.seconds,
                theirs.seconds,
                2,
                ours.peak_mb,
                theirs.peak_mb,
            )
        ]
        if shape == "plain" and postgres.binaries():
            rows += _beside_postgres(platform, database, ours, size, home)
    cold = measure_process([QUANTAB, "--db", url, "analyze", stored.KEY], repeats)
    cold_duckdb = measure_process([sys.executable, "-c", COLD_DUCKDB, tables, DUCKDB_QUERY], repeats)
    idle = measure_process(
        [sys.executable, "-c", "import quantab_platform.analysis.run, quantab_platform.cli.main"], 1
    )
    note = f"{(cold.peak_mb - idle.peak_mb) * 2**20 / events:.0f} bytes an event"
    rows.append(
        Row(
            "quantab analyze, cold",
            "DuckDB, cold",
            cold.seconds,
            cold_duckdb.seconds,
            1,
            cold.peak_mb,
            cold_duckdb.peak_mb,
            note,
        )
    )
    if shape == "plain":
        rows.append(_while_collecting(url, cold_duckdb.seconds))
    return rows


def _while_collecting(url, baseline_seconds):
    with keep_posting(url) as posted:
        cold = measure_process([QUANTAB, "--db", url, "analyze", stored.KEY], 1)
    note = (
        f"{posted.count:,} acknowledged, {posted.refused} refused, "
        f"slowest {posted.worst_seconds * 1000:.0f} ms"
    )
    return Row(
        "the same, while collecting",
        "DuckDB, cold",
        cold.seconds,
        baseline_seconds,
        None,
        cold.peak_mb,
        note=note,
    )


def _agree(analysis, baseline):
    """Both sides must have done the same job. Returns the number of events."""
    for position, result in enumerate(analysis.results):
        for arm, (quantiles, _, users, events, *_) in zip(
            (result.control, result.treatment), baseline, strict=True
        ):
            assert (arm.users, arm.events) == (users, events)
            np.testing.assert_allclose(arm.estimate, quantiles[position], rtol=1e-9)
    return sum(events for _, _, _, events, *_ in baseline)


def _beside_postgres(platform, database, ours, size, home):
    with (
        postgres.Postgres(settings=POSTGRES_SETTINGS) as server,
        psycopg.connect(server.url(), autocommit=True) as connection,
    ):
        connection.execute(
            "CREATE TABLE exposures (user_id text, timestamp timestamp, experiment text, variant text)"
        )
        connection.execute(
            "CREATE TABLE events (user_id text, timestamp timestamp, metric text, value float8)"
        )
        for table in COLUMNS:
            database.execute(f"COPY {table} TO '{home}/rows.csv' (HEADER false)")
            with (
                (home / "rows.csv").open("rb") as file,
                connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv)") as copy,
            ):
                shutil.copyfileobj(file, copy)
            (home / "rows.csv").unlink()
        connection.execute("VACUUM ANALYZE")
        theirs = measure(lambda: connection.execute(POSTGRES_QUERY).fetchall(), 3 if size == "small" else 1)
        _agree(ours.value, theirs.value)
        rows = [
            Row("analyze, open Platform", "PostgreSQL query", ours.seconds, theirs.seconds, 20, ours.peak_mb)
        ]
        if size != "tenfold":
            url = server.create_database()
            platform.db.copy(url)
            connection.execute("CHECKPOINT")
            with Platform(url) as there:
                on_postgres = measure(lambda: there.analyze(stored.KEY), 5)
            _agree(on_postgres.value, theirs.value)
            rows.append(
                Row(
                    "analyze, PostgreSQL store",
                    "PostgreSQL query",
                    on_postgres.seconds,
                    theirs.seconds,
                    20,
                    on_postgres.peak_mb,
                )
            )
        return rows
