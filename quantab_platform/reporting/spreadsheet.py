"""A report as CSV: a row for each thing on the page that has a number, told apart by `kind`."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from quantab_platform.analysis.model import Segment, Standing
from quantab_platform.domain.codec import encode
from quantab_platform.domain.text import printable
from quantab_platform.reporting import grid
from quantab_platform.reporting.content import ReportContent
from quantab_platform.stats.results import Result
from quantab_platform.words import aa, curves, health, sentences, views
from quantab_platform.words.numbers import Scale, agreeing, is_share
from quantab_platform.words.outlook import describe_outlook

Row = dict[str, Any]

_ARM_FIELDS = ("variant", "users", "events", "estimate")
_BOUNDS = ("estimate", "low", "high")
# Release 0.1.0's columns come first, in their order.
COLUMNS = (
    *("experiment", "kind", "dimension", "segment", "metric", "statistic", "unit", "status", "verdict"),
    *(f"{arm}_{name}" for arm in ("control", "treatment") for name in _ARM_FIELDS),
    *(f"{interval}_{name}" for interval in ("difference", "relative") for name in _BOUNDS),
    *("method_name", "method_version", "method_horizon"),
    *("p_value", "alpha", "tolerance", "state", "trustworthy", "exploratory", "summary", "notes"),
    *("analysis", "analysed", "role", "treatment_level", "view", "since", "at", "harm_is_relative"),
    *(f"{interval}_{name}" for interval in ("harm", "unadjusted", "rate") for name in _BOUNDS),
    *("detectable", "name", "value"),
)
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def render(report: ReportContent) -> bytes:
    text, analysis = io.StringIO(), report.analysis
    shared = {
        "experiment": analysis.experiment,
        "trustworthy": not report.is_withheld,
        "analysis": analysis.id,
        "analysed": analysis.created,
    }
    # Quoted text stays one cell even where a spreadsheet also splits on semicolons.
    writer = csv.DictWriter(text, COLUMNS, quoting=csv.QUOTE_NONNUMERIC, extrasaction="ignore")
    writer.writeheader()
    for rows in (_findings, _advice, _details, _curves, _past, _health, _checks):
        writer.writerows(_cells(encode(shared | row)) for row in rows(report))
    # Without a byte-order mark, Excel reads UTF-8 as the local code page.
    return text.getvalue().encode("utf-8-sig")


def _cells(row: Mapping[str, Any], prefix: str = "") -> Row:
    """One cell for each value, where `{"harm": {"low": 1}}` becomes `harm_low`."""
    cells: Row = {}
    for name, value in row.items():
        if isinstance(value, Mapping):
            cells |= _cells(value, f"{prefix}{name}_")
        elif isinstance(value, str):
            text = printable(value)
            cells[prefix + name] = f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
        else:
            cells[prefix + name] = str(value).lower() if isinstance(value, bool) else value
    return cells


def _findings(report: ReportContent) -> Iterator[Row]:
    analysis, look = report.analysis, report.look
    for result in analysis.results:
        yield _result(report, "result", result) | {"role": grid.role(result)}
    yield from _segments(report, "segment", analysis.segments)
    for standing in look.standings:
        said = views.describe(standing, look.metrics[standing.guardrail.measure.metric], look)
        yield _standing(report, "guardrail", standing) | {"summary": said}


def _advice(report: ReportContent) -> Iterator[Row]:
    found = report.recommendation
    yield {
        "kind": "recommendation",
        **_measure(found.measure or ""),
        "treatment_variant": found.variant,
        "state": found.action,
        "difference": found.difference,
        "relative": found.relative,
        "summary": f"{found.headline}. {found.sentence}",
        "notes": " ".join(found.reasons),
    }
    if outlook := report.analysis.outlook:
        said = " ".join(describe_outlook(report.analysis))
        yield {
            "kind": "outlook",
            "state": outlook.until,
            "name": "days",
            "value": outlook.days,
            "summary": said,
        }


def _details(report: ReportContent) -> Iterator[Row]:
    analysis, daily = report.analysis, report.daily
    for result in analysis.results:
        if result.like_for_like:
            yield _result(report, "like-for-like", result.like_for_like)
    yield from _segments(report, "harmed", (segment for _, segment in report.harmed))
    if daily:
        yield from _segments(report, "day", daily.segments)
    for source in filter(None, (analysis, daily)):
        for test in source.segment_tests:
            found = {"dimension": source.request.by, "p_value": test.p_value, "alpha": test.alpha}
            yield {
                "kind": "segment-test",
                **_measure(test.measure),
                "treatment_variant": test.variant,
                **found,
            }


def _curves(report: ReportContent) -> Iterator[Row]:
    for view in curves.views(report.analysis):
        for point in view.points:
            yield {
                "kind": "curve",
                "metric": view.metric.name,
                "statistic": point.statistic,
                "unit": view.metric.unit,
                "control": {"variant": view.control, "estimate": point.control},
                "treatment": {"variant": view.treatment, "estimate": point.treatment},
                "treatment_level": agreeing(point.control, point.treatment, point.difference),
                "difference": point.difference,
                "relative": point.relative,
                "method": view.curve.method,
                "alpha": view.curve.alpha,
                "notes": point.reason,
            }


def _past(report: ReportContent) -> Iterator[Row]:
    for at, standing in report.record.looks:
        yield _standing(report, "look", standing) | {"at": at, "verdict": None, "summary": None}
    for at, result in report.record.analyses:
        yield _result(report, "earlier", result) | {"at": at, "verdict": None, "summary": None}
    for event in report.record.events:
        yield {
            "kind": "event",
            "at": event.at,
            "state": event.kind,
            "summary": event.text,
            "name": event.author,
        }


def _health(report: ReportContent) -> Iterator[Row]:
    found = report.look.health
    for name, check in health.tests(found):
        yield {"kind": "health", "name": name, "status": check.status, "p_value": check.p_value}
    for problem in found.problems:
        yield {"kind": "problem", "name": problem.code, "summary": problem.message}
    counts = [("", "exposed users", found.exposed_users)]
    counts += [(name, "measured users", each.measured_users) for name, each in found.metrics.items()]
    for metric, name, by_variant in counts:
        for variant, users in by_variant.items():
            yield {
                "kind": "count",
                "metric": metric,
                "treatment_variant": variant,
                "name": name,
                "value": users,
            }
    for count, what in health.tallies(found, report.analysis.results):
        yield {"kind": "count", "name": what, "value": count}


def _checks(report: ReportContent) -> Iterator[Row]:
    for at, check in report.record.checks:
        about = {"metric": check.metric, "statistic": check.statistic, "method": check.method, "at": at}
        yield {
            **about,
            "kind": "aa",
            "status": check.status,
            "control": {"users": check.users, "events": check.events},
            "rate": check.rate_interval,
            "alpha": check.alpha,
            "summary": aa.describe_aa(check),
        }
        numbers = {name: getattr(check, name) for name in ("splits", "hits", "fails_at", "naive_rate")}
        for name, value in (*numbers.items(), *aa.bins(check)):
            yield {**about, "kind": "aa-detail", "name": name, "value": value}


def _measure(name: str) -> Row:
    metric, _, statistic = name.rpartition(":")
    return {"metric": metric, "statistic": statistic}


def _segments(report: ReportContent, kind: str, segments: Iterable[Segment]) -> Iterator[Row]:
    for segment in segments:
        for result in segment.results:
            yield _result(report, kind, result) | {"dimension": segment.dimension, "segment": segment.value}


def _standing(report: ReportContent, kind: str, standing: Standing) -> Row:
    return _result(report, kind, standing.result) | {
        "tolerance": str(standing.guardrail.tolerance),
        "harm_is_relative": standing.relative,
        **{name: getattr(standing, name) for name in ("state", "view", "since", "harm", "detectable")},
    }


def _result(report: ReportContent, kind: str, result: Result) -> Row:
    metric, withheld = report.metrics.get(str(result.metric)), report.is_withheld
    unit = metric and metric.unit
    if Scale.for_result(result, metric) == Scale.share():
        unit = (
            "share of users"
            if is_share(result.statistic) or (metric and metric.per_user)
            else "share of events"
        )
    return result.to_dict() | {
        "kind": kind,
        "unit": unit,
        "treatment_level": agreeing(result.control.estimate, result.treatment.estimate, result.difference),
        "verdict": sentences.tone(result, metric, withheld=withheld),
        "trustworthy": not (withheld or result.note("untrustworthy")),
        "exploratory": sentences.is_exploratory(result),
        "summary": sentences.describe(result, metric, withheld=withheld),
        "notes": " ".join(note.message for note in result.notes),
    }
