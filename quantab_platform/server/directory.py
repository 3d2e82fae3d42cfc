"""The keys and definitions that requests are judged by, held in memory."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypeVar

from sqlalchemy import Connection

from quantab_platform.client.assignment import DEFAULT_CONTROL
from quantab_platform.domain.experiment import Experiment
from quantab_platform.errors import StoreError
from quantab_platform.server.grouping import Grouper
from quantab_platform.server.limits import Limits
from quantab_platform.server.replies import unavailable
from quantab_platform.store import definitions, keys
from quantab_platform.store.database import Store
from quantab_platform.store.keys import StoredKey

logger = logging.getLogger(__name__)

Answer = TypeVar("Answer")


@dataclass(frozen=True, kw_only=True)
class DirectoryState:
    """`keys` are those in force, by digest. `registered` has, by field, the values in definitions."""

    edition: int = -1
    keys: Mapping[str, StoredKey] = field(default_factory=dict)
    experiments: Sequence[Experiment] = ()
    dimensions: frozenset[str] = frozenset()
    registered: Mapping[str, set[str]] = field(default_factory=dict)

    def config(self, now: datetime) -> dict[str, Any]:
        """What clients need to assign users. Anyone can read it, so it says no more than that."""
        running = {experiment.key for experiment in self.experiments if experiment.state(now) == "running"}
        return {
            "hash_version": 2,
            "experiments": [_split(each, now) for each in self.experiments if each.key in running],
            "controls": {
                each.key: each.control
                for each in self.experiments
                if each.key not in running and each.control != DEFAULT_CONTROL
            },
        }


def _split(experiment: Experiment, now: datetime) -> dict[str, Any]:
    window = experiment.window(1 + sum(phase.start <= now for phase in experiment.phases))
    count = len(window.variants)
    return {
        "key": experiment.key,
        "variants": [variant.name for variant in window.variants],
        "weights": list(window.weights or [1 / count] * count),
        "coverage": experiment.coverage,
        "id": experiment.id_column,
        "phase": window.phase,
    }


class Directory:
    """`snapshot` may be out of date. A write finds that out as it commits, and a read calls `refresh`."""

    def __init__(self, store: Store, limits: Limits) -> None:
        self.snapshot = DirectoryState()
        self._store = store
        self._limits = limits
        self._reader: Grouper[None, DirectoryState] = Grouper(
            "quantab-reader", self._read, limits.open_requests
        )
        self._failing: Grouper[Any, Any] | None = None

    async def refresh(self) -> DirectoryState:
        """The store as it is now. Concurrent callers share one query, so wrong keys cannot load it."""
        return await self.ask(self._reader, None)

    async def ask(self, grouper: Grouper[Any, Answer], item: object, size: int = 1) -> Answer:
        """Wait for work on the store. If it fails or hangs, refuse the request, and log that once."""
        try:
            async with asyncio.timeout(self._limits.store_seconds):
                answer = await grouper.submit(item, size)
        except (StoreError, TimeoutError) as error:
            if self._failing is None:
                self._failing = grouper
                cause = str(error) or f"It gave no answer in {self._limits.store_seconds:g} seconds."
                logger.error("Answering 503 until the store is back. %s", cause)
            raise unavailable() from None
        if self._failing is grouper:
            self._failing = None
            logger.warning("The store is back.")
        return answer

    def _read(self, callers: list[None]) -> list[DirectoryState]:
        with self._store.read() as connection:
            edition = keys.edition(connection)
            if edition != self.snapshot.edition:
                self.snapshot = _load(connection, edition)
        return [self.snapshot] * len(callers)


def _load(connection: Connection, edition: int) -> DirectoryState:
    experiments = definitions.experiments(connection)
    registered = defaultdict(set)
    for experiment in experiments:
        registered["experiment"].add(experiment.key)
        registered["variant"].update(experiment.variant_names)
        registered["metric"].update(measure.metric for measure in experiment.all_measures)
    for metric in definitions.metrics(connection):
        registered["metric"].add(metric.stream)
        for dimension, value in metric.where.items():
            registered[dimension].add(value)
    return DirectoryState(
        edition=edition,
        keys={stored.digest: stored for stored in keys.load(connection)},
        experiments=experiments,
        dimensions=frozenset(definitions.dimensions(connection)),
        registered=dict(registered),
    )
