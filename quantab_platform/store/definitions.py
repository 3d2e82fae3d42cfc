"""Definitions of every kind. A change appends a version, so any earlier commit can be read back."""

import getpass
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from sqlalchemy import ColumnElement, Connection, func, select

from quantab_platform.domain.codec import Document
from quantab_platform.domain.destination import Destination
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import KNOWN_UNITS, Metric
from quantab_platform.domain.settings import Settings
from quantab_platform.domain.source import Source
from quantab_platform.domain.text import MAX_TEXT_LENGTH, printable, suggestion
from quantab_platform.domain.times import from_us, to_us
from quantab_platform.errors import NotFoundError
from quantab_platform.store.tables import definitions

if TYPE_CHECKING:
    from quantab_platform.store.database import Commit

Definition = Experiment | Metric | Destination | Source | Settings
DefinitionKind = Literal["experiment", "metric", "destination", "source", "settings"]

_CLASSES: dict[DefinitionKind, type[Definition]] = {
    "experiment": Experiment,
    "metric": Metric,
    "destination": Destination,
    "source": Source,
    "settings": Settings,
}
_KINDS = {cls: kind for kind, cls in _CLASSES.items()}
SETTINGS_NAME = "store"
_author: ContextVar[str | None] = ContextVar("author", default=None)


@dataclass(frozen=True, kw_only=True)
class Version(Document):
    """One state of a definition. `definition` is None where it was removed.

    `author` is None for a change that release 0.1.0 stored.
    """

    number: int
    commit_number: int
    changed_at: datetime
    note: str | None
    author: str | None
    definition: Definition | None

    json_names: ClassVar = {"number": "version", "commit_number": "commit"}


@contextmanager
def acting_as(author: str) -> Iterator[None]:
    """Record `author` with every change that this thread or task makes in the block."""
    token = _author.set(author)
    try:
        yield
    finally:
        _author.reset(token)


def _present_author() -> str:
    if named := _author.get() or os.environ.get("QUANTAB_AUTHOR"):
        return named
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container may run as a user that has no name.
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


def identify(definition: Definition) -> tuple[DefinitionKind, str]:
    if isinstance(definition, Settings):
        return "settings", SETTINGS_NAME
    return _KINDS[type(definition)], definition.key if isinstance(definition, Experiment) else definition.name


def save(commit: "Commit", definition: Definition, note: str | None = None) -> int:
    """Append a version, and return its number. Whether the change is allowed is for the catalog to say."""
    body = definition.to_stored() if isinstance(definition, Destination | Source) else definition.to_dict()
    return _append(commit, *identify(definition), body, note)


def remove(commit: "Commit", definition: Definition, note: str | None = None) -> int:
    return _append(commit, *identify(definition), None, note)


def _append(
    commit: "Commit", kind: DefinitionKind, name: str, body: dict[str, Any] | None, note: str | None
) -> int:
    number = version(commit.connection, kind, name) + 1
    row = {"kind": kind, "name": name, "version": number, "body": body, "note": note}
    row["author"] = printable(_present_author())[:MAX_TEXT_LENGTH]
    commit.connection.execute(
        definitions.insert(), {**row, "commit_number": commit.number, "changed_us": to_us(commit.at)}
    )
    return number


def _matching(kind: DefinitionKind, name: str | None, as_of: int | None) -> list[ColumnElement[bool]]:
    conditions = [definitions.c.kind == kind]
    if name is not None:
        # No stored name holds an unprintable character, and a NUL would make PostgreSQL's driver fail.
        conditions.append(definitions.c.name == printable(name))
    if as_of is not None:
        conditions.append(definitions.c.commit_number <= as_of)
    return conditions


def version(connection: Connection, kind: DefinitionKind, name: str, as_of: int | None = None) -> int:
    """The number of the latest version, or 0 when there is none."""
    newest = select(func.max(definitions.c.version)).where(*_matching(kind, name, as_of))
    return connection.scalar(newest) or 0


def last_commit_of(connection: Connection, kind: DefinitionKind) -> int:
    """The last commit that changed any definition of this kind, or 0."""
    newest = select(func.max(definitions.c.commit_number)).where(definitions.c.kind == kind)
    return connection.scalar(newest) or 0


def last_commit_before(connection: Connection, moment: datetime) -> int:
    """The last commit that changed any definition before this time, or 0."""
    earlier = definitions.c.changed_us < to_us(moment)
    return connection.scalar(select(func.max(definitions.c.commit_number)).where(earlier)) or 0


def last_change(connection: Connection) -> datetime | None:
    changed_us = connection.scalar(select(func.max(definitions.c.changed_us)))
    return None if changed_us is None else from_us(changed_us)


