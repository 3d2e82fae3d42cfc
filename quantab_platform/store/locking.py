"""Taking turns at writing to one SQLite file."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantab_platform.errors import StoreUnavailableError
from quantab_platform.store import engines

_POLL_SECONDS = 0.001
# After a long turn a writer stands back for a few polls, or an import would starve the collector.
_LONG_TURN_SECONDS = 0.02
_GAP_SECONDS = 0.004


class Turns:
    """A lock file beside the database, held from BEGIN until the commit's checkpoint has ended.

    SQLite's own wait backs off to 100 ms, and misses the gaps in an import. And before 3.51.3 a checkpoint
    that races with another connection's write can damage the file; under this lock they never overlap.
    """

    def __init__(self, database: Path) -> None:
        self._path = database.with_name(database.name + "-lock")
        self._thread = threading.local()

    @contextmanager
    def take(self) -> Iterator[None]:
        pause = getattr(self._thread, "next_turn", 0.0) - time.monotonic()
        if pause > 0:
            time.sleep(pause)
        try:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_CREAT, 0o644)
        except OSError as error:
            raise StoreUnavailableError(
                f"Cannot write in {self._path.parent}: {error.strerror}. "
                "Check that the store's folder exists, has space, and is writable by this user."
            ) from error
        try:
            self._wait(descriptor)
            started = time.monotonic()
            yield
            if time.monotonic() - started > _LONG_TURN_SECONDS:
                self._thread.next_turn = time.monotonic() + _GAP_SECONDS
        finally:
            os.close(descriptor)

    def _wait(self, descriptor: int) -> None:
        if sys.platform == "win32":
            return
        import fcntl

        deadline = time.monotonic() + engines.LOCK_WAIT_SECONDS
        while time.monotonic() < deadline:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                time.sleep(_POLL_SECONDS)
        raise StoreUnavailableError(
            f"The store is locked: another quantab process has held {self._path} for "
            f"{engines.LOCK_WAIT_SECONDS} seconds. Try again when it has finished."
        )
