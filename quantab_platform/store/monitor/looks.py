"""Looks at an experiment's guardrails: the latest in full, and a bounded history of their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, delete, func, insert, select, update

from quantab_platform.domain.times import from_us, to_us
from quantab_platform.store.tables import latest_looks, looks

# More points than a chart can show. Looks that changed a state are kept besides.
LOOKS_KEPT = 500


@dataclass(frozen=True)
class Look:
    at: datetime
    results: list[dict[str, Any]]


@dataclass(frozen=True)
class LatestLook:
    at: datetime
    commit_number: int
    analysis: dict[str, Any]


def latest(connection: Connection, key: str) -> LatestLook | None:
    row = connection.execute(select(latest_looks).where(latest_looks.c.experiment == key)).first()
    return None if row is None else LatestLook(from_us(row.at_us), row.commit_number, row.body)


def latest_commit(connection: Connection, key: str) -> int:
    return (
        connection.scalar(select(latest_looks.c.commit_number).where(latest_looks.c.experiment == key)) or 0
    )


def save_latest(connection: Connection, key: str, look: LatestLook) -> None:
    values = {"at_us": to_us(look.at), "commit_number": look.commit_number, "body": look.analysis}
    if not connection.execute(update(latest_looks).where(latest_looks.c.experiment == key), values).rowcount:
        connection.execute(insert(latest_looks), values | {"experiment": key})


def history(connection: Connection, key: str) -> list[Look]:
    """Oldest first."""
    query = select(looks.c.at_us, looks.c.results).where(looks.c.experiment == key).order_by(looks.c.id)
    return [Look(from_us(at_us), results) for at_us, results in connection.execute(query)]


def append(connection: Connection, key: str, look: Look, *, changed: bool) -> None:
    values = {"experiment": key, "at_us": to_us(look.at), "changed": changed, "results": look.results}
    connection.execute(insert(looks), values)
    ordinary = (looks.c.experiment == key) & ~looks.c.changed
    if connection.execute(select(func.count()).where(ordinary)).scalar_one() > LOOKS_KEPT:
        rows = connection.execute(select(looks.c.id, looks.c.at_us).where(ordinary).order_by(looks.c.id))
        kept = _spread([(row.id, row.at_us) for row in rows], LOOKS_KEPT // 2)
        connection.execute(delete(looks).where(ordinary, looks.c.id.not_in(kept)))


def _spread(rows: Sequence[tuple[int, int]], slots: int) -> set[int]:
    """The first look, and the last of each equal slice of time.

    Dropping every second look instead would thin the early days again and again, until none was left.
    """
    times = [at_us for _, at_us in rows]
    first, span = min(times), max(times) - min(times) + 1
    last_in_slot = {(at_us - first) * slots // span: look_id for look_id, at_us in rows}
    return {rows[0][0], *last_in_slot.values()}
