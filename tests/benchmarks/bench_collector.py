"""Durable events over HTTP: 64 connections, on each database.

The shape `protocols` sends by each protocol, singly and in batches of 100. The others send single events.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from quantab_platform import Platform
from quantab_platform.store import tables
from tests.benchmarks import baseline_collector
from tests.benchmarks.harness import Row, status_mb
from tests.support import otlp, postgres
from tests.support.collector import Serve, wait_until
from tests.support.load import Load, request

SHAPES = ("plain", "active", "protocols")
CONNECTIONS = 64
EVENTS = {"small": 3_000, "usual": 20_000, "tenfold": 200_000}
WARM_UP_REQUESTS = 200
BATCH = 100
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


class Item(NamedTuple):
    """One thing that happened to a user, which each protocol writes in its own way."""

    number: int
    user: str
    page: str


NOW = datetime.now(UTC)
_TIME, _TIME_NS = NOW.isoformat(), int(NOW.timestamp()) * 10**9


def _native(items, metrics=("load",)):
    # Half the events need no id.
    events = [
        {"user_id": user, "metric": metric, "value": float(number), "timestamp": _TIME}
        | {"page": page, "device": "mobile"}
        | ({"event_id": f"e{number}"} if number % 2 else {})
        for number, user, page in items
        for metric in metrics
    ]
    return "/v1/events", json.dumps({"events": events}).encode()


def _segment(items):
    messages = [
        {"type": "track", "userId": user, "event": "load", "messageId": f"e{number}", "timestamp": _TIME}
        | {"properties": {"value": float(number), "page": page, "device": "mobile"}}
        | {"context": {"library": {"name": "analytics-python", "version": "2.4.0"}}}
        for number, user, page in items
    ]
    return "/v1/import", json.dumps({"batch": messages}).encode()


def _traces(encoding, items):
    usual = {"http.request.method": "GET", "url.scheme": "https", "http.response.status_code": 200}
    spans = [
        otlp.span(number, {"user.id": user, "http.route": page, "url.path": page, **usual}, start_ns=_TIME_NS)
        for number, user, page in items
    ]
    body = otlp.document("traces", spans, {"service.name": "shop", "service.version": "2.1"})
    return "/v1/traces", otlp.encode("traces", body, encoding), encoding


def _logs(encoding, items):
    records = [
        otlp.record(
            "browser.web_vital",
            otlp.vital("lcp", float(number), id=f"e{number}")
            | {"user.id": user, "page": page, "device": "mobile"},
            timeUnixNano=str(_TIME_NS),
        )
        for number, user, page in items
    ]
    return "/v1/logs", otlp.encode("logs", otlp.document("logs", records), encoding), encoding


def _ofrep(flag, items):
    # A user who was logged before costs less, so each is new.
    body = {"context": {"targetingKey": f"user-{items[0].number}"}}
    return f"/ofrep/v1/evaluate/flags{flag}", json.dumps(body).encode()


class Case(NamedTuple):
    """A request of `size` items, each of which stores `rows` rows. With none, the items are experiments."""

    name: str
    write: Callable
    size: int = 1
    rows: int = 1
    kind: str = "events"


def _features(_items):
    return ("/api/features/KEY",)


EVENT = Case("/v1/events", _native)
_BATCHED = [
    Case("Segment", _segment),
    Case("OTLP traces in protobuf", partial(_traces, otlp.PROTOBUF), rows=2),
    Case("OTLP traces in JSON", partial(_traces, otlp.JSON), rows=2),
    Case("OTLP logs in protobuf", partial(_logs, otlp.PROTOBUF)),
    Case("OTLP logs in JSON", partial(_logs, otlp.JSON)),
    Case("GrowthBook's features", _features, rows=0),
]
PROTOCOLS = [
    EVENT._replace(size=BATCH),
    *(case._replace(size=size) for case in _BATCHED for size in (1, BATCH)),
    Case("OFREP", partial(_ofrep, "/e0"), kind="exposures"),
    Case("OFREP in bulk", partial(_ofrep, ""), BATCH, rows=0),
]


def _time(url, key, pid, messages):
    """The seconds for all but the first messages, the worst wait of one, and the server's peak memory."""
    requests = [request(url, key, path.replace("KEY", key), *rest) for path, *rest in messages]
    with Load(url, key, connections=CONNECTIONS, requests=requests[:WARM_UP_REQUESTS]) as warm_up:
        assert warm_up.wait(LONGEST_SECONDS), warm_up.statuses
    started = time.perf_counter()
    with Load(url, key, connections=CONNECTIONS, requests=requests[WARM_UP_REQUESTS:]) as load:
        assert load.wait(LONGEST_SECONDS), load.statuses
    return time.perf_counter() - started, max(load.acknowledged.values()), status_mb("VmHWM", pid)


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _time_ours(url, case, batches, experiments):
    with Platform(url) as platform:
        # The default rate is within reach of batches.
        key = platform.keys.create("bench", rate=10**9).secret
        for name in experiments:
            platform.experiments.create(name, {"control": 1, "treatment": 1})
        with Serve(url, *(["--no-scheduler"] if experiments else [])) as server:
            figures = _time(server.url, key, server.process.pid, map(case.write, batches))
        with platform.store.read() as connection:
            stored = connection.scalar(sa.select(sa.func.count()).select_from(tables.RECORDS[case.kind]))
    assert stored == len(batches) * case.size * case.rows
    return figures


