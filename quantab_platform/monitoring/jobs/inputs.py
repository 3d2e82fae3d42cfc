"""Whether anything that a job reads has changed, found from a few rows and without touching an event."""

import hashlib
import json
from dataclasses import MISSING, fields
from datetime import datetime

from sqlalchemy import Connection

from quantab_platform.catalog.hindsight import metrics_of
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import to_us
from quantab_platform.store import aa_checks, definitions
from quantab_platform.store.events import streams
from quantab_platform.store.imports import imports

# The fields of release 0.1.0, whose stored digests hold each of them. This never changes.
_ALWAYS_STATED = {
    Metric: "name unit better cap step base where",
    Experiment: (
        "key variants measures guardrails description start end end_moved coverage id_column lookback phases "
        "pauses stopped_at stop_reason owner runbook notify live_aa schedules quiet_after alpha "
        "planned_events variance_reduction source"
    ),
}


def stated(definition: Experiment | Metric) -> dict[str, object]:
    """A definition as digests see it: without any later field that is at its default.

    An upgrade must not change a digest, or final results would be replaced.
    """
    unset = {
        each.name
        for each in fields(definition)
        if getattr(definition, each.name)
        == (each.default if each.default_factory is MISSING else each.default_factory())
    }.difference(_ALWAYS_STATED[type(definition)].split())
    return {name: value for name, value in definition.to_dict().items() if name not in unset}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def of(connection: Connection, experiment: Experiment, kind: str, now: datetime) -> str:
    """A digest that stays the same for as long as a job of this kind would find the same."""
    if experiment.source is not None:
        # A warehouse does not say when it changes.
        return digest(now, experiment.to_dict())
    stage, end = experiment.state(now), experiment.window().end
    by_name = metrics_of(connection, experiment, experiment.metric_names, now)
    metrics = [by_name[measure.metric] for measure in experiment.all_measures]
    # A metric flows on after an experiment is over, and what comes after the end changes nothing.
    ends = {streams.find(connection, "events", metric.stream): end for metric in metrics}
    watches_after_stop = kind == "guardrails" and stage == "stopped"
    ends[streams.find(connection, "exposures", experiment.key)] = None if watches_after_stop else end
    commits = {
        stream.id: streams.last_commit_before(connection, stream, to_us(until) if until else None)
        for stream, until in ends.items()
        if stream
    }
    # Nor should each day's import of that metric wake every experiment that ever used it.
    unfinished = imports.unfinished(connection) if stage == "running" else []
    verdicts = [] if kind == "aa" else aa_checks.latest(connection, experiment.key)
    return digest(
        definitions.version(connection, "experiment", experiment.key),
        stage,
        [stated(metric) for metric in metrics],
        commits,
        [each.id for each in unfinished if imports.stream_ids(connection, each.id) & commits.keys()],
        [verdict.measure for verdict in verdicts if verdict.status == "fail"],
    )


def settings(connection: Connection, experiment: Experiment, now: datetime) -> str:
    """A digest of all that a look at a running experiment rests on, apart from its rows."""
    return digest(
        definitions.version(connection, "experiment", experiment.key),
        [
            stated(metric)
            for metric in metrics_of(connection, experiment, experiment.metric_names, now).values()
        ],
        [
            verdict.measure
            for verdict in aa_checks.latest(connection, experiment.key)
            if verdict.status == "fail"
        ],
    )
