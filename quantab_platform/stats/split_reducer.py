"""A reducer for one A/A split, which answers from the splitter's window and leaves the events alone."""

from functools import cached_property

import numpy as np

from quantab_platform.stats.distribution import Distribution
from quantab_platform.stats.reducer import (
    Activity,
    Cells,
    Floats,
    Ints,
    MeanMoments,
    Moments,
    Numbers,
    Pair,
    Reducer,
    UserCounts,
    Window,
)
from quantab_platform.stats.score import Shares
from quantab_platform.stats.splitting import BeyondWindowError, Splitter


class SplitReducer:
    """Implements `Reducer` for p-values: `largest`, which only notes use, is left at 0."""

    def __init__(self, splitter: Splitter, split: int) -> None:
        self._splitter, self._split, self._window = splitter, split, splitter.window
        control, treatment = (
            half.columns(slice(None))[:, 0] for half in splitter.weights(range(split, split + 1))
        )
        self._copies = control, treatment
        self._activity = _activity(self._window, control), _activity(self._window, treatment)

    def activity(self) -> Pair[Activity]:
        return self._activity

    def quantiles(self, levels: Pair[Numbers], step: float = 0.0) -> Pair[Floats]:
        return self._arm_quantiles(0, levels[0], step), self._arm_quantiles(1, levels[1], step)

    def pooled_quantiles(self, levels: Numbers, step: float = 0.0) -> Floats:
        return self._splitter.pooled_quantiles(tuple(levels), step)

    def common_values(self, low: float, high: float, *, origin: float, width: float, least: int) -> Cells:
        return self._splitter.common_values(low, high, origin=origin, width=width, least=least)

    def moments(self, thresholds: Pair[Numbers], level: float, step: float = 0.0) -> Pair[Moments]:
        def answer(arm: int) -> Moments:
            terms = (self._splitter.terms(at, level, step) for at in thresholds[arm])
            sums = np.array([np.einsum("jk,k->j", rows, self._copies[arm]) for rows in terms]).reshape(-1, 3)
            return Moments(sums[:, 0], sums[:, 1], sums[:, 2], np.zeros(len(sums)))

        return answer(0), answer(1)

    def mean_moments(self) -> Pair[MeanMoments]:
        splitter, data = self._splitter, self._splitter.data

        def features() -> Floats:
            e = np.bincount(data.users, data.values - splitter.mean, data.size)
            return np.stack([e, e * e, e * splitter.columns.counts])

        def answer(arm: Activity, sums: Floats) -> MeanMoments:
            shares = Shares.from_sums(arm.users, arm.events, arm.squares, splitter.mean, tuple(sums))
            # Subtracting from the total cannot recover a half whose residuals an outlier dwarfs.
            if shares.squares < 1e-6 * (found[0][1] + found[1][1]):
                raise BeyondWindowError
            return MeanMoments(float(shares.share), float(shares.squares), float(shares.by_events), 0.0)

        found = splitter.sums(self._split, "mean", features)
        return answer(self._activity[0], found[0]), answer(self._activity[1], found[1])

    def user_counts(self, thresholds: Pair[Numbers]) -> Pair[UserCounts]:
        def answer(arm: int) -> UserCounts:
            counts = (self._splitter.counts(at, 0.0) for at in thresholds[arm])
            copies, events = self._copies[arm], self._window.events
            sides = [(copies @ (below > 0), copies @ (below < events)) for below in counts]
            return UserCounts(*np.array(sides, np.int64).reshape(-1, 2).T)

        return answer(0), answer(1)

    def window(self, bounds: Pair[tuple[float, float]]) -> Pair[Window]:
        raise BeyondWindowError

    def thinned(self, limit: int) -> Reducer:
        raise BeyondWindowError

    @cached_property
    def _distributions(self) -> list[tuple[Distribution, int, int]]:
        """Each half's events in the window, with the numbers below its start and up to its end."""
        window, found = self._window, []
        for copies, activity in zip(self._copies, self._activity, strict=True):
            counts, below = copies.take(window.kinds), int(copies @ window.below)
            part = Distribution(window.values, counts, below=below, events=activity.events)
            found.append((part, below, below + int(counts.sum())))
        return found

    def _arm_quantiles(self, arm: int, levels: Numbers, step: float) -> Floats:
        if not len(levels):
            return np.empty(0)
        (part, below, through), (low, high) = self._distributions[arm], self._splitter.bounds
        first, last = min(levels) * part.events, max(levels) * part.events
        if (below and first < below + 1) or (through < part.events and last > through - 1):
            raise BeyondWindowError
        found = part.quantiles(levels, step)
        if found.min() - step / 2 < low or found.max() + step / 2 > high:
            raise BeyondWindowError
        return found


def _activity(window: Window, copies: Ints) -> Activity:
    counts = np.bincount(window.events, copies, 1).astype(np.int64)
    sizes = np.flatnonzero(counts[1:]) + 1
    return Activity(sizes, counts[sizes])
