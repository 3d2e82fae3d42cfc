"""Registering metrics, and changing them without changing what a running experiment measures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any

from sqlalchemy import Connection

from quantab_platform.catalog import rules, spec
from quantab_platform.catalog.descriptions import Revision, revisions
from quantab_platform.catalog.hindsight import metrics_of
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.settings import check_dimension
from quantab_platform.domain.text import check_name, shell_word, suggestion
from quantab_platform.domain.times import from_us, optional_iso
from quantab_platform.domain.units import convert
from quantab_platform.errors import ConflictError, InputError, NotFoundError
from quantab_platform.store import definitions
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.events import streams
from quantab_platform.store.monitor import jobs

MAX_DERIVATION_DEPTH = 8


@dataclass(frozen=True, kw_only=True)
class MetricSummary:
    """A resolved metric and its stored events. A derived metric has no count of its own."""

    metric: Metric
    version: int
    events: int | None
    newest: datetime | None
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.metric.to_dict(),
            "registered": self.version > 0,
            "version": self.version,
            "events": self.events,
            "newest_event": optional_iso(self.newest),
            "notes": list(self.notes),
        }


class Metrics:
    """`Platform.metrics`. Options are the fields of `Metric`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def add(self, name: str, **options: Any) -> Metric:
        """Register a metric; with `base` and `where`, a derived one. Repeating a call changes nothing."""
        fields = _read(options)
        metric = Metric(name=name, **fields)
        with self._store.write(create=True) as commit:
            old = definitions.find(commit.connection, "metric", name)
            if old and replace(old, better_declared=metric.better_declared) != metric:
                raise ConflictError(
                    f"The metric {name!r} is already registered differently. "
                    f"Change it with `quantab metric set {shell_word(name)}`."
                )
            return _save_one(commit, metric, "add", correction=False)

    def set(self, name: str, *, correct: str | None = None, **options: Any) -> Metric:
        """Change the given options. `correct` is the reason to mend a definition that is in use."""
        fields = _read(options)
        with self._store.write() as commit:
            _require_known(commit.connection, name, or_measured=True)
            old = definitions.find(commit.connection, "metric", name) or Metric(name=name)
            note = rules.note_for("set", correct)
            return _save_one(commit, replace(old, **fields), note, correction=correct is not None)

    def get(self, name: str) -> Metric:
        return self.show(name).metric

    def show(self, name: str) -> MetricSummary:
        with self._store.read() as connection:
            _require_known(connection, name)
            return _summary(connection, name)

    def history(self, name: str) -> Sequence[Revision]:
        with self._store.read() as connection:
            _require_known(connection, name)
            return revisions(definitions.history(connection, "metric", name))

    def list(self) -> Sequence[MetricSummary]:
        """Every metric that is registered or has events."""
        with self._store.read() as connection:
            return [_summary(connection, name) for name in rules.known_metrics(connection)]


def save(commit: Commit, metrics: Sequence[Metric], note: str, *, correction: bool = False) -> None:
    """Store those of `metrics` that are new or changed. They may derive from each other in any order."""
    connection = commit.connection
    before = {metric.name: metric for metric in definitions.metrics(connection)}
    for metric in metrics:
        if metric != definitions.find(connection, "metric", metric.name):
            definitions.save(commit, metric, note)
    for metric in metrics:
        _check_derivation(connection, metric)
        _check_unit(connection, metric)
    changed = {each.name: each for each in definitions.metrics(connection) if each != before.get(each.name)}
    for experiment in definitions.experiments(connection):
        if not (names := changed.keys() & experiment.metric_names):
            continue
        is_running = experiment.state(commit.at) == "running"
        if is_running and not correction and rules.has_data(connection, experiment, commit.at):
            # A first registration is not a change: events may arrive before their metric.
            for name in before.keys() & names:
                rules.check_metric(before[name], changed[name], experiment)
        # One that has finished keeps most of a metric as it was.
        measured = partial(metrics_of, connection, experiment, names, commit.at)
        if measured(as_of=commit.number - 1) != measured():
            jobs.make_due(connection, commit.at, experiment.key)


def _save_one(commit: Commit, metric: Metric, note: str, *, correction: bool) -> Metric:
    save(commit, [metric], note, correction=correction)
    rules.check_store_guardrails(commit.connection)
    for experiment in definitions.experiments(commit.connection):
        rules.check_tolerances(commit.connection, experiment, commit.at)
    return definitions.metric(commit.connection, metric.name)


def _read(options: Mapping[str, Any]) -> dict[str, Any]:
    # Python cannot write `from=`, so it says `base=`.
    return spec.read(Metric, {"from" if name == "base" else name: value for name, value in options.items()})


def _check_derivation(connection: Connection, metric: Metric) -> None:
    if metric.base is not None and rules.has_rows(connection, "events", metric.name):
        raise ConflictError(
            f"Events are stored under {metric.name!r}, and a derived metric of that name would hide them. "
            "Give it another name."
        )
    filters: dict[str, str] = {}
    link = metric
    for _ in range(MAX_DERIVATION_DEPTH + 1):
        if link.base is None:
            return
        for dimension in (*link.where, *link.within):
            check_dimension(dimension)
        for dimension, value in link.where.items():
            if filters.setdefault(dimension, value) != value:
                raise InputError(
                    f"{metric.name!r} could match no event, since {link.name!r} keeps only "
                    f"{dimension}={value}. Derive it from {link.base!r} instead."
                )
        link = definitions.find(connection, "metric", link.base) or Metric(name=link.base)
    raise InputError(
        f"{metric.name!r} derives from itself, or through more than {MAX_DERIVATION_DEPTH} metrics. "
        "Derive it from a metric that has events of its own."
    )


def _check_unit(connection: Connection, metric: Metric) -> None:
    """Refuse to rename a time or a size, as if that converted the values."""
    if metric.base and metric.unit and metric.per_user in (None, "sum"):
        unit = definitions.metric(connection, metric.base).unit
        if convert(1, unit, metric.unit) not in (None, 1):
            raise InputError(
                f"{metric.name!r} has the values of {metric.base!r}, which "
                f"are in {unit} and are never converted. "
                "Leave its unit out."
            )


def _require_known(connection: Connection, name: str, *, or_measured: bool = False) -> None:
    check_name("metric name", name)
    if rules.is_known(connection, name) or (or_measured and name in _named_elsewhere(connection)):
        return
    raise NotFoundError(
        f"There is no metric {name!r}.{suggestion(name, rules.known_metrics(connection))} "
        f"Register it with `quantab metric add {shell_word(name)} --unit UNIT`."
    )


def _named_elsewhere(connection: Connection) -> list[str]:
    measures = [measure for each in definitions.experiments(connection) for measure in each.all_measures]
    return [each.metric for each in measures] + [each.stream for each in definitions.metrics(connection)]


def _summary(connection: Connection, name: str) -> MetricSummary:
    metric = definitions.metric(connection, name)
    stream = streams.find(connection, "events", name)
    return MetricSummary(
        metric=metric,
        version=definitions.version(connection, "metric", name),
        events=None if metric.base else stream.rows if stream else 0,
        newest=None if stream is None or stream.newest_us is None else from_us(stream.newest_us),
        notes=tuple(rules.metric_notes(connection, metric)),
    )
