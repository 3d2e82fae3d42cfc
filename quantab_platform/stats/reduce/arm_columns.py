"""One arm's events in memory, and the passes over them that answer a reducer's questions."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce import thinning
from quantab_platform.stats.reduce.distribution import Distribution
from quantab_platform.stats.reduce.kinds import Kinds, paired, unpaired
from quantab_platform.stats.reduce.ordering import Bucketed, Weighted, distribution
from quantab_platform.stats.reduce.passes import Bits, chunks, packed, pieces, rows_between, tally
from quantab_platform.stats.reduce.protocol import (
    Activity,
    Floats,
    Ints,
    MeanMoments,
    Moments,
    ValueWindow,
    counted,
)
from quantab_platform.stats.reduce.user_codes import Codes, mix

# The columns of `_sums` that come before those for covariates.
_OWN_SUMS = 4
# A narrow band's thresholds are taken together, up to this many events in all.
_BATCH_CELLS = 1 << 15
_STRIDE = 251
# From this many users, a pass over them or their events costs more than the bookkeeping that spares it.
_MANY_USERS = 200_000
# The events of a band or a window are remembered, if they are at most this share of all.
_REMEMBERED = 1 / 8


@dataclass(frozen=True)
class _Band:
    """Thresholds that lie close together, with what it takes to find the residuals at each."""

    positions: list[int]
    below: NDArray[Any]
    """Every user's events below the band."""
    members: Ints
    """The users who have an event inside the band."""
    owners: Ints
    """For each event inside, its user's index among `members`."""
    values: Floats

    def added(self, thresholds: Floats, step: float) -> Floats:
        """Count each member's events inside the band and at or below a threshold, with a row for each."""
        if self._tied is not None:
            return counted(self.values[:1], thresholds[:, None], step) * self._tied
        parts, members = counted(self.values, thresholds[:, None], step), len(self.members)
        return np.array([np.bincount(self.owners, row, members) for row in parts], np.float64)

    @cached_property
    def _tied(self) -> Ints | None:
        """Each member's events, if the band holds only one value."""
        return np.bincount(self.owners) if len(self.values) and np.ptp(self.values) == 0 else None


