"""Judging an experiment's guardrails now, to gate a deploy. It never passes without evidence."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal

from quantab_platform.analysis.model import BLOCKING_SAFE, WITHHOLDING, Analysis
from quantab_platform.analysis.run import save
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.times import parse_duration
from quantab_platform.guardrails.look import evaluate
from quantab_platform.monitoring import breaches
from quantab_platform.monitoring.jobs import inputs
from quantab_platform.store import definitions
from quantab_platform.store.database import Store
from quantab_platform.words import sentences

Decision = Literal["pass", "fail", "undecided"]

POLL_SECONDS = 2
# Every look at a warehouse is a full query, whether or not it has changed.
WAREHOUSE_POLL_SECONDS = 60

_FAILING = WITHHOLDING - {"import-unfinished"}
_UNDECIDING = (BLOCKING_SAFE - _FAILING) | {"stale", "no-exposures"}


@dataclass(frozen=True)
class Gate:
    """A look at the guardrails, with the `reasons` that it did not pass."""

    analysis: Analysis
    decision: Decision
    reasons: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return self.decision == "pass"

    def __bool__(self) -> bool:
        """So that `if platform.check(key): deploy()` is safe."""
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return {"decision": self.decision, "reasons": list(self.reasons), **self.analysis.to_dict()}


def check(store: Store, key: str, wait: str | timedelta | None = None) -> Gate:
    """Take a look and act on it as the monitor would. With `wait`, look again until it is decided."""
    deadline = time.monotonic() + (parse_duration(wait).total_seconds() if wait else 0)
    while True:
        seen = _inputs(store, key)
        gate = _decide(_look(store, key))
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


def _look(store: Store, key: str) -> Analysis:
    look = evaluate(store, key)
    if look.health.importing:
        why = "An import is under way, and half of a file is not judged."
        return replace(
            look, standings=tuple(replace(each, state="watching", why=why) for each in look.standings)
        )
    with store.write() as commit:
        return breaches.record(commit, look)


def _decide(look: Analysis) -> Gate:
    if not look.health.importing and (failures := tuple(_failures(look))):
        return Gate(look, "fail", failures)
    doubts = tuple(_doubts(look))
    return Gate(look, "undecided" if doubts else "pass", doubts)


def _failures(look: Analysis) -> Iterator[str]:
    for standing in look.standings:
        if standing.state == "breached":
            yield f"{standing.guardrail.measure} is breached in {standing.result.treatment.variant}."
    yield from (problem.message for problem in look.health.problems if problem.code in _FAILING)


def _doubts(look: Analysis) -> Iterator[str]:
    if not look.standings:
        yield (
            "There are no guardrails, so nothing was checked. Add one with "
            f"`quantab guardrail add {shell_word(look.experiment)} METRIC:p90 --tolerance 5%`."
        )
    for standing in look.standings:
        if standing.state != "safe":
            reach = sentences.describe_reach(standing, sentences.metric_of(look, standing.result))
            detail = standing.why or reach or standing.result.reason or ""
            name = f"{standing.guardrail.measure} in {standing.result.treatment.variant}"
            yield f"{name} is not yet shown to be safe. {detail}".strip()
    yield from (problem.message for problem in look.health.problems if problem.code in _UNDECIDING)
