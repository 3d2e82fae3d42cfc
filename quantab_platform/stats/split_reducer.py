"""A reducer for one A/A split, which answers from the splitter's window and leaves the events alone."""

from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from quantab_platform.stats.arrays import ArrayReducer
from quantab_platform.stats.columns import Columns
from quantab_platform.stats.distribution import Distribution
from quantab_platform.stats.history import ArrayCovariates
from quantab_platform.stats.marginal import counted
from quantab_platform.stats.reducer import (
    Activity,
    Cells,
    Covariates,
    CovariateSums,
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
from quantab_platform.stats.splitting import Splitter


class BeyondWindowError(Exception):
    """The question needs events that the window does not hold. Ask a reducer of the split's events."""


class _Terms(NamedTuple):
    """Numbers with a column for each kind, and their sums over all users."""

    rows: Floats
    totals: Floats


class Shared:
    """Whatever is the same in every split, worked out once."""

    def __init__(self, splitter: Splitter, whole: ArrayReducer) -> None:
        self.splitter, self.window = splitter, splitter.window
        self.pooled_quantiles = cache(whole.pooled_quantiles)
        self.common_values = lru_cache(64)(whole.common_values)
        self.terms = lru_cache(8)(self._terms)
        self.covariates = cache(self._covariates)
        self.errors = cache(ArrayCovariates.errors)
        self.sizes, self.size_of_kind = np.unique(self.window.events, return_inverse=True)
        self.users_by_size = np.bincount(self.size_of_kind, self.window.copies).astype(np.int64)
        self.tied, self.first_tied = np.unique(self.window.values, return_index=True)
        self.events_by_value = np.add.reduceat(self.window.copies[self.window.kinds], self.first_tied)
        self.below = self._table(self.window.below)

    @cached_property
    def mean(self) -> float:
        return float(self.splitter.data.values.mean())

    def activity(self, users_by_size: Ints) -> Activity:
        present = (users_by_size > 0) & (self.sizes > 0)
        return Activity(self.sizes[present], users_by_size[present])

    def counts(self, threshold: float, step: float) -> Floats:
        """Give sᵢ for each kind."""
        low, high = self.splitter.bounds
        if threshold - step / 2 < np.nextafter(low, -np.inf) or threshold + step / 2 > high:
            raise BeyondWindowError
        window = self.window
        parts = counted(window.values, threshold, step)
        return window.below + np.bincount(window.kinds, parts, len(window.events)).astype(np.float64)

    def _terms(self, threshold: float, level: float, step: float) -> _Terms:
        r = self.counts(threshold, step) - level * self.window.events
        return self._table(r, r * r, r * self.window.events)

    def _table(self, *rows: Floats | Ints) -> _Terms:
        table = np.array(rows, np.float64)
        return _Terms(table, table @ self.window.copies)

    def _covariates(self, levels: tuple[float, ...]) -> ArrayCovariates | None:
        data, history = self.splitter.data, self.splitter.data.history
        if history is None or not len(history.values):
            return None
        nobody = Columns(data.users[:0], data.values[:0], 0)
        past = Columns(history.users, history.values, data.size)
        return ArrayCovariates(
            (self.splitter.columns, nobody), (past, nobody), (history.tenure, None), levels
        )


class SplitReducer:
    """Implements `Reducer` and `WithHistory` for p-values: `largest`, which only notes use, is left at 0."""

    def __init__(self, shared: Shared, split: int) -> None:
        self._shared, self._split = shared, split
        self._copies = shared.splitter.copies(split)
        self._treated = self._copies[1].astype(np.float64)
        treated = np.bincount(shared.size_of_kind, self._treated, len(shared.sizes)).astype(np.int64)
        self._activity = shared.activity(shared.users_by_size - treated), shared.activity(treated)

    def activity(self) -> Pair[Activity]:
        return self._activity

    def quantiles(self, levels: Pair[Numbers], step: float = 0.0) -> Pair[Floats]:
        return self._arm_quantiles(0, levels[0], step), self._arm_quantiles(1, levels[1], step)

    def pooled_quantiles(self, levels: Numbers, step: float = 0.0) -> Floats:
        return self._shared.pooled_quantiles(tuple(levels), step)

    def common_values(self, low: float, high: float, *, origin: float, width: float, least: int) -> Cells:
        return self._shared.common_values(low, high, origin=origin, width=width, least=least)

    def moments(self, thresholds: Pair[Numbers], level: float, step: float = 0.0) -> Pair[Moments]:
        found = {
            at: self._sums(self._shared.terms(at, level, step)) for at in {*thresholds[0], *thresholds[1]}
        }

        def answer(arm: int) -> Moments:
            sums = np.array([found[at][arm] for at in thresholds[arm]]).reshape(-1, 3)
            return Moments(sums[:, 0], sums[:, 1], sums[:, 2], np.zeros(len(sums)))

        return answer(0), answer(1)

    def mean_moments(self) -> Pair[MeanMoments]:
        splitter, mean = self._shared.splitter, self._shared.mean

        def features() -> Floats:
            e = np.bincount(splitter.data.users, splitter.data.values - mean, splitter.data.size)
            return np.stack([e, e * e, e * splitter.columns.counts])

        def answer(activity: Activity, sums: Floats) -> MeanMoments:
            shares = Shares.from_sums(activity.users, activity.events, activity.squares, mean, tuple(sums))
            # Subtracting from the total cannot recover a half whose residuals an outlier dwarfs.
            if shares.squares < 1e-6 * (found[0][1] + found[1][1]):
                raise BeyondWindowError
            return MeanMoments(float(shares.share), float(shares.squares), float(shares.by_events), 0.0)

        found = splitter.sums(self._split, "mean", features)
        return answer(self._activity[0], found[0]), answer(self._activity[1], found[1])

    def user_counts(self, thresholds: Pair[Numbers]) -> Pair[UserCounts]:
        def answer(arm: int) -> UserCounts:
            counts = (self._shared.counts(float(at), 0.0) for at in thresholds[arm])
            copies, events = self._copies[arm], self._shared.window.events
            sides = [(copies[below > 0].sum(), copies[below < events].sum()) for below in counts]
            return UserCounts(*np.array(sides, np.int64).reshape(-1, 2).T)

        return answer(0), answer(1)

    def window(self, bounds: Pair[tuple[float, float]]) -> Pair[Window]:
        raise BeyondWindowError

    def thinned(self, limit: int) -> Reducer:
        raise BeyondWindowError

    def covariates(self, levels: Numbers) -> Covariates | None:
        whole = self._shared.covariates(tuple(levels))
        if whole is None:
            return None
        found = _SplitCovariates(self, self._shared, self._split, whole)
        return found if found.both_have_history else None

    def _sums(self, terms: _Terms) -> Pair[Floats]:
        treated = np.einsum("jk,k->j", terms.rows, self._treated)
        return terms.totals - treated, treated

    @cached_property
    def _distributions(self) -> Pair[tuple[Distribution, int, int]]:
        """Each half's events in the window, with the numbers below its start and up to its end."""
        shared, window = self._shared, self._shared.window

        treated = self._copies[1].take(window.kinds)
        if len(shared.tied) < len(treated):
            treated = np.add.reduceat(treated, shared.first_tied)
        counts, below = (shared.events_by_value - treated, treated), self._sums(shared.below)

        def describe(arm: int) -> tuple[Distribution, int, int]:
            start = round(below[arm][0])
            part = Distribution(shared.tied, counts[arm], below=start, events=self._activity[arm].events)
            return part, start, start + int(counts[arm].sum())

        return describe(0), describe(1)

    def _arm_quantiles(self, arm: int, levels: Numbers, step: float) -> Floats:
        if not len(levels):
            return np.empty(0)
        (part, below, through), (low, high) = self._distributions[arm], self._shared.splitter.bounds
        first, last = min(levels) * part.events, max(levels) * part.events
        if (below and first < below + 1) or (through < part.events and last > through - 1):
            raise BeyondWindowError
        found = part.quantiles(levels, step)
        if step and (found.min() - step / 2 < low or found.max() + step / 2 > high):
            raise BeyondWindowError
        return found


class _SplitCovariates:
    """Implements `Covariates`. Each user's covariates come from pooled history, so no split changes them."""

    def __init__(self, reducer: SplitReducer, shared: Shared, split: int, whole: ArrayCovariates) -> None:
        self._reducer, self._shared, self._split, self._whole = reducer, shared, split, whole
        halves = shared.splitter.sums(split, "covariates", self._features)
        self.both_have_history = all(half[1] > 0.5 for half in halves)
        self.sums = self._unpack(halves[0]), self._unpack(halves[1])

    def moments(self, thresholds: Pair[Numbers], level: float, step: float) -> Pair[tuple[Moments, Floats]]:
        splitter, x = self._shared.splitter, self._whole.rows[0]

        def products(at: float, arm: int) -> Floats:
            key = (at, level, step)
            return splitter.sums(self._split, key, lambda: x * splitter.columns.residuals(*key))[arm]

        moments = self._reducer.moments(thresholds, level, step)
        control, treatment = (np.array([products(at, arm) for at in thresholds[arm]]) for arm in (0, 1))
        return (moments[0], control), (moments[1], treatment)

    def errors(self, thresholds: Pair[float], level: float, step: float) -> tuple[float, float, float]:
        return self._shared.errors(self._whole, thresholds, level, step)

    def _features(self) -> Floats:
        splitter, x = self._shared.splitter, self._whole.rows[0]
        history, (first, second) = splitter.data.history, np.triu_indices(len(x))
        past = np.bincount(history.users if history else [], minlength=splitter.data.size)
        return np.vstack([np.ones(len(past)), past, x, x * splitter.columns.counts, x[first] * x[second]])

    def _unpack(self, sums: Floats) -> CovariateSums:
        count = len(self._whole.rows[0])
        total, by_events, triangle = np.split(sums[2:], [count, 2 * count])
        gram, (first, second) = np.empty((count, count)), np.triu_indices(count)
        gram[first, second] = gram[second, first] = triangle
        return CovariateSums(round(sums[0]), total, by_events, gram)
