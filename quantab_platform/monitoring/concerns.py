"""What is wrong now, worst first. Each concern is worded from the present state, never from an old alert."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, get_args

from quantab_platform.analysis.health import is_stale
from quantab_platform.analysis.model import Analysis, Standing
from quantab_platform.analysis.recommendation import Recommendation
from quantab_platform.domain.codec import Document
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.text import counted, shell_word
from quantab_platform.domain.times import brief_time
from quantab_platform.domain.units import format_share
from quantab_platform.guardrails.look import BREACH, alert_subject
from quantab_platform.monitoring.alerts import kinds
from quantab_platform.monitoring.feeds import Rejected
from quantab_platform.monitoring.jobs.service import JobStatus
from quantab_platform.monitoring.rollout import Rollout
from quantab_platform.store.monitor.alerts import Alert, Cause, Delivery
from quantab_platform.words import sentences

# Worst first.
ConcernKind = Literal[
    "breach",
    "exposed-after-stop",
    "unwatched",
    "undelivered",
    "bad-data",
    "quiet",
    "rejects",
    "halted",
    "jobs",
    "unacknowledged",
]
# Users are being harmed, or could be with nobody told.
_URGENT: tuple[ConcernKind, ...] = ("breach", "exposed-after-stop", "unwatched", "undelivered")
_OF_ALERT: dict[str, ConcernKind] = {kinds.AFTER_STOP: "exposed-after-stop", kinds.FEED_QUIET: "quiet"}
_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class Concern(Document):
    """One thing that needs attention. `alerts` are the ids of those open on it. `size` orders a kind."""

    kind: ConcernKind
    experiment: str | None = None
    headline: str
    details: tuple[str, ...] = ()
    next_step: str | None = None
    since: datetime | None = None
    alerts: tuple[int, ...] = ()
    acknowledged: bool = False
    size: float = 0

    json_names = dict.fromkeys(("size",))
    json_extras = ("urgent",)

    @property
    def urgent(self) -> bool:
        return self.kind in _URGENT

    def __str__(self) -> str:
        return " ".join(filter(None, (self.headline, self.next_step)))


def worst_first(concerns: Sequence[Concern], scheduled: Sequence[JobStatus]) -> list[Concern]:
    """A look that is old because its job is overdue or failing is left to the concern about those jobs."""
    stuck = {each.job.experiment for each in scheduled if each.job.kind == "guardrails" and each.is_stuck}
    kept = (each for each in concerns if not (each.kind == "unwatched" and each.experiment in stuck))
    return sorted(kept, key=lambda each: (get_args(ConcernKind).index(each.kind), -each.size))


@dataclass(frozen=True, kw_only=True)
class Situation:
    """One experiment as it is `now`: its latest `look`, and the `breaches` that hold, with when each began.

    `faults` are what is wrong with its data, and `alerts` those that are not closed.
    """

    experiment: Experiment
    now: datetime
    look: Analysis | None
    breaches: Mapping[tuple[str, str], datetime | None]
    faults: Sequence[Cause]
    recommendation: Recommendation
    rollout: Rollout | None
    alerts: Sequence[Alert]

    @property
    def _key(self) -> str:
        return shell_word(self.experiment.key)

    @property
    def _is_running(self) -> bool:
        return self.experiment.state(self.now) == "running"

    def concerns(self) -> list[Concern]:
        found = [*self._of_breaches(), *self._of_faults(), *self._of_watching()]
        told = {alert_id for each in found for alert_id in each.alerts}
        # A failing job is a concern of the whole store.
        return found + [
            self._of_leftover(alert)
            for alert in self.alerts
            if alert.state == "open" and alert.id not in told and alert.kind != kinds.JOB_FAILING
        ]

    def _of_breaches(self) -> Iterator[Concern]:
        """Acknowledging an alert does not end the harm, and a halted rollout matters less than its cause."""
        experiment, look = self.experiment, self.look
        served = {
            subject: since
            for subject, since in self.breaches.items()
            if self._is_running or subject[1] == experiment.shipped
        }
        if not (served and look):
            if self.rollout and self.rollout.state == "halted":
                headline = f"{experiment.key}: {self.rollout.summary}"
                yield Concern(kind="halted", experiment=experiment.key, headline=headline)
            return

        def severity(standing: Standing) -> float:
            return sentences.severity(standing, look.metrics[standing.guardrail.measure.metric])

        standings = sorted(
            (each for each in look.standings if each.subject in served), key=severity, reverse=True
        )
        subjects = set(map(alert_subject, standings))
        unseen = tuple(each.id for each in self.alerts if each.kind == BREACH and each.subject in subjects)
        serving = (
            f"is still running at {format_share(experiment.coverage)}"
            if self._is_running
            else "is shipped to everyone"
        )
        count = counted(len(served), "breached guardrail")
        named = ", ".join(" in ".join(each.subject) for each in standings)
        yield Concern(
            kind="breach",
            experiment=experiment.key,
            headline=f"{experiment.key} {serving} with {count}: {named}.",
            details=tuple(
                sentences.describe_standing(each, sentences.metric_of(look, each.result), named=True)
                for each in standings
            ),
            next_step=f"Roll it back with `quantab experiment stop {self._key}`.",
            since=min(filter(None, served.values()), default=None),
            alerts=unseen,
            acknowledged=not unseen,
            size=max(map(severity, standings), default=0),
        )

    def _of_faults(self) -> Iterator[Concern]:
        key, advice = self.experiment.key, self.recommendation
        # Some flaws raise no alert, and only an analysis finds others.
        if self._is_running and advice.action == "fix-data" and not self.faults:
            headline = f"{key}: its data needs fixing."
            yield Concern(kind="bad-data", experiment=key, headline=headline, details=(advice.sentence,))
        for fault in self.faults:
            raised = [
                each for each in self.alerts if (each.kind, each.subject) == (fault.kind, fault.subject)
            ]
            is_unseen = any(each.state == "open" for each in raised)
            # The failed check of an experiment that is over never recovers, so once seen it is left out.
            if self._is_running or is_unseen or fault.kind == kinds.AFTER_STOP:
                settles = is_unseen and not self._is_running and fault.kind != kinds.AFTER_STOP
                yield Concern(
                    kind=_OF_ALERT.get(fault.kind, "bad-data"),
                    experiment=fault.experiment,
                    headline=f"{fault.title}.",
                    details=tuple(fault.message.splitlines()),
                    next_step=_acknowledge(raised[0]) if settles else None,
                    since=raised[0].opened_at if raised else None,
                    alerts=tuple(each.id for each in raised),
                    acknowledged=bool(raised) and not is_unseen,
                )

    def _of_watching(self) -> Iterator[Concern]:
        """A look that is old or missing, unless a quiet feed explains it."""
        experiment, looked_at = self.experiment, self.look.created if self.look else None
        is_scheduled = experiment.schedule("guardrails").enabled
        is_old = is_stale(experiment, looked_at, self.now) if looked_at else not is_scheduled
        if not (self._is_running and is_old) or any(each.kind == kinds.FEED_QUIET for each in self.faults):
            return
        if is_scheduled and self.look and "no-exposures" in self.look.health.codes:
            yield Concern(
                kind="quiet",
                experiment=experiment.key,
                headline=f"{experiment.key} is running, but no user has been exposed to it.",
                next_step="Check that your product logs exposures under this key.",
                since=looked_at,
            )
        elif experiment.guardrails:
            when = f"since {brief_time(looked_at)}" if looked_at else "yet"
            schedule = f"quantab experiment set {self._key} --schedule guardrails=1m"
            yield Concern(
                kind="unwatched",
                experiment=experiment.key,
                headline=f"{experiment.key} is running, and its guardrails have not been checked {when}.",
                next_step=f"Run `quantab check {self._key}`."
                + ("" if is_scheduled else f" To have the monitor do that, run `{schedule}`."),
            )

    def _of_leftover(self, alert: Alert) -> Concern:
        """An alert that nobody has seen, on something that no longer harms anyone."""
        experiment, state = self.experiment, self.experiment.state(self.now)
        if alert.kind != BREACH:
            headline = f"{experiment.key} has an open {alert.kind} alert, whose cause has gone."
        else:
            present = {
                "running": "It is running, and that breach no longer applies.",
                "scheduled": "It is not running.",
                "stopped": "It is stopped, so turn it off in any outside flag system.",
                "shipped": f"Everyone now gets {experiment.shipped}.",
                "ended": "It has ended.",
            }
            subject = " in ".join(alert.subject.split("\n"))
            headline = f"{experiment.key} breached the guardrail on {subject}. {present[state]}"
        return Concern(
            kind="unacknowledged",
            experiment=experiment.key,
            headline=headline,
            next_step=_acknowledge(alert),
            since=alert.opened_at,
            alerts=(alert.id,),
            size=alert.id,
        )


def _acknowledge(alert: Alert) -> str:
    return f"Once it is dealt with, run `quantab alerts ack {alert.id}`."


def of_jobs(
    scheduled: Sequence[JobStatus], open_alerts: Sequence[Alert], running: set[str]
) -> Iterator[Concern]:
    def kind(jobs: Sequence[JobStatus]) -> ConcernKind:
        guards = any(each.job.kind == "guardrails" and each.job.experiment in running for each in jobs)
        return "unwatched" if guards else "jobs"

    if overdue := [job for job in scheduled if job.state == "overdue"]:
        late = [each.job.experiment for each in overdue if kind([each]) == "unwatched"]
        last_run = max(filter(None, (each.last_run for each in scheduled)), default=None)
        yield Concern(
            kind=kind(overdue),
            headline=f"The monitor is not running, or is behind: {counted(len(overdue), 'overdue job')}.",
            details=(
                *([f"Nothing is watching the guardrails and data of {_some(late)}."] if late else []),
                f"Its last job ran at {brief_time(last_run)}." if last_run else "It has never run.",
                "If one should be running, its log says why it is not.",
            ),
            next_step="Start it with `quantab monitor` or `quantab serve`.",
            size=2,
        )
    if failing := [job for job in scheduled if job.failures]:
        yield Concern(
            kind=kind(failing),
            headline=f"{counted(len(failing), 'failing job')}.",
            details=tuple(
                f"The {each.job.kind} job of {each.job.experiment or 'the store'}: {each.error}"
                for each in failing[:_NAMED]
            ),
            next_step="See `quantab jobs --failed`.",
            alerts=tuple(each.id for each in open_alerts if each.kind == kinds.JOB_FAILING),
            size=1,
        )


def of_deliveries(open_alerts: Sequence[Alert], waiting: Sequence[Delivery]) -> Iterator[Concern]:
    given_up = [
        each
        for alert in open_alerts
        for each in alert.deliveries
        if (alert.state, each.state) == ("open", "cancelled")
    ]
    for name, error in {each.destination: each.error for each in (*given_up, *waiting) if each.error}.items():
        yield Concern(kind="undelivered", headline=f"Alerts are not reaching {name}. {error}")


def of_rejects(sources: Sequence[Rejected]) -> Iterator[Concern]:
    if serious := [each for each in sources if each.serious]:
        rows = counted(sum(each.rows for each in serious), "row")
        reasons = sorted((reason for each in serious for reason in each.reasons), key=lambda each: -each.rows)
        yield Concern(
            kind="rejects",
            headline=f"{rows} from {_some([each.source for each in serious])} could not be read.",
            details=tuple(f"{counted(each.rows, 'row')}: {each.example}" for each in reasons[:_NAMED]),
            next_step="See them with `quantab rejects`.",
        )


def _some(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
