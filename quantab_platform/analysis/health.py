"""Whether an experiment's data can be trusted, and what is wrong if not."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from quantab_platform.analysis.context import Context
from quantab_platform.analysis.model import Health, HealthCheck, MetricHealth
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.times import brief_time, from_us
from quantab_platform.evidence.protocol import EventCounts
from quantab_platform.stats import health as tests
from quantab_platform.stats.results import Note, Result
from quantab_platform.store import aa_checks
from quantab_platform.store.events import streams
from quantab_platform.store.imports import imports

MAX_MULTIPLE_SHARE = 0.01
# An import commits several times a second, so one that has been silent this long was interrupted.
_IMPORT_SILENCE = timedelta(minutes=1)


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
        exposures_after_stop=exposed.after_stop,
        newest_exposure=_time(exposed.newest_us),
        newest_exposure_after_stop=_time(exposed.newest_after_stop_us),
        metrics={name: _metric_health(found) for name, found in counts.items()},
        aa=_aa_verdicts(context),
        importing=any(context.now - from_us(record.touched_us) < _IMPORT_SILENCE for record in unfinished),
    )
    problems = (
        *_split_problems(context, health),
        *_aa_problems(context, health, own_results),
        *map(_import_problem, unfinished),
        *_exposure_problems(context.experiment, health),
        *(
            problem
            for name, metric in health.metrics.items()
            for problem in _metric_problems(context, name, metric)
        ),
    )
    return replace(health, problems=problems)


def marked(result: Result, health: Health) -> Result:
    """The result with a note that travels with it, if its data failed a check."""
    if health.trustworthy:
        return result
    failed = ", ".join(sorted({problem.code for problem in health.withholding}))
    return result.with_notes(
        Note("untrustworthy", f"The data failed a check ({failed}), so the verdict is withheld.")
    )


def _check(p_value: float | None) -> HealthCheck:
    return (
        HealthCheck("not-checked")
        if p_value is None
        else HealthCheck("fail" if p_value < tests.ALPHA else "pass", p_value)
    )


def _time(microseconds: int | None) -> datetime | None:
    return None if microseconds is None else from_us(microseconds)


def _metric_health(counts: EventCounts) -> MetricHealth:
    measured = [counts.users[variant] for variant in counts.exposed]
    return MetricHealth(
        exposed_users=dict(counts.exposed),
        measured_users=dict(counts.users),
        events=dict(counts.events),
        capped=dict(counts.capped),
        dropped=dict(counts.dropped),
        measured_share=_check(tests.event_coverage(list(counts.exposed.values()), measured)),
        newest_event=_time(counts.newest_us),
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
    read = [streams.find(connection, "events", metric.stream) for metric in context.metrics.values()]
    ids = {stream.id for stream in (*read, streams.find(connection, "exposures", experiment.key)) if stream}
    return [record for record in unfinished if ids & imports.stream_ids(connection, record.id)]


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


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
            f"{health.multiple_exposures:,} users saw more than one variant, "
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
            f"{health.exposures_missing_id:,} exposures have no {experiment.id_column}, "
            "which this experiment randomizes, and are left out.",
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
        yield Note(
            "measured-share",
            f"The share of exposed users with any {name} event differs by variant ({shares}). "
            "A variant that breaks the page, or the measuring, sends fewer.",
        )
    if metric.newest_event is None and any(metric.exposed_users.values()):
        why = (
            f"all were dropped ({_listed(metric.dropped)})"
            if metric.dropped
            else "none has arrived. Check its name with `quantab metric list`"
        )
        yield Note("no-events", f"No event of {name} counts: {why}.")
    latest = context.window.phase == context.experiment.phase_count
    if latest and metric.newest_event and is_stale(context.experiment, metric.newest_event, context.now):
        yield Note(
            "stale",
            f"The newest {name} event that counts is from {brief_time(metric.newest_event)}. "
            "The feed may have stopped.",
        )
