"""Rows that could not be read, with where they came from and why."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from quantab_platform.domain.batch import Reject
from quantab_platform.domain.codec import Document
from quantab_platform.domain.times import HOUR_US, from_us
from quantab_platform.store import bulk
from quantab_platform.store.database import Commit
from quantab_platform.store.events import users
from quantab_platform.store.events.users import IdKind
from quantab_platform.store.tables import rejects

# A write key is public, so only the newest rejects from requests are kept. Those from files all stay.
KEPT_FROM_REQUESTS = 10_000
TEXT_LIMIT = 2_000
ERASED = "(erased)"
# A reject's content is JSON, unless it was cut short.
_ANONYMOUS_ID = re.compile(r'"anonymous_id": ("(\\.|[^"\\])*"?|[^,}]*)')
_TEXTS = ("source", "reason", "content", "user_id", "anonymous_id")


@dataclass(frozen=True)
class StoredReject(Document):
    """A rejected row as the store keeps it."""

    json_names = dict.fromkeys(("user_id", "anonymous_id", "received_us")) | {"import_id": "import"}
    json_extras = ("received",)

    id: int
    import_id: int | None
    source: str
    line: int
    reason: str
    content: str
    user_id: str | None
    anonymous_id: str | None
    received_us: int

    @property
    def received(self) -> datetime:
        return from_us(self.received_us)


class Tally(NamedTuple):
    """The `rows` that one source had rejected for one reason within an hour."""

    source: str
    import_id: int | None
    reason: str
    rows: int
    first_us: int
    last_us: int


def storable(text: str) -> str:
    """Text that both databases accept: bounded, with NUL and lone surrogates written as escapes."""
    return text[:TEXT_LIMIT].replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def add(commit: Commit, found: Sequence[Reject], import_id: int | None = None) -> None:
    """Keep rejects, except an erased user's, and those that an earlier run of this import kept."""
    if not found:
        return
    connection = commit.connection
    new = _without_erased(commit, found)
    shared = {"received_us": commit.at_us}
    if import_id is not None:
        shared["import_id"] = import_id
        lines = list({reject.line for reject in new})
        kept = bulk.lookup(
            connection, rejects, {"import_id": [import_id] * len(lines), "line": lines}, ["line", "reason"]
        )
        seen = {(line, reason) for _, line, reason in kept}
        new = [reject for reject in new if (reject.line, storable(reject.reason)) not in seen]
    texts = {name: [(text := getattr(reject, name)) and storable(text) for reject in new] for name in _TEXTS}
    bulk.insert(connection, rejects, {"line": [reject.line for reject in new], **texts}, shared)
    if import_id is None:
        from_requests = rejects.c.import_id.is_(None)
        newest = sa.select(sa.func.max(rejects.c.id)).where(from_requests)
        cutoff = (connection.scalar(newest) or 0) - KEPT_FROM_REQUESTS
        connection.execute(rejects.delete().where(from_requests, rejects.c.id <= cutoff))


def _without_erased(commit: Commit, found: Sequence[Reject]) -> list[Reject]:
    """The rejects less those of erased owners, and less an erased anonymous id that is beside a user id."""
    erased = {}
    for kind in IdKind:
        ids = {storable(text) for reject in found if (text := getattr(reject, kind.field))}
        erased[kind] = users.known(commit, kind, list(ids)).erased
    kept = []
    for reject in found:
        if reject.user_id in erased[IdKind.USER]:
            continue
        if reject.anonymous_id is None or reject.anonymous_id not in erased[IdKind.ANONYMOUS]:
            kept.append(reject)
        elif reject.user_id:
            kept.append(replace(reject, anonymous_id=None, content=without_anonymous_id(reject.content)))
    return kept


def without_anonymous_id(content: str) -> str:
    return _ANONYMOUS_ID.sub(f'"anonymous_id": "{ERASED}"', content)


def listing(
    connection: sa.Connection, import_id: int | None = None, limit: int | None = None
) -> list[StoredReject]:
    """One import's rejects by line, or all rejects with the newest first."""
    query = rejects.select().limit(limit)
    if import_id is None:
        query = query.order_by(rejects.c.id.desc())
    else:
        query = query.where(rejects.c.import_id == import_id).order_by(rejects.c.line, rejects.c.id)
    return [StoredReject(*row) for row in connection.execute(query)]


def tallies(connection: sa.Connection, since_us: int) -> list[Tally]:
    """Newest first, and of no more rejects than requests may leave, since a file may leave millions."""
    columns = (rejects.c.id, rejects.c.source, rejects.c.import_id, rejects.c.reason, rejects.c.received_us)
    hour = (rejects.c.received_us // HOUR_US).label("hour")
    newest = sa.select(*columns, hour).order_by(rejects.c.id.desc()).limit(KEPT_FROM_REQUESTS).subquery().c
    group = (newest.source, newest.import_id, newest.reason)
    query = (
        sa.select(*group, sa.func.count(), sa.func.min(newest.received_us), sa.func.max(newest.received_us))
        .where(newest.received_us >= since_us)
        .group_by(*group, newest.hour)
        .order_by(sa.func.max(newest.id).desc())
    )
    return [Tally(*row) for row in connection.execute(query)]


def count(connection: sa.Connection, import_id: int | None = None) -> int:
    of_import = sa.true() if import_id is None else rejects.c.import_id == import_id
    return connection.execute(sa.select(sa.func.count(rejects.c.id)).where(of_import)).scalar_one()


def discard(connection: sa.Connection, import_id: int) -> None:
    connection.execute(rejects.delete().where(rejects.c.import_id == import_id))
