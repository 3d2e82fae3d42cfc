"""Creating experiments and steering them: ramps, phases, stops, resumptions and ships."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import Any

from sqlalchemy import Connection

from quantab_platform.catalog import rules
from quantab_platform.catalog.descriptions import Revision, revisions
from quantab_platform.catalog.schedules import next_by_cron
from quantab_platform.domain.experiment import Experiment, Pause, Phase, Stage, Variant
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.metric import Measure
from quantab_platform.domain.text import MAX_TEXT_LENGTH, printable, shell_word
from quantab_platform.domain.times import brief_time, parse_time
from quantab_platform.errors import ConflictError, InputError
from quantab_platform.store import definitions
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.events import streams

Variants = Mapping[str, float | None] | Iterable[str | Variant]


@dataclass(frozen=True, kw_only=True)
class ExperimentSummary:
    """An experiment as it stands. `exposures` counts stored rows, and is None for a warehouse source."""

    experiment: Experiment
    state: Stage
    version: int
    exposures: int | None
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            **self.experiment.to_dict(),
            "state": self.state,
            "phase": self.experiment.phase_count,
            "version": self.version,
            "exposures": self.exposures,
            "notes": list(self.notes),
        }


class Experiments:
    """`Platform.experiments`. Options are named as in a file of definitions."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def create(
        self, key: str, variants: Variants, metrics: Iterable[str | Measure] = (), **options: Any
    ) -> Experiment:
        """Register an experiment. `variants` is like `{"control": 50, "treatment": 50}`, control first."""
        fields = read_options(Experiment, options, variants=variants or (), metrics=metrics)
        experiment = Experiment(key=key, **rules.with_first_step(fields))
        with self._store.write(create=True) as commit:
            if definitions.find(commit.connection, "experiment", key):
                raise ConflictError(
                    f"The experiment {key!r} already exists. Change it with "
                    f"`quantab experiment set {shell_word(key)}`, or choose another key."
                )
            return save(commit, experiment, "create")

    def set(
        self,
        key: str,
        *,
        variants: Variants | None = None,
        metrics: Iterable[str | Measure] | None = None,
        correct: str | None = None,
        **options: Any,
    ) -> Experiment:
        """Change the given options. `correct` is the reason to mend a wrong description of what ran."""
        fields = read_options(Experiment, options, variants=variants, metrics=metrics)
        with editing(self._store, key) as (commit, old):
            fields["schedules"] = {**old.schedules, **fields.get("schedules", {})}
            if "guardrails" in fields:
                fields["inherited"] = ()
            if rules.restarts_rollout(commit.connection, old, fields, commit.at):
                fields = rules.with_first_step(fields)
            note = rules.note_for("set", correct)
            return save(commit, replace(old, **fields), note, correction=correct is not None)

    def ramp(self, key: str, coverage: str | float, reason: str | None = None) -> Experiment:
        """Let a larger share of users enter. Nobody changes variant. During a breach it needs a `reason`."""
        note = "ramp" if reason is None else rules.with_reason("ramp", reason)
        share = read_options(Experiment, {"coverage": coverage})["coverage"]
        with editing(self._store, key) as (commit, old):
            if share < old.coverage:
                raise rules.lower_coverage(old)
            _require_open(old, commit.at)
            return save(commit, replace(old, coverage=share), note, despite_breach=reason is not None)

    def phase(self, key: str, variants: Variants = (), start: str | date | None = None) -> Experiment:
        """Open a new window from `start` (by default now), in which the split is `variants`."""
        split = read_options(Experiment, {"variants": variants})["variants"]
        with editing(self._store, key) as (commit, old):
            begins = _past_time("A phase", start, commit.at)
            _require_open(old, begins)
            phase = Phase(start=begins, variants=_reweighted(old, split))
            return save(commit, replace(old, phases=(*old.phases, phase)), "phase")

    def ship(self, key: str, variant: str, reason: str | None = None) -> Experiment:
        """Close the window, and serve `variant` to everyone. During its breach it needs a `reason`."""
        note = "ship" if reason is None else rules.with_reason("ship", reason)
        with editing(self._store, key) as (commit, old):
            return save(commit, old.shipping(variant, commit.at), note, despite_breach=reason is not None)

    def stop(self, key: str, reason: str | None = None, at: str | date | None = None) -> Experiment:
        with self._store.write() as commit:
            return stop(commit, key, reason, at)

    def resume(self, key: str) -> Experiment:
        """Serve the variants again. The time since the stop is recorded as a pause."""
        with editing(self._store, key) as (commit, old):
            if old.stopped_at is None:
                return old
            _require_not_shipped(old)
            pauses = (*old.pauses, Pause(start=old.stopped_at, end=max(old.stopped_at, commit.at)))
            resumed = replace(old, stopped_at=None, stop_reason=None, unshipped_at=None, pauses=pauses)
            _require_open(resumed, commit.at)
            return save(commit, resumed, "resume")

    def get(self, key: str) -> Experiment:
        with self._store.read() as connection:
            return definitions.experiment(connection, key)

    def show(self, key: str) -> ExperimentSummary:
        with self._store.read() as connection:
            return _summary(connection, definitions.experiment(connection, key), self._store.now())

    def history(self, key: str) -> Sequence[Revision]:
        with self._store.read() as connection:
            definitions.experiment(connection, key)
            return revisions(definitions.history(connection, "experiment", key))

    def list(self) -> Sequence[ExperimentSummary]:
        with self._store.read() as connection:
            return [
                _summary(connection, each, self._store.now()) for each in definitions.experiments(connection)
            ]


