"""How much of an experiment the monitor reads each minute, so that its cost follows the new data.

A fortnight's verdict cannot change in a minute, but the last quarter-hour's can. So a full look is taken when
the data has grown by a hundredth, or hourly, and between those a glance at the newest events says whether one
is needed sooner. Close to a breach, less growth is enough. All that is remembered is in memory, and losing it
only costs a full look.
"""

import threading
import zlib
from dataclasses import dataclass, field

from quantab_platform.analysis.context import Context, open_context
from quantab_platform.analysis.model import Analysis, MetricHealth, Request
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.times import HOUR_US, to_us
from quantab_platform.evidence.protocol import MINUTE_US
from quantab_platform.evidence.stored.evidence import StoredEvidence
from quantab_platform.evidence.stored.newest import Roster
from quantab_platform.guardrails.glance import glance
from quantab_platform.guardrails.look import look_at
from quantab_platform.guardrails.recent import LENGTHS_US
from quantab_platform.monitoring.jobs import inputs
from quantab_platform.store.database import Store
from quantab_platform.store.events import streams
from quantab_platform.store.monitor import looks

GROWTH = 0.01
# With fewer rows than this, a full look costs little more than a glance.
FEWEST_ROWS = 100_000
MOST_BYTES = 512 << 20
# A window is judged again once this part of it is new.
_RENEWAL = 0.02
# Problems that new data can end at once.
_PASSING = {"stale", "no-events", "import-unfinished"}

Freshness = dict[str, MetricHealth]


@dataclass
class _Memory:
    """A full look at `at_us`: the digest of its settings, its streams' `rows`, and its cohort."""

    at_us: int
    settings: str
    rows: dict[tuple[str, str], int]
    roster: Roster
    glanced_us: dict[int, int] = field(default_factory=dict)


class Pacer:
    """One monitor's memory of its latest full looks, of at most `MOST_BYTES`."""

    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._memories: dict[str, _Memory] = {}

    def look(self, key: str, *, in_full: bool = False) -> Analysis | Freshness:
        """Take a full look or, if a glance shows that the latest stands, say how fresh its feeds are."""
        with open_context(self._store, key, Request()) as context:
            experiment, evidence = context.experiment, context.evidence
            if not isinstance(evidence, StoredEvidence) or experiment.state(context.now) != "running":
                self._keep(key, None)
                return look_at(context)
            context.by_metric(experiment.all_measures)
            settings, rows = inputs.settings(context.connection, experiment, context.now), _rows(context)
            memory, now_us = self._memories.get(key), to_us(context.now)
            if (
                memory
                and memory.settings == settings
                and not in_full
                and (fresh := _glance(context, memory, rows))
            ):
                return fresh
            look = look_at(context)
            if sum(rows.values()) >= FEWEST_ROWS:
                roster = evidence.roster(now_us - max(LENGTHS_US) - HOUR_US)
                self._keep(key, _Memory(now_us, settings, rows, roster))
            return look

    def _keep(self, key: str, memory: _Memory | None) -> None:
        """Those that do not fit go without, since turning others out would leave each without in turn."""
        with self._lock:
            self._memories.pop(key, None)
            if memory is not None:
                live = {
                    name: each
                    for name, each in self._memories.items()
                    if abs(memory.at_us - each.at_us) < HOUR_US
                }
                fits = sum(each.roster.bytes for each in (*live.values(), memory)) <= MOST_BYTES
                self._memories = live | {key: memory} if fits else live


def _rows(context: Context) -> dict[tuple[str, str], int]:
    found = [streams.find(context.connection, "events", metric.stream) for metric in context.metrics.values()]
    found.append(streams.find(context.connection, "exposures", context.experiment.key))
    return {(stream.kind, stream.name): stream.rows for stream in found if stream}


def _glance(context: Context, memory: _Memory, rows: dict[tuple[str, str], int]) -> Freshness | None:
    """The feeds' freshness, or None if a full look is needed."""
    key, now_us = context.experiment.key, to_us(context.now)
    latest, exposures = looks.latest(context.connection, key), ("exposures", key)
    added = {name: count - memory.rows.get(name, 0) for name, count in rows.items()}
    # Each experiment's hour turns at its own minute, or a hundred would all fall due together.
    offset_us = zlib.crc32(key.encode()) % 60 * MINUTE_US
    if latest is None or (now_us + offset_us) // HOUR_US != (memory.at_us + offset_us) // HOUR_US:
        return None
    look = Analysis.from_dict(latest.analysis)
    if min(added.values()) < 0 or added.get(exposures, 0) > GROWTH * memory.rows.get(exposures, 0):
        return None
    if to_us(look.created) < memory.at_us or look.health.codes & _PASSING:
        return None
    # A window that is in doubt may breach with any event.
    in_doubt = any(each.since and each.state != "breached" for each in look.standings)
    due = [
        length
        for length in LENGTHS_US
        if in_doubt
        or length <= HOUR_US
        or now_us - memory.glanced_us.get(length, memory.at_us) >= _RENEWAL * length
    ]
    found = {}
    for name, metric in context.metrics.items():
        seen = glance(context, look, memory.roster, metric, max(due))
        if seen.objects or seen.counted * added.get(("events", metric.stream), 0) > _spare_events(
            look, metric
        ):
            return None
        found[name] = seen.health
    memory.glanced_us |= {length: now_us for length in LENGTHS_US if length <= max(due)}
    return found


def _spare_events(look: Analysis, metric: Metric) -> float:
    """How many more events may count before some guardrail on a metric is due for a full look."""
    everything = sum(look.health.metrics[metric.name].events.values())
    spare = [GROWTH * everything]
    for each in look.standings:
        if each.guardrail.measure.metric != metric.name or each.state == "breached":
            continue
        if each.since:
            # It rests on fewer: those since a ramp, say.
            spare.append(GROWTH * (each.result.control.events + each.result.treatment.events))
        elif each.harm and each.detectable and each.detectable > (allowed := each.allowed_harm(metric)):
            spare.append(
                everything * safe_growth((each.harm.estimate - allowed) / (each.detectable - allowed))
            )
    return min(spare)


def safe_growth(nearness: float) -> float:
    """The growth that can hardly bring a breach, from a z statistic at this share of its critical value.

    Growth g moves z by about √g, and that value is above 2.5, so this is 3.5 standard deviations or more.
    Without it, a z that crossed and came back between two looks would delay the breach by far more than g.
    """
    return min(GROWTH, max(1 - nearness, 0) ** 2 / 2)
