"""Quantiles of sorted values, with ties optionally spread over their rounding step."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.passes import for_both
from quantab_platform.stats.reduce.protocol import Floats, Ints, Numbers, Pair

# Bisection alone would use up a double's precision in fewer rounds than this.
_MAX_ROUNDS = 80


def ranks(levels: Numbers, events: int) -> Ints:
    """Give the rank, from 1, of the first event at which the share reaches each level."""
    # 0.07 × 100 is a hair above 7 in binary, and must still mean the seventh event.
    positions = np.asarray(levels, dtype=np.float64) * events * (1 - 1e-14)
    return np.minimum(np.maximum(np.ceil(positions), 1), events).astype(np.int64)


class Distribution:
    """Values in rising order, each standing for one event or for `counts` of them.

    They may be a window on a larger set of `events`, of which `below` lie under the first value.
    """

    def __init__(
        self,
        values: Floats,
        counts: Ints | Floats | None = None,
        *,
        below: int = 0,
        events: int | None = None,
    ) -> None:
        self._below = below
        self._hold(values, counts)
        self.events = round(self._before(len(values))) if events is None else events

    def _hold(self, values: Floats, counts: Ints | Floats | None) -> None:
        self.values, self.counts = values, counts
        self._ends = None if counts is None else np.concatenate([[0], np.cumsum(counts)])

    def open(self, lows: Numbers, highs: Numbers) -> None:
        """Make `values` exact from each low to its high. A subclass may hold them as lumps until then."""

    def lumped(self, lows: Numbers, highs: Numbers) -> float:
        """Count the events that `open` would have to sort."""
        return 0.0

    def is_open_at(self, levels: Numbers) -> bool:
        """Say whether these levels' quantiles are at hand, so that a thread would cost more than they do."""
        return True

    def quantiles(self, levels: Numbers, step: float = 0.0) -> Floats:
        """Give the smallest value at which the share reaches each level."""
        inside = ranks(levels, self.events) - self._below

        def select() -> Floats:
            places = inside if self._ends is None else self._ends.searchsorted(inside)
            return self.values.take(places - 1, mode="clip")

        return _settled([self], select, levels, step)

    def through(self, thresholds: Floats) -> NDArray[Any]:
        """Count the events at or below each threshold, roughly if it is not open."""
        return self.before(self.values.searchsorted(thresholds, "right"))

    def before(self, places: NDArray[np.intp]) -> NDArray[Any]:
        """Count the events before each of these places in `values`."""
        return self._below + (places if self._ends is None else self._ends[places])

    def count(self, threshold: float, step: float) -> tuple[float, float]:
        """Give the spread events at or below a threshold, and how fast that count rises there."""
        self.open([threshold - step / 2], [threshold + step / 2])
        start = int(self.values.searchsorted(threshold - step / 2, "right"))
        stop = max(start, int(self.values.searchsorted(threshold + step / 2, "left")))
        before = self._before(start)
        near = self._before(stop) - before
        if not near:
            return before, 0.0
        values = self.values[start:stop]
        if values[0] == values[-1]:
            excess = near * (float(values[0]) - threshold)
        elif self.counts is None:
            excess = float((values - threshold).sum())
        else:
            excess = float(((values - threshold) * self.counts[start:stop]).sum())
        return before + near / 2 - excess / step, near / step

    def _before(self, index: int) -> float:
        return self._below + (index if self._ends is None else self._ends[index].item())


def open_all(parts: Sequence[Distribution], lows: Numbers, highs: Numbers) -> bool:
    """Open some ranges in one distribution or in two side by side, and say whether any held a lump."""
    lumpy = [part for part in parts if part.lumped(lows, highs)]
    if len(lumpy) == 2:
        for_both(lambda arm: lumpy[arm].open(lows, highs), lumpy[0].events + lumpy[1].events)
    elif lumpy:
        lumpy[0].open(lows, highs)
    return bool(lumpy)


def scaled(weights: Floats, total: float, events: int) -> Floats:
    """Scale weights that come to `total`, so that they share the weight of so many events."""
    # The hair of excess keeps rounding from carrying a rank past the value that it belongs to.
    return weights * (events * (1 + 1e-12) / total)


def pooled_quantiles(parts: Pair[Distribution], levels: Numbers, step: float = 0.0) -> Floats:
    """Give quantiles of the union of two whole distributions, without merging them."""
    first, second = parts
    wanted = ranks(levels, first.events + second.events)

    def select() -> Floats:
        if first.counts is None and second.counts is None:
            return np.array([_select(first.values, second.values, rank) for rank in wanted.tolist()])
        return _select_weighted(parts, wanted)

    return _settled(parts, select, levels, step)


def _select_weighted(parts: Pair[Distribution], wanted: Ints) -> Floats:
    """Find each part's first value at which the union reaches each rank, by blocks. The lesser is the one."""
    held = [part.values for part in parts if len(part.values)]
    found = np.full(len(wanted), max((values[-1] for values in held), default=math.nan))

    def through(values: Floats) -> NDArray[Any]:
        return np.asarray(parts[0].through(values) + parts[1].through(values))

    for values in held:
        stride = math.isqrt(len(values)) + 1
        starts = stride * through(values[stride - 1 :: stride]).searchsorted(wanted)
        blocks = values.take(starts[:, None] + np.arange(stride), mode="clip")
        reached = np.where(through(blocks) >= wanted[:, None], blocks, np.inf)
        found = np.minimum(found, reached.min(axis=1))
    return found


def _select(first: Floats, second: Floats, rank: int) -> float:
    least, most = max(0, rank - len(second)), min(rank, len(first))
    taken = least + bisect_left(range(least, most), True, key=lambda i: first[i] >= second[rank - i - 1])
    return float(max([*first[:taken][-1:], *second[: rank - taken][-1:]]))


def _settled(
    parts: Sequence[Distribution], select: Callable[[], Floats], levels: Numbers, step: float
) -> Floats:
    """Select quantiles of the parts' union until no lump is near them, then spread the ties there."""
    plain = select()
    while open_all(parts, plain - step, plain + step):
        plain = select()
    if not step:
        return plain
    events = sum(part.events for part in parts)
    pairs = [
        (min(max(level, 0.0), 1.0) * events, start)
        for level, start in zip(np.asarray(levels).tolist(), plain.tolist(), strict=True)
    ]
    solved = {pair: _solve(parts, *pair, step) for pair in set(pairs)}
    return np.array([solved[pair] for pair in pairs])


def _solve(parts: Sequence[Distribution], target: float, start: float, step: float) -> float:
    """Newton's method inside a bracket. The count is piecewise linear, so rounded data takes one move."""
    low, high = start - step / 2, start + step / 2
    if target <= 0:
        return low
    point, precision = start, max(step * 1e-11, 2 * math.ulp(start))
    for _ in range(_MAX_ROUNDS):
        count = slope = 0.0
        for part in parts:
            own, rise = part.count(point, step)
            count, slope = count + own, slope + rise
        low, high = (point, high) if count < target else (low, point)
        move = (target - count) / slope if slope else math.inf
        if abs(move) <= precision or high - low <= precision:
            break
        # A root on the bracket's very end is usual: it is the edge of a rounding cell.
        inside = low - precision <= point + move <= high + precision
        point = (
            min(max(point + move, low + precision / 2), high - precision / 2) if inside else (low + high) / 2
        )
    return point
