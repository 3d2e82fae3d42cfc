"""The monitor: one pass for cron, a process of its own, or a guest of a host's scheduler."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING

from quantab_platform.domain.codec import Document
from quantab_platform.errors import ConflictError, StoreError
from quantab_platform.monitoring.alerts import kinds, outbox
from quantab_platform.monitoring.jobs.loop import POLL_SECONDS, Loop, describe, repeating
from quantab_platform.monitoring.jobs.pacing import Pacer
from quantab_platform.store.database import Store
from quantab_platform.store.monitor import alerts
from quantab_platform.store.monitor.alerts import Alert
from quantab_platform.store.monitor.jobs import Run

if TYPE_CHECKING:
    from apscheduler.schedulers.base import BaseScheduler

log = logging.getLogger(__name__)

# A killed monitor's jobs are taken over after this long.
LEASE = timedelta(seconds=30)
# The name of our job, job store and executor in a host's scheduler.
_ALIAS = "quantab"


@dataclass(frozen=True, kw_only=True)
class Pass(Document):
    """What one call of `run_once` did. `alerts` are those that were opened meanwhile."""

    runs: list[Run]
    alerts: list[Alert]
    delivered: int
    undelivered: int

    @property
    def failed(self) -> bool:
        return any(run.status == "failed" for run in self.runs)

    @property
    def found_problem(self) -> bool:
        return any(alert.kind in kinds.SERIOUS for alert in self.alerts)


class Monitor:
    """The service that runs due jobs and delivers alerts. Any number of monitors may share a store.

    `heartbeat_url` defaults to $QUANTAB_HEARTBEAT_URL, and is fetched every minute while all is working.
    """

    def __init__(self, store: Store, *, lease: timedelta = LEASE) -> None:
        self._store = store
        self._lease = lease
        self._pacer = Pacer(store)
        self._running: ExitStack | None = None

    def run_once(self, heartbeat_url: str | None = None) -> Pass:
        """Run whatever is due, in this thread: guardrails and their alerts first, then the slower jobs."""
        loop = Loop(self._store, self._lease, self._pacer, heartbeat_url)
        with self._store.read() as connection:
            earlier = alerts.last_id(connection)
        runs, delivered = [], 0
        with loop.working():
            for urgent in (True, False):
                due = loop.agenda.due(sweep=True, early=True)
                runs += [run for job in due if job.urgent == urgent and (run := loop.run(job))]
                for name in outbox.due_destinations(self._store, eager=urgent):
                    delivered += outbox.deliver(self._store, name, eager=urgent)
        with self._store.read() as connection:
            opened = alerts.find(connection, after_id=earlier)
            undelivered = len(alerts.pending(connection))
        loop.heartbeat.send()
        return Pass(runs=runs, alerts=opened, delivered=delivered, undelivered=undelivered)

    def run(self, heartbeat_url: str | None = None) -> None:
        """Monitor until interrupted."""
        self._store.require()
        self.start(heartbeat_url)
        log.info("Monitoring %s.", self._store.where)
        try:
            while self._running:
                time.sleep(1)
        finally:
            self.stop()

    def start(self, heartbeat_url: str | None = None, *, alive: Callable[[], object] | None = None) -> None:
        """Monitor in the background until `stop`, calling `alive` each second unless it is hung."""
        self._begin(heartbeat_url, lambda poll: repeating("pulse", partial(poll, alive), POLL_SECONDS))

    def attach(self, scheduler: "BaseScheduler", heartbeat_url: str | None = None) -> None:
        """Monitor whenever a host's APScheduler runs, until `stop` or the scheduler's shutdown."""
        self._begin(heartbeat_url, lambda poll: _hosted(scheduler, poll, lambda _event: self.stop()))

    def stop(self) -> None:
        """Give running jobs a few seconds to finish, and hand the rest back for the next monitor."""
        running, self._running = self._running, None
        try:
            if running:
                running.close()
        except StoreError as error:
            log.warning(
                "Could not hand back unfinished jobs, so their leases will lapse. %s", describe(error)
            )

    def _begin(
        self, heartbeat_url: str | None, pulse: Callable[[Callable[..., None]], AbstractContextManager[None]]
    ) -> None:
        if self._running:
            raise ConflictError("This monitor is already running. Call stop() first.")
        loop = Loop(self._store, self._lease, self._pacer, heartbeat_url)
        with ExitStack() as running:
            running.enter_context(loop.working())
            running.enter_context(pulse(loop.poll))
            self._running = running.pop_all()


@contextmanager
def _hosted(
    scheduler: "BaseScheduler", poll: Callable[[], None], on_shutdown: Callable[[object], None]
) -> Iterator[None]:
    """Have a host's scheduler call `poll`, which returns at once, in the scheduler's own thread.

    The host's job store may pickle its jobs, and its executor may be a process pool, so we bring our own.
    """
    from apscheduler.events import EVENT_SCHEDULER_SHUTDOWN
    from apscheduler.jobstores.base import JobLookupError
    from apscheduler.triggers.base import BaseTrigger

    class Pulse(BaseTrigger):  # type: ignore[misc]
        """A trigger that counts from now. IntervalTrigger would list every second that a clock skipped."""

        def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
            return now if previous_fire_time is None else now + timedelta(seconds=POLL_SECONDS)

        def __str__(self) -> str:
            return f"every {POLL_SECONDS}s"

    def follow_clock() -> None:
        """Wake the job after the wall clock jumps back, as APScheduler would sleep through the gap."""
        upcoming = getattr(job, "next_run_time", None)
        if upcoming and upcoming.timestamp() > time.time() + 2 * POLL_SECONDS:
            with suppress(JobLookupError):
                job.modify(next_run_time=datetime.now(UTC))

    with ExitStack() as cleanup:
        scheduler.add_jobstore("memory", _ALIAS)
        cleanup.callback(scheduler.remove_jobstore, _ALIAS)
        scheduler.add_executor("debug", _ALIAS)
        cleanup.callback(scheduler.remove_executor, _ALIAS)
        # Otherwise it logs two lines a second.
        logging.getLogger(f"apscheduler.executors.{_ALIAS}").setLevel(logging.WARNING)
        job = scheduler.add_job(
            poll, Pulse(), id=_ALIAS, name=_ALIAS, jobstore=_ALIAS, executor=_ALIAS, misfire_grace_time=None
        )
        scheduler.add_listener(on_shutdown, EVENT_SCHEDULER_SHUTDOWN)
        cleanup.callback(scheduler.remove_listener, on_shutdown)
        with repeating("clock", follow_clock, POLL_SECONDS):
            yield
        # A scheduler that has shut down no longer finds it.
        with suppress(JobLookupError):
            scheduler.remove_job(_ALIAS, _ALIAS)
