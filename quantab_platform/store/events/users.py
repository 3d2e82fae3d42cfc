"""Text ids and the integer keys that rows carry. User ids and anonymous ids share one table."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import sqlalchemy as sa

from quantab_platform.domain.batch import select_rows
from quantab_platform.store import bulk
from quantab_platform.store.database import Commit
from quantab_platform.store.tables import links, tombstones, users


class KnownIds(NamedTuple):
    keys: dict[str, int]
    erased: set[str]


def keys_of(connection: sa.Connection, ids: Sequence[str]) -> dict[str, int]:
    found = bulk.lookup(connection, users, {"external_id": ids}, ["user_key"])
    return {ids[position]: key for position, key in found}


def ids_of(connection: sa.Connection, keys: Sequence[int]) -> dict[int, str]:
    found = bulk.lookup(connection, users, {"user_key": keys}, ["external_id"])
    return {keys[position]: text for position, text in found}


def known(commit: Commit, ids: Sequence[str]) -> KnownIds:
    """The keys of the ids that are stored, and which of the others were erased."""
    keys = keys_of(commit.connection, ids)
    unknown = [text for text in ids if text not in keys] if commit.has_tombstones else []
    digests = [_digest(commit.salt, text) for text in unknown]
    found = bulk.lookup(commit.connection, tombstones, {"digest": digests}, ["erased_us"])
    return KnownIds(keys, {unknown[position] for position, _ in found})


def register(commit: Commit, ids: Sequence[str], stored: KnownIds) -> dict[str, int]:
    """The key of every id, with the next keys going to those that are new."""
    new = [text for text in ids if text not in stored.keys]
    keys = range(commit.last_user_key + 1, commit.last_user_key + 1 + len(new))
    bulk.insert(commit.connection, users, {"user_key": keys, "external_id": new})
    commit.last_user_key += len(new)
    return stored.keys | dict(zip(new, keys, strict=True))


def link(connection: sa.Connection, pairs: Iterable[tuple[int | None, int | None]]) -> None:
    """Remember which anonymous keys came with which user keys, so that erasure needs no scan."""
    both = [pair for pair in set(pairs) if all(pair)]
    columns = {"user_key": [user for user, _ in both], "anonymous_key": [anonymous for _, anonymous in both]}
    stored = {position for position, _ in bulk.lookup(connection, links, columns, ["user_key"])}
    bulk.insert(connection, links, select_rows(columns, [row not in stored for row in range(len(both))]))


def linked(connection: sa.Connection, key: int, *, to: Literal["user_key", "anonymous_key"]) -> list[int]:
    """The user keys that came with this anonymous key, or the anonymous keys that came with this user's."""
    own = "anonymous_key" if to == "user_key" else "user_key"
    return [other for _, other in bulk.lookup(connection, links, {own: [key]}, [to])]


def forget(commit: Commit, ids: Sequence[str]) -> None:
    """Delete these ids, leaving a salted hash of each so that a retry cannot bring them back."""
    connection = commit.connection
    stored = known(commit, ids)
    keys = list(stored.keys.values())
    bulk.delete(connection, users, {"user_key": keys})
    bulk.delete(connection, links, {"user_key": keys})
    bulk.delete(connection, links, {"anonymous_key": keys})
    commit.has_tombstones = True
    digests = [_digest(commit.salt, text) for text in ids if text not in stored.erased]
    bulk.insert(connection, tombstones, {"digest": digests}, {"erased_us": commit.at_us})


def _digest(salt: str, text: str) -> str:
    return hashlib.sha256(f"{salt}{text}".encode(errors="surrogatepass")).hexdigest()


def erased_since(connection: sa.Connection, since_us: int) -> int:
    return connection.execute(
        sa.select(sa.func.count()).where(tombstones.c.erased_us >= since_us)
    ).scalar_one()
