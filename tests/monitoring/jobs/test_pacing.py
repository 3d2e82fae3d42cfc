"""Between full looks the monitor only glances at the newest events, and misses nothing by that."""

from datetime import timedelta

import numpy as np
import pytest

from quantab_platform.guardrails.look import evaluate
from quantab_platform.monitoring.jobs import pacing
from tests.support.data import add_events
from tests.support.live import BEGUN, GLANCED, Live
from tests.support.monitored import on_sqlite
from tests.support.production import Production, microseconds


@pytest.fixture
def seen(monkeypatch):
    monkeypatch.setattr(pacing, "FEWEST_ROWS", 0)
    return Production.draw(np.random.default_rng(1), 12_000, 80)


@on_sqlite
def test_a_healthy_experiment_is_mostly_glanced_at_and_stays_fresh(platform, clock, seen):
    live = Live(platform, clock, seen, quiet_after="10m")
    done = [live.tick() for _ in range(35)]

    assert 28 <= done.count(GLANCED) < 35
    assert (live.state, platform.alerts.list()) == ("safe", [])
    (status,) = platform.status().experiments
    assert status.looked_at == clock.now
    assert not any(
        "last checked" in text for text in (status.recommendation.sentence, *status.recommendation.reasons)
    )
    clock.now += timedelta(minutes=11)
    assert live.state == "watching"


@pytest.mark.parametrize("fault", ["slow", "silent", "slow for new users"])
@on_sqlite
def test_a_breach_comes_at_the_same_look_as_it_would_in_full(platform, clock, seen, fault):
    harmed = seen.treated & ((seen.entry[seen.user] if "new" in fault else seen.hour) >= BEGUN)
    live = Live(platform, clock, seen.keeping(~harmed) if fault == "silent" else seen.slower(6, harmed))
    for _ in range(60):
        live.tick()
        if evaluate(platform.store, "test").standings[0].state == "breached":
            break
    assert live.state == "breached"


@on_sqlite
def test_a_ramp_a_backfill_or_a_new_tolerance_brings_a_full_look(platform, clock, seen):
    live = Live(platform, clock, seen, coverage="50%")
    platform.experiments.ramp("test", "100%")
    assert [live.tick() for _ in range(3)] == ["1 watching"] * 3

    platform.guardrails.set("test", "load:p90", "20%")
    assert live.tick() != GLANCED
    old = seen.keeping(seen.treated & (seen.hour < 30))
    add_events(platform.store, "load", old.user, 9 * old.value, microseconds(old.hour))
    assert live.tick() == "1 breached"


@on_sqlite
def test_a_monitor_with_no_room_looks_in_full(platform, clock, seen, monkeypatch):
    monkeypatch.setattr(pacing, "MOST_BYTES", 1000)
    live = Live(platform, clock, seen)
    assert live.tick() == "1 safe"


def test_a_z_that_crosses_and_comes_back_is_seldom_missed():
    """Brownian motion stands for the test. The data grows by a twentieth of a percent each minute."""
    rng, sizes = np.random.default_rng(2), 1.0005 ** np.arange(-2500, 2500)
    steps = np.diff(sizes, prepend=0)
    nearness = (rng.normal(3 * steps, np.sqrt(steps), (400, len(sizes))).cumsum(axis=1)) / np.sqrt(sizes) / 3

    def late(growth):
        count = 0
        for path in nearness[nearness.max(axis=1) > 1]:
            minute, due = 0, sizes[(path > 1).argmax()]
            while minute < len(sizes) and path[minute] <= 1:
                minute = sizes.searchsorted(sizes[minute] * (1 + growth(path[minute])), "right")
            count += minute == len(sizes) or sizes[minute] > 1.02 * due
        return count

    assert late(lambda _: pacing.GROWTH) > 40
    assert late(pacing.safe_growth) <= 3
