"""`check`, `monitor --once`, `status`, `jobs` and `alerts`, as a user types them."""

import json
import threading
from datetime import UTC, datetime

import pytest

from quantab_platform.monitoring import check
from tests.support.monitored import DAY, Watched, add_destination, on_sqlite, scans


@pytest.fixture(autouse=True)
def _present_time(clock):
    clock.now = datetime.now(UTC)


@on_sqlite
@pytest.mark.parametrize(
    ("tolerance", "data", "code", "states", "said"),
    [
        ("50%", {}, 0, ["safe"], "PASS"),
        ("5%", {"slowdown": 2}, 3, ["breached"], "test:p50 is breached in treatment"),
        ("1%", {}, 4, ["watching"], "or more would breach"),
        ("50%", {"control": 3}, 4, ["insufficient-data"], "not yet shown to be safe"),
        ("50%", {"control": 0}, 4, ["insufficient-data"], "No exposure"),
        (None, {}, 4, [], "There are no guardrails"),
        ("50%", {"control": 500, "treatment": 200}, 3, ["watching"], "do not fit the declared split"),
    ],
)
def test_check_passes_only_on_evidence(platform, cli, tolerance, data, code, states, said):
    Watched(platform, tolerance=tolerance).feed(**data)
    printed = cli("check", "test")
    assert printed.exit_code == code
    assert said in " ".join(printed.stdout.split())
    reported = cli("check", "test", "--json")
    document = json.loads(reported.stdout)
    assert (reported.exit_code, [result["state"] for result in document["results"]]) == (code, states)
    assert platform.results.get(document["id"]).kind == "guardrails"


def test_check_does_not_pass_on_stale_data(platform, cli, clock):
    Watched(platform, tolerance="50%").feed(at=clock.now - DAY)
    checked = cli("check", "test", "--json")
    assert checked.exit_code == 4
    assert "The feed may have stopped" in json.loads(checked.stdout)["reasons"][0]


@on_sqlite
def test_check_waits_for_a_decision_and_rereads_only_for_new_data(platform, monkeypatch):
    monkeypatch.setattr(check, "POLL_SECONDS", 0.01)
    watched = Watched(platform, tolerance="50%").feed(3)
    with scans(platform.store) as once:
        platform.check("test")
    with scans(platform.store) as waiting:
        assert platform.check("test", "0.3s").decision == "undecided"
    assert len(waiting) == len(once)

    looked, look = threading.Event(), check._decide

    def look_then_feed(*arguments):
        found = look(*arguments)
        if not looked.is_set():
            looked.set()
            watched.feed()
        return found

    monkeypatch.setattr(check, "_decide", look_then_feed)
    assert platform.check("test", "10m")


def test_an_operator_sees_acknowledges_and_tests_an_alert(platform, cli, receiver):
    add_destination(platform.store, "ops", f"{receiver.start().url}/hunter2", "hunter2")
    Watched(platform, "[bold]cart", owner="web-team").feed(slowdown=2)
    first, second = cli("monitor", "--once"), cli("monitor", "--once")
    assert (first.exit_code, second.exit_code, second.stdout) == (3, 0, "Nothing is due.\n")
    assert "Alert 1: [bold]cart: treatment breached" in first.stdout

    shown = {
        command: cli(*command.split()).stdout
        for command in ("status", "jobs", "alerts list", "alerts show 1")
    }
    assert "tolerance 20%: BREACHED" in shown["status"]
    assert "cluster-score" in shown["status"]
    assert "1 breached" in shown["jobs"]
    assert "delivered" in shown["alerts list"]
    assert "Owner: web-team" in shown["alerts show 1"]
    documents = {command: json.loads(cli(*command.split(), "--json").stdout) for command in shown}
    assert [alert["kind"] for alert in documents["alerts list"]["alerts"]] == ["guardrail-breached"]
    assert documents["status"]["ok"] is False
    assert "hunter2" not in str(shown) + str(documents)

    for _ in range(2):
        assert "Alert 1 is acknowledged" in cli("alerts", "ack", 1, "--note", "Rolled back").stdout
    assert cli("alerts", "list", "--open").stdout == "No alerts.\n"
    assert cli("alerts", "test").exit_code == 0
    receiver.status = 500
    failed = cli("alerts", "test", "ops")
    assert (failed.exit_code, "HTTP 500" in failed.stdout) == (1, True)


@pytest.mark.parametrize(
    "command", ["monitor", "monitor --once", "check test", "status", "jobs", "alerts list"]
)
@on_sqlite
def test_no_command_creates_a_store(cli, command, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    refused = cli(*command.split())
    assert (refused.exit_code, "There is no store" in refused.stderr) == (1, True)
    assert not list(tmp_path.iterdir())


def test_bad_input_says_what_to_do(platform, cli):
    Watched(platform)
    for command, advice in {
        "check tset": "Did you mean 'test'?",
        "check test --wait soon": "Write it like 45s",
        "jobs tset": "Did you mean 'test'?",
        "jobs --limit 0": "from 1 to 10,000",
        "alerts ack 7": "See `quantab alerts list`",
        f"alerts show {10**30}": "There is no alert",
        "alerts test": "There are no destinations",
        "alerts test ops": "There is no destination 'ops'",
    }.items():
        refused = cli(*command.split())
        assert (refused.exit_code, advice in refused.stderr) == (1, True), command
    assert cli("monitor", "--json").exit_code == 2
