import json
import shlex
from datetime import timedelta
from pathlib import Path

import pytest

from quantab_platform.domain.times import parse_time

CREATE = "experiment create test --variant control=50 --variant treatment=50 --metric load:p90"


@pytest.fixture
def run(cli):
    def succeed(line):
        result = cli(*shlex.split(line))
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in line else result.stdout

    return succeed


def test_an_experiment_from_creation_to_stop(run):
    run("metric add load --unit ms --cap 60000")
    run(f"{CREATE} --coverage 2%")
    run("guardrail add test load:p90 --tolerance 0.1s --on-breach stop")
    assert run("experiment ramp test 20%") == "test now covers 20% of users.\n"
    assert run("experiment ramp test --coverage 30% --json")["coverage"] == 0.3
    assert run("experiment phase test --variant control=1 --variant treatment=3 --json")["phase"] == 2
    assert run("experiment stop test --reason slow --json")["state"] == "stopped"
    assert run("experiment resume test") == "test is running.\n"
    assert run("experiment list").splitlines() == [
        "experiment  state    coverage  exposures  variants                metrics",
        "test        running  30%               0  control=1, treatment=3  load:p90",
    ]
    notes = [version["note"] for version in run("experiment history test --json")["versions"]]
    assert notes == ["create", "guardrail add", "ramp", "ramp", "phase", "stop", "resume"]
    assert "coverage: 2% -> 20%" in run("experiment history test")
    assert "tolerance 0.1s, on breach stop" in run("experiment show test")


def test_every_option_reaches_the_definition(run):
    shown = run(
        f"{CREATE} --start now --end +14d --id anonymous_id --lookback 30s --description why --owner web "
        "--runbook https://example.com --live-aa --schedule 'aa=0 6 * * 1' --quiet-after 2h --alpha 0.01 "
        "--planned-events 5000 --no-variance-reduction --json"
    )
    assert parse_time(shown["end"]) - parse_time(shown["start"]) == timedelta(days=14)
    expected = {
        "id_column": "anonymous_id",
        "lookback": "30s",
        "description": "why",
        "owner": "web",
        "runbook": "https://example.com",
        "live_aa": True,
        "schedules": {"aa": "0 6 * * 1"},
        "quiet_after": "2h",
        "alpha": 0.01,
        "planned_events": 5000,
        "variance_reduction": False,
    }
    assert {name: shown[name] for name in expected} == expected

    changed = run("experiment set test --clear owner --schedule analysis=off --json")
    schedules = {"aa": "0 6 * * 1", "analysis": "off"}
    assert changed == {**shown, "owner": None, "schedules": schedules, "version": 2}


def test_metrics_are_added_changed_and_listed(run):
    run("metric add load --unit ms --cap 60000")
    derived = run("metric add mobile --from load --where device=mobile --where page=/a=b --json")
    assert (derived["unit"], derived["where"]) == ("ms", {"device": "mobile", "page": "/a=b"})
    run("metric set load --clear cap --better higher")
    assert [(m["cap"], m["better"]) for m in run("metric list --json")["metrics"]] == [(None, "higher")] * 2
    assert "load where device=mobile, page=/a=b" in run("metric list")
    assert "cap: 60000 -> none" in run("metric history load")
    assert run("metric show load --json")["version"] == 2


def test_guardrails_are_changed_listed_and_removed(run):
    run(f"apply {Path(__file__).parents[2] / 'config/full.toml'}")
    run("guardrail set lazy-images page_load:p90 --tolerance 2% --clear notify")
    run("guardrail remove lazy-images inp:p75")
    assert run("guardrail list lazy-images").splitlines() == [
        "experiment   metric              tolerance  on breach  notify",
        "lazy-images  page_load:p90       2%         stop       -",
        "lazy-images  page_load:over3000  0.5pp      alert      -",
        "lazy-images  page_load:p75       10%        alert      -",
    ]
    assert run("guardrail list assignment-check --json") == {"guardrails": []}


def test_apply_says_what_it_changes(run, tmp_path):
    file = tmp_path / "file.toml"
    file.write_text('[metrics.load]\nunit = "ms"')
    assert run(f"apply {file} --json")["changed"] == 1
    file.write_text('[metrics.load]\nunit = "s"')
    assert run(f"apply {file} --dry-run").splitlines() == [
        "updated    metric load",
        "             unit: ms -> s",
        "Dry run: 1 of 1 definition would change. Nothing was stored.",
    ]


def test_an_unknown_metric_is_noted_apart_from_the_json(cli):
    result = cli(*CREATE.split(), "--json")
    assert json.loads(result.stdout)["key"] == "test"
    assert "'load' is not known yet" in result.stderr


@pytest.mark.parametrize("line", ["experiment list", "metric list", "guardrail list", "experiment stop test"])
def test_only_registering_creates_a_store(cli, line):
    result = cli(*line.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert "There is no store" in result.stderr


def test_wrong_usage_exits_2(cli):
    for line in ("experiment set test", "experiment ramp test", "experiment create test", "metric set a"):
        assert cli(*line.split()).exit_code == 2
