"""Making the store match a file of definitions, in one commit or not at all.

A file is laid over the stored definitions, so that what operators did by command survives. What it gives
wins. What it leaves out returns to the default if a file set it, and otherwise stays.
"""

import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from quantab_platform.catalog import experiments, guardrails, metrics, rules, spec
from quantab_platform.catalog.descriptions import Difference, differences
from quantab_platform.catalog.spec import Table, located
from quantab_platform.domain.codec import Document
from quantab_platform.domain.destination import Destination
from quantab_platform.domain.experiment import STEERED_FIELDS, Experiment, Variant
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.settings import Settings
from quantab_platform.domain.source import Source
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.units import format_share
from quantab_platform.errors import ConflictError, InputError
from quantab_platform.store import definitions
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.definitions import Definition, DefinitionKind, Version

Action = Literal["created", "updated", "removed", "unchanged"]

MAX_BYTES = 1_000_000
MAX_KEY_PARTS = 64
APPLY_NOTE = "apply"
# Coverage is here because its default, everyone, must never arrive unasked.
_KEPT_UNLESS_GIVEN = ("coverage", *STEERED_FIELDS)
# The parser's memory grows with the square of a dotted key's length.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:\.{_KEY_PART}){{{MAX_KEY_PARTS}}}".encode())


@dataclass(frozen=True, kw_only=True)
class DefinitionFile:
    """A file's sections. Each entry holds the fields that the file gives, and may hold a secret."""

    store: Settings | None = field(default=None, repr=False)
    metrics: Mapping[str, Table] = field(default_factory=dict, repr=False)
    destinations: Mapping[str, Table] = field(default_factory=dict, repr=False)
    sources: Mapping[str, Table] = field(default_factory=dict, repr=False)
    experiments: Mapping[str, Table] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class _RemovableDestination(Destination):
    """A destination as a file gives it."""

    remove: bool = False


_SECTIONS = {"metrics": Metric, "destinations": Destination, "sources": Source, "experiments": Experiment}


@dataclass(frozen=True, kw_only=True)
class Change(Document):
    """What became of one definition."""

    kind: DefinitionKind
    name: str
    action: Action
    differences: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Applied(Document):
    """What became of each definition in the file or, in a dry run, what would."""

    dry_run: bool
    changed: int
    definitions: tuple[Change, ...]


def apply(store: Store, path: str | Path, dry_run: bool = False) -> Applied:
    """Create and update what the file defines. Definitions that it does not mention are left alone."""
    return put(store, load(Path(path)), str(path), dry_run)


def put(store: Store, config: DefinitionFile, place: str, dry_run: bool = False) -> Applied:
    """Apply definitions that have been read. Messages say that they came from `place`."""
    with _rehearsal(store) if dry_run else store.write(create=True) as commit, located(place):
        # The metrics' notes ask about the settings, and the settings' notes about the metrics.
        settings = _put_settings(commit, config)
        changes = [*_put_whole(commit, config), *_put_metrics(commit, config)]
        if settings:
            old, new, notes = settings
            changes.insert(0, _change(old, new, notes + rules.settings_notes(commit.connection, new)))
        changes += _put_experiments(commit, config)
        changes += [_change(*pair) for pair in guardrails.hand_down(commit, APPLY_NOTE)]
        changes += _remove_destinations(commit, config)
        rules.check_store_guardrails(commit.connection)
        for experiment in definitions.experiments(commit.connection):
            experiments.check_references(commit, experiment)
    changed = sum(change.action != "unchanged" for change in changes)
    return Applied(dry_run=dry_run, changed=changed, definitions=tuple(changes))


def load(path: Path) -> DefinitionFile:
    """Read and check a file, as far as that can be done without a store."""
    with located(str(path)):
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"{error.strerror}. Give the path of a TOML file of definitions.") from None
        return parse(content)


def parse(content: bytes) -> DefinitionFile:
    sections = spec.read(DefinitionFile, _tables(content), in_file=True)
    for section, kind in _SECTIONS.items():
        for name, table in sections.get(section, {}).items():
            with located(f"[{section}.{name}]"):
                sections[section][name] = _entry(kind, name, table)
    return DefinitionFile(**sections)


def _entry(kind: type, name: str, table: Table) -> Table:
    """The checked fields of one table. A destination that is to be removed has none."""
    if kind is Destination:
        table = spec.read(_RemovableDestination, table)
        if table.pop("remove", False):
            return {}
    given = spec.read(kind, table, in_file=True)
    kind(**{"key" if kind is Experiment else "name": name}, **given)
    return given


