"""Guardrail states, and the alerts and stops that follow from them."""

import pytest

from quantab_platform.guardrails.look import evaluate
from quantab_platform.monitoring import breaches
from quantab_platform.monitoring.alerts import outbox
from quantab_platform.store.imports import imports
from quantab_platform.store.monitor import guardrail_states, looks
from tests.support.monitored import MINUTE, SECOND, Watched, on_sqlite

BREACH = "guardrail-breached"


def changes(platform):
    with platform.store.read() as connection:
        return [(each.tolerance, each.state) for each in guardrail_states.history(connection, "test")]


def acknowledge(platform):
    platform.alerts.acknowledge(platform.alerts.list()[0].id, "Looking into it")


def test_a_breach_alerts_once_with_its_evidence(platform):
    watched = Watched(platform, owner="web-team", runbook="https://example.com/runbook").feed(slowdown=1.5)
    (alert,) = watched.tick().alerts
    for _ in range(3):
        assert not watched.feed(20, slowdown=1.5).tick().alerts
    body = alert.to_dict()
    stored = platform.results.get(body["analysis_id"])
    assert body["result"] == stored.standings[0].to_dict()
    assert 0.2 < body["result"]["relative"]["low"] < 0.5 < body["result"]["relative"]["high"]
    assert (body["owner"], body["runbook"], body["stopped"]) == (
        "web-team",
        "https://example.com/runbook",
        False,
    )
    for part in (
        "ms slower, between",
        "cluster-score by user, always valid",
        "web-team",
        "example.com/runbook",
    ):
        assert part in alert.message
    assert platform.results.verify(stored.id).confirmed
    assert platform.experiments.get("test").stopped_at is None


def test_a_breach_holds_until_acknowledged_even_when_the_data_recovers(platform):
    watched = Watched(platform).feed(100, slowdown=2)
    watched.tick()
    watched.feed(1500).tick()
    assert evaluate(platform.store, "test").standings[0].state == "safe"
    assert (watched.state, watched.alerts) == ("breached", [(BREACH, "open")])
    gate = platform.check("test")
    assert gate.decision == "fail"
    assert "quantab alerts ack 1" in gate.analysis.standings[0].why

    acknowledge(platform)
    watched.tick()
    assert (watched.state, watched.alerts) == ("safe", [(BREACH, "acknowledged")])
    watched.feed(2500, slowdown=3).tick()
    assert watched.alerts == [(BREACH, "acknowledged"), (BREACH, "open")]
    assert [state for _, state in changes(platform)] == ["breached", "safe", "breached"]


@on_sqlite
def test_a_bound_that_hovers_at_the_tolerance_does_not_page_again(platform):
    watched = Watched(platform).feed(slowdown=1.4)
    watched.tick()
    acknowledge(platform)
    seen = []
    for slowdown in (1.08, 1.6):
        watched.feed(slowdown=slowdown).tick()
        seen.append(evaluate(platform.store, "test").standings[0].state)
        assert watched.state == "breached"
    assert seen == ["watching", "breached"]
    assert watched.alerts == [(BREACH, "acknowledged")]


def test_changes_of_threshold_and_state_are_kept(platform):
    watched = Watched(platform)
    watched.tick()
    watched.feed(slowdown=1.5).tick()
    platform.guardrails.set("test", watched.measure, "100%")
    watched.tick()
    assert watched.alerts == [(BREACH, "open")]
    platform.guardrails.remove("test", watched.measure)
    watched.tick()
    assert changes(platform) == [
        ("20%", "insufficient-data"),
        ("20%", "breached"),
        ("100%", "safe"),
        ("100%", "removed"),
    ]


def test_on_breach_stop_stops_says_why_and_respects_a_resume(platform, clock):
    watched = Watched(platform, guardrail={"on_breach": "stop"}).feed(slowdown=1.5)
    (alert,) = watched.tick().alerts
    experiment = platform.experiments.get("test")
    assert experiment.stopped_at == clock.now
    assert "20% guardrail is breached" in experiment.stop_reason
    assert "cluster-score" in experiment.stop_reason
    assert alert.details["stopped"]
    watched.tick()
    platform.experiments.resume("test")
    assert not watched.tick().alerts
    assert platform.experiments.get("test").stopped_at is None


