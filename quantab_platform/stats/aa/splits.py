"""Random halves of one set of users, summed up without a pass over the events.

Whichever way the users are split, the answers near the pooled quantile depend only on how many users of
each kind (see `ValueWindow`) fall in each half. A split is one random bit for each user. With users in
order of kind, counting bits gives those numbers.
"""

from collections.abc import Callable, Hashable
from functools import cache, cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.arrays import ArmData, Undivided, subset
from quantab_platform.stats.reduce.distribution import Distribution
from quantab_platform.stats.reduce.protocol import (
    Activity,
    Cells,
    CovariateSums,
    Floats,
    Ints,
    MeanHistory,
    MeanMoments,
    Moments,
    Numbers,
    Pair,
    Reducer,
    Sums,
    UserCounts,
    ValueWindow,
)
from quantab_platform.stats.reduce.user_codes import Codes, mix
from quantab_platform.stats.reduce.weighted_quantiles import Weights
from quantab_platform.stats.score import Shares

Words = NDArray[np.uint64]

SAMPLE_EVENTS = 200_000
"""The most events, about, of a check that must compare every split in full."""
# Sums over all users are taken for this many splits, and this many users, in one matrix product.
_BATCH = 64
_CHUNK = 1 << 12
_CACHED_EVENTS = 1 << 15
_LOW_HALF = np.uint64(0xFFFFFFFF)


class BeyondWindowError(Exception):
    """The question needs events that the window does not hold. Ask a reducer of the split's events."""


