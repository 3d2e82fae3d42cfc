"""One large experiment on Trino: how long it takes, what comes back, and whether the answer is exact."""

import math
import os
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl

from quantab_platform import Platform, compare
from quantab_platform.stats.scenario import Scenario
from tests.evidence.warehouse.lakes import TrinoLake
from tests.evidence.warehouse.twins import DAY_US, KEY, NOW, assert_close, register, times
from tests.support.data import START, Clock

STATISTICS = ("p50", "p90")
FILE_ROWS = 5_000_000


def run(url: str, folder: Path, events: int, step: float) -> None:
    started = time.monotonic()
    users = math.ceil(events * 1.002 / 2 / Scenario.events_per_user)
    arms = Scenario(users=users, effect=0.01, step=step).draw(1)
    lake = TrinoLake(url, folder)
    _write(lake, arms, users)
    total = len(arms[0]) + len(arms[1])
    print(f"Wrote {total:,} events of {2 * users:,} users in {time.monotonic() - started:.0f} s", flush=True)

    with Platform(f"sqlite:///{folder}/scale.db", clock=Clock(NOW + timedelta(hours=1))) as platform:
        register(platform, lake.url, events={"dimensions": {}})
        measures = [f"load:{statistic}" for statistic in STATISTICS]
        platform.experiments.create(
            KEY, ["control=1", "treatment=1"], measures, source="lake", start=START, end=NOW
        )
        started, started_cpu = time.monotonic(), time.process_time()
        analysis = platform.analyze(KEY)
    seconds, rows = time.monotonic() - started, analysis.source["rows_returned"]
    print(
        f"analyze, {' and '.join(STATISTICS)}: {seconds:.1f} s "
        f"({time.process_time() - started_cpu:.1f} s of CPU in quantab), "
        f"{analysis.source['statements']} statements, {rows:,} rows returned "
        f"({rows / total:.2%} of the events)",
        flush=True,
    )
    print(
        f"Scaled to a billion events: {seconds * os.cpu_count() * 1e9 / total / 60:,.0f} core-minutes, "
        f"about {rows * math.sqrt(1e9 / total):,.0f} rows"
    )
    for statistic, result in zip(STATISTICS, analysis.results, strict=True):
        # The end was declared after the data was there, so the intervals are always valid.
        expected = compare(*arms, statistic, alpha=result.alpha, horizon="anytime").to_dict()
        found = result.to_dict()
        for part in ("control", "treatment", "difference", "relative", "p_value"):
            assert_close(found[part], expected[part], f"{statistic}.{part}")
        change = result.difference
        print(f"{statistic}: {change.estimate:+.3f} ms [{change.low:+.3f}, {change.high:+.3f}], as in memory")


def _write(lake: TrinoLake, arms, users: int) -> None:
    """Rows are in random order and ids are text, so that the layout does none of the work."""
    rng = np.random.default_rng(2)
    entries = rng.integers(0, 3 * DAY_US, 2 * users)

    def ids(numbers):
        return "user-" + pl.Series(numbers).cast(pl.String)

    def exposures(rows):
        variant = pl.Series(["control", "treatment"]).gather(rows // users)
        columns = {"user_id": ids(rows), "variant": variant, "timestamp": times(entries[rows])}
        return pl.DataFrame(columns).with_columns(experiment=pl.lit(KEY))

    owners, values = (np.concatenate([getattr(arm, name) for arm in arms]) for name in ("users", "values"))

    def events(rows):
        who = owners[rows]
        columns = {
            "user_id": ids(who),
            "value": values[rows],
            "timestamp": times(rng.integers(entries[who], 7 * DAY_US)),
        }
        return pl.DataFrame(columns).with_columns(metric=pl.lit("load"))

    for name, frame, count in (("exposures", exposures, 2 * users), ("events", events, len(values))):
        first, *others = np.array_split(rng.permutation(count), max(2, count // FILE_ROWS))
        lake.create(name, frame(first))
        for rows in others:
            lake.append(name, frame(rows))
