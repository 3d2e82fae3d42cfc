"""Judging an experiment's guardrails now, to gate a deploy."""

import time
from dataclasses import replace
from datetime import timedelta

from quantab_platform.analysis.model import Analysis
from quantab_platform.analysis.run import save
from quantab_platform.domain.times import parse_duration
from quantab_platform.errors import StoreLockedError
from quantab_platform.guardrails.gate import Gate
from quantab_platform.guardrails.look import evaluate
from quantab_platform.monitoring import breaches
from quantab_platform.monitoring.jobs import inputs
from quantab_platform.store import definitions
from quantab_platform.store.database import Store

POLL_SECONDS = 2
# Every look at a warehouse is a full query, whether or not it has changed.
WAREHOUSE_POLL_SECONDS = 60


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
        return breaches.gate(connection, look)


def _take_look(store: Store, key: str) -> Analysis:
    """Look, and act on it. The look comes back without holds, and with an id if it was stored."""
    look = evaluate(store, key)
    if look.is_provisional:
        return look
    with store.write() as commit:
        return replace(look, id=breaches.record(commit, look).id)
