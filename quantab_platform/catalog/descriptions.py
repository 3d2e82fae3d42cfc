"""Definitions in words: for showing one, and for saying how two versions differ."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from quantab_platform.domain.codec import Document
from quantab_platform.domain.destination import Destination
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.schedule import JOBS
from quantab_platform.domain.settings import Settings
from quantab_platform.domain.source import Source
from quantab_platform.domain.times import brief_time, format_duration
from quantab_platform.domain.units import format_share, plain_number
from quantab_platform.store.definitions import Definition, Version

# The fields that people know by another name, or None for those not shown as one line.
_LABELS = {
    "base": "from",
    "measures": "metrics",
    "pauses": "paused",
    "stopped_at": "stopped",
    "id_column": "id",
    "live_aa": "live A/A",
    **dict.fromkeys(("key", "phases", "guardrails", "inherited", "unshipped_at", "end_moved")),
}


@dataclass(frozen=True)
class Difference(Document):
    """One field before and after a change, in words. None is a field that is not set."""

    field: str
    before: str | None
    after: str | None

    def __str__(self) -> str:
        return f"{self.field}: {self.before or 'none'} -> {self.after or 'none'}"


@dataclass(frozen=True)
class Revision:
    """A stored version, and how it differs from the one before."""

    version: Version
    differences: tuple[Difference, ...]

    def to_dict(self) -> dict[str, Any]:
        return {**self.version.to_dict(), "differences": [each.to_dict() for each in self.differences]}


def revisions(versions: Sequence[Version]) -> list[Revision]:
    earlier = [None, *(version.definition for version in versions)]
    return [
        Revision(version, differences(before, version.definition))
        for before, version in zip(earlier, versions, strict=False)
    ]


def differences(old: Definition | None, new: Definition | None) -> tuple[Difference, ...]:
    """The fields that differ. A creation or a removal has none."""
    if old is None or new is None:
        return ()
    before, after = describe(old), describe(new)
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    if isinstance(old, Destination | Source):
        # Two credentials look alike once they are hidden.
        changed += [name for name in ("url", "secret") if getattr(old, name, "") != getattr(new, name, "")]
    return tuple(Difference(name, before.get(name), after.get(name)) for name in dict.fromkeys(changed))


def describe(definition: Definition) -> dict[str, str]:
    """Each field that is set, by the name that people know it by. Credentials are hidden."""
    if isinstance(definition, Experiment):
        fields = _experiment_fields(definition)
    elif isinstance(definition, Metric):
        fields = {
            **definition.to_dict(),
            "name": None,
            "better_declared": None,
            "where": filter_text(definition),
        }
        fields = {_LABELS.get(name) or name.replace("_", " "): value for name, value in fields.items()}
    elif isinstance(definition, Settings):
        fields = {**definition.to_dict(), "guardrails": None, **_guardrail_fields(definition.guardrails)}
    else:
        fields = {**definition.to_dict(), "name": None}
    return {name: text for name, value in _flattened(fields) if (text := _text(value))}


def filter_text(metric: Metric) -> str:
    return ", ".join(f"{dimension}={value}" for dimension, value in sorted(metric.where.items()))


def derivation_text(metric: Metric) -> str | None:
    parts = {
        "where": filter_text(metric),
        "per user:": metric.per_user,
        "for": metric.window and format_duration(metric.window),
        "within": ", ".join(metric.within),
    }
    return metric.base and " ".join(
        [metric.base, *(f"{word} {text}" for word, text in parts.items() if text)]
    )


def guardrail_text(guardrail: Guardrail) -> str:
    audience = f", notify {_text(guardrail.notify)}" if guardrail.notify else ""
    return f"tolerance {guardrail.tolerance}, on breach {guardrail.on_breach}{audience}"


def _guardrail_fields(guardrails: Sequence[Guardrail], inherited: Sequence[Measure] = ()) -> dict[str, str]:
    return {
        f"guardrail {each.measure}": guardrail_text(each)
        + (" (the store's)" if each.measure in inherited else "")
        for each in guardrails
    }


def _experiment_fields(experiment: Experiment) -> dict[str, Any]:
    """The fields that need their own words or place, and then all the others."""
    fields = {
        "description": experiment.description,
        "variants": experiment.variants,
        **{
            f"phase {number}": f"{_text(phase.variants)} from {_text(phase.start)}"
            for number, phase in enumerate(experiment.phases, 2)
        },
        "coverage": format_share(experiment.coverage),
        "steps": list(map(format_share, experiment.steps)),
        "hold": experiment.step_hold if experiment.steps else None,
        "then": experiment.then,
        "metrics": experiment.measures,
        **_guardrail_fields(experiment.guardrails, experiment.inherited),
        "start": experiment.start or "first exposure",
        "end": experiment.end or "open",
        "paused": [f"{_text(pause.start)} to {_text(pause.end)}" for pause in experiment.pauses],
        "stopped": experiment.rolled_back_at,
        "shipped": experiment.shipped,
        "window closed": experiment.stopped_at if experiment.shipped or experiment.unshipped_at else None,
        "stop reason": experiment.stop_reason,
        "id": experiment.id_column,
        "lookback": experiment.lookback,
        "source": experiment.source,
        "owner": experiment.owner,
        "runbook": experiment.runbook,
        "notify": experiment.notify,
        "live A/A": experiment.live_aa or None,
        "expect fewer events": experiment.expect_fewer_events or None,
        "schedules": [f"{job}={experiment.schedule(job)}" for job in JOBS],
    }
    for name, value in vars(experiment).items():
        if label := _LABELS.get(name, name.replace("_", " ")):
            fields.setdefault(label, value)
    return fields


def _flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return plain_number(value)
    if isinstance(value, datetime):
        return brief_time(value)
    if isinstance(value, timedelta):
        return format_duration(value)
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value))
    return "" if value is None else str(value)
