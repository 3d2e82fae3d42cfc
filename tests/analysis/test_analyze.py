import json
import os
import subprocess
from datetime import timedelta

import numpy as np
import pytest

from quantab_platform import Sample, compare
from quantab_platform.analysis.model import Analysis
from quantab_platform.errors import InputError, UnsupportedError
from quantab_platform.stats.scenario import Scenario
from quantab_platform.store import tables
from quantab_platform.store.imports import imports
from quantab_platform.store.imports.undo import undo
from tests.benchmarks.harness import QUANTAB
from tests.support.data import START, add_events, add_exposures
from tests.support.experiments import MINUTE, run_experiment

EVEN = {"control": 50, "treatment": 50}


def codes(notes):
    return {note.code for note in notes}


def test_a_finished_experiment_gives_the_numbers_of_compare_and_numpy(platform):
    control, treatment = run_experiment(
        platform, measures=["load:p90"], effect=0.1, options={"end": START + 30 * MINUTE}
    )
    (result,) = platform.analyze("test").results
    expected = compare(control, treatment, "p90")
    assert (result.method.name, result.method.horizon) == ("cluster-score", "fixed")
    assert result.difference.to_dict() == pytest.approx(expected.difference.to_dict())
    assert result.p_value == pytest.approx(expected.p_value)
    assert [result.control.estimate, result.treatment.estimate] == [
        np.quantile(arm.values, 0.9) for arm in (control, treatment)
    ]


def test_only_a_declared_end_that_was_reached_gives_a_fixed_horizon(platform, clock):
    run_experiment(platform, options={"end": START + timedelta(hours=2)})
    running = platform.analyze("test").results[0]
    clock.advance(timedelta(hours=2))
    ended = platform.analyze("test").results[0]
    assert (running.method.horizon, ended.method.horizon) == ("anytime", "fixed")
    assert running.difference.low < ended.difference.low < ended.difference.high < running.difference.high
    platform.experiments.stop("test", at=START + 30 * MINUTE)
    assert platform.analyze("test").results[0].method.horizon == "anytime"


def test_the_rules_for_events_and_the_count_of_each_drop(platform, store):
    platform.experiments.create(
        "test", EVEN, ["load:p50"], start=START, end=START + 30 * MINUTE, lookback="1m"
    )
    add_exposures(
        store,
        "test",
        ["a", "a", "both", "early"],
        "control",
        [START + 10 * MINUTE, START + 20 * MINUTE, START, START - MINUTE],
    )
    add_exposures(store, "test", ["b", "both", "typo"], ["treatment", "treatment", "treatmnet"])
    add_exposures(store, "test", None, "control", anonymous=["cookie"])
    minutes = [8, 9, 15, 30, -30_000]
    add_events(store, "load", ["a"] * 5, minutes, [START + count * MINUTE for count in minutes])
    add_events(store, "load", ["b", "both", "typo", "early", "stranger"], 7)
    add_events(store, "load", None, 7, anonymous=["cookie"])
    analysis = platform.analyze("test")
    (result,), health = analysis.results, analysis.to_dict()["health"]
    assert (result.control.events, result.control.estimate, result.treatment.events) == (2, 12, 1)
    assert (result.status, result.difference, result.p_value) == ("insufficient-data", None, None)
    assert (health["multiple_exposures"], health["unknown_variants"], health["exposures_missing_id"]) == (
        1,
        {"treatmnet": 1},
        1,
    )
    assert health["events_before_exposure"] == 1
    dropped = {
        "before_exposure": 1,
        "excluded_user": 2,
        "missing_id": 1,
        "not_exposed": 2,
        "outside_window": 2,
    }
    assert health["metrics"]["load"]["dropped"] == dropped
    assert analysis.newest_event == START + 15 * MINUTE


def test_a_login_does_not_cut_a_visitor_off(platform, store):
    platform.experiments.create("test", EVEN, ["load:p50"], id="anonymous_id")
    add_exposures(store, "test", None, "control", anonymous=["cookie"])
    add_events(store, "load", [None, "signed-in"], [1, 3], anonymous="cookie")
    control = platform.analyze("test").results[0].control
    assert (control.users, control.events) == (1, 2)


def test_a_derived_metric_filters_and_a_cap_lowers_without_dropping(platform, store):
    platform.metrics.add("load", cap=2000)
    platform.metrics.add("phones", base="load", where={"device": "mobile"})
    control, _ = run_experiment(platform, measures=["phones:mean"])
    analysis, phones = platform.analyze("test"), control.values[control.users % 2 == 1]
    assert analysis.results[0].control.estimate == pytest.approx(np.minimum(phones, 2000).mean())
    assert analysis.health.metrics["phones"].capped["control"] == (phones > 2000).sum()


