"""Judging an experiment's guardrails now, to gate a deploy."""

import time
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from sqlalchemy import Connection

from quantab_platform.analysis.model import Analysis
from quantab_platform.analysis.run import save
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.times import parse_duration
from quantab_platform.errors import StoreLockedError
from quantab_platform.guardrails.ageing import has_aged
from quantab_platform.guardrails.gate import Gate
from quantab_platform.guardrails.look import evaluate
from quantab_platform.monitoring import breaches
from quantab_platform.monitoring.jobs import inputs
from quantab_platform.monitoring.jobs.pacing import GROWTH
from quantab_platform.store import definitions
from quantab_platform.store.database import Store
from quantab_platform.store.events import streams

POLL_SECONDS = 2
# Every look at a warehouse is a full query, whether or not it has changed.
WAREHOUSE_POLL_SECONDS = 60
# Under a live feed every poll finds new rows, so a look stands for this long while they are few.
_WHILE_FLOWING = timedelta(seconds=30)
_WHILE_STILL = timedelta(minutes=10)
_LOOKS_KEPT = 64


def check(store: Store, key: str, wait: str | timedelta | None = None) -> Gate:
    """Take a look and act on it as the monitor would. With `wait`, look again until it is decided."""
    deadline = time.monotonic() + (parse_duration(wait).total_seconds() if wait else 0)
    while True:
        try:
            seen = _inputs(store, key)
            gate = _decide(store, key)
        except StoreLockedError:
            # The failure came after a wait for the lock, so there is no need to pause.
            if time.monotonic() >= deadline:
                raise
            continue
        look = gate.analysis
        if (
            gate.decision != "undecided"
            or not look.standings
            or not _await_change(store, look, seen, deadline)
        ):
            break
    if look.id is not None or look.health.importing:
        return gate
    with store.write() as commit:
        return replace(gate, analysis=save(commit, look))


@dataclass(frozen=True)
class _Basis:
    """What a look reads: digests of it with and without the rows, and the number of those."""

    everything: str
    terms: str
    rows: int


class Gates:
    """Gates for callers that poll. Only `decide` reads events, and one thread at a time may call it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._kept: dict[str, tuple[Analysis, _Basis]] = {}

    def recent(self, key: str, asked: datetime) -> Gate | None:
        """The gate by the last look, unless that was out of date at the time `asked`."""
        with self._store.read() as connection:
            experiment, kept = definitions.experiment(connection, key), self._kept.get(key)
            if kept is None:
                return None
            (look, then), now = kept, self._store.now()
            present = _basis(connection, experiment, now)
            if present == then and not look.health.importing:
                limit = _WHILE_STILL
            elif present.terms == then.terms and abs(present.rows - then.rows) <= GROWTH * then.rows:
                limit = _WHILE_FLOWING
            else:
                return None
            if (
                look.created > now
                or asked - look.created >= limit
                or has_aged(connection, experiment, look, now)
            ):
                return None
            return breaches.gate(connection, look, now)

    def decide(self, key: str, asked: datetime) -> Gate:
        """The gate as `check` gives it, by a new look unless one that is recent enough has come."""
        if (gate := self.recent(key, asked)) is not None:
            return gate
        with self._store.read() as connection:
            basis = _basis(connection, definitions.experiment(connection, key), self._store.now())
        look = _take_look(self._store, key)
        self._kept.pop(key, None)
        self._kept[key] = look, basis
        if len(self._kept) > _LOOKS_KEPT:
            del self._kept[next(iter(self._kept))]
        with self._store.read() as connection:
            return breaches.gate(connection, look, look.created)


def _basis(connection: Connection, experiment: Experiment, now: datetime) -> _Basis:
    names = {definitions.metric(connection, name).stream for name in experiment.metric_names}
    read = {("exposures", experiment.key), *(("events", name) for name in names)}
    return _Basis(
        inputs.of(connection, experiment, "guardrails", now),
        inputs.digest(inputs.settings(connection, experiment, now), experiment.state(now)),
        sum(each.rows for each in streams.listing(connection) if (each.kind, each.name) in read),
    )


def _inputs(store: Store, key: str) -> str | None:
    with store.read() as connection:
        experiment = definitions.experiment(connection, key)
        return None if experiment.source else inputs.of(connection, experiment, "guardrails", store.now())


def _await_change(store: Store, look: Analysis, seen: str | None, deadline: float) -> bool:
    """Sleep until another look could differ. False means that the time ran out first."""
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, POLL_SECONDS if seen else WAREHOUSE_POLL_SECONDS))
        if seen is None or look.health.importing or _inputs(store, look.experiment) != seen:
            return True
    return False


def _decide(store: Store, key: str) -> Gate:
    look = _take_look(store, key)
    with store.read() as connection:
        return breaches.gate(connection, look, look.created)


def _take_look(store: Store, key: str) -> Analysis:
    """Look, and act on it. The look comes back without holds, and with an id if it was stored."""
    look = evaluate(store, key)
    if look.is_provisional:
        return look
    with store.write() as commit:
        return replace(look, id=breaches.record(commit, look).id)
