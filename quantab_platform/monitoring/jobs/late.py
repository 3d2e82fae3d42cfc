"""Which experiments that are over may have work to do again, found from what changed in the store.

It follows what `inputs.of` reads, and may name too many: their digests then decide.
"""

import math
from collections.abc import Iterable

from sqlalchemy import Connection

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.times import to_us
from quantab_platform.monitoring.alerts import kinds
from quantab_platform.store import aa_checks, definition_cache
from quantab_platform.store.events import streams
from quantab_platform.store.monitor import alerts
from quantab_platform.store.monitor.jobs import Sweep


def touched(connection: Connection, over: Iterable[Experiment], last: Sweep) -> set[str]:
    """At least the keys of those that ended after the last sweep, or whose inputs may have changed since."""
    since = last.commit_number
    redefined = definition_cache.changed_since(connection, since)
    keys = {name for kind, name in redefined if kind == "experiment"}
    keys |= aa_checks.checked_since(connection, since)
    keys |= alerts.experiments_with_open(connection, kinds.AFTER_STOP)
    changed_from: dict[str, float] = dict(streams.events_changed_from(connection, since))
    for stream in streams.listing(connection, changed_since=since):
        if stream.kind == "exposures":
            keys.add(stream.name)
        elif stream.first_commit > since:
            changed_from[stream.name] = -math.inf
    changed_from |= {name: -math.inf for kind, name in redefined if kind == "metric"}
    bases = definition_cache.metric_bases(connection) if changed_from else set()
    while derived := {
        name: changed_from[base]
        for name, base in bases
        if changed_from.get(base, math.inf) < changed_from.get(name, math.inf)
    }:
        changed_from |= derived
    for each in over:
        end_us = to_us(end) if (end := each.window().end) else math.inf
        if end_us > last.at_us or any(
            changed_from.get(name, math.inf) < end_us for name in each.metric_names
        ):
            keys.add(each.key)
    return keys
