"""Experiments, guardrails, feeds, jobs and alerts at a glance. It reads what is stored, and no events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from sqlalchemy import Connection

from quantab_platform.analysis.health import is_stale
from quantab_platform.analysis.model import Analysis, MetricHealth
from quantab_platform.domain.codec import Document
from quantab_platform.domain.experiment import Experiment, State
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.times import from_us
from quantab_platform.guardrails.look import with_holds
from quantab_platform.monitoring.jobs.service import JobStatus, statuses
from quantab_platform.monitoring.rollout import Rollout, progress
from quantab_platform.stats.results import Interval
from quantab_platform.store import definitions
from quantab_platform.store.database import Store
from quantab_platform.store.events import streams
from quantab_platform.store.monitor import alerts, guardrail_states, looks
from quantab_platform.store.monitor.alerts import Alert, Delivery
from quantab_platform.store.monitor.guardrail_states import GuardrailState
from quantab_platform.words import sentences
from quantab_platform.words.numbers import counted


@dataclass(frozen=True, kw_only=True)
class GuardrailStatus(Document):
    """One guardrail for one treatment, `not-checked` until a look has judged it as it is now defined.

    `harm`, and the tolerance as `allowed_harm`, are fractions of control if `harm_is_relative`.
    """

    measure: str
    variant: str
    tolerance: str
    state: str = "not-checked"
    since: datetime | None = None
    summary: str | None = None
    harm: Interval | None = None
    allowed_harm: float | None = None
    harm_is_relative: bool | None = None


@dataclass(frozen=True, kw_only=True)
class ExperimentStatus(Document):
    """One experiment, with what its latest look found at `looked_at`.

    `fresh_until` is, for each metric, the time up to which that look had events from every variant.
    """

    key: str
    state: State
    owner: str | None
    coverage: float
    rollout: Rollout | None
    shipped: str | None
    stop_reason: str | None
    looked_at: datetime | None
    fresh_until: dict[str, datetime | None]
    trustworthy: bool | None
    guardrails: list[GuardrailStatus]
    problems: list[str]


@dataclass(frozen=True, kw_only=True)
class Feed(Document):
    """One metric's events or one experiment's exposures. It is `quiet` if a running experiment misses it."""

    kind: str
    name: str
    rows: int
    newest: datetime | None
    quiet: bool


@dataclass(frozen=True, kw_only=True)
class Status(Document, Shown):
    """The whole store: `problems` need someone's attention, and `alerts` are the open ones."""

    at: datetime
    problems: list[str]
    experiments: list[ExperimentStatus]
    feeds: list[Feed]
    jobs: list[JobStatus]
    alerts: list[Alert]

    json_extras = ("ok",)

    @property
    def ok(self) -> bool:
        return not self.problems


def status(store: Store, *, only_running: bool = False) -> Status:
    now = store.now()
    with store.read() as connection:
        experiments = definitions.experiments(connection)
        scheduled = statuses(connection, now)
        running = {experiment.key for experiment in experiments if experiment.state(now) == "running"}
        # The failed check of an experiment that is over never recovers, so once seen it is left out.
        open_alerts = [
            alert
            for alert in alerts.find(connection, only_open=True)
            if alert.state == "open" or alert.experiment in running
        ]
        listed = [each for each in experiments if each.key in running or not only_running]
        shown = [of_experiment(connection, experiment, now) for experiment in listed]
        return Status(
            at=now,
            problems=[*_breaches(shown), *_problems(open_alerts, scheduled, alerts.pending(connection))],
            experiments=shown,
            feeds=_feeds(connection, experiments, now),
            jobs=scheduled,
            alerts=open_alerts,
        )


def _breaches(experiments: Sequence[ExperimentStatus]) -> Iterator[str]:
    """Acknowledging an alert does not end the harm."""
    for experiment in experiments:
        breached = [each for each in experiment.guardrails if each.state == "breached"]
        if breached and experiment.state == "running":
            subjects = ", ".join(f"{each.measure} in {each.variant}" for each in breached)
            yield (
                f"{experiment.key} is still running with {counted(len(breached), 'breached guardrail')}: "
                f"{subjects}. Roll it back with `quantab experiment stop {shell_word(experiment.key)}`."
            )
        elif experiment.rollout and experiment.rollout.state == "halted":
            yield f"{experiment.key}: {experiment.rollout.summary}"


