"""Looks at an experiment's guardrails: the latest in full, and a bounded history of their results."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, update

from quantab_platform.domain.times import from_us, to_us
from quantab_platform.store.tables import latest_looks, looks
from quantab_platform.store.upkeep.thinning import spread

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


def latest_marks(connection: Connection) -> dict[str, tuple[int, int]]:
    """By experiment, what tells its latest look from any other: its time and its commit."""
    query = select(latest_looks.c.experiment, latest_looks.c.at_us, latest_looks.c.commit_number)
    return {key: (at_us, commit) for key, at_us, commit in connection.execute(query)}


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
    if connection.execute(select(func.count()).where(_ordinary(key))).scalar_one() > LOOKS_KEPT:
        thin(connection, key, LOOKS_KEPT // 2 + 1)


def thin(connection: Connection, key: str, most: int) -> None:
    """Keep at most so many of the looks that changed no state."""
    rows = connection.execute(select(looks.c.id, looks.c.at_us).where(_ordinary(key)).order_by(looks.c.id))
    kept = spread([(row.id, row.at_us) for row in rows], most)
    connection.execute(delete(looks).where(_ordinary(key), looks.c.id.not_in(kept)))


def _ordinary(key: str) -> ColumnElement[bool]:
    return (looks.c.experiment == key) & ~looks.c.changed