def test_unequal_variants_are_each_compared_and_the_correction_is_recorded(platform, store):
    sizes = {"control": 600, "small": 100, "large": 300}
    platform.experiments.create("test", sizes, ["load:p50", "load:over3000"])
    for seed, (variant, users) in enumerate(sizes.items()):
        sample, _ = Scenario(users=users).draw(seed)
        add_exposures(store, "test", np.arange(users) + 1000 * seed, variant)
        add_events(store, "load", sample.users + 1000 * seed, sample.values)
    analysis = platform.analyze("test")
    assert [(r.statistic, r.treatment.users) for r in analysis.results] == [
        ("p50", 100),
        ("p50", 300),
        ("over3000", 100),
        ("over3000", 300),
    ]
    assert all(
        result.alpha == pytest.approx(0.05 / 4) and result.method.parameters["correction"]
        for result in analysis.results
    )
    assert analysis.health.srm.status == "pass"


def test_an_arm_without_users_fails_the_sample_ratio_and_withholds_the_verdict(cli, platform, store):
    platform.experiments.create("test", EVEN, ["load:p50"])
    add_exposures(store, "test", range(200), "control")
    done = cli("analyze", "test", "--json")
    body = json.loads(done.stdout)
    assert (done.exit_code, body["health"]["srm"]["status"], body["trustworthy"]) == (3, "fail", False)
    assert "untrustworthy" in [note["code"] for note in body["results"][0]["notes"]]


def test_a_changed_split_is_caught_without_weights_and_a_phase_separates_it(platform, store):
    platform.experiments.create("test", ["control", "treatment"], ["load:p50"])
    add_exposures(store, "test", range(1000), ["treatment"] * 100 + ["control"] * 900)
    add_exposures(store, "test", range(1000, 2000), ["control", "treatment"] * 500, START + 20 * MINUTE)
    health = platform.analyze("test").health
    assert (health.srm.status, health.steady_split.status, health.trustworthy) == (
        "not-checked",
        "fail",
        False,
    )
    platform.experiments.phase("test", EVEN, START + 10 * MINUTE)
    assert platform.analyze("test").health.exposed_users == {"control": 500, "treatment": 500}
    assert platform.analyze("test", phase=1).health.exposed_users == {"control": 900, "treatment": 100}


def test_events_in_a_pause_do_not_dilute_the_effect(platform, store, clock):
    control, _ = run_experiment(platform)
    platform.experiments.stop("test")
    add_events(store, "load", [0], 1, clock.now + MINUTE)
    add_exposures(store, "test", [400], "control", clock.now + MINUTE)
    add_exposures(store, "test", [401], "treatment", clock.now + MINUTE)
    assert platform.analyze("test").health.exposures_after_stop == 1
    clock.advance(5 * MINUTE)
    platform.experiments.resume("test")
    analysis = platform.analyze("test")
    assert (analysis.results[0].control.events, analysis.health.multiple_exposures) == (len(control), 0)
    assert analysis.health.metrics["load"].dropped == {"paused": 1}


def test_half_an_import_withholds_only_the_experiments_that_it_touches(platform, store):
    run_experiment(platform)
    with store.write() as commit:
        import_id = imports.begin(commit, "events", "big.csv", "x").id
    add_events(store, "other", [1], 1, import_id=import_id)
    assert platform.analyze("test").trustworthy
    add_events(store, "load", [1], 1, import_id=import_id)
    health = platform.analyze("test").health
    assert (health.importing, codes(health.withholding)) == (True, {"import-unfinished"})
    undo(store, import_id)
    assert platform.analyze("test").trustworthy


def test_a_quiet_feed_and_a_misspelt_metric_are_named(platform, clock):
    run_experiment(platform, measures=["load:p50", "laod:p50"])
    assert platform.analyze("test").health.codes == {"no-events"}
    clock.advance(timedelta(days=1))
    assert platform.analyze("test").health.codes == {"no-events", "stale"}


def test_a_difference_in_a_live_aa_test_is_a_fault(platform):
    run_experiment(platform, effect=1.0, options={"live_aa": True})
    assert codes(platform.analyze("test").health.withholding) == {"live-aa-difference"}
    assert not platform.analyze("test", where={"device": "none"}).trustworthy


def test_late_thresholds_are_exploratory_and_each_one_tried_counts(platform):
    run_experiment(platform, measures=["load:over3000"])
    (declared,) = platform.analyze("test").results
    assert (declared.alpha, "exploratory" in codes(declared.notes)) == (0.05, False)
    assert "exploratory" in codes(platform.analyze("test", measures=["load:over2000"]).results[0].notes)
    platform.experiments.set("test", metrics=["load:over5000"])
    (late,) = platform.analyze("test").results
    assert (late.alpha, "exploratory" in codes(late.notes)) == (pytest.approx(0.05 / 3), True)


