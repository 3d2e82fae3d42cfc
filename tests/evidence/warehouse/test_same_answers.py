"""Every method gives on a warehouse what it gives on the store."""

from datetime import timedelta

import polars as pl
import pytest

from quantab_platform.guardrails.look import evaluate
from quantab_platform.stats.scenario import Scenario
from tests.evidence.warehouse.twins import KEY, NOW, assert_same_analysis, frames
from tests.support.data import START

MEASURES = ["load:p50", "load:p90", "load:mean", "load:over3000"]
ENDED = {"start": START, "end": NOW - timedelta(hours=1)}


def codes(result):
    return {note.code for note in result.notes}


def test_default_methods_need_few_statements_and_a_small_part_of_the_events(twins):
    events, exposures = frames(Scenario(users=12_000, effect=0.12))
    twins.load(events, exposures)
    twins.create(MEASURES)

    analysis = twins.analyze()

    assert [result.status for result in analysis.results] == ["ok"] * 4
    assert analysis.results[0].significant
    # Three of them test the mix of the one dimension, for p50, p90 and the mean, and two search it for the
    # harm.
    assert analysis.source["statements"] <= 14
    assert analysis.source["rows_returned"] < len(events) / 2


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(users=3000, step=1, effect=0.1),
        Scenario(users=3000, step=400, effect=0.1),
        Scenario(users=3000, step=8, rounded_users=0.5),
        Scenario(users=3000, median=0.1, step=0.01),
        Scenario(users=3000, pareto=1.2),
        Scenario(users=4000, treatment_users=200, spread=1.5, shift=-2000),
        Scenario(users=40),
    ],
    ids=["whole", "coarse", "partly-rounded", "fractions", "busy-users", "uneven-and-negative", "tiny"],
)
def test_hard_data(twins, scenario):
    twins.load(*frames(scenario))
    twins.create([*MEASURES, "load:p99"], ["control", "treatment"])

    assert twins.analyze().results[0].status == "ok"


def test_values_that_lie_close_together_far_from_zero(twins):
    events, exposures = frames(Scenario(users=6000))
    twins.load(events.with_columns(value=pl.col("value") + 1e7), exposures)
    twins.create(["load:p50", "load:mean"])

    # Asked for by name, they come without the outlook and its sample.
    assert twins.analyze(measures=["load:p50", "load:mean"]).source["rows_returned"] < len(events) / 2


def test_cluster_delta_and_the_seeded_bootstrap(twins):
    twins.load(*frames(Scenario(users=4000, effect=0.02)))
    twins.create(["load:p50", "load:p90"], **ENDED)

    for method in ("cluster-delta", "bootstrap"):
        results = twins.analyze(method=method, seed=7).results
        assert [(result.method.name, result.status) for result in results] == [(method, "ok")] * 2


@pytest.mark.parametrize("step", [0, 8])
def test_variance_reduction(twins, step):
    events, exposures = frames(Scenario(users=2500, history_events=6, step=step))
    # Some of those with a history never come back.
    gone = pl.col("user_id").str.ends_with("7") & (pl.col("timestamp") >= START.replace(tzinfo=None))
    twins.load(events.filter(~gone), exposures)
    twins.create(["load:p50", "load:p90"])

    for result in twins.analyze().results:
        assert result.difference.high - result.difference.low < 0.85 * (
            result.unadjusted.high - result.unadjusted.low
        )


def test_a_cap_is_counted_and_makes_a_mass_point(twins):
    twins.load(*frames(Scenario(users=3000, effect=0.2)))
    twins.both(lambda platform: platform.metrics.add("load", unit="ms", cap=2500.5))
    twins.create(MEASURES)

    analysis = twins.analyze()

    assert "mass-point" in codes(analysis.results[1])
    assert analysis.health.metrics["load"].capped["treatment"] > 2000


