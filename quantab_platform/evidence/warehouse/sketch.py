"""A first pass over the events: a histogram that places the bands, and the counts for the health checks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sqlalchemy as sa

from quantab_platform.evidence.warehouse.band import Band, Range
from quantab_platform.evidence.warehouse.connection import Warehouse
from quantab_platform.evidence.warehouse.dialects import Expression, Query, count_if, double
from quantab_platform.evidence.warehouse.rules import Fate
from quantab_platform.stats.reduce.protocol import Cells, Floats, Ints, ValueWindow

# Whole numbers up to this get a cell each, which answers all questions on ties in milliseconds at once.
_LARGEST_WHOLE = 65_536
# More than the size of any double's logarithm, so that a cell's sign is that of its values.
_LOG_OFFSET = 750
_POINTS_PER_CELL = 8
# A cell with more than this many times √events says too little about where its values lie.
_CROWDED = 30
# In standard errors of a rank: how far a band reaches past what was asked, and the gaps that it bridges.
_SLACK, _BRIDGE = 0.5, 6
_LEAST_ERROR = 200
# A bot makes standard errors huge, but bridging that far would fetch most of the events.
_LARGEST_CLUSTER = 32


@dataclass(frozen=True)
class Histogram:
    """An arm's values, counted in cells.

    Cell j holds `counts[j]` events from `lows[j]` to `highs[j]`, in order of `lows`.
    """

    lows: Floats
    highs: Floats
    counts: Ints

    @classmethod
    def of(cls, cells: Iterable[tuple[float, float, int]]) -> "Histogram":
        lows, highs, counts = np.array(sorted(cells), np.float64).reshape(-1, 3).T
        return cls(lows, highs, counts.astype(np.int64))

    @classmethod
    def of_band(cls, band: Band) -> "Histogram":
        return cls(band.window.values, band.window.values, band.window.copies[band.window.kinds])

    @cached_property
    def events(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def band(self) -> Band:
        """A guess at the whole arm: values evenly spaced within each cell, and a user for each event."""
        sizes = np.where(self.lows == self.highs, 1, np.minimum(self.counts, _POINTS_PER_CELL))
        cell = np.repeat(np.arange(len(sizes)), sizes)
        place = np.arange(len(cell)) - (np.cumsum(sizes) - sizes)[cell]
        values = self.lows[cell] + (self.highs - self.lows)[cell] * place / np.maximum(sizes - 1, 1)[cell]
        copies = (self.counts[cell] + place) // sizes[cell]
        order = np.argsort(values, kind="stable")
        window = ValueWindow(np.ones_like(cell), np.zeros_like(cell), copies, values[order], order)
        return Band(-math.inf, math.inf, window, np.empty((len(cell), 0)))

    @property
    def median(self) -> float:
        return float(self.lows[np.cumsum(self.counts).searchsorted(self.events / 2)]) if self.events else 0.0

    @property
    def only(self) -> float | None:
        """As `MeanMoments.only`."""
        values = {*self.lows.tolist(), *self.highs.tolist()} - {0.0}
        return None if len(values) > 1 or min(values, default=0) < 0 else max(values, default=0.0)

    @property
    def crowded(self) -> float | None:
        """The middle of a cell that needs finer ones, if there is such a cell."""
        blurred = np.where(self.lows < self.highs, self.counts, 0)
        if blurred.max(initial=0) <= _CROWDED * math.sqrt(self.events):
            return None
        return float(self.lows[blurred.argmax()] + self.highs[blurred.argmax()]) / 2

    def error(self, share: float, cluster: float) -> float:
        """Roughly the standard error of a rank, if the typical event's user has `cluster` events."""
        return max(
            _LEAST_ERROR, math.sqrt(self.events * share * (1 - share) * min(cluster, _LARGEST_CLUSTER))
        )

    def place(self, needs: Iterable[Range], cluster: float, widening: float) -> list[Range]:
        """Bands that hold the needed ranges with room to spare, in rising order and apart from each other."""
        window = self.band.window
        if not self.events:
            return [(-math.inf, math.inf)] if needs else []
        ends = np.concatenate([[0], np.cumsum(window.copies[window.kinds])])
        # A rank beyond the data stands for an open end.
        padded = np.concatenate([[-math.inf], window.values, [math.inf]])
        bands: list[Range] = []
        reached = -math.inf
        for low, high in sorted(needs):
            first, last = (
                ends[window.values.searchsorted(low)],
                ends[window.values.searchsorted(high, "right")],
            )
            down, up = (widening * self.error(rank / self.events, cluster) for rank in (first, last))
            start, end = padded[ends.searchsorted([first + 1 - _SLACK * down, last + _SLACK * up])]
            low, high = self._whole_cells(min(low, start), max(high, end))
            if bands and (first - reached <= _BRIDGE * down or low <= math.nextafter(bands[-1][1], math.inf)):
                start, end = bands.pop()
                low, high = min(low, start), max(high, end)
            bands.append((low, high))
            reached = max(reached, last)
        return _apart(bands)

    def _whole_cells(self, low: float, high: float) -> Range:
        """Widen a range to the cells that it cuts, and then across the empty space next to them."""
        below, above = self.highs[self.highs < low], self.lows[self.lows > high]
        return (
            math.nextafter(below.max(), math.inf) if len(below) else -math.inf,
            math.nextafter(above.min(), -math.inf) if len(above) else math.inf,
        )


