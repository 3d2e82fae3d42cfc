"""Making the store match a file of definitions, in one commit or not at all."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from quantab_platform.catalog import experiments, metrics
from quantab_platform.catalog.config import DefinitionFile, load, located
from quantab_platform.catalog.descriptions import Difference, differences
from quantab_platform.catalog.merging import APPLY_NOTE, merge_experiment, merge_metric
from quantab_platform.catalog.notes import experiment_notes, metric_notes, settings_notes
from quantab_platform.domain.settings import Settings
from quantab_platform.errors import ConflictError
from quantab_platform.store import definitions
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.definitions import Definition, Kind

Action = Literal["created", "updated", "removed", "unchanged"]


@dataclass(frozen=True, kw_only=True)
class Change:
    kind: Kind
    name: str
    action: Action
    differences: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Applied:
    """What became of each definition in the file or, in a dry run, what would."""

    dry_run: bool
    definitions: tuple[Change, ...]

    @property
    def changed(self) -> int:
        return sum(change.action != "unchanged" for change in self.definitions)

    def to_dict(self) -> dict[str, Any]:
        changes = [
            {**vars(each), "differences": list(map(asdict, each.differences)), "notes": list(each.notes)}
            for each in self.definitions
        ]
        return {"dry_run": self.dry_run, "changed": self.changed, "definitions": changes}


def apply(store: Store, path: str | Path, dry_run: bool = False) -> Applied:
    """Create and update what the file defines. Definitions that it does not mention are left alone."""
    config = load(Path(path))
    with _rehearsal(store) if dry_run else store.write(create=True) as commit, located(str(path)):
        changes = [*_put_whole(commit, config), *_put_metrics(commit, config)]
        changes += _put_experiments(commit, config)
        changes += _remove_destinations(commit, config)
        for experiment in definitions.experiments(commit.connection):
            experiments.check_references(commit.connection, experiment)
    return Applied(dry_run=dry_run, definitions=tuple(changes))


class _RollBack(Exception):
    pass


@contextmanager
def _rehearsal(store: Store) -> Iterator[Commit]:
    """A commit that is rolled back, so that a dry run meets every check. It creates no store."""
    with ExitStack() as stack:
        if store.revision() is None:
            store = stack.enter_context(closing(Store("sqlite://", store.now)))
        with suppress(_RollBack), store.write(create=True) as commit:
            yield commit
            raise _RollBack


def _change(old: Definition | None, new: Definition, notes: Sequence[str] = ()) -> Change:
    kind, name = definitions.identify(new)
    action: Action = "created" if old is None else "unchanged" if old == new else "updated"
    return Change(kind=kind, name=name, action=action, differences=differences(old, new), notes=tuple(notes))


def _put_whole(commit: Commit, config: DefinitionFile) -> Iterator[Change]:
    """Store the definitions that only files make, each of which replaces the last whole."""
    for definition in (config.settings, *config.destinations.values(), *config.sources.values()):
        if definition is not None:
            old = definitions.find(commit.connection, *definitions.identify(definition))
            if old != definition:
                definitions.save(commit, definition, APPLY_NOTE)
            yield _change(
                old, definition, settings_notes(definition) if isinstance(definition, Settings) else ()
            )


def _put_metrics(commit: Commit, config: DefinitionFile) -> Iterator[Change]:
    connection = commit.connection
    before = {name: definitions.find(connection, "metric", name) for name in config.metrics}
    merged = [merge_metric(connection, name, given) for name, given in config.metrics.items()]
    metrics.save(commit, merged, APPLY_NOTE)
    for metric in merged:
        metrics.check_inherited(connection, metric.name, config.metrics[metric.name])
        yield _change(before[metric.name], metric, metric_notes(connection, metric))


def _put_experiments(commit: Commit, config: DefinitionFile) -> Iterator[Change]:
    for key, given in config.experiments.items():
        with located(f"[experiments.{key}]"):
            old = definitions.find(commit.connection, "experiment", key)
            merged, notes = merge_experiment(commit.connection, key, given)
            saved = experiments.save(commit, merged, APPLY_NOTE)
        yield _change(old, saved, notes + experiment_notes(commit.connection, saved))


def _remove_destinations(commit: Commit, config: DefinitionFile) -> Iterator[Change]:
    for name in [name for name, destination in config.destinations.items() if destination is None]:
        for experiment in definitions.experiments(commit.connection):
            if name in experiment.destination_names:
                raise ConflictError(
                    f"The destination {name!r} cannot be removed while {experiment.key!r} notifies it. "
                    "Take it out of `notify` there and in its guardrails first."
                )
        if old := definitions.find(commit.connection, "destination", name):
            definitions.remove(commit, old, APPLY_NOTE)
        yield Change(kind="destination", name=name, action="removed" if old else "unchanged")
