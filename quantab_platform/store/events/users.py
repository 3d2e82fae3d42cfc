"""Text ids and the integer keys that rows carry. User ids and anonymous ids share one table."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from quantab_platform.store import bulk
from quantab_platform.store.database import Commit
from quantab_platform.store.tables import links, tombstones, users


class Known(NamedTuple):
    keys: dict[str, int]
    erased: set[str]


def keys_of(connection: sa.Connection, ids: Sequence[str]) -> dict[str, int]:
    return {
        ids[position]: key
        for position, key in bulk.lookup(connection, users, {"external_id": ids}, ["user_key"])
    }


def ids_of(connection: sa.Connection, keys: Sequence[int]) -> dict[int, str]:
    return {
        keys[position]: text
        for position, text in bulk.lookup(connection, users, {"user_key": keys}, ["external_id"])
    }


def known(commit: Commit, ids: Sequence[str]) -> Known:
    """The keys of the ids that are stored, and which of the others were erased."""
    keys = keys_of(commit.connection, ids)
    unknown = [text for text in ids if text not in keys] if commit.has_tombstones else []
    digests = [_digest(commit.salt, text) for text in unknown]
    found = bulk.lookup(commit.connection, tombstones, {"digest": digests}, ["erased_us"])
    return Known(keys, {unknown[position] for position, _ in found})


def register(commit: Commit, ids: Sequence[str], stored: Known) -> dict[str, int]:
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
    new = {
        name: [key for position, key in enumerate(keys) if position not in stored]
        for name, keys in columns.items()
    }
    bulk.insert(connection, links, new)


def linked(connection: sa.Connection, key: int) -> tuple[list[int], list[int]]:
    """The user keys seen with this key as their anonymous id, and the anonymous keys seen with this user."""
    as_anonymous = bulk.lookup(connection, links, {"anonymous_key": [key]}, ["user_key"])
    as_user = bulk.lookup(connection, links, {"user_key": [key]}, ["anonymous_key"])
    return [user for _, user in as_anonymous], [anonymous for _, anonymous in as_user]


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
