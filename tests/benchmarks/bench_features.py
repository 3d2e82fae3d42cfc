"""Each feature that reads a stored experiment, beside a default analysis."""

from datetime import timedelta

import duckdb

from quantab_platform import Platform
from tests.benchmarks import stored
from tests.benchmarks.harness import Row, measure
from tests.support.data import START

MEASURES = ["page_load:p50", "page_load:p90"]
# The same users and events, entered so late that about half of the events are history.
WITH_HISTORY = "late-entry"
LATE_ENTRY = START + timedelta(days=11)


def run(size, shape, folder):
    home, _ = stored.build(folder, size, shape)
    repeats = 1 if size == "tenfold" else 3
    with stored.copied(home / "quantab.db") as store, Platform(f"sqlite:///{store}") as platform:
        _prepare(platform, home, store.parent)
        features = {
            "segments, 2 devices": lambda: platform.analyze(stored.KEY, by="device"),
            "segments, 5 pages": lambda: platform.analyze(stored.KEY, by="page"),
            "effect curve": lambda: platform.analyze(stored.KEY, curves=True),
            "per user": lambda: platform.analyze(stored.KEY, measures=["time_per_user:mean"]),
            "like for like, 10 cells": lambda: platform.analyze(
                stored.KEY, measures=["alike:p50", "alike:p90"]
            ),
            "plan": lambda: platform.plan("page_load:p90", "2%"),
            "variance reduction": lambda: _reduced(platform.analyze(WITH_HISTORY)),
        }
        default = _warm(lambda: platform.analyze(stored.KEY), repeats)
        timed = {work: _warm(feature, repeats) for work, feature in features.items()}
        guarded = {
            "check, one guardrail": lambda: platform.check(stored.KEY),
            "analyze with a guardrail": lambda: platform.analyze(stored.KEY),
            "HTML report with a guardrail": lambda: platform.report(stored.KEY).write(
                store.with_suffix(".html")
            ),
        }
        platform.guardrails.add(stored.KEY, "page_load:p90", "5%")
        timed |= {work: _warm(feature, repeats) for work, feature in guarded.items()}
    return [
        Row(
            work,
            "default analysis",
            ours.seconds,
            default.seconds,
            1 / 2 if work.startswith(("per user", "like for like")) else 1 / 5,
            ours.peak_mb,
            default.peak_mb,
        )
        for work, ours in timed.items()
    ]


def _warm(work, repeats):
    """A platform remembers what it has read twice, and each side gets that help."""
    work(), work()
    return measure(work, repeats)


def _reduced(analysis):
    """Timing an analysis that did not use its history would prove nothing."""
    assert all(result.unadjusted for result in analysis.results)


def _prepare(platform, home, scratch):
    late = scratch / "late-entry.parquet"
    # Dealt afresh, since a history that holds the first experiment's effect would not be used.
    variant = "CASE WHEN hash(user_id) % 2 = 0 THEN 'control' ELSE 'treatment' END AS variant"
    duckdb.sql(
        f"SELECT DISTINCT user_id, {variant}, TIMESTAMP '{LATE_ENTRY:%Y-%m-%d}' AS timestamp "
        f"FROM read_parquet('{home}/exposures-*.parquet') WHERE experiment = '{stored.KEY}'"
    ).write_parquet(str(late))
    platform.experiments.create(WITH_HISTORY, {"control": 50, "treatment": 50}, MEASURES)
    platform.ingest.exposures([late], experiment=WITH_HISTORY)
    platform.metrics.add("time_per_user", base="page_load", per_user="sum")
    platform.metrics.add("alike", base="page_load", within=["device", "page"])
