"""Whether anything that a job reads has changed, found from a few rows and without touching an event."""

import hashlib
import json
from datetime import datetime

from sqlalchemy import Connection

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.times import to_us
from quantab_platform.store import definitions, imports, streams, trust


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def of(connection: Connection, experiment: Experiment, kind: str, now: datetime) -> str:
    """A digest that stays the same for as long as a job of this kind would find the same."""
    if experiment.source is not None:
        # A warehouse does not say when it changes.
        return digest(now, experiment.to_dict())
    end = experiment.window().end
    metrics = [definitions.metric(connection, measure.metric) for measure in experiment.all_measures]
    commits = [_last_commit(connection, "events", metric.stream, end) for metric in metrics]
    watches_after_stop = kind == "guardrails" and experiment.stopped_at is not None
    commits.append(_last_commit(connection, "exposures", experiment.key, None if watches_after_stop else end))
    unfinished = [each.id for each in imports.unfinished(connection) if each.first_commit <= max(commits)]
    verdicts = [] if kind == "aa" else trust.latest(connection, experiment.key)
    return digest(
        definitions.version(connection, "experiment", experiment.key),
        experiment.state(now),
        [metric.to_dict() for metric in metrics],
        commits,
        unfinished,
        [verdict.measure for verdict in verdicts if verdict.status == "fail"],
    )


def _last_commit(connection: Connection, kind: Kind, name: str, end: datetime | None) -> int:
    """A metric flows on after an experiment has ended, and what comes after the end changes nothing."""
    stream = streams.find(connection, kind, name)
    return streams.last_commit_before(connection, stream, end and to_us(end)) if stream else 0
