"""The Poisson bootstrap of a quantile, at a cost that follows the window and not the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import takewhile
from typing import Self

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.passes import stable_order
from quantab_platform.stats.reduce.protocol import Floats, Ints, ValueWindow
from quantab_platform.stats.reduce.user_codes import mix
from quantab_platform.stats.reduce.weighted_quantiles import Weights, at_ranks, batch_size, spread_quantiles

_BATCH = 128
_LOOKUP_CHUNK = 1 << 17
# Up to this many binomials are quicker to draw one by one, which gives the same numbers.
_FEW_DRAWS = 12


def exact_level(level: float) -> Fraction:
    """Give a level as the fraction that was meant, small enough for 64-bit ranks."""
    return Fraction(level).limit_denominator(10**6)


@dataclass(frozen=True)
class Pool:
    """One arm, seen through the window [low, high] around its quantile at `level`.

    Group g holds `sizes[g]` users. Each has the events `values[owners == g]`, in rising order. Their other
    events matter only through `surplus[g]`: the count below the window less level × the count of all,
    times the level's denominator, so that ranks stay exact integers.

    `narrow` puts the groups in an order that depends on nothing but the data's ranks: single users with an
    event in the window, then larger groups with one, then groups with none. Random draws therefore meet the
    same users whatever the order of the rows, the users' labels or the unit of measurement.
    """

    level: Fraction
    low: float
    high: float
    values: Floats
    owners: Ints
    sizes: Ints
    surplus: Ints

    @classmethod
    def of(cls, window: ValueWindow, level: float, bounds: tuple[float, float]) -> Self:
        exact = exact_level(level)
        surplus = window.below * exact.denominator - window.events * exact.numerator
        return cls(exact, *bounds, window.values, window.kinds, window.copies, surplus)

    def narrow(self, low: float, high: float) -> tuple["Pool", Ints]:
        """Give the pool of a window inside this one, and the group there that each group here joins."""
        count = len(self.sizes)
        passed = np.bincount(self.owners[self.values < low], minlength=count)
        surplus = self.surplus + passed * self.level.denominator
        inside = (self.values >= low) & (self.values <= high)
        values, owners = self.values[inside], self.owners[inside]
        ranks = (np.diff(values, prepend=values[:1]) > 0).cumsum()

        # A sum of hashes identifies a user's ranks in any order, barring a 2⁻⁶⁴ collision.
        signatures = mix((2 * surplus + 1).view(np.uint64))
        np.add.at(signatures, owners, mix((2 * ranks).astype(np.uint64)))
        distinct, groups = np.unique(signatures, return_inverse=True)
        members = np.empty(len(distinct), np.int64)
        members[groups] = np.arange(count)
        sizes = np.bincount(groups, self.sizes).astype(np.int64)
        present = np.bincount(owners, minlength=count)[members] > 0
        order = stable_order(np.where(present, sizes > 1, 2))
        groups, members = stable_order(order)[groups], members[order]

        # One member's events stand for the whole group.
        kept = np.flatnonzero(members[groups[owners]] == owners)
        pool = Pool(self.level, low, high, values[kept], groups[owners[kept]], sizes[order], surplus[members])
        return pool, groups


def resample(
    pool: Pool, ranges: Sequence[tuple[float, float]], step: float, resamples: int, seed: Sequence[int]
) -> Floats:
    """Each resample's quantile, or NaN where it lies outside the last of the nested `ranges` or is empty.

    A resample that leaves one range is finished in the next with the same weights. Every range has its own
    random stream, so adding a wider one changes none of the answers that the others gave.
    """
    pools: list[Pool] = []
    parents: list[Ints] = []
    for low, high in reversed(ranges):
        pool, joined = pool.narrow(low, high)
        pools.insert(0, pool)
        parents.insert(0, joined)
    streams = [np.random.default_rng([*seed, depth]) for depth in range(len(pools))]
    batch = batch_size(pools[0].sizes, pools[0].owners, step, _BATCH)

    estimates = np.empty(resamples)
    for start in range(0, resamples, batch):
        weights = draw(pools[0].sizes, min(batch, resamples - start), streams[0])
        found = estimates[start : start + batch]
        found[:] = locate(pools[0], weights, step)
        for column in np.flatnonzero(np.isnan(found)):
            totals = weights.columns(np.array([column]))[:, 0]
            for wider, joined, stream in zip(pools[1:], parents, streams[1:], strict=False):
                totals = share_out(totals, joined, wider.sizes, stream)
                found[column] = locate(wider, Weights(np.empty((0, 1), np.uint8), totals[:, None]), step)[0]
                if not math.isnan(found[column]):
                    break
    return estimates


def draw(sizes: Ints, resamples: int, rng: np.random.Generator) -> Weights:
    """Give every user a Poisson(1) weight. A group's total is then Poisson(its size)."""
    singles = int(np.argmax(np.append(sizes, 0) != 1))
    cells = singles * resamples
    bits = rng.bit_generator.random_raw(-(-cells // 8)).astype("<u8", copy=False).view("<u2")
    table = _poisson_pairs()
    for start in range(0, len(bits), _LOOKUP_CHUNK):
        chunk = bits[start : start + _LOOKUP_CHUNK]
        table.take(chunk.astype(np.intp), out=chunk, mode="wrap")
    rest = rng.poisson(sizes[singles:, None], (len(sizes) - singles, resamples))
    return Weights(bits.view(np.uint8)[:cells].reshape(singles, resamples), rest)


@cache
def _poisson_pairs() -> NDArray[np.uint16]:
    """Maps 16 random bits to two Poisson(1) bytes. Each pair's probability is exact to 2⁻¹⁶."""
    mass = np.array([math.exp(-1) / math.factorial(k) for k in range(16)])
    pairs = np.searchsorted(np.outer(mass, mass).cumsum(), (np.arange(1 << 16) + 0.5) / (1 << 16))
    return (pairs // 16 * 256 + pairs % 16).astype("<u2")


def share_out(totals: Ints, joined: Ints, sizes: Ints, rng: np.random.Generator) -> Ints:
    """Split each group's total among the finer groups that had `joined` it.

    Given their sum, Poisson weights are multinomial. That is drawn as a chain of binomials, one sibling of
    every group at a time.
    """
    order = stable_order(joined)
    siblings, parents, users = np.bincount(joined), joined[order], sizes[order]
    turns = np.arange(len(order)) - (siblings.cumsum() - siblings)[parents]
    users_left = np.bincount(joined, sizes).cumsum()[parents] - (users.cumsum() - users)
    by_turn = stable_order(turns)
    groups, parents, chances = order[by_turn], parents[by_turn], (users / users_left)[by_turn]
    left, shares, start = totals.copy(), np.empty(len(sizes), np.int64), 0
    for count in takewhile(lambda count: count > _FEW_DRAWS, np.bincount(turns).tolist()):
        turn = slice(start, start := start + count)
        shares[groups[turn]] = drawn = rng.binomial(left[parents[turn]], chances[turn])
        left[parents[turn]] -= drawn
    for group, parent, chance in zip(
        *(each[start:].tolist() for each in (groups, parents, chances)), strict=True
    ):
        shares[group] = share = rng.binomial(left.item(parent), chance)
        left[parent] -= share
    return shares


def locate(pool: Pool, weights: Weights, step: float) -> Floats:
    """The quantile under each column of weights, or NaN where the window cannot tell."""
    # The weight within the window that lies below the quantile, times the level's denominator.
    # Doubles are exact on integers of this size.
    target = -weights.totals(pool.surplus[None].astype(np.float64))[0].astype(np.int64)
    if not len(pool.values):
        return np.full(len(target), np.nan)
    counts = weights.rows(pool.owners)
    if step > 0:
        return spread_quantiles(
            pool.values, (pool.low, pool.high), counts, target / pool.level.denominator, step
        )
    rank, remainder = np.divmod(target - pool.level.numerator, pool.level.denominator)
    lower, upper = at_ranks(pool.values, counts, (rank, rank + (remainder > 0)))
    quantiles: Floats = lower + (upper - lower) * (remainder / pool.level.denominator)
    return quantiles