class ArmColumns:
    """Events as parallel arrays. `users` holds codes below `size`, and a code may have no event.

    Users' counts of events come in the narrowest unsigned type that holds them: widen them for arithmetic.
    """

    def __init__(
        self,
        users: Codes,
        values: Floats,
        size: int,
        counts: NDArray[Any] | None = None,
        activity: Activity | None = None,
    ) -> None:
        self.users, self.values, self.size = users, values, size
        counts = _counts(users, size) if counts is None else counts
        busiest = activity.busiest if activity else int(counts.max(initial=0))
        self.counts: NDArray[Any] = counts.astype(np.min_scalar_type(busiest), copy=False)
        self.activity = activity or Activity.of(_histogram(self.counts, busiest))
        self._distribution: Distribution | None = None
        self._kinds_made: Kinds | None = None
        self._latest_rows: tuple[NDArray[Any], NDArray[np.intp]] | None = None
        self._latest_bits: tuple[float, Bits] = (math.nan, np.empty(0, np.uint64))
        self._latest: tuple[float, NDArray[Any]] = (math.inf, self.counts)

    @property
    def distribution(self) -> Distribution:
        if self._distribution is None:
            self._distribution = distribution(
                Weighted(self.values), self.activity.squares / max(len(self.values), 1)
            )
        return self._distribution

    @property
    def _kinds(self) -> Kinds:
        # Python 3.11's `cached_property` has one lock for all instances, so the arms would take turns.
        if self._kinds_made is None:
            self._kinds_made = Kinds(self.counts, self.activity)
        return self._kinds_made

    def rows_between(self, low: float, high: float) -> Iterator[NDArray[np.intp]]:
        """Find the events with low < value ≤ high, in pieces and in no set order."""
        if low >= high:
            return iter([np.empty(0, np.intp)])
        if isinstance(self._distribution, Bucketed):
            return self._distribution.rows_between(low, high)
        if self._latest_rows is not None:
            (start, stop), (first, last), rows = self._ranks(low, high), *self._latest_rows
            if start == stop or (first <= start and stop <= last):
                return map(rows.take, rows_between(self.values.take(rows), low, high))
        return rows_between(self.values, low, high)

    def _rows_inside(self, low: float, high: float) -> NDArray[np.intp]:
        """Find the events of a band or a window. Where values repeat, the next one often holds no others."""
        rows = np.concatenate([*self.rows_between(low, high)])
        is_exact = type(self._distribution) is Distribution
        if is_exact and self.size >= _MANY_USERS and 0 < len(rows) <= _REMEMBERED * len(self.values):
            self._latest_rows = self._ranks(low, high), rows
        return rows

    def _ranks(self, low: float, high: float) -> NDArray[Any]:
        return self.distribution.through(np.array([low, high]))

    def at_or_below(self, threshold: float) -> NDArray[Any]:
        """Count each user's events at or below a threshold, from the nearest counts at hand."""
        known = [self._latest, (math.inf, self.counts)]
        if self._distribution is not None:
            known.append((-math.inf, np.zeros(self.size, self.counts.dtype)))
            ranks = self._distribution.through(np.array([threshold, *(at for at, _ in known)]))
            known = [known[np.abs(ranks[1:] - ranks[0]).argmin()]]
        start, counts = known[0]
        if start == threshold:
            return counts
        users = map(self.users.take, self.rows_between(*sorted((start, threshold))))
        move = np.add if start < threshold else np.subtract
        self._latest = (threshold, move(counts, tally(users, self.size, self.activity.busiest)))
        return self._latest[1]

    def bits_at_or_below(self, threshold: float) -> Bits:
        """Mark the events at or below a threshold. The latest marks are kept, as each dimension asks."""
        if self._latest_bits[0] != threshold:
            self._latest_bits = (threshold, packed(self.values <= threshold))
        return self._latest_bits[1]

    def moments(
        self, thresholds: Floats, level: float, step: float, covariates: Floats | None = None
    ) -> Moments:
        """Give the moments at each threshold, and Σrᵢxᵢ for each row x of `covariates`."""
        distinct, order = np.unique(thresholds, return_inverse=True)
        covariates = np.empty((0, self.size)) if covariates is None else covariates
        sums = np.empty((len(distinct), _OWN_SUMS + len(covariates)))
        for band in self._bands(distinct, step):
            counts, columns = self.counts[band.members].astype(np.float64), covariates[:, band.members]
            inside = band.below[band.members] - level * counts
            others = self._outside(band, level, covariates)
            batch = max(_BATCH_CELLS // max(len(band.values), 1), 1)
            for start in range(0, len(band.positions), batch):
                positions = band.positions[start : start + batch]
                residuals = inside + band.added(distinct[positions], step)
                sums[positions] = _joined(_sums(residuals, counts, columns), others)
        total, squares, by_events, largest = sums[order, :_OWN_SUMS].T
        return Moments(total, squares, by_events, largest, sums[order, _OWN_SUMS:])

    def residuals(self, threshold: float, level: float, step: float) -> Floats:
        """Give every user's sᵢ − level·nᵢ."""
        thresholds = np.array([threshold])
        band = next(self._bands(thresholds, step))
        residuals: Floats = band.below - level * self.counts
        residuals[band.members] += band.added(thresholds, step)[0]
        return residuals

    def mean_moments(self) -> MeanMoments:
        if not len(self.values):
            return MeanMoments(0.0, 0.0, 0.0, 0.0)
        mean = float(self.values.mean())
        moments = self._about(mean, self.totals(lambda chunk: self.values[chunk] - mean))
        return replace(moments, only=_only(self.values))

    def moments_of(self, terms: Callable[[slice], Floats]) -> MeanMoments:
        """Do as `mean_moments` does for other numbers, which should have a mean near zero."""
        totals = self.totals(terms)
        mean = float(totals.sum()) / max(len(self.values), 1)
        return self._about(mean, totals - mean * self.counts)

    def _about(self, mean: float, residuals: Floats) -> MeanMoments:
        [[_, squares, by_events, largest]] = _sums(
            residuals[None], self.counts, np.empty((0, self.size))
        ).tolist()
        return MeanMoments(mean, squares, by_events, largest)

    def totals(self, terms: Callable[[slice], Floats]) -> Floats:
        """Add up each user's terms, which are given for a chunk of events at a time."""
        numbers = np.empty(len(self.users))
        for chunk in chunks(len(numbers)):
            numbers[chunk] = terms(chunk)
        # `numpy.add.at` is no faster here and holds the GIL, so the arms could not run side by side.
        return np.asarray(np.bincount(self.users, numbers, self.size), np.float64)

    def window(self, low: float, high: float) -> ValueWindow:
        edge = math.nextafter(low, -math.inf)
        rows, below = self._rows_inside(edge, high), self.at_or_below(edge)
        users, values = self.users[rows], self.values[rows]
        members, owners = self._members(users)
        pairs = paired(self.counts[members], below[members])
        signatures = mix(pairs.view(np.uint64))
        # A sum of hashes is the same for the same values in any order. Adding zero turns −0 into 0.
        np.add.at(signatures, owners, mix(~(values + 0.0).view(np.uint64)))
        examples, copies = _groups(signatures)
        kind_of = np.full(len(members), -1)
        kind_of[examples] = np.arange(len(examples))
        kinds = kind_of[owners]
        kept = np.flatnonzero(kinds >= 0)
        kept = kept[np.argsort(values[kept])]
        others, other_copies = self._kinds.without(members, below)
        events, under = unpaired(np.concatenate([pairs[examples], others]))
        return ValueWindow(events, under, np.concatenate([copies, other_copies]), values[kept], kinds[kept])

    def kept(self, limit: int) -> NDArray[np.bool_]:
        """Mark the events that `Reducer.thinned` keeps."""
        return thinning.kept(self.users, self.values, self.counts, limit)

    def _outside(self, band: _Band, level: float, covariates: Floats) -> Floats:
        """Sum over the users with no event in a band, whose residuals are the same at all its thresholds."""
        if self.size >= _MANY_USERS and not len(covariates):
            pairs, copies = self._kinds.without(band.members, band.below)
            events, below = unpaired(pairs)
            each = below - level * events
            totals = (copies * each * np.array([np.ones(len(each)), each, events])).sum(axis=1)
            return np.append(totals, np.square(each).max(initial=0))[None]

        def part(chunk: slice) -> Floats:
            counts = self.counts[chunk].astype(np.float64)
            residuals = band.below[chunk] - level * counts
            first, last = band.members.searchsorted([chunk.start, chunk.stop])
            residuals[band.members[first:last] - chunk.start] = 0
            return _sums(residuals[None], counts, covariates[:, chunk])

        return reduce(_joined, map(part, chunks(self.size)))

    def _bands(self, thresholds: Floats, step: float) -> Iterator[_Band]:
        """Split rising thresholds wherever a pass over the events is cheaper than carrying those between."""
        if not len(thresholds):
            return
        lows, highs = thresholds - step / 2, thresholds + step / 2
        gaps = np.diff(self.distribution.through(lows))
        cuts = np.flatnonzero(gaps > max(len(self.values) // 100, 2000)) + 1
        for positions in np.split(np.arange(len(thresholds)), cuts):
            low, high = lows[positions[0]], highs[positions[-1]]
            rows = self._rows_inside(low, high)
            members, owners = self._members(self.users[rows])
            yield _Band(positions.tolist(), self.at_or_below(low), members, owners, self.values[rows])

    def _members(self, users: Codes) -> tuple[Ints, Ints]:
        """Give the distinct codes among `users`, and the place of each of `users` among those."""
        if 50 * len(users) < self.size:
            return np.unique(users.astype(np.int64), return_inverse=True)
        marks = np.zeros(self.size, bool)
        marks[users] = True
        members = np.flatnonzero(marks)
        places = np.empty(self.size, np.int32)
        places[members] = np.arange(len(members))
        return members, places.take(users).astype(np.int64)


def _counts(users: Codes, size: int) -> NDArray[Any]:
    """Count each user's events. Two bytes are nearly always enough, and the total shows when they are not."""
    counts = tally(pieces(users), size, np.iinfo(np.uint16).max)
    if not (missing := len(users) - int(counts.sum(dtype=np.min_scalar_type(len(users))))):
        return counts
    # A sample shows who can have had more, unless the rows fall in step with it.
    codes, copies = np.unique(users[::_STRIDE], return_counts=True)
    counts = counts.astype(np.uint32)
    for code in codes[np.argsort(-copies)[: np.count_nonzero(copies * _STRIDE > 1 << 15)]]:
        more = sum(int(np.count_nonzero(piece == code)) for piece in pieces(users)) - int(counts[code])
        counts[code] += more
        if not (missing := missing - more):
            return counts
    return tally(pieces(users), size, len(users))


def _histogram(counts: NDArray[Any], busiest: int) -> NDArray[Any]:
    """Count the users with each number of events."""
    if len(counts) < _MANY_USERS:
        return np.bincount(counts, minlength=busiest + 1)
    # Two users' bytes make one code, which halves the tally. A count too large for a byte goes apart.
    small = np.zeros(len(counts) + len(counts) % 2, np.uint8)
    small[: len(counts)] = counts
    busy = np.flatnonzero(counts > 0xFF) if busiest > 0xFF else np.empty(0, np.intp)
    small[busy] = 0
    table = tally(pieces(small.view(np.uint16)), 1 << 16, len(counts)).reshape(0x100, 0x100)
    histogram = np.bincount(counts[busy], minlength=0x100)
    histogram[:0x100] = table.sum(axis=0) + table.sum(axis=1)
    return histogram


def _only(values: Floats) -> float | None:
    top = float(values.max())
    # A glance at the first few spares most data the full pass.
    varied = any(((part != 0) & (part != top)).any() for part in (values[:100], values))
    return None if varied or top < 0 else top


def _sums(residuals: Floats, counts: NDArray[Any], covariates: Floats) -> Floats:
    """Give the fields of `Moments`, side by side, for each row of residuals."""
    sums = np.empty((len(residuals), _OWN_SUMS + len(covariates)))
    sums[:, 0] = residuals.sum(axis=1)
    # BLAS would start threads of its own, which spin against ours.
    sums[:, 1] = np.einsum("ti,ti->t", residuals, residuals)
    sums[:, 2] = np.einsum("ti,i->t", residuals, counts)
    sums[:, 3] = np.maximum(residuals.max(axis=1, initial=0), -residuals.min(axis=1, initial=0)) ** 2
    sums[:, _OWN_SUMS:] = np.einsum("ti,ji->tj", residuals, covariates)
    return sums


def _joined(first: Floats, second: Floats) -> Floats:
    """Give the `_sums` of two sets of users together."""
    sums = first + second
    sums[:, 3] = np.maximum(first[:, 3], second[:, 3])
    return sums


def _groups(keys: NDArray[np.uint64]) -> tuple[Ints, Ints]:
    """For each distinct key, in rising order, give one position that holds it and how many do."""
    order = np.argsort(keys)
    ordered = keys[order]
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(keys)])
    return order[starts], np.diff(starts, append=len(keys))
