"""Guardrails: each experiment's own, and the store's, which apply to all.

The store's are copied into each experiment that has not finished, as a new version of it. So whatever reads
an experiment, now or as of an earlier commit, finds all of its guardrails there.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from quantab_platform.catalog import experiments, rules
from quantab_platform.catalog.descriptions import Revision, revisions
from quantab_platform.catalog.experiments import read_options
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.guardrail import Guardrail, Tolerance
from quantab_platform.domain.metric import Measure
from quantab_platform.domain.settings import Settings
from quantab_platform.domain.text import shell_word
from quantab_platform.errors import ConflictError, InputError, NotFoundError
from quantab_platform.store import definitions
from quantab_platform.store.database import Commit, Store


class Guardrails:
    """`Platform.guardrails`. Each change is a new version of a definition, so none is forgotten.

    With `all=True` a call is about the store's guardrail, and takes the measure in place of the key.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    def add(
        self,
        key: str | None = None,
        measure: str | Measure | None = None,
        tolerance: str | Tolerance | None = None,
        *,
        all: bool = False,
        **options: Any,
    ) -> Guardrail:
        """Guard a measure such as `page_load:p90` against more harm than `tolerance`, such as `5%`."""
        key, guarded = _subject(key, measure, all)
        new = Guardrail(**read_options(Guardrail, {**options, "metric": guarded, "tolerance": tolerance}))

        def added(old: Guardrail | None, inherited: bool) -> Guardrail:
            if old and not inherited:
                raise ConflictError(
                    f"{_name(key)} already has a guardrail on {guarded}. Change it with "
                    f"`quantab guardrail set {_argument(key)} {shell_word(guarded)}`."
                )
            return new

        return self._change(key, guarded, "add", added)

    def set(
        self,
        key: str | None = None,
        measure: str | Measure | None = None,
        tolerance: str | Tolerance | None = None,
        *,
        all: bool = False,
        **options: Any,
    ) -> Guardrail:
        """Change a guardrail. One that the experiment had from the store becomes its own."""
        key, guarded = _subject(key, measure, all)
        fields = read_options(Guardrail, options, metric=guarded, tolerance=tolerance)
        return self._change(key, guarded, "set", lambda old, _: old and replace(old, **fields))

    def remove(
        self, key: str | None = None, measure: str | Measure | None = None, *, all: bool = False
    ) -> Guardrail:
        """Remove a guardrail, or opt the experiment out of one that it had from the store."""
        return self._change(*_subject(key, measure, all), "remove", lambda *_: None)

    def of_store(self) -> Sequence[Guardrail]:
        with self._store.read() as connection:
            return definitions.settings(connection).guardrails

    def history(self) -> Sequence[Revision]:
        """Every version of the store's settings, which hold its guardrails."""
        with self._store.read() as connection:
            return revisions(definitions.history(connection, "settings", definitions.SETTINGS_NAME))

    def notes(self, key: str | None = None) -> Sequence[str]:
        """Likely mistakes in an experiment, or in the store's guardrails."""
        with self._store.read() as connection:
            if key is not None:
                return rules.experiment_notes(connection, definitions.experiment(connection, key))
            guardrails = definitions.settings(connection).guardrails
            return rules.settings_notes(connection, Settings(guardrails=guardrails))

    def list(self, key: str | None = None) -> Sequence[tuple[str, Guardrail]]:
        """Each guardrail that applies, after its experiment's key: of one experiment, or of all."""
        with self._store.read() as connection:
            if key is None:
                found = definitions.experiments(connection)
            else:
                found = [definitions.experiment(connection, key)]
        return [(each.key, guardrail) for each in found for guardrail in each.guardrails]

    def _change(
        self,
        key: str | None,
        measure: Measure,
        action: str,
        edit: Callable[[Guardrail | None, bool], Guardrail | None],
    ) -> Guardrail:
        """Store what `edit` makes of a guardrail, given it and whether it is inherited. None removes it."""
        with self._store.write(create=key is None and action == "add") as commit:
            connection = commit.connection
            owner = (
                definitions.settings(connection) if key is None else definitions.experiment(connection, key)
            )
            by_measure = {each.measure: each for each in owner.guardrails}
            old = by_measure.get(measure)
            inherited = isinstance(owner, Experiment) and measure in owner.inherited
            new = edit(old, inherited)
            if (touched := new or old) is None:
                raise NotFoundError(
                    f"{_name(key)} has no guardrail on {measure}. See `quantab guardrail list`, or add one "
                    f"with `quantab guardrail add {_argument(key)} {shell_word(measure)} --tolerance 5%`."
                )
            guardrails = tuple(filter(None, {**by_measure, measure: new}.values()))
            if isinstance(owner, Settings):
                _save_settings(commit, replace(owner, guardrails=guardrails), f"guardrail {action} --all")
                return touched
            changed = replace(
                owner,
                guardrails=guardrails,
                inherited=tuple(each for each in owner.inherited if each != measure),
                opt_out=(*owner.opt_out, str(measure)) if inherited and new is None else owner.opt_out,
            )
            experiments.save(commit, changed, f"guardrail {action}")
            return touched


def hand_down(commit: Commit, note: str) -> list[tuple[Experiment, Experiment]]:
    """Give the store's guardrails to each unfinished experiment. List those that changed, old and new."""
    offered = definitions.settings(commit.connection).guardrails
    unfinished = (
        each for each in definitions.experiments(commit.connection) if not each.is_finished(commit.at)
    )
    changed = [(old, new) for old in unfinished if (new := old.inheriting(offered)) != old]
    for _, new in changed:
        definitions.save(commit, new, note)
        experiments.check_references(commit, new)
    return changed


def _save_settings(commit: Commit, settings: Settings, note: str) -> None:
    if settings != definitions.settings(commit.connection):
        definitions.save(commit, settings, note)
        rules.check_store_guardrails(commit.connection)
        hand_down(commit, note)


def _subject(key: str | None, measure: str | Measure | None, everywhere: bool) -> tuple[str | None, Measure]:
    """The experiment, or None for the store, and the measure."""
    given = [each for each in (key, measure) if each is not None]
    if len(given) != (1 if everywhere else 2):
        raise InputError(
            'Give a key and a measure, or only a measure, as in `add("lcp:p75", tolerance="5%", all=True)`.'
        )
    return None if everywhere else key, read_options(Guardrail, {"metric": given[-1]})["measure"]


def _name(key: str | None) -> str:
    return "The store" if key is None else repr(key)


def _argument(key: str | None) -> str:
    return "--all" if key is None else shell_word(key)
