"""Running claimed jobs for one monitor, and keeping their leases alive meanwhile."""

import logging
import os
import secrets
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from quantab_platform.domain.secrets import scrub
from quantab_platform.domain.text import printable
from quantab_platform.domain.times import format_duration
from quantab_platform.errors import QuantabError, StoreError
from quantab_platform.monitoring.jobs import claims, tasks
from quantab_platform.monitoring.jobs.agenda import Job
from quantab_platform.monitoring.jobs.claims import Claim
from quantab_platform.store.database import Store
from quantab_platform.store.monitor.jobs import Run

log = logging.getLogger(__name__)

_RENEWALS_PER_LEASE = 4
_LONGEST_ERROR = 500
_LEVELS = {"ok": logging.INFO, "skipped": logging.DEBUG, "failed": logging.ERROR}


def describe(error: Exception) -> str:
    """One line about a failure, without the credentials that a driver may have repeated."""
    text = str(error) if isinstance(error, QuantabError) else f"{type(error).__name__}: {error}"
    return printable(scrub(text).partition("\n")[0][:_LONGEST_ERROR])


def log_fault(error: Exception) -> None:
    """Say where an unexpected error arose. Its causes are left out, as they may hold secrets."""
    if not isinstance(error, QuantabError):
        log.error("%s%s", scrub("".join(traceback.format_tb(error.__traceback__))), describe(error))


class Runner:
    def __init__(self, store: Store, lease: timedelta) -> None:
        self.name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(2)}"
        self._store = store
        self._lease = lease
        # Each claim in hand, and when it began on the monotonic clock.
        self._held: dict[Claim, float] = {}

    def run(self, job: Job) -> Run | None:
        """Claim the job and run it. None means that another monitor has it, or took it over."""
        claim = claims.take(self._store, job, self.name, self._lease)
        if claim is None:
            return None
        self._held[claim] = time.monotonic()
        try:
            run = claims.finish(self._store, claim, tasks.perform(self._store, job))
        except Exception as error:  # noqa: BLE001 - one job's fault, whatever it is, must stop no other
            log_fault(error)
            run = claims.fail(self._store, claim, describe(error))
        except BaseException:
            claims.release(self._store, [claim])
            raise
        finally:
            self._held.pop(claim, None)
        if run is None:
            log.warning("%s was taken over, so this monitor's result is dropped.", printable(job.id))
        else:
            log.log(_LEVELS[run.status], "%s: %s", printable(job.id), run.detail)
        return run

    @contextmanager
    def keeping_leases(self) -> Iterator[None]:
        """Renew leases in the background until the block ends, then hand back whatever is unfinished."""
        done = threading.Event()
        keeper = threading.Thread(target=self._keep, args=(done,), name="quantab-leases", daemon=True)
        keeper.start()
        try:
            yield
        finally:
            done.set()
            keeper.join()
            if self._held:
                claims.release(self._store, list(self._held))

    def _keep(self, done: threading.Event) -> None:
        while not done.wait(self._lease.total_seconds() / _RENEWALS_PER_LEASE):
            try:
                self._give_up_overdue()
                if self._held:
                    claims.renew(self._store, list(self._held), self._lease)
            except StoreError as error:
                log.warning("Could not renew this monitor's claims. %s", describe(error))

    def _give_up_overdue(self) -> None:
        """A thread cannot be killed, but a hung one can lose its claim, so that the job runs again."""
        for claim, began in list(self._held.items()):
            limit = claim.job.time_limit
            if time.monotonic() - began > limit.total_seconds():
                claims.fail(self._store, claim, f"It did not finish within {format_duration(limit)}.")
                self._held.pop(claim, None)
