import csv
import io
import json
import re
import time
from datetime import timedelta

import numpy as np
import pytest

from quantab_platform.errors import InputError
from quantab_platform.reporting.html import figures
from quantab_platform.reporting.terminal.results import render_analysis
from tests.support.data import START, add_events, add_exposures
from tests.support.experiments import MINUTE, run_experiment


def html(report):
    return report.render().decode()


def rows(report):
    return list(csv.DictReader(io.StringIO(report.render("csv").decode("utf-8-sig"))))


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
    ((sentence, _),) = report.highlights
    assert re.search(r"clearly faster .* but slower from p\d+ to p99", sentence)
    assert sentence in " ".join(render_analysis(report.analysis).split())


def test_harm_leads_the_verdict_whatever_the_order_of_measures(platform):
    run_experiment(platform, users=3000, effect=-0.15, tail=2.0)
    report = platform.report("test")
    assert re.match(r"load p90 in treatment is [\d,]+ ms slower", report.verdict.sentence)
    assert "p50 in treatment" in report.highlights[0][0]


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
    assert "Guardrail breached" in html(report)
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
    platform.aa("test", seed=1)
    clock.advance(MINUTE)
    report = platform.report("test", "device")
    for text in (html(report), render_analysis(report.analysis), render_analysis(report.look)):
        assert not re.search(r"\b(nan|None ms|NoneType)\b|>None<|inf%?\"", text)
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
