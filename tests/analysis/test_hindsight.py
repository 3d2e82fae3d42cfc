"""No choice made with the data in sight passes for a planned result, or replaces a final one."""

from dataclasses import replace

import numpy as np
import pytest

from quantab_platform.errors import InputError
from quantab_platform.stats import registry
from quantab_platform.store import analyses
from tests.support.data import START, add_events, add_exposures
from tests.support.experiments import MINUTE, run_experiment
from tests.support.monitored import DAY, HOUR, Watched, on_sqlite

EVEN = {"control": 50, "treatment": 50}


def codes(holder):
    return [note.code for note in holder.notes]


def exploratory(analysis):
    return [result.statistic for result in analysis.results if "exploratory" in codes(result)]


def load_data(store):
    add_exposures(store, "test", range(400), ["control", "treatment"] * 200)
    add_events(store, "load", range(400), np.arange(400) + 1000, START + MINUTE)


@on_sqlite
def test_a_swapped_percentile_is_exploratory_and_the_old_one_still_counts(platform, store):
    platform.experiments.create("test", EVEN, ["load:p10"])
    platform.experiments.set("test", metrics=["load:p50"])
    load_data(store)
    planned = platform.analyze("test")
    platform.experiments.set("test", metrics=["load:p75"])
    swapped = platform.analyze("test")
    platform.experiments.set("test", metrics=["load:p50"])
    assert [
        (exploratory(each), each.results[0].alpha) for each in (planned, swapped, platform.analyze("test"))
    ] == [
        ([], 0.05),
        (["p75"], 0.025),
        ([], 0.025),
    ]
    assert all(platform.results.verify(each.id).confirmed for each in (planned, swapped))


@on_sqlite
def test_with_data_loaded_first_only_the_first_percentiles_and_means_are_trusted(platform, store):
    load_data(store)
    first = ["load:p50", "load:mean", "load:over1200"]
    platform.experiments.create("test", EVEN, first)
    platform.experiments.set("test", metrics=[*first, "load:p75"])
    assert exploratory(platform.analyze("test")) == ["over1200", "p75"]


@on_sqlite
def test_a_late_guardrail_protects_users_but_is_no_way_to_a_planned_result(platform, store):
    platform.experiments.create("test", EVEN, ["load:p50"])
    platform.guardrails.add("test", "load:p60", "5%")
    load_data(store)
    platform.guardrails.add("test", "load:p75", "5%")
    assert exploratory(platform.check("test").analysis) == []
    assert exploratory(platform.analyze("test", measures=["load:p60", "load:p75"])) == ["p75"]
    platform.experiments.set("test", metrics=[])
    assert exploratory(platform.analyze("test")) == ["p60", "p75"]


@on_sqlite
def test_another_method_is_exploratory_and_never_the_latest_result(platform):
    run_experiment(platform, measures=["load:p50", "load:mean"])
    named_default = platform.analyze("test", method="cluster-score")
    other = platform.analyze("test", method="cluster-delta")
    assert (named_default.kind, exploratory(named_default)) == ("analysis", [])
    assert (other.kind, exploratory(other)) == ("exploratory", ["p50"])
    assert platform.results.latest("test").id == named_default.id


@pytest.mark.parametrize("finish", ["end", "stop", "end, then stop", "an end in the past"])
def test_a_finished_experiment_keeps_its_metrics(platform, clock, finish):
    test = Watched(platform, end=clock.now + HOUR).feed()
    platform.metrics.set("test", cap=1500, correct="The timeout")
    clock.advance(2 * HOUR if finish.startswith("end") else MINUTE)
    if finish == "stop":
        platform.experiments.stop("test")
    elif finish == "an end in the past":
        platform.experiments.set("test", end=clock.now - 2 * MINUTE / 3)
    test.tick()
    final = platform.analyze("test")
    platform.metrics.set("test", cap=500, better="higher", unit="bytes")
    assert test.tick(30 * DAY).runs == []
    if finish == "end, then stop":
        platform.experiments.stop("test")
    later = platform.analyze("test")
    assert (later.results, later.metrics["test"].cap) == (final.results, 1500)
    assert ("metric-changed" in codes(final), codes(later).count("metric-changed")) == (False, 1)
    assert platform.check("test").analysis.metrics == final.metrics
    assert all(platform.results.verify(each.id).confirmed for each in (final, later))


@on_sqlite
def test_a_late_registration_gives_only_its_unit_and_other_metrics_can_be_explored(platform):
    run_experiment(platform, measures=["load:p50"])
    platform.experiments.stop("test")
    before = platform.aa("test", splits=100, seed=1).checks[0].to_dict()
    platform.metrics.add("load", unit="ms", cap=10)
    platform.metrics.add("phones", base="load", where={"device": "mobile"})
    metric = platform.report("test").analysis.metrics["load"]
    assert (metric.unit, metric.cap) == ("ms", None)
    assert platform.aa("test", splits=100, seed=1).checks[0].to_dict() == before
    assert platform.analyze("test", measures=["phones:p50"]).results[0].control.estimate == 10
    platform.experiments.resume("test")
    assert platform.analyze("test").metrics["load"].cap == 10


@on_sqlite
def test_a_guardrail_on_a_finished_experiment_must_fit_the_unit_that_it_kept(platform):
    Watched(platform, tolerance=None).feed()
    platform.experiments.stop("test")
    platform.metrics.set("test", unit="bytes")
    with pytest.raises(InputError, match="measured in ms"):
        platform.guardrails.add("test", "test:p50", "1kB")
    assert platform.guardrails.list("test") == []


def test_one_registered_after_its_end_keeps_the_metrics_of_its_first_analysis(platform, store):
    load_data(store)
    platform.experiments.create("test", EVEN, ["load:p90"], end=START + 30 * MINUTE)
    platform.metrics.add("load", cap=1300)
    first = platform.analyze("test")
    platform.metrics.set("load", cap=1100)
    assert [each.results[0].control.estimate for each in (first, platform.analyze("test"))] == [1300, 1300]


@on_sqlite
@pytest.mark.parametrize("end", [START + 30 * MINUTE, START + DAY])
def test_an_end_declared_at_a_creation_after_the_data_gives_always_valid_intervals(
    platform, store, clock, end
):
    load_data(store)
    platform.experiments.create("test", EVEN, ["load:p50"], end=end)
    clock.advance(2 * DAY)
    analysis = platform.analyze("test")
    assert (analysis.results[0].method.horizon, "end-declared-late" in codes(analysis)) == ("anytime", True)
    assert "always-valid" in platform.experiments.show("test").notes[0]


@on_sqlite
def test_verify_forgives_a_new_version_and_new_fields_and_names_the_version_otherwise(
    platform, store, monkeypatch
):
    run_experiment(platform, measures=["load:p50", "load:over3000"])
    body = platform.analyze("test").to_dict()
    spec = registry.get("cluster-score")
    monkeypatch.setitem(registry._BUILT_IN, spec.name, replace(spec, version=spec.version + 1))

    def verified():
        with store.write() as commit:
            number = analyses.insert(commit, "test", "analysis", body)
        return platform.results.verify(number)

    del body["results"][0]["relative"]
    assert verified().confirmed
    body["results"][0]["p_value"] += 0.01
    found = verified()
    assert [each.field for each in found.differences] == ["results[0].p_value"]
    assert found.causes == (
        f"The method cluster-score has changed from version {spec.version} to version {spec.version + 1}.",
    )
