"""The distribution of events in memory, with as little sorting as the questions allow.

A sample only chooses the way and the scale. If it misleads, more is sorted, and the answers are the same.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import ior
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.distribution import Distribution
from quantab_platform.stats.reduce.passes import Rows, chunks, rows_between, rows_where
from quantab_platform.stats.reduce.protocol import Floats, Ints, Numbers

# Fewer events than this are sorted whole.
_MANY_EVENTS = 250_000
# An odd stride is less likely to fall in step with a pattern in the rows.
_STRIDE = 61
_BUCKET_BITS = 13
# A question opens this many times √events to either side, which is where the next ones usually fall.
_MARGIN = 4
# After this many passes, or for more than this share of the events, one sort of them all is cheaper.
_MOST_PASSES = 24
_MOST_OPEN = 0.25
# A range with under this share of the events is quicker to find by their buckets.
_NARROW = 0.03
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTE = np.uint64(0xFF)


@dataclass(frozen=True)
class Weighted:
    """Events' values. With `places`, an event counts for `weights[place]`, and otherwise for one."""

    values: Floats
    places: NDArray[np.uint8] | None = None
    weights: Floats | None = None

    def sums(self, rows: Rows, keys: Ints, size: int) -> NDArray[Any]:
        """Add up what these rows count for, by their keys."""
        if self.places is None or self.weights is None:
            return np.bincount(keys, minlength=size)
        return np.bincount(keys, self.weights.take(self.places[rows]), size)

    def sorted(self, rows: Rows = slice(None)) -> tuple[Floats, Floats | None]:
        """Give these rows' values in rising order, with their weights if they have any."""
        values = self.values[rows]
        if self.places is None or self.weights is None:
            return np.sort(values), None
        # Values sort ten times as fast as indices, so each place rides in its value's last byte.
        packed = (values + 0.0).view(np.uint64) & ~_LOW_BYTE | self.places[rows]
        packed.view(np.float64).sort()
        weights = self.weights.take(packed.astype(np.uint8))
        kept = slice(None) if self.weights.all() else weights > 0
        return np.sort(values)[kept], weights[kept]


def distribution(events: Weighted) -> Distribution:
    """Sort a few events, count many that mostly repeat, and put any others in buckets."""
    size = len(events.values)
    if size >= _MANY_EVENTS:
        sample = events.values[::_STRIDE]
        distinct, copies = np.unique(sample, return_counts=True)
        # The share that a sample holds only once is about the share of all events that it has not seen.
        if 2 * np.count_nonzero(copies == 1) < len(sample):
            return Distribution(*_counted(events, distinct[copies.argsort(kind="stable")]), events=size)
        if (scale := _Scale(distinct)).is_sound:
            return Bucketed(events, scale)
    return Distribution(*events.sorted(), events=size)


def _counted(events: Weighted, known: Floats) -> tuple[Floats, NDArray[Any]]:
    """Count the `known` values in a hash table, where a later one takes an earlier's slot. Sort the rest."""
    bits = min(len(known).bit_length() + 4, 18)

    def slots(values: Floats) -> Ints:
        hashes = values.view(np.uint64) * _GOLDEN
        hashes >>= np.uint64(64 - bits)
        return hashes.view(np.int64)

    table, sums = np.full(1 << bits, np.nan), np.zeros(1 << bits)
    table[slots(known)] = known
    others = []
    for chunk in chunks(len(events.values)):
        keys = slots(events.values[chunk])
        [missed] = (table.take(keys) != events.values[chunk]).nonzero()
        keys[missed] = len(table)
        sums += events.sums(chunk, keys, len(table) + 1)[:-1]
        others.append(missed + chunk.start)
    [used] = sums.nonzero()
    used = used[table[used].argsort()]
    return _merged(table[used], sums[used], *events.sorted(np.concatenate(others)))


def _merged(
    values: Floats, counts: NDArray[Any], more: Floats, weights: Floats | None
) -> tuple[Floats, Floats]:
    """Join two rising runs of values, and list each value once."""
    values = np.concatenate([values, more])
    counts = np.concatenate([counts, np.ones(len(more)) if weights is None else weights])
    # A stable sort finds the two runs, and only merges them.
    order = values.argsort(kind="stable")
    values = values[order]
    [starts] = np.concatenate([[True], values[1:] != values[:-1]]).nonzero()
    return values[starts], np.add.reduceat(counts[order], starts)


