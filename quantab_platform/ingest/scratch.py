"""Temporary folders that do not outlast a killed process for long: they may hold a copy of a user's file."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

_PREFIX = "quantab-ingest-"
# A folder that was made just now may not be locked yet.
_GRACE_SECONDS = 10


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with TemporaryDirectory(prefix=_PREFIX) as name:
        if sys.platform == "win32":
            yield Path(name)
            return
        with _lock(Path(name)):
            _remove_abandoned()
            yield Path(name)


def _remove_abandoned() -> None:
    for folder in Path(gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            status = folder.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _GRACE_SECONDS:
                with _lock(folder) as abandoned:
                    if abandoned:
                        shutil.rmtree(folder)


@contextmanager
def _lock(folder: Path) -> Iterator[bool]:
    """Whether the lock was free. The system releases it however its process ends."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        locked = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        yield locked
    finally:
        os.close(descriptor)