def _apart(bands: Sequence[Range]) -> list[Range]:
    merged: list[Range] = []
    for low, high in sorted(bands):
        if merged and low <= math.nextafter(merged[-1][1], math.inf):
            merged[-1] = (merged[-1][0], max(merged[-1][1], high))
        else:
            merged.append((low, high))
    return merged


def common_values(
    arms: Sequence[Histogram], bounds: Range, origin: float, width: float, least: int
) -> tuple[Cells, bool]:
    """`Reducer.common_values` from the cells that hold one value, and whether that answer is exact."""
    lows, highs, counts = (
        np.concatenate([getattr(arm, name) for arm in arms]) for name in ("lows", "highs", "counts")
    )
    near = np.flatnonzero((highs >= bounds[0]) & (lows <= bounds[1]))
    near = near[np.argsort(lows[near], kind="stable")]
    lows, highs, counts = lows[near], highs[near], counts[near]
    first, last = (np.floor((ends - origin) / width) for ends in (lows, highs))
    # A run is a set of our cells that reach into the same narrow cells.
    starts = np.flatnonzero(
        first > np.concatenate([[-math.inf], np.maximum.accumulate(last)[:-1]])[: len(first)]
    )
    totals, blurred = np.add.reduceat(counts, starts), np.logical_or.reduceat(lows < highs, starts)
    common = (totals >= least) & ~blurred
    return Cells(lows[starts][common], totals[common]), not (totals[blurred] >= least).any()


@dataclass(frozen=True)
class Sketch:
    """A coarse view of the values: `histograms` and `capped` go by arm. A missing entry is an empty one."""

    histograms: defaultdict[tuple[Fate, int], Histogram]
    capped: Counter[int]
    dropped: Counter[str]
    centre: float


def read_sketch(warehouse: Warehouse, rows: sa.Subquery, users: int) -> Sketch:
    """Cells are even in the logarithm, and so fine that both their number and size go as √events."""
    fineness = max(32.0, math.sqrt(users) / 2)
    sketch = _parse(warehouse.fetch(_query(rows, 0.0, fineness)), 0.0)
    for histogram in sketch.histograms.values():
        # Values far from zero and close together, such as 1,000,000 ± 1, need a scale that starts among them.
        if (centre := histogram.crowded) is not None:
            return _parse(warehouse.fetch(_query(rows, centre, fineness)), centre)
    return sketch


def bins(value: Expression, centre: float, fineness: float) -> list[Expression]:
    """The columns `cell` and `whole`, which together say which cell a value is in."""
    distance = value - double(centre)
    logarithm = sa.func.ln(sa.func.nullif(sa.func.abs(distance), double(0))) + double(_LOG_OFFSET)
    is_whole = sa.and_(value == sa.func.floor(value), sa.func.abs(value) <= double(_LARGEST_WHOLE))
    return [
        (sa.func.sign(distance) * sa.func.floor(logarithm * double(fineness))).label("cell"),
        sa.case((is_whole, value)).label("whole"),
    ]


def _query(rows: sa.Subquery, centre: float, fineness: float) -> Query:
    row = rows.c
    value = sa.case((row.fate <= int(Fate.HISTORY), row.value))
    binned = sa.select(row.fate, row.arm, row.capped, value.label("value"), *bins(value, centre, fineness))
    event = binned.where(row.time_us.is_not(None)).subquery().c
    return sa.select(
        event.fate,
        event.arm,
        sa.func.min(event.value),
        sa.func.max(event.value),
        sa.func.count(),
        count_if(event.capped),
    ).group_by(event.fate, event.arm, event.cell, event.whole)


def _parse(groups: Sequence[Any], centre: float) -> Sketch:
    cells: defaultdict[tuple[Fate, int], list[tuple[float, float, int]]] = defaultdict(list)
    capped, dropped = Counter[int](), Counter[str]()
    for code, arm, low, high, events, over_cap in groups:
        fate = Fate(code)
        if fate <= Fate.HISTORY:
            cells[fate, arm].append((low, high, events))
        if fate is Fate.COUNTED:
            capped[arm] += over_cap
        else:
            dropped[fate.reason] += events
    histograms = defaultdict(
        lambda: Histogram.of([]), {key: Histogram.of(found) for key, found in cells.items()}
    )
    return Sketch(histograms, capped, dropped, centre)
