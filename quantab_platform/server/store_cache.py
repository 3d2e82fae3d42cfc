"""The keys and definitions that requests are judged by, held in memory."""

import logging
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

from sqlalchemy import Connection

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Metric
from quantab_platform.errors import StoreError
from quantab_platform.ingest.metric_names import KnownMetrics
from quantab_platform.ingest.numberless import StreamUses
from quantab_platform.server.group_worker import GroupWorker
from quantab_platform.server.refusals import Limits, unavailable
from quantab_platform.store import definitions, keys
from quantab_platform.store.database import Store
from quantab_platform.store.definition_cache import ExperimentCache
from quantab_platform.store.keys import StoredKey

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer")

# Anyone may ask for a probe, so its outcome stands for this long.
_PROBE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class CachedState:
    """The store's keys and definitions, as of one edition.

    `keys` are those in force, by digest. `registered` has, by field, the values in definitions.
    `changed_at` is when any definition last changed.
    """

    edition: int = -1
    changed_at: datetime | None = None
    keys: Mapping[str, StoredKey] = field(default_factory=dict)
    experiments: Mapping[str, Experiment] = field(default_factory=dict)
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    uses: StreamUses = field(default_factory=StreamUses)
    known: KnownMetrics = field(default_factory=KnownMetrics)
    dimensions: frozenset[str] = frozenset()
    registered: Mapping[str, set[str]] = field(default_factory=dict)
    _built: dict[object, tuple[datetime | None, Any]] = field(default_factory=dict, compare=False)

    @cached_property
    def _schedule(self) -> list[datetime]:
        experiments = self.experiments.values()
        times = ((each.start, each.end, *(phase.start for phase in each.phases)) for each in experiments)
        return sorted(filter(None, chain.from_iterable(times)))

    def last_scheduled(self, now: datetime) -> datetime | None:
        """The latest start, end or phase of any experiment up to now."""
        passed = bisect_right(self._schedule, now)
        return self._schedule[passed - 1] if passed else None

    def as_of(self, now: datetime, build: "Callable[[CachedState, datetime], Answer]") -> Answer:
        """What `build` makes of the experiments, which stands until the next scheduled change."""
        since, kept = self.last_scheduled(now), self._built.get(build)
        if kept is None or kept[0] != since:
            kept = self._built[build] = since, build(self, now)
        built: Answer = kept[1]
        return built


class StoreCache:
    """The latest known `state`. A write finds out if it is old as it commits, and a read calls `refresh`."""

    def __init__(self, store: Store, limits: Limits) -> None:
        self.state = CachedState()
        self._store = store
        self._limits = limits
        self._experiments = ExperimentCache()
        self._reader = GroupWorker("quantab-reader", self._read, limits.open_requests)
        self._prober = GroupWorker("quantab-prober", self._probe, limits.open_requests)
        self._failing: GroupWorker[Any, Any] | None = None
        # These two are on the monotonic clock.
        self._reading_since: float | None = None
        self._probed: tuple[float, StoreError | None] = (-_PROBE_SECONDS, None)

    async def refresh(self) -> CachedState:
        """The store as it is now. Concurrent callers share one query, so wrong keys cannot load it."""
        return await self.ask(self._reader, None)

    async def latest(self, digest: str) -> CachedState:
        """For the key with this digest: the store as it is now, or as it last was if it fails or is slow.

        While the store is down nothing in it can change. A key that we do not know may be new, so it waits.
        """
        if digest not in self.state.keys:
            return await self.refresh()
        await self.try_refresh()
        return self.state

    async def try_refresh(self) -> None:
        """Refresh if that is quick. Behind a query that hangs, nobody need wait again."""
        now = time.monotonic()
        left = (self._reading_since or now) + self._limits.stale_seconds - now
        if left > 0:
            try:
                await self._reader.ask(None, left)
            except StoreError as error:
                self._note_failure(self._reader, str(error))
            except TimeoutError:
                pass
            else:
                self._note_success(self._reader)

    async def require_writable(self) -> None:
        await self.ask(self._prober, None)

    async def ask(self, worker: GroupWorker[Any, Answer], item: object, size: int = 1) -> Answer:
        """Wait for work on the store. If it fails or hangs, refuse the request, and log that once."""
        try:
            answer = await worker.ask(item, self._limits.store_seconds, size)
        except (StoreError, TimeoutError) as error:
            late = f"It gave no answer in {self._limits.store_seconds:g} seconds."
            self._note_failure(worker, str(error) or late)
            raise unavailable() from None
        self._note_success(worker)
        return answer

    def _note_failure(self, worker: GroupWorker[Any, Any], cause: str) -> None:
        if self._failing is None:
            self._failing = worker
            logger.error("Answering 503 until the store is back. %s", cause)

    def _note_success(self, worker: GroupWorker[Any, Any]) -> None:
        if self._failing is worker:
            self._failing = None
            logger.warning("The store is back.")

    def _read(self, callers: list[None]) -> list[CachedState]:
        self._reading_since = time.monotonic()
        try:
            with self._store.read() as connection:
                edition = keys.edition(connection)
                if edition != self.state.edition:
                    self.state = _load(connection, edition, self._experiments)
        finally:
            self._reading_since = None
        return [self.state] * len(callers)

    def _probe(self, callers: list[None]) -> list[StoreError | None]:
        if time.monotonic() - self._probed[0] >= _PROBE_SECONDS:
            try:
                self._store.probe()
                self._probed = time.monotonic(), None
            except StoreError as error:
                self._probed = time.monotonic(), error
        return [self._probed[1]] * len(callers)


def _load(connection: Connection, edition: int, cache: ExperimentCache) -> CachedState:
    cache.refresh(connection)
    experiments = list(cache.experiments.values())
    registered = defaultdict(set)
    for experiment in experiments:
        registered["experiment"].add(experiment.key)
        registered["variant"].update(experiment.variant_names)
        registered["metric"].update(measure.metric for measure in experiment.all_measures)
    metrics = {metric.name: metric for metric in definitions.metrics(connection)}
    for metric in metrics.values():
        registered["metric"].add(metric.stream)
        for dimension, value in metric.where.items():
            registered[dimension].add(value)
    in_force = {stored.digest: stored for stored in keys.load(connection)}
    # A key that is tied to one spelling of a web vital must still be able to send it.
    tied = [name for stored in in_force.values() for name in stored.key.metrics or ()]
    return CachedState(
        edition=edition,
        changed_at=definitions.last_change(connection),
        keys=in_force,
        experiments=cache.experiments,
        metrics=metrics,
        uses=StreamUses.read(connection, experiments),
        known=KnownMetrics.read(connection, experiments, tied),
        dimensions=frozenset(definitions.dimensions(connection)),
        registered=dict(registered),
    )
