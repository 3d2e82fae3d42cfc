"""Our one job in an APScheduler. Due times live in the store, so all that it needs is a steady pulse."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta

from apscheduler.executors.debug import DebugExecutor
from apscheduler.job import Job
from apscheduler.jobstores.base import JobLookupError
from apscheduler.jobstores.memory import MemoryJobStore
from apscheduler.schedulers.base import BaseScheduler
from apscheduler.triggers.base import BaseTrigger

POLL_SECONDS = 1
# The name of our job, job store and executor.
ALIAS = "quantab"


class _Pulse(BaseTrigger):  # type: ignore[misc]
    """Counts from now. An IntervalTrigger would list every second that a jump of the clock skipped."""

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return now if previous_fire_time is None else now + timedelta(seconds=POLL_SECONDS)

    def __str__(self) -> str:
        return f"every {POLL_SECONDS}s"


@contextmanager
def polling(scheduler: BaseScheduler, poll: Callable[[], None]) -> Iterator[None]:
    """Have the scheduler call `poll`, which must return at once, in its own thread.

    The host's job store may pickle its jobs, and its executor may be a process pool, so we bring our own.
    """
    with ExitStack() as cleanup:
        scheduler.add_jobstore(MemoryJobStore(), ALIAS)
        cleanup.callback(scheduler.remove_jobstore, ALIAS)
        scheduler.add_executor(DebugExecutor(), ALIAS)
        cleanup.callback(scheduler.remove_executor, ALIAS)
        # Otherwise it logs two lines a second.
        logging.getLogger(f"apscheduler.executors.{ALIAS}").setLevel(logging.WARNING)
        job = scheduler.add_job(
            poll, _Pulse(), id=ALIAS, name=ALIAS, jobstore=ALIAS, executor=ALIAS, misfire_grace_time=None
        )
        done = threading.Event()
        threading.Thread(target=_follow_clock, args=(job, done), name="quantab-clock", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            # A scheduler that has shut down no longer finds it.
            with suppress(JobLookupError):
                scheduler.remove_job(ALIAS, ALIAS)


def _follow_clock(job: Job, done: threading.Event) -> None:
    """APScheduler waits for the wall clock, so after a jump back it would sleep through the difference."""
    while not done.wait(POLL_SECONDS):
        upcoming = getattr(job, "next_run_time", None)
        if upcoming and upcoming.timestamp() > time.time() + 2 * POLL_SECONDS:
            with suppress(JobLookupError):
                job.modify(next_run_time=datetime.now(UTC))
