"""Failures in writing an operator's files, in plain words."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantab_platform.errors import InputError


@contextmanager
def writing(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Check the folder, "
            "its permissions and its free space."
        ) from error
