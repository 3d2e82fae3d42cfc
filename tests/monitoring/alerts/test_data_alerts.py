"""Alerts about the data, each of which announces its own recovery."""

from dataclasses import replace

import numpy as np

from quantab_platform.stats.aa import check
from quantab_platform.store.imports import imports
from tests.support.data import add_events, add_exposures
from tests.support.monitored import DAY, HOUR, MINUTE, SECOND, Watched, add_destination, on_sqlite


def test_a_failed_sample_ratio_blocks_safe_alerts_once_and_recovers(platform, receiver):
    add_destination(platform.store, "ops", receiver.start().url)
    watched = Watched(platform, tolerance="100%")
    at = platform.store.now() - SECOND
    watched.feed(500, 200, at=at).tick()
    watched.feed(5, at=at).tick()
    assert (watched.state, watched.alerts) == ("watching", [("health-failed", "open")])
    assert platform.check("test").decision == "fail"
    assert platform.status().experiments[0].trustworthy is False

    platform.alerts.acknowledge(1)
    watched.feed(5, at=at).tick()
    assert watched.alerts == [("health-failed", "acknowledged")]
    watched.feed(0, 300, at=at).tick()
    assert (watched.state, watched.alerts) == ("safe", [("health-failed", "resolved")])
    told = [
        (each.json["type"], each.json["data"]["code"], each.json["data"]["state"])
        for each in receiver.requests
    ]
    assert told == [("alert.opened", "sample-ratio", "open"), ("alert.resolved", "sample-ratio", "resolved")]


@on_sqlite
def test_a_failed_check_never_silences_a_breach(platform):
    watched = Watched(platform).feed(500, 200, slowdown=2)
    breach = next(alert for alert in watched.tick().alerts if alert.kind == "guardrail-breached")
    assert "do not fit the declared split" in breach.message
    assert breach.details["trustworthy"] is False


@on_sqlite
def test_health_is_watched_without_guardrails_or_their_job(platform):
    Watched(platform, "unguarded", tolerance=None).feed(500, 200)
    watched = Watched(platform, "hourly", schedules={"guardrails": "off", "aa": "off"}).feed(500, 200)
    assert sorted(alert.experiment for alert in watched.tick().alerts) == ["hourly", "unguarded"]
    assert [alert.kind for alert in watched.tick(DAY).alerts] == ["feed-quiet", "feed-quiet"]


def test_users_in_several_variants_alert_until_the_wrong_import_is_undone(platform, clock):
    watched = Watched(platform).feed()
    both = [f"both{number}" for number in range(20)]
    with platform.store.write() as commit:
        wrong = imports.begin(commit, "exposures", "wrong.csv", "fingerprint")
        imports.finish(commit, wrong.id)
    for variant in ("control", "treatment"):
        add_exposures(platform.store, "test", both, variant, clock.now, import_id=wrong.id)
    watched.tick()
    assert watched.alerts == [("multiple-exposures", "open")]
    assert not platform.check("test")
    platform.ingest.undo(wrong.id)
    watched.tick()
    assert watched.alerts == [("multiple-exposures", "resolved")]


def test_a_quiet_feed_alerts_each_time_it_goes_quiet(platform):
    watched = Watched(platform, quiet_after="1h").feed()
    assert not watched.tick(59 * MINUTE).alerts
    watched.tick()
    watched.tick()
    assert [feed.name for feed in platform.status().feeds if feed.quiet] == ["test"]
    watched.feed(5).tick()
    watched.tick(2 * HOUR)
    assert watched.alerts == [("feed-quiet", "resolved"), ("feed-quiet", "open")]


@on_sqlite
def test_a_feed_that_never_started_is_quiet_too(platform, clock):
    watched = Watched(platform)
    assert not watched.tick(DAY).alerts
    add_exposures(platform.store, "test", [1, 2], ["control", "treatment"], clock.now)
    add_events(platform.store, "tset", [1, 2], [1.0, 2.0], clock.now)
    assert not watched.tick().alerts
    assert [alert.kind for alert in watched.tick(7 * HOUR).alerts] == ["feed-quiet"]


def test_exposures_after_a_stop_alert_once_clients_have_had_time(platform):
    watched = Watched(platform).feed()
    platform.experiments.stop("test")
    watched.tick(20 * SECOND)
    assert not watched.feed(5).tick(5 * MINUTE).alerts
    watched.feed(5).tick()
    watched.feed(5).tick()
    assert watched.alerts == [("exposures-after-stop", "open")]
    watched.tick(7 * HOUR)
    assert watched.alerts == [("exposures-after-stop", "resolved")]
    assert not watched.tick().runs


@on_sqlite
def test_a_difference_in_a_live_aa_is_an_alert(platform):
    Watched(platform, "same", live_aa=True, tolerance=None).feed()
    watched = Watched(platform, "skewed", live_aa=True, tolerance=None).feed(slowdown=0.7)
    (alert,) = watched.tick().alerts
    assert (alert.experiment, alert.kind, alert.details["code"]) == (
        "skewed",
        "aa-failed",
        "live-aa-difference",
    )
    assert "cluster-score" in alert.message


@on_sqlite
def test_a_failed_aa_check_alerts_with_its_job_and_blocks_safe(platform, monkeypatch, clock):
    watched = Watched(platform, tolerance="100%", schedules={"analysis": "off"})
    users = np.arange(10**6, 10**6 + 200)
    add_exposures(platform.store, "test", users, np.where(users % 2, "control", "treatment"), clock.now)
    speeds = np.random.default_rng(1).lognormal(7, 0.2, len(users))
    add_events(
        platform.store, "test", np.repeat(users, 8), np.repeat(speeds, 8) + np.arange(1600) / 1e3, clock.now
    )
    real_check = check.check

    def blind_to_users(sample, *arguments, **options):
        """A broken method under the default's name."""
        found = real_check(sample, *arguments, **{**options, "method": "naive"})
        return replace(found, method=replace(found.method, name="cluster-score"))

    with monkeypatch.context() as patch:
        patch.setattr(check, "check", blind_to_users)
        (alert,) = watched.tick().alerts
    assert (alert.kind, alert.details["check"]["status"]) == ("aa-failed", "fail")
    watched.tick()
    assert (watched.state, watched.alerts) == ("watching", [("aa-failed", "open")])
    platform.aa("test", seed=1)
    watched.tick()
    assert (watched.state, watched.alerts) == ("safe", [("aa-failed", "resolved")])


@on_sqlite
def test_the_time_of_a_pause_does_not_make_a_feed_quiet(platform):
    watched = Watched(platform).feed()
    watched.tick(4 * HOUR)
    platform.experiments.stop("test")
    watched.tick(2 * DAY)
    platform.experiments.resume("test")
    watched.tick(HOUR)
    assert (watched.alerts, watched.state, platform.status().concerns) == ([], "watching", [])
    watched.tick(2 * HOUR)
    assert watched.alerts == [("feed-quiet", "open")]
