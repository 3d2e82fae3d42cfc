"""The verdicts of A/A checks, which decide whether an experiment's results can be trusted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from quantab_platform.store.database import Commit
from quantab_platform.store.tables import aa_checks


@dataclass(frozen=True)
class AAVerdict:
    """One A/A check's outcome: pass, fail or insufficient-data. `body` is what `aa --json` prints."""

    measure: str
    status: str
    commit_number: int
    checked_us: int
    body: dict[str, Any]


def record(commit: Commit, experiment: str, measure: str, status: str, body: Mapping[str, Any]) -> None:
    """Add a verdict. Of a run of equal ones only the first and newest stay: they give any past status."""
    earlier = sa.select(aa_checks.c.id, aa_checks.c.status).filter_by(experiment=experiment, measure=measure)
    last_two = commit.connection.execute(earlier.order_by(aa_checks.c.id.desc()).limit(2)).all()
    if [each.status for each in last_two] == [status, status]:
        commit.connection.execute(aa_checks.delete().where(aa_checks.c.id == last_two[0].id))
    row = {"experiment": experiment, "measure": measure, "status": status, "body": body}
    commit.connection.execute(
        aa_checks.insert(), {**row, "commit_number": commit.number, "checked_us": commit.at_us}
    )


def latest(connection: sa.Connection, experiment: str, as_of: int | None = None) -> list[AAVerdict]:
    """The newest verdict for each measure."""
    newest = sa.select(sa.func.max(aa_checks.c.id)).where(aa_checks.c.experiment == experiment)
    if as_of is not None:
        newest = newest.where(aa_checks.c.commit_number <= as_of)
    query = sa.select(*(aa_checks.c[name] for name in AAVerdict.__dataclass_fields__))
    found = connection.execute(
        query.where(aa_checks.c.id.in_(newest.group_by(aa_checks.c.measure))).order_by(aa_checks.c.measure)
    )
    return [AAVerdict(*row) for row in found]


def checked_since(connection: sa.Connection, commit_number: int) -> set[str]:
    """The experiments with a verdict from a later commit."""
    query = sa.select(aa_checks.c.experiment).where(aa_checks.c.commit_number > commit_number)
    return set(connection.scalars(query))
