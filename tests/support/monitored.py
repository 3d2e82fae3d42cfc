"""A guarded experiment that tests feed, and monitor one tick at a time."""

import itertools
import re
from collections import defaultdict
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import pytest
import sqlalchemy as sa
from scipy.special import ndtri

from quantab_platform.domain.destination import Destination
from quantab_platform.monitoring.jobs import inputs
from quantab_platform.monitoring.jobs.claims import Claims, JobOutcome
from quantab_platform.store import definitions
from tests.support.data import add_events, add_exposures

SECOND, MINUTE, HOUR, DAY = (timedelta(seconds=seconds) for seconds in (1, 60, 3600, 86_400))
GUARDRAILS_ONLY = {"analysis": "off", "aa": "off"}
# For tests of logic that no database has a part in.
on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
# By store, so that the users of one test do not depend on the tests before it.
_users = defaultdict(itertools.count)


class Watched:
    """Its metric is named after its key, with a guardrail on the median unless `tolerance` is None."""

    def __init__(self, platform, key="test", *, tolerance="20%", guardrail=None, **options):
        self.platform, self.key, self.measure = platform, key, f"{key}:p50"
        self._rng = np.random.default_rng(4)
        platform.metrics.add(key, unit="ms")
        options = {"schedules": GUARDRAILS_ONLY, **options}
        platform.experiments.create(key, {"control": 50, "treatment": 50}, [self.measure], **options)
        if tolerance:
            platform.guardrails.add(key, self.measure, tolerance, **(guardrail or {}))

    def feed(self, control=300, treatment=None, *, slowdown=1.0, at=None, silent=False, import_id=None):
        """New users with two page loads each. A `silent` treatment sends none."""
        store = self.platform.store
        at = at or store.now() - SECOND
        sizes = {"control": control, "treatment": control if treatment is None else treatment}
        for variant, size in sizes.items():
            users = np.array(list(itertools.islice(_users[store.engine.url], size)))
            add_exposures(store, self.key, users, variant, at, import_id=import_id)
            treated = variant == "treatment"
            # One value from each slice of the distribution, so that no verdict rests on the luck of the draw.
            levels = (self._rng.permutation(2 * size) + self._rng.random(2 * size)) / (2 * size)
            values = 1000 * np.exp(0.2 * ndtri(levels)) * (slowdown if treated else 1)
            if not (silent and treated):
                add_events(store, self.key, np.repeat(users, 2), values, at, import_id=import_id)
        return self

    def tick(self, after=MINUTE):
        self.platform.store.now.advance(after)
        done = self.platform.monitor.run_once()
        assert not done.failed, done.runs
        return done

    @property
    def alerts(self):
        """Each alert's kind and state, oldest first."""
        found = sorted(self.platform.alerts.list(self.key), key=lambda alert: alert.id)
        return [(alert.kind, alert.state) for alert in found]

    @property
    def state(self):
        (experiment,) = (each for each in self.platform.status().experiments if each.key == self.key)
        return experiment.guardrails[0].state


def add_destination(store, name, url, secret=None):
    with store.write(create=True) as commit:
        definitions.save(commit, Destination(name=name, url=url, secret=secret))


def scans(store):
    """Collect the statements that touch events, as rows or as blocks."""
    return statements(store, "quantab_blocks|quantab_events")


@contextmanager
def statements(store, pattern=""):
    """Collect the statements that match a pattern."""
    found = []

    def note(_connection, _cursor, statement, *_):
        if re.search(pattern, statement):
            found.append(statement)

    sa.event.listen(store.engine, "before_cursor_execute", note)
    try:
        yield found
    finally:
        sa.event.remove(store.engine, "before_cursor_execute", note)


def add_ended(platform, keys, metric="page_load"):
    """Experiments that share a metric, each with two users, and that end a minute from now."""
    store, now = platform.store, platform.store.now()
    for key in keys:
        platform.experiments.create(key, {"a": 50, "b": 50}, [f"{metric}:p50"], end=now + MINUTE)
        add_exposures(store, key, [1, 2], ["a", "b"], now)
    add_events(store, metric, [1, 2], [1.0, 2.0], now)


def begin(store, job):
    """Claim a job and read its inputs. Calling the result ends it, with no work done."""
    claims = Claims(store, HOUR)
    claim = claims.take(job)
    with store.read() as connection:
        seen = inputs.of(connection, job.experiment, job.id.kind, store.now()) if job.experiment else ""
    return lambda: claims.finish(claim, JobOutcome(inputs=seen, write=lambda _: ""))


def settle(store, agenda):
    """Mark every due job as done."""
    while due := agenda.due(sweep=True):
        for job in due:
            begin(store, job)()
