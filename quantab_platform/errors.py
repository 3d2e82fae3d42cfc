"""The failures that callers can expect. Each message says what failed and what to do next."""

from collections.abc import Iterator
from contextlib import contextmanager


class QuantabError(Exception):
    """The base of every expected failure."""


class InputError(QuantabError, ValueError):
    """A value, file or definition cannot be used as given."""


class NotFoundError(QuantabError, LookupError):
    """Nothing of that name is in the store."""


class ConflictError(QuantabError):
    """The change would contradict what the store already holds."""


class UnsupportedError(QuantabError):
    """The method or data source cannot do what was asked."""


class StoreError(QuantabError):
    """The store is missing, or its schema does not match this release."""


class StoreUnavailableError(StoreError):
    """The database is down, locked, full or read-only. The same call may work later."""


class StoreLockedError(StoreUnavailableError):
    """Another program held a lock on the store or a warehouse for longer than we wait."""


@contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn a failure to write an operator's file into plain words."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Check the folder, "
            "its permissions and its free space."
        ) from error
