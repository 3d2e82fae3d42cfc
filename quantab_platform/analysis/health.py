"""Whether an experiment's data can be trusted, and what is wrong if not."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from quantab_platform.analysis.context import Context
from quantab_platform.analysis.model import Health, HealthCheck, MetricHealth
from quantab_platform.analysis.problems import DROPPED, in_words
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.text import counted, shell_word
from quantab_platform.domain.times import brief_time, duration_us, from_us, to_us
from quantab_platform.evidence.protocol import EventCounts
from quantab_platform.ingest.fields import MAX_AHEAD_US
from quantab_platform.stats import health as tests
from quantab_platform.stats import low_values
from quantab_platform.stats.results import NO_ZEROS, Note, Result
from quantab_platform.store import aa_checks
from quantab_platform.store.events import streams
from quantab_platform.store.imports import imports

MAX_MULTIPLE_SHARE = 0.01
# An import commits several times a second, so one that has been silent this long was interrupted.
_IMPORT_SILENCE = timedelta(minutes=1)
_MISSED_RARE_USERS = 30
_LOSSES = {
    "not_exposed": "are from users who were never exposed. Check that events and exposures spell ids alike",
    "before_exposure": "came before their user's exposure. Check the time zones, or set --lookback",
    "missing_id": "lack the id that the experiment randomizes",
    "excluded_user": "are from users who saw several variants, or an unknown one",
    "unreadable": "have no usable value or time",
}
_USUAL_LOSSES = ("not_exposed", "before_exposure")


def is_stale(experiment: Experiment, newest: datetime | None, now: datetime) -> bool:
    """Whether a feed whose newest event is this old had gone quiet, by now or by the window's end."""
    until = min(now, experiment.window().end or now)
    return newest is not None and until - newest > experiment.quiet_after


def assess(context: Context, counts: Mapping[str, EventCounts], own_results: Sequence[Result]) -> Health:
    """`own_results` are those of the experiment's declared measures, which a live A/A must not tell apart."""
    exposed, weights = context.evidence.exposed(), context.window.weights
    users = list(exposed.users.values())
    unfinished = _unfinished_imports(context)
    health = Health(
        srm=_check(tests.sample_ratio(users, weights) if weights and any(users) else None),
        steady_split=_check(tests.steady_split(exposed.entries)),
        exposed_users=dict(exposed.users),
        multiple_exposures=exposed.multiple,
        unknown_variants=dict(exposed.unknown),
        exposures_missing_id=exposed.missing_id,
        exposures_dropped=dict(exposed.dropped),
        exposures_after_stop=exposed.after_stop,
        first_exposure=_time(exposed.first_us),
        newest_exposure=_time(exposed.newest_us),
        newest_exposure_after_stop=_time(exposed.newest_after_stop_us),
        metrics={name: _metric_health(context.metrics[name], found) for name, found in counts.items()},
        aa=_aa_verdicts(context),
        importing=any(context.now - from_us(record.touched_us) < _IMPORT_SILENCE for record in unfinished),
        unfinished_until=max(
            (from_us(record.last_us or to_us(context.now) + MAX_AHEAD_US) for record in unfinished),
            default=None,
        ),
    )
    problems = (
        *_split_problems(context, health),
        *_aa_problems(context, health, own_results),
        *map(_import_problem, unfinished),
        *_exposure_problems(context.experiment, health),
        *(
            problem
            for name, metric in health.metrics.items()
            for problem in (
                *_metric_problems(context, name, metric),
                *_value_problems(context.metrics[name], counts[name]),
            )
        ),
    )
    return replace(health, problems=problems)


def marked(result: Result, health: Health, metric: Metric) -> Result:
    """The result with the notes that travel with it, if its data failed a check or leaves most users out."""
    own = health.metrics.get(metric.name)
    if result.note(NO_ZEROS.code):
        others = (note for note in result.notes if note.code != NO_ZEROS.code)
        advice = Note(NO_ZEROS.code, f"{NO_ZEROS.message} {_per_user_advice(metric)}")
        result = replace(result, notes=(*others,) if metric.per_user else (*others, advice))
    failed = {problem.code for problem in health.withholding}
    if own and own.compares_unlike_users:
        failed.add("rare-share")
    if not failed:
        return result
    message = f"The data failed a check ({in_words(failed)}), so the verdict is withheld."
    return result.with_notes(Note("untrustworthy", message))


