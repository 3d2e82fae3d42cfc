"""Segments, the effect curve, a report, a plan and variance reduction, each beside a default analysis."""

from datetime import timedelta

import duckdb

from quantab_platform import Platform
from tests.benchmarks import stored
from tests.benchmarks.harness import Row, measure
from tests.support.data import START

AT_MOST_FIVE_TIMES = 1 / 5
MEASURES = ["page_load:p50", "page_load:p90"]
# The same users and events, entered so late that about half of the events are history.
WITH_HISTORY = "late-entry"
LATE_ENTRY = START + timedelta(days=11)


def run(size, shape, folder):
    home, url = stored.build(folder, size, shape)
    repeats = 1 if size == "tenfold" else 3
    with Platform(url) as platform:
        _prepare(platform, home)
        features = {
            "segments, 2 devices": lambda: platform.analyze(stored.KEY, by="device"),
            "segments, 5 pages": lambda: platform.analyze(stored.KEY, by="page"),
            "effect curve": lambda: platform.analyze(stored.KEY, curves=True),
            "HTML report with a guardrail": lambda: platform.report(stored.KEY).write(home / "report.html"),
            "plan": lambda: platform.plan("page_load:p90", "2%"),
            "variance reduction": lambda: _reduced(platform.analyze(WITH_HISTORY)),
        }
        platform.analyze(stored.KEY)
        default = measure(lambda: platform.analyze(stored.KEY), repeats)
        timed = {work: measure(feature, repeats) for work, feature in features.items()}
    return [
        Row(
            work,
            "default analysis",
            ours.seconds,
            default.seconds,
            AT_MOST_FIVE_TIMES,
            ours.peak_mb,
            default.peak_mb,
        )
        for work, ours in timed.items()
    ]


def _reduced(analysis):
    """Timing an analysis that did not use its history would prove nothing."""
    assert all(result.unadjusted for result in analysis.results)


def _prepare(platform, home):
    if platform.guardrails.list(stored.KEY):
        return
    late = home / "late-entry.parquet"
    duckdb.sql(
        f"SELECT DISTINCT user_id, variant, TIMESTAMP '{LATE_ENTRY:%Y-%m-%d}' AS timestamp "
        f"FROM read_parquet('{home}/exposures-*.parquet') WHERE experiment = '{stored.KEY}'"
    ).write_parquet(str(late))
    platform.experiments.create(WITH_HISTORY, {"control": 50, "treatment": 50}, MEASURES)
    platform.ingest.exposures([late], experiment=WITH_HISTORY)
    platform.guardrails.add(stored.KEY, "page_load:p90", "5%")
