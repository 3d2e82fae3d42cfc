"""What hindsight cannot change: the choices made before there was data, and a finished experiment's metrics.

Both are read from the history of definitions, so they hold for whatever any release has stored.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime

from sqlalchemy import Connection

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import to_us
from quantab_platform.store import analyses, definitions
from quantab_platform.store.definitions import Version
from quantab_platform.store.events import streams

LATE_END = "Its end was set or changed after it had data, so its intervals stay always-valid (wider)."


class Choices:
    """An experiment's versions, oldest first: the `blind` ones from before it had data, then the `informed`.

    A warehouse does not say when its rows arrived, so there the first exposure's own time has to serve.
    """

    def __init__(
        self,
        connection: Connection,
        experiment: Experiment,
        first_exposure_us: int | None = None,
        as_of: int | None = None,
    ) -> None:
        exposures = streams.find(connection, "exposures", experiment.key)
        self.blind: list[Experiment] = []
        self.informed: list[Experiment] = []
        for change, definition in definitions.experiment_history(connection, experiment.key, as_of):
            if experiment.source is None:
                early = exposures is None or change.commit_number < exposures.first_commit
            else:
                early = first_exposure_us is None or to_us(change.changed_at) <= first_exposure_us
            (self.blind if early else self.informed).append(definition)

    @property
    def end_is_late(self) -> bool:
        """Whether the experiment has an end that was not yet declared when its data began."""
        declared = self.blind[-1].end if self.blind else None
        return bool(self.informed) and self.informed[-1].end not in (None, declared)


def metrics_of(
    connection: Connection,
    experiment: Experiment,
    names: Iterable[str],
    now: datetime,
    as_of: int | None = None,
) -> dict[str, Metric]:
    """Resolved metrics as this experiment measures them: once it has finished, as they were then.

    A metric that it took up later is kept from that change on, and one that it never had is as it is now.
    A unit or a direction that nobody had given is filled in, since a guess could call a loss a gain.
    """
    metrics = {name: definitions.metric(connection, name, as_of) for name in dict.fromkeys(names)}
    if not experiment.is_finished(now):
        return metrics
    versions = definitions.experiment_history(connection, experiment.key, as_of)
    settled = _settling_commit(connection, versions)
    if settled is None:
        return metrics
    for name, present in metrics.items():
        having = [change.commit_number for change, each in versions if name in each.metric_names]
        if having:
            commit = max(settled, having[0])
            kept = definitions.metric(connection, name, commit if as_of is None else min(commit, as_of))
            if not (kept.better_declared or kept.is_time_or_size):
                kept = replace(kept, better=present.better, better_declared=present.better_declared)
            metrics[name] = replace(kept, unit=kept.unit or present.unit)
    return metrics


def _settling_commit(connection: Connection, versions: Sequence[tuple[Version, Experiment]]) -> int | None:
    """The commit whose metrics a finished experiment keeps, or None while they may still be defined."""
    finisher = None
    for change, experiment in reversed(versions):
        if experiment.is_finished(change.changed_at):
            finisher = change
        elif experiment.end is not None and (finisher is None or experiment.end <= finisher.changed_at):
            return definitions.last_commit_before(connection, experiment.end)
        else:
            return None if finisher is None else finisher.commit_number
    # It was registered after its own end, and its metrics may well be registered after it.
    return analyses.first_commit(connection, experiment.key)
