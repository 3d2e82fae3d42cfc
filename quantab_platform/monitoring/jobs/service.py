"""What the scheduled jobs have done, and what they will do next."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from sqlalchemy import Connection

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.times import from_us
from quantab_platform.errors import InputError
from quantab_platform.monitoring.jobs import schedule
from quantab_platform.monitoring.jobs.schedule import Job
from quantab_platform.store import definitions
from quantab_platform.store.database import Store
from quantab_platform.store.monitor import jobs
from quantab_platform.store.monitor.jobs import AboutJob, Run

JobPhase = Literal["waiting", "due", "overdue", "running", "failing", "finished"]

MAX_LISTED = 10_000
# A job that is this late has no monitor, or one that cannot keep up.
OVERDUE_AFTER = timedelta(minutes=5)


@dataclass(frozen=True, kw_only=True)
class JobStatus(AboutJob):
    """Where a job stands. A `finished` one's experiment is over, so it runs again only for late data."""

    schedule: str
    state: JobPhase
    last_run: datetime | None
    next_run: datetime | None
    failures: int
    error: str | None

    @property
    def is_stuck(self) -> bool:
        return self.state == "overdue" or self.failures > 0


class Jobs:
    """The service behind `platform.jobs`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def history(self, key: str | None = None, *, failed: bool = False, limit: int = 20) -> list[Run]:
        """Past runs, newest first."""
        with self._store.read() as connection:
            check_listing(connection, key, limit)
            return jobs.runs(connection, experiment=key, failed=failed, limit=limit)

    def list(self, key: str | None = None) -> list[JobStatus]:
        with self._store.read() as connection:
            check_listing(connection, key)
            found = statuses(connection, self._store.now())
        return [each for each in found if key in (None, each.job.experiment)]


def check_listing(connection: Connection, key: str | None, limit: int = 1) -> None:
    """Refuse a limit that is out of range, or an experiment that does not exist."""
    if not 1 <= limit <= MAX_LISTED:
        raise InputError(f"The limit must be from 1 to {MAX_LISTED:,}, not {limit}.")
    if key is not None:
        definitions.experiment(connection, key)


def statuses(connection: Connection, now: datetime) -> list[JobStatus]:
    return [_status(connection, job, now) for job in schedule.listing(connection, now)]


def is_unwatched(connection: Connection, experiment: Experiment, now: datetime) -> bool:
    """Whether an experiment's guardrails job is overdue or failing."""
    states, retention = jobs.states(connection, [experiment.key]), definitions.settings(connection).retention
    own = schedule.jobs_of(experiment, schedule.plan_of(experiment, now), states, retention, now)
    return any(_status(connection, job, now).is_stuck for job in own if job.urgent)


def _status(connection: Connection, job: Job, now: datetime) -> JobStatus:
    upcoming = None if job.awaits_change else job.next_run(now)
    failures = job.state.failures if job.state else 0
    state: JobPhase
    if job.is_running(now):
        state = "running"
    elif upcoming is None:
        state = "finished"
    elif upcoming <= now and now - _due_since(connection, job, upcoming, now) > OVERDUE_AFTER:
        state = "overdue"
    else:
        state = "failing" if failures else "due" if upcoming <= now else "waiting"
    return JobStatus(
        job=job.id,
        schedule=str(job.schedule),
        state=state,
        last_run=from_us(job.state.started_us) if job.state else None,
        next_run=upcoming,
        failures=failures,
        error=job.state.error if job.state else None,
    )


def _due_since(connection: Connection, job: Job, upcoming: datetime, now: datetime) -> datetime:
    """When a due job became so: its lease lapsed, it was made due, or its experiment moved on."""
    if job.state and job.state.lease_us:
        return from_us(job.state.lease_us)
    if job.state and job.state.made_due:
        return job.state.made_due
    if job.experiment is None or (job.state and job.state.plan == job.plan):
        return upcoming
    changed_at = definitions.history(connection, "experiment", job.experiment.key)[-1].changed_at
    return max(filter(None, (changed_at, job.experiment.start, job.over_since)))