def _time_baseline(url, case, batches, experiments):
    """It is sent as many rows as we store, always as plain events."""
    metrics = [f"metric-{number}" for number in range(case.rows)]
    messages = [_native(items, metrics) if metrics else ("/experiments",) for items in batches]
    port, engine = postgres.free_port(), sa.create_engine(url, poolclass=sa.NullPool)
    baseline_collector.metadata.create_all(engine)
    with engine.begin() as connection:
        for name in experiments:
            definition = {"variants": ["control", "treatment"], "weights": [0.5, 0.5], "coverage": 1}
            connection.execute(
                baseline_collector.experiments.insert(), {"key": name, "definition": definition}
            )
    with subprocess.Popen([sys.executable, baseline_collector.__file__, url, str(port)]) as process:
        try:
            wait_until(lambda: _is_open(port))
            return _time(f"http://127.0.0.1:{port}", baseline_collector.KEY, process.pid, messages)
        finally:
            process.kill()


def _compare(database, new_url, case, requests, users):
    # Multiplying by a prime scatters the users, as real traffic does.
    items = (Item(number, f"user-{number * 7919 % users}", f"/p{number % 20}") for number in count())
    batches = [[next(items) for _ in range(case.size)] for _ in range(WARM_UP_REQUESTS + requests)]
    assigns = case.kind == "exposures" or not case.rows
    experiments = [f"e{number}" for number in range(case.size if assigns else 0)]
    seconds, worst, peak = _time_ours(new_url(), case, batches, experiments)
    baseline_seconds, baseline_worst, baseline_peak = _time_baseline(new_url(), case, batches, experiments)
    done, unit = (requests * case.size * case.rows, "rows") if case.rows else (requests, "requests")
    return Row(
        work=f"collector on {database}, {case.name}, {requests:,} requests of {case.size}",
        baseline=f"FastAPI, one SQLAlchemy {'commit' if case.rows else 'query'} for each request",
        seconds=seconds,
        baseline_seconds=baseline_seconds,
        target=(3 if case.size == 1 else 2) if case.rows else None,
        peak_mb=peak,
        baseline_peak_mb=baseline_peak,
        note=(
            f"{done / seconds:,.0f} against {done / baseline_seconds:,.0f} {unit}/s; "
            f"worst wait {worst * 1000:,.0f} against {baseline_worst * 1000:,.0f} ms"
        ),
    )


def run(size: str, shape: str, folder: Path) -> list[Row]:
    events, numbers = EVENTS[size], count()
    users = 50 if shape == "active" else events // 4
    databases = {"SQLite": lambda: f"sqlite:///{scratch}/{next(numbers)}.db"}
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        postgres.Postgres(durable=True) if postgres.binaries() else nullcontext() as server,
    ):
        if server:
            databases["PostgreSQL"] = server.create_database
        return [
            _compare(database, new_url, case, events if case.size == 1 else events // 20, users)
            for database, new_url in databases.items()
            for case in (PROTOCOLS if shape == "protocols" else [EVENT])
        ]
