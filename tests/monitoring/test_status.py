"""What `quantab status` and the overview say is wrong now."""

from datetime import timedelta

import pytest
import sqlalchemy as sa

from quantab_platform.analysis.model import Analysis
from quantab_platform.domain.batch import Reject
from quantab_platform.reporting.html.site import overview_page
from quantab_platform.store.events import rejects
from quantab_platform.words.overview import ago, headline
from tests.support.data import START, add_events, add_exposures
from tests.support.monitored import DAY, HOUR, MINUTE, Watched, on_sqlite

ANALYSED = {"schedules": {"aa": "off"}}


def kinds(platform):
    return [(each.kind, each.experiment) for each in platform.status().concerns]


def page(platform):
    return overview_page(platform.status(), [])


def reject(platform, reasons):
    with platform.store.write(create=True) as commit:
        rejects.add(commit, [Reject("shop", 0, reason, "", None, None) for reason in reasons])


def test_the_worst_comes_first_on_the_page_and_in_the_terminal(platform):
    Watched(platform, "a-stopped", guardrail={"on_breach": "stop"}).feed(slowdown=2)
    Watched(platform, "b-uneven").feed(500, 200)
    Watched(platform, "c-slow").feed(slowdown=1.6)
    Watched(platform, "d-slower").feed(slowdown=3).tick()
    assert kinds(platform) == [
        ("breach", "d-slower"),
        ("breach", "c-slow"),
        ("bad-data", "b-uneven"),
        ("unacknowledged", "a-stopped"),
    ]
    status = platform.status()
    for shown in (" ".join(repr(status).split()), page(platform)):
        places = [shown.index(each.headline) for each in status.concerns]
        assert places == sorted(places)
        assert "2 urgent problems, and 2 more." in shown


@on_sqlite
def test_an_alerts_old_words_are_never_shown(platform):
    Watched(platform, "resumed", guardrail={"on_breach": "stop"}).feed(slowdown=2)
    watched = Watched(platform, "stopped").feed(slowdown=2)
    watched.tick()
    platform.guardrails.set("resumed", "resumed:p50", "900%")
    platform.experiments.resume("resumed")
    platform.experiments.stop("stopped")
    said = {each.experiment: str(each) for each in platform.status().concerns}
    assert "It is running" in said["resumed"]
    assert "It is stopped" in said["stopped"]
    for shown in (" ".join(repr(platform.status()).split()), page(platform)):
        assert "has been stopped" not in shown
        assert "experiment stop stopped" not in shown


@on_sqlite
@pytest.mark.parametrize(("feed", "tone"), [({"slowdown": 2}, "urgent"), ({"treatment": 100}, "troubled")])
def test_acknowledging_does_not_mend_a_running_experiment(platform, feed, tone):
    Watched(platform).feed(**feed).tick()
    platform.alerts.acknowledge(1)
    (concern,) = platform.status().concerns
    assert concern.acknowledged
    assert f'class="state {tone}"' in page(platform)
    platform.experiments.stop("test")
    assert 'class="state calm"' in page(platform)


@on_sqlite
def test_users_who_still_get_a_harm_are_urgent_whatever_the_state(platform, clock):
    Watched(platform, "shipped").feed(slowdown=2)
    stopped = Watched(platform, "stopped").feed()
    stopped.tick()
    platform.experiments.ship("shipped", "treatment", reason="Accepted for now")
    platform.experiments.stop("stopped")
    clock.advance(5 * MINUTE)
    stopped.feed(5).tick()
    for alert in platform.alerts.list(only_open=True):
        platform.alerts.acknowledge(alert.id)
    assert kinds(platform) == [("breach", "shipped"), ("exposed-after-stop", "stopped")]
    platform.guardrails.set("shipped", "shipped:p50", "900%")
    stopped.tick(7 * HOUR)
    assert platform.status().ok


@on_sqlite
def test_a_row_that_says_to_fix_the_data_is_never_under_a_green_banner(platform):
    Watched(platform, **ANALYSED).feed().feed(slowdown=-1).tick()
    assert platform.status().experiments[0].recommendation.action == "fix-data"
    assert kinds(platform) == [("bad-data", "test")]


@on_sqlite
def test_a_breach_overrules_an_older_analysis(platform):
    watched = Watched(platform, **ANALYSED).feed(100)
    watched.tick()
    assert "no clear change" in page(platform)
    watched.feed(slowdown=3).tick()
    assert len(platform.results.list("test", kind="analysis")) == 1
    assert platform.status().experiments[0].recommendation.action == "do-not-ship"
    assert "no clear change" not in page(platform)


