"""What is wrong now, and the experiments, feeds and jobs. It reads what is stored, and no events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from sqlalchemy import Connection

from quantab_platform.analysis.model import Analysis
from quantab_platform.analysis.recommendation import Recommendation
from quantab_platform.domain.codec import Document
from quantab_platform.domain.experiment import Experiment, Stage
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.shown import Shown
from quantab_platform.guardrails import ageing
from quantab_platform.monitoring import concerns, feeds
from quantab_platform.monitoring.alerts.kinds import AFTER_STOP, FEED_QUIET, failed_aa, of_look
from quantab_platform.monitoring.concerns import Concern, Situation
from quantab_platform.monitoring.feeds import Feed, Rejected
from quantab_platform.monitoring.jobs.service import OVERDUE_AFTER, JobStatus, is_unwatched, statuses
from quantab_platform.monitoring.rollout import Rollout, progress
from quantab_platform.reporting.advising import stored_recommendation
from quantab_platform.stats.results import Interval
from quantab_platform.store import analyses, definitions
from quantab_platform.store.database import Store
from quantab_platform.store.events import streams, users
from quantab_platform.store.monitor import alerts, guardrail_states, looks
from quantab_platform.store.monitor.alerts import Alert, Cause
from quantab_platform.store.monitor.guardrail_states import GuardrailState
from quantab_platform.words import sentences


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

    `fresh_until` is, for each metric, the time up to which that look had events from every variant. `start`
    and `end` are those of its present phase.
    """

    key: str
    state: Stage
    description: str | None
    owner: str | None
    runbook: str | None
    start: datetime | None
    end: datetime | None
    coverage: float
    rollout: Rollout | None
    shipped: str | None
    stop_reason: str | None
    looked_at: datetime | None
    fresh_until: dict[str, datetime | None]
    trustworthy: bool | None
    recommendation: Recommendation
    guardrails: list[GuardrailStatus]
    problems: list[str]
    concerns: list[Concern]

    json_names = dict.fromkeys(("concerns",))


@dataclass(frozen=True, kw_only=True)
class Status(Document, Shown):
    """The whole store: `concerns` need someone's attention, worst first, and `alerts` are the open ones."""

    at: datetime
    concerns: list[Concern]
    experiments: list[ExperimentStatus]
    feeds: list[Feed]
    rejects: list[Rejected]
    jobs: list[JobStatus]
    alerts: list[Alert]

    json_extras = ("ok", "problems")

    @property
    def ok(self) -> bool:
        return not self.concerns

    @property
    def problems(self) -> list[str]:
        """Each concern in a line."""
        return list(map(str, self.concerns))

    @property
    def unchecked(self) -> list[str]:
        """The running experiments that have had no look, so that nothing is known to be right either."""
        return [each.key for each in self.experiments if each.state == "running" and not each.looked_at]


