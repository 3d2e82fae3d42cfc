"""Durable events over HTTP: 64 connections, one event a request, on each database."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from quantab_platform import Platform
from quantab_platform.store import tables
from tests.benchmarks import baseline_collector
from tests.benchmarks.harness import Row, status_mb
from tests.support import postgres
from tests.support.collector import Serve, wait_until
from tests.support.load import Load

CONNECTIONS = 64
EVENTS = {"small": 3_000, "usual": 20_000, "tenfold": 200_000}
WARM_UP_EVENTS = 500
LONGEST_SECONDS = 900


@dataclass
class Acknowledgements:
    count: int = 0
    refused: int = 0
    worst_seconds: float = 0.0


@contextmanager
def keep_posting(database_url, *, metric="probe", connections=4, pause=0.02):
    """Run `quantab serve` on a store, and post to it for as long as the block lasts.

    The figures are filled in when the block ends. An event's time includes its retries. The scheduler is
    off, so that it does not analyse the store on its own.
    """
    with Platform(database_url) as platform:
        key = platform.keys.create(f"probe-{time.time_ns()}").secret
    figures = Acknowledgements()
    with (
        Serve(database_url, "--no-scheduler") as server,
        Load(server.url, key, connections=connections, pause=pause, metric=metric) as load,
    ):
        wait_until(lambda: load.acknowledged)
        yield figures
    figures.count = len(load.acknowledged)
    figures.refused = load.statuses.total() - figures.count
    figures.worst_seconds = max(load.acknowledged.values())


def _time(url, key, pid, events, users):
    """The seconds for all the events, the worst wait of one, and the server's peak memory."""
    with Load(url, key, connections=CONNECTIONS, events=WARM_UP_EVENTS, metric="warm") as warm_up:
        assert warm_up.wait(LONGEST_SECONDS), warm_up.statuses
    started = time.perf_counter()
    with Load(url, key, connections=CONNECTIONS, events=events, users=users) as load:
        assert load.wait(LONGEST_SECONDS), load.statuses
    return time.perf_counter() - started, max(load.acknowledged.values()), status_mb("VmHWM", pid)


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _compare(database, our_url, baseline_url, events, users):
    with Platform(our_url) as platform:
        key = platform.keys.create("bench").secret
        with Serve(our_url) as server:
            seconds, worst, peak = _time(server.url, key, server.process.pid, events, users)
        with platform.store.read() as connection:
            stored = connection.scalar(sa.select(sa.func.count()).select_from(tables.RECORDS["events"]))
        assert stored == events + WARM_UP_EVENTS
    port = postgres.free_port()
    with subprocess.Popen([sys.executable, baseline_collector.__file__, baseline_url, str(port)]) as process:
        try:
            wait_until(lambda: _is_open(port))
            theirs = _time(f"http://127.0.0.1:{port}", baseline_collector.KEY, process.pid, events, users)
        finally:
            process.kill()
    baseline_seconds, baseline_worst, baseline_peak = theirs
    return Row(
        work=f"collector on {database}, {events:,} requests of one event, {CONNECTIONS} connections",
        baseline="FastAPI, one SQLAlchemy commit for each event",
        seconds=seconds,
        baseline_seconds=baseline_seconds,
        target=3,
        peak_mb=peak,
        baseline_peak_mb=baseline_peak,
        note=(
            f"{events / seconds:,.0f} against {events / baseline_seconds:,.0f} events/s; "
            f"worst wait {worst * 1000:,.0f} against {baseline_worst * 1000:,.0f} ms"
        ),
    )


def run(size: str, shape: str, folder: Path) -> list[Row]:
    """Values play no part in collection, so `ties` is the same work as `plain`."""
    events = EVENTS[size]
    users = 50 if shape == "active" else events // 4
    sqlite_urls = (f"sqlite:///{folder}/{name}-{size}-{shape}.db" for name in ("collector", "baseline"))
    rows = [_compare("SQLite", *sqlite_urls, events, users)]
    if postgres.binaries():
        with postgres.Postgres(durable=True) as server:
            rows.append(
                _compare("PostgreSQL", server.create_database(), server.create_database(), events, users)
            )
    return rows
