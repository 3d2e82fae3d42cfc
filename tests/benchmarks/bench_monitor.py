"""The CPU that an hour of monitoring takes, beside the usual warehouse query each minute."""

import shutil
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


def run(size, shape, folder):
    home, _ = stored.build(folder, size, shape)
    with bench_analyze.open_baseline(home) as database:
        query = min(
            cpu_seconds(lambda: database.execute(bench_analyze.DUCKDB_QUERY).fetchall()) for _ in range(3)
        )
    copy = shutil.copyfile(home / "quantab.db", folder / "monitored.db")
    clock, arrivals = Clock(START + timedelta(days=14)), Arrivals(home, size)
    with Platform(f"sqlite:///{copy}", clock=clock) as platform:
        if not platform.guardrails.list(stored.KEY):
            platform.guardrails.add(stored.KEY, "page_load:p90", "5%")
        platform.monitor.run_once()
        aa, minutes = cpu_seconds(lambda: platform.aa(stored.KEY)), []
        for _ in range(MINUTES):
            clock.advance(MINUTE)
            arrivals.send(platform.store)
            minutes.append(cpu_seconds(platform.monitor.run_once))
        assert not any(job.failures for job in platform.status().jobs)
    copy.unlink()
    note = (
        "CPU time, with a 24th of the daily A/A check; a routine minute "
        f"takes {1000 * np.median(minutes):.0f} ms"
    )
    return [
        Row(
            "an hour of monitoring",
            "DuckDB query each minute",
            sum(minutes) + aa / 24,
            MINUTES * query,
            30,
            note=note,
        )
    ]
