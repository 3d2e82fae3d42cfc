"""The distribution of events in memory, with as little sorting as the questions allow.

A sample only chooses the way and the scale. If it misleads, more is sorted, and the answers are the same.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import ior

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.distribution import Distribution, ranks
from quantab_platform.stats.reduce.passes import Rows, chunks, for_each, pieces, rows_between, rows_where
from quantab_platform.stats.reduce.protocol import Floats, Ints, Numbers

# Fewer events than this are sorted whole.
_MANY_EVENTS = 250_000
# An odd stride is less likely to fall in step with a pattern in the rows.
_STRIDE = 61
_BUCKET_BITS = 13
# A question opens this many times √events to either side, since lumps only tell roughly where it falls.
_MARGIN = 1
# An arm's quantile opens further, since questions about its interval come next: by this many standard errors
# of its rank, as they would be for independent events.
_AHEAD = 18
# That is enough up to this design effect. Past it the opening widens as the interval does, to twice at most.
_USUAL_DESIGN = 16
# A selection looks this many standard errors of a sample's rank to either side.
_SURE = 4
# After this many passes, or for more than this share of the events, one sort of them all is cheaper.
_MOST_PASSES = 24
_MOST_OPEN = 0.25
# A range with under this share of the events is quicker to find by their buckets.
_NARROW = 0.08
# Up to this many runs of buckets, a comparison with each is quicker than looking keys up.
_FEW_RUNS = 3
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTE = np.uint64(0xFF)


@dataclass(frozen=True)
class Weighted:
    """Events' values. With `places`, an event counts for `weights[place]`, and otherwise for one."""

    values: Floats
    places: NDArray[np.uint8] | None = None
    weights: Floats | None = None

    def add(self, rows: Rows, keys: Ints, sums: Floats) -> None:
        """Add what these rows count for to the sums at their keys."""
        if self.places is None or self.weights is None:
            np.add.at(sums, keys, 1.0)
        else:
            # A sum for each chunk rounds less than one running total.
            sums += np.bincount(keys, self.weights.take(self.places[rows]), len(sums))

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


def distribution(events: Weighted, design_effect: float = 1.0) -> Distribution:
    """Sort a few events, count many that mostly repeat, and put any others in buckets.

    `design_effect` is about the most by which users' clustering multiplies a variance.
    """
    size = len(events.values)
    if size >= _MANY_EVENTS:
        sample = events.values[::_STRIDE]
        distinct, copies = np.unique(sample, return_counts=True)
        # The share that a sample holds only once is about the share of all events that it has not seen.
        if 2 * np.count_nonzero(copies == 1) < len(sample):
            return Distribution(*_counted(events, distinct[copies.argsort(kind="stable")]), events=size)
        if (scale := Scale(distinct, _BUCKET_BITS)).is_sound:
            return Bucketed(events, scale, _AHEAD * math.sqrt(np.clip(design_effect / _USUAL_DESIGN, 1, 4)))
    return Distribution(*events.sorted(), events=size)


def selected(parts: Sequence[Floats], levels: Numbers) -> Floats | None:
    """Give quantiles of one or two parts' union in a single pass, if a sample puts them in a narrow range."""
    events = sum(map(len, parts))
    if events < _MANY_EVENTS or not len(levels):
        return None
    wanted, sample = ranks(levels, events), np.sort(np.concatenate([part[::_STRIDE] for part in parts]))
    places = wanted / events * len(sample)
    margins = _SURE * np.sqrt(places * (1 - wanted / events) + 1)
    first, last = int((places - margins).min()), int((places + margins).max())
    low, high = sample[first] if first > 0 else -math.inf, sample[last] if last < len(sample) else math.inf
    if sample.searchsorted(high, "right") - sample.searchsorted(low) > _NARROW * len(sample):
        return None

    def split(side: int) -> tuple[int, Floats]:
        below, inside = 0, []
        for piece in pieces(parts[side]):
            under = piece < low
            below += int(np.count_nonzero(under))
            inside.append(piece.compress((piece <= high) ^ under))
        return below, np.concatenate(inside)

    counts, found = zip(*for_each(split, len(parts), events * (len(parts) - 1)), strict=True)
    inside, at = np.sort(np.concatenate(found)), wanted - 1 - sum(counts)
    return inside.take(at) if at.min() >= 0 and at.max() < len(inside) else None


