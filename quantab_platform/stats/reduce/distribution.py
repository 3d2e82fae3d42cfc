"""Quantiles of sorted values, with ties optionally spread over their rounding step."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Self

import numpy as np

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
        self.values = values
        self._counts, self.is_plain = counts, counts is None
        self._ends = None if counts is None else np.concatenate([[0], np.cumsum(counts)])
        self._below = below
        self.events = round(self._before(len(values))) if events is None else events

    @classmethod
    def weighted(cls, values: Floats, weights: Floats, events: int) -> Self:
        """Values that share the weight of so many events."""
        kept = slice(None) if weights.all() else weights > 0
        # The hair of excess keeps rounding from carrying a rank past the value that it belongs to.
        return cls(values[kept], weights[kept] * (events * (1 + 1e-12) / weights.sum()), events=events)

    def quantiles(self, levels: Numbers, step: float = 0.0) -> Floats:
        """Give the smallest value at which the share reaches each level."""
        inside = ranks(levels, self.events) - self._below
        places = inside if self._ends is None else self._ends.searchsorted(inside)
        plain = self.values.take(places - 1, mode="clip")
        return _spread([self], levels, plain, step)

    def count(self, threshold: float, step: float) -> tuple[float, float]:
        """Give the spread events at or below a threshold, and how fast that count rises there."""
        start = int(self.values.searchsorted(threshold - step / 2, "right"))
        stop = max(start, int(self.values.searchsorted(threshold + step / 2, "left")))
        before = self._before(start)
        near = self._before(stop) - before
        if not near:
            return before, 0.0
        values = self.values[start:stop]
        if values[0] == values[-1]:
            excess = near * (float(values[0]) - threshold)
        elif self._counts is None:
            excess = float((values - threshold).sum())
        else:
            excess = float(((values - threshold) * self._counts[start:stop]).sum())
        return before + near / 2 - excess / step, near / step

    def _before(self, index: int) -> float:
        return self._below + (index if self._ends is None else self._ends[index].item())


def pooled_quantiles(parts: Pair[Distribution], levels: Numbers, step: float = 0.0) -> Floats:
    """Give quantiles of the union of two whole distributions, without merging them."""
    first, second = parts
    wanted = ranks(levels, first.events + second.events).tolist()
    if first.is_plain and second.is_plain:
        plain = [_select(first.values, second.values, rank) for rank in wanted]
    else:
        plain = [_select_weighted(parts, rank) for rank in wanted]
    return _spread(parts, levels, np.array(plain), step)


def _select_weighted(parts: Pair[Distribution], rank: int) -> float:
    def through(value: float) -> float:
        return sum(part.count(value, 0.0)[0] for part in parts)

    reached = (part.values[bisect_left(part.values, float(rank), key=through) :][:1] for part in parts)
    return float(min(np.concatenate([*reached]), default=max(part.values[-1] for part in parts)))


def _select(first: Floats, second: Floats, rank: int) -> float:
    least, most = max(0, rank - len(second)), min(rank, len(first))
    taken = least + bisect_left(range(least, most), True, key=lambda i: first[i] >= second[rank - i - 1])
    return float(max([*first[:taken][-1:], *second[: rank - taken][-1:]]))


def _spread(parts: Sequence[Distribution], levels: Numbers, plain: Floats, step: float) -> Floats:
    """Move the `plain` quantiles of the parts' union to where they lie once ties are spread."""
    if not step:
        return plain
    events = sum(part.events for part in parts)
    targets = np.clip(levels, 0, 1) * events
    return np.array(
        [_solve(parts, *pair, step) for pair in zip(targets.tolist(), plain.tolist(), strict=True)]
    )


def _solve(parts: Sequence[Distribution], target: float, start: float, step: float) -> float:
    """Newton's method inside a bracket. The count is piecewise linear, so rounded data takes one move."""
    low, high = start - step / 2, start + step / 2
    if target <= 0:
        return low
    point, precision = start, max(step * 1e-11, 2 * math.ulp(start))
    for _ in range(_MAX_ROUNDS):
        count, slope = map(sum, zip(*(part.count(point, step) for part in parts), strict=True))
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
