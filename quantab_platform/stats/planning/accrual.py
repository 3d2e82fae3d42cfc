"""How users and variance build up over a test's duration, learnt from a stretch of history.

A returning user adds events but repeats their own speed, so variance falls more slowly than 1/time. The
history is cut into equal slices of about a day. Everything follows from how a user's slices relate at each
lag: over T slices, Σrᵢ² = T·c₀ + 2·Σ (T − lag)·c_lag, with c the mean sum of products of residuals.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.passes import stable_order
from quantab_platform.stats.reduce.protocol import Floats
from quantab_platform.stats.reduce.user_codes import Codes

# Users are tabulated this many at a time, which bounds the memory of their table of slices.
_BLOCK_BITS = 14
_FASTEST_FADE = 10.0
# The values of s that `bending_fade` tries, as multiples of the history's length.
_BENDS = np.geomspace(0.01, 10, 13)


@dataclass(frozen=True)
class Accrual:
    """Expected totals over all traffic after 0, 1, 2... slices."""

    users: Floats
    events: Floats
    squares: Floats
    """Σrᵢ², where rᵢ is the sum of user i's scores."""
    scoring_users: Floats
    """Users with a positive score in some slice."""

    def shared(self, before: float, during: Floats | float) -> Floats:
        """Give twice the sum of products of users' scores in two stretches, one straight after the other."""
        first, second, both = (after(self.squares, each) for each in (before, during, before + during))
        return (both - first - second).clip(min=0)


def after(totals: Floats, slices: Floats | float) -> Floats:
    """Read an accrual's totals after any number of slices, whole or not."""
    return np.asarray(np.interp(slices, np.arange(len(totals)), totals))


Fade = Callable[[Floats, int], Floats]
"""Continues a trend by lag to a length, up to a factor."""


def power_fade(trend: Floats, length: int) -> Floats:
    """Give the power law at which a trend fades over its later lags."""
    count, lags = len(trend), np.arange(length) + 0.5
    near, far = slice(count // 4, count // 2), slice(count // 2, count)
    power = 0.0
    if count >= 4 and trend[near].mean() > trend[far].mean() > 0:
        distance = np.log(lags[far]).mean() - np.log(lags[near]).mean()
        power = min(np.log(trend[near].mean() / trend[far].mean()) / distance, _FASTEST_FADE)
    return np.asarray(lags**-power)


def bending_fade(trend: Floats, length: int) -> Floats:
    """Fit (1 + lag/s)^−k, which runs from a power law to the exponential of users who all leave alike.

    It needs slices that have no cycle. The first two lags are left out, since one visit can span them.
    """
    count = len(trend)
    lags = np.flatnonzero(trend[2:] > 0) + 2
    if len(lags) < 3:
        return power_fade(trend, length)
    shapes, misfits, weights = [], [], np.sqrt((count - lags) * trend[lags])
    for scale in count * _BENDS:
        x = np.log1p(np.arange(length) / scale)
        (slope, _), misfit, *_ = np.polyfit(x[lags], np.log(trend[lags]), 1, w=weights, full=True)
        shape = np.exp((min(slope, 0) * (x - x[lags[0]])).clip(max=0))
        shapes.append(shape / shape[count // 2 : count].mean())
        misfits.append(misfit.sum())
    # The bend seldom shows clearly, so each counts by its likelihood.
    return np.asarray(np.exp((min(misfits) - np.array(misfits)) / 2) @ shapes)


def accrue(
    users: Codes, slices: Codes, scores: Floats, count: int, horizon: int, fade: Fade = power_fade
) -> Accrual:
    """Follow `horizon` slices, from events that fall in slices 0 to count − 1."""
    pairs, products = np.zeros((count, count)), np.zeros((count, count))
    arrivals, scorers = np.zeros(count), np.zeros(count)
    for events, sums in _tables(users, slices, scores, count):
        pairs += events.T @ events
        products += sums.T @ sums
        arrivals += _arrivals(events > 0)
        scorers += _arrivals(sums > 0)

    activity, covariance = (
        np.array([m.diagonal(lag).mean() for lag in range(count)]) for m in (pairs, products)
    )
    # Residuals' products are too noisy to show a trend. They fade as users leave, which pairs of events show.
    covariance = _extend(covariance, activity, horizon, fade)
    growth = 2 * covariance.cumsum() - covariance[0]
    return Accrual(
        users=_running(_extend(arrivals, arrivals, horizon, fade)),
        events=_running(np.full(horizon, len(users) / count)),
        squares=_running(np.maximum(growth, 0)),
        scoring_users=_running(_extend(scorers, scorers, horizon, fade)),
    )


def _tables(users: Codes, slices: Codes, scores: Floats, count: int) -> Iterator[tuple[Floats, Floats]]:
    """Give events and summed scores, by user and slice, for one block of users after another."""
    blocks = users >> _BLOCK_BITS
    sizes = np.bincount(blocks)
    order = stable_order(blocks)
    for rows in np.split(order, sizes.cumsum()[:-1]):
        if len(rows):
            local = users[rows] & ((1 << _BLOCK_BITS) - 1)
            cells, size = local * count + slices[rows], (int(local.max()) + 1) * count
            events = np.bincount(cells, minlength=size).astype(np.float64)
            sums = np.asarray(np.bincount(cells, scores[rows], size), np.float64)
            yield events.reshape(-1, count), sums.reshape(-1, count)


def _arrivals(present: NDArray[np.bool_]) -> Floats:
    """Count the users first seen t slices into a test, averaged over every start that the history allows."""
    count = present.shape[1]
    cells = np.flatnonzero(present)
    # A visit is a user's first for each start that falls in the quiet slices before it.
    quiet = np.minimum(np.diff(cells, prepend=-1) - 1, cells % count)
    arrivals: Floats = np.bincount(quiet, minlength=count)[::-1].cumsum()[::-1] / np.arange(count, 0, -1)
    return arrivals


def _extend(series: Floats, trend: Floats, length: int, fade: Fade) -> Floats:
    """Continue a series past the history, fading as `trend` does."""
    count = len(series)
    if length <= count:
        return series[:length]
    shape, far = fade(trend, length), slice(count // 2, count)
    # Long lags are seen from few starts, and weigh less.
    seen = np.arange(count, 0, -1)[far]
    scale = max(float(series[far] @ seen), 0) / (shape[far] @ seen)
    return np.concatenate([series, scale * shape[count:]])


def _running(series: Floats) -> Floats:
    return np.concatenate([[0.0], series.cumsum()])