def _counted(events: Weighted, known: Floats) -> tuple[Floats, Floats]:
    """Count the `known` values in a hash table, where a later one takes an earlier's slot. Sort the rest."""
    bits = min(len(known).bit_length() + 4, 18)

    def slots(values: Floats) -> Ints:
        hashes = values.view(np.uint64) * _GOLDEN
        hashes >>= np.uint64(64 - bits)
        return hashes.view(np.int64)

    table, sums = np.full(1 << bits, np.nan), np.zeros((1 << bits) + 1)
    table[slots(known)] = known
    others = []
    for chunk in chunks(len(events.values)):
        keys = slots(events.values[chunk])
        [missed] = (table.take(keys) != events.values[chunk]).nonzero()
        keys[missed] = len(table)
        events.add(chunk, keys, sums)
        others.append(missed + chunk.start)
    [used] = sums[:-1].nonzero()
    used = used[table[used].argsort()]
    rest = _distinct(*events.sorted(np.concatenate(others)))
    values, counts = np.concatenate([(table[used], sums[used]), rest], axis=1)
    # A stable sort finds the two runs, and only merges them.
    order = values.argsort(kind="stable")
    return _distinct(values[order], counts[order])


def _distinct(values: Floats, weights: Floats | None) -> tuple[Floats, Floats]:
    """List each of some rising values once, with what its copies count for."""
    [starts] = np.concatenate([[True], values[1:] != values[:-1]])[: len(values)].nonzero()
    if weights is None:
        return values[starts], np.diff(starts, append=len(values)).astype(np.float64)
    return values[starts], np.add.reduceat(weights, starts)


