"""Deleting old data. Off unless the settings name a retention."""

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from quantab_platform.domain.codec import Document
from quantab_platform.domain.history import HISTORY_US
from quantab_platform.domain.times import duration_us, format_duration, to_us
from quantab_platform.store import definitions
from quantab_platform.store.database import Store
from quantab_platform.store.definition_cache import ExperimentCache
from quantab_platform.store.events import streams
from quantab_platform.store.events.streams import Stream
from quantab_platform.store.upkeep import expiry


@dataclass(frozen=True, kw_only=True)
class Expired(Document):
    """What retention deleted, and the experiments that hold older data back. `retention` is None if off."""

    retention: str | None = None
    events: int = 0
    exposures: int = 0
    rejects: int = 0
    kept_for: tuple[str, ...] = ()


def apply_retention(store: Store) -> Expired:
    """Delete old data. An experiment's stays whole until it has been over for the retention period."""
    with store.read() as connection:
        retention = definitions.settings(connection).retention
        if retention is None:
            return Expired()
        oldest, cache = store.now() - retention, ExperimentCache()
        needs = _needs(connection, cache, oldest)
        stored_from = expiry.earliest_us(connection), expiry.earliest_history_us(connection)
        everything = streams.listing(connection)
    removed: Counter[str] = Counter()
    for stream in everything:
        cutoff_us = min(needs[stream.id].values(), default=to_us(oldest))
        if any(firsts.get(stream.id, cutoff_us) < cutoff_us for firsts in stored_from):
            removed[stream.kind] += _expire(store, cache, stream, oldest, cutoff_us)
    with store.write() as commit:
        rejects = expiry.delete_rejects(commit, to_us(oldest))
    return Expired(
        retention=format_duration(retention),
        events=removed["events"],
        exposures=removed["exposures"],
        rejects=rejects,
        kept_for=tuple(sorted({key for of_stream in needs.values() for key in of_stream})),
    )


def _expire(store: Store, cache: ExperimentCache, stream: Stream, oldest: datetime, cutoff_us: int) -> int:
    removed = 0
    for page in expiry.expired_pages(store, stream, cutoff_us):
        with store.write() as commit:
            # An experiment may have been registered or resumed since the cutoff was worked out.
            if any(need < cutoff_us for need in _needs(commit.connection, cache, oldest)[stream.id].values()):
                return removed
            removed += expiry.delete_page(commit, stream, page)
    expiry.delete_traces(store, stream, cutoff_us)
    return removed


def _needs(
    connection: sa.Connection, cache: ExperimentCache, oldest: datetime
) -> defaultdict[int, dict[str, int]]:
    """For each stream's id, the experiments that need its rows from before `oldest`, and from when."""
    cache.refresh(connection)
    ids = {(each.kind, each.name): each.id for each in streams.listing(connection)}
    earliest = expiry.earliest_us(connection)
    stream_of = functools.cache(lambda metric: definitions.metric(connection, metric).stream)
    needs: defaultdict[int, dict[str, int]] = defaultdict(dict)
    for key, experiment in cache.experiments.items():
        end, exposures = experiment.window().end, ids.get(("exposures", key))
        first_us = to_us(experiment.start) if experiment.start else earliest.get(exposures or 0)
        if experiment.source is not None or (end is not None and end <= oldest) or first_us is None:
            continue
        # An analysis also reads the history before each user's entry.
        start_us = first_us - duration_us(experiment.lookback) - HISTORY_US
        if start_us < to_us(oldest):
            events = (ids.get(("events", stream_of(name))) for name in experiment.metric_names)
            for stream_id in filter(None, (exposures, *events)):
                needs[stream_id][key] = start_us
    return needs
