"""The CPU that an hour of monitoring takes, beside the usual warehouse query each minute."""

import time
from datetime import timedelta

import numpy as np

from quantab_platform import Platform
from quantab_platform.domain.times import to_us
from tests.benchmarks import bench_analyze, stored
from tests.benchmarks.harness import Row
from tests.support.data import START, Clock, add_events, add_exposures

SHAPES, SIZES = ("plain",), ("small", "usual")
MINUTES, MINUTE = 60, timedelta(minutes=1)
# After the first hour, the last one holds only new arrivals, so stores differ in their history alone.
LATER = 20


class Arrivals:
    """Each minute's events and new users, at the fortnight's average pace."""

    def __init__(self, home, size, keys=(stored.KEY,)):
        self._known, self._rng, self._keys = (
            np.array(stored.known_users(home, 100_000)),
            np.random.default_rng(),
            keys,
        )
        self._events = stored.EVENTS[size] // (14 * 1440)

    def send(self, store):
        rng, now_us = self._rng, to_us(store.now())
        new = [f"{number:x}" for number in rng.integers(2**62, size=self._events // 4)]
        for key in self._keys:
            add_exposures(
                store, key, new, rng.choice(["control", "treatment"], len(new)), now_us - 60_000_000
            )
        users = [*new, *rng.choice(self._known, self._events - len(new)).tolist()]
        ids = [f"{number:x}" for number in rng.integers(2**62, size=len(users))]
        times = now_us - rng.integers(60_000_000, size=len(users))
        pages = rng.choice(["/", "/search", "/item", "/cart", "/checkout"], len(users))
        values = rng.lognormal(np.log(1400), 0.71, len(users))
        add_events(store, "page_load", users, values, times, event_ids=ids, page=pages, device="mobile")


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def _monitored(home, arrivals, minutes):
    """The CPU time of an A/A check, and of each of so many minutes."""
    clock = Clock(START + timedelta(days=14))
    with stored.copied(home / "quantab.db") as store, Platform(f"sqlite:///{store}", clock=clock) as platform:
        platform.guardrails.add(stored.KEY, "page_load:p90", "5%")
        platform.monitor.run_once()
        aa, times = cpu_seconds(lambda: platform.aa(stored.KEY)), []
        for _ in range(minutes):
            clock.advance(MINUTE)
            arrivals.send(platform.store)
            times.append(cpu_seconds(platform.monitor.run_once))
        assert not any(job.failures for job in platform.status().jobs)
    return aa, times


def run(size, shape, folder):
    home, _ = stored.build(folder, size, shape)
    with bench_analyze.open_baseline(home) as database:
        query = min(
            cpu_seconds(lambda: database.execute(bench_analyze.DUCKDB_QUERY).fetchall()) for _ in range(3)
        )
    aa, times = _monitored(home, Arrivals(home, size), MINUTES + LATER)
    note = (
        "CPU time, with a 24th of the daily A/A check; a routine minute "
        f"takes {1000 * np.median(times[:MINUTES]):.0f} ms"
    )
    hour = sum(times[:MINUTES]) + aa / 24
    rows = [Row("an hour of monitoring", "DuckDB query each minute", hour, MINUTES * query, 30, note=note)]
    if size == "usual":
        less, _ = stored.build(folder, "tenth", shape)
        _, fewer = _monitored(less, Arrivals(less, size), MINUTES + LATER)
        ours, theirs = np.median(times[MINUTES:]), np.median(fewer[MINUTES:])
        rows.append(Row("a routine minute", "the same with a tenth of the history", ours, theirs, 0.5))
    return rows
