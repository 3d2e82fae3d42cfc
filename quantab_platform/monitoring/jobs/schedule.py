"""Which jobs a store has, and when each is due. It is all derived from rows, so nothing needs a restart."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import Connection

from quantab_platform.catalog.schedules import next_due
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.schedule import Schedule
from quantab_platform.domain.times import from_us, to_us
from quantab_platform.monitoring.jobs import inputs
from quantab_platform.monitoring.timing import backoff, jumped_back
from quantab_platform.store import definitions
from quantab_platform.store.monitor import jobs
from quantab_platform.store.monitor.jobs import JobId, JobState

# In the order of running. An A/A check precedes the analysis whose verdict it may withhold, and retention
# follows the final analyses whose events it may remove.
KINDS = ("guardrails", "aa", "analysis", "retention")
# In place of an experiment's key.
WHOLE_STORE = ""

FIRST_RETRY = timedelta(minutes=1)
LONGEST_RETRY = timedelta(hours=1)
# A warehouse cannot say that late events came, so it is asked for this long after an experiment is over.
WAREHOUSE_LATENESS = timedelta(days=7)
_DAILY = Schedule(interval=timedelta(days=1))


@dataclass(frozen=True, kw_only=True)
class Job:
    """One kind of recurring work, for one experiment or for the whole store.

    `plan` is a digest of the definition, and `over_since` is when the experiment ended or stopped.
    """

    id: JobId
    schedule: Schedule
    plan: str
    state: JobState | None
    experiment: Experiment | None = None
    over_since: datetime | None = None

    @property
    def urgent(self) -> bool:
        return self.id.kind == "guardrails"

    @property
    def time_limit(self) -> timedelta:
        return timedelta(minutes=15) if self.urgent else timedelta(hours=2)

    @property
    def awaits_change(self) -> bool:
        """Whether only late data can make it due."""
        if not (self.over_since and self.experiment and self.state) or self.experiment.source:
            return False
        return self.state.plan == self.plan and self.state.inputs is not None and self.state.holder is None

    def is_running(self, now: datetime) -> bool:
        state = self.state
        if state is None or state.lease_us is None or jumped_back(from_us(state.started_us), now):
            return False
        return state.lease_us > to_us(now)

    def next_run(self, now: datetime) -> datetime | None:
        """When it is next due: None while it runs, or has no more runs. Missed runs collapse into one."""
        if self.is_running(now):
            return None
        state = self.state
        if state is None or state.holder or state.plan != self.plan:
            return now
        last = from_us(state.started_us)
        if jumped_back(last, now):
            return now
        retry = (
            last + backoff(state.failures or 1, FIRST_RETRY, LONGEST_RETRY) if state.inputs is None else None
        )
        return min(filter(None, (self._scheduled(last), retry)), default=None)

    def _scheduled(self, last: datetime) -> datetime | None:
        if self.awaits_change and self.id.kind != "aa":
            return min(last, self.over_since or last)
        upcoming = next_due(self.schedule, last)
        if not (upcoming and self.over_since and self.experiment and self.experiment.source):
            return upcoming
        waited = last - self.over_since
        return max(upcoming, last + waited / 4) if waited < WAREHOUSE_LATENESS else None


def listing(connection: Connection, now: datetime) -> list[Job]:
    states, retention = jobs.states(connection), definitions.settings(connection).retention
    return [
        job
        for each in definitions.experiments(connection)
        for job in jobs_of(each, plan_of(each, now), states, retention, now)
    ] + store_jobs(states, retention)


def store_jobs(states: dict[JobId, JobState], retention: timedelta | None) -> list[Job]:
    job = JobId(WHOLE_STORE, "retention")
    return (
        [Job(id=job, schedule=_DAILY, plan=inputs.digest(retention), state=states.get(job))]
        if retention
        else []
    )


def plan_of(experiment: Experiment, now: datetime) -> str:
    """The stage is part of it, so reaching the end makes the final analysis due whatever the schedule."""
    return inputs.digest(inputs.stated(experiment), experiment.state(now))


def _has_expired(job: Job, retention: timedelta, now: datetime) -> bool:
    """Whether retention may have thinned its events, so that another run would bury the true result."""
    if job.over_since is None or job.state is None:
        return False
    return now - job.over_since >= retention and from_us(job.state.started_us) >= job.over_since


def jobs_of(
    experiment: Experiment,
    plan: str,
    states: dict[JobId, JobState],
    retention: timedelta | None,
    now: datetime,
) -> list[Job]:
    stage = experiment.state(now)
    if stage == "scheduled":
        return []
    over_since = None if stage == "running" else experiment.window().end
    found = [
        Job(
            id=(job := JobId(experiment.key, kind)),
            schedule=experiment.schedule(kind),
            plan=plan,
            state=states.get(job),
            experiment=experiment,
            over_since=over_since,
        )
        for kind in KINDS[:-1]
        if experiment.schedule(kind).enabled or (kind == "analysis" and over_since)
    ]
    return [job for job in found if not (retention and _has_expired(job, retention, now))]
