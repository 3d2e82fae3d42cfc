"""The values that many events in memory share."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.arm_columns import ArmColumns
from quantab_platform.stats.reduce.passes import for_both, rows_between, tally
from quantab_platform.stats.reduce.protocol import Cells, Floats, Pair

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
    dear = sum(part.lumped(low, high) for part in parts) > _DEAR_SHARE * sum(part.events for part in parts)
    if dear and high - low < _MOST_CELLS * width and _fullest(arms, low, high, cell) < least:
        return Cells(np.empty(0), np.empty(0, np.int64))
    spans, candidates = [], []
    for part in parts:
        part.open([low], [high])
        start, stop = part.values.searchsorted(low, "left"), part.values.searchsorted(high, "right")
        spans.append((part, start, part.values[start:stop]))
        # One arm holds half of a common cell's events, so two neighbours of a sparse sample fall in it.
        stride = (least + 1) // 4 if part.counts is None else 0
        sampled = cell(part.values[start : stop : max(stride, 1)])
        candidates.append(sampled[1:][sampled[1:] == sampled[:-1]] if stride else sampled)
    cells = np.unique(np.concatenate(candidates))
    counts, smallest = np.zeros(len(cells), np.int64), np.full(len(cells), np.inf)
    for part, start, values in spans:
        if len(values) and len(cells):
            starts, stops = (_first_in(values, at, cell, origin + at * width) for at in (cells, cells + 1))
            counts += (part.before(start + stops) - part.before(start + starts)).astype(np.int64)
            smallest = np.where(
                stops > starts, np.minimum(smallest, values.take(starts, mode="clip")), smallest
            )
    return Cells(smallest[counts >= least], counts[counts >= least])


def _fullest(arms: Pair[ArmColumns], low: float, high: float, cell: Callable[[Any], Any]) -> int:
    """Count the events in the fullest cell. Continuous values leave all cells thin, and so need no order."""
    first, last, events = cell(low), cell(high), sum(len(arm.values) for arm in arms)

    def count(arm: int) -> NDArray[Any]:
        values = arms[arm].values
        inside = map(values.take, rows_between(values, math.nextafter(low, -math.inf), high))
        return tally(((cell(part) - first).astype(np.intp) for part in inside), int(last - first) + 1)

    return int(np.add(*for_both(count, events)).max())


def _first_in(ordered: Floats, cells: Floats, cell: Callable[[Any], Any], edges: Floats) -> NDArray[np.intp]:
    """Find the first value in or after each cell. Rounding can put a value at the edge on either side."""
    first = ordered.searchsorted(edges)
    early = (first < len(ordered)) & (cell(ordered.take(first, mode="clip")) < cells)
    late = (first > 0) & (cell(ordered[first - 1]) >= cells)
    for index in np.flatnonzero(early | late):
        first[index] = bisect_left(ordered, cells[index], key=cell)
    return first
