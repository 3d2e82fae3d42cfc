"""What `/metrics` tells Prometheus about this collector."""

from collections.abc import Sequence
from functools import cache
from operator import attrgetter

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from quantab_platform.ingest.writing import RowCounts
from quantab_platform.server.collector.body import Capacity


class Telemetry:
    """It has a registry of its own, so a host's metrics and a second app are left alone."""

    def __init__(self, capacity: Capacity) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter(
            "quantab_requests", "Answers to /v1 routes.", ["route", "status"], registry=registry
        )
        self.requests = cache(requests.labels)
        rows = Counter("quantab_rows", "Rows in committed requests.", ["outcome"], registry=registry)
        self._rows = {name: rows.labels(name) for name in ("accepted", "duplicates", "rejected", "erased")}
        self.commit_seconds = Histogram(
            "quantab_commit_seconds", "Time for one commit, with the wait for the lock.", registry=registry
        )
        in_progress = Gauge("quantab_open_requests", "Uploads in progress.", registry=registry)
        in_progress.set_function(lambda: capacity.requests)

    def count_rows(self, counts: Sequence[RowCounts]) -> None:
        for outcome, counter in self._rows.items():
            counter.inc(sum(map(attrgetter(outcome), counts)))
