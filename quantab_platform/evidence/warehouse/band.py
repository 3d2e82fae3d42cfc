"""Exact answers about the values in a narrow range, from the kinds of user around it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from quantab_platform.stats.reduce.distribution import Distribution, ranks
from quantab_platform.stats.reduce.protocol import Floats, Ints, Sums, ValueWindow

Range = tuple[float, float]


@dataclass(frozen=True)
class Band:
    """An arm's window from `low` to `high`. `covariates` has a row of sums for each kind of user."""

    low: float
    high: float
    window: ValueWindow
    covariates: Floats

    def covers(self, low: float, high: float) -> bool:
        return self.low <= low and high <= self.high

    @cached_property
    def events(self) -> int:
        return int(self.window.events @ self.window.copies)

    def count(self, threshold: float, step: float = 0.0) -> float:
        return float((self.window.at_or_below(threshold, step) * self.window.copies).sum())

    def share(self, threshold: float, step: float = 0.0) -> float:
        return self.count(threshold, step) / max(self.events, 1)

    def sums(self, threshold: float, level: float, step: float) -> Sums:
        residuals = self.window.residuals(threshold, level, step)
        weighted = residuals * self.window.copies
        return Sums(
            total=weighted.sum(),
            squares=(weighted * residuals).sum(),
            by_events=(weighted * self.window.events).sum(),
            largest=np.square(residuals).max(),
            by_covariates=np.einsum("k,kj->j", residuals, self.covariates),
        )

    def narrowed(self, low: float, high: float) -> ValueWindow:
        window = self.window
        below = window.at_or_below(math.nextafter(low, -math.inf)).astype(np.int64)
        inside = (window.values >= low) & (window.values <= high)
        # Kinds that keep a value stay apart, and the others merge if their counts agree.
        apart = np.full(len(below), -1)
        apart[window.kinds[inside]] = window.kinds[inside]
        keys, merged = np.unique(np.stack([window.events, below, apart], axis=1), axis=0, return_inverse=True)
        copies = np.bincount(merged, window.copies, len(keys)).astype(np.int64)
        events, below, _ = keys.T
        return ValueWindow(events, below, copies, window.values[inside], merged[window.kinds[inside]])


@dataclass(frozen=True)
class Stretch:
    """The values that some arms' bands all cover. They hold the ranks after `below`, up to `through`."""

    low: float
    high: float
    below: int
    through: int
    distribution: Distribution

    @classmethod
    def of(cls, bands: Sequence[Band]) -> Self:
        low, high = max(band.low for band in bands), min(band.high for band in bands)
        values = np.concatenate([band.window.values for band in bands])
        counts: Ints = np.concatenate([band.window.copies[band.window.kinds] for band in bands])
        below = int(
            sum(band.window.below @ band.window.copies for band in bands) + counts[values < low].sum()
        )
        inside = np.flatnonzero((values >= low) & (values <= high))
        inside = inside[np.argsort(values[inside], kind="stable")]
        events = sum(band.events for band in bands)
        distribution = Distribution(values[inside], counts[inside], below=below, events=events)
        return cls(low, high, below, below + int(counts[inside].sum()), distribution)

    def quantile(self, level: float, step: float) -> tuple[float, Range] | None:
        """A quantile and the values that it depends on, or None if it depends on any outside."""
        if not self.below < ranks([level], self.distribution.events)[0] <= self.through:
            return None
        plain = float(self.distribution.quantiles([level])[0])
        if plain - step < self.low or plain + step > self.high:
            return None
        return float(self.distribution.quantiles([level], step)[0]), (plain - step, plain + step)
