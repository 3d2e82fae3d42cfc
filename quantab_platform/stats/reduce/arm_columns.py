"""One arm's events in memory, and the passes over them that answer a reducer's questions."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.distribution import Distribution
from quantab_platform.stats.reduce.protocol import (
    Activity,
    Floats,
    Ints,
    MeanMoments,
    Moments,
    Pair,
    Sums,
    ValueWindow,
    counted,
)
from quantab_platform.stats.reduce.user_codes import Codes, mix

T = TypeVar("T")

# Below this many events a thread costs more than it saves.
_THREADED_EVENTS = 300_000
# A pass takes this many events at a time, so that its temporaries stay in the cache.
_CHUNK = 1 << 18


def for_both(work: Callable[[int], T], events: int) -> Pair[T]:
    """Run `work` for arms 0 and 1, side by side when they are large: NumPy releases the GIL."""
    if events < _THREADED_EVENTS:
        return work(0), work(1)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(work, 1)
        return work(0), second.result()


def dot(first: NDArray[Any], second: NDArray[Any]) -> float:
    # BLAS would start threads of its own, which spin against ours.
    return float(np.einsum("i,i->", first, second))


@dataclass(frozen=True)
class _Band:
    """Thresholds that lie close together, with what it takes to find the residuals at each."""

    positions: list[int]
    base: Floats
    """Every user's residual, from the events below the band alone."""
    members: Ints
    """The users who have an event inside the band."""
    owners: Ints
    """For each event inside, its user's index among `members`."""
    values: Floats


