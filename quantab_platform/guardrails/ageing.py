"""What an earlier look still shows. A breach lasts, but `safe` is about now, so time or a change ends it."""

from dataclasses import replace
from datetime import datetime

from sqlalchemy import Connection

from quantab_platform.analysis.health import is_stale, stale_feed
from quantab_platform.analysis.model import Analysis
from quantab_platform.catalog.hindsight import metrics_of
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.times import brief_time, to_us
from quantab_platform.guardrails import policy
from quantab_platform.guardrails.look import with_holds
from quantab_platform.store import aa_checks, definitions
from quantab_platform.store.events import streams
from quantab_platform.store.monitor import looks


def latest_look(connection: Connection, experiment: Experiment, now: datetime) -> Analysis | None:
    """The latest look as it stands now, dated by the last glance to confirm it."""
    latest = looks.latest(connection, experiment.key)
    if latest is None:
        return None
    return aged(connection, experiment, replace(Analysis.from_dict(latest.analysis), created=latest.at), now)


def aged(connection: Connection, experiment: Experiment, look: Analysis, now: datetime) -> Analysis:
    """The look with the breaches that hold, and with no `safe` that a new look might withdraw."""
    look = with_holds(connection, look)
    if is_outdated(connection, experiment, look, now):
        return doubted(look, "the experiment, a metric or an A/A check has changed since")
    look = _with_quiet_feeds(connection, experiment, look, now)
    return doubted(look, "has had no look since") if is_stale(experiment, look.created, now) else look


def has_aged(connection: Connection, experiment: Experiment, look: Analysis, now: datetime) -> bool:
    """Whether a look that was kept no longer says what it did, apart from the breaches that hold."""
    return aged(connection, experiment, look, now) != with_holds(connection, look)


def is_outdated(connection: Connection, experiment: Experiment, look: Analysis, now: datetime) -> bool:
    """Whether anything but the rows has changed since the look began."""
    if look.definition != definitions.version(connection, "experiment", experiment.key):
        return True
    if not has_present_metrics(connection, experiment, look, now):
        return True
    return any(
        verdict.status == "fail" and look.health.aa.get(verdict.measure) != "fail"
        for verdict in aa_checks.latest(connection, experiment.key)
        if verdict.measure in map(str, experiment.all_measures)
    )


def has_present_metrics(
    connection: Connection, experiment: Experiment, found: Analysis, now: datetime
) -> bool:
    """Whether each of the experiment's metrics that a look or an analysis used is still defined so."""
    metrics = metrics_of(connection, experiment, experiment.metric_names, now)
    return all(found.metrics.get(name, each) == each for name, each in metrics.items())


def doubted(look: Analysis, but: str) -> Analysis:
    """The look with nothing `safe`, for a reason that follows the word "but"."""
    why = f"It was within tolerance at {brief_time(look.created)}, but {but}."
    standings = (
        replace(each, state="watching", why=why) if each.state == "safe" else each for each in look.standings
    )
    return replace(look, standings=tuple(standings))


def has_unread(connection: Connection, experiment: Experiment, look: Analysis, metric: str) -> bool:
    """Whether events of a metric may have come since the look."""
    stream = streams.find(connection, "events", look.metrics[metric].stream)
    return bool(experiment.source or (stream and stream.received_us > to_us(look.created)))


def only_seems_quiet(
    connection: Connection, experiment: Experiment, look: Analysis, metric: str, now: datetime
) -> bool:
    """Whether a feed only seems quiet, because no monitor has looked at the events that it has had."""
    return is_stale(experiment, look.created, now) and has_unread(connection, experiment, look, metric)


def _with_quiet_feeds(
    connection: Connection, experiment: Experiment, look: Analysis, now: datetime
) -> Analysis:
    """A feed that stops brings no rows to call for another look."""
    if look.start is None or look.phase != experiment.phase_count or "stale" in look.health.codes:
        return look
    quiet = [
        problem
        for name, found in look.health.metrics.items()
        if (problem := stale_feed(experiment, look.metrics[name], found, look.start, now))
        and not only_seems_quiet(connection, experiment, look, name, now)
    ]
    if not quiet:
        return look
    health = replace(look.health, problems=(*look.health.problems, *quiet))
    standings = (
        policy.decide([each], look.metrics[each.guardrail.measure.metric], health)
        if each.state == "safe"
        else each
        for each in look.standings
    )
    return replace(look, health=health, standings=tuple(standings))
