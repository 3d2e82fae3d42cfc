"""Every experiment, held in memory by a process that needs them again and again."""

import sqlalchemy as sa

from quantab_platform.domain.experiment import Experiment
from quantab_platform.store.tables import definitions

_LAST_COMMIT = sa.select(sa.func.coalesce(sa.func.max(definitions.c.commit_number), 0))
_later = definitions.alias()
_CHANGED = sa.select(definitions.c.name, definitions.c.body).where(
    definitions.c.kind == "experiment",
    definitions.c.commit_number > sa.bindparam("since"),
    ~sa.exists().where(
        _later.c.kind == definitions.c.kind,
        _later.c.name == definitions.c.name,
        _later.c.version > definitions.c.version,
    ),
)


class ExperimentCache:
    """The `experiments` by key, in order, as of the last refresh. Only those that change are read again."""

    def __init__(self) -> None:
        self.experiments: dict[str, Experiment] = {}
        self._commit_number = 0

    def refresh(self, connection: sa.Connection) -> set[str] | None:
        """Catch up, and name the experiments that changed. None means that no definition of any kind did."""
        last = connection.execute(_LAST_COMMIT).scalar_one()
        if last == self._commit_number:
            return None
        # A store that was restored from a backup has gone back.
        known, since = (self.experiments, self._commit_number) if last > self._commit_number else ({}, 0)
        rows = connection.execute(_CHANGED, {"since": since})
        changed = {name: body and Experiment.from_dict(body) for name, body in rows}
        self.experiments = {key: each for key, each in sorted((known | changed).items()) if each}
        self._commit_number = last
        return set(changed)


def changed_since(connection: sa.Connection, commit_number: int) -> set[tuple[str, str]]:
    """The kind and name of each definition that a later commit changed."""
    query = sa.select(definitions.c.kind, definitions.c.name)
    return {
        (kind, name)
        for kind, name in connection.execute(query.where(definitions.c.commit_number > commit_number))
    }


def metric_bases(connection: sa.Connection) -> set[tuple[str, str]]:
    """Each derived metric with each metric that it has ever been derived from."""
    rows = connection.execute(
        sa.select(definitions.c.name, definitions.c.body).where(definitions.c.kind == "metric")
    )
    return {(name, body["base"]) for name, body in rows if body and body.get("base")}