@on_sqlite
def test_what_nobody_watches_is_never_green(platform, clock):
    watched = Watched(platform).feed()
    assert 'class="state unknown"' in page(platform)
    watched.tick()
    assert headline(platform.status()) == "No problems."
    # The feed is sound, though the last look has not seen that.
    clock.advance(DAY)
    watched.feed(5)
    assert (kinds(platform), watched.state) == ([("unwatched", None)], "watching")

    platform.experiments.set("test", schedules={"guardrails": "off", "aa": "off", "analysis": "off"})
    assert kinds(platform) == [("unwatched", "test")]
    platform.check("test")
    assert platform.status().ok


@on_sqlite
def test_an_experiment_that_nobody_enters_is_a_problem_in_time(platform):
    watched = Watched(platform)
    watched.tick()
    assert platform.status().ok
    watched.tick(7 * HOUR)
    assert kinds(platform) == [("quiet", "test")]


def test_rejects_are_a_problem_until_rows_get_through(platform, clock):
    watched = Watched(platform, tolerance=None, quiet_after="30d")
    reject(platform, ["user_id is missing", *(f"value 'x{each}' is not a number" for each in range(3))])
    watched.tick(8 * DAY)
    (concern,) = platform.status().concerns
    assert concern.details == ("3 rows: value 'x2' is not a number", "1 row: user_id is missing")
    assert "1 row: user_id is missing" in page(platform)
    watched.feed()
    assert platform.status().ok

    # A trickle beside the rows that are stored is listed, and alarms nobody.
    reject(platform, ["user_id is missing"])
    clock.advance(MINUTE)
    watched.feed()
    assert (platform.status().ok, platform.status().rejects[0].rows) == (True, 1)
    reject(platform, ["user_id is missing"] * 200)
    assert kinds(platform) == [("rejects", None)]


@on_sqlite
def test_a_file_that_lost_many_rows_is_a_problem_for_a_day(platform, clock, tmp_path):
    (file := tmp_path / "loads.csv").write_text(
        "user_id,value\n" + "".join(f"{u},{u}\n" for u in range(50)) + ",5\n"
    )
    platform.ingest.events(file, metric="load", timestamp=START)
    assert "1 row from" in platform.status().problems[0]
    clock.advance(DAY + MINUTE)
    assert (platform.status().ok, len(platform.status().rejects)) == (True, 1)


def test_finished_experiments_cost_nothing_until_they_change(platform, monkeypatch):
    parsed, statements, parse = [], [], Analysis.from_dict
    monkeypatch.setattr(Analysis, "from_dict", lambda body: parsed.append(body["experiment"]) or parse(body))
    sa.event.listen(
        platform.store.engine, "before_cursor_execute", lambda *given: statements.append(given[2])
    )

    def cost():
        platform.status()
        parsed.clear()
        statements.clear()
        platform.status()
        return len(statements), list(parsed)

    running = Watched(platform, **ANALYSED).feed(50)
    running.tick()
    alone = cost()
    assert alone[1] == ["test", "test"]
    for key in ("a", "b"):
        ended = Watched(platform, key, **ANALYSED).feed(50)
        platform.experiments.stop(key)
    running.tick()
    assert cost() == alone

    ended.feed(slowdown=3, at=platform.experiments.show("b").experiment.stopped_at - timedelta(seconds=1))
    platform.analyze("b")
    assert platform.status().experiments[1].recommendation.action == "do-not-ship"


@on_sqlite
def test_users_text_stays_text(platform):
    text = '"><img src=x onerror=alert(1)>'
    platform.experiments.create(text, {"old": 1, text: 1}, ["load:p50"], description=text, owner=text)
    platform.experiments.stop(text, text)
    reject(platform, [text])
    assert "<img" not in page(platform)


@pytest.mark.parametrize(
    ("passed", "words"),
    [
        (MINUTE / 2, "just now"),
        (90 * MINUTE, "90 minutes ago"),
        (47 * HOUR, "47 hours ago"),
        (-3 * DAY, "in 3 days"),
    ],
)
def test_ages_are_in_words(passed, words):
    assert ago(START - passed, START) == words


@on_sqlite
def test_a_rare_feed_does_not_go_quiet_after_its_experiment_is_over(platform, clock):
    platform.metrics.add("buyers", base="order", per_user="any")
    watched = Watched(platform, watch=["buyers:mean"], **ANALYSED)
    buyers, arms = list(range(-40, 0)), ["control", "treatment"] * 20
    add_exposures(platform.store, "test", buyers, arms, clock.now)
    clock.advance(10 * DAY)
    add_events(platform.store, "order", buyers, [1.0] * 40, clock.now)
    clock.advance(7 * HOUR)
    watched.feed(slowdown=0.8)
    platform.experiments.ship("test", "treatment")
    for wait in (MINUTE, 365 * DAY):
        watched.tick(wait)
        assert (watched.state, platform.check("test").decision) == ("safe", "pass")
