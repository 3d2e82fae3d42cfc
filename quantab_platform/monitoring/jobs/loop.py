"""The job loop: finding due work each second, and running it in threads under claims that are kept alive."""

import logging
import math
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from quantab_platform.domain.secrets import scrub
from quantab_platform.domain.text import printable
from quantab_platform.errors import QuantabError, StoreError
from quantab_platform.monitoring.alerts import outbox
from quantab_platform.monitoring.alerts.senders import Heartbeat
from quantab_platform.monitoring.jobs import schedule, tasks
from quantab_platform.monitoring.jobs.agenda import Agenda
from quantab_platform.monitoring.jobs.claims import Claims
from quantab_platform.monitoring.jobs.pacing import Pacer
from quantab_platform.store.database import Store
from quantab_platform.store.monitor.jobs import Run

log = logging.getLogger(__name__)

POLL_SECONDS = 1
HEARTBEAT_SECONDS = 60
# Experiments that are over are searched for late data only this often.
SWEEP_SECONDS = 60
# With the database down everything fails every second, which is worth one line a minute.
REPEAT_SECONDS = 60
STOP_SECONDS = 5

_RENEWALS_PER_LEASE = 4
_LONGEST_ERROR = 500
_LEVELS = {"ok": logging.INFO, "skipped": logging.DEBUG, "failed": logging.ERROR}


class Loop:
    """One monitor's threads. Its own times are monotonic, so a jump of the clock disturbs none of them."""

    def __init__(self, store: Store, lease: timedelta, pacer: Pacer, heartbeat_url: str | None) -> None:
        self.heartbeat = Heartbeat(heartbeat_url)
        self.agenda = Agenda(store)
        self._store = store
        self._lease, self._pacer = lease, pacer
        self._claims = Claims(store, lease)
        self._polls = _Lane("poll", width=1, patience=math.inf)
        self._urgent = _Lane("guardrails", width=2, patience=20)
        self._slow = _Lane("jobs", width=1, patience=600)
        self._outgoing = _Lane("delivery", width=8, patience=20)
        self._swept = self._beaten = self._troubled = self._complained = -math.inf

    @contextmanager
    def working(self) -> Iterator[None]:
        """Renew leases until the block ends. Then give jobs a few seconds, and hand the unfinished back."""
        lanes = (self._polls, self._urgent, self._slow, self._outgoing)
        try:
            with repeating("leases", self._renew, self._lease.total_seconds() / _RENEWALS_PER_LEASE):
                yield
                deadline = time.monotonic() + STOP_SECONDS
                for lane in lanes:
                    lane.width = 0
                for lane in lanes:
                    lane.join(deadline)
        finally:
            self._claims.release(*self._claims.held)

    def poll(self, then: Callable[[], object] | None = None) -> None:
        """Start whatever is due in the background, and return at once. `then` follows, even on a failure."""

        def search() -> None:
            self._guarded(self._dispatch)
            if then:
                then()

        self._polls.offer("poll", search)

    def run(self, job: schedule.Job) -> Run | None:
        """Claim the job and run it here. None means that another monitor has it, or took it over."""
        if (claim := self._claims.take(job)) is None:
            return None
        try:
            run = self._claims.finish(claim, tasks.perform(self._store, job, self._pacer))
        except Exception as error:  # noqa: BLE001 - one job's fault, whatever it is, must stop no other
            _log_fault(error)
            run = self._claims.fail(claim, describe(error))
        except BaseException:
            self._claims.release(claim)
            raise
        finally:
            self._claims.held.discard(claim)
        if run is None:
            log.warning("%s was taken over, so this monitor's result is dropped.", printable(job.id))
        else:
            log.log(_LEVELS[run.status], "%s: %s", printable(job.id), run.detail)
        return run

    def _dispatch(self) -> None:
        now = time.monotonic()
        sweep = now - self._swept >= SWEEP_SECONDS
        for job in self.agenda.due(sweep=sweep):
            lane = self._urgent if job.urgent else self._slow
            # The fence is part of the key, so that a job can run again while its hung thread lives on.
            lane.offer((job.id, job.state and job.state.fence), partial(self._guarded, self.run, job))
        if sweep:
            self._swept = now
        for name in outbox.due_destinations(self._store):
            self._outgoing.offer(name, partial(self._guarded, outbox.deliver, self._store, name))
        # A monitor that can read but not write is as good as dead, so any recent trouble silences it.
        if now - max(self._beaten, self._troubled) >= HEARTBEAT_SECONDS:
            self._beaten = now
            self._outgoing.offer(self.heartbeat, self.heartbeat.send)

    def _guarded(self, work: Callable[..., object], *arguments: object) -> None:
        try:
            work(*arguments)
        except Exception as error:  # noqa: BLE001 - the monitor must outlive any fault
            self._troubled = time.monotonic()
            if self._troubled - self._complained >= REPEAT_SECONDS:
                self._complained = self._troubled
                _log_fault(error)
                log.error("The monitor will keep trying. %s", describe(error))

    def _renew(self) -> None:
        try:
            self._claims.renew()
        except StoreError as error:
            log.warning("Could not renew this monitor's claims. %s", describe(error))


class _Lane:
    """Threads for one kind of work: up to `width` tasks at once, in order of arrival, and one for each key.

    A task that outlasts `patience` seconds stops counting against the width, so a hung one blocks nothing.
    The threads are daemons, unlike those of a ThreadPoolExecutor: a long analysis must not delay an exit.
    """

    def __init__(self, name: str, width: int, patience: float) -> None:
        self.width = width
        self._name = f"quantab-{name}"
        self._patience = patience
        self._changed = threading.Condition()
        self._waiting: dict[Hashable, Callable[[], object]] = {}
        self._started: dict[Hashable, float] = {}

    def offer(self, key: Hashable, task: Callable[[], object]) -> None:
        """Add a task, which must not raise. One that is waiting already keeps its place."""
        with self._changed:
            if key not in self._started:
                self._waiting[key] = task
            self._fill()

    def join(self, deadline: float) -> None:
        """Wait for the tasks that run, until `deadline` on the monotonic clock."""
        with self._changed:
            self._changed.wait_for(lambda: not self._started, max(0.0, deadline - time.monotonic()))

    def _fill(self) -> None:
        now = time.monotonic()
        busy = sum(now - started < self._patience for started in self._started.values())
        for key in list(self._waiting)[: max(0, self.width - busy)]:
            self._started[key] = now
            work = partial(self._run, key, self._waiting.pop(key))
            threading.Thread(target=work, name=self._name, daemon=True).start()

    def _run(self, key: Hashable, task: Callable[[], object]) -> None:
        try:
            task()
        finally:
            with self._changed:
                del self._started[key]
                self._fill()
                self._changed.notify_all()


@contextmanager
def repeating(name: str, work: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `work` in a thread, now and after each pause of `seconds`, until the block ends."""
    done = threading.Event()

    def repeat() -> None:
        work()
        while not done.wait(seconds):
            work()

    thread = threading.Thread(target=repeat, name=f"quantab-{name}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def describe(error: Exception) -> str:
    """One line about a failure, without the credentials that a driver may have repeated."""
    text = str(error) if isinstance(error, QuantabError) else f"{type(error).__name__}: {error}"
    return printable(scrub(text).partition("\n")[0][:_LONGEST_ERROR])


def _log_fault(error: Exception) -> None:
    """Say where an unexpected error arose. Its causes are left out, as they may hold secrets."""
    if not isinstance(error, QuantabError):
        log.error("%s%s", scrub("".join(traceback.format_tb(error.__traceback__))), describe(error))
