"""What happened to an experiment: how it was steered, what its guardrails did, and who answered them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise
from typing import Literal

from quantab_platform.catalog.descriptions import differences
from quantab_platform.domain.codec import Document
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.units import format_share
from quantab_platform.store.definitions import Version
from quantab_platform.store.monitor.alerts import Alert
from quantab_platform.store.monitor.guardrail_states import REMOVED, GuardrailState

EventKind = Literal[
    "start",
    "ramp",
    "phase",
    "stop",
    "resume",
    "ship",
    "end",
    "change",
    "breach",
    "recovery",
    "acknowledgement",
]


@dataclass(frozen=True)
class Event(Document):
    at: datetime
    kind: EventKind
    text: str
    author: str | None = None


def of_plan(experiment: Experiment, start: datetime | None, now: datetime) -> Iterator[Event]:
    """The moments that the definition names. `start` stands in for one that it does not declare."""
    if start := experiment.start or start:
        yield Event(start, "start", "Started." if start <= now else "Due to start.")
    for number, phase in enumerate(experiment.phases, 2):
        split = ", ".join(map(str, phase.variants))
        yield Event(phase.start, "phase", f"Phase {number} began, with the split {split}.")
    if experiment.end and experiment.end <= min(now, experiment.stopped_at or now):
        yield Event(experiment.end, "end", "Reached its declared end.")


def of_versions(history: Sequence[tuple[Version, Experiment]], start: datetime | None) -> Iterator[Event]:
    """Each change of the definition. Edits made before `start` are only its setting up."""
    for (_, old), (version, new) in pairwise(history):
        kind, text = _change(old, new, version.note or "")
        is_setup = kind == "change" and (start is None or version.changed_at <= start)
        if text and not is_setup:
            yield Event(version.changed_at, kind, text, version.author)


def _change(old: Experiment, new: Experiment, note: str) -> tuple[EventKind, str]:
    reason = note.partition(": ")[2]
    because = f": {reason.rstrip('.')}." if reason else "."
    if new.shipped and new.shipped != old.shipped:
        return "ship", f"Shipped {new.shipped} to everyone{because}"
    if new.rolled_back_at and not old.rolled_back_at:
        what = f"Stopped, which undid the ship of {old.shipped}" if old.shipped else "Stopped"
        return "stop", f"{what}: {new.stop_reason.rstrip('.')}." if new.stop_reason else f"{what}."
    if old.stopped_at and not new.stopped_at:
        return "resume", f"Resumed{because}"
    if new.coverage != old.coverage:
        step = (
            f", step {new.steps.index(new.coverage) + 1} of {len(new.steps)}"
            if new.coverage in new.steps
            else ""
        )
        return (
            "ramp",
            f"Ramped from {format_share(old.coverage)} to {format_share(new.coverage)}{step}{because}",
        )
    # A phase has an event of its own, at the time that it began.
    changed = [each for each in differences(old, new) if not each.field.startswith("phase ")]
    told = "; ".join(
        f"{each.field} from {each.before or 'none'} to {each.after or 'none'}" for each in changed
    )
    return "change", told and f"Changed {told}."


def of_guardrails(changes: Sequence[GuardrailState]) -> Iterator[Event]:
    """Each breach and each recovery. A new phase or tolerance is no recovery, since it is judged afresh."""
    before: dict[tuple[object, ...], str] = {}
    for change in changes:
        question = (*change.subject, change.phase, change.tolerance)
        was_breached, before[question] = before.get(question) == "breached", change.state
        name = f"{change.tolerance} guardrail on {change.measure}"
        if change.state == "breached" and not was_breached:
            yield Event(change.at, "breach", f"{change.variant} breached the {name}.")
        elif was_breached and change.state not in ("breached", REMOVED):
            yield Event(change.at, "recovery", f"{change.variant} no longer breaches the {name}.")


def of_alerts(alerts: Sequence[Alert]) -> Iterator[Event]:
    for alert in alerts:
        if alert.acknowledged_at:
            note = f": {alert.note.rstrip('.')}" if alert.note else ""
            title = alert.title.removeprefix(f"{alert.experiment}: ")
            yield Event(
                alert.acknowledged_at,
                "acknowledgement",
                f"Alert {alert.id} ({title}) was acknowledged{note}.",
            )
