"""The values that many events in memory share."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.arm_columns import ArmColumns
from quantab_platform.stats.reduce.distribution import Distribution, open_all
from quantab_platform.stats.reduce.passes import chunks, for_both, tally
from quantab_platform.stats.reduce.protocol import Cells, Floats, Ints, Pair

# A pass that counts every cell is tried before sorting more than this share of the events.
_DEAR_SHARE = 0.02
_MOST_CELLS = 1 << 21


def common_values(
    arms: Pair[ArmColumns], low: float, high: float, origin: float, width: float, least: int
) -> Cells:
    """Answer `Reducer.common_values`."""

    def cell(values: Any) -> Any:
        return np.floor((values - origin) / width)

    parts = [arm.distribution for arm in arms]
    dear = sum(part.lumped([low], [high]) for part in parts) > _DEAR_SHARE * sum(
        part.events for part in parts
    )
    if dear and high - low < _MOST_CELLS * width and _fullest(arms, low, high, origin, width) < least:
        return Cells(np.empty(0), np.empty(0, np.int64))
    open_all(parts, [low], [high])
    spans = [_Span(part, low, high, cell) for part in parts]
    cells = np.unique(np.concatenate([span.candidates(least) for span in spans]))

    def common(some: Floats) -> tuple[Floats, Ints]:
        found = [span.contents(some, origin + some * width, width) for span in spans]
        smallest, counts = np.minimum(found[0][0], found[1][0]), found[0][1] + found[1][1]
        return smallest[counts >= least], counts[counts >= least]

    return Cells(
        *map(np.concatenate, zip(*(common(cells[chunk]) for chunk in chunks(len(cells))), strict=True))
    )


class _Span:
    """The part of a distribution from `low` to `high`, which must be open."""

    def __init__(self, whole: Distribution, low: float, high: float, cell: Callable[[Any], Any]) -> None:
        self._whole, self._cell, self._start = whole, cell, whole.values.searchsorted(low, "left")
        self._values = whole.values[self._start : whole.values.searchsorted(high, "right")]

    def candidates(self, least: int) -> Floats:
        """Give some cells, among which are all that hold half of `least` events here."""
        # Two neighbours of a sparse sample fall in such a cell.
        stride = (least + 1) // 4 if self._whole.counts is None else 0
        cells: Floats = self._cell(self._values[:: max(stride, 1)])
        return cells[1:][cells[1:] == cells[:-1]] if stride else cells

    def contents(self, cells: Floats, edges: Floats, width: float) -> tuple[Floats, Ints]:
        """Give each cell's smallest value, which is infinite if it has none, and its number of events."""
        if not (len(self._values) and len(cells)):
            return np.full(len(cells), np.inf), np.zeros(len(cells), np.int64)
        starts, stops = self._first_in(cells, edges), self._first_in(cells + 1, edges + width)
        counts = self._whole.before(self._start + stops) - self._whole.before(self._start + starts)
        return np.where(stops > starts, self._values.take(starts, mode="clip"), np.inf), counts.astype(
            np.int64
        )

    def _first_in(self, cells: Floats, edges: Floats) -> NDArray[np.intp]:
        """Find the first value in or after each cell. Rounding can put a value at the edge on either side."""
        ordered, cell = self._values, self._cell
        first = ordered.searchsorted(edges)
        early = (first < len(ordered)) & (cell(ordered.take(first, mode="clip")) < cells)
        late = (first > 0) & (cell(ordered[first - 1]) >= cells)
        for index in np.flatnonzero(early | late):
            first[index] = bisect_left(ordered, cells[index], key=cell)
        return first


def _fullest(arms: Pair[ArmColumns], low: float, high: float, origin: float, width: float) -> int:
    """Count the events in the fullest cell. Continuous values leave all cells thin, and so need no order."""
    first, last = np.floor((np.array([low, high]) - origin) / width)
    events = sum(len(arm.values) for arm in arms)

    def cells(arm: ArmColumns) -> Iterator[Floats]:
        for rows in arm.rows_between(math.nextafter(low, -math.inf), high):
            part = arm.values.take(rows)
            part -= origin
            part /= width
            yield np.subtract(np.floor(part, out=part), first, out=part)

    counts = for_both(lambda arm: tally(cells(arms[arm]), int(last - first) + 1, events), events)
    return int(np.add(*counts).max())