def is_quiet(
    experiment: Experiment,
    metric: Metric,
    found: MetricHealth,
    since: datetime,
    start: datetime,
    now: datetime,
) -> bool:
    """Whether a feed with no event since some time has stopped. A rare one must also lack many users."""
    window = experiment.window()
    now = min(now, window.end or now)
    # No event counts during a pause, so that time shows nothing.
    since += sum(
        (each.end - max(each.start, since) for each in window.pauses if each.end > since), timedelta()
    )
    expected = found.would_have_brought(now - since, now - start) >= _MISSED_RARE_USERS
    return is_stale(experiment, since, now) and (
        expected or not (metric.per_user or (found.is_rare and any(found.events.values())))
    )


def _per_user_advice(metric: Metric) -> str:
    name, stream = shell_word(f"{metric.stream}_rate"), shell_word(metric.stream)
    return (
        f"To count every exposed user, run `quantab metric add {name} --from "
        f"{stream} --per-user any`, and use {name}:mean."
    )


def _check(p_value: float | None) -> HealthCheck:
    return (
        HealthCheck("not-checked")
        if p_value is None
        else HealthCheck("fail" if p_value < tests.ALPHA else "pass", p_value)
    )


def _time(microseconds: int | None) -> datetime | None:
    return None if microseconds is None else from_us(microseconds)


def _metric_health(metric: Metric, counts: EventCounts) -> MetricHealth:
    measured = [counts.users[variant] for variant in counts.exposed]
    return MetricHealth(
        exposed_users=dict(counts.exposed),
        measured_users=dict(counts.users),
        events=dict(counts.events),
        capped=dict(counts.capped),
        dropped=dict(counts.dropped),
        # For a per-user metric, that share is the outcome.
        measured_share=_check(
            None if metric.per_user else tests.event_coverage(list(counts.exposed.values()), measured)
        ),
        newest_event=_time(counts.newest_us),
        fresh_until={variant: _time(arm.fresh_us) for variant, arm in counts.presence.items()},
    )


def _aa_verdicts(context: Context) -> dict[str, str]:
    current = set(map(str, context.experiment.all_measures))
    verdicts = aa_checks.latest(context.connection, context.experiment.key, context.as_of)
    return {verdict.measure: verdict.status for verdict in verdicts if verdict.measure in current}