def _tables(content: bytes) -> Table:
    if len(content) > MAX_BYTES:
        raise InputError(f"The file is larger than {MAX_BYTES:,} bytes. Split it, and apply each part.")
    if found := _LONG_KEY.search(content):
        line = content.count(b"\n", 0, found.start()) + 1
        raise InputError(
            f"Line {line:,} has a key of over {MAX_KEY_PARTS} dotted parts. Definitions need four."
        )
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError("The file is not in UTF-8, which TOML requires. Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"This is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError("Lists or tables are nested too deeply. Definitions need four levels.") from None


class _RollBack(Exception):
    """Ends a dry run's commit."""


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


def _put_settings(
    commit: Commit, config: DefinitionFile
) -> tuple[Settings | None, Settings, list[str]] | None:
    """Store the file's settings, if it has any. Give the old and the new, and where they differ from it."""
    if config.store is None:
        return None
    old = definitions.find(commit.connection, "settings", definitions.SETTINGS_NAME)
    history = definitions.history(commit.connection, "settings", definitions.SETTINGS_NAME)
    merged, notes = _merge_guardrails(history, config.store.guardrails, attrgetter("guardrails"))
    new = replace(config.store, guardrails=merged)
    if old != new:
        definitions.save(commit, new, APPLY_NOTE)
    return old, new, notes


def _put_whole(commit: Commit, config: DefinitionFile) -> Iterator[Change]:
    """Store the definitions that only files make, each of which replaces the last whole."""
    destinations = [Destination(name=name, **given) for name, given in config.destinations.items() if given]
    sources = [Source(name=name, **given) for name, given in config.sources.items()]
    whole: list[Definition] = [*destinations, *sources]
    for definition in whole:
        old = definitions.find(commit.connection, *definitions.identify(definition))
        if old != definition:
            definitions.save(commit, definition, APPLY_NOTE)
        yield _change(old, definition)


def _put_metrics(commit: Commit, config: DefinitionFile) -> Iterator[Change]:
    connection = commit.connection
    before = {name: definitions.find(connection, "metric", name) for name in config.metrics}
    kept = {name: _set_by_command(definitions.history(connection, "metric", name)) for name in config.metrics}
    merged = [Metric(**{**kept[name], **given, "name": name}) for name, given in config.metrics.items()]
    metrics.save(commit, merged, APPLY_NOTE)
    for metric in merged:
        yield _change(before[metric.name], metric, rules.metric_notes(connection, metric))


def _put_experiments(commit: Commit, config: DefinitionFile) -> Iterator[Change]:
    for key, given in config.experiments.items():
        with located(f"[experiments.{key}]"):
            old = definitions.find(commit.connection, "experiment", key)
            merged, notes = _merge_experiment(commit, key, given)
            saved = experiments.save(commit, merged, APPLY_NOTE)
        yield _change(old, saved, notes + rules.experiment_notes(commit.connection, saved))


def _remove_destinations(commit: Commit, config: DefinitionFile) -> Iterator[Change]:
    for name in [name for name, given in config.destinations.items() if not given]:
        for experiment in definitions.experiments(commit.connection):
            if name in experiment.destination_names:
                raise ConflictError(
                    f"The destination {name!r} cannot be removed while {experiment.key!r} notifies it. "
                    "Take it out of `notify` there and in its guardrails first."
                )
        if old := definitions.find(commit.connection, "destination", name):
            definitions.remove(commit, old, APPLY_NOTE)
        yield Change(kind="destination", name=name, action="removed" if old else "unchanged")


def _merge_experiment(commit: Commit, key: str, given: Table) -> tuple[Experiment, list[str]]:
    """The experiment to store, and notes on where it differs from the file."""
    connection = commit.connection
    old: Experiment | None = definitions.find(connection, "experiment", key)
    if old is None:
        return Experiment(key=key, **rules.with_first_step(given)), []
    if restarts := rules.restarts_rollout(connection, old, given, commit.at):
        given = rules.with_first_step(given)
    history = definitions.history(connection, "experiment", key)
    merged = {**_set_by_command(history), "guardrails": (), **given, "key": key}
    merged |= {name: getattr(old, name) for name in _KEPT_UNLESS_GIVEN if name not in given}
    notes = []
    if old.shipped:
        notes.append(f"It stays shipped. Only `quantab experiment stop {shell_word(key)}` undoes that.")
    elif old.stopped_at is not None:
        notes.append(f"It stays stopped. Only `quantab experiment resume {shell_word(key)}` resumes it.")
    if not restarts and merged["coverage"] < old.coverage and _by_command(history, attrgetter("coverage")):
        merged["coverage"] = old.coverage
        notes.append(
            f"Its coverage stays at {format_share(old.coverage)}, where a ramp or its rollout raised it."
        )
    if old.phases:
        _require_recorded_split(old, given["variants"])
        merged["variants"] = old.variants
        notes.append(f"It stays in phase {old.phase_count}, with that phase's weights.")
    merged["guardrails"], kept = _merge_guardrails(
        history, merged["guardrails"], attrgetter("own_guardrails")
    )
    merged["inherited"] = ()
    return Experiment(**merged), notes + kept


def _merge_guardrails(
    history: Sequence[Version], given: Sequence[Guardrail], read: Callable[[Any], Sequence[Guardrail]]
) -> tuple[tuple[Guardrail, ...], list[str]]:
    """A file's guardrails with the others that a command added, and a note on each of those."""

    def guards(measure: Measure, definition: Definition) -> bool:
        return any(each.measure == measure for each in read(definition))

    listed = {each.measure for each in given}
    kept = [
        each
        for each in (read(history[-1].definition) if history else ())
        if each.measure not in listed and _by_command(history, partial(guards, each.measure))
    ]
    notes = [f"It keeps its guardrail on {each.measure}, which a command added." for each in kept]
    return (*given, *kept), notes


def _by_command(history: Sequence[Version], read: Callable[[Any], object]) -> bool:
    """Whether a command, and not a file, gave `read(definition)` its present value."""
    present = read(history[-1].definition)
    origin = history[-1]
    for version in reversed(history):
        if read(version.definition) != present:
            break
        origin = version
    return origin.note != APPLY_NOTE


def _set_by_command(history: Sequence[Version]) -> dict[str, Any]:
    present = vars(history[-1].definition) if history else {}
    return {name: value for name, value in present.items() if _by_command(history, attrgetter(name))}


def _require_recorded_split(old: Experiment, wanted: Sequence[Variant]) -> None:
    if not any(rules.same_split(wanted, split) for split in old.splits):
        raise ConflictError(
            f"The variants match no phase of {old.key!r}. Write the present ones, "
            f"{', '.join(map(str, old.window().variants))}, or first record the new split with "
            f"`quantab experiment phase {shell_word(old.key)} --variant NAME=WEIGHT ...`."
        )
