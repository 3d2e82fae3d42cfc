"""Things about a definition that are allowed, but are often a mistake."""

from sqlalchemy import Connection

from quantab_platform.catalog.rules import has_rows
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.settings import Settings
from quantab_platform.domain.text import shell_word, suggestion
from quantab_platform.domain.times import format_duration
from quantab_platform.domain.units import plain_number
from quantab_platform.store import definitions
from quantab_platform.store.events import streams


def known_metrics(connection: Connection) -> list[str]:
    """The names of the metrics that are registered or have events."""
    registered = {metric.name for metric in definitions.metrics(connection)}
    return sorted(registered | {each.name for each in streams.listing(connection, "events") if each.rows})


def is_known(connection: Connection, metric: str) -> bool:
    return definitions.version(connection, "metric", metric) > 0 or has_rows(connection, "events", metric)


def experiment_notes(connection: Connection, experiment: Experiment) -> list[str]:
    key = shell_word(experiment.key)
    notes = [note for measure in experiment.all_measures for note in _measure_notes(connection, measure)]
    if not experiment.all_measures:
        notes.append(f"It measures nothing yet. Use `quantab experiment set {key} --metric NAME:p90`.")
    if experiment.window().weights is None:
        notes.append("Its variants have no weights, so the sample ratio will not be checked.")
    if "control" in experiment.variant_names[1:]:
        notes.append(f"The first variant, {experiment.control!r}, is the control, not the one named so.")
    if experiment.end_moved:
        notes.append("Its end was changed after it had data, so its intervals stay always-valid (wider).")
    return list(dict.fromkeys(notes))


def metric_notes(connection: Connection, metric: Metric) -> list[str]:
    kept = definitions.dimensions(connection)
    unkept = [
        f"The dimension {name!r} is not kept by default.{suggestion(name, kept)} "
        f"List it under [store] dimensions in config, or ingest with `--dimension {shell_word(name)}`."
        for name in metric.where
        if name not in kept
    ]
    return unkept + ([] if metric.base is None else _unknown_metric(connection, metric.base))


def settings_notes(settings: Settings) -> list[str]:
    if settings.retention is None:
        return []
    age = format_duration(settings.retention)
    return [f"Data older than {age} will be deleted for good, unless an experiment still needs it."]


def _measure_notes(connection: Connection, measure: Measure) -> list[str]:
    cap = definitions.metric(connection, measure.metric).cap
    if measure.statistic.kind == "over" and cap is not None and cap <= measure.statistic.parameter:
        return [f"{measure} can count nobody: values above the cap of {plain_number(cap)} count as the cap."]
    return _unknown_metric(connection, measure.metric)


def _unknown_metric(connection: Connection, name: str) -> list[str]:
    if is_known(connection, name):
        return []
    return [
        f"The metric {name!r} is not known yet.{suggestion(name, known_metrics(connection))} "
        f"Send its events, or register it with `quantab metric add {shell_word(name)} --unit UNIT`."
    ]
