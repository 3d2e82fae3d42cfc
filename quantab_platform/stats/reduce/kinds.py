"""An arm's users, counted by their number of events and by how many of those lie below a threshold."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.passes import rows_where, tally
from quantab_platform.stats.reduce.protocol import Activity, Ints

# Users with up to this many events are counted in a table. The busy few are sorted.
_MOST_EVENTS = 0xFF


class Kinds:
    """A table of those two counts. As the threshold moves, only the users it passes are counted again."""

    def __init__(self, counts: NDArray[Any], activity: Activity) -> None:
        self._counts, self._width = counts, min(activity.busiest, _MOST_EVENTS) + 1
        self._busy = np.flatnonzero(counts >= self._width)
        listed = activity.sizes < self._width
        self._users = np.zeros(self._width, np.int64)
        self._users[activity.sizes[listed]] = activity.counts[listed]
        # The table leaves out its diagonal, which is whoever is in no other column. All users start there.
        self._below, self._table = counts, np.zeros((self._width, self._width), np.int64)

    def without(self, members: Ints, below: NDArray[Any]) -> tuple[Ints, Ints]:
        """Give the distinct `paired` counts of all users but `members`, rising, and how many have each."""
        self._move(below)
        table = self._table.copy()
        np.fill_diagonal(table, self._users - table.sum(axis=1))
        table -= self._tally([members], below)
        events, under = table.nonzero()
        busy = np.setdiff1d(self._busy, members[self._counts[members] >= self._width], assume_unique=True)
        pairs, copies = np.unique(paired(self._counts[busy], below[busy]), return_counts=True)
        return np.concatenate([paired(events, under), pairs]), np.concatenate([table[events, under], copies])

    def _move(self, below: NDArray[Any]) -> None:
        # A move tallies a user twice, so a long one is dearer than starting again.
        if 2 * np.count_nonzero(below != self._below) > np.count_nonzero(below != self._counts):
            self._below, self._table[:] = self._counts, 0
        moved = [*rows_where(lambda chunk: below[chunk] != self._below[chunk], len(below))]
        self._table += self._tally(moved, below)
        if self._below is not self._counts:
            self._table -= self._tally(moved, self._below)
        np.fill_diagonal(self._table, 0)
        self._below = below

    def _tally(self, users: list[Ints], below: NDArray[Any]) -> Ints:
        def cells(some: Ints) -> NDArray[Any]:
            events = self._counts.take(some)
            found: NDArray[Any] = events.astype(np.uint16) * np.uint16(self._width) + below.take(some).astype(
                np.uint16
            )
            return found[events < self._width] if len(self._busy) else found

        table = tally(map(cells, users), self._table.size, len(below))
        return table.astype(np.int64).reshape(self._table.shape)


def paired(events: NDArray[Any], below: NDArray[Any]) -> Ints:
    """Put users' counts of all events and of those below a threshold in one word each."""
    pairs: Ints = events.astype(np.int64) << 32 | below
    return pairs


def unpaired(pairs: Ints) -> tuple[Ints, Ints]:
    return np.divmod(pairs, 1 << 32)