class StatusReader:
    """The reader of a store's status. It remembers finished experiments, which are many and seldom change."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._finished: dict[str, tuple[object, ExperimentStatus]] = {}

    def read(self) -> Status:
        now = self._store.now()
        with self._store.read() as connection:
            experiments = definitions.experiments(connection)
            running = [each for each in experiments if each.state(now) == "running"]
            keys = {each.key for each in running}
            open_alerts = alerts.find(connection, only_open=True)
            shown = list(self._of_each(connection, experiments, open_alerts, now))
            scheduled, arrived = statuses(connection, now), streams.listing(connection)
            rejects = feeds.rejected(connection, arrived, now)
            found = [
                *(concern for each in shown for concern in each.concerns),
                *concerns.of_jobs(scheduled, open_alerts, keys),
                *concerns.of_deliveries(open_alerts, alerts.pending(connection)),
                *concerns.of_rejects(rejects),
            ]
            return Status(
                at=now,
                concerns=concerns.worst_first(found, scheduled),
                experiments=shown,
                feeds=feeds.feeds(connection, arrived, running, now),
                rejects=rejects,
                jobs=scheduled,
                # The failed check of an experiment that is over never recovers, so once seen it is left out.
                alerts=[each for each in open_alerts if each.state == "open" or each.experiment in keys],
            )

    def _of_each(
        self,
        connection: Connection,
        experiments: Sequence[Experiment],
        open_alerts: Sequence[Alert],
        now: datetime,
    ) -> Iterator[ExperimentStatus]:
        analysed, looked = analyses.latest_ids(connection, "analysis"), looks.latest_marks(connection)
        # An erasure rewrites stored results in place, and a metric's direction can turn their meaning.
        shared = users.last_erasure_us(connection), definitions.last_commit_of(connection, "metric")
        alerting = {
            alert.experiment for alert in open_alerts if alert.state == "open" or alert.kind == AFTER_STOP
        }
        for experiment in experiments:
            key = experiment.key
            if not experiment.is_finished(now) or key in alerting:
                self._finished.pop(key, None)
                yield of_experiment(connection, experiment, now)
                continue
            mark, known = (experiment, analysed.get(key), looked.get(key), shared), self._finished.get(key)
            if known is None or known[0] != mark:
                known = self._finished[key] = mark, of_experiment(connection, experiment, now)
            yield known[1]


def standing_look(connection: Connection, experiment: Experiment, now: datetime) -> Analysis | None:
    """The latest look as it stands now. It vouches for no events that the monitor should have read."""
    look = ageing.latest_look(connection, experiment, now)
    if (
        look
        and now - look.created > OVERDUE_AFTER
        and is_unwatched(connection, experiment, now)
        and any(ageing.has_unread(connection, experiment, look, name) for name in look.metrics)
    ):
        return ageing.doubted(look, "the monitor has not read the events since")
    return look


def last_seen(
    connection: Connection, experiment: Experiment, now: datetime
) -> tuple[Analysis | None, list[GuardrailStatus]]:
    """The latest look, and where each guardrail stands."""
    look = standing_look(connection, experiment, now)
    states = guardrail_states.current(connection, experiment.key)
    in_phase = [state for state in states if state.phase == experiment.phase_count]
    return look, [
        _guardrail(guardrail, variant, in_phase, look)
        for guardrail in experiment.guardrails
        for variant in experiment.variant_names[1:]
    ]


def of_experiment(connection: Connection, experiment: Experiment, now: datetime) -> ExperimentStatus:
    look, guardrails = last_seen(connection, experiment, now)
    breached = {(each.measure, each.variant): each.since for each in guardrails if each.state == "breached"}
    situation = Situation(
        experiment=experiment,
        now=now,
        look=look,
        breaches=breached,
        faults=_faults(connection, experiment, look, now),
        recommendation=stored_recommendation(connection, experiment, now, look),
        rollout=progress(connection, experiment, now),
        alerts=alerts.find(connection, experiment=experiment.key, only_open=True),
    )
    window = experiment.window()
    return ExperimentStatus(
        key=experiment.key,
        state=experiment.state(now),
        description=experiment.description,
        owner=experiment.owner,
        runbook=experiment.runbook,
        start=window.start,
        end=window.end,
        coverage=experiment.coverage,
        rollout=situation.rollout,
        shipped=experiment.shipped,
        stop_reason=experiment.stop_reason,
        looked_at=look.created if look else None,
        fresh_until={name: each.whole_until for name, each in look.health.metrics.items()} if look else {},
        trustworthy=look.trustworthy if look else None,
        recommendation=situation.recommendation,
        guardrails=guardrails,
        problems=[problem.message for problem in look.health.problems] if look else [],
        concerns=situation.concerns(),
    )


def _faults(
    connection: Connection, experiment: Experiment, look: Analysis | None, now: datetime
) -> list[Cause]:
    """What the monitor would alert on now, whether or not it has."""
    if look is None or look.phase != experiment.phase_count or look.health.importing:
        return list(failed_aa(connection, experiment))
    return [
        fault
        for fault in of_look(connection, experiment, look, now)
        if fault.kind != FEED_QUIET
        or not ageing.only_seems_quiet(connection, experiment, look, fault.subject, now)
    ]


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
            sentence = sentences.describe_standing(
                standing, metric, withheld=not look.trustworthy, over=look.is_over
            )
            return replace(
                found,
                # An acknowledgement may have released a breach since it was recorded, or time a `safe`.
                state=standing.state,
                since=state.at if standing.state == state.state else None,
                summary=f"{sentence} Method: {standing.result.method.name}.",
                harm=standing.harm,
                allowed_harm=standing.allowed_harm(metric),
                harm_is_relative=standing.relative,
            )
    return found