@on_sqlite
def test_switching_a_breached_guardrail_to_stop_stops_and_says_so(platform):
    watched = Watched(platform).feed(slowdown=1.5)
    watched.tick()
    platform.guardrails.set("test", watched.measure, on_breach="stop")
    assert [alert.details["stopped"] for alert in watched.tick().alerts] == [True]


@on_sqlite
def test_an_experiment_that_has_ended_is_not_stopped(platform, clock):
    watched = Watched(platform, end=clock.now + SECOND, guardrail={"on_breach": "stop"}).feed(slowdown=1.5)
    assert [alert.details["stopped"] for alert in watched.tick().alerts] == [False]
    assert platform.experiments.get("test").stopped_at is None


def test_the_state_the_stop_and_the_alert_commit_together_or_not_at_all(platform, monkeypatch):
    watched = Watched(platform, guardrail={"on_breach": "stop"}).feed(slowdown=1.5)
    with monkeypatch.context() as patch:
        patch.setattr(outbox, "_announce", lambda *_: 1 / 0)
        assert platform.monitor.run_once().failed
    assert (changes(platform), watched.alerts, platform.results.list()) == ([], [], [])
    assert platform.experiments.get("test").stopped_at is None
    assert len(watched.tick().alerts) == 1


def test_a_look_at_an_old_threshold_is_not_acted_on(platform):
    watched = Watched(platform, guardrail={"on_breach": "stop"}).feed(slowdown=1.5)
    look = evaluate(platform.store, "test")
    platform.guardrails.set("test", watched.measure, "100%")
    with platform.store.write() as commit:
        breaches.record(commit, look)
    assert (changes(platform), watched.alerts) == ([], [])


@on_sqlite
def test_a_variant_that_sends_nothing_breaches_despite_failed_health(platform):
    watched = Watched(platform).feed(silent=True)
    watched.tick()
    assert watched.alerts == [(BREACH, "open"), ("health-failed", "open")]


@pytest.mark.parametrize("finished", [True, False])
@on_sqlite
def test_half_an_import_is_not_judged_while_it_is_written(platform, finished):
    watched = Watched(platform)
    with platform.store.write() as commit:
        started = imports.begin(commit, "events", "events.csv", "fingerprint")
    watched.feed(silent=True, import_id=started.id)
    assert [run.detail for run in watched.tick(SECOND).runs] == ["Waiting for an import to finish."]
    assert platform.check("test").decision == "undecided"
    assert watched.alerts == []
    if finished:
        with platform.store.write() as commit:
            imports.finish(commit, started.id)
    titles = [alert.title for alert in watched.tick(2 * MINUTE).alerts]
    assert ("test: an import was interrupted" in titles) != finished


def test_looks_are_kept_within_bounds_and_stored_in_full_only_on_a_change(platform, monkeypatch):
    monkeypatch.setattr(looks, "LOOKS_KEPT", 4)
    watched = Watched(platform, tolerance="100%").feed()
    for _ in range(9):
        watched.feed(1).tick()
    with platform.store.read() as connection:
        users = [look.results[0]["control"]["users"] for look in looks.history(connection, "test")]
    assert (users[0], users[-1]) == (301, 309)
    assert len(users) <= 5
    assert len(platform.results.list()) == 1


@on_sqlite
def test_a_stop_caused_by_a_wrong_import_clears_on_undo_and_acknowledgement(platform):
    watched = Watched(platform, guardrail={"on_breach": "stop"}).feed()
    with platform.store.write() as commit:
        wrong = imports.begin(commit, "events", "wrong.csv", "fingerprint")
        imports.finish(commit, wrong.id)
    watched.feed(slowdown=10, import_id=wrong.id).tick()
    platform.ingest.undo(wrong.id)
    watched.tick()
    assert watched.state == "breached"
    acknowledge(platform)
    assert watched.state == "safe"
