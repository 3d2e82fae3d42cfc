"""The changes that are refused because they would invalidate data, and notes on likely mistakes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from sqlalchemy import Connection

from quantab_platform.catalog import hindsight
from quantab_platform.domain.batch import Kind
from quantab_platform.domain.experiment import Experiment, Variant, shares
from quantab_platform.domain.guardrail import Guardrail
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.settings import Settings
from quantab_platform.domain.source import Source
from quantab_platform.domain.text import check_text, shell_word, suggestion
from quantab_platform.domain.times import brief_time, format_duration
from quantab_platform.domain.units import format_share, plain_number
from quantab_platform.errors import ConflictError, InputError
from quantab_platform.store import definitions
from quantab_platform.store.events import streams
from quantab_platform.store.monitor import guardrail_states

_NEW_KEY = "Create an experiment with a new key instead."

# Each describes how the product ran, so a mistake in one can be corrected.
_FACTS = {
    "variant_names": ("variants", "its users were assigned among the old ones"),
    "id_column": ("id", "its users were randomized by the old one"),
    "start": ("start", "that decides which users entered"),
    "lookback": ("lookback", "that decides which events count"),
    "source": ("source", "its earlier results came from other data"),
}
# Each is a choice of test, which holds its error rate only if it was made before the data.
_CHOICES = {
    "alpha": "alpha",
    "planned_events": "planned events",
    "variance_reduction": "variance reduction",
}


def has_rows(connection: Connection, kind: Kind, name: str) -> bool:
    stream = streams.find(connection, kind, name)
    return stream is not None and stream.rows > 0


def has_data(connection: Connection, experiment: Experiment, now: datetime) -> bool:
    """Whether anyone may have been exposed. A warehouse is not asked: from its start, the answer is yes."""
    if experiment.source is not None:
        return experiment.start is None or experiment.start <= now
    return has_rows(connection, "exposures", experiment.key)


def check_experiment(old: Experiment, new: Experiment, now: datetime, *, correction: bool) -> Experiment:
    """The definition to store when an experiment that has data changes from `old` to `new`."""
    if not correction:
        _check_facts(old, new)
    for field, what in _CHOICES.items():
        if getattr(old, field) != getattr(new, field):
            raise _refusal(old, what, "a test chosen after seeing the data loses its error rate", _NEW_KEY)
    if new.coverage < old.coverage and not correction:
        raise lower_coverage(old)
    if new.end == old.end:
        return new
    if old.end is not None and old.end <= now and (new.end is None or new.end > old.end):
        raise ConflictError(
            f"{old.key!r} reached its end at {brief_time(old.end)}, so the end cannot move later: extending "
            f"a test after seeing its result makes false positives likelier. {_NEW_KEY}"
        )
    return replace(new, end_moved=True)


def _check_facts(old: Experiment, new: Experiment) -> None:
    key = shell_word(old.key)
    correct = f"If the definition was simply wrong, use `quantab experiment set {key} --correct REASON`."
    for field, (what, why) in _FACTS.items():
        if getattr(old, field) != getattr(new, field):
            raise _refusal(old, what, why, f"{_NEW_KEY} {correct}")
    if not same_split(old.variants, new.variants):
        advice = (
            f"To let more users in, use `quantab experiment ramp {key} 50%`. If a flag system changed the "
            f"split, record that with `quantab experiment phase {key} --variant NAME=WEIGHT ...`. {correct}"
        )
        raise _refusal(old, "weights", "users would move between variants", advice)


def same_facts(old: Experiment, new: Experiment) -> bool:
    """Whether both say that the product ran in the same way, so that results of one hold for the other."""
    alike = all(getattr(old, field) == getattr(new, field) for field in _FACTS)
    return alike and same_split(old.variants, new.variants)


def same_split(first: Sequence[Variant], second: Sequence[Variant]) -> bool:
    """Whether the same variants get the same shares, as they do under 1:1 and 50:50."""
    names = [[variant.name for variant in each] for each in (first, second)]
    splits = [[round(share, 12) for share in shares(each) or ()] for each in (first, second)]
    return names[0] == names[1] and splits[0] == splits[1]


def _refusal(experiment: Experiment, what: str, why: str, advice: str) -> ConflictError:
    return ConflictError(f"{experiment.key!r} has data, so its {what} cannot change: {why}. {advice}")


def lower_coverage(experiment: Experiment) -> ConflictError:
    return ConflictError(
        f"The coverage of {experiment.key!r} cannot fall below {format_share(experiment.coverage)}: users "
        "who had entered would go back to control, and still be counted in their variant. "
        f"To roll back, use `quantab experiment stop {shell_word(experiment.key)}`."
    )


def check_no_breach(connection: Connection, old: Experiment, new: Experiment) -> None:
    """Refuse to raise the coverage, or to ship a variant, while a guardrail on it stands breached."""
    key = shell_word(old.key)
    if new.shipped not in (None, old.shipped):
        variants, refused = {new.shipped}, f"{new.shipped!r} cannot be shipped"
        command = f"ship {key} {shell_word(new.shipped)}"
    elif new.coverage > old.coverage:
        variants, refused = set(old.variant_names), f"The coverage of {old.key!r} cannot rise"
        command = f"ramp {key} {format_share(new.coverage)}"
    else:
        return
    breached = [
        f"{state.measure} in {state.variant}"
        for state in guardrail_states.current(connection, old.key)
        if state.variant in variants and state.is_breach_in(old)
    ]
    if breached:
        raise ConflictError(
            f"{refused} while a guardrail is breached ({', '.join(breached)}): more users would be harmed. "
            f"See `quantab check {key}`. To go ahead all the same, use "
            f"`quantab experiment {command} --reason TEXT`."
        )


def with_first_step(fields: Mapping[str, Any]) -> dict[str, Any]:
    """An experiment's options, in which steps begin at their first unless a coverage is given."""
    return {"coverage": fields["steps"][0], **fields} if fields.get("steps") else dict(fields)


