"""Who runs a job. A claim is a lease with a fencing number, so work is done once however many monitors try.

A monitor renews its leases while it works. When it dies they lapse and another takes over. When it merely
stalled, it wakes with an old number, and its results are refused.
"""

import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from quantab_platform.domain.text import printable
from quantab_platform.domain.times import format_duration, from_us, to_us
from quantab_platform.monitoring.alerts import kinds, outbox
from quantab_platform.monitoring.jobs.schedule import Job
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.monitor import jobs
from quantab_platform.store.monitor.alerts import Alert
from quantab_platform.store.monitor.jobs import JobState, Run, RunStatus

FAILURES_BEFORE_ALERT = 3


@dataclass(frozen=True, eq=False)
class Claim:
    """One monitor's right to run a job once. `began` is on the monotonic clock."""

    job: Job
    monitor: str
    fence: int
    started_at: datetime
    began: float = field(default_factory=time.monotonic)


@dataclass(frozen=True, kw_only=True)
class JobOutcome:
    """What a job found. `write` stores it, and describes it for the job's history.

    `inputs` is the digest of what was read, or None if the job should be tried again soon.
    """

    inputs: str | None
    write: Callable[[Commit], str]
    status: RunStatus = "ok"


class Claims:
    """The claims of one monitor. Those in `held` are renewed."""

    def __init__(self, store: Store, lease: timedelta) -> None:
        self.held: set[Claim] = set()
        self._monitor = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"
        self._store = store
        self._lease = lease

    def take(self, job: Job) -> Claim | None:
        """Claim a due job, unless another monitor has touched it since `job.state` was read."""
        with self._store.write() as commit:
            state = jobs.state(commit.connection, job.id)
            if state != job.state:
                return None
            if state and state.holder:
                lost = Claim(job, state.holder, state.fence, from_us(state.started_us))
                _record_failure(commit, lost, state, "Its monitor died or stalled, so it was taken over.")
                state = jobs.state(commit.connection, job.id)
            state = state or JobState()
            claim = Claim(job, self._monitor, state.fence + 1, commit.at)
            state = replace(state, fence=claim.fence, holder=claim.monitor, plan=job.plan)
            state = replace(state, started_us=commit.at_us, lease_us=to_us(commit.at + self._lease))
            jobs.save(commit.connection, job.id, state)
        self.held.add(claim)
        return claim

    def renew(self) -> None:
        """Extend the leases. A thread cannot be killed, but a hung one loses its claim, so its job reruns."""
        for claim in list(self.held):
            limit = claim.job.time_limit
            if time.monotonic() - claim.began > limit.total_seconds():
                self.fail(claim, f"It did not finish within {format_duration(limit)}.")
                self.held.discard(claim)
        if self.held:
            with self._store.write() as commit:
                for claim in list(self.held):
                    jobs.renew(commit.connection, claim.job.id, claim.fence, commit.at + self._lease)

    def finish(self, claim: Claim, outcome: JobOutcome) -> Run | None:
        """Store the outcome and free the job in one transaction. None means that the claim was lost."""
        with self._store.write() as commit:
            if (state := _still_held(commit, claim)) is None:
                return None
            detail = outcome.write(commit)
            _free(commit, claim, replace(state, inputs=outcome.inputs, failures=0, error=None))
            if state.failures and (alert := _failure_alert(commit, claim)):
                outbox.resolve(commit, alert)
            return _add_run(commit, claim, outcome.status, detail)

    def fail(self, claim: Claim, error: str) -> Run | None:
        with self._store.write() as commit:
            state = _still_held(commit, claim)
            return None if state is None else _record_failure(commit, claim, state, error)

    def release(self, *claims: Claim) -> None:
        """Hand unfinished jobs back, due at once, so that no successor waits for the lease to lapse."""
        for claim in claims:
            with self._store.write() as commit:
                if state := _still_held(commit, claim):
                    _free(commit, claim, state)
                    jobs.make_due(commit.connection, commit.at, *claim.job.id)


def _still_held(commit: Commit, claim: Claim) -> JobState | None:
    state = jobs.state(commit.connection, claim.job.id)
    return state if state and state.holder and state.fence == claim.fence else None


def _free(commit: Commit, claim: Claim, state: JobState) -> None:
    jobs.save(commit.connection, claim.job.id, replace(state, holder=None, lease_us=None))


def _record_failure(commit: Commit, claim: Claim, state: JobState, error: str) -> Run:
    error, failures = printable(error), state.failures + 1
    _free(commit, claim, replace(state, inputs=None, failures=failures, error=error))
    if failures >= FAILURES_BEFORE_ALERT and not _failure_alert(commit, claim):
        outbox.open_alert(commit, kinds.job_failing(claim.job.id, failures, error), claim.job.experiment)
    return _add_run(commit, claim, "failed", error)


def _failure_alert(commit: Commit, claim: Claim) -> Alert | None:
    return outbox.find_open(commit, claim.job.id.experiment, kinds.JOB_FAILING, claim.job.id.kind)


def _add_run(commit: Commit, claim: Claim, status: RunStatus, detail: str) -> Run:
    run = Run(claim.job.id, claim.monitor, claim.started_at, commit.at, status, detail)
    jobs.add_run(commit.connection, run)
    return run