def test_segments_filters_and_derived_metrics(twins):
    events, exposures = frames(Scenario(users=1200, history_events=6))
    twins.load(events.with_columns(pl.col("device").replace("tablet", None)), exposures)
    twins.both(lambda platform: platform.metrics.add("load_mobile", base="load", where={"device": "mobile"}))
    twins.create(["load:p75", "load_mobile:mean"])

    assert [segment.value for segment in twins.analyze(by="device").segments] == ["mobile", "desktop", ""]
    assert twins.analyze(measures=["load:p50"], where={"device": "desktop"}).results[0].status == "ok"


def test_three_variants_of_which_one_has_no_user(twins):
    first = frames(Scenario(users=1500, effect=0.1), variants=("control", "slow"))
    twins.load(*first)
    twins.create(MEASURES, ["control", "empty", "slow"])

    assert [result.status for result in twins.analyze().results] == ["insufficient-data", "ok"] * 4


def test_the_effect_curve(twins):
    twins.load(*frames(Scenario(users=3000, tail=0.3)))
    twins.create(["load:p50"])

    assert len(twins.analyze(curves=True).curves[0]["points"]) == 20


def test_a_guardrail_sees_harm_behind_a_bot(twins):
    events, exposures = frames(Scenario(users=3000, effect=0.25))
    latest = events.filter(pl.col("timestamp").dt.day() > 5).head(4000)
    bot = latest.with_columns(user_id=pl.lit("u5999"), value=pl.col("value") / 3)
    twins.load(pl.concat([events, bot]), exposures)
    twins.create([])
    twins.both(lambda platform: platform.guardrails.add(KEY, "load:p50", tolerance="5%"))

    local, remote = twins.both(lambda platform: evaluate(platform.store, KEY))

    assert_same_analysis(remote, local)
    assert remote.standings[0].state == "breached"
    assert "events_per_user_cap" in remote.results[0].method.parameters


@pytest.mark.parametrize(("declared", "horizon"), [(START, "fixed"), (NOW, "anytime")])
def test_an_end_must_be_declared_by_the_first_exposure(twins, declared, horizon):
    twins.load(*frames(Scenario(users=200)))
    twins.clock.now = declared
    twins.create(["load:p50"], end=NOW)
    twins.clock.now = NOW
    assert twins.remote.analyze(KEY).results[0].method.horizon == horizon


@pytest.mark.parametrize("request_", [{}, {"by": "device"}, {"since": "2026-03-03", "by": "day"}], ids=str)
def test_per_user_and_like_for_like_metrics_are_the_stores(twins, request_):
    events, exposures = frames(Scenario(users=500, history_events=4, effect=0.3, step=1))
    twins.load(events.filter((pl.col("value") > 1500) | (pl.col("device") != "mobile")), exposures)
    for name, options in {
        "slow": {"per_user": "any", "where": {"device": "tablet"}},
        "views": {"per_user": "count", "window": "2d"},
        "waited": {"per_user": "sum", "cap": 30_000},
        "fair": {"within": ["device"]},
    }.items():
        twins.both(
            lambda platform, name=name, options=options: platform.metrics.add(name, base="load", **options)
        )
    measures = [
        "slow:mean",
        "views:mean",
        "waited:mean",
        "waited:p75",
        "waited:over9000",
        "fair:p75",
        "fair:mean",
    ]
    twins.create(measures[1:4:2] if request_ else measures)

    results = twins.analyze(**request_).results

    assert all(result.status == "ok" for result in results)
    if not request_:
        assert results[2].unadjusted
        first, second = twins.both(
            lambda platform: platform.aa(KEY, ["waited:mean"], splits=40, seed=1).checks[0]
        )
        assert (first.users, first.method.parameters) == (
            second.users,
            pytest.approx(second.method.parameters),
        )


def test_a_report_recommends_the_same_and_reads_days_only_on_request(twins):
    twins.load(*frames(Scenario(users=500, effect=-0.5)))
    twins.both(lambda platform: platform.metrics.add("load", unit="ms"))
    twins.create(["load:p50"], quiet_after="365d")

    local, remote = twins.both(lambda platform: platform.report(KEY))

    assert remote.recommendation.action == local.recommendation.action == "ship"
    assert (remote.daily, b"Ship treatment" in remote.render()) == (None, True)
    assert twins.remote.report(KEY, "day").daily.segments