def restarts_rollout(
    connection: Connection, old: Experiment, fields: Mapping[str, Any], now: datetime
) -> bool:
    """Whether a change gives new steps while nobody has entered, so that the coverage may still fall."""
    return fields.get("steps", old.steps) != old.steps and not has_data(connection, old, now)


def check_metric(old: Metric, new: Metric, experiment: Experiment) -> None:
    """Refuse to change what a resolved metric means under an experiment that is collecting it."""
    changed = {
        "cap": old.cap != new.cap,
        "step": old.step != new.step,
        # A guardrail that meets a likely failure value asks for one, so the first may come at any time.
        "failure value": old.failure_value not in (None, new.failure_value),
        "limit on events per user": old.max_events_per_user != new.max_events_per_user,
        "filter": (old.stream, old.where) != (new.stream, new.where),
        "derivation": (old.per_user, old.window, old.within, old.event_cap)
        != (new.per_user, new.window, new.within, new.event_cap),
        "unit": old.unit not in ("", new.unit),
    }
    if what := " and ".join(name for name, differs in changed.items() if differs):
        raise ConflictError(
            f"The {what} of {old.name!r} cannot change while {experiment.key!r} is measuring it: its results "
            "would change after they were seen. Wait for the end, or stop it with "
            f"`quantab experiment stop {shell_word(experiment.key)}`. If the definition was simply wrong, "
            "use `quantab metric set NAME --correct REASON`."
        )


def check_tolerances(connection: Connection, experiment: Experiment, now: datetime) -> None:
    """Refuse a guardrail whose tolerance cannot be expressed in its metric's unit."""
    metrics = hindsight.metrics_of(connection, experiment, experiment.metric_names, now)
    for guardrail in experiment.guardrails:
        _check_tolerance(guardrail, metrics[guardrail.measure.metric], repr(experiment.key))


def check_source(connection: Connection, experiment: Experiment, source: Source) -> None:
    """Refuse a guardrail of the store's that a warehouse cannot answer: it would fail every look."""
    for measure in experiment.inherited:
        metric = definitions.metric(connection, measure.metric)
        if lacking := sorted({*metric.where, *metric.within}.difference(source.events.dimensions)):
            raise ConflictError(
                f"The store's guardrail on {measure} needs the dimension {lacking[0]!r}, which the source of "
                f"{experiment.key!r} lacks. Add it to the source, or give that experiment "
                f"`--opt-out {shell_word(measure)}`."
            )


