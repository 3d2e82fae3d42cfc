"""`analyze` beside the usual warehouse query in DuckDB."""

import sys

import duckdb
import numpy as np

from quantab_platform import Platform
from tests.benchmarks import stored
from tests.benchmarks.bench_collector import keep_posting
from tests.benchmarks.harness import QUANTAB, Row, measure, measure_process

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
COLD_DUCKDB = (
    "import duckdb, sys; print(duckdb.connect(sys.argv[1], read_only=True).execute(sys.argv[2]).fetchall())"
)
COLUMNS = {
    "exposures": "user_id, timestamp, experiment, variant",
    "events": "user_id, timestamp, metric, value",
}


def _connect(path):
    database = duckdb.connect(path)
    database.execute("SET enable_progress_bar = false")
    return database


def open_baseline(home):
    """DuckDB's own tables of the same rows, which are made once."""
    database = _connect(home / "baseline.duckdb")
    everyone = (
        f"SELECT DISTINCT user_id AS name FROM read_parquet('{home}/e*-*.parquet', union_by_name = true)"
    )
    # Our store joins on integer keys, so DuckDB gets them too.
    database.execute(
        f"CREATE TABLE IF NOT EXISTS ids AS SELECT name, (row_number() OVER ())::INT AS id FROM ({everyone})"
    )
    for table, columns in COLUMNS.items():
        files = f"read_parquet('{home}/{table}-*.parquet', union_by_name = true)"
        rows = f"SELECT {columns.replace('user_id', 'id AS user_id')} FROM {files} JOIN ids ON name = user_id"
        database.execute(f"CREATE TABLE IF NOT EXISTS {table} AS {rows}")
    return database


def _insert(database, table, rows):
    database.register("batch", rows)
    database.execute(
        "INSERT INTO ids SELECT user_id, (SELECT max(id) FROM ids) + row_number() OVER () "
        "FROM batch ANTI JOIN ids ON name = user_id"
    )
    columns = COLUMNS[table].replace("user_id", "id")
    database.execute(f"INSERT INTO {table} SELECT {columns} FROM batch JOIN ids ON name = user_id")


def run(size, shape, folder):
    home, _ = stored.build(folder, size, shape)
    open_baseline(home).close()
    with stored.copied(home / "quantab.db") as store, stored.copied(home / "baseline.duckdb") as tables:
        return _rows(f"sqlite:///{store}", tables, home, shape)


def _rows(url, tables, home, shape):
    repeats, rng, users = 5, np.random.default_rng(), stored.known_users(home, 100)
    # Returning users' old events become history, so that the analysis also tries variance reduction.
    returning = iter(np.array_split(stored.unexposed_users(home), repeats))
    with Platform(url) as platform, _connect(tables) as database:

        def add_events(owners=users):
            _insert(database, "events", stored.new_batch(platform, owners, rng))

        def add_users(known=()):
            entering = stored.new_users(platform, 100, rng, known)
            _insert(database, "exposures", entering)
            add_events([*users, *entering.user_id])

        # Both sides are timed with their data in memory.
        for _ in range(2):
            platform.analyze(stored.KEY)
        changes = {
            "new events": add_events,
            "new users too": add_users,
            "returning users too": lambda: add_users(next(returning).tolist()),
        }
        ours = {
            change: measure(lambda: platform.analyze(stored.KEY), repeats, before=add)
            for change, add in changes.items()
        }
        for table in COLUMNS:
            database.execute(f"SELECT max(COLUMNS(*)) FROM {table}").fetchall()
        theirs = measure(lambda: database.execute(DUCKDB_QUERY).fetchall(), repeats)
        events = agree(ours["returning users too"].value, theirs.value)
        rows = [
            Row(
                f"analyze, open Platform, {change}",
                "DuckDB query",
                own.seconds,
                theirs.seconds,
                5,
                own.peak_mb,
                theirs.peak_mb,
            )
            for change, own in ours.items()
        ]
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


def agree(analysis, baseline):
    """Both sides must have done the same job. Returns the number of events."""
    for position, result in enumerate(analysis.results):
        for arm, (quantiles, _, users, events, *_) in zip(
            (result.control, result.treatment), baseline, strict=True
        ):
            assert (arm.users, arm.events) == (users, events)
            np.testing.assert_allclose(arm.estimate, quantiles[position], rtol=1e-9)
    return sum(events for _, _, _, events, *_ in baseline)
