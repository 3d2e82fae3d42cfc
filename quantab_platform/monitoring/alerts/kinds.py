"""The kinds of alert, when each applies, and what it says."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection

from quantab_platform.analysis.health import is_quiet
from quantab_platform.analysis.model import Analysis, Standing
from quantab_platform.analysis.problems import AA_FAILED, EFFECTS, HEALTH_FAILED
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.text import counted, shell_word
from quantab_platform.domain.times import brief_time, format_duration, from_us, optional_iso
from quantab_platform.domain.units import format_share
from quantab_platform.guardrails.look import BREACH, alert_subject
from quantab_platform.stats.aa.result import AACheck
from quantab_platform.stats.results import Result
from quantab_platform.store import aa_checks
from quantab_platform.store.events import streams
from quantab_platform.store.monitor.alerts import Cause
from quantab_platform.store.monitor.jobs import JobId
from quantab_platform.words import sentences, views
from quantab_platform.words.aa import describe_aa
from quantab_platform.words.numbers import changes

FEED_QUIET = "feed-quiet"
AFTER_STOP = "exposures-after-stop"
JOB_FAILING = "job-failing"
ADVANCED, SHIPPED = "rollout-advanced", "rollout-shipped"

_PROBLEMS = {code: effect.alert for code, effect in EFFECTS.items() if effect.alert}
# The kinds that `of_look` decides.
OF_LOOK = frozenset({FEED_QUIET, AFTER_STOP, *(kind for kind, _ in _PROBLEMS.values())})
# Clients take up to 30 seconds to hear of a stop.
STOP_GRACE = timedelta(minutes=1)

# The kinds that put an experiment's results or its users at risk.
SERIOUS = (BREACH, AA_FAILED, HEALTH_FAILED)
# The notes that can say why a breach came about.
_EXPLAINING = ("events-per-user", "mix-changed", "history-unbalanced", "activity-capped")
# A feed with a user or two left is quiet if its usual pace would have brought this many.
_MISSED_USERS = 100
_AA_SPLITS = "random-splits"


def breach(look: Analysis, standing: Standing, experiment: Experiment, *, stopped: bool) -> Cause:
    """`stopped` says that this breach has just stopped the experiment."""
    result, key = standing.result, experiment.key
    metric = sentences.metric_of(look, result)
    lines = [
        sentences.describe_standing(standing, metric, named=True),
        f"View: {views.name(standing)}",
        *_evidence(result, metric),
        *(f"Note: {note.message}" for note in result.notes if note.code in _EXPLAINING),
        *(f"Also: {problem.message}" for problem in look.health.withholding),
        _after_breach(experiment, look.created, stopped=stopped),
    ]
    details = {"analysis_id": look.id, "result": standing.to_dict(), "trustworthy": look.trustworthy}
    return Cause(
        experiment=key,
        kind=BREACH,
        subject=alert_subject(standing),
        title=f"{key}: {result.treatment.variant} breached the guardrail on {standing.guardrail.measure}",
        message="\n".join(lines),
        details=details | {"stopped": stopped},
    )


def _after_breach(experiment: Experiment, now: datetime, *, stopped: bool) -> str:
    stop = f"run `quantab experiment stop {shell_word(experiment.key)}`."
    if stopped:
        return "The experiment has been stopped. Roll it back in any outside flag system."
    if experiment.shipped:
        return f"{experiment.shipped} has been shipped to everyone. To undo that, {stop}"
    if experiment.state(now) != "running":
        return "The experiment is no longer running."
    if experiment.next_step or experiment.then:
        return f"Its rollout is halted at {format_share(experiment.coverage)}. To stop it, {stop}"
    return f"To stop it, {stop}"


def move(look: Analysis, old: Experiment, new: Experiment) -> Cause:
    """A rollout's step from `old` to `new`, with the look that allowed it."""
    before = format_share(old.coverage)
    done = f"shipped {new.shipped} to everyone" if new.shipped else f"went to {format_share(new.coverage)}"
    lines = [
        f"Every guardrail was safe at {before}, and the hold of {format_duration(old.step_hold)} was over.",
        *(
            sentences.describe_standing(each, sentences.metric_of(look, each.result), named=True)
            for each in look.standings
        ),
        f"To roll back, run `quantab experiment stop {shell_word(new.key)}`.",
    ]
    return Cause(
        experiment=new.key,
        kind=SHIPPED if new.shipped else ADVANCED,
        title=f"{new.key}: the rollout {done}",
        message="\n".join(lines),
        details={"analysis_id": look.id, "coverage": new.coverage, "shipped": new.shipped, "stopped": False},
    )