def test_segments_are_exploratory_corrected_and_survive_a_tiny_cell(platform, store):
    control, _ = run_experiment(platform, measures=["load:p50"])
    add_events(store, "load", [0, 1], 5, device=["tv", None])
    analysis = platform.analyze("test", by="device")
    cells = {segment.value: segment.results[0] for segment in analysis.segments}
    assert {value: cell.status for value, cell in cells.items()} == {
        "mobile": "ok",
        "desktop": "ok",
        "tv": "insufficient-data",
        "": "insufficient-data",
    }
    assert cells["mobile"].control.estimate == np.median(control.values[control.users % 2 == 1])
    assert all(
        cell.alpha == pytest.approx(0.05 / 5) and "exploratory" in codes(cell.notes)
        for cell in cells.values()
    )
    (filtered,) = platform.analyze("test", where={"device": "mobile"}).results
    assert (filtered.control, filtered.alpha, "exploratory" in codes(filtered.notes)) == (
        cells["mobile"].control,
        0.025,
        True,
    )
    assert analysis.results == platform.analyze("test").results


def test_a_change_in_events_per_user_is_noted(platform, store):
    _, treatment = run_experiment(platform)
    assert "events-per-user" not in codes(platform.analyze("test").results[0].notes)
    add_events(store, "load", treatment.users, treatment.values)
    assert "events-per-user" in codes(platform.analyze("test").results[0].notes)


def test_history_narrows_the_interval_unless_an_earlier_phase_touched_it(platform, store):
    run_experiment(platform, measures=["load:p50"], history_events=6, options={"start": START})
    (result,) = platform.analyze("test").results
    assert result.difference.high - result.difference.low < 0.8 * (
        result.unadjusted.high - result.unadjusted.low
    )
    add_exposures(store, "test", range(800), "control", START - 120 * MINUTE)
    assert platform.analyze("test").results[0].unadjusted is None


def test_methods_for_independent_events_never_decide(platform):
    run_experiment(platform, measures=["load:p50", "load:mean"])
    with pytest.raises(UnsupportedError, match="independent"):
        platform.analyze("test", method="naive")
    with pytest.raises(InputError, match="Unknown method"):
        platform.analyze("test", method="magic")
    assert platform.results.list() == []
    assert [result.method.name for result in platform.analyze("test", method="bootstrap").results] == [
        "bootstrap",
        "cluster-delta",
    ]


def test_verify_confirms_after_later_changes_and_explains_an_erasure(cli, platform, store):
    run_experiment(platform)
    add_events(store, "load", [0], 1, event_ids="e")
    made = [platform.analyze("test", by="device", curves=True), platform.analyze("test", method="bootstrap")]
    assert [Analysis.from_dict(analysis.to_dict()) for analysis in made] == [
        platform.results.get(analysis.id) for analysis in made
    ]
    add_events(store, "load", [0, 1], 9000, START + MINUTE, event_ids="ee")
    add_exposures(store, "test", [2], "treatment")
    platform.experiments.set("test", metrics=["load:over100"])
    assert [cli("results", "verify", analysis.id).exit_code for analysis in made] == [0, 0]
    with store.write() as commit:
        commit.connection.execute(tables.events.update().values(value=tables.events.c.value * 2))
    assert "outside quantab" in cli("results", "verify", made[0].id).stdout
    platform.users.erase("u3")
    done = cli("results", "verify", made[0].id)
    assert (done.exit_code, "erased" in done.stdout, "results[0].control.users" in done.stdout) == (
        3,
        True,
        True,
    )


def test_results_lists_and_shows_what_analyze_printed(cli, platform):
    run_experiment(platform)
    printed = cli("analyze", "test").stdout
    assert "cluster-score" in printed
    assert cli("results", "show", 1).stdout == printed
    assert "cluster-score" in cli("results").stdout
    assert "There is no analysis" in cli("results", "show", 10**30).stderr


def test_a_cold_analysis_ignores_the_time_zone_and_loads_nothing_heavy(platform, database_url):
    control, treatment = run_experiment(platform)
    environment = {**os.environ, "TZ": "Pacific/Auckland", "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(
        [QUANTAB, "--db", database_url, "analyze", "test", "--json"],
        env=environment,
        capture_output=True,
        text=True,
    )
    body = json.loads(done.stdout)
    assert body["window"]["start"] == "2026-03-02T00:00:00Z"
    assert (
        body["results"][0]["control"]
        == compare(Sample(control.users, control.values), treatment, "p50").control.to_dict()
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not loaded & {"scipy", "duckdb", "alembic", "jinja2"}
