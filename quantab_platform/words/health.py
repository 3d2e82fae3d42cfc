"""An analysis's health and provenance in words, for terminals and pages alike."""

from collections.abc import Iterable
from dataclasses import dataclass

from quantab_platform.analysis.model import Analysis, Health, HealthCheck, MetricHealth
from quantab_platform.domain.times import brief_time
from quantab_platform.stats.results import Result
from quantab_platform.words.numbers import counted, p_statement, percent

METHOD = "sequential tests on users, which fail below p = 0.001"
_DROP_REASONS = {
    "outside_window": "outside the window",
    "unusable_time": "without a usable time",
    "missing_variant": "without a variant",
    "missing_id": "without the experiment's id",
    "not_exposed": "from users who were not exposed",
    "excluded_user": "from users who were left out",
    "before_exposure": "before the user's exposure",
    "after_window": "after the metric's window",
    "paused": "while the experiment was stopped",
}
_USED_AS_HISTORY = {
    "before_exposure": "before the user's exposure, and used as history to narrow the intervals"
}


@dataclass(frozen=True)
class CheckLine:
    name: str
    status: str
    detail: str = ""


def checks(health: Health) -> list[CheckLine]:
    tests = [("Sample ratio", health.srm), ("Split steady over time", health.steady_split)]
    tests += [(f"Share of users with {name}", each.measured_share) for name, each in health.metrics.items()]
    repeats = [CheckLine(f"A/A check of {measure}", status) for measure, status in health.aa.items()]
    return [_test_line(name, check) for name, check in tests] + repeats


def users(health: Health) -> list[list[tuple[str, ...]]]:
    """A table for each metric, headings first: the users who entered, and those of them with an event."""
    tables = []
    for name, metric in health.metrics.items():
        rows: list[tuple[str, ...]] = [(f"{name} users", "exposed", "measured", "share")]
        for variant, exposed in health.exposed_users.items():
            measured = metric.measured_users.get(variant, 0)
            rows.append(
                (variant, f"{exposed:,}", f"{measured:,}", percent(measured / exposed if exposed else None))
            )
        tables.append(rows)
    return tables


def left_out(health: Health, results: Iterable[Result]) -> list[str]:
    """A line for each kind of user, exposure or event that does not count as it was sent."""
    adjusted = {result.metric for result in results if result.unadjusted}
    tallies = [
        (health.multiple_exposures, "user", "left out for seeing several variants"),
        *(
            (users, "user", f"left out for the unknown variant {variant!r}")
            for variant, users in health.unknown_variants.items()
        ),
        (health.exposures_missing_id, "exposure", "without the experiment's id"),
        *((count, "exposure", _DROP_REASONS[reason]) for reason, count in health.exposures_dropped.items()),
        (health.exposures_after_stop, "exposure", "after the stop"),
    ]
    lines = [f"{counted(count, noun)} {what}" for count, noun, what in tallies if count]
    return lines + [
        line
        for name, metric in health.metrics.items()
        for line in _events_left_out(name, metric, name in adjusted)
    ]


def provenance(analysis: Analysis) -> dict[str, str]:
    start = brief_time(analysis.start) if analysis.start else "the first exposure"
    window = f"{start} to {brief_time(analysis.end)}" if analysis.end else f"from {start}"
    source = analysis.source.get("name")
    facts = {
        "Window": window + (f" (phase {analysis.phase})" if analysis.phase > 1 else ""),
        "Filter": ", ".join(f"{name}={value}" for name, value in analysis.request.where.items()),
        "Only": " ".join(
            f"{word} {brief_time(time)}"
            for word, time in (("since", analysis.request.since), ("until", analysis.request.until))
            if time
        ),
        "Newest event": brief_time(analysis.newest_event) if analysis.newest_event else "none yet",
        "Analysed": brief_time(analysis.created)
        + ("" if analysis.id is None else f", stored as {analysis.id}"),
        "Data": f"source {source}" if source else f"commit {analysis.commit}",
        "Version": f"quantab {analysis.version}",
    }
    return {label: fact for label, fact in facts.items() if fact}


def _test_line(name: str, check: HealthCheck) -> CheckLine:
    return CheckLine(name, check.status, "" if check.p_value is None else p_statement(check.p_value))


def _events_left_out(name: str, metric: MetricHealth, adjusted: bool) -> list[str]:
    reasons = _DROP_REASONS | (_USED_AS_HISTORY if adjusted else {})
    lines = [
        f"{counted(count, name + ' event')} not counted: {reasons.get(reason, reason)}"
        for reason, count in metric.dropped.items()
        if count
    ]
    if any(metric.capped.values()):
        arms = ", ".join(f"{count:,} in {variant}" for variant, count in metric.capped.items())
        lines.append(f"{name} events counted at the cap: {arms}")
    return lines
