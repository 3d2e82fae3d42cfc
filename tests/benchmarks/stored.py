"""Files of a fortnight's experiment with text ids, and a store that has ingested them."""

import os
import shutil
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
import pandas as pd

from quantab_platform import Platform
from quantab_platform.domain.times import to_us
from quantab_platform.stats.scenario import Scenario
from tests.support.data import START, add_events, add_exposures

KEY = "lazy-images"
EVENTS = {"small": 100_000, "tenth": 1_000_000, "usual": 10_000_000, "tenfold": 100_000_000}
SCENARIOS = {"ties": {"step": 100.0}, "active": {"pareto": 1.2}}
FORTNIGHT_MS = 14 * 86_400_000
TINY_BATCHES = 20_000
_PART_USERS = 500_000
_PAGES = "['/', '/search', '/item', '/cart', '/checkout']"


def _write(database, path, rows, columns):
    database.register("rows", pd.DataFrame(rows))
    common = 'left(md5("user"::VARCHAR), 20) AS user_id, make_timestamp(ms * 1000) AS timestamp'
    database.execute(f"COPY (SELECT {common}, {columns} FROM rows ORDER BY ms) TO '{path}'")


def _events(database, path, users, values, ms, metric="'page_load'"):
    device = "CASE WHEN \"user\" % 3 = 0 THEN 'desktop' ELSE 'mobile' END"
    columns = f"{metric} AS metric, value, {device} AS device, {_PAGES}[1 + ms % 5] AS page"
    _write(database, path, {"user": users, "value": values, "ms": ms}, columns)


def write_files(folder, size, shape):
    """Parquet files in time order, as an export has them.

    A tenth of the users are exposed twice, and one in a thousand not yet.
    """
    rng, start_ms, written, first_id = np.random.default_rng(20), to_us(START) // 1000, 0, 0
    with duckdb.connect() as database:
        while written < EVENTS[size]:
            users = max(
                100,
                min(_PART_USERS, int((EVENTS[size] - written) / (2 * (5.6 if shape == "active" else 4.46)))),
            )
            control, treatment = Scenario(users=users, effect=0.01, **SCENARIOS.get(shape, {})).draw(rng)
            owners, values = np.r_[control.users, treatment.users], np.r_[control.values, treatment.values]
            entry = rng.integers(FORTNIGHT_MS, size=2 * users)
            ms = start_ms + rng.integers(entry[owners], FORTNIGHT_MS)
            _events(database, folder / f"events-{first_id}.parquet", owners + first_id, values, ms)
            again = rng.choice(2 * users, users // 5)
            exposed = np.r_[np.arange(2 * users), again]
            rows = {
                "user": exposed + first_id,
                "treated": exposed >= users,
                "ms": start_ms + np.r_[entry, entry[again] + 1000],
            }
            variant = "CASE WHEN treated THEN 'treatment' ELSE 'control' END AS variant"
            rows = {name: column[exposed % 1000 != 999] for name, column in rows.items()}
            _write(
                database, folder / f"exposures-{first_id}.parquet", rows, f"'{KEY}' AS experiment, {variant}"
            )
            if shape == "crowded":
                # As much again of 20 other metrics, of older history, and of 10 other experiments' exposures.
                _events(
                    database,
                    folder / f"events-other-{first_id}.parquet",
                    owners + first_id,
                    values,
                    ms,
                    "'metric_' || ms % 20",
                )
                _events(
                    database,
                    folder / f"events-old-{first_id}.parquet",
                    owners + first_id,
                    values,
                    ms - 3 * FORTNIGHT_MS,
                )
                _write(
                    database,
                    folder / f"exposures-other-{first_id}.parquet",
                    rows,
                    f"'other_' || ms % 10 AS experiment, {variant}",
                )
            written, first_id = written + len(values), first_id + 2 * users


def known_users(folder, count):
    query = f"SELECT user_id FROM '{folder}/exposures-0.parquet' LIMIT {count}"
    return [user for (user,) in duckdb.sql(query).fetchall()]


def unexposed_users(folder):
    """Those who have events, but have not entered the experiment."""
    query = (
        f"SELECT DISTINCT user_id FROM '{folder}/events-0.parquet' "
        f"ANTI JOIN '{folder}/exposures-0.parquet' USING (user_id)"
    )
    return [user for (user,) in duckdb.sql(query).fetchall()]


def new_users(platform, count, rng, returning=()):
    """Exposures of so many new visitors and of these others, and the same rows for a baseline's table."""
    users = [*(f"{number:x}" for number in rng.integers(2**62, size=count)), *returning]
    variants, when = rng.choice(["control", "treatment"], len(users)), START + timedelta(days=14)
    add_exposures(platform.store, KEY, users, variants, when)
    return pd.DataFrame(
        {"user_id": users, "timestamp": when.replace(tzinfo=None), "experiment": KEY, "variant": variants}
    )


def new_batch(platform, users, rng):
    """A few events as the collector would commit them, and the same rows for a baseline's table."""
    values, when = rng.lognormal(7.2, 0.7, len(users)), START + timedelta(days=14)
    ids = [f"{number:x}" for number in rng.integers(2**62, size=len(users))]
    add_events(platform.store, "page_load", users, values, when, event_ids=ids)
    return pd.DataFrame(
        {"user_id": users, "timestamp": when.replace(tzinfo=None), "metric": "page_load", "value": values}
    )


@contextmanager
def copied(path):
    """A copy of a database to change, so that no benchmark sees what another did."""
    with TemporaryDirectory(dir=path.parent) as folder:
        copy = Path(shutil.copy(path, folder))
        # Otherwise the first commits would wait for the disk to catch up.
        os.sync()
        yield copy


def build(folder, size, shape):
    """The folder of files, and the URL of a SQLite store that holds them. Both are made once."""
    home = folder / f"stored-{size}-{shape}"
    url = f"sqlite:///{home}/quantab.db"
    if (home / "complete").exists():
        return home, url
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    write_files(home, size, shape)
    with Platform(url) as platform:
        platform.metrics.add("page_load", unit="ms")
        platform.experiments.create(KEY, {"control": 50, "treatment": 50}, ["page_load:p50", "page_load:p90"])
        platform.ingest.exposures(sorted(home.glob("exposures-*.parquet")))
        platform.ingest.events(sorted(home.glob("events-*.parquet")))
        if shape == "batches":
            users, rng = np.array(known_users(home, 100_000)), np.random.default_rng(21)
            batches = [new_batch(platform, rng.choice(users, 3).tolist(), rng) for _ in range(TINY_BATCHES)]
            duckdb.from_df(pd.concat(batches)).write_parquet(str(home / "events-batches.parquet"))
    (home / "complete").touch()
    return home, url
