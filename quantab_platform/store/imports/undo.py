"""Taking an import back, so that the store is as if its file had never been loaded."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from quantab_platform.domain.codec import Document
from quantab_platform.errors import ConflictError
from quantab_platform.store import bulk
from quantab_platform.store.blocks import blocks
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.events import rejects, rows, streams
from quantab_platform.store.events.rows import KEY, Record
from quantab_platform.store.events.streams import Stream
from quantab_platform.store.imports import claims, imports
from quantab_platform.store.tables import RECORDS, history


@dataclass(frozen=True)
class Undone(Document):
    """The rows that an undo removed, `restored` to an earlier revision, or `kept` for another source."""

    import_id: int
    removed: int
    restored: int
    kept: int


def undo(store: Store, import_id: int, advance: Callable[[int], object] = lambda rows: None) -> Undone:
    """Undo in short commits, telling `advance` the rows so far. After a kill, calling again completes it."""
    with store.write() as commit:
        record = imports.get(commit.connection, import_id)
        if record.state == "undone":
            raise ConflictError(
                f"Import {import_id} of {record.source} is undone already. Load the file to bring it back."
            )
        imports.set_state(commit, import_id, "undoing")
        ids = imports.stream_ids(commit.connection, import_id)
        touched = [stream for stream in streams.listing(commit.connection) if stream.id in ids]
    others = claims.RowClaims(import_id)
    totals: Counter[str] = Counter()
    for stream in touched:
        for page in rows.keyed_pages(store.read, stream, RECORDS[stream.kind].c.import_id == import_id):
            with store.write() as commit:
                totals.update(_undo_page(commit, stream, page, others))
                imports.set_state(commit, import_id, "undoing")
            advance(totals["removed"] + totals["kept"])
    with store.write() as commit:
        for stream in touched:
            _hand_over_history(commit, stream, import_id, others)
        claims.discard(commit.connection, import_id)
        rejects.discard(commit.connection, import_id)
        imports.set_state(commit, import_id, "undone")
    return Undone(import_id, totals["removed"], totals["restored"], totals["kept"])


def _undo_page(
    commit: Commit, stream: Stream, page: list[Record], others: claims.RowClaims
) -> dict[str, int]:
    connection, table = commit.connection, RECORDS[stream.kind]
    standing = rows.still_standing(connection, stream.kind, page)
    kept = _handed_over(connection, standing, others)
    bulk.delete(connection, table, rows.by_column(kept, KEY))
    bulk.insert(connection, table, rows.by_column(kept, rows.fields(table)))

    stays = {record.serial for record in kept}
    removed = [record for record in standing if record.serial not in stays]
    restored = [record._replace(commit_number=commit.number) for record in _runners_up(connection, removed)]
    rows.remember(commit, removed)
    rows.remove(connection, stream.kind, removed)
    bulk.insert(connection, table, rows.by_column(restored, rows.fields(table)))
    blocks.revive(connection, stream.id, rows.to_columns(stream.kind, restored))
    oldest_us = min((record.time_us for record in (*standing, *restored)), default=None)
    streams.shrank(commit, stream.id, len(removed) - len(restored), oldest_us)
    return {"removed": len(removed), "restored": len(restored), "kept": len(kept)}


def _handed_over(
    connection: sa.Connection, records: Sequence[Record], others: claims.RowClaims
) -> list[Record]:
    """The rows that others also brought, now held by the first of them and claimed by the rest."""
    kept, still_claimed = [], defaultdict(list)
    for record, claimants in zip(records, others.claimants(connection, records), strict=True):
        if claimants:
            kept.append(record._replace(import_id=claimants[0]))
            for claimant in claimants[1:]:
                still_claimed[claimant].append((claimants[0], record.serial))
    for claimant, claimed in still_claimed.items():
        claims.add(connection, claimant, claimed)
    return kept


def _runners_up(connection: sa.Connection, removed: Sequence[Record]) -> list[Record]:
    """For each identity, the latest revision in the history whose source still stands."""
    undone = imports.undone_ids(connection)
    earlier = [record for _, record in rows.matching(connection, history, rows.by_column(removed, KEY))]
    ranked = sorted(earlier, key=lambda record: (record.rank, record.serial))
    return list({record.key: record for record in ranked if record.import_id not in undone}.values())


def _hand_over_history(commit: Commit, stream: Stream, import_id: int, others: claims.RowClaims) -> None:
    """Give the replaced rows that someone else also brought to them, so that they can still come back."""
    pages = list(rows.pages(commit.connection, history, stream.id, history.c.import_id == import_id))
    for page in pages:
        kept = _handed_over(commit.connection, page, others)
        rows.remember(commit, [record._replace(commit_number=commit.number) for record in kept])
