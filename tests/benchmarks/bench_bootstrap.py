"""`compare` by bootstrap and permutation, against the user bootstrap alone in vectorised NumPy."""

from pathlib import Path

import numpy as np

from quantab_platform.stats.compare import compare
from quantab_platform.stats.sample import Sample
from tests.benchmarks.bench_compare import LEVELS, REPEATS, USERS_AN_ARM, shuffled_arms
from tests.benchmarks.harness import Row, measure

RESAMPLES = 1000
TIMED_RESAMPLES = 3


def grouped(ids, values):
    """The values in order of user, with each user's first position and count. This is left untimed."""
    order = np.argsort(ids)
    _, starts, counts = np.unique(ids[order], return_index=True, return_counts=True)
    return values[order], starts, counts


def plain_resample(values, starts, counts, level, rng):
    drawn = rng.integers(len(counts), size=len(counts))
    sizes = counts[drawn]
    rows = np.repeat(starts[drawn] - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
    return np.quantile(values[rows], level, overwrite_input=True)


def row(arms, by_user, users, shape, statistic):
    rng = np.random.default_rng(1)
    ours = measure(
        lambda: compare(*(Sample(*arm) for arm in arms), statistic, method="bootstrap", seed=1), REPEATS
    )
    theirs = measure(
        lambda: [plain_resample(*arm, LEVELS[statistic], rng) for arm in by_user], TIMED_RESAMPLES
    )
    assert ours.value.method.parameters["resamples"] == RESAMPLES
    return Row(
        f"bootstrap and permutation of {statistic}, {users:,} users an arm",
        "the user bootstrap in vectorised NumPy",
        ours.seconds,
        theirs.seconds * RESAMPLES,
        500 if shape == "active" else 1000,
        ours.peak_mb,
        theirs.peak_mb,
        f"baseline: the median of {TIMED_RESAMPLES} resamples, times {RESAMPLES:,}",
    )


def run(size: str, shape: str, folder: Path) -> list[Row]:
    arms = shuffled_arms(USERS_AN_ARM[size], shape)
    by_user = [grouped(*arm) for arm in arms]
    return [row(arms, by_user, USERS_AN_ARM[size], shape, statistic) for statistic in LEVELS]
