"""Taking turns at writing to one SQLite file."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from quantab_platform.errors import StoreUnavailableError
from quantab_platform.store import engines

_POLL_SECONDS = 0.001


class Turns:
    """A lock file beside the database, held from BEGIN until the commit's checkpoint has ended.

    SQLite's own wait backs off to 100 ms, and misses the gaps in an import. And before 3.51.3 a checkpoint
    that races with another connection's write can damage the file; under this lock they never overlap.
    """

    def __init__(self, database: Path) -> None:
        self._database = database

    @contextmanager
    def take(self) -> Iterator[None]:
        deadline = time.monotonic() + engines.LOCK_WAIT_SECONDS
        with ExitStack() as turn:
            # Whoever holds the second file is next, so an import cannot take turn after turn.
            with self._locked("-next", deadline):
                turn.enter_context(self._locked("-lock", deadline))
            yield

    @contextmanager
    def _locked(self, suffix: str, deadline: float) -> Iterator[None]:
        try:
            descriptor = os.open(f"{self._database}{suffix}", os.O_RDONLY | os.O_CREAT, 0o644)
        except OSError as error:
            raise StoreUnavailableError(
                f"Cannot write in {self._database.parent}: {error.strerror}. "
                "Check that the store's folder exists, has space, and is writable by this user."
            ) from error
        try:
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise StoreUnavailableError(
                        f"The store is locked: another quantab process has been writing to {self._database} "
                        f"for {engines.LOCK_WAIT_SECONDS} seconds. Try again when it has finished."
                    )
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            _release(descriptor)


if sys.platform == "win32":

    def _try_lock(descriptor: int) -> bool:
        return True

    def _release(descriptor: int) -> None:
        os.close(descriptor)

else:
    import fcntl

    def _try_lock(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _release(descriptor: int) -> None:
        # Closing is not enough if the host forked meanwhile: its child would keep the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