class ArmColumns:
    """Events as parallel arrays. `users` holds codes below `size`, and a code may have no event."""

    def __init__(self, users: Codes, values: Floats, size: int) -> None:
        self.users, self.values, self.size = users, values, size
        self.counts = _tally(users, size)
        histogram = np.bincount(self.counts, minlength=1)
        sizes = np.flatnonzero(histogram[1:]) + 1
        self.activity = Activity(sizes, histogram[sizes])
        self._distribution: Distribution | None = None
        self._latest: tuple[float, NDArray[np.int32]] = (-math.inf, np.zeros(size, np.int32))

    @property
    def distribution(self) -> Distribution:
        # One vectorised sort of the values alone costs under two selections, and then serves every
        # quantile, tie and window that any statistic asks for.
        if self._distribution is None:
            self._distribution = Distribution(np.sort(self.values))
        return self._distribution

    def at_or_below(self, threshold: float) -> NDArray[np.int32]:
        """Count each user's events at or below a threshold, from the nearest counts at hand."""
        known = [self._latest, (math.inf, self.counts)]
        if self._distribution is not None:
            rank = self._rank(threshold)
            known.append((-math.inf, np.zeros(self.size, np.int32)))
            known.sort(key=lambda entry: abs(self._rank(entry[0]) - rank))
        start, counts = known[0]
        if start == threshold:
            return counts
        users = [self.users[rows] for rows in self._rows(*sorted((start, threshold)))]
        between = _tally(np.concatenate(users, dtype=np.intp), self.size)
        counts = counts + between if start < threshold else counts - between
        self._latest = (threshold, counts)
        return counts

    def moments(
        self, thresholds: Floats, level: float, step: float, covariates: Floats | None = None
    ) -> Moments:
        """Give the moments at each threshold, and Σrᵢxᵢ for each row x of `covariates`."""
        distinct, order = np.unique(thresholds, return_inverse=True)
        covariates = np.empty((0, self.size)) if covariates is None else covariates
        sums: dict[int, Sums] = {}
        for band in self._bands(distinct, level, step):
            inside = band.base[band.members]
            counts, columns = self.counts[band.members].astype(np.float64), covariates[:, band.members]
            # Everyone else has the same residual at all of the band's thresholds.
            band.base[band.members] = 0
            others = _sums(band.base, self.counts, covariates)
            for position, added in zip(band.positions, _added(band, distinct, step), strict=True):
                own = _sums(inside + added, counts, columns)
                sums[position] = Sums(
                    own.total + others.total,
                    own.squares + others.squares,
                    own.by_events + others.by_events,
                    max(own.largest, others.largest),
                    own.by_covariates + others.by_covariates,
                )
        return Moments.of([sums[position] for position in order.tolist()], len(covariates))

    def residuals(self, threshold: float, level: float, step: float) -> Floats:
        """Give every user's sᵢ − level·nᵢ."""
        thresholds = np.array([threshold])
        band = next(self._bands(thresholds, level, step))
        band.base[band.members] += next(_added(band, thresholds, step))
        return band.base

    def mean_moments(self, values: Floats | None = None) -> MeanMoments:
        """Give the moments of the events' values, or of other numbers in their place."""
        values = self.values if values is None else values
        if not len(values):
            return MeanMoments(0.0, 0.0, 0.0, 0.0)
        mean = float(values.mean())
        residuals = np.asarray(np.bincount(self.users, values - mean, self.size), np.float64)
        sums = _sums(residuals, self.counts, np.empty((0, 0)))
        return MeanMoments(mean, sums.squares, sums.by_events, sums.largest, _only(values))

    def window(self, low: float, high: float) -> ValueWindow:
        edge = math.nextafter(low, -math.inf)
        below = self.at_or_below(edge)
        rows = np.concatenate([*self._rows(edge, high)])
        users, values = self.users[rows], self.values[rows]
        pairs = (self.counts.astype(np.int64) << 32) | below
        members, owners = self._members(users)
        signatures = mix(pairs[members].view(np.uint64))
        # A sum of hashes is the same for the same values in any order. Adding zero turns −0 into 0.
        np.add.at(signatures, owners, mix(~(values + 0.0).view(np.uint64)))
        examples, copies = _groups(signatures)
        kind_of = np.full(len(members), -1)
        kind_of[examples] = np.arange(len(examples))
        kinds = kind_of[owners]
        kept = np.flatnonzero(kinds >= 0)
        kept = kept[np.argsort(values[kept])]
        inside = pairs[members[examples]]
        pairs[members] = 0
        others, other_copies = np.unique(pairs.compress(pairs > 0), return_counts=True)
        events, under = np.divmod(np.concatenate([inside, others]), 1 << 32)
        return ValueWindow(events, under, np.concatenate([copies, other_copies]), values[kept], kinds[kept])

    def kept(self, limit: int) -> NDArray[np.bool_]:
        """Mark the events that `Reducer.thinned` keeps."""
        rows = np.flatnonzero((self.counts > limit)[self.users])
        rows = rows[np.lexsort((self.values[rows], self.users[rows]))]
        users = self.users[rows]
        before = np.arange(len(rows)) - users.searchsorted(users)
        n = self.counts[users].astype(np.int64)
        keep = np.ones(len(self.values), bool)
        keep[rows] = (2 * (before + 1) * limit + n) // (2 * n) > (2 * before * limit + n) // (2 * n)
        return keep

    def _bands(self, thresholds: Floats, level: float, step: float) -> Iterator[_Band]:
        """Split rising thresholds wherever a pass over the events is cheaper than carrying those between."""
        if not len(thresholds):
            return
        ordered = self.distribution.values
        lows, highs = thresholds - step / 2, thresholds + step / 2
        gaps = np.diff(ordered.searchsorted(lows, "right"))
        cuts = np.flatnonzero(gaps > max(len(ordered) // 100, 2000)) + 1
        for positions in np.split(np.arange(len(thresholds)), cuts):
            low, high = lows[positions[0]], highs[positions[-1]]
            base = np.multiply(self.counts, -level, dtype=np.float64)
            base += self.at_or_below(low)
            rows = np.concatenate([*self._rows(low, high)])
            members, owners = self._members(self.users[rows])
            yield _Band(positions.tolist(), base, members, owners, self.values[rows])

    def _rows(self, low: float, high: float) -> Iterator[NDArray[np.intp]]:
        """Find the events with low < value ≤ high, a chunk at a time."""
        for start in range(0, len(self.values) or 1, _CHUNK):
            values = self.values[start : start + _CHUNK]
            marks = values <= high if low == -math.inf else values > low
            if -math.inf < low and high < math.inf:
                marks &= values <= high
            rows = np.flatnonzero(marks)
            rows += start
            yield rows

    def _members(self, users: Codes) -> tuple[Ints, Ints]:
        """Give the distinct codes among `users`, and the place of each of `users` among those."""
        marks = np.zeros(self.size, bool)
        marks[users] = True
        members = np.flatnonzero(marks)
        places = np.empty(self.size, np.int64)
        places[members] = np.arange(len(members))
        return members, places[users]

    def _rank(self, threshold: float) -> int:
        return int(self.distribution.values.searchsorted(threshold, "right"))


def _tally(codes: NDArray[Any], size: int) -> NDArray[np.int32]:
    # `numpy.add.at` does less work, but holds the GIL, so the arms could not be counted side by side.
    return np.bincount(codes, minlength=size).astype(np.int32)


def _only(values: Floats) -> float | None:
    top = float(values.max())
    # A glance at the first few spares most data the full pass.
    varied = any(((part != 0) & (part != top)).any() for part in (values[:100], values))
    return None if varied or top < 0 else top


def _added(band: _Band, thresholds: Floats, step: float) -> Iterator[Floats]:
    """For each of the band's thresholds, count each member's events inside the band and at or below it."""
    members = len(band.members)
    if len(band.values) and band.values.min() == band.values.max():
        tied = np.bincount(band.owners, minlength=members).astype(np.float64)
        return (tied * float(counted(band.values[:1], t, step)[0]) for t in thresholds[band.positions])
    return (
        np.bincount(band.owners, counted(band.values, t, step), members).astype(np.float64, copy=False)
        for t in thresholds[band.positions]
    )


def _sums(residuals: Floats, counts: NDArray[Any], covariates: Floats) -> Sums:
    largest = max(residuals.max(initial=0), -residuals.min(initial=0)) ** 2
    products = np.array([dot(residuals, other) for other in covariates])
    return Sums(float(residuals.sum()), dot(residuals, residuals), dot(residuals, counts), largest, products)


def _groups(keys: NDArray[np.uint64]) -> tuple[Ints, Ints]:
    """For each distinct key, in rising order, give one position that holds it and how many do."""
    order = np.argsort(keys)
    ordered = keys[order]
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(keys)])
    return order[starts], np.diff(starts, append=len(keys))
