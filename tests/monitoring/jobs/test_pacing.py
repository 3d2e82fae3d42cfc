"""Between full looks the monitor only glances at the newest events, and misses nothing by that."""

import numpy as np
import pytest

from quantab_platform.guardrails.look import evaluate
from quantab_platform.monitoring.jobs import pacing
from tests.support.data import add_events, add_exposures
from tests.support.monitored import GUARDRAILS_ONLY, on_sqlite
from tests.support.production import VARIANTS, Production, microseconds, moment

pytestmark = on_sqlite
BEGUN, GLANCED = 70, "The newest events change nothing."


class Live:
    """An experiment that has run for three days, and whose traffic goes on arriving."""

    def __init__(self, platform, clock, seen, **options):
        self.platform, self.clock, self.seen, self.hour = platform, clock, seen, -1000
        clock.now = moment(0)
        platform.metrics.add("load", unit="ms")
        platform.experiments.create(
            "test", {"control": 50, "treatment": 50}, schedules=GUARDRAILS_ONLY, **options
        )
        platform.guardrails.add("test", "load:p90", "25%")
        self.tick(60 * (BEGUN - self.hour))

    def tick(self, minutes=2):
        """Send what came in that time, and say what the monitor did."""
        seen, store, start = self.seen, self.platform.store, self.hour
        self.hour += minutes / 60
        self.clock.now = moment(self.hour)
        users, rows = (np.flatnonzero((at >= start) & (at < self.hour)) for at in (seen.entry, seen.hour))
        add_exposures(store, "test", users, VARIANTS[seen.arm[users]], microseconds(seen.entry[users]))
        add_events(store, "load", seen.user[rows], seen.value[rows], microseconds(seen.hour[rows]))
        (run,) = self.platform.monitor.run_once().runs
        assert run.status != "failed", run.detail
        return run.detail

    @property
    def state(self):
        return self.platform.status().experiments[0].guardrails[0].state


@pytest.fixture
def seen(monkeypatch):
    monkeypatch.setattr(pacing, "FEWEST_ROWS", 0)
    return Production.draw(np.random.default_rng(1), 12_000, 80)


def test_a_healthy_experiment_is_mostly_glanced_at_and_stays_fresh(platform, clock, seen):
    live = Live(platform, clock, seen, quiet_after="10m")
    done = [live.tick() for _ in range(35)]

    assert 28 <= done.count(GLANCED) < 35
    assert (live.state, platform.alerts.list()) == ("safe", [])
    assert platform.status().experiments[0].looked_at == clock.now


@pytest.mark.parametrize("fault", ["slow", "silent", "slow for new users"])
def test_a_breach_comes_at_the_same_look_as_it_would_in_full(platform, clock, seen, fault):
    harmed = seen.treated & ((seen.entry[seen.user] if "new" in fault else seen.hour) >= BEGUN)
    live = Live(platform, clock, seen.keeping(~harmed) if fault == "silent" else seen.slower(6, harmed))
    for _ in range(60):
        live.tick()
        if evaluate(platform.store, "test").standings[0].state == "breached":
            break
    assert live.state == "breached"


def test_a_ramp_a_backfill_or_a_new_tolerance_brings_a_full_look(platform, clock, seen):
    live = Live(platform, clock, seen, coverage="50%")
    platform.experiments.ramp("test", "100%")
    assert [live.tick() for _ in range(3)] == ["1 watching"] * 3

    platform.guardrails.set("test", "load:p90", "20%")
    assert live.tick() != GLANCED
    old = seen.keeping(seen.treated & (seen.hour < 30))
    add_events(platform.store, "load", old.user, 9 * old.value, microseconds(old.hour))
    assert live.tick() == "1 breached"


def test_a_monitor_with_no_room_looks_in_full(platform, clock, seen, monkeypatch):
    monkeypatch.setattr(pacing, "MOST_BYTES", 1000)
    live = Live(platform, clock, seen)
    assert live.tick() == "1 safe"