class Scale:
    """Numbered buckets of values: about even over a sample's body, and ever wider along its upper tail.

    A bucket is the leading bits of a value's distance from an origin, so a larger value never has an
    earlier one. The first and the last take everything beyond the sample. No number is above 2 ** `bits`.
    """

    def __init__(self, sample: Floats, bits: int) -> None:
        trimmed = len(sample) // 1000
        self._low, middle, self._high = sample[[trimmed, len(sample) // 2, -1 - trimmed]].tolist()
        self._origin = math.nextafter(self._low - (middle - self._low) / 4, -math.inf)
        first, last = (np.array([self._low, self._high]) - self._origin).view(np.int64).tolist()
        self._shift = max((last - first).bit_length() - bits, 1)
        self._first, self._last = first >> self._shift, last >> self._shift

    @cached_property
    def middles(self) -> Floats:
        numbers = np.arange(self._first, self._last + 1)
        distances: Floats = ((2 * numbers + 1) << (self._shift - 1)).view(np.float64)
        return distances + self._origin

    @property
    def is_sound(self) -> bool:
        """Whether every bucket has a middle. Values that differ only in their last bits leave no room."""
        return np.array_equal(self.buckets(self.middles), np.arange(len(self.middles)))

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

    def __init__(self, events: Weighted, scale: Scale, ahead: float) -> None:
        self._source, self._scale, self._ahead, self._passes = events, scale, ahead, 0
        self._keys, sums = np.empty(len(events.values), np.uint16), np.zeros(len(scale.middles))
        for chunk in chunks(len(events.values)):
            self._keys[chunk] = keys = scale.buckets(events.values[chunk])
            events.add(chunk, keys, sums)
        self._lumps, self._edges = sums, np.concatenate([[0], sums.cumsum()])
        self._opened = np.zeros(len(sums), bool)
        self._opened_rows, self._opened_keys = np.empty(0, np.intp), np.empty(0, np.uint16)
        super().__init__(scale.middles[sums > 0], sums[sums > 0], events=len(events.values))

    def lumped(self, lows: Numbers, highs: Numbers) -> float:
        return float(sum(self._lumps[span].sum() for span in self._spans(lows, highs)))

    def open(self, lows: Numbers, highs: Numbers) -> None:
        spans = self._spans(lows, highs)
        self._open(spans, [_MARGIN * math.sqrt(self.events)] * len(spans))

    def is_open_at(self, levels: Numbers) -> bool:
        return not any(self._lumps[span].any() for span in self._spans_at(ranks(levels, self.events)))

    def quantiles(self, levels: Numbers, step: float = 0.0) -> Floats:
        wanted = ranks(levels, self.events)
        self._open(self._spans_at(wanted), self._ahead * np.sqrt(wanted * (1 - wanted / self.events)))
        return super().quantiles(levels, step)

    def rows_between(self, low: float, high: float) -> Iterator[NDArray[np.intp]]:
        """Do as `passes.rows_between` does, by the events' keys where that spares reading their values."""
        values, [span] = self._source.values, self._spans([low], [high])
        # The buckets from start to stop lie wholly inside.
        start, stop = span.start + math.isfinite(low), span.stop - math.isfinite(high)
        if low < high and self._opened[span.start : start].all() and self._opened[stop : span.stop].all():
            known = _within(self._opened_keys, span.start, span.stop)
            if not self._opened[start:stop].all():
                yield from self._rows([[start, stop]])
                known &= ~_within(self._opened_keys, start, stop)
            rows = self._opened_rows.compress(known)
        elif low < high and self._edges[span.stop] - self._edges[span.start] < _NARROW * self.events:
            rows = np.concatenate([*self._rows([[span.start, span.stop]])])
        else:
            yield from rows_between(values, low, high)
            return
        yield from map(rows.take, rows_between(values.take(rows), low, high))

    def _spans(self, lows: Numbers, highs: Numbers) -> list[slice]:
        """Give the buckets from each low's to its high's."""
        firsts, lasts = self._scale.buckets(np.array([lows, highs], np.float64)).tolist()
        return [slice(first, last + 1) for first, last in zip(firsts, lasts, strict=True)]

    def _spans_at(self, wanted: Ints) -> list[slice]:
        """Give the bucket that holds each rank."""
        return [slice(stop - 1, stop) for stop in self._edges.searchsorted(wanted).tolist()]

    def _open(self, spans: list[slice], margins: Numbers) -> None:
        """Open each span that holds a lump, and its margin of events to either side."""
        opening = np.zeros(len(self._lumps), bool)
        for span, margin in zip(spans, margins, strict=True):
            if self._lumps[span].any():
                start, stop = self._edges.searchsorted(
                    self._edges[[span.start, span.stop]] + [-margin, margin]
                )
                opening[max(start - 1, 0) : max(stop, span.stop)] = True
        if not opening.any():
            return
        self._passes += 1
        if self._passes > _MOST_PASSES or self._lumps[opening].sum() > _MOST_OPEN * self.events:
            self._lumps[:] = 0
            self._hold(*self._source.sorted())
        else:
            self._fill(opening & ~self._opened)

    def _fill(self, opening: NDArray[np.bool_]) -> None:
        """Put the events of some buckets in place of their lumps."""
        ends = np.flatnonzero(np.diff(opening, prepend=False, append=False))
        rows = np.concatenate([*self._rows(ends.reshape(-1, 2).tolist())])
        self._opened_rows = np.concatenate([self._opened_rows, rows])
        self._opened_keys = np.concatenate([self._opened_keys, self._keys.take(rows)])
        self._opened[opening], self._lumps[opening] = True, 0
        assert self.counts is not None
        # Cut the old and the new at the ends of the runs, and take the pieces from each in turn.
        old, new = (
            np.split(np.array(held), self._scale.buckets(held[0]).searchsorted(ends), axis=1)
            for held in ((self.values, self.counts), _distinct(*self._source.sorted(rows)))
        )
        old[1::2] = new[1::2]
        self._hold(*np.concatenate(old, axis=1))

    def _rows(self, runs: list[list[int]]) -> Iterator[NDArray[np.intp]]:
        """Find the events in the buckets from each start and before its stop."""
        table = np.zeros(len(self._lumps), bool)
        for start, stop in runs:
            table[start:stop] = True

        def marks(chunk: slice) -> NDArray[np.bool_]:
            if len(runs) > _FEW_RUNS:
                return table.take(self._keys[chunk], mode="wrap")
            return reduce(ior, (_within(self._keys[chunk], *run) for run in runs))

        return rows_where(marks, self.events)


def _within(keys: NDArray[np.uint16], start: int, stop: int) -> NDArray[np.bool_]:
    # An earlier key wraps round to a large number.
    return keys - start < stop - start
