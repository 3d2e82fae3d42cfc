"""Which stored row, if any, a new row is a revision of.

A row's key is its slot. A revision takes over the slot of the row that it replaces, even when a login has
changed its ids, so the history of one event always lies under one key.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import count

from quantab_platform.domain.batch import DERIVED_MARK, SLOT_MARK
from quantab_platform.domain.ids import REVISION_US
from quantab_platform.store.events.rows import Record


class Slots:
    """The standing rows that some new rows may revise, kept up to date as those take their places."""

    def __init__(self, stored: Iterable[Record]) -> None:
        self._standing: dict[tuple[int, int, str], Record] = {}
        self._by_id: dict[tuple[int, str, int], dict[tuple[int, int, str], None]] = defaultdict(dict)
        for record in stored:
            self.put(record)

    def put(self, record: Record) -> None:
        self._standing[record.key] = record
        for name in _names(record):
            self._by_id[name][record.key] = None

    def place(self, new: Record) -> tuple[Record, Record | None]:
        """The row under the key that it belongs at, and the row that stands there."""
        keys = (key for name in _names(new) for key in self._by_id.get(name, ()))
        versions = [old for key in keys if _is_same_event(old := self._standing[key], new)]
        if not versions:
            return self._in_free_slot(new), None
        # A row that is not older comes first, so that sending the same rows again changes nothing.
        old = min(
            versions, key=lambda old: (old.client_us < new.client_us, abs(old.client_us - new.client_us))
        )
        # What was reported before a logout stays that user's.
        user_key = new.user_key or old.user_key
        return new._replace(owner_key=old.owner_key, identity=old.identity, user_key=user_key), old

    def _in_free_slot(self, new: Record) -> Record:
        numbers, identity = count(2), new.identity
        while (new.stream_id, new.owner_key, identity) in self._standing:
            identity = f"{new.identity}{SLOT_MARK}{next(numbers)}"
        return new._replace(identity=identity)


def _names(record: Record) -> list[tuple[int, str, int]]:
    """What a row can be found by. Only an event id is the same for both of a person's ids."""
    has_event_id = record.value is not None and not record.identity.startswith(DERIVED_MARK)
    keys = (record.user_key, record.anonymous_key) if has_event_id else (record.owner_key,)
    return [(record.stream_id, record.event_id, key) for key in keys if key]


def _is_same_event(old: Record, new: Record) -> bool:
    if abs(old.client_us - new.client_us) > REVISION_US:
        return False
    if old.user_key and new.user_key:
        return old.user_key == new.user_key
    return old.anonymous_key == new.anonymous_key
