"""The Poisson bootstrap of a quantile, at a cost that follows the window and not the data."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.pool import Pool
from quantab_platform.stats.reducer import Floats, Ints
from quantab_platform.stats.weighted import Weights, at_ranks, batch_size, spread_quantiles

_BATCH = 128
_LOOKUP_CHUNK = 1 << 15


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
    order = np.argsort(joined, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(joined[order], joined[order])
    by_turn = order[np.argsort(turns, kind="stable")]
    weight_left, users_left = totals.copy(), np.bincount(joined, sizes)
    shares = np.empty(len(sizes), np.int64)
    for group in np.split(by_turn, np.bincount(turns).cumsum()[:-1]):
        parent = joined[group]
        shares[group] = rng.binomial(weight_left[parent], sizes[group] / users_left[parent])
        weight_left[parent] -= shares[group]
        users_left[parent] -= sizes[group]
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
