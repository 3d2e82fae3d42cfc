"""`quantab ingest events` on a CSV file with event ids, against pandas with the same unique key."""

import json
import os
import sys

import duckdb
import numpy as np

from quantab_platform.domain.times import to_us
from quantab_platform.stats.scenario import Scenario
from tests.benchmarks.harness import QUANTAB, Row, measure_process
from tests.benchmarks.stored import FORTNIGHT_MS, SCENARIOS
from tests.support.data import START

ROWS = {"small": 100_000, "usual": 2_000_000, "tenfold": 20_000_000}
# SQLite's page cache is 2 MB by default. With one that holds the whole index, row order matters less.
BASELINES = (
    ("pandas read_csv and to_sql, same unique key", "2000", 2.5),
    ("the same, with a 500 MB page cache", "500000", None),
)

# Like ours, the table is durable and holds the key from the start, so a repeated event cannot be stored.
PANDAS = """
import sqlite3, sys
import pandas as pd

frame = pd.read_csv(sys.argv[1], dtype={"user_id": str, "event_id": str})
frame["timestamp"] = pd.to_datetime(frame["timestamp"], format="ISO8601").astype("int64")
with sqlite3.connect(sys.argv[2]) as database:
    database.execute(f"PRAGMA cache_size = -{sys.argv[3]}")
    database.execute(
        "CREATE TABLE events (user_id TEXT, metric TEXT, value REAL, timestamp INTEGER, event_id TEXT,"
        " UNIQUE (user_id, metric, event_id))"
    )
    frame.to_sql("events", database, if_exists="append", index=False, chunksize=100_000)
    print(database.execute("SELECT max(rowid) FROM events").fetchone()[0])
"""


def write_csv(path, rows, shape):
    """In time order, as an export is, so that one user's rows lie far apart."""
    rng = np.random.default_rng(22)
    control, treatment = Scenario(users=rows // 8, **SCENARIOS.get(shape, {})).draw(rng)
    users = np.r_[control.users, treatment.users][:rows]
    values = np.r_[control.values, treatment.values][:rows]
    ms = to_us(START) // 1000 + rng.integers(FORTNIGHT_MS, size=len(users))
    with duckdb.connect() as database:
        database.execute("SET enable_progress_bar = false")
        database.register("drawn", {"who": users, "value": values, "ms": ms, "n": np.arange(len(users))})
        database.execute(
            f"""COPY (SELECT left(md5(who::VARCHAR), 20) AS user_id, 'page_load' AS metric,
                round(value, 1) AS value,
                strftime(make_timestamp(ms * 1000), '%Y-%m-%dT%H:%M:%S.%gZ') AS timestamp,
                left(md5('event' || n), 16) AS event_id FROM drawn ORDER BY ms) TO '{path}'"""
        )
    return len(users)


def run(size, shape, folder):
    path, database = folder / "ingest.csv", folder / "ingest.db"
    rows = write_csv(path, ROWS[size], shape)

    def remove_database():
        for file in folder.glob("ingest.db*"):
            file.unlink()
        # Otherwise the next run's first commits would wait for the disk to catch up.
        os.sync()

    repeats = 1 if size == "tenfold" else 3
    command = [QUANTAB, "--db", f"sqlite:///{database}", "ingest", "events", path, "--json"]
    ours = measure_process(command, repeats, remove_database)
    assert json.loads(ours.value)["accepted"] == rows
    table = []
    for name, cache_kb, target in BASELINES:
        theirs = measure_process(
            [sys.executable, "-c", PANDAS, path, database, cache_kb], repeats, remove_database
        )
        assert int(theirs.value) == rows
        work = f"ingest events, {rows:,}-row CSV into SQLite"
        table.append(Row(work, name, ours.seconds, theirs.seconds, target, ours.peak_mb, theirs.peak_mb))
    remove_database()
    path.unlink()
    return table
