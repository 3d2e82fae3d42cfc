"""An A/A check of 1,000 splits, against one call of `compare` for each split."""

from pathlib import Path

from quantab_platform.stats.compare import compare
from quantab_platform.stats.options import Options
from quantab_platform.stats.sample import Sample
from tests.benchmarks.bench_compare import LEVELS, USERS_AN_ARM, shuffled_arms
from tests.benchmarks.harness import Row, measure
from tests.support.aa import check_sample

SPLITS = 1000
TIMED_CALLS = 5


def row(ids, values, users, statistic):
    halves = [(ids[rows], values[rows]) for rows in (ids % 2 == 0, ids % 2 == 1)]
    ours = measure(lambda: check_sample(Sample(ids, values), statistic, Options(seed=1), splits=SPLITS))
    theirs = measure(lambda: compare(*(Sample(*half) for half in halves), statistic), TIMED_CALLS)
    assert ours.value.splits == SPLITS
    return Row(
        f"aa of {statistic}, {SPLITS:,} splits of {users:,} users",
        f"{SPLITS:,} calls of compare",
        ours.seconds,
        theirs.seconds * SPLITS,
        50,
        ours.peak_mb,
        theirs.peak_mb,
        f"baseline: the median of {TIMED_CALLS} calls on halves already divided, times {SPLITS:,}",
    )


def run(size: str, shape: str, folder: Path) -> list[Row]:
    ids, values = shuffled_arms(USERS_AN_ARM[size], shape)[0]
    return [row(ids, values, USERS_AN_ARM[size], statistic) for statistic in LEVELS]
