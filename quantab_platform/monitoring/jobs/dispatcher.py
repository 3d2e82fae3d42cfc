"""Handing due work to lanes: guardrails, the slower jobs and deliveries never wait for each other."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

from quantab_platform.monitoring.alerts import delivery
from quantab_platform.monitoring.alerts.heartbeat import Heartbeat
from quantab_platform.monitoring.jobs import agenda
from quantab_platform.monitoring.jobs.lanes import Lane
from quantab_platform.monitoring.jobs.runner import Runner, describe, log_fault
from quantab_platform.store.database import Store

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 60
# Experiments that are over are searched for late data only this often, as there may be hundreds.
SWEEP_SECONDS = 60
# With the database down everything fails every second, which is worth one line a minute.
REPEAT_SECONDS = 60
STOP_SECONDS = 5


class Dispatcher:
    """Its own times are monotonic, so a jump of the clock disturbs none of them."""

    def __init__(self, store: Store, runner: Runner, heartbeat: Heartbeat) -> None:
        self._store = store
        self._runner = runner
        self._heartbeat = heartbeat
        self._polls = Lane("poll", width=1, patience=math.inf)
        self._urgent = Lane("guardrails", width=2, patience=20)
        self._slow = Lane("jobs", width=1, patience=600)
        self._outgoing = Lane("delivery", width=8, patience=20)
        self._swept = self._beaten = self._troubled = self._complained = -math.inf

    def poll(self) -> None:
        self._polls.offer({"poll": partial(self._guarded, self._dispatch)})

    def close(self) -> None:
        lanes = (self._polls, self._urgent, self._slow, self._outgoing)
        deadline = time.monotonic() + STOP_SECONDS
        for lane in lanes:
            lane.close()
        for lane in lanes:
            lane.join(deadline)

    def _dispatch(self) -> None:
        now = time.monotonic()
        sweep = now - self._swept >= SWEEP_SECONDS
        for job in agenda.due(self._store, sweep=sweep):
            # The fence is part of the key, so that a job can run again while its hung thread lives on.
            key = (job.id, job.state and job.state.fence)
            lane = self._urgent if job.urgent else self._slow
            lane.offer({key: partial(self._guarded, partial(self._runner.run, job))})
        if sweep:
            self._swept = now
        for name in delivery.due_destinations(self._store):
            self._outgoing.offer({name: partial(self._guarded, partial(delivery.deliver, self._store, name))})
        # A monitor that can read but not write is as good as dead, so any recent trouble silences it.
        if now - max(self._beaten, self._troubled) >= HEARTBEAT_SECONDS:
            self._beaten = now
            self._outgoing.offer({self._heartbeat: self._heartbeat.send})

    def _guarded(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:  # noqa: BLE001 - the monitor must outlive any fault
            self._troubled = time.monotonic()
            if self._troubled - self._complained >= REPEAT_SECONDS:
                self._complained = self._troubled
                log_fault(error)
                log.error("The monitor will keep trying. %s", describe(error))
