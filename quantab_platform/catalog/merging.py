"""Laying a file's definition over the stored one, so that what operators did by command survives.

What the file gives wins. What it leaves out returns to the default if a file set it, and otherwise stays.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection

from quantab_platform.catalog.rules import same_split
from quantab_platform.domain.experiment import Experiment, Variant
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.units import format_share
from quantab_platform.errors import ConflictError
from quantab_platform.store import definitions
from quantab_platform.store.definitions import Version

APPLY_NOTE = "apply"

# Only commands set these. Coverage is here because its default, everyone, must never arrive unasked.
_KEPT_UNLESS_GIVEN = ("coverage", "phases", "pauses", "stopped_at", "stop_reason", "end_moved")


def merge_metric(connection: Connection, name: str, given: Mapping[str, Any]) -> Metric:
    history = definitions.history(connection, "metric", name)
    return Metric(**{**_set_by_command(history, Metric), "name": name, **given})


def merge_experiment(
    connection: Connection, key: str, given: Mapping[str, Any]
) -> tuple[Experiment, list[str]]:
    """The experiment to store, and notes on where it differs from the file."""
    old: Experiment | None = definitions.find(connection, "experiment", key)
    if old is None:
        return Experiment(key=key, **given), []
    history = definitions.history(connection, "experiment", key)
    merged = {**_set_by_command(history, Experiment), **given, "key": key}
    merged |= {name: getattr(old, name) for name in _KEPT_UNLESS_GIVEN if name not in given}
    notes = []
    if old.stopped_at is not None:
        notes.append(f"It stays stopped. Only `quantab experiment resume {shell_word(key)}` resumes it.")
    if merged["coverage"] < old.coverage and _by_command(history, attrgetter("coverage")):
        merged["coverage"] = old.coverage
        notes.append(f"Its coverage stays at {format_share(old.coverage)}, where a command raised it.")
    if old.phases:
        _require_recorded_split(old, given["variants"])
        merged["variants"] = old.variants
        notes.append(f"It stays in phase {old.phase_count}, with that phase's weights.")
    for guardrail in _unlisted_guardrails(history, old, given["guardrails"]):
        merged["guardrails"] += (guardrail,)
        notes.append(f"It keeps its guardrail on {guardrail.measure}, which a command added.")
    return Experiment(**merged), notes


def _by_command(history: Sequence[Version], read: Callable[[Any], object]) -> bool:
    """Whether a command, and not a file, gave `read(definition)` its present value."""
    present = read(history[-1].definition)
    origin = history[-1]
    for version in reversed(history):
        if read(version.definition) != present:
            break
        origin = version
    return origin.note != APPLY_NOTE


def _set_by_command(history: Sequence[Version], kind: type[Metric | Experiment]) -> dict[str, Any]:
    names = [field.name for field in fields(kind)] if history else []
    return {
        name: getattr(history[-1].definition, name)
        for name in names
        if _by_command(history, attrgetter(name))
    }


def _unlisted_guardrails(
    history: Sequence[Version], old: Experiment, listed: Sequence[Guardrail]
) -> list[Guardrail]:
    """The guardrails that a command added and the file does not mention."""
    measures = {guardrail.measure for guardrail in listed}
    unlisted = [guardrail for guardrail in old.guardrails if guardrail.measure not in measures]
    return [each for each in unlisted if _by_command(history, partial(_guards, each.measure))]


def _guards(measure: Measure, experiment: Experiment) -> bool:
    return any(guardrail.measure == measure for guardrail in experiment.guardrails)


def _require_recorded_split(old: Experiment, wanted: Sequence[Variant]) -> None:
    if not any(same_split(wanted, split) for split in old.splits):
        raise ConflictError(
            f"The variants match no phase of {old.key!r}. Write the present ones, "
            f"{', '.join(map(str, old.window().variants))}, or first record the new split with "
            f"`quantab experiment phase {shell_word(old.key)} --variant NAME=WEIGHT ...`."
        )
