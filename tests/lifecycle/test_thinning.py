"""The monitor's routine results are thinned, and nothing that anyone relies on goes with them."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantab_platform.errors import NotFoundError
from quantab_platform.lifecycle import thinning
from quantab_platform.reporting import timeline
from quantab_platform.store import aa_checks, definitions
from quantab_platform.store.monitor import looks
from quantab_platform.store.tables import aa_checks as aa_table
from quantab_platform.store.upkeep.thinning import spread
from tests.support.monitored import DAY, HOUR, Watched, on_sqlite


@pytest.fixture
def watched(platform, monkeypatch):
    monkeypatch.setattr(thinning, "NEWEST_KEPT", 2)
    monkeypatch.setattr(thinning, "SPREAD_KEPT", 3)
    schedules = {"aa": "off", "guardrails": "off"}
    return Watched(platform, tolerance=None, schedules=schedules, quiet_after=30 * DAY).feed(30)


def hours(watched, count):
    """The ids of the analyses that the monitor stores in so many hours."""
    ids = []
    for _ in range(count):
        watched.feed(1).tick(HOUR)
        ids.append(watched.platform.results.latest("test").id)
    return ids


def stored(platform):
    return {each.id for each in platform.results.list("test", limit=None)}


def test_routine_analyses_are_thinned_and_a_thinned_one_says_so(platform, watched):
    ids = hours(watched, 9)
    kept = stored(platform)
    assert {ids[0], *ids[-2:]} <= kept
    assert len(kept) <= 5
    for ask in (platform.results.get, platform.results.verify):
        with pytest.raises(NotFoundError, match=r"no longer stored.*thinned"):
            ask(min(set(ids) - kept))
    with pytest.raises(NotFoundError, match="There is no analysis"):
        platform.results.get(ids[-1] + 1)


@on_sqlite
def test_what_a_person_a_decision_or_an_alert_rests_on_is_kept(platform, watched, monkeypatch):
    monkeypatch.setattr(thinning, "SPREAD_KEPT", 2)
    hours(watched, 2)
    needed = {platform.analyze("test").id}
    cited, newest = hours(watched, 2)
    platform.experiments.stop("test", reason=f"See analysis {cited}")
    needed |= {cited, newest, *hours(watched, 1)}
    platform.experiments.resume("test")
    routine = hours(watched, 3)
    assert watched.feed(0, 200).tick(HOUR).alerts
    needed.add(platform.results.latest("test").id)
    routine += hours(watched, 5)
    assert needed <= stored(platform)
    assert len(set(routine) - stored(platform)) >= 4


@on_sqlite
def test_the_history_chart_spans_an_experiment_with_more_analyses_than_it_shows(
    platform, watched, monkeypatch
):
    monkeypatch.setattr(timeline, "ANALYSES_SHOWN", 3)
    made = []
    for _ in range(5):
        platform.store.now.advance(HOUR)
        made.append(platform.analyze("test"))
    with platform.store.read() as connection:
        shown = timeline.read_timeline(
            connection, definitions.experiment(connection, "test"), made[-1], made[-1]
        ).analyses
    assert len(shown) <= 3
    assert (shown[0][0], shown[-1][0]) == (made[0].created, made[-1].created)


@on_sqlite
def test_an_experiment_that_is_over_keeps_fewer_looks(platform, monkeypatch):
    monkeypatch.setattr(thinning, "LOOKS_KEPT_WHEN_OVER", 2)
    watched = Watched(platform, tolerance="100%").feed()
    for _ in range(5):
        watched.feed(1).tick()
    platform.experiments.stop("test")
    watched.tick()
    with platform.store.read() as connection:
        users = [look.results[0]["control"]["users"] for look in looks.history(connection, "test")]
    assert users == [301, 302, 305]


def test_repeated_aa_verdicts_are_dropped_and_every_past_status_stays(store):
    history = {}
    for status in ["pass"] * 5 + ["fail"] * 4 + ["pass"]:
        with store.write() as commit:
            aa_checks.record(commit, "test", "m:p50", status, {"commit": commit.number})
            history[commit.number] = status
    with store.read() as connection:
        assert {
            number: aa_checks.latest(connection, "test", number)[0].status for number in history
        } == history
        assert len(connection.execute(aa_table.select()).all()) == 5


@given(st.lists(st.integers(10**7, 10**12), min_size=1, max_size=150), st.integers(3, 20))
def test_thinning_again_and_again_keeps_both_ends_and_leaves_no_long_gap(steps, most):
    times, rows = list(itertools.accumulate(steps)), []
    for row in enumerate(times):
        chosen = spread([*rows, row], most)
        rows = [each for each in (*rows, row) if each[0] in chosen]
    assert (rows[0][1], rows[-1][1]) == (times[0], times[-1])
    assert len(rows) <= most
    longest = 2 * (times[-1] - times[0]) / (most - 2)
    assert all(min(abs(time - kept) for _, kept in rows) <= longest for time in times)
