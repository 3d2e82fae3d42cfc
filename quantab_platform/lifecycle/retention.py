"""Deleting old data. Off unless the settings name a retention."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from quantab_platform.domain.codec import Document
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.history import HISTORY_US
from quantab_platform.domain.times import format_duration, from_us, to_us
from quantab_platform.store import definitions
from quantab_platform.store.blocks import blocks
from quantab_platform.store.database import Store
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
        everything = streams.listing(connection)
    if retention is None:
        return Expired()
    oldest = store.now() - retention
    removed: Counter[str] = Counter()
    kept_for: set[str] = set()
    for stream in everything:
        with store.read() as connection:
            needs = _needs(connection, stream, oldest)
        kept_for.update(needs)
        removed[stream.kind] += _expire(store, stream, oldest, min(needs.values(), default=to_us(oldest)))
    with store.write() as commit:
        rejects = expiry.delete_rejects(commit, to_us(oldest))
    return Expired(
        retention=format_duration(retention),
        events=removed["events"],
        exposures=removed["exposures"],
        rejects=rejects,
        kept_for=tuple(sorted(kept_for)),
    )


def _expire(store: Store, stream: Stream, oldest: datetime, cutoff_us: int) -> int:
    removed = 0
    for page in expiry.expired_pages(store, stream, cutoff_us):
        with store.write() as commit:
            # An experiment may have been registered or resumed since the cutoff was worked out.
            if any(need < cutoff_us for need in _needs(commit.connection, stream, oldest).values()):
                return removed
            removed += expiry.delete_page(commit, stream, page)
    expiry.delete_traces(store, stream, cutoff_us)
    return removed


def _needs(connection: sa.Connection, stream: Stream, oldest: datetime) -> dict[str, int]:
    """The experiments that need rows of this stream from before `oldest`, and from when."""
    needs = {}
    for experiment in definitions.experiments(connection):
        end = experiment.window().end
        if (
            experiment.source is None
            and (end is None or end > oldest)
            and _reads(connection, experiment, stream)
        ):
            start_us = _start_us(connection, experiment)
            if start_us is not None and start_us < to_us(oldest):
                needs[experiment.key] = start_us
    return needs


def _reads(connection: sa.Connection, experiment: Experiment, stream: Stream) -> bool:
    if stream.kind == "exposures":
        return stream.name == experiment.key
    return any(
        definitions.metric(connection, measure.metric).stream == stream.name
        for measure in experiment.all_measures
    )


def _start_us(connection: sa.Connection, experiment: Experiment) -> int | None:
    """The earliest time that the experiment's analysis reads, the history before each entry included."""
    if experiment.start is not None:
        first_us = to_us(experiment.start)
    else:
        exposures = streams.find(connection, "exposures", experiment.key)
        listed = blocks.overlapping(connection, exposures.id, None, None) if exposures else []
        if not listed:
            return None
        first_us = min(block.first_us for block in listed)
    return to_us(from_us(first_us) - experiment.lookback) - HISTORY_US