def _problems(
    open_alerts: Sequence[Alert], scheduled: Sequence[JobStatus], waiting: Sequence[Delivery]
) -> Iterator[str]:
    if unseen := sum(alert.state == "open" for alert in open_alerts):
        yield f"{counted(unseen, 'open alert')}. See `quantab alerts list`."
    if overdue := sum(job.state == "overdue" for job in scheduled):
        yield f"{counted(overdue, 'overdue job')}. Is `quantab monitor` or `quantab serve` running?"
    if failing := sum(job.failures > 0 for job in scheduled):
        yield f"{counted(failing, 'failing job')}. See `quantab jobs --failed`."
    given_up = [
        each
        for alert in open_alerts
        for each in alert.deliveries
        if (alert.state, each.state) == ("open", "cancelled")
    ]
    for name, error in {each.destination: each.error for each in (*given_up, *waiting) if each.error}.items():
        yield f"Alerts are not reaching {name}. {error}"


def of_experiment(connection: Connection, experiment: Experiment, now: datetime) -> ExperimentStatus:
    latest = looks.latest(connection, experiment.key)
    look = with_holds(connection, Analysis.from_dict(latest.analysis)) if latest else None
    states = guardrail_states.current(connection, experiment.key)
    in_phase = [state for state in states if state.phase == experiment.phase_count]
    return ExperimentStatus(
        key=experiment.key,
        state=experiment.state(now),
        owner=experiment.owner,
        coverage=experiment.coverage,
        rollout=progress(connection, experiment, now),
        shipped=experiment.shipped,
        stop_reason=experiment.stop_reason,
        looked_at=latest.at if latest else None,
        fresh_until={name: _fresh_until(each) for name, each in look.health.metrics.items()} if look else {},
        trustworthy=look.trustworthy if look else None,
        guardrails=[
            _guardrail(guardrail, variant, in_phase, look)
            for guardrail in experiment.guardrails
            for variant in experiment.variant_names[1:]
        ],
        problems=[problem.message for problem in look.health.problems] if look else [],
    )


def _fresh_until(metric: MetricHealth) -> datetime | None:
    times = list(metric.fresh_until.values())
    return min(filter(None, times)) if times and all(times) else None


def _guardrail(
    guardrail: Guardrail, variant: str, states: Sequence[GuardrailState], look: Analysis | None
) -> GuardrailStatus:
    subject, tolerance = (str(guardrail.measure), variant), str(guardrail.tolerance)
    found = GuardrailStatus(measure=subject[0], variant=variant, tolerance=tolerance)
    state = next((each for each in states if (each.subject, each.tolerance) == (subject, tolerance)), None)
    if look is None or state is None:
        return found
    found = replace(found, state=state.state, since=state.at)
    for standing in look.standings:
        if standing.subject == subject:
            metric = look.metrics[guardrail.measure.metric]
            sentence = sentences.describe_standing(standing, metric, withheld=not look.trustworthy)
            return replace(
                found,
                summary=f"{sentence} Method: {standing.result.method.name}.",
                harm=standing.harm,
                allowed_harm=standing.allowed_harm(metric),
                harm_is_relative=standing.relative,
            )
    return found


def _feeds(connection: Connection, experiments: Sequence[Experiment], now: datetime) -> list[Feed]:
    readers: dict[str, list[Experiment]] = {}
    for experiment in experiments:
        if experiment.state(now) == "running" and experiment.source is None:
            for measure in experiment.all_measures:
                readers.setdefault(definitions.metric(connection, measure.metric).stream, []).append(
                    experiment
                )
    feeds = []
    for stream in streams.listing(connection):
        newest = None if stream.newest_us is None else from_us(stream.newest_us)
        waiting = readers.pop(stream.name, []) if stream.kind == "events" else []
        quiet = any(newest is None or is_stale(experiment, newest, now) for experiment in waiting)
        feeds.append(Feed(kind=stream.kind, name=stream.name, rows=stream.rows, newest=newest, quiet=quiet))
    return [Feed(kind="events", name=name, rows=0, newest=None, quiet=True) for name in readers] + feeds
