"""Some of one arm's events as arrays, and how those arrays are filled."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantab_platform.evidence.stored.cohort import NEVER
from quantab_platform.stats.reduce.passes import chunks, pieces, tally
from quantab_platform.store.blocks.encoding import Floats, Integers

_HUGE_PAGE = 2 << 20
_RUN = 1 << 14


class Spans(NamedTuple):
    """The first and last time in each run of a piece's events. They come a day's block at a time."""

    first_us: Integers
    last_us: Integers


class Seen(NamedTuple):
    """A piece's first `rows` by user code: how many `events` each has, and the time of their last, or -1."""

    rows: int = 0
    events: NDArray[Any] = np.empty(0, np.uint8)
    last_us: Integers = np.empty(0, np.int64)

    def renumbered(self, codes: NDArray[np.int32]) -> "Seen":
        [old] = (codes[: len(self.events)] >= 0).nonzero()
        new, size = codes.take(old).astype(np.intp), int(codes.max(initial=-1)) + 1
        events, last_us = np.zeros(size, self.events.dtype), np.full(size, -1)
        events[new], last_us[new] = self.events.take(old), self.last_us.take(old)
        return Seen(int(events.sum()), events, last_us)


class Piece(NamedTuple):
    """Some of one arm's events. `labels` has codes for each dimension, and lacks those that no event has."""

    users: NDArray[np.int32]
    values: Floats
    times: Integers
    labels: Mapping[str, NDArray[Any]]
    seen: Seen = Seen()

    @property
    def columns(self) -> list[NDArray[Any]]:
        return [self.users, self.values, self.times, *self.labels.values()]

    def take(self, rows: NDArray[np.intp]) -> "Piece":
        labels = {name: codes.take(rows) for name, codes in self.labels.items()}
        return Piece(self.users.take(rows), self.values.take(rows), self.times.take(rows), labels)

    def events(self, size: int) -> NDArray[Any]:
        """How many events each of so many users has."""
        events = tally(pieces(self.users[self.seen.rows :]), size, len(self.users))
        events[: len(self.seen.events)] += self.seen.events
        return events

    def last_us(self, size: int, until_us: int) -> Integers:
        """Each user's latest time up to one; 0 if they have only later ones, and -1 if none at all."""
        seen = self.seen if self.seen.last_us.max(initial=-1) <= until_us else Seen()
        last = np.concatenate([seen.last_us, np.full(size - len(seen.last_us), -1)])
        rest = slice(seen.rows, None)
        for users, times in zip(pieces(self.users[rest]), pieces(self.times[rest]), strict=True):
            due = np.where(times > until_us, 0, times) if times.max(initial=0) > until_us else times
            np.maximum.at(last, users.astype(np.intp), due)
        return last

    def spans(self) -> Spans:
        starts = np.arange(0, len(self.times), _RUN)
        return Spans(np.minimum.reduceat(self.times, starts), np.maximum.reduceat(self.times, starts))

    def during(self, start_us: int, end_us: int, spans: Spans) -> "Piece":
        """The events from one time and before another. Only the runs that can have any are searched."""
        rows = [np.empty(0, np.intp)]
        for first in _RUN * np.flatnonzero((spans.last_us >= start_us) & (spans.first_us < end_us)):
            times = self.times[first : first + _RUN]
            rows.append(first + np.flatnonzero((times >= start_us) & (times < end_us)))
        return self.take(np.concatenate(rows))

    def label(self, dimension: str) -> NDArray[Any]:
        return self.labels[dimension] if dimension in self.labels else np.zeros(len(self.users), np.uint8)


class Filling:
    """A piece that is filled in place, since joining small ones would touch all its memory twice.

    `room` is the number of events to expect. Room that is never filled costs no memory. A shallow copy goes
    on in the same arrays, and so overwrites what an earlier copy added.
    """

    def __init__(self, room: int) -> None:
        self._room, self._size, self._seen = room, 0, Seen()
        self._whole = Piece(np.empty(0, np.int32), np.empty(0), np.empty(0, np.int64), {})

    def emptied(self, room: int) -> "Filling":
        """One that starts again in the same arrays. New memory can cost more than the filling."""
        again = Filling(room)
        again._whole = self._whole._replace(labels={})
        return again

    def extend(self, rows: int, labels: Mapping[str, np.dtype[Any]]) -> Piece:
        """Add rows for the caller to fill, with codes of these types. Other dimensions are not set there."""
        start, self._size = self._size, self._size + rows
        if self._size > self._room:
            self._room = 2 * self._size

        def widened(column: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
            if len(column) >= self._size and column.dtype == dtype:
                return column
            wider, filled = np.zeros(self._room, dtype), column[:start]
            wider[: len(filled)] = filled
            return wider

        arrays: tuple[NDArray[Any], ...] = self._whole[:3]
        known = self._whole.labels
        users, values, times = (widened(column, column.dtype) for column in arrays)
        types = {name: column.dtype for name, column in known.items()} | dict(labels)
        codes = {name: widened(known.get(name, np.empty(0)), dtype) for name, dtype in types.items()}
        self._whole = Piece(users, values, times, codes)
        for name in codes.keys() - labels.keys():
            codes[name][start : self._size] = 0
        return self._from(start)

    def settle(self, size: int) -> None:
        """Sum up the events so far for each of so many users, so that its copies need add only their own."""
        if self._seen.rows < self._size:
            self._seen = Seen(self._size, self.piece.events(size), self.piece.last_us(size, NEVER))

    def renumber(self, codes: NDArray[np.int32]) -> None:
        """Give each user the code that stands at their own, and drop the events of those who get -1."""
        if np.array_equal(codes, np.arange(len(codes), dtype=codes.dtype)):
            return
        piece, self._seen = self.piece, self._seen.renumbered(codes)
        for chunk in chunks(self._size):
            piece.users[chunk] = codes.take(piece.users[chunk])
        if codes.min() < 0:
            stays = piece.users >= 0
            self._size = int(np.count_nonzero(stays))
            for column in piece.columns:
                column[: self._size] = column[stays]

    @property
    def bytes(self) -> int:
        """The memory that its events take. A large array gets that a huge page at a time."""
        columns, tables = self._whole.columns, self._seen.events.nbytes + self._seen.last_us.nbytes
        return tables + sum(
            min(column.nbytes, self._size * column.itemsize + _HUGE_PAGE) for column in columns
        )

    @property
    def piece(self) -> Piece:
        return self._from(0)._replace(seen=self._seen)

    def _from(self, start: int) -> Piece:
        rows, (users, values, times, labels, _) = slice(start, self._size), self._whole
        return Piece(
            users[rows], values[rows], times[rows], {name: codes[rows] for name, codes in labels.items()}
        )
