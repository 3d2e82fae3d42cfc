"""Where and when an effect is, like-for-like metrics, and watched ones."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from quantab_platform.errors import InputError
from tests.support.monitored import on_sqlite
from tests.support.production import Production, moment

pytestmark = on_sqlite
NOW = 96


@pytest.fixture
def seen():
    rng = np.random.default_rng(1)
    drawn = Production.draw(rng, 16_000, NOW).with_pages(rng, (0.3, 0.3))
    devices = np.array(["desktop", "mobile", "tablet"])[drawn.user % 3]
    return replace(drawn, dimensions={**drawn.dimensions, "device": devices})


@pytest.fixture
def analyze(platform, clock):
    def run(traffic, measures=("load:p75",), options=None, **request):
        clock.now = moment(0)
        platform.metrics.add("load", unit="ms")
        platform.metrics.add("fair", base="load", within=["page", "device"])
        platform.experiments.create("test", {"control": 50, "treatment": 50}, measures, **(options or {}))
        clock.now = moment(NOW)
        traffic.store_in(platform.store)
        analysis = platform.analyze("test", **request)
        assert platform.results.verify(analysis.id).confirmed
        return analysis

    return run


def control_frame(seen):
    frame = pd.DataFrame({"value": seen.value, "hour": seen.hour, **seen.dimensions})
    return frame.assign(day=[f"{moment(hour):%Y-%m-%d}" for hour in frame.hour])[~seen.treated]


@pytest.mark.parametrize("by", [["page", "device"], ["day"], ["device", "day"]], ids=",".join)
def test_crossed_segments_and_days_are_the_groups_of_pandas(analyze, seen, by):
    expected = control_frame(seen).groupby(by).value.quantile(0.75)
    segments = analyze(seen, by=by).segments
    found = {
        ",".join(segment.where[name] for name in by): segment.results[0].control.estimate
        for segment in segments
    }
    assert found == pytest.approx({",".join(np.atleast_1d(key)): value for key, value in expected.items()})


def test_a_fading_effect_shows_by_day_and_by_period(analyze, seen, platform, cli):
    analysis = analyze(seen.slower(1.6, seen.treated & (seen.hour < 24)), by="day")
    (test,) = analysis.segment_tests
    assert (test.segments, test.p_value < test.alpha) == (4, True)
    assert "The effect differs among these 4 days" in cli("analyze", "test", "--by", "day").stdout

    early, late = platform.analyze("test", until=moment(24)), platform.analyze("test", since="2026-03-03")
    assert (early.kind, early.results[0].relative.low > 0.3) == ("exploratory", True)
    assert late.results[0].control.estimate == pytest.approx(
        control_frame(seen).query("hour >= 24").value.quantile(0.75)
    )
    with pytest.raises(InputError, match="must come before"):
        platform.analyze("test", since=moment(5), until=moment(5))


@pytest.mark.parametrize("measure", ["load:p75", "load:mean", "load:over5000"])
def test_the_segment_that_carries_a_harm_is_named(analyze, seen, platform, measure):
    (harmed,) = analyze(
        seen.slower(1.8, seen.treated & (seen.dimensions["device"] == "tablet")), [measure]
    ).harmed
    assert harmed.where == {"device": "tablet"}
    assert "mostly where device is tablet" in platform.report("test").verdict.sentence


@pytest.mark.parametrize(
    "harm", [lambda value: 1.3 * value, lambda value: value + 600], ids=["30%", "600 ms"]
)
def test_a_harm_that_is_everywhere_is_in_no_segment(analyze, seen, harm):
    analysis = analyze(replace(seen, value=np.where(seen.treated, harm(seen.value), seen.value)), by="page")
    assert (analysis.results[0].significant, analysis.harmed) == (True, ())
    assert analysis.segment_tests[0].p_value > 0.001


def test_a_like_for_like_metric_ignores_the_mix_everywhere(analyze, seen, platform):
    moved = seen.keeping(
        ~(seen.treated & (seen.dimensions["page"] == "/search") & (seen.hour > seen.entry[seen.user]))
    )
    plain, fair = analyze(moved, ["load:p75", "fair:p75"], curves=True).results
    assert plain.relative.high < -0.1 < fair.relative.estimate < 0.1
    assert fair.method.parameters["within"] == ["page", "device"]
    (asked,) = platform.analyze("test", measures=["load:p75"], within=["page", "device"]).results
    assert asked.difference.estimate == fair.difference.estimate
    assert platform.aa("test", ["fair:p75"], splits=40).checks[0].method.parameters["within"]


def test_watched_measures_cost_no_power_and_never_lead_with_good_news(analyze, seen, platform):
    watch = ["load:p50", "load:p90", "load:over3000"]
    deciding, *watched = analyze(seen.slower(0.7), ["fair:p75"], {"watch": watch}).results
    assert deciding.alpha == 0.05
    assert [(each.alpha, each.significant, bool(each.note("watched"))) for each in watched] == [
        (0.05 / 3, True, True)
    ] * 3
    assert platform.report("test").verdict.result.metric == "fair"
    platform.experiments.set("test", metrics=["load:p50"], watch=[])
    assert platform.analyze("test").results[0].note("exploratory")
