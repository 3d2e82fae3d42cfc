"""Widening an interval by what interpolating within a rounding step can get wrong.

Between the edges of a step h, a straight line misses the true quantile by up to κ·h/8, where κ is the change
in the log of the density across a step. Two quantiles that lie δ apart miss alike, to within κ·δ/2. So an
interval that holds zero still does, and one that does not, does not.
"""

import math

import numpy as np

from quantab_platform.stats.reduce.protocol import Reducer
from quantab_platform.stats.results import Interval

# In a wider interval, the bias is lost in the sampling error.
_WIDEST_STEPS = 4
_STEEPEST = 4.0


def allow_for_rounding(
    reducer: Reducer,
    level: float,
    step: float,
    control: float,
    difference: Interval,
    relative: Interval | None,
) -> tuple[Interval, Interval | None]:
    """Give a quantile's absolute and relative intervals, so that they cover the unrounded change."""
    if not difference.high - difference.low < _WIDEST_STEPS * step:
        return difference, relative
    steepness = _steepness(reducer, level, step)
    widened = _widened(relative, steepness, step / control) if relative and control > 0 else relative
    return _widened(difference, steepness, step), widened


def _steepness(reducer: Reducer, level: float, step: float) -> float:
    [centre] = reducer.pooled_quantiles([level])
    origin = centre - 1.5 * step
    cells = reducer.common_values(origin, centre + 1.5 * step, origin=origin, width=step, least=1)
    counts = np.bincount(((cells.values - origin) // step).astype(int).clip(0, 2), cells.counts, 3)
    return min(float(np.abs(np.diff(np.log(counts + 0.5))).max()), _STEEPEST)


def _widened(interval: Interval, steepness: float, step: float) -> Interval:
    """Move both ends outwards. `step` is on the interval's own scale."""

    def moved(end: float, side: int) -> float:
        rate = steepness / 2 if end * side > 0 else min(steepness / 2, 0.9)
        bias, margin = min(steepness * step / 8, rate * abs(end)), abs(end - interval.estimate)
        # A bias that is small beside the margin costs little coverage, so it is added as noise would be.
        return end if math.isinf(end) else end + side * min(bias, math.hypot(margin, 2 * bias) - margin)

    return Interval(interval.estimate, moved(interval.low, -1), moved(interval.high, 1))
