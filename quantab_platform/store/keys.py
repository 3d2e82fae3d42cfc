"""Keys, and the distinct names that each has sent."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import Connection, func, insert, select, update

from quantab_platform.domain.key import Key
from quantab_platform.domain.times import from_us, to_us
from quantab_platform.store.tables import definitions, key_names, keys

# Rows of both tables are only ever added, and a key is revoked once, so the sum rises with every change.
_EDITION = select(
    select(func.count() + func.count(keys.c.revoked_us)).scalar_subquery()
    + select(func.count()).select_from(definitions).scalar_subquery()
)


class StoredKey(NamedTuple):
    """A key with its row and the hash of its secret."""

    id: int
    digest: str
    key: Key


def add(connection: Connection, key: Key, digest: str) -> None:
    connection.execute(
        insert(keys).values(
            name=key.name,
            digest=digest,
            prefix=key.prefix,
            scope=key.scope,
            origins=list(key.origins),
            metrics=list(key.metrics),
            rate=key.rate,
            created_us=to_us(key.created_at),
        )
    )


def load(connection: Connection, *, revoked: bool = False) -> list[StoredKey]:
    """The keys in force, oldest first; with `revoked`, the others too."""
    query = select(keys).order_by(keys.c.id)
    if not revoked:
        query = query.where(keys.c.revoked_us.is_(None))
    return [
        StoredKey(
            row.id,
            row.digest,
            Key(
                name=row.name,
                scope=row.scope,
                prefix=row.prefix,
                origins=tuple(row.origins),
                metrics=tuple(row.metrics),
                rate=row.rate,
                created_at=from_us(row.created_us),
                revoked_at=None if row.revoked_us is None else from_us(row.revoked_us),
            ),
        )
        for row in connection.execute(query)
    ]


def revoke(connection: Connection, key_id: int, at: datetime) -> None:
    connection.execute(update(keys).where(keys.c.id == key_id).values(revoked_us=to_us(at)))


def edition(connection: Connection) -> int:
    """A number that changes whenever a key or a definition does."""
    return int(connection.execute(_EDITION).scalar_one())


def count_names(connection: Connection, key_id: int, field: str) -> int:
    query = select(func.count()).where(key_names.c.key_id == key_id, key_names.c.field == field)
    return connection.execute(query).scalar_one()


def names(connection: Connection, key_id: int, field: str) -> set[int]:
    query = select(key_names.c.digest).where(key_names.c.key_id == key_id, key_names.c.field == field)
    return set(connection.scalars(query))


def add_names(connection: Connection, key_id: int, field: str, digests: Iterable[int]) -> None:
    rows = [{"key_id": key_id, "field": field, "digest": digest} for digest in digests]
    if rows:
        connection.execute(insert(key_names), rows)
