"""What the scheduled jobs have done, and what they will do next."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal

from sqlalchemy import Connection

from quantab_platform.domain.times import from_us, optional_iso
from quantab_platform.errors import InputError
from quantab_platform.monitoring.jobs import agenda
from quantab_platform.monitoring.jobs.agenda import Job
from quantab_platform.store import definitions
from quantab_platform.store.database import Store
from quantab_platform.store.monitor import jobs
from quantab_platform.store.monitor.jobs import JobId, Run

State = Literal["waiting", "due", "overdue", "running", "failing", "finished"]

MAX_LISTED = 10_000
# A job that is this late has no monitor, or one that cannot keep up.
OVERDUE_AFTER = timedelta(minutes=5)


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """A `finished` job belongs to an experiment that is over, and runs again only if late data comes."""

    job: JobId
    schedule: str
    state: State
    last_run: datetime | None
    next_run: datetime | None
    failures: int
    error: str | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "experiment": self.job.experiment or None,
            "kind": self.job.kind,
            "schedule": self.schedule,
            "state": self.state,
            "last_run": optional_iso(self.last_run),
            "next_run": optional_iso(self.next_run),
            "failures": self.failures,
            "error": self.error,
        }


class Jobs:
    def __init__(self, store: Store) -> None:
        self._store = store

    def history(self, key: str | None = None, *, failed: bool = False, limit: int = 20) -> list[Run]:
        """Past runs, newest first."""
        check_limit(limit)
        with self._store.read() as connection:
            if key is not None:
                definitions.experiment(connection, key)
            return jobs.runs(connection, experiment=key, failed=failed, limit=limit)

    def list(self, key: str | None = None) -> list[JobStatus]:
        with self._store.read() as connection:
            if key is not None:
                definitions.experiment(connection, key)
            return [
                each for each in statuses(connection, self._store.now()) if key in (None, each.job.experiment)
            ]


def check_limit(limit: int) -> None:
    if not 1 <= limit <= MAX_LISTED:
        raise InputError(f"The limit must be from 1 to {MAX_LISTED:,}, not {limit}.")


def statuses(connection: Connection, now: datetime) -> list[JobStatus]:
    return [_status(connection, job, now) for job in agenda.listing(connection, now)]


def _status(connection: Connection, job: Job, now: datetime) -> JobStatus:
    upcoming = None if job.awaits_change else job.next_run(now)
    failures = job.state.failures if job.state else 0
    state: State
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
    """A job that is due "now" became so when its lease lapsed, or its experiment changed, began or ended."""
    if job.state and job.state.lease_us:
        return from_us(job.state.lease_us)
    if job.experiment is None or (job.state and job.state.plan == job.plan):
        return upcoming
    changed_at = definitions.history(connection, "experiment", job.experiment.key)[-1].changed_at
    return max(filter(None, (changed_at, job.experiment.start, job.over_since)))
