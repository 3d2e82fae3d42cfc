"""`compare` with the default method, against NumPy's quantile of both arms with no inference."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from quantab_platform.stats.compare import compare
from quantab_platform.stats.sample import Sample
from quantab_platform.stats.scenario import Scenario
from tests.benchmarks.harness import Row, measure

USERS_AN_ARM = {"small": 100_000, "usual": 1_000_000, "tenfold": 10_000_000}
SHAPES = {"plain": Scenario(), "ties": Scenario(step=100), "active": Scenario(pareto=1.2)}
AT_MOST_TWICE = 1 / 2
# The first call imports modules and grows the heap, so the median of three would be the worse of two.
REPEATS = 5
LEVELS = {"p50": 0.5, "p90": 0.9}


def shuffled_arms(users, shape):
    """Both arms as (ids, values), with dense ids dealt at random between them and rows in random order."""
    rng = np.random.default_rng(1)
    ids = rng.permutation(2 * users)
    arms = []
    for sample in replace(SHAPES[shape], users=users, effect=0.02).draw(rng):
        order = rng.permutation(len(sample))
        arms.append((ids[sample.users[order]], sample.values[order]))
    return arms


def row(work, arms, statistic, *, hashed):
    def baseline():
        if hashed:
            for ids, _ in arms:
                pd.factorize(ids)
        return [np.quantile(values, LEVELS[statistic]) for _, values in arms]

    ours = measure(lambda: compare(Sample(*arms[0]), Sample(*arms[1]), statistic), REPEATS)
    theirs = measure(baseline, REPEATS)
    assert [ours.value.control.estimate, ours.value.treatment.estimate] == theirs.value
    name = "numpy.quantile of both arms" + (", and pandas.factorize of their ids" if hashed else "")
    return Row(work, name, ours.seconds, theirs.seconds, AT_MOST_TWICE, ours.peak_mb, theirs.peak_mb)


def run(size: str, shape: str, folder: Path) -> list[Row]:
    users = USERS_AN_ARM[size]
    arms = shuffled_arms(users, shape)
    rows = [row(f"compare {name}, {users:,} users an arm", arms, name, hashed=False) for name in LEVELS]
    sparse = np.random.default_rng(2).integers(2**63, size=2 * users)
    text = np.array([f"{number:016x}" for number in sparse.tolist()], dtype=object)
    for kind, labels in (("64-bit", sparse), ("text", text)):
        relabelled = [(labels[ids], values) for ids, values in arms]
        rows.append(row(f"compare p90, {kind} ids", relabelled, "p90", hashed=True))
    return rows
