"""Durable events over HTTP: 64 connections, on each database.

The shape `protocols` sends by each protocol, singly and in batches of 100. The others send single events.
Both servers stay up and take turns, so that they meet the same machine. A figure is the median round's.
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
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count, islice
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
ROUNDS = 5
# The requests in a round, after one round to warm up. Batches take this many times fewer.
REQUESTS, FEWER = {"small": 600, "usual": 2_000, "tenfold": 40_000}, 10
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


_START = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=1)


def _time(number):
    return (_START + timedelta(milliseconds=number)).isoformat()


def _time_ns(number):
    return int(_START.timestamp()) * 10**9 + number * 10**6


def _native(items, metrics=("load",)):
    # Half the events need no id.
    events = [
        {"user_id": user, "metric": metric, "value": float(number), "timestamp": _time(number)}
        | {"page": page, "device": "mobile"}
        | ({"event_id": f"e{number}"} if number % 2 else {})
        for number, user, page in items
        for metric in metrics
    ]
    return "/v1/events", json.dumps({"events": events}).encode()


def _segment(items):
    messages = [
        {"type": "track", "userId": user, "event": "load", "messageId": f"e{number}"}
        | {"timestamp": _time(number)}
        | {"properties": {"value": float(number), "page": page, "device": "mobile"}}
        | {"context": {"library": {"name": "analytics-python", "version": "2.4.0"}}}
        for number, user, page in items
    ]
    return "/v1/import", json.dumps({"batch": messages}).encode()


def _traces(encoding, items):
    usual = {"http.request.method": "GET", "url.scheme": "https", "http.response.status_code": 200}
    spans = [
        otlp.span(
            number,
            {"user.id": user, "http.route": page, "url.path": page, **usual},
            start_ns=_time_ns(number),
        )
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
            timeUnixNano=str(_time_ns(number)),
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


class _Side:
    """A running server with its requests. The `worst_seconds` of any one leaves out the warm-up."""

    def __init__(self, url, key, pids, messages):
        self._url, self._key, self._pids = url, key, pids
        self._requests = (request(url, key, path.replace("KEY", key), *rest) for path, *rest in messages)
        self.worst_seconds = 0.0

    def time(self, count):
        """The seconds that its next requests take."""
        requests, started = list(islice(self._requests, count)), time.perf_counter()
        with Load(self._url, self._key, connections=CONNECTIONS, requests=requests) as load:
            assert load.wait(LONGEST_SECONDS), load.statuses
        seconds = time.perf_counter() - started
        self.worst_seconds = max(self.worst_seconds, *load.acknowledged.values())
        return seconds

    def warm_up(self, count):
        self.time(count)
        self.worst_seconds = 0.0

    def peak_mb(self):
        return sum(status_mb("VmHWM", pid) for pid in self._pids)


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def _ours(url, case, messages, experiments):
    with Platform(url) as platform:
        # The default rate is within reach of batches.
        key = platform.keys.create("bench", rate=10**9).secret
        for name in experiments:
            platform.experiments.create(name, {"control": 1, "treatment": 1})
        with Serve(url, *(["--no-scheduler"] if experiments else [])) as server:
            wait_until(lambda: experiments or server.monitors)
            yield _Side(server.url, key, [server.process.pid, *server.monitors], messages)
        with platform.store.read() as connection:
            stored = connection.scalar(sa.select(sa.func.count()).select_from(tables.RECORDS[case.kind]))
    assert stored == len(messages) * case.size * case.rows


@contextmanager
def _baseline(url, messages, experiments):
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
            yield _Side(f"http://127.0.0.1:{port}", baseline_collector.KEY, [process.pid], messages)
        finally:
            process.kill()


def _messages(case, requests, users):
    """Ours and the baseline's, which is sent as many rows as we store, always as plain events."""
    # Multiplying by a prime scatters the users, as real traffic does.
    items = (Item(number, f"user-{number * 7919 % users}", f"/p{number % 20}") for number in count())
    batches = [list(islice(items, case.size)) for _ in range(requests)]
    metrics = [f"metric-{number}" for number in range(case.rows)]
    plain = [_native(items, metrics) if metrics else ("/experiments",) for items in batches]
    return list(map(case.write, batches)), plain


def _compare(database, new_url, case, messages, plain):
    assigns = case.kind == "exposures" or not case.rows
    experiments = [f"e{number}" for number in range(case.size if assigns else 0)]
    requests = len(messages) // (1 + ROUNDS)
    with (
        _ours(new_url(), case, messages, experiments) as ours,
        _baseline(new_url(), plain, experiments) as baseline,
    ):
        ours.warm_up(requests)
        baseline.warm_up(requests)
        rounds = [(ours.time(requests), baseline.time(requests)) for _ in range(ROUNDS)]
        peak, baseline_peak = ours.peak_mb(), baseline.peak_mb()
    seconds, baseline_seconds = sorted(rounds, key=lambda times: times[1] / times[0])[ROUNDS // 2]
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
            f"worst wait {ours.worst_seconds * 1000:,.0f} against {baseline.worst_seconds * 1000:,.0f} ms"
        ),
    )


def run(size: str, shape: str, folder: Path) -> list[Row]:
    singly, numbers, rows = (1 + ROUNDS) * REQUESTS[size], count(), []
    users = 50 if shape == "active" else singly // 4
    databases = {"SQLite": lambda: f"sqlite:///{scratch}/{next(numbers)}.db"}
    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        postgres.Postgres(durable=True) if postgres.binaries() else nullcontext() as server,
    ):
        if server:
            databases["PostgreSQL"] = server.create_database
        for case in PROTOCOLS if shape == "protocols" else [EVENT]:
            messages = _messages(case, singly if case.size == 1 else singly // FEWER, users)
            rows += [_compare(database, new_url, case, *messages) for database, new_url in databases.items()]
    return rows
