"""Text ids and the integer keys that rows carry. User 42 and visitor 42 are strangers, with a key each."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

import sqlalchemy as sa

from quantab_platform.domain.batch import select_rows
from quantab_platform.store import bulk
from quantab_platform.store.database import Commit
from quantab_platform.store.tables import links, tombstones, users

# In a link, stands for the erased users of a shared device, so that it never passes for one person's own.
ERASED_USER = 0


class IdKind(IntEnum):
    """The two namespaces of ids, by the number that the tables hold."""

    USER = 0
    ANONYMOUS = 1

    @property
    def field(self) -> str:
        return f"{self.name.lower()}_id"

    @property
    def key_column(self) -> str:
        return f"{self.name.lower()}_key"


class KnownIds(NamedTuple):
    keys: dict[str, int]
    erased: set[str]


def keys_of(connection: sa.Connection, kind: IdKind, ids: Sequence[str]) -> dict[str, int]:
    found = bulk.lookup(connection, users, {"external_id": ids}, ["kind", "user_key"])
    return {ids[position]: key for position, found_kind, key in found if found_kind == kind}


def ids_of(connection: sa.Connection, keys: Sequence[int]) -> dict[int, str]:
    found = bulk.lookup(connection, users, {"user_key": keys}, ["external_id"])
    return {keys[position]: text for position, text in found}


def known(commit: Commit, kind: IdKind, ids: Sequence[str]) -> KnownIds:
    """The keys of the ids that are stored, and which of the others were erased."""
    keys = keys_of(commit.connection, kind, ids)
    unknown = [text for text in ids if text not in keys] if commit.has_tombstones else []
    return KnownIds(keys, erased(commit.connection, commit.salt, kind, unknown))


def erased(connection: sa.Connection, salt: str, kind: IdKind, ids: Sequence[str]) -> set[str]:
    # Release 0.1.0 stored 1001.0 as it came, and a hash cannot be respelled.
    numbers = [text for text in ids if text.isdigit()]
    digests = [_digest(salt, text) for text in (*ids, *(f"{number}.0" for number in numbers))]
    found, asked = bulk.lookup(connection, tombstones, {"digest": digests}, ["kind"]), [*ids, *numbers]
    return {asked[position] for position, found_kind in found if found_kind == kind}


def register(commit: Commit, kind: IdKind, ids: Sequence[str], stored: KnownIds) -> dict[str, int]:
    """The key of every id, with the next keys going to those that are new."""
    new = [text for text in ids if text not in stored.keys]
    keys = range(commit.last_user_key + 1, commit.last_user_key + 1 + len(new))
    bulk.insert(commit.connection, users, {"user_key": keys, "external_id": new}, {"kind": kind})
    commit.last_user_key += len(new)
    return stored.keys | dict(zip(new, keys, strict=True))


def link(connection: sa.Connection, pairs: Iterable[tuple[int | None, int | None]]) -> None:
    """Remember which anonymous keys came with which user keys, so that erasure needs no scan."""
    both = [pair for pair in set(pairs) if None not in pair]
    columns = {"user_key": [user for user, _ in both], "anonymous_key": [anonymous for _, anonymous in both]}
    stored = {position for position, _ in bulk.lookup(connection, links, columns, ["user_key"])}
    bulk.insert(connection, links, select_rows(columns, [row not in stored for row in range(len(both))]))


def linked(connection: sa.Connection, kind: IdKind, keys: Sequence[int]) -> dict[int, list[int]]:
    """For each of these keys, those of the other kind that came on the same rows."""
    found = defaultdict(list)
    other = IdKind(1 - kind).key_column
    for position, key in bulk.lookup(connection, links, {kind.key_column: keys}, [other]):
        found[keys[position]].append(key)
    return found


def forget(commit: Commit, kind: IdKind, ids: Sequence[str]) -> None:
    """Delete these ids, leaving a salted hash of each so that a retry cannot bring them back."""
    connection = commit.connection
    keys = list(keys_of(connection, kind, ids).values())
    if kind is IdKind.USER:
        devices = linked(connection, kind, keys).values()
        link(connection, ((ERASED_USER, device) for used in devices for device in used))
    bulk.delete(connection, users, {"user_key": keys})
    bulk.delete(connection, links, {kind.key_column: keys})
    commit.has_tombstones = True
    before = erased(connection, commit.salt, kind, ids)
    digests = [_digest(commit.salt, text) for text in ids if text not in before]
    bulk.insert(connection, tombstones, {"digest": digests}, {"kind": kind, "erased_us": commit.at_us})


def _digest(salt: str, text: str) -> str:
    return hashlib.sha256(f"{salt}{text}".encode(errors="surrogatepass")).hexdigest()


def erased_since(connection: sa.Connection, since_us: int) -> int:
    count = sa.func.count(tombstones.c.digest.distinct())
    return connection.execute(sa.select(count).where(tombstones.c.erased_us >= since_us)).scalar_one()


def last_erasure_us(connection: sa.Connection) -> int:
    return connection.scalar(sa.select(sa.func.max(tombstones.c.erased_us))) or 0