def history(
    connection: Connection, kind: DefinitionKind, name: str, as_of: int | None = None
) -> list[Version]:
    """Every version, oldest first."""
    query = select(definitions).where(*_matching(kind, name, as_of)).order_by(definitions.c.version)
    return [
        Version(
            number=row.version,
            commit_number=row.commit_number,
            changed_at=from_us(row.changed_us),
            note=row.note,
            author=row.author,
            definition=row.body and _CLASSES[kind].from_dict(row.body),
        )
        for row in connection.execute(query)
    ]


def _current(connection: Connection, kind: DefinitionKind, as_of: int | None = None) -> dict[str, Any]:
    newest = (
        select(definitions.c.name, func.max(definitions.c.version).label("version"))
        .where(*_matching(kind, None, as_of))
        .group_by(definitions.c.name)
        .subquery()
    )
    query = (
        select(definitions.c.name, definitions.c.body)
        .join(newest, (definitions.c.name == newest.c.name) & (definitions.c.version == newest.c.version))
        .where(definitions.c.kind == kind)
    )
    rows = sorted(connection.execute(query), key=lambda row: row.name)
    return {row.name: _CLASSES[kind].from_dict(row.body) for row in rows if row.body}


def find(connection: Connection, kind: DefinitionKind, name: str, as_of: int | None = None) -> Any:
    """The definition as it was saved, or None. `as_of` is a commit number."""
    query = select(definitions.c.body).where(*_matching(kind, name, as_of))
    body = connection.scalar(query.order_by(definitions.c.version.desc()).limit(1))
    return body and _CLASSES[kind].from_dict(body)


def _require(connection: Connection, kind: DefinitionKind, name: str, as_of: int | None, advice: str) -> Any:
    found = find(connection, kind, name, as_of)
    if found is None:
        close = suggestion(name, _current(connection, kind, as_of))
        raise NotFoundError(f"There is no {kind} {name!r}.{close} {advice}")
    return found


def experiment(connection: Connection, key: str, as_of: int | None = None) -> Experiment:
    advice = "See `quantab experiment list`, or register it with `quantab experiment create`."
    found: Experiment = _require(connection, "experiment", key, as_of, advice)
    return found


def experiments(connection: Connection, as_of: int | None = None) -> list[Experiment]:
    return list(_current(connection, "experiment", as_of).values())


def metric(connection: Connection, name: str, as_of: int | None = None) -> Metric:
    """A metric: resolved to its stored stream if it is derived, and with the defaults if unregistered."""
    found: Metric = find(connection, "metric", name, as_of) or Metric(name=name)
    if found.base is not None:
        return found.derived_from(metric(connection, found.base, as_of))
    return replace(found, unit=found.unit or KNOWN_UNITS[name]) if name in KNOWN_UNITS else found


def metrics(connection: Connection) -> list[Metric]:
    """The registered metrics, resolved."""
    return [metric(connection, name) for name in _current(connection, "metric")]


def metrics_with(connection: Connection, names: Iterable[str]) -> dict[str, Metric]:
    """By name, the registered metrics, and then those of `names` that nobody has registered."""
    found = {each.name: each for each in metrics(connection)}
    return found | {name: metric(connection, name) for name in dict.fromkeys(names) if name not in found}


def destination(connection: Connection, name: str) -> Destination:
    advice = "Define it under [destinations.NAME] in a file, and run `quantab apply FILE`."
    found: Destination = _require(connection, "destination", name, None, advice)
    return found


def destinations(connection: Connection) -> list[Destination]:
    return list(_current(connection, "destination").values())


def source(connection: Connection, name: str, as_of: int | None = None) -> Source:
    advice = "Define it under [sources.NAME] in a file, and run `quantab apply FILE`."
    found: Source = _require(connection, "source", name, as_of, advice)
    return found


def settings(connection: Connection) -> Settings:
    return find(connection, "settings", SETTINGS_NAME) or Settings()


def settings_history(connection: Connection) -> list[Settings]:
    """Every version of the settings, oldest first."""
    versions = history(connection, "settings", SETTINGS_NAME)
    return [each.definition for each in versions if isinstance(each.definition, Settings)]


def dimensions(connection: Connection) -> tuple[str, ...]:
    """The dimensions that ingest keeps: the default ones, and those named in config."""
    return settings(connection).kept_dimensions


def experiment_history(
    connection: Connection, key: str, as_of: int | None = None
) -> list[tuple[Version, Experiment]]:
    """Every version of an experiment with its definition, oldest first."""
    versions = history(connection, "experiment", key, as_of)
    return [(each, each.definition) for each in versions if isinstance(each.definition, Experiment)]


def last_widening(connection: Connection, key: str, as_of: int | None = None) -> tuple[datetime, str] | None:
    """When more users last began to get the variants, and whether by a "ramp" or a "resume"."""
    latest = None
    for (_, old), (change, new) in pairwise(experiment_history(connection, key, as_of)):
        if new.coverage > old.coverage:
            latest = change.changed_at, "ramp"
        elif old.stopped_at is not None and new.stopped_at is None:
            latest = change.changed_at, "resume"
    return latest