@contextmanager
def editing(store: Store, key: str) -> Iterator[tuple[Commit, Experiment]]:
    """A commit, and the experiment as it stands in it: no other change can come between."""
    with store.write() as commit:
        yield commit, definitions.experiment(commit.connection, key)


def save(
    commit: Commit,
    experiment: Experiment,
    note: str,
    *,
    correction: bool = False,
    despite_breach: bool = False,
) -> Experiment:
    """Store a new version if anything changed, unless that would invalidate the experiment's data."""
    connection = commit.connection
    old = definitions.find(connection, "experiment", experiment.key)
    if old is not None and rules.has_data(connection, old, commit.at):
        experiment = rules.check_experiment(old, experiment, commit.at, correction=correction)
    if old is not None and not despite_breach:
        rules.check_no_breach(connection, old, experiment)
    experiment = experiment.inheriting(_offered(commit, old, experiment))
    for schedule in experiment.schedules.values():
        if schedule.cron is not None:
            next_by_cron(schedule.cron, commit.at)
    if experiment != old:
        definitions.save(commit, experiment, note)
    # Last, since the new version decides which metrics apply. A refusal rolls the commit back.
    check_references(commit, experiment)
    return experiment


def _offered(commit: Commit, old: Experiment | None, new: Experiment) -> Sequence[Guardrail]:
    """The store's guardrails: for an experiment that has finished, those that it had then."""
    if old is not None and old.is_finished(commit.at) and new.is_finished(commit.at):
        return [each for each in old.guardrails if each.measure in old.inherited]
    return definitions.settings(commit.connection).guardrails


def check_references(commit: Commit, experiment: Experiment) -> None:
    """Refuse an experiment whose source, destinations or tolerances do not fit the rest of the store."""
    if experiment.source is not None:
        source = definitions.source(commit.connection, experiment.source)
        if not experiment.is_finished(commit.at):
            rules.check_source(commit.connection, experiment, source)
    for name in experiment.destination_names:
        definitions.destination(commit.connection, name)
    rules.check_tolerances(commit.connection, experiment, commit.at)


def stop(commit: Commit, key: str, reason: str | None = None, at: str | date | None = None) -> Experiment:
    """Stop an experiment inside the caller's commit. One already stopped keeps its time and reason.

    It undoes a ship, and the window then stays as the ship closed it.
    """
    old = definitions.experiment(commit.connection, key)
    if old.rolled_back_at is not None:
        return old
    moment = _past_time("A stop", at, commit.at)
    changes = [old.window().start, old.stopped_at, *(pause.end for pause in old.pauses)]
    earliest = max(filter(None, changes), default=None)
    if at is not None and earliest is not None and moment <= earliest:
        raise InputError(f"{key!r} has been running since {brief_time(earliest)}. Give a later time.")
    # A rollback is urgent, so nothing about its reason or the rest of the definition may refuse it.
    stopped = replace(
        old,
        stopped_at=old.stopped_at or moment,
        stop_reason=reason and printable(reason)[:MAX_TEXT_LENGTH],
        shipped=None,
        unshipped_at=moment if old.shipped else None,
    )
    definitions.save(commit, stopped, "stop")
    return stopped


def read_options(kind: type, options: Mapping[str, Any], **arguments: Any) -> dict[str, Any]:
    """The fields that `options` stand for, with those `arguments` that are not None."""
    from quantab_platform.catalog import spec  # A stop or a listing need not wait for pydantic.

    return spec.read(kind, {**options, **{name: v for name, v in arguments.items() if v is not None}})


def _past_time(what: str, given: str | date | None, now: datetime) -> datetime:
    moment = now if given is None else parse_time(given)
    if moment > now:
        raise InputError(
            f"{what} records what has happened, and {brief_time(moment)} is in the future. "
            "Give an earlier time, or none for now."
        )
    return moment


def _require_not_shipped(experiment: Experiment) -> None:
    if experiment.shipped:
        raise ConflictError(
            f"{experiment.key!r} has shipped {experiment.shipped!r} to everyone. "
            f"To undo that, run `quantab experiment stop {shell_word(experiment.key)}` first."
        )


def _require_open(experiment: Experiment, at: datetime) -> None:
    _require_not_shipped(experiment)
    if experiment.end is not None and experiment.end <= at:
        raise ConflictError(
            f"{experiment.key!r} ended at {brief_time(experiment.end)}. Create an experiment with a new key."
        )
    if experiment.stopped_at is not None and experiment.stopped_at <= at:
        raise ConflictError(
            f"{experiment.key!r} was stopped at {brief_time(experiment.stopped_at)}. "
            f"Run `quantab experiment resume {shell_word(experiment.key)}` first."
        )


def _reweighted(experiment: Experiment, variants: Sequence[Variant]) -> tuple[Variant, ...]:
    """The given variants in the experiment's order, or its present split when none are given."""
    if not variants:
        return experiment.window().variants
    if sorted(variant.name for variant in variants) != sorted(experiment.variant_names):
        raise InputError(
            f"A phase gives new weights to the same variants: {', '.join(experiment.variant_names)}. "
            "Name each once. For other variants, create an experiment with a new key."
        )
    return tuple(sorted(variants, key=lambda variant: experiment.variant_names.index(variant.name)))


def _summary(connection: Connection, experiment: Experiment, now: datetime) -> ExperimentSummary:
    stream = streams.find(connection, "exposures", experiment.key)
    return ExperimentSummary(
        experiment=experiment,
        state=experiment.state(now),
        version=definitions.version(connection, "experiment", experiment.key),
        exposures=None if experiment.source else stream.rows if stream else 0,
        notes=tuple(rules.experiment_notes(connection, experiment)),
    )