def check_store_guardrails(connection: Connection) -> None:
    """Refuse a guardrail of the store's that no experiment could take."""
    for guardrail in definitions.settings(connection).guardrails:
        _check_tolerance(guardrail, definitions.metric(connection, guardrail.measure.metric), "the store")
        for name in guardrail.notify:
            definitions.destination(connection, name)


def _check_tolerance(guardrail: Guardrail, metric: Metric, owner: str) -> None:
    try:
        guardrail.tolerance.margin(metric, guardrail.measure.statistic)
    except InputError as error:
        raise InputError(f"The guardrail on {guardrail.measure} of {owner}: {error}") from None


def note_for(action: str, correction: str | None) -> str:
    """What the history says of a change. A correction must give its reason."""
    return action if correction is None else with_reason("correct", correction)


def with_reason(action: str, reason: str) -> str:
    """The history's note on a change that overrides a refusal."""
    if not isinstance(reason, str) or not reason.strip():
        raise InputError("This needs a reason, which is kept in the history. Say in a few words why.")
    check_text("reason", reason)
    return f"{action}: {reason}"


def known_metrics(connection: Connection) -> list[str]:
    """The names of the metrics that are registered or have events."""
    registered = {metric.name for metric in definitions.metrics(connection)}
    return sorted(registered | {each.name for each in streams.listing(connection, "events") if each.rows})


def is_known(connection: Connection, metric: str) -> bool:
    return definitions.version(connection, "metric", metric) > 0 or has_rows(connection, "events", metric)


def experiment_notes(connection: Connection, experiment: Experiment) -> list[str]:
    key = shell_word(experiment.key)
    notes = [note for measure in experiment.all_measures for note in _measure_notes(connection, measure)]
    if not experiment.all_measures:
        notes.append(
            f"It measures nothing yet. Use `quantab experiment set {key} --metric NAME:p90`, "
            "or `quantab guardrail add` for a canary."
        )
    if experiment.steps and not experiment.guardrails:
        notes.append(
            "Its rollout will not move without a guardrail. "
            f"Add one with `quantab guardrail add {key} METRIC:p90 --tolerance 5%`."
        )
    if experiment.window().weights is None:
        notes.append("Its variants have no weights, so the sample ratio will not be checked.")
    if "control" in experiment.variant_names[1:]:
        notes.append(f"The first variant, {experiment.control!r}, is the control, not the one named so.")
    if experiment.end_moved or hindsight.Choices(connection, experiment).end_is_late:
        notes.append(hindsight.LATE_END)
    return list(dict.fromkeys(notes))


def metric_notes(connection: Connection, metric: Metric) -> list[str]:
    kept = definitions.dimensions(connection)
    unkept = [
        f"The dimension {name!r} is not kept by default.{suggestion(name, kept)} "
        f"List it under [store] dimensions in config, or ingest with `--dimension {shell_word(name)}`."
        for name in (*metric.where, *metric.within)
        if name not in kept
    ]
    resolved = definitions.metric(connection, metric.name)
    if resolved.per_user and not resolved.better_declared:
        other = "lower" if resolved.better == "higher" else "higher"
        unkept.append(
            f"{resolved.better.capitalize()} is taken to be better. If not, run "
            f"`quantab metric set {shell_word(metric.name)} --better {other}`."
        )
    return unkept + ([] if metric.base is None else _unknown_metric(connection, metric.base))


def settings_notes(connection: Connection, settings: Settings) -> list[str]:
    notes = [note for each in settings.guardrails for note in _measure_notes(connection, each.measure)]
    if settings.retention is not None:
        age = format_duration(settings.retention)
        notes.append(f"Data older than {age} will be deleted for good, unless an experiment still needs it.")
    return list(dict.fromkeys(notes))


def _measure_notes(connection: Connection, measure: Measure) -> list[str]:
    cap = definitions.metric(connection, measure.metric).cap
    if measure.statistic.kind == "over" and cap is not None and cap <= measure.statistic.parameter:
        return [f"{measure} can count nobody: values above the cap of {plain_number(cap)} count as the cap."]
    return _unknown_metric(connection, measure.metric)


def _unknown_metric(connection: Connection, name: str) -> list[str]:
    if is_known(connection, name):
        return []
    return [
        f"The metric {name!r} is not known yet.{suggestion(name, known_metrics(connection))} "
        f"Send its events, or register it with `quantab metric add {shell_word(name)}`, "
        "and a `--unit` if it is a measurement."
    ]
