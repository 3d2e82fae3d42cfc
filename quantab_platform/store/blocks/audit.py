"""Comparing a stream's column blocks with its rows, and rebuilding them."""

import struct
import zlib
from collections.abc import Iterable

import numpy as np
import sqlalchemy as sa

from quantab_platform.store.blocks import blocks
from quantab_platform.store.blocks.encoding import Columns
from quantab_platform.store.database import Commit
from quantab_platform.store.events import rows, streams
from quantab_platform.store.events.streams import Stream
from quantab_platform.store.tables import RECORDS

# An odd constant near 2^64 / φ: multiplying by it spreads every bit of a field over the digest.
_MIX = np.uint64(0x9E3779B97F4A7C15)


def compare(connection: sa.Connection, stream: Stream) -> tuple[int, str | None]:
    """The number of rows, and how the blocks differ from them, if they do."""
    count, digest = _digest(_from_rows(connection, stream))
    try:
        block_count, block_digest = _digest(blocks.scan(connection, stream.id))
    except (ValueError, IndexError, TypeError, struct.error):
        return count, "a block cannot be read"
    if block_count != count:
        return count, f"the blocks hold {block_count:,} rows"
    if block_digest != digest:
        return count, "the blocks hold other values"
    return count, None if stream.rows == count else f"the stream's total says {stream.rows:,}"


def rebuild(commit: Commit, stream: Stream) -> None:
    connection = commit.connection
    blocks.drop(connection, stream.id)
    count = 0
    for part in _from_rows(connection, stream):
        blocks.append(connection, stream.id, part)
        count += len(part)
    streams.shrank(commit, stream.id, stream.rows - count)


def file_damage(connection: sa.Connection) -> list[str]:
    """What SQLite finds wrong with its own file. PostgreSQL has no such check built in."""
    if connection.dialect.name != "sqlite":
        return []
    return [found for found in connection.exec_driver_sql("PRAGMA quick_check(5)").scalars() if found != "ok"]


def _from_rows(connection: sa.Connection, stream: Stream) -> Iterable[Columns]:
    return (
        rows.to_columns(stream.kind, page) for page in rows.pages(connection, RECORDS[stream.kind], stream.id)
    )


def _digest(parts: Iterable[Columns]) -> tuple[int, int]:
    """A count and a sum of row hashes, neither of which depends on order."""
    count = total = 0
    for part in parts:
        labels = np.zeros(len(part), np.int64)
        for name, column in part.labels.items():
            hashes = [0 if text is None else zlib.crc32(f"{name}={text}".encode()) for text in column.names]
            labels += np.array(hashes, np.int64).take(column.codes)
        mixed = np.zeros(len(part), np.uint64)
        # Adding 0.0 turns -0.0 into 0.0, which the databases and the blocks do not tell apart.
        for field in (part.serials, part.users, part.anonymous, part.times, part.amounts + 0.0, labels):
            mixed = (mixed ^ field.view(np.uint64)) * _MIX
            mixed ^= mixed >> np.uint64(32)
        count, total = count + len(part), (total + int(mixed.sum())) % 2**64
    return count, total