def _unfinished_imports(context: Context) -> list[imports.Import]:
    connection, experiment = context.connection, context.experiment
    unfinished = imports.unfinished(connection) if experiment.source is None and context.as_of is None else []
    if not unfinished:
        return []
    window, entered_us = context.window, context.evidence.exposed().first_us
    start_us, end_us = (
        to_us(window.start) if window.start else 0,
        to_us(window.end) if window.end else math.inf,
    )
    # A file matters only if some of its rows could count: a backfill of last year does not.
    counts_from = {("exposures", experiment.key): start_us} | {
        ("events", metric.stream): (entered_us or start_us) - duration_us(experiment.lookback)
        for metric in context.metrics.values()
    }
    since = {
        stream.id: counts_from[stream.kind, stream.name]
        for stream in streams.listing(connection)
        if (stream.kind, stream.name) in counts_from
    }
    return [
        record
        for record in unfinished
        for ids in [imports.stream_ids(connection, record.id) & since.keys()]
        if (record.first_us or 0) < end_us
        and any((record.last_us or math.inf) >= since[each] for each in ids)
    ]


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def _dropped(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {DROPPED.get(reason, reason)}" for reason, count in counts.items())


def _split_problems(context: Context, health: Health) -> Iterator[Note]:
    key = shell_word(context.experiment.key)
    if health.srm.status == "fail":
        declared = ", ".join(map(str, context.window.variants))
        yield Note(
            "sample-ratio",
            f"The users ({_listed(health.exposed_users)}) do not fit the declared split ({declared}). "
            "Look for exposures that one variant loses, at a redirect for example.",
        )
    if health.steady_split.status == "fail":
        yield Note(
            "split-drift",
            "The split between variants changed over time, so the arms did not see the same days. "
            f"If it was changed on purpose, record when with `quantab experiment phase {key} --start TIME`.",
        )


def _aa_problems(context: Context, health: Health, own_results: Sequence[Result]) -> Iterator[Note]:
    if failed := [measure for measure, status in health.aa.items() if status == "fail"]:
        yield Note(
            "aa-failed",
            f"On random splits of one arm, {', '.join(failed)} came out significant too often. "
            f"See `quantab aa {shell_word(context.experiment.key)}`.",
        )
    if context.experiment.live_aa and (found := [result for result in own_results if result.significant]):
        measures = "; ".join(map(_finding, found))
        yield Note(
            "live-aa-difference",
            f"The variants of this live A/A test should be the same, but differ on {measures}. "
            "Check how the product assigns users and logs events.",
        )


def _finding(result: Result) -> str:
    bounds = result.difference
    size = f" by {bounds.estimate:+.4g} [{bounds.low:+.4g}, {bounds.high:+.4g}]" if bounds else ""
    return f"{result.metric}:{result.statistic}{size} ({result.method.name})"


def _import_problem(record: imports.Import) -> Note:
    undo = f"run `quantab ingest undo {record.id}`"
    state, advice = (
        ("loaded", f"load the file again, or {undo}") if record.state == "running" else ("undone", undo)
    )
    return Note(
        "import-unfinished",
        f"Import {record.id} of {record.source} is only partly {state}. If it was interrupted, {advice}.",
    )


def _exposure_problems(experiment: Experiment, health: Health) -> Iterator[Note]:
    entered = sum(health.exposed_users.values())
    if health.multiple_exposures > MAX_MULTIPLE_SHARE * (entered + health.multiple_exposures):
        yield Note(
            "multiple-exposures",
            f"{counted(health.multiple_exposures, 'user')} saw more than one variant, "
            f"which is over {MAX_MULTIPLE_SHARE:.0%}. "
            "They are left out. Check that assignment is sticky, and uses the id that is logged.",
        )
    if health.unknown_variants:
        yield Note(
            "unknown-variants",
            "Users in variants that the experiment does not declare are left out: "
            f"{_listed(health.unknown_variants)}.",
        )
    if health.exposures_missing_id:
        yield Note(
            "missing-id",
            f"{counted(health.exposures_missing_id, 'exposure')} had no {experiment.id_column}, "
            "which this experiment randomizes, and did not count.",
        )
    if health.exposures_dropped:
        yield Note(
            "unusable-exposures",
            f"Some of the source's exposures are left out ({_dropped(health.exposures_dropped)}). "
            "Each needs a variant, and a time from 1980 until a day from now.",
        )
    if health.newest_exposure is None:
        yield Note(
            "no-exposures",
            "No exposure lies in the experiment's window. Send some, or load them with "
            f"`quantab ingest exposures FILE --experiment {shell_word(experiment.key)}`.",
        )


def _metric_problems(context: Context, name: str, metric: MetricHealth) -> Iterator[Note]:
    if metric.measured_share.status == "fail":
        shares = ", ".join(
            f"{variant} {metric.measured_users[variant] / users:.1%}"
            for variant, users in metric.exposed_users.items()
            if users
        )
        found = f"The share of exposed users with any {name} event differs by variant ({shares})."
        if metric.is_rare:
            advice = _per_user_advice(context.metrics[name])
            yield Note("rare-share", f"{found} So its own results compare unlike users. {advice}")
        else:
            yield Note(
                "measured-share", f"{found} A variant that breaks the page, or the measuring, sends fewer."
            )
    exposed, used = sum(metric.exposed_users.values()), sum(metric.events.values())
    lost = {reason: count for reason, count in metric.dropped.items() if reason in _LOSSES}
    # Events of other users are usual. They are a fault only if the exposed users mostly have none.
    if context.metrics[name].per_user or not metric.is_rare:
        lost = {reason: count for reason, count in lost.items() if reason not in _USUAL_LOSSES}
    if exposed and not used:
        why = (
            f"all were dropped ({_dropped(metric.dropped)})"
            if metric.dropped
            else "none has arrived. Check its name with `quantab metric list`"
        )
        yield Note("no-events", f"No event of {name} counts: {why}.")
    elif exposed and sum(lost.values()) > used:
        worst = max(lost, key=lost.__getitem__)
        yield Note(
            "events-left-out",
            f"Most {name} events do not count: {used:,} do, and {lost[worst]:,} {_LOSSES[worst]}.",
        )
    start = from_us(context.evidence.exposed().opened_us or 0)
    stale = stale_feed(context.experiment, context.metrics[name], metric, start, context.now)
    if stale and context.window.phase == context.experiment.phase_count:
        yield stale


def stale_feed(
    experiment: Experiment, metric: Metric, found: MetricHealth, start: datetime, now: datetime
) -> Note | None:
    """The problem with a metric that some variant has stopped sending, in a window that opened at `start`."""
    stale = [
        (since, variant)
        for variant, since in found.fresh_until.items()
        if since and is_quiet(experiment, metric, found, since, start, now)
    ]
    # With a per-user metric, one variant's silence is the outcome. Only that of all is the feed's.
    if not stale or (metric.per_user and len(stale) < sum(map(bool, found.fresh_until.values()))):
        return None
    since, variant = min(stale)
    return Note(
        "stale",
        f"Next to no user in {variant} has sent a {metric.name} event that counts since {brief_time(since)}. "
        "The feed may have stopped.",
    )


def _value_problems(metric: Metric, counts: EventCounts) -> Iterator[Note]:
    declare = f"quantab metric set {shell_word(metric.stream)} --failure-value"
    return low_values.problems(
        metric, counts.users, counts.presence, lambda value: f"run `{declare} {value}`"
    )
