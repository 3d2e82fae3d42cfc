"""Claims on scheduled jobs, and the history of their runs."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace
from datetime import datetime
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, insert, select, update

from quantab_platform.domain.codec import Document
from quantab_platform.domain.times import from_us, to_us
from quantab_platform.store.tables import job_runs, jobs, sweeps

RunStatus = Literal["ok", "skipped", "failed"]

# For each job and status, so that a day of uneventful ticks cannot push out last night's errors.
RUNS_KEPT = 100
# With a time after it, this stands in for a job's plan. No digest matches it, so the job is due.
_MADE_DUE = "@"


class JobId(NamedTuple):
    """A job's name. `experiment` is empty for a job that serves the whole store."""

    experiment: str
    kind: str

    def __str__(self) -> str:
        return f"{self.kind} of {self.experiment}" if self.experiment else self.kind


@dataclass(frozen=True)
class JobState:
    """What the store keeps of a job between its runs. `holder` is the monitor that is running it now."""

    fence: int = 0
    holder: str | None = None
    lease_us: int | None = None
    started_us: int = 0
    plan: str = ""
    inputs: str | None = None
    failures: int = 0
    error: str | None = None

    @property
    def made_due(self) -> datetime | None:
        return from_us(int(self.plan.removeprefix(_MADE_DUE))) if self.plan.startswith(_MADE_DUE) else None


@dataclass(frozen=True)
class AboutJob(Document):
    """A record about one job, whose JSON begins with that job's experiment and kind."""

    job: JobId

    def to_dict(self) -> dict[str, Any]:
        body = super().to_dict()
        experiment, kind = body.pop("job")
        return {"experiment": experiment or None, "kind": kind, **body}


@dataclass(frozen=True)
class Run(AboutJob):
    """One finished run of a job."""

    monitor: str
    started_at: datetime
    finished_at: datetime
    status: RunStatus
    detail: str


class Sweep(NamedTuple):
    """A search for late data up to a commit, and the experiments that may have more to do about it."""

    commit_number: int = 0
    at_us: int = 0
    unsettled: frozenset[str] = frozenset()


_STATES = select(jobs.c.experiment, jobs.c.kind, *(jobs.c[each.name] for each in fields(JobState)))
_STATES_OF = _STATES.where(jobs.c.experiment.in_(bindparam("keys", expanding=True)))
# Past this, reading every row is as quick, and needs no more variables than a statement may have.
_MOST_NAMED = 1_000


def states(connection: Connection, experiments: Collection[str] | None = None) -> dict[JobId, JobState]:
    """The jobs of at least these experiments, or of all."""
    if experiments is None or len(experiments) > _MOST_NAMED:
        rows = connection.execute(_STATES)
    else:
        rows = connection.execute(_STATES_OF, {"keys": list(experiments)})
    return {JobId(experiment, kind): JobState(*rest) for experiment, kind, *rest in rows}


def state(connection: Connection, job: JobId) -> JobState | None:
    return states(connection, [job.experiment]).get(job)


def save(connection: Connection, job: JobId, new: JobState) -> None:
    if not connection.execute(update(jobs).where(_is(job)), asdict(new)).rowcount:
        connection.execute(insert(jobs), job._asdict() | asdict(new))


def make_due(connection: Connection, now: datetime, experiment: str, kind: str | None = None) -> None:
    """Have an experiment's jobs, or one kind, run at once and in full. One that is running runs again."""
    for job, old in states(connection, [experiment]).items():
        if kind in (None, job.kind) and old.made_due is None:
            save(connection, job, replace(old, plan=f"{_MADE_DUE}{to_us(now)}", inputs=None))


def renew(connection: Connection, job: JobId, fence: int, until: datetime) -> None:
    held = _is(job) & (jobs.c.fence == fence) & jobs.c.holder.is_not(None)
    connection.execute(update(jobs).where(held).values(lease_us=to_us(until)))


def last_sweep(connection: Connection) -> Sweep:
    row = connection.execute(select(sweeps)).first()
    return Sweep(row.commit_number, row.at_us, frozenset(row.unsettled)) if row else Sweep()


def save_sweep(connection: Connection, sweep: Sweep) -> None:
    """Any monitor's will do, even an older one: each is true by itself."""
    connection.execute(delete(sweeps))
    connection.execute(insert(sweeps), sweep._asdict() | {"unsettled": sorted(sweep.unsettled)})


def add_run(connection: Connection, run: Run) -> None:
    key = run.job._asdict() | {"status": run.status}
    times = {"started_us": to_us(run.started_at), "finished_us": to_us(run.finished_at)}
    connection.execute(insert(job_runs), key | times | {"monitor": run.monitor, "detail": run.detail})
    alike = [job_runs.c[name] == value for name, value in key.items()]
    surplus = select(job_runs.c.id).where(*alike).order_by(job_runs.c.id.desc()).offset(RUNS_KEPT).limit(1)
    connection.execute(delete(job_runs).where(*alike, job_runs.c.id <= surplus.scalar_subquery()))


def runs(connection: Connection, *, experiment: str | None, failed: bool, limit: int) -> list[Run]:
    """Past runs, newest first."""
    query = select(job_runs).order_by(job_runs.c.id.desc()).limit(limit)
    if experiment is not None:
        query = query.where(job_runs.c.experiment == experiment)
    if failed:
        query = query.where(job_runs.c.status == "failed")
    return [_run(row) for row in connection.execute(query)]


def _run(row: Row[Any]) -> Run:
    times = from_us(row.started_us), from_us(row.finished_us)
    return Run(JobId(row.experiment, row.kind), row.monitor, *times, row.status, row.detail)


def _is(job: JobId) -> ColumnElement[bool]:
    return (jobs.c.experiment == job.experiment) & (jobs.c.kind == job.kind)
