"""The rules for events mean on a warehouse what they mean on ingest."""

import math
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from quantab_platform.stats.scenario import Scenario
from quantab_platform.words.health import left_out
from tests.evidence.warehouse.lakes import quoted
from tests.evidence.warehouse.twins import DAY_US, HOUR_US, KEY, NOW, frames, register, times
from tests.support.data import START

MEASURES = ["load:p50", "load:mean"]


def table(columns, *rows):
    """The last field of each row is its time, in hours from START."""
    frame = pl.DataFrame([row[:-1] for row in rows], schema=columns, orient="row")
    return frame.with_columns(timestamp=times([round(row[-1] * HOUR_US) for row in rows]))


def exposures_of(*rows):
    return table(dict.fromkeys(["user_id", "variant"], pl.String), *rows).with_columns(experiment=pl.lit(KEY))


def events_of(*rows):
    columns = {"user_id": pl.String, "value": pl.Float64, "event_id": pl.String, "device": pl.String}
    return table(columns, *rows).with_columns(metric=pl.lit("load"))


def messy(seed):
    """Few users and few distinct times, so that rows often meet each other and the window's edges."""
    rng = np.random.default_rng(seed)

    def ids(count):
        visitors = rng.integers(0, 400, count)
        return visitors, {
            "user_id": [f"u{visitor // 2}" if rng.random() < 0.8 else None for visitor in visitors],
            "anonymous_id": [f"a{visitor}" if rng.random() < 0.9 else None for visitor in visitors],
        }

    visitors, who = ids(900)
    usual = np.where(visitors // 2 % 2, "treatment", "control")
    strays = rng.choice(["control", "Treatment", "old"], 900)
    exposures = pl.DataFrame(
        {
            **who,
            "experiment": rng.choice([KEY, "other"], 900, p=[0.9, 0.1]),
            "variant": np.where(rng.random(900) < 0.95, usual, strays),
            "timestamp": times(rng.integers(-4, 24, 900) * 6 * HOUR_US),
        }
    )
    values = rng.lognormal(7, 0.7, 6000)
    values[:90] = np.repeat([math.nan, math.inf, -math.inf], 30)
    events = pl.DataFrame(
        {
            **ids(6000)[1],
            "metric": rng.choice(["load", "other"], 6000, p=[0.9, 0.1]),
            "value": pl.Series(values).scatter(range(90, 120), None),
            "event_id": [f"e{number}" if number < 30 else None for number in rng.integers(0, 50, 6000)],
            "device": rng.choice(["mobile", "desktop"], 6000),
            "timestamp": times(rng.integers(-70, 27, 6000) * 6 * HOUR_US),
        }
    )
    known = pl.col("user_id").is_not_null() | pl.col("anonymous_id").is_not_null()
    # An event id comes from one device within ten days, whose user logs in halfway through and stays.
    period, half = (pl.col("timestamp").dt.truncate(days) for days in ("10d", "5d"))
    event_id = pl.concat_str("event_id", "anonymous_id", period.dt.to_string())
    user = "u" + (pl.col("anonymous_id").str.slice(1).cast(int) // 2).cast(str)
    events = events.with_columns(
        event_id=event_id,
        user_id=pl.when(event_id.is_null()).then("user_id").when(half > period).then(user),
    )
    # In order of value, the store's tie-break (the last to arrive) is the warehouse's (the largest).
    return events.filter(known).sort("value"), exposures.filter(known).unique(maintain_order=True)


@pytest.mark.parametrize(
    ("seed", "options"),
    [(1, {}), (2, {"id": "anonymous_id", "lookback": "6h", "start": START})],
    ids=["user-id", "anonymous-id-and-lookback"],
)
def test_messy_rows_through_a_pause_two_phases_and_a_stop(twins, seed, options):
    both_ids = {"anonymous_id": "anonymous_id"}
    twins.load(*messy(seed), events={**both_ids, "event_id": "event_id"}, exposures=both_ids)
    twins.clock.now = START
    twins.create(MEASURES, **options)
    steps = {
        24: lambda platform: platform.experiments.stop(KEY),
        36: lambda platform: platform.experiments.resume(KEY),
        72: lambda platform: platform.experiments.phase(KEY, ["control=1", "treatment=1"]),
        120: lambda platform: platform.experiments.stop(KEY),
    }
    for hours, step in steps.items():
        twins.clock.now = START + timedelta(hours=hours)
        twins.both(step)
    twins.clock.now = NOW

    first, second = twins.analyze(phase=1).health, twins.analyze(where={"device": "mobile"}).health

    reasons = {"unreadable", "missing_id", "not_exposed", "excluded_user", "before_exposure", "paused"}
    assert set(first.metrics["load"].dropped) == reasons
    assert first.multiple_exposures > 0
    assert first.unknown_variants
    assert first.exposures_missing_id > 0
    assert second.exposures_after_stop > 0


def test_which_revision_stands(twins):
    twins.load(
        events_of(
            ("a", 1, "falls", "mobile", 2),
            ("a", 900, "falls", "mobile", 1),
            ("a", 2, "broken", "mobile", 1),
            ("a", math.nan, "broken", "mobile", 2),
            ("a", 900, "ends-late", "mobile", 1),
            ("a", 900, "ends-late", "mobile", 10),
            ("a", 900, "moves", "mobile", 1),
            ("a", 900, "moves", "desktop", 2),
            ("a", 4, None, "mobile", 1),
            ("a", 4, None, "mobile", 1),
            ("b", 8, "falls", "mobile", 0),
            ("b", 900, "early", "mobile", -1e-6 / 3600),
        ),
        exposures_of(("a", "control", 0), ("a", "control", 5), ("b", "treatment", 0)),
        events={"event_id": "event_id"},
    )
    twins.create(["load:mean"], end=START + timedelta(hours=10))

    [result] = twins.analyze(where={"device": "mobile"}).results

    assert (result.control.events, result.control.estimate) == (4, (1 + 2 + 4 + 4) / 4)
    assert (result.treatment.events, result.treatment.estimate) == (1, 8)


def test_nobody_is_no_id_and_an_event_id_is_one_event_only_for_a_while(twins):
    columns = {"user_id": pl.String, "anonymous_id": pl.String, "value": pl.Float64, "event_id": pl.String}
    events = table(
        columns,
        ("NULL", "kiosk", 900, None, 1),
        ("undefined", "phone", 900, "login", 1),
        ("a", "phone", 1, "login", 2),
        ("a", "phone", 2, "tie", 1),
        ("None", "phone", 900, "tie", 1),
        ("a", None, 3, "null", 1),
        ("a", None, 4, "null", 2),
        ("a", None, 5, "reused", -24 * 60),
        ("a", None, 6, "reused", 1),
    ).with_columns(metric=pl.lit("load"), device=pl.lit("mobile"))
    exposures = exposures_of(("a", "control", -24 * 61), ("NULL", "treatment", 0))
    both_ids = {"anonymous_id": "anonymous_id"}
    twins.load(
        events,
        exposures.with_columns(anonymous_id=pl.lit("kiosk")),
        events={**both_ids, "event_id": "event_id"},
        exposures=both_ids,
    )
    twins.create(["load:mean"])

    analysis = twins.analyze()

    assert analysis.health.exposed_users == {"control": 1, "treatment": 0}
    assert (analysis.results[0].control.events, analysis.results[0].control.estimate) == (6, 3.5)


def test_a_row_from_the_future_cannot_make_a_dead_feed_look_fresh(twins):
    events = events_of(("a", 1, None, None, 1), ("a", 2, None, None, 24 * 30))
    twins.load(events, exposures_of(("a", "control", 0), ("b", "treatment", 24 * 30)))
    twins.create(MEASURES)

    health = twins.remote.analyze(KEY).health

    assert "stale" in health.codes
    assert health.exposed_users == {"control": 1, "treatment": 0}


@pytest.mark.parametrize("columns", [{}, {"event_id": "event_id"}], ids=["plain", "revised"])
def test_rows_without_a_usable_time_are_counted_and_change_nothing(twins, columns):
    twins.load(
        events_of(("a", 1, "e", "mobile", 1), ("b", 2, "e", "mobile", 1)),
        exposures_of(("a", "control", 0), ("b", "treatment", 0)),
        events=columns,
    )
    twins.create(["load:mean"])
    clean = twins.remote.analyze(KEY)
    for name, rows in [
        ("events", events_of(*[("a", 900, "e", "mobile", hours) for hours in (1, -450_000, 24 * 30)])),
        ("exposures", exposures_of(*[("a", "treatment", hours) for hours in (1, -450_000, 24 * 30)])),
    ]:
        undated = rows.with_columns(timestamp=rows["timestamp"].scatter(0, None))
        twins.lake.append(name, undated)
        twins.lake.append(name, undated.with_columns(pl.col("^(metric|experiment)$") + "-other"))
    twins.lake.append("exposures", exposures_of(("c", None, 0), ("c", "", 0)))

    found = twins.remote.analyze(KEY)

    assert found.health.metrics["load"].dropped == {"unusable_time": 3}
    assert found.health.exposures_dropped == {"missing_variant": 2, "unusable_time": 3}
    assert found.health.codes - clean.health.codes == {"unusable-exposures"}
    assert "3 exposures without a usable time" in left_out(found.health, found.results)
    assert (found.results, found.source["statements"]) == (clean.results, clean.source["statements"])


def test_no_exposures(twins):
    twins.load(events_of(("a", 1, None, None, 1)), exposures_of(("a", "control", 0)))
    twins.create(MEASURES, start=START + timedelta(days=1))

    analysis = twins.remote.analyze(KEY, by="device")

    assert [result.status for result in analysis.results] == ["insufficient-data"] * 2
    assert "no-exposures" in analysis.health.codes


def test_column_types_and_zones_change_nothing(twins, monkeypatch):
    """Integer ids meet text ones, whole values are integers, and only the exposures' times have a zone."""
    events, exposures = (
        frame.with_columns(pl.col("user_id").str.slice(1)) for frame in frames(Scenario(users=300, step=1))
    )
    twins.load(events, exposures)
    lake = twins.lake
    lake.execute(
        "CREATE VIEW typed_events AS SELECT CAST(user_id AS bigint) AS user_id, metric, "
        'CAST(value AS integer) AS value, "timestamp" FROM events'
    )
    zoned = lake.zoned(quoted("timestamp"))
    lake.execute(f"CREATE VIEW zoned AS SELECT user_id, experiment, variant, {zoned} AS seen FROM exposures")
    register(
        twins.remote,
        lake.url,
        {"table": "typed_events", "dimensions": {}},
        {"table": "zoned", "timestamp": "Seen"},
    )
    twins.create(MEASURES, start=START + timedelta(days=1), end=START + timedelta(days=5))
    monkeypatch.setenv("PGTZ", "Pacific/Auckland")
    monkeypatch.setenv("TZ", "Pacific/Auckland")

    assert twins.analyze().results[0].status == "ok"


def test_names_and_values_stay_text(twins):
    """Each of these means something to SQL or to a driver's placeholders."""
    variant, metric, device = "it's 50% -- ?", "a';b\\:c", "%(x)s \"'"
    events, exposures = frames(Scenario(users=200), variants=("control", variant))
    events = events.with_columns(pl.col("device").replace("mobile", device), metric=pl.lit(metric))
    twins.load(events, exposures)
    view, column = 'odd "view"; --%', 'select "50%" ?'
    twins.lake.execute(f"CREATE VIEW {quoted(view)} AS SELECT *, value AS {quoted(column)} FROM events")
    register(twins.remote, twins.lake.url, {"table": f"{twins.lake.schema}.{view}", "value": column})
    twins.create([f"{metric}:p50"], ["control", variant])

    assert twins.analyze(where={"device": device}).results[0].status == "ok"


def test_a_page_loses_its_query_string(twins):
    events = events_of(("a", 1, None, "/cart?email=a@example.com", 1), ("b", 2, None, "/cart#top", 1))
    exposures = exposures_of(("a", "control", 0), ("b", "treatment", 0))
    twins.load(events.rename({"device": "page"}), exposures, events={"dimensions": {"Page": "page"}})
    twins.create(["load:mean"])

    assert [segment.value for segment in twins.analyze(by="page").segments] == ["/cart"]


def test_a_segment_may_have_any_text(twins):
    events = events_of(("a", 1, None, "two\nlines", 1), ("b", 2, None, "two\nlines", 1))
    twins.load(events, exposures_of(("a", "control", 0), ("b", "treatment", 0)))
    twins.create(["load:mean"])

    [segment] = twins.remote.analyze(KEY, by="device").segments

    assert (segment.value, segment.results[0].treatment.estimate) == ("two\nlines", 2)


def test_history_ends_at_a_users_first_exposure_ever(twins):
    events, exposures = frames(Scenario(users=400, history_events=8))
    again = exposures.with_columns(timestamp=times([4 * DAY_US] * len(exposures)))
    twins.load(events, pl.concat([exposures, again]))
    twins.create(["load:p50"], start=START + timedelta(days=3))

    assert twins.analyze().results[0].unadjusted is not None