class _Scale:
    """Numbered buckets of values: about even over a sample's body, and ever wider along its upper tail.

    A bucket is the leading bits of a value's distance from an origin, so a larger value never has an
    earlier one. The first and the last take everything beyond the sample.
    """

    def __init__(self, sample: Floats) -> None:
        trimmed = len(sample) // 1000
        self._low, middle, self._high = sample[[trimmed, len(sample) // 2, -1 - trimmed]].tolist()
        self._origin = math.nextafter(self._low - (middle - self._low) / 4, -math.inf)
        first, last = (np.array([self._low, self._high]) - self._origin).view(np.int64).tolist()
        self._shift = max((last - first).bit_length() - _BUCKET_BITS, 1)
        self._first = first >> self._shift
        numbers = np.arange(self._first, (last >> self._shift) + 1)
        self.middles = ((2 * numbers + 1) << (self._shift - 1)).view(np.float64) + self._origin
        # Values that differ only in their last bits leave no room for a middle in every bucket.
        self.is_sound = np.array_equal(self.buckets(self.middles), numbers - self._first)

    def buckets(self, values: Floats) -> Ints:
        distances = values.clip(self._low, self._high)
        distances -= self._origin
        numbers = distances.view(np.int64)
        numbers >>= self._shift
        numbers -= self._first
        return numbers


class Bucketed(Distribution):
    """A distribution in which each bucket is one lump at its middle, until a question opens it.

    The count up to a value is exact once that value's own bucket is open.
    """

    def __init__(self, events: Weighted, scale: _Scale) -> None:
        self._source, self._scale, self._passes = events, scale, 0
        self._keys, sums = np.empty(len(events.values), np.uint16), np.zeros(len(scale.middles))
        for chunk in chunks(len(events.values)):
            self._keys[chunk] = keys = scale.buckets(events.values[chunk])
            sums += events.sums(chunk, keys, len(sums))
        self._sums, self._through, self._closed = sums, sums.cumsum(), sums > 0
        super().__init__(scale.middles[self._closed], sums[self._closed], events=len(events.values))

    def lumped(self, low: float, high: float) -> float:
        first, last = self._scale.buckets(np.array([low, high]))
        return float(self._sums[first : last + 1][self._closed[first : last + 1]].sum())

    def open(self, lows: Numbers, highs: Numbers) -> bool:
        firsts, lasts = (self._scale.buckets(np.asarray(ends, np.float64)).tolist() for ends in (lows, highs))
        wanted, margin = np.zeros(len(self._closed), bool), _MARGIN * math.sqrt(self.events)
        for first, last in zip(firsts, lasts, strict=True):
            if self._closed[first : last + 1].any():
                start = self._through.searchsorted(self._through[first] - self._sums[first] - margin)
                stop = self._through.searchsorted(self._through[last] + margin)
                wanted[min(start, first) : max(stop, last) + 1] = True
        if not wanted.any():
            return False
        self._passes += 1
        opening = wanted & self._closed
        if self._passes > _MOST_PASSES or self._sums[opening].sum() > _MOST_OPEN * self.events:
            self._closed[:] = False
            self._hold(*self._source.sorted())
        else:
            self._closed &= ~opening
            self._fill(opening)
        return True

    def rows_between(self, low: float, high: float) -> Iterator[NDArray[np.intp]]:
        """Do as `passes.rows_between` does. A narrow range is found in a quarter of the bytes."""
        values, (first, last) = self._source.values, self._scale.buckets(np.array([low, high])).tolist()
        if self._sums[first : last + 1].sum() > _NARROW * self.events:
            return rows_between(values, low, high)
        rows = np.concatenate([*self._rows([[first, last + 1]])])
        return map(rows.take, rows_between(values.take(rows), low, high))

    def _rows(self, runs: list[list[int]]) -> Iterator[NDArray[np.intp]]:
        """Find the events in the buckets from each start and before its stop."""

        def marks(chunk: slice) -> NDArray[np.bool_]:
            # An earlier key wraps round to a large number.
            return reduce(ior, (self._keys[chunk] - start < stop - start for start, stop in runs))

        return rows_where(marks, self.events)

    def _fill(self, opening: NDArray[np.bool_]) -> None:
        """Put the events of some buckets in place of their lumps."""
        runs = np.flatnonzero(np.diff(opening, prepend=False, append=False)).reshape(-1, 2).tolist()

        rows = np.concatenate([*self._rows(runs)])
        kept = ~opening[self._scale.buckets(self.values)]
        assert self.counts is not None
        self._hold(*_merged(self.values[kept], self.counts[kept], *self._source.sorted(rows)))
