"""Tests that an experiment's users were split and measured as designed.

They are repeated at every look, so each p-value is the reciprocal of a Bayes factor, which under the null
hypothesis is unlikely ever to grow large. See Lindon and Malek (2022), "Anytime-valid inference for
multinomial count data". A check fails when its p-value is below `ALPHA`.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from quantab_platform.errors import InputError
from quantab_platform.stats.reduce.protocol import Floats
from quantab_platform.stats.sequential import SMALLEST_P

ALPHA = 0.001

# The priors' strengths, in users. The weak one catches an empty arm early, the strong one a slight leak.
_CONCENTRATIONS = (2.0, 100.0, 10_000.0)
_MAX_BUCKETS = 512


def sample_ratio(counts: ArrayLike, weights: ArrayLike) -> float:
    """Test that each variant's count of users, which may be zero, fits its declared weight."""
    users, shares = _table(counts, 1), _table(weights, 1)
    if len(users) != len(shares) or not shares.sum():
        raise InputError(f"Give one weight for each of the {len(users)} variants, not all of them zero.")
    if users[shares == 0].any():
        return SMALLEST_P
    users, shares = users[shares > 0], shares[shares > 0] / shares.sum()
    evidence = [_log_marginal(users, strength * shares) for strength in _CONCENTRATIONS]
    return _p_value(evidence, float(users @ np.log(shares)))


def steady_split(entries: ArrayLike) -> float | None:
    """Test that the split did not change with entry time, whatever it was meant to be.

    `entries` counts the users who entered, with a row for each time bucket in order and a column for each
    variant. The answer is None until two buckets and two variants have users.
    """
    table = _occupied(_table(entries, 2))
    if min(table.shape) < 2:
        return None
    table = np.add.reduceat(table, np.arange(0, len(table), math.ceil(len(table) / _MAX_BUCKETS)))
    size = len(table)
    running = np.vstack([np.zeros(table.shape[1]), np.cumsum(table, axis=0)])
    # Every "before and after" finds a ramp or a late start; blocks of each scale find a passing outage.
    lengths = (2**power for power in range((size - 1).bit_length()))
    spans = [(0, stop) for stop in range(1, size)]
    spans += [(start, start + n) for n in lengths for start in range(n, size - n, n)]
    return _differs([running[stop] - running[start] for start, stop in spans], running[-1])


def event_coverage(exposed: ArrayLike, measured: ArrayLike) -> float | None:
    """Test that each variant has the same share of its exposed users `measured`, that is, with any event.

    The answer is None until two variants have users, and someone has an event.
    """
    everyone, seen = _table(exposed, 1), _table(measured, 1)
    if everyone.shape != seen.shape or (seen > everyone).any():
        raise InputError("Give each variant's exposed users, and how many of those have an event.")
    present = everyone > 0
    if present.sum() < 2 or not seen.any():
        return None
    return _differs([seen[present]], everyone[present])


def _differs(groups: Sequence[Floats], totals: Floats) -> float:
    """Test that each group of users is split like the rest, against the best-fitting single split."""
    prior = np.ones(len(totals))
    evidence = [_log_marginal(group, prior) + _log_marginal(totals - group, prior) for group in groups]
    return _p_value(evidence, float(totals @ np.log(totals / totals.sum())))


def _log_marginal(counts: Floats, prior: Floats) -> float:
    """Give the log probability of one sequence with these counts, under a Dirichlet prior on the split."""
    users, weights = counts.tolist(), prior.tolist()
    rising = sum(math.lgamma(a + n) - math.lgamma(a) for a, n in zip(weights, users, strict=True))
    return rising - math.lgamma(sum(weights) + sum(users)) + math.lgamma(sum(weights))


def _p_value(log_alternatives: list[float], log_null: float) -> float:
    log_factor = float(np.logaddexp.reduce(log_alternatives)) - math.log(len(log_alternatives)) - log_null
    return max(math.exp(-max(log_factor, 0)), SMALLEST_P)


def _occupied(table: Floats) -> Floats:
    return np.asarray(table[table.any(axis=1)][:, table.any(axis=0)])


def _table(data: ArrayLike, dimensions: int) -> Floats:
    table = np.asarray(data, np.float64)
    if not table.size:
        return np.zeros((0,) * dimensions)
    if table.ndim != dimensions or not (np.isfinite(table) & (table >= 0)).all():
        raise InputError(f"Expected a {dimensions}-dimensional table of numbers that are 0 or more.")
    return table