class Splitter:
    """Deals the users of `data` into halves by fair coins, and sorts them into kinds by a window.

    The coins meet the users in an order that depends on their events alone, so a seed gives the same splits
    whatever the users' codes or the order of the rows.
    """

    def __init__(self, data: ArmData, whole: Undivided, bounds: tuple[float, float], seed: int) -> None:
        self.data, self.bounds, self._seed = data, bounds, seed
        # No split changes what `whole` says of both halves together.
        self.pooled_quantiles = cache(whole.pooled_quantiles)
        self.common_values = lru_cache(64)(whole.common_values)
        self.columns, self.whole = whole.columns, whole
        self.mean_history = cache(whole.mean_history)
        self.order, self.window = self._sort_users()
        self._singles = int(np.count_nonzero(self.window.copies == 1))
        edges = self._singles + np.concatenate([[0], self.window.copies[self._singles :].cumsum()])
        self._edge_words = edges >> 6
        self._edge_masks = (np.uint64(1) << (edges & 63).astype(np.uint64)) - np.uint64(1)
        self._features: dict[Hashable, tuple[Floats, Floats]] = {}
        self._sums: dict[Hashable, tuple[int, Floats]] = {}

    @cached_property
    def means(self) -> MeanMoments:
        return self.columns.mean_moments()

    def treated(self, split: int) -> NDArray[np.bool_]:
        """Mark, by user code, the users whom a split puts in treatment."""
        marks = np.empty(self.data.size, bool)
        marks[self.order] = _unpack(self._coins(split), self.data.size)
        return marks

    def arms(self, split: int) -> Pair[ArmData]:
        """Divide the events themselves."""
        treated = self.treated(split)
        return subset(self.data, ~treated), subset(self.data, treated)

    def around(self, threshold: float, step: float = 0.0) -> ValueWindow:
        """Give the window, provided that it holds a threshold ± half a step."""
        low, high = self.bounds
        if threshold - step / 2 < np.nextafter(low, -np.inf) or threshold + step / 2 > high:
            raise BeyondWindowError
        return self.window

    def terms(self, threshold: float, level: float, step: float) -> Floats:
        """Give rows of rᵢ, rᵢ² and rᵢnᵢ, for each kind."""
        r = self.around(threshold, step).residuals(threshold, level, step)
        return np.stack([r, r * r, r * self.window.events])

    def weights(self, splits: range) -> Pair[Weights]:
        """Count each half's users of each kind, with a column for each split."""
        coins = np.stack([self._coins(split) for split in splits])
        ones, edges = np.bitwise_count(coins), self._edge_words
        whole = np.add.reduceat(ones, edges, axis=1, dtype=np.int64)[:, :-1] * (np.diff(edges) > 0)
        partial = np.bitwise_count(coins[:, edges] & self._edge_masks).astype(np.int64)
        singles, groups = _unpack(coins, self._singles).T.copy(), (whole + np.diff(partial)).T
        return Weights(singles ^ np.uint8(1), self.window.copies[self._singles :, None] - groups), Weights(
            singles, groups
        )

    def sums(self, split: int, key: Hashable, features: Callable[[], Floats]) -> Pair[Floats]:
        """Sum, over each half, numbers that differ within a kind.

        `features` gives a row for each sum and a column for each user code. It is called once for a `key`.
        """
        if key not in self._features:
            rows = features()
            self._features[key] = rows.T[self.order], rows.sum(axis=1)
        table, total = self._features[key]
        batch, row = divmod(split, _BATCH)
        if key not in self._sums or self._sums[key][0] != batch:
            coins = np.stack([self._coins(batch * _BATCH + index) for index in range(_BATCH)])
            found = np.zeros((_BATCH, len(total)))
            for start in range(0, len(table), _CHUNK):
                part = table[start : start + _CHUNK]
                found += (
                    _unpack(coins[:, start // 64 : (start + _CHUNK) // 64], len(part)).astype(float) @ part
                )
            self._sums[key] = batch, found
        treated = self._sums[key][1][row]
        return total - treated, treated

    def _coins(self, split: int) -> Words:
        return (
            np.random.SFC64([self._seed, split])
            .random_raw(self.data.size // 64 + 1)
            .astype("<u8", copy=False)
        )

    def _sort_users(self) -> tuple[Ints, ValueWindow]:
        """Order the users by kind, kinds of one user first, and describe the kinds."""
        data, counts, (low, high) = self.data, self.columns.counts.astype(np.int64), self.bounds
        below = self.columns.at_or_below(np.nextafter(low, -np.inf)).astype(np.int64)
        rows = np.flatnonzero((data.values >= low) & (data.values <= high))
        rows = rows[np.argsort(data.values[rows])]
        users, values = data.users[rows], data.values[rows]
        signatures = mix((counts << 32 | below).view(np.uint64)) + _fingerprints(users, values, data.size)
        # Two kinds whose first 32 bits agree get interleaved, and merely count as more kinds.
        order = np.argsort(signatures & ~_LOW_HALF | _user_prints(data) & _LOW_HALF)
        starts = np.flatnonzero(np.diff(signatures[order], prepend=~signatures[order[:1]]))
        copies = np.diff(starts, append=data.size)
        ranked = np.argsort(copies > 1, kind="stable")
        examples, shared = order[starts[ranked]], np.repeat(copies > 1, copies)

        kinds = np.full(data.size, -1)
        kinds[examples] = np.arange(len(examples))
        kept = kinds[users] >= 0
        window = ValueWindow(
            counts[examples], below[examples], copies[ranked], values[kept], kinds[users[kept]]
        )
        return np.concatenate([order[~shared], order[shared]]), window


def sample_users(data: ArmData, seed: int) -> tuple[ArmData, float]:
    """Draw whole users who have about `SAMPLE_EVENTS` events, history included. Give their share too."""
    events = len(data.values) + (len(data.history.values) if data.history else 0)
    if events <= SAMPLE_EVENTS:
        return data, 1.0
    share, chosen = SAMPLE_EVENTS / events, np.empty(data.size, bool)
    # As with splits, the draws meet the users in an order that depends on their events alone.
    chosen[_user_prints(data).argsort()] = np.random.default_rng(seed).random(data.size) < share
    return subset(data, chosen), share


def _user_prints(data: ArmData) -> Words:
    """Hash each user's values, history and tenure."""
    prints = _fingerprints(data.users, data.values, data.size)
    if data.history is not None:
        prints += mix(_fingerprints(data.history.users, data.history.values, data.size))
        if data.history.tenure is not None:
            prints += mix(np.round(data.history.tenure * 1e6).astype(np.uint64))
    return prints


def _fingerprints(users: Codes, values: Floats, size: int) -> Words:
    """Hash each user's values, in any order."""
    prints = np.zeros(size, np.uint64)
    for start in range(0, len(values), _CACHED_EVENTS):
        rows = slice(start, start + _CACHED_EVENTS)
        # Adding zero turns −0.0 into 0.0.
        np.add.at(prints, users[rows], mix((values[rows] + 0.0).view(np.uint64)))
    return prints


def _unpack(coins: Words, count: int) -> NDArray[np.uint8]:
    return np.unpackbits(coins.view(np.uint8), axis=-1, count=count, bitorder="little")


class SplitReducer:
    """One split's `Reducer`, for p-values alone: `largest`, which only notes use, is left at 0."""

    def __init__(self, splitter: Splitter, split: int) -> None:
        self._splitter, self._split, self._window = splitter, split, splitter.window
        control, treatment = (
            half.columns(slice(None))[:, 0] for half in splitter.weights(range(split, split + 1))
        )
        self._copies = control, treatment
        first, second = (Activity.of(np.bincount(self._window.events, half)) for half in self._copies)
        self._activity = first, second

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
            return Moments.of([Sums(*np.einsum("jk,k->j", rows, self._copies[arm])) for rows in terms])

        return answer(0), answer(1)

    def mean_moments(self) -> Pair[MeanMoments]:
        splitter, data = self._splitter, self._splitter.data

        def features() -> Floats:
            e = splitter.columns.totals(lambda chunk: data.values[chunk] - splitter.means.mean)
            return np.stack([e, e * e, e * splitter.columns.counts])

        def answer(arm: Activity, sums: Floats) -> MeanMoments:
            shares = Shares.from_sums(arm.users, arm.events, arm.squares, splitter.means.mean, tuple(sums))
            # Subtracting from the total cannot recover a half whose residuals an outlier dwarfs.
            if not splitter.means.only and shares.squares < 1e-6 * Sums(*np.add(*found)).squares:
                raise BeyondWindowError
            mean, only = float(shares.share), splitter.means.only
            # Subtraction leaves a trace of rounding where a half has no hit at all.
            mean = round(mean * arm.events / only) * only / arm.events if only else mean
            return MeanMoments(mean, float(shares.squares), float(shares.by_events), 0.0, only)

        found = splitter.sums(self._split, "mean", features)
        return answer(self._activity[0], found[0]), answer(self._activity[1], found[1])

    def mean_history(self) -> MeanHistory | None:
        splitter = self._splitter
        whole, covariate = splitter.mean_history(), splitter.whole.mean_covariate
        if whole is None or covariate is None:
            return None

        def features() -> Floats:
            [x], (residuals, _) = covariate.rows[0], covariate.mean_residuals
            return np.stack([np.ones(len(x)), x, x * splitter.columns.counts, x * x, x * residuals])

        halves = [
            (
                CovariateSums(round(users), np.array([total]), np.array([by_events]), np.array([[gram]])),
                product,
            )
            for users, total, by_events, gram, product in splitter.sums(self._split, "history", features)
        ]
        sums, products = zip(*halves, strict=True)
        return MeanHistory(sums, products, whole.errors)

    def user_counts(self, thresholds: Pair[Numbers]) -> Pair[UserCounts]:
        def answer(arm: int) -> UserCounts:
            sides = [self._splitter.around(at).sides(at, self._copies[arm]) for at in thresholds[arm]]
            return UserCounts(*np.array(sides, np.int64).reshape(-1, 2).T)

        return answer(0), answer(1)

    def window(self, bounds: Pair[tuple[float, float]]) -> Pair[ValueWindow]:
        raise BeyondWindowError

    def thinned(self, limit: int | None, past_limit: int | None = None) -> Reducer:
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
