"""An analysis's health and provenance in words, for terminals and pages alike."""

from collections.abc import Iterable
from dataclasses import dataclass

from quantab_platform.analysis.model import Analysis, Health, HealthCheck
from quantab_platform.analysis.problems import DROPPED
from quantab_platform.domain.times import brief_time
from quantab_platform.stats.results import Result
from quantab_platform.words.numbers import p_statement, percent

METHOD = "sequential tests on users, which fail below p = 0.001"
# These were never this experiment's. Where they hide a fault, that is a problem with a message of its own.
_OTHER_TRAFFIC = ("outside_window", "not_exposed")


@dataclass(frozen=True)
class CheckLine:
    name: str
    status: str
    detail: str = ""


def tests(health: Health) -> list[tuple[str, HealthCheck]]:
    """The tests that apply. That of a per-user metric's share does not, since the share is its outcome."""
    shares = [(f"Share of users with {name}", each.measured_share) for name, each in health.metrics.items()]
    return [
        ("Sample ratio", health.srm),
        ("Split steady over time", health.steady_split),
        *(each for each in shares if each[1].status != "not-checked"),
    ]


def checks(health: Health) -> list[CheckLine]:
    """An A/A check that lacked data says nothing of the data that there is now."""
    done = {measure: status for measure, status in health.aa.items() if status != "insufficient-data"}
    repeats = [CheckLine(f"A/A check of {measure}", status) for measure, status in done.items()]
    return [_test_line(name, check) for name, check in tests(health)] + repeats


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


def tallies(health: Health, results: Iterable[Result]) -> list[tuple[int, str]]:
    """Each kind of user, exposure or event that does not count as it was sent, with its number."""
    adjusted = {result.metric for result in results if result.unadjusted}
    found = [
        (health.multiple_exposures, "user", "left out for seeing several variants"),
        *(
            (users, "user", f"left out for the unknown variant {variant!r}")
            for variant, users in health.unknown_variants.items()
        ),
        (health.exposures_missing_id, "exposure", "without the experiment's id"),
        *((count, "exposure", DROPPED[reason]) for reason, count in health.exposures_dropped.items()),
        (health.exposures_after_stop, "exposure", "after the stop"),
    ]
    for name, metric in health.metrics.items():
        for reason, count in metric.dropped.items():
            if reason == "before_exposure" and name in adjusted:
                found.append((count, f"{name} event", "from before the user's exposure, used as history"))
            elif reason not in _OTHER_TRAFFIC:
                found.append((count, f"{name} event", f"not counted: {DROPPED.get(reason, reason)}"))
        found += [
            (count, f"{name} event", f"counted at the cap in {arm}") for arm, count in metric.capped.items()
        ]
    return [(count, f"{noun}{'s' * (count != 1)} {what}") for count, noun, what in found if count]


def left_out(health: Health, results: Iterable[Result]) -> list[str]:
    return [f"{count:,} {what}" for count, what in tallies(health, results)]


def freshness(health: Health) -> list[str]:
    """For each metric, until when every variant's users have been sending it."""
    times = {name: each.whole_until for name, each in health.metrics.items()}
    return [f"{name} is fresh until {brief_time(until)}" for name, until in times.items() if until]


def narrowing(analysis: Analysis, phases: int) -> str:
    """The part of an experiment that an analysis is of: `phase 1 of 2, the events with device=mobile`."""
    facts = provenance(analysis)
    events = " ".join(
        filter(None, (f"with {facts['Filter']}" if "Filter" in facts else None, facts.get("Only")))
    )
    phase = f"phase {analysis.phase} of {phases}" if analysis.phase < phases else ""
    return ", ".join(filter(None, (phase, events and f"the events {events}")))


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
