"""Stored analyses, which never change, and the thresholds that they have tried."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from quantab_platform.errors import NotFoundError
from quantab_platform.store import bulk
from quantab_platform.store.database import Commit
from quantab_platform.store.tables import analyses, tried_measures
from quantab_platform.store.upkeep.thinning import spread


def insert(
    commit: Commit, experiment: str, kind: str, body: Mapping[str, Any], *, routine: bool = False
) -> int:
    row = {
        "experiment": experiment,
        "kind": kind,
        "created_us": commit.at_us,
        "body": body,
        "routine": routine,
    }
    return int(commit.connection.execute(analyses.insert().returning(analyses.c.id), row).scalar_one())


def delete(commit: Commit, ids: Collection[int]) -> None:
    bulk.delete(commit.connection, analyses, {"id": list(ids)})


def get(connection: sa.Connection, analysis_id: int) -> dict[str, Any]:
    if not 0 < analysis_id <= (connection.scalar(sa.select(sa.func.max(analyses.c.id))) or 0):
        raise NotFoundError(f"There is no analysis {analysis_id}. See `quantab results list`.")
    body = connection.scalar(sa.select(analyses.c.body).where(analyses.c.id == analysis_id))
    if body is None:
        raise NotFoundError(
            f"Analysis {analysis_id} is no longer stored: the monitor's routine analyses are thinned as they "
            "age. See `quantab results list KEY` for those that remain. One from `quantab analyze` is kept."
        )
    return {**body, "id": analysis_id}


def times(connection: sa.Connection, experiment: str, **equal: object) -> list[tuple[int, int]]:
    """The id and time of each of an experiment's analyses whose columns are `equal`, oldest first."""
    query = sa.select(analyses.c.id, analyses.c.created_us).filter_by(experiment=experiment, **equal)
    return sorted((row.id, row.created_us) for row in connection.execute(query))


def over_time(connection: sa.Connection, experiment: str, most: int) -> list[dict[str, Any]]:
    """At most so many analyses of the experiment as it was declared, from its first to its latest."""
    chosen = analyses.c.id.in_(spread(times(connection, experiment, kind="analysis"), most))
    return list(connection.scalars(sa.select(analyses.c.body).where(chosen).order_by(analyses.c.id)))


def listing(
    connection: sa.Connection,
    experiment: str | None = None,
    kind: str | None = None,
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """The stored analyses, newest first."""
    wanted = {"experiment": experiment, "kind": kind}
    query = sa.select(analyses.c.id, analyses.c.body).filter_by(
        **{name: value for name, value in wanted.items() if value}
    )
    return [
        {**body, "id": id_}
        for id_, body in connection.execute(query.order_by(analyses.c.id.desc()).limit(limit))
    ]


def latest_ids(connection: sa.Connection, kind: str) -> dict[str, int]:
    """By experiment."""
    query = sa.select(analyses.c.experiment, sa.func.max(analyses.c.id)).where(analyses.c.kind == kind)
    return dict(connection.execute(query.group_by(analyses.c.experiment)).all())


def first_commit(connection: sa.Connection, experiment: str) -> int | None:
    """The commit that the experiment's first stored analysis read."""
    query = sa.select(analyses.c.body).where(analyses.c.experiment == experiment)
    body = connection.scalar(query.order_by(analyses.c.id).limit(1))
    return int(body["commit"]) if body else None


def tried(connection: sa.Connection, experiment: str, as_of: int | None = None) -> set[str]:
    query = sa.select(tried_measures.c.measure).where(tried_measures.c.experiment == experiment)
    return set(
        connection.scalars(query if as_of is None else query.where(tried_measures.c.commit_number <= as_of))
    )


def note_tried(commit: Commit, experiment: str, measures: Iterable[str]) -> None:
    for measure in set(measures) - tried(commit.connection, experiment):
        row = {"experiment": experiment, "measure": measure, "commit_number": commit.number}
        commit.connection.execute(tried_measures.insert(), row)
