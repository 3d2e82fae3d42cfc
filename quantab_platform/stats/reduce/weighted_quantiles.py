"""Quantiles of a window's events under many sets of weights at once.

Events are in rising order, and `counts` has a row for each and a column for each draw. An answer that lies
outside the window is NaN.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.protocol import Floats, Ints

Counts = NDArray[np.uint8] | Ints

# Small enough to stay in the cache, and for BLAS not to start threads.
_CHUNK = 256
_BATCH_BYTES = 1 << 26
# From this many events to a value, it is quicker to add up each value's rows apart.
_LONG_RUNS = 50


@dataclass(frozen=True)
class Weights:
    """How many times each group's users count in all: a row for each group, a column for each draw.

    The leading groups of one user take a byte each, which is what makes continuous data fast.
    """

    singles: NDArray[np.uint8]
    groups: Ints

    def rows(self, index: Ints) -> Counts:
        if not len(index) or index.max() < len(self.singles):
            return self.singles.take(index, axis=0)
        return self.columns(slice(None)).take(index, axis=0)

    def columns(self, index: Ints | slice) -> Ints:
        return np.concatenate([self.singles[:, index], self.groups[:, index]])

    def totals(self, table: Floats) -> Floats:
        """Weigh each row of a table that has a column for each group."""
        count = len(self.singles)
        # BLAS would start threads for this one, and they spin against ours for long after it.
        found: Floats = np.einsum("jg,gd->jd", table[:, count:], self.groups.astype(np.float64))
        if len(table) == 1:
            # With only one row, this is as quick as products of matrices, which hold the GIL.
            found += np.einsum("g,gd->d", table[0, :count], self.singles)
            return found
        for start in range(0, count, _CHUNK):
            rows = slice(start, min(start + _CHUNK, count))
            found += table[:, rows] @ self.singles[rows].astype(np.float64)
        return found


def batch_size(sizes: Ints, owners: Ints, step: float, most: int) -> int:
    """Give the draws to make at once, for groups of these sizes with these owners of the window's events."""
    # Single users' weights take a byte, unless ties are spread.
    width = 1 if not step and (sizes[owners] == 1).all() else 32
    return min(most, max(4, _BATCH_BYTES // (width * max(len(sizes), len(owners), 1))))


def at_ranks(values: Floats, counts: Counts, ranks: Sequence[Ints]) -> list[Floats]:
    """Give the events of these ranks, from 0. Block totals come first, so only one block is accumulated."""
    events, draws = counts.shape
    columns = np.arange(draws)
    width = math.isqrt(events)
    blocks = counts[: events - events % width].reshape(-1, width, draws)
    totals = blocks.sum(axis=1, dtype=np.min_scalar_type(0xFF * width) if counts.dtype == np.uint8 else None)
    before = np.concatenate([np.zeros((1, draws), np.int64), totals.cumsum(axis=0, dtype=np.int64)])
    found = []
    for rank in ranks:
        block = (before[1:] <= rank).sum(axis=0)
        rows = block[:, None] * width + np.arange(width)
        running = counts[np.minimum(rows, events - 1), columns[:, None]].cumsum(axis=1, dtype=np.int64)
        index = block * width + (running <= (rank - before[block, columns])[:, None]).sum(axis=1)
        found.append(np.where((rank >= 0) & (index < events), values[np.minimum(index, events - 1)], np.nan))
    return found


def spread_quantiles(
    events: Floats, bounds: tuple[float, float], counts: Counts, target: Floats, step: float
) -> Floats:
    """Find where the weight reaches each row of `target`, with every event spread over ± half a step."""
    values, starts = np.unique(events, return_index=True)
    centres = (values - values[0]) / step
    mass = np.zeros((counts.shape[1], len(values) + 1))
    if len(events) > _LONG_RUNS * len(values):
        mass[:, 1:] = np.transpose([run.sum(axis=0) for run in np.split(counts, starts[1:])])
    else:
        mass[:, 1:] = np.add.reduceat(counts, starts, axis=0, dtype=np.int64).T
    moment = (mass * np.append(0.0, centres + 0.5)).cumsum(axis=1)
    mass = mass.cumsum(axis=1)

    # The weight is linear between the ends of the events' spans, so bisect over those knots.
    knots = np.unique(np.concatenate([centres, centres + 1]))
    ended, begun = np.searchsorted(centres + 1, knots, "right"), np.searchsorted(centres, knots, "right")
    rows = np.arange(len(mass))

    def weight_below(knot: Ints) -> Floats:
        whole = mass[rows, ended[knot]]
        partial = (knots[knot] + 0.5) * (mass[rows, begun[knot]] - whole)
        weight: Floats = whole + partial - (moment[rows, begun[knot]] - moment[rows, ended[knot]])
        return weight

    left, right = np.zeros(target.shape, np.int64), np.full(target.shape, len(knots) - 1)
    for _ in range(len(knots).bit_length()):
        middle = (left + right) // 2
        short = weight_below(middle) < target - 1e-7
        left, right = np.where(short, middle, left), np.where(short, right, middle)
    first, last = weight_below(left), weight_below(right)
    fraction = np.clip((target - first) / np.maximum(last - first, 1e-300), 0, 1)
    quantile = values[0] + (knots[left] + fraction * (knots[right] - knots[left]) - 0.5) * step
    # Within half a step of the window's edge, events that we do not hold would count in part.
    known = (quantile - step / 2 >= bounds[0]) & (quantile + step / 2 <= bounds[1])
    return np.where(known & (target > 0) & (target <= mass[:, -1]), quantile, np.nan)
