"""What a process remembers of data that never changes, within a bound."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from itertools import count
from typing import Any, NamedTuple

import sqlalchemy as sa

from quantab_platform.store.tables import counter, imports

MOST_BYTES = 512 << 20
_MOST_OFFERS = 50_000
# Roughly what Python needs for an entry and its key.
_ENTRY_BYTES = 1_000
_NEWEST_IMPORT = sa.select(imports.c.started_us).order_by(imports.c.id.desc()).limit(1)
_LINEAGE = sa.select(counter.c.salt, _NEWEST_IMPORT.scalar_subquery())


class _Entry(NamedTuple):
    value: Any
    bytes: int
    used: int


class Cache:
    """Values by key, which threads may share. Either the key fixes the content, or the caller checks it.

    A value is kept when it is offered for the second time, so a command that reads once holds nothing. It
    displaces only what has gone unused since the first, so a scan that is too large keeps a steady part.
    """

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes, self._lock, self._ticks = most_bytes, threading.Lock(), count()
        self._entries = OrderedDict[Hashable, _Entry]()
        self._offered = OrderedDict[int, int]()
        self._lineage: object = None
        self.bytes = 0

    def follow(self, connection: sa.Connection) -> None:
        """Start afresh after any import: a store that was restored or made anew gives out old ids again."""
        if (lineage := tuple(connection.execute(_LINEAGE).one())) != self._lineage:
            self.clear()
            self._lineage = lineage

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._offered.clear()
            self.bytes = 0

    def get(self, key: Hashable) -> Any:
        """The value, or None."""
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return None
            self._entries[key] = entry._replace(used=next(self._ticks))
            return entry.value

    def offer(self, key: Hashable, value: object, size: int) -> None:
        """Keep a value of so many bytes, if it earns its place. It replaces any other under its key."""
        size += _ENTRY_BYTES
        with self._lock:
            before = self._offered.pop(hash(key), None)
            if old := self._entries.pop(key, None):
                # It has earned its place, and may grow at any other's expense.
                self.bytes, before = self.bytes - old.bytes, next(self._ticks)
            if size > self._most_bytes:
                return
            if before is not None and self._make_room(size, before):
                self._entries[key] = _Entry(value, size, next(self._ticks))
                self.bytes += size
                return
            self._offered[hash(key)] = next(self._ticks)
            if len(self._offered) > _MOST_OFFERS:
                self._offered.popitem(last=False)

    def _make_room(self, size: int, unused_since: int) -> bool:
        while self.bytes + size > self._most_bytes:
            if next(iter(self._entries.values())).used > unused_since:
                return False
            self.bytes -= self._entries.popitem(last=False)[1].bytes
        return True
