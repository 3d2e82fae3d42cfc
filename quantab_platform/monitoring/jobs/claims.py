"""Who runs a job. A claim is a lease with a fencing number, so work is done once however many monitors try.

A monitor renews its leases while it works. When it dies they lapse and another takes over. When it merely
stalled, it wakes with an old number, and its results are refused.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from quantab_platform.domain.text import printable
from quantab_platform.domain.times import from_us, to_us
from quantab_platform.monitoring.alerts import kinds, outbox
from quantab_platform.monitoring.jobs.agenda import Job
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.monitor import jobs
from quantab_platform.store.monitor.jobs import JobState, Run, RunStatus

FAILURES_BEFORE_ALERT = 3


@dataclass(frozen=True, eq=False)
class Claim:
    job: Job
    monitor: str
    fence: int
    started_at: datetime


@dataclass(frozen=True, kw_only=True)
class JobOutcome:
    """What a job found. `write` stores it, and describes it for the job's history.

    `inputs` is the digest of what was read, or None if the job should be tried again soon.
    """

    inputs: str | None
    write: Callable[[Commit], str]
    status: RunStatus = "ok"


def take(store: Store, job: Job, monitor: str, lease: timedelta) -> Claim | None:
    """Claim a due job, unless another monitor has touched it since `job.state` was read."""
    with store.write() as commit:
        state = jobs.state(commit.connection, job.id)
        if state != job.state:
            return None
        if state and state.holder:
            abandoned = Claim(job, state.holder, state.fence, from_us(state.started_us))
            _record_failure(commit, abandoned, state, "Its monitor died or stalled, so it was taken over.")
            state = jobs.state(commit.connection, job.id)
        claimed = JobState(
            fence=state.fence + 1 if state else 1,
            holder=monitor,
            lease_us=to_us(commit.at + lease),
            started_us=commit.at_us,
            plan=job.plan,
            inputs=state.inputs if state else None,
            failures=state.failures if state else 0,
            error=state.error if state else None,
        )
        jobs.save(commit.connection, job.id, claimed)
        return Claim(job, monitor, claimed.fence, commit.at)


def renew(store: Store, claims: list[Claim], lease: timedelta) -> None:
    with store.write() as commit:
        for claim in claims:
            jobs.renew(commit.connection, claim.job.id, claim.fence, commit.at + lease)


def finish(store: Store, claim: Claim, outcome: JobOutcome) -> Run | None:
    """Store the outcome and free the job in one transaction. None means that the claim was lost."""
    with store.write() as commit:
        if (state := _still_held(commit, claim)) is None:
            return None
        detail = outcome.write(commit)
        done = replace(state, holder=None, lease_us=None, inputs=outcome.inputs, failures=0, error=None)
        jobs.save(commit.connection, claim.job.id, done)
        if state.failures and (alert := outbox.find_open(commit, *_alert_key(claim))):
            outbox.resolve(commit, alert)
        return _add_run(commit, claim, outcome.status, detail)


def fail(store: Store, claim: Claim, error: str) -> Run | None:
    with store.write() as commit:
        state = _still_held(commit, claim)
        return None if state is None else _record_failure(commit, claim, state, error)


def release(store: Store, claims: list[Claim]) -> None:
    """Hand unfinished jobs back, due at once, so that no successor waits for the lease to lapse."""
    with store.write() as commit:
        for claim in claims:
            if state := _still_held(commit, claim):
                jobs.save(
                    commit.connection, claim.job.id, replace(state, holder=None, lease_us=None, plan="")
                )


def _still_held(commit: Commit, claim: Claim) -> JobState | None:
    state = jobs.state(commit.connection, claim.job.id)
    return state if state and state.holder and state.fence == claim.fence else None


def _record_failure(commit: Commit, claim: Claim, state: JobState, error: str) -> Run:
    error = printable(error)
    failed = replace(state, holder=None, lease_us=None, inputs=None, failures=state.failures + 1, error=error)
    jobs.save(commit.connection, claim.job.id, failed)
    if failed.failures >= FAILURES_BEFORE_ALERT and not outbox.find_open(commit, *_alert_key(claim)):
        outbox.open_alert(
            commit, kinds.job_failing(claim.job.id, failed.failures, error), claim.job.experiment
        )
    return _add_run(commit, claim, "failed", error)


def _alert_key(claim: Claim) -> tuple[str, str, str]:
    return claim.job.id.experiment, kinds.JOB_FAILING, claim.job.id.kind


def _add_run(commit: Commit, claim: Claim, status: RunStatus, detail: str) -> Run:
    run = Run(
        job=claim.job.id,
        monitor=claim.monitor,
        started_at=claim.started_at,
        finished_at=commit.at,
        status=status,
        detail=detail,
    )
    jobs.add_run(commit.connection, run)
    return run
