"""Which stored row, if any, a new row is a revision of.

A row's key is its slot. A revision takes over the slot of the row that it replaces, even when a login has
changed its ids, so the history of one event always lies under one key.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

from quantab_platform.domain.batch import DERIVED_MARK, SLOT_MARK
from quantab_platform.domain.ids import REVISION_US
from quantab_platform.store.events.rows import Record


class Slots:
    """The slots that the rows of one batch have taken so far."""

    def __init__(self) -> None:
        self._taken: dict[tuple[int, int, str], Record] = {}
        self._of_rivals: dict[tuple[int, str, int], list[tuple[int, int, str]]] = defaultdict(list)

    def place(self, new: Record, stored: Sequence[Record]) -> tuple[Record, Record | None]:
        """The row under the key that it belongs at, and the row that stands there.

        `stored` are the rows with its identity, in any slot, that were stored under one of its ids.
        """
        standing = [self._taken.get(record.key, record) for record in stored]
        if self._of_rivals:
            standing += [self._taken[key] for name in _names(new) for key in self._of_rivals.get(name, ())]
        versions = [old for old in standing if _is_same_event(old, new)]
        if not versions:
            return self._in_free_slot(new, stored), None
        if len(versions) > 1:
            # The nearest that is not older comes first, so that sending the same rows again changes nothing.
            versions.sort(key=lambda old: (old.client_us < new.client_us, abs(old.client_us - new.client_us)))
        old = versions[0]
        # What was reported before a logout stays that user's.
        user_key = new.user_key or old.user_key
        if (old.key, user_key) != (new.key, new.user_key):
            new = new._replace(owner_key=old.owner_key, identity=old.identity, user_key=user_key)
        return new, old

    def take(self, record: Record, *, has_rivals: bool) -> None:
        """Note that a row now stands. Its rivals in the batch find it by its ids."""
        self._taken[record.key] = record
        for name in _names(record) if has_rivals else ():
            self._of_rivals[name].append(record.key)

    def _in_free_slot(self, new: Record, stored: Sequence[Record]) -> Record:
        numbers, identity, used = count(2), new.identity, {record.key for record in stored}
        while (key := (new.stream_id, new.owner_key, identity)) in used or key in self._taken:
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
