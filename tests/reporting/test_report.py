import csv
import io
import json
import re
import time
from datetime import timedelta
from html import unescape

import numpy as np
import pytest

from quantab_platform.domain.times import brief_time
from quantab_platform.errors import InputError
from quantab_platform.reporting.html import figures
from quantab_platform.reporting.terminal.results import render_analysis
from tests.support.data import START, add_events, add_exposures
from tests.support.experiments import MINUTE, run_experiment
from tests.support.monitored import DAY, HOUR, Watched


def html(report):
    return report.render().decode()


def said(report):
    """The page's text, with every fold open."""
    return " ".join(unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", html(report))).split())


def rows(report, *kinds):
    found = csv.DictReader(io.StringIO(report.render("csv").decode("utf-8-sig")))
    return [row for row in found if row["kind"] in (kinds or ("result", "segment", "guardrail"))]


def test_every_format_has_the_numbers_of_the_stored_analysis(platform):
    control, treatment = run_experiment(platform, users=1500, effect=0.3)
    report = platform.report("test")
    body, stored = json.loads(report.render("json")), platform.results.get(report.analysis.id)
    assert body["results"] == stored.to_dict()["results"] == platform.analyze("test").to_dict()["results"]
    assert body["verdict"]["tone"] == "worse"
    for row, result, level in zip(rows(report), stored.results, (0.5, 0.9), strict=True):
        assert float(row["control_estimate"]) == pytest.approx(np.quantile(control.values, level))
        assert (float(row["difference_low"]), row["method_name"]) == (result.difference.low, "cluster-score")
        assert f"{np.quantile(treatment.values, level):,.0f} ms" in html(report)
    assert platform.results.verify(report.analysis.id).confirmed


def test_a_faster_median_cannot_hide_a_slower_tail(platform):
    run_experiment(platform, measures=["load:p50"], users=3000, effect=-0.15, tail=2.0)
    report = platform.report("test")
    assert report.verdict.tone == "better"
    sentence = report.recommendation.sentence
    assert re.search(r"clearly faster .* but slower from p\d+ to p99", sentence)
    assert sentence in " ".join(render_analysis(report.analysis).split())


def test_harm_leads_the_verdict_whatever_the_order_of_measures(platform):
    run_experiment(platform, users=3000, effect=-0.15, tail=2.0)
    report = platform.report("test")
    assert re.match(r"load p90 in treatment is [\d,]+ ms slower", report.verdict.sentence)
    assert (report.recommendation.action, report.recommendation.measure) == ("do-not-ship", "load:p90")


def test_a_failed_check_withholds_the_verdict_in_every_format(platform):
    run_experiment(platform, users=1500, treatment_users=900, effect=0.3)
    report = platform.report("test", "device")
    assert report.verdict.tone == "withheld"
    assert {(row["verdict"], row["trustworthy"]) for row in rows(report)} == {("withheld", "false")}
    for text in (html(report), render_analysis(report.analysis), report.render("csv").decode()):
        assert "cannot be trusted" in text
        assert not re.search(r"ms slower,|clearly slower|[ >]worse\n|>Worse", text)


def test_a_breach_leads_even_on_bad_data_and_on_a_metric_that_only_a_guardrail_names(platform):
    platform.metrics.add("size", unit="kB")
    for sample in run_experiment(platform, users=1500, treatment_users=900):
        add_events(
            platform.store, "size", sample.users, sample.values * (1 + (sample.users >= 1500)), START + MINUTE
        )
    platform.guardrails.add("test", "size:p50", "5%")
    report = platform.report("test")
    assert re.match(r"size p50 in treatment is .* kB higher \(worse\).* is breached", report.verdict.sentence)
    assert "Guardrail: breached" in html(report)
    assert (rows(report)[-1]["unit"], rows(report)[-1]["state"]) == ("kB", "breached")


def test_a_breach_that_the_monitor_holds_is_not_shown_as_over(platform):
    run_experiment(platform, effect=1.0)
    platform.guardrails.add("test", "load:p50", "5%")
    platform.check("test")
    users = np.tile(np.arange(400, 800), 9)
    device = np.where(users % 2, "mobile", "desktop")
    add_events(platform.store, "load", users, np.linspace(1, 1500, 3600), START + MINUTE, device=device)
    (standing,) = platform.report("test").look.standings
    assert (standing.state, standing.harm.high < 0.05) == ("breached", True)
    assert platform.check("test").decision == "fail"

    platform.guardrails.set("test", "load:p50", tolerance="6%")
    assert platform.report("test").look.standings[0].state == "safe"


def test_history_follows_the_looks_and_analyses(platform, clock):
    run_experiment(platform)
    platform.guardrails.add("test", "load:p90", "5%")
    assert figures.histories(platform.report("test", keep=False)) == []
    for user in range(3):
        add_events(platform.store, "load", [user], 900, clock.now)
        platform.check("test")
        platform.analyze("test")
        clock.advance(timedelta(hours=1))
    report = platform.report("test")
    described = [
        (result.statistic, plot.description.split(",")[0]) for result, plot in figures.histories(report)
    ]
    assert described == [("p90", "Harm at 4 looks"), ("p50", "Difference at 4 looks")]
    assert len(report.to_dict()["looks"]) == 3


def test_the_timeline_keeps_every_turn_and_the_chart_marks_each(platform, clock):
    test = Watched(platform, guardrail={"on_breach": "stop"}, coverage=0.1)
    clock.advance(HOUR)
    for step in (
        lambda: test.feed(),
        lambda: platform.experiments.ramp("test", "50%"),
        lambda: test.feed(slowdown=4),
        lambda: platform.alerts.acknowledge(platform.alerts.list("test")[0].id, "a cold cache"),
        lambda: platform.experiments.resume("test"),
        *[lambda: test.feed(1000)] * 8,
    ):
        step()
        test.tick(HOUR)
    report = platform.report("test")
    events = report.record.events
    assert [each.kind for each in events][:6] == [
        "start",
        "ramp",
        "breach",
        "stop",
        "acknowledgement",
        "resume",
    ]
    assert all(each.text in said(report) for each in events)
    assert ("from 10% to 50%" in events[1].text, "a cold cache" in events[4].text) == (True, True)
    assert [row["state"] for row in rows(report, "event")] == [each.kind for each in events]

    ((_, plot),) = figures.histories(report)
    assert [0 <= flag.at <= 100 for flag in plot.flags] == [True] * len(events)
    breach = next(each for _, each in report.record.looks if each.state == "breached")
    assert plot.canvas.y.low < breach.harm.estimate < plot.canvas.y.high

    platform.experiments.phase("test", ["control=10", "treatment=90"])
    clock.advance(HOUR)
    platform.experiments.ship("test", "treatment")
    clock.advance(HOUR)
    stopped = brief_time(platform.experiments.stop("test").rolled_back_at)
    clock.advance(DAY)
    report = platform.report("test")
    assert [each["kind"] for each in report.to_dict()["timeline"]][-3:] == ["phase", "ship", "stop"]
    assert f"Stopped at {stopped}" in said(report)


def test_levels_agree_with_an_adjusted_difference_and_the_json_keeps_the_estimate(platform):
    _, treatment = run_experiment(platform, measures=["load:p90"], history_events=5, median=1e5)
    report = platform.report("test", "device")
    (result,) = report.analysis.results
    assert result.treatment.estimate == pytest.approx(np.quantile(treatment.values, 0.9))
    level = result.control.estimate + result.difference.estimate
    assert float(rows(report)[0]["treatment_level"]) == pytest.approx(level)
    for text in (said(report), " ".join(render_analysis(report.analysis).split())):
        assert f"{level:,.0f} ms" in text
        assert f"adjusted for history. As measured, it is {result.treatment.estimate:,.0f} ms" in text
    for (result,) in (segment.results for segment in report.analysis.segments):
        control = result.control.estimate
        assert f"{control:,.0f} ms to {control + result.difference.estimate:,.0f} ms" in said(report)


def test_it_shows_each_day_and_where_a_guardrails_own_metric_is_harmed(platform, clock):
    test = Watched(platform, tolerance=None)
    platform.metrics.add("inp", unit="ms")
    platform.guardrails.add("test", "inp:mean", "5%")
    rng, users = np.random.default_rng(1), np.arange(10**6, 10**6 + 1200)
    add_exposures(platform.store, "test", users, np.where(users % 2, "treatment", "control"), clock.now)
    pages = np.array(["a", "b", "c"])[users % 3]
    values = rng.normal(100, 5, 1200) + 60 * ((users % 2 == 1) & (pages == "c"))
    add_events(platform.store, "inp", users, values, clock.now, page=pages)
    for slowdown in (0.5, 1, 1):
        clock.advance(DAY)
        test.feed(slowdown=slowdown)
    report = platform.report("test")
    assert "The harm is mostly where page is c" in said(report)
    assert [(row["metric"], row["segment"]) for row in rows(report, "harmed")] == [("inp", "c")]
    changes = [row["relative_estimate"] for row in rows(report, "day") if row["metric"] == "test"]
    assert [round(float(each), 1) for each in changes if each] == [-0.5, 0, 0]
    assert "the effect differs from day to day" in said(report)
    assert [result.metric for result in (*report.analysis.results, *report.daily.results)] == ["test", "inp"]


def test_the_csv_has_the_curve_and_the_checks(platform):
    control, _ = run_experiment(platform, measures=["load:p50"], users=1500)
    (check,) = platform.aa("test", seed=1).checks
    report = platform.report("test")
    curve = {row["statistic"]: float(row["control_estimate"]) for row in rows(report, "curve")}
    assert (len(curve), curve["p35"]) == (20, pytest.approx(np.quantile(control.values, 0.35)))
    assert [float(row["rate_estimate"]) for row in rows(report, "aa")] == [check.false_positive_rate]
    assert [row["state"] for row in rows(report, "recommendation")] == ["wait"]
    assert {row["value"] for row in rows(report, "count")} == {"1500"}


def test_a_filtered_report_says_so_and_keeps_the_whole_recommendation(platform):
    run_experiment(platform, effect=1.0)
    whole, part = platform.report("test"), platform.report("test", where={"device": "mobile"})
    assert (whole.analysis.dimensions, part.analysis.results[0].control.users) == (("device",), 200)
    assert part.recommendation == whole.recommendation
    assert "only of the events with device=mobile" in said(part)


def test_a_few_users_and_others_traffic_give_no_impossible_text(platform, clock):
    platform.experiments.create("test", {"control": 1, "treatment": 1}, ["load:p50"])
    platform.aa("test", seed=1)
    add_exposures(platform.store, "test", range(6), ["control", "treatment"] * 3)
    add_events(platform.store, "load", range(500), np.arange(500) + 1, START + MINUTE)
    text = said(platform.report("test"))
    assert "Collect more users." in text
    assert not re.search(r"nearer the median|p99|not counted|has no events|insufficient-data", text)


def test_failures_and_failed_checks_are_told_in_words(platform):
    platform.metrics.set("load", failure_value=-1)
    platform.experiments.create("test", {"a": 1, "b": 1}, ["load:p50", "load:p90"])
    platform.guardrails.add("test", "load:p50", "50%")
    add_exposures(platform.store, "test", range(1500), ["a"] * 600 + ["b"] * 900)
    users = np.arange(1500)
    values = np.where((users >= 600) & (users % 4 == 0), -1, 100 + users % 97)
    add_events(platform.store, "load", users, values, START + MINUTE)
    report = platform.report("test")
    assert "to no value" in said(report)
    for text in (said(report), render_analysis(report.look)):
        assert not re.search(r"sample-ratio|\binf\b|e\+\d|(,000){3}", text)


def test_an_experiment_with_several_treatments_has_a_page_before_its_start(platform, clock):
    platform.experiments.create("test", ["a", "b", "c"], ["load:p50"], start=clock.now + DAY)
    assert "Recommendation Wait Wait" in said(platform.report("test"))


def test_the_csv_withholds_what_the_page_does_and_tells_a_rate_from_a_share_of_users(platform):
    run_experiment(platform, measures=["load:p50", "load:over3000", "failed:mean"], users=1500, effect=-0.3)
    platform.guardrails.add("test", "inp:p50", "5%")
    add_events(platform.store, "failed", range(3000), np.arange(3000) % 10 == 0, START + MINUTE)
    add_events(platform.store, "inp", range(2400), np.arange(2400) % 97, START + MINUTE)
    report = platform.report("test")
    found = rows(report, "result")
    assert (report.analysis.trustworthy, report.is_withheld) == (True, True)
    assert {(row["verdict"], row["trustworthy"]) for row in found} == {("withheld", "false")}
    assert [row["unit"] for row in found] == ["ms", "share of users", "share of events"]


def test_an_earlier_phase_is_reported_without_todays_guardrails(platform, clock):
    run_experiment(platform)
    platform.guardrails.add("test", "load:p90", "5%")
    clock.advance(timedelta(hours=1))
    platform.experiments.phase("test", ["control=10", "treatment=90"])
    assert platform.report("test").verdict.tone == "insufficient"
    earlier = platform.report("test", phase=1)
    assert (earlier.analysis.results[0].control.users, earlier.look.standings) == (400, ())
    assert "phase 1 of 2" in html(earlier)


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(lambda rng, users: rng.random(users)[:0], id="no events"),
        pytest.param(lambda rng, users: rng.random(1), id="one user"),
        pytest.param(lambda rng, users: rng.random(users // 2), id="one arm"),
        pytest.param(lambda rng, users: np.zeros(users), id="all zero"),
        pytest.param(lambda rng, users: np.full(users, 30_000), id="all timeouts"),
        pytest.param(lambda rng, users: rng.random(users) * (rng.random(users) < 0.3), id="mostly zero"),
        pytest.param(lambda rng, users: rng.normal(-5, 1, users), id="negative"),
        pytest.param(lambda rng, users: rng.random(users) * 1e-12, id="tiny"),
        pytest.param(lambda rng, users: rng.random(users) * 1e18, id="huge"),
    ],
)
def test_awkward_data_gives_a_whole_page_with_no_broken_number(platform, clock, values):
    platform.experiments.create("test", ["a", "b", "empty"], ["load:p50", "load:mean", "load:over0.5"])
    platform.guardrails.add("test", "load:p90", "5%")
    platform.guardrails.add("test", "load:over0.5", "1pp")
    add_exposures(platform.store, "test", range(600), ["a"] * 300 + ["b"] * 300)
    drawn = values(np.random.default_rng(1), 600)
    add_events(platform.store, "load", range(len(drawn)), drawn, START + MINUTE, device="tv")
    platform.check("test")
    platform.aa("test", splits=100, seed=1)
    clock.advance(MINUTE)
    report = platform.report("test", "device")
    for text in (html(report), render_analysis(report.analysis), render_analysis(report.look)):
        assert not re.search(r"\b(nan|None ms|NoneType|inf)\b|>None<", text)
    assert "About this report" in html(report)
    assert len(json.loads(report.render("json"))["guardrails"]) == 4
    assert sum(row["kind"] == "result" for row in rows(report)) == 6


def test_names_do_not_become_spreadsheet_formulas(platform):
    platform.experiments.create("=1+1", ["+a", "@b"], ["-load:p50"])
    add_exposures(platform.store, "=1+1", range(400), ["+a", "@b"] * 200)
    values = np.arange(400) - 50.0 * (np.arange(400) % 2)
    add_events(
        platform.store,
        "-load",
        range(400),
        values,
        START + MINUTE,
        page=[" =SUM(A1)", " =SUM(A1)", "\t=2", 'a";=3'] * 100,
    )
    whole, *segments = rows(platform.report("=1+1", "page"))
    assert [whole[name] for name in ("experiment", "control_variant", "treatment_variant", "metric")] == [
        "'=1+1",
        "'+a",
        "'@b",
        "'-load",
    ]
    assert {row["segment"] for row in segments} == {"' =SUM(A1)", r"\t=2", 'a";=3'}
    assert float(whole["difference_estimate"]) < 0


def test_the_page_is_the_same_in_any_time_zone(platform, monkeypatch):
    run_experiment(platform)
    pages = []
    for zone in ("UTC", "Pacific/Kiritimati"):
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            pages.append(html(platform.report("test", keep=False)))
    time.tzset()
    assert pages[0] == pages[1]


def test_the_command_picks_the_format_and_writes_only_where_told(platform, cli, tmp_path, monkeypatch):
    run_experiment(platform)
    (folder := tmp_path / "out").mkdir()
    monkeypatch.chdir(folder)
    assert json.loads(cli("report", "test", "--json").stdout)["verdict"]["method"] == "cluster-score"
    assert "control_estimate" in cli("report", "test", "--out", "-", "--format", "csv").stdout
    assert list(folder.iterdir()) == []

    done = cli("report", "test")
    assert (done.exit_code, "cluster-score" in done.stdout, "report.html" in done.stdout) == (0, True, True)
    assert (folder / "report.html").read_text().startswith("<!doctype html>")
    cli("report", "test", "--out", "a.JSON", "--by", "device")
    assert len(json.loads((folder / "a.JSON").read_text())["segments"]) == 2


def test_the_command_writes_the_file_and_then_exits_3_on_bad_data(platform, cli, tmp_path):
    run_experiment(platform, users=1500, treatment_users=900)
    assert cli("report", "test", "--out", tmp_path / "r.html").exit_code == 3
    assert "Untrustworthy" in (tmp_path / "r.html").read_text()


def test_a_mistake_leaves_the_old_file_and_says_what_to_do(platform, cli, tmp_path):
    run_experiment(platform)
    (old := tmp_path / "r.html").write_text("old")
    assert "Did you mean 'test'" in cli("report", "tset", "--out", old).stderr
    assert "--format" in cli("report", "test", "--out", tmp_path / "r.pdf").stderr
    assert old.read_text() == "old"
    with pytest.raises(InputError, match="Cannot write"):
        platform.report("test").write(tmp_path / "missing" / "r.html")
