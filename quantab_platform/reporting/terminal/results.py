"""Results and analyses as plain text, 80 columns wide."""

from collections.abc import Iterable
from itertools import chain

from quantab_platform.analysis.model import Analysis, Standing
from quantab_platform.analysis.recommendation import Recommendation
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.text import counted
from quantab_platform.reporting.terminal.layout import INDENT, Text, columns, fields, paragraphs, wrap
from quantab_platform.stats.results import Result
from quantab_platform.words import health as health_words
from quantab_platform.words import sentences
from quantab_platform.words import views as view_words
from quantab_platform.words.curves import CurveView, views
from quantab_platform.words.numbers import (
    PROPORTION,
    Scale,
    changes,
    confidence,
    levelling,
    levels,
    p_value,
)
from quantab_platform.words.outlook import describe_outlook
from quantab_platform.words.segments import SHARED_NOTES, Breakdown, breakdowns


def render_results(results: Iterable[Result]) -> Text:
    """A block for each result, with no metric to give it a unit or a direction."""
    return paragraphs(*(_result(result, None, withheld=False) for result in results))


def render_analysis(analysis: Analysis) -> Text:
    """The recommendation or verdict, then the results or guardrails, segments, health and provenance."""
    withheld = not analysis.trustworthy
    findings = [_standing(standing, analysis) for standing in analysis.standings] or [
        _result(
            result, sentences.metric_of(analysis, result), withheld, sentences.where_harmed(analysis, result)
        )
        for result in analysis.results
    ]
    return paragraphs(
        recommendation_lines(analysis.experiment, analysis.recommendation)
        if analysis.recommendation
        else [wrap(f"{analysis.experiment}: {sentences.verdict(analysis).sentence}")],
        *findings,
        _outlook(analysis),
        *(_curve(view, withheld) for view in views(analysis) if analysis.request.curves),
        *(_breakdown(breakdown, analysis) for breakdown in breakdowns(analysis)),
        fields((("Note", note.message) for note in analysis.notes), ""),
        _health(analysis),
        fields(health_words.provenance(analysis).items(), ""),
    )


def _outlook(analysis: Analysis) -> list[str]:
    said = describe_outlook(analysis)
    return ["Time left", *(wrap(sentence, INDENT) for sentence in said)] if said else []


def recommendation_lines(key: str, found: Recommendation) -> list[str]:
    facts = [
        ("size", found.size and f"{found.measure} {found.size}"),
        *(("against", reason) for reason in found.reasons),
        ("next", found.next_step),
        ("method", found.method),
    ]
    return [
        wrap(f"{key}: {found.headline}. {found.sentence}"),
        *fields((label, text) for label, text in facts if text),
    ]


def _result(result: Result, metric: Metric | None, withheld: bool, more: str = "") -> list[str]:
    sentence = sentences.describe(result, metric, withheld=withheld) + more
    return [
        _title(result, "UNTRUSTWORTHY" if withheld or result.note("untrustworthy") else ""),
        wrap(sentence, INDENT),
        *_numbers(result, metric),
    ]


def _standing(standing: Standing, look: Analysis) -> list[str]:
    metric, withheld = sentences.metric_of(look, standing.result), not look.trustworthy
    said = [
        sentences.describe_standing(standing, metric, withheld=withheld, over=look.is_over),
        sentences.describe_reach(standing, metric),
    ]
    return [
        _title(standing.result, standing.state.upper() + (", UNTRUSTWORTHY" if withheld else "")),
        wrap(" ".join(filter(None, said)), INDENT),
        *_numbers(
            standing.result,
            metric,
            ("tolerance", str(standing.guardrail.tolerance)),
            ("view", view_words.name(standing)),
        ),
    ]


def _title(result: Result, mark: str) -> str:
    title = f"{sentences.measure_name(result)}, {sentences.pairing(result)}"
    return wrap(f"{title}: {mark}" if mark else title)


def _numbers(result: Result, metric: Metric | None, *extra: tuple[str, str]) -> list[str]:
    arms = [
        (arm.variant, level, counted(arm.users, "user"), counted(arm.events, "event"))
        for arm, level in zip((result.control, result.treatment), levels(result, metric), strict=True)
    ]
    is_of_users = result.statistic == PROPORTION or (metric and metric.per_user)
    shown = [arm[:-1] if is_of_users else arm for arm in arms]
    facts = [
        *changes(result, metric),
        *([("levels", said)] if (said := levelling(result, metric)) else []),
        *extra,
        ("method", sentences.describe_method(result.method, result.alpha)),
    ]
    facts += [("note", note.message) for note in result.notes]
    return [*columns(shown, right=(1, 2, 3), indent=INDENT), *fields(facts)]


def _curve(view: CurveView, withheld: bool) -> list[str]:
    band = f"a {confidence(view.curve.alpha)} band for all percentiles at once"
    return [
        wrap(f"{view.metric.name} at each percentile{': UNTRUSTWORTHY' if withheld else ''}"),
        *([] if withheld else [wrap(view.sentence, INDENT)]),
        *columns([view.headings, *view.rows] if view.points else [], right=(1, 2), indent=INDENT),
        *fields([("method", f"{sentences.describe_method(view.curve.method)}; {band}")]),
    ]


def _breakdown(breakdown: Breakdown, analysis: Analysis) -> list[str]:
    first, metric = breakdown.first, sentences.metric_of(analysis, breakdown.first)
    rows = [(breakdown.dimension, "users", first.control.variant, "difference", "p", "")]
    remarks = []
    for value, result in breakdown.cells:
        scale, tone = (
            Scale.of(result, metric),
            sentences.tone(result, metric, withheld=not analysis.trustworthy),
        )
        users = f"{result.control.users + result.treatment.users:,}"
        change, mark = (
            scale.interval(result.difference),
            tone if tone in sentences.CLEAR else "",
        )
        rows.append(
            (value, users, scale.level(result.control.estimate), change, p_value(result.p_value), mark)
        )
        if result.difference is None:
            remarks.append(
                ("note", f"{value}: {sentences.describe(result, metric, withheld=not analysis.trustworthy)}")
            )
        remarks += [
            ("note", f"{value}: {note.message}") for note in result.notes if note.code not in SHARED_NOTES
        ]
    method = ("method", sentences.describe_method(first.method, first.alpha, shared=True))
    return [
        wrap(f"{breakdown.title}: exploratory{'' if analysis.trustworthy else ', UNTRUSTWORTHY'}"),
        *([wrap(breakdown.finding, INDENT)] if analysis.trustworthy else []),
        *columns(rows, right=(1, 2, 4), indent=INDENT),
        *fields([method, *remarks]),
    ]


def _health(analysis: Analysis) -> list[str]:
    health = analysis.health
    state = (
        "UNTRUSTWORTHY" if not health.trustworthy else "warnings" if health.problems else "no problems found"
    )
    checks = [(check.name, check.status, check.detail) for check in health_words.checks(health)]
    return [
        f"Health: {state}",
        *fields(("problem", problem.message) for problem in health.problems),
        *columns(checks, indent=INDENT),
        *fields([("method", health_words.METHOD)]),
        *columns(chain(*health_words.users(health)), right=(1, 2, 3), indent=INDENT),
        *(wrap(f"{line}.", INDENT) for line in health_words.left_out(health, analysis.results)),
    ]
