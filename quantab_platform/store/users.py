"""Text ids and the integer keys that rows carry. User ids and anonymous ids share one table."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from quantab_platform.store import bulk
from quantab_platform.store.database import Commit
from quantab_platform.store.tables import counter, links, tombstones, users

_COUNTER = sa.select(counter.c.last_user_key, counter.c.salt, counter.c.has_tombstones)
_ADVANCE = counter.update().values(last_user_key=sa.bindparam("key"))


class Known(NamedTuple):
    keys: dict[str, int]
    erased: set[str]
    last_key: int


def last_key(connection: sa.Connection) -> int:
    return int(connection.execute(_COUNTER).one().last_user_key)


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


def known(connection: sa.Connection, ids: Sequence[str]) -> Known:
    """The keys of the ids that are stored, and which of the others were erased."""
    last, salt, has_tombstones = connection.execute(_COUNTER).one()
    keys = keys_of(connection, ids)
    unknown = [text for text in ids if text not in keys] if has_tombstones else []
    found = bulk.lookup(
        connection, tombstones, {"digest": [_digest(salt, text) for text in unknown]}, ["erased_us"]
    )
    return Known(keys, {unknown[position] for position, _ in found}, last)


def register(connection: sa.Connection, ids: Sequence[str], stored: Known) -> dict[str, int]:
    """The key of every id, with the next keys going to those that are new."""
    new = [text for text in ids if text not in stored.keys]
    if not new:
        return stored.keys
    keys = range(stored.last_key + 1, stored.last_key + 1 + len(new))
    bulk.insert(connection, users, {"user_key": keys, "external_id": new})
    connection.execute(_ADVANCE, {"key": keys[-1]})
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
    stored = known(connection, ids)
    keys = list(stored.keys.values())
    bulk.delete(connection, users, {"user_key": keys})
    bulk.delete(connection, links, {"user_key": keys})
    bulk.delete(connection, links, {"anonymous_key": keys})
    salt = connection.execute(
        counter.update().values(has_tombstones=True).returning(counter.c.salt)
    ).scalar_one()
    digests = [_digest(salt, text) for text in ids if text not in stored.erased]
    bulk.insert(connection, tombstones, {"digest": digests}, {"erased_us": commit.at_us})


def _digest(salt: str, text: str) -> str:
    return hashlib.sha256(f"{salt}{text}".encode(errors="surrogatepass")).hexdigest()


def erased_since(connection: sa.Connection, since_us: int) -> int:
    return connection.execute(
        sa.select(sa.func.count()).where(tombstones.c.erased_us >= since_us)
    ).scalar_one()
