"""The monitor: one pass for cron, a process of its own, or a guest of a host's scheduler."""

import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, timedelta
from typing import TYPE_CHECKING, Any

from quantab_platform.errors import ConflictError, StoreError
from quantab_platform.monitoring.alerts import delivery, kinds
from quantab_platform.monitoring.alerts.heartbeat import Heartbeat
from quantab_platform.monitoring.jobs import agenda
from quantab_platform.monitoring.jobs.dispatcher import Dispatcher
from quantab_platform.monitoring.jobs.runner import Runner, describe
from quantab_platform.store.database import Store
from quantab_platform.store.monitor import alerts
from quantab_platform.store.monitor.alerts import Alert
from quantab_platform.store.monitor.jobs import Run

if TYPE_CHECKING:
    from apscheduler.schedulers.base import BaseScheduler

log = logging.getLogger(__name__)

# A killed monitor's jobs are taken over after this long.
LEASE = timedelta(seconds=30)


@dataclass(frozen=True, kw_only=True)
class Pass:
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
        return any(
            alert.kind in (kinds.BREACH, kinds.AA_FAILED, kinds.HEALTH_FAILED) for alert in self.alerts
        )

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "runs": [run.to_dict() for run in self.runs],
            "alerts": [alert.to_dict() for alert in self.alerts],
        }


class Monitor:
    """Runs the store's due jobs and delivers its alerts. Any number of monitors may share a store.

    `heartbeat_url` defaults to $QUANTAB_HEARTBEAT_URL, and is fetched every minute while all is working.
    """

    def __init__(self, store: Store, *, lease: timedelta = LEASE) -> None:
        self._store = store
        self._lease = lease
        self._running: ExitStack | None = None

    def run_once(self, heartbeat_url: str | None = None) -> Pass:
        """Run whatever is due, in this thread: guardrails and their alerts first, then the slower jobs."""
        heartbeat = Heartbeat(heartbeat_url)
        with self._store.read() as connection:
            earlier = alerts.last_id(connection)
        runner = Runner(self._store, self._lease)
        runs, delivered = [], 0
        with runner.keeping_leases():
            for urgent in (True, False):
                due = agenda.due(self._store, sweep=True, early=True)
                runs += [run for job in due if job.urgent == urgent and (run := runner.run(job))]
                for name in delivery.due_destinations(self._store, eager=urgent):
                    delivered += delivery.deliver(self._store, name, eager=urgent)
        with self._store.read() as connection:
            opened = alerts.find(connection, after_id=earlier)
            undelivered = len(alerts.pending(connection))
        heartbeat.send()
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

    def start(self, heartbeat_url: str | None = None) -> None:
        """Monitor in the background, on a scheduler of our own, until `stop`."""
        from apscheduler.schedulers.background import BackgroundScheduler

        scheduler = BackgroundScheduler(timezone=UTC)
        self._attach(scheduler, heartbeat_url).callback(scheduler.shutdown, wait=False)
        scheduler.start()

    def attach(self, scheduler: "BaseScheduler", heartbeat_url: str | None = None) -> None:
        """Monitor whenever a host's APScheduler runs, until `stop` or the scheduler's shutdown."""
        from apscheduler.events import EVENT_SCHEDULER_SHUTDOWN

        def on_shutdown(_event: object) -> None:
            self.stop()

        self._attach(scheduler, heartbeat_url).callback(scheduler.remove_listener, on_shutdown)
        scheduler.add_listener(on_shutdown, EVENT_SCHEDULER_SHUTDOWN)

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

    def _attach(self, scheduler: "BaseScheduler", heartbeat_url: str | None) -> ExitStack:
        from quantab_platform.monitoring.jobs.polling import polling

        if self._running:
            raise ConflictError("This monitor is already running. Call stop() first.")
        runner = Runner(self._store, self._lease)
        dispatcher = Dispatcher(self._store, runner, Heartbeat(heartbeat_url))
        with ExitStack() as running:
            running.enter_context(runner.keeping_leases())
            running.callback(dispatcher.close)
            running.enter_context(polling(scheduler, dispatcher.poll))
            self._running = running.pop_all()
        return self._running