def job_failing(job: JobId, failures: int, error: str) -> Cause:
    return Cause(
        experiment=job.experiment,
        kind=JOB_FAILING,
        subject=job.kind,
        title=f"{job.experiment or 'quantab'}: the {job.kind} job keeps failing",
        message=f"It failed {failures} times in a row. See `quantab jobs --failed`.\nLast error: {error}",
        details={"job": job.kind, "error": error},
    )


def of_look(connection: Connection, experiment: Experiment, look: Analysis, now: datetime) -> list[Cause]:
    """What is wrong with the data now. An old look will do, if no data has come since."""
    return [
        *_failed_checks(experiment, look),
        *failed_aa(connection, experiment),
        *_quiet_feeds(experiment, look, now),
        *_after_stop(connection, experiment, look, now),
    ]


def failed_aa(connection: Connection, experiment: Experiment) -> Iterator[Cause]:
    current = set(map(str, experiment.all_measures))
    for verdict in aa_checks.latest(connection, experiment.key):
        if verdict.status != "fail" or verdict.measure not in current:
            continue
        check = verdict.body
        yield Cause(
            experiment=experiment.key,
            kind=AA_FAILED,
            subject=f"{_AA_SPLITS}\n{verdict.measure}",
            title=f"{experiment.key}: the A/A check of {verdict.measure} failed",
            message=f"{describe_aa(AACheck.from_dict(check))} Verdicts are withheld until it passes.",
            details={"code": "aa-failed", "check": check},
        )


def is_about_splits(cause: Cause) -> bool:
    return cause.kind == AA_FAILED and cause.subject.startswith(_AA_SPLITS)


def _evidence(result: Result, metric: Metric | None) -> Iterator[str]:
    yield from (f"{label.capitalize()}: {text}" for label, text in changes(result, metric))
    arms = (result.control, result.treatment)
    yield "Data: " + "; ".join(
        f"{arm.variant} {counted(arm.users, 'user')}, {counted(arm.events, 'event')}" for arm in arms
    )
    yield f"Method: {sentences.describe_method(result.method, result.alpha)}"


def _failed_checks(experiment: Experiment, look: Analysis) -> Iterator[Cause]:
    for code, (kind, title) in _PROBLEMS.items():
        messages = [problem.message for problem in look.health.problems if problem.code == code]
        if messages:
            details: dict[str, Any] = {"code": code, "health": look.health.to_dict()}
            yield Cause(
                experiment=experiment.key,
                kind=kind,
                subject=code,
                title=f"{experiment.key}: {title}",
                message="\n".join(messages),
                details=details,
            )


def _quiet_feeds(experiment: Experiment, look: Analysis, now: datetime) -> Iterator[Cause]:
    if experiment.state(now) != "running" or not any(look.health.exposed_users.values()):
        return
    own = experiment.inheriting(()).metric_names
    for name, metric in look.health.metrics.items():
        # Not every experiment sends each metric that the store guards. Its gate says how to opt out.
        if metric.newest_event is None and name not in own:
            continue
        # A feed that never started, as under a misspelt name, has been quiet since the window opened.
        since = metric.newest_event or look.start
        fresh = max(filter(None, metric.fresh_until.values()), default=None)
        if not (since and look.start):
            continue
        if fresh and metric.would_have_brought(now - fresh, now - look.start) > _MISSED_USERS:
            since = fresh
        if is_quiet(experiment, look.metrics[name], metric, since, look.start, now):
            yield Cause(
                experiment=experiment.key,
                kind=FEED_QUIET,
                subject=name,
                title=f"{experiment.key}: the {name} feed is quiet",
                message=(
                    f"Next to no {name} event has counted since {brief_time(since)}, which is longer than "
                    f"{format_duration(experiment.quiet_after)}. Without events, guardrails see no harm."
                ),
                details={"metric": name, "newest_event": optional_iso(metric.newest_event)},
            )


def _after_stop(
    connection: Connection, experiment: Experiment, look: Analysis, now: datetime
) -> Iterator[Cause]:
    stopped_at, newest = experiment.rolled_back_at, look.health.newest_exposure_after_stop
    if stopped_at is None or newest is None or newest <= stopped_at + STOP_GRACE:
        return
    # Exposures that are loaded from yesterday's file are news when they arrive.
    stream = None if experiment.source else streams.find(connection, "exposures", experiment.key)
    heard = max(newest, from_us(stream.received_us)) if stream else newest
    if now - heard <= experiment.quiet_after:
        yield Cause(
            experiment=experiment.key,
            kind=AFTER_STOP,
            title=f"{experiment.key}: users are still exposed after the stop",
            message=(
                f"It was stopped at {brief_time(stopped_at)}, yet has had "
                f"{counted(look.health.exposures_after_stop, 'exposure')} since, the latest at "
                f"{brief_time(newest)}. Turn it off wherever users are assigned."
            ),
            details={"exposures": look.health.exposures_after_stop, "newest_exposure": optional_iso(newest)},
        )
