"""Nothing says `safe` or `ship` where the gate would not pass, by a new look or by a stored one."""

import re

import pytest

from quantab_platform.store import aa_checks
from tests.support.data import add_exposures
from tests.support.monitored import HOUR, MINUTE, Watched, on_sqlite

pytestmark = on_sqlite
PASSING = re.compile(
    r"; safely within|; within the|: SAFE|\"state\": ?\"safe\"|badge safe|state=\"safe\"[^}]*} 1"
    r"|\"action\": ?\"ship\"|badge ship|: Ship"
)


@pytest.fixture
def winner(platform):
    """A clear gain that the monitor has found safe."""
    watched = Watched(platform, schedules={"aa": "off"}, quiet_after="20m").feed(slowdown=0.6)
    watched.tick()
    return watched


def passing(api, platform):
    """The surfaces that tell a reader to go ahead. Those that record a look come last."""
    paths = ("/", "/metrics", "/v1/experiments/test", "/experiments/test", "/v1/experiments/test/gate")
    texts = {"status": repr(platform.status())}
    texts |= {path: api.read(path).content.decode() for path in paths}
    texts["check"] = repr(platform.check("test"))
    return {name for name, text in texts.items() if PASSING.search(text)}


def test_a_feed_that_goes_quiet_is_safe_nowhere(api, platform, clock, winner):
    # The latest look is recent, since users still enter.
    add_exposures(platform.store, "test", [-1], "control", clock.now)
    winner.tick(15 * MINUTE)
    assert len(passing(api, platform)) == 7
    clock.advance(5 * MINUTE)
    assert passing(api, platform) == set()
    (stored,) = platform.status().experiments
    assert "The feed may have stopped" in " ".join(stored.recommendation.reasons)
    winner.feed(10, slowdown=0.6).tick(MINUTE)
    assert len(passing(api, platform)) == 7


def test_a_quiet_feed_holds_back_a_gain_that_has_no_guardrail(platform):
    watched = Watched(platform, tolerance=None, schedules={"aa": "off"}).feed(slowdown=0.6)
    for wait, action in ((MINUTE, "ship"), (7 * HOUR, "wait")):
        watched.tick(wait)
        assert platform.status().experiments[0].recommendation.action == action


def fail_aa(platform):
    body = platform.aa("test", splits=20).checks[0].to_dict()
    with platform.store.write() as commit:
        aa_checks.record(commit, "test", "test:p50", "fail", body)


def resume(platform):
    platform.experiments.stop("test")
    platform.store.now.advance(MINUTE)
    platform.experiments.resume("test")


@pytest.mark.parametrize(
    "change", [lambda platform: platform.metrics.set("test", better="higher"), resume, fail_aa]
)
def test_a_change_that_the_monitor_has_not_yet_seen_is_safe_nowhere(api, platform, winner, change):
    change(platform)
    assert passing(api, platform) == set()


def test_events_that_no_monitor_reads_are_safe_nowhere(api, platform, clock, winner):
    clock.advance(10 * MINUTE)
    assert winner.state == "safe"
    winner.feed(600, slowdown=3)
    assert passing(api, platform) == set()


def test_a_check_that_does_not_pass_never_opens_with_a_safe_guardrail(platform):
    Watched(platform).feed(slowdown=1.1)
    platform.guardrails.add("test", "test:p99", "11%")
    gate = platform.check("test")
    assert [each.state for each in gate.analysis.standings] == ["safe", "insufficient-data"]
    assert "safely within" not in " ".join(repr(gate).split("\n\n")[0].split())
    assert "safely within" not in platform.report("test").verdict.sentence
    platform.guardrails.remove("test", "test:p99")
    platform.experiments.stop("test")
    assert repr(platform.check("test")).startswith("test: FAIL")
