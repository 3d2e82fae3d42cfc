"""What is reaching the store: each feed with its age, and the rows that were rejected with their reasons."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import Connection

from quantab_platform.analysis.health import is_stale
from quantab_platform.domain.codec import Document
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.times import from_us, to_us
from quantab_platform.store import definitions
from quantab_platform.store.blocks import blocks
from quantab_platform.store.events import rejects
from quantab_platform.store.events.rejects import Tally
from quantab_platform.store.events.streams import Stream
from quantab_platform.store.imports import imports

# A write key is public, so a little of what it brings is always junk.
SERIOUS_SHARE = 0.01
# Rejects are news for this long, or until other rows arrive if that is later. A file is loaded only once.
NEWS_FROM_REQUESTS, NEWS_FROM_FILES = timedelta(hours=1), timedelta(days=1)
_LISTED_FOR = timedelta(days=7)
_REASONS_LISTED = 3
_QUOTED_CELL = re.compile(r"'.*'")


@dataclass(frozen=True, kw_only=True)
class Feed(Document):
    """One metric's events or one experiment's exposures. It is `quiet` if a running experiment misses it."""

    kind: str
    name: str
    rows: int
    newest: datetime | None
    quiet: bool


@dataclass(frozen=True, kw_only=True)
class Reason(Document):
    """The rows that were rejected for one fault, with the newest as the `example`."""

    example: str
    rows: int


@dataclass(frozen=True, kw_only=True)
class Rejected(Document):
    """The recent rejects of one file or sender, with their commonest `reasons`.

    They are `serious` while they are news, and more than a trickle beside the rows that were stored.
    """

    source: str
    import_id: int | None
    rows: int
    newest: datetime
    reasons: list[Reason]
    serious: bool


def feeds(
    connection: Connection, streams: Sequence[Stream], running: Sequence[Experiment], now: datetime
) -> list[Feed]:
    """The streams, after those that a running experiment reads and that have never had a row."""
    by_metric = defaultdict(list)
    for experiment in running:
        for name in experiment.metric_names if experiment.source is None else ():
            by_metric[name].append(experiment)
    readers: dict[str, list[Experiment]] = defaultdict(list)
    for name, experiments in by_metric.items():
        readers[definitions.metric(connection, name).stream] += experiments
    found = []
    for stream in streams:
        waiting = readers.pop(stream.name, []) if stream.kind == "events" else []
        quiet = any(stream.newest is None or is_stale(each, stream.newest, now) for each in waiting)
        found.append(
            Feed(kind=stream.kind, name=stream.name, rows=stream.rows, newest=stream.newest, quiet=quiet)
        )
    return [Feed(kind="events", name=name, rows=0, newest=None, quiet=True) for name in readers] + found


def rejected(connection: Connection, streams: Sequence[Stream], now: datetime) -> list[Rejected]:
    """By source, newest first: those of the last week, and any after which nothing was stored."""
    stored_us = max((stream.received_us for stream in streams if stream.rows), default=0)
    by_source = defaultdict(list)
    for tally in rejects.tallies(connection, min(to_us(now - _LISTED_FOR), stored_us)):
        by_source[tally.source, tally.import_id].append(tally)
    return [_of_source(connection, tallies, stored_us, now) for tallies in by_source.values()]


def _of_source(connection: Connection, tallies: Sequence[Tally], stored_us: int, now: datetime) -> Rejected:
    newest = tallies[0]
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for tally in tallies:
        counts[examples.setdefault(_QUOTED_CELL.sub("", tally.reason), tally.reason)] += tally.rows
    rows, is_file = counts.total(), newest.import_id is not None
    is_recent = now - from_us(newest.last_us) < (NEWS_FROM_FILES if is_file else NEWS_FROM_REQUESTS)
    if not (is_recent or newest.last_us > stored_us):
        serious = False
    elif newest.import_id is not None:
        rows = rejects.count(connection, newest.import_id)
        serious = rows >= SERIOUS_SHARE * imports.get(connection, newest.import_id).position
    else:
        lately = [
            each for each in tallies if from_us(each.last_us) > from_us(newest.last_us) - NEWS_FROM_REQUESTS
        ]
        stored = blocks.rows_since(connection, min(each.first_us for each in lately))
        serious = sum(each.rows for each in lately) >= SERIOUS_SHARE * stored
    return Rejected(
        source=newest.source,
        import_id=newest.import_id,
        rows=rows,
        newest=from_us(newest.last_us),
        reasons=[Reason(example=text, rows=count) for text, count in counts.most_common(_REASONS_LISTED)],
        serious=serious,
    )
