"""An experiment under a real monitor, a few simulated minutes at a time."""

import numpy as np

from tests.support.data import add_events, add_exposures
from tests.support.monitored import GUARDRAILS_ONLY
from tests.support.production import VARIANTS, microseconds, moment

BEGUN, GLANCED = 70, "The newest events change nothing."


class Live:
    """An experiment that has run for three days, and whose traffic goes on arriving."""

    def __init__(self, platform, clock, seen, tolerance="25%", **options):
        self.platform, self.clock, self.seen, self.hour = platform, clock, seen, -1000
        clock.now = moment(0)
        platform.metrics.add("load", unit="ms")
        platform.experiments.create(
            "test", {"control": 50, "treatment": 50}, schedules=GUARDRAILS_ONLY, **options
        )
        platform.guardrails.add("test", "load:p90", tolerance)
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
