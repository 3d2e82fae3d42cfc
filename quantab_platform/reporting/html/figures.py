"""The charts of a report."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from statistics import NormalDist, median_low

from quantab_platform.analysis.model import Standing
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.text import counted
from quantab_platform.domain.times import brief_time, parse_time
from quantab_platform.reporting.content import ReportContent
from quantab_platform.reporting.events import Event
from quantab_platform.reporting.html.charts import Axis, Canvas, Plot, Strip, extent
from quantab_platform.reporting.timeline import Point
from quantab_platform.stats.aa.result import AACheck
from quantab_platform.stats.results import Interval, Result
from quantab_platform.words import aa, sentences
from quantab_platform.words.curves import CurveView
from quantab_platform.words.numbers import Scale, span
from quantab_platform.words.segments import Breakdown

# Percentiles are spaced as normal scores, which gives the tail the room that it deserves.
_score = NormalDist().inv_cdf
_PERCENTILES = Axis(
    _score(0.04), _score(0.993), tuple((_score(n / 100), f"p{n}") for n in (5, 25, 50, 75, 90, 99))
)
_BAR_GAP = 0.003
_WIDEST_BAND = 5
# A finger cannot pick among more looks than this.
_MOST_SPOTS = 40


def difference_strips(results: Sequence[Result], metric: Metric | None) -> list[Strip | None]:
    """Results of one statistic on a shared axis."""
    scale = _scale(results, metric)
    axis = _change_axis(extent(each.difference for each in results), scale)
    fall, rise = sentences.direction_words(results[0].statistic, metric)
    ends = f"{scale.change_unit} {fall}".strip(), f"{scale.change_unit} {rise}".strip()
    return [
        Strip(Scale.of(each, metric).interval(each.difference), axis, each.difference, ends)
        if each.difference
        else None
        for each in results
    ]


def harm_strips(standings: Sequence[Standing], metric: Metric) -> list[Strip | None]:
    """One guardrail's harms, on an axis that those with the same scale share."""

    def strip(standing: Standing, harm: Interval) -> Strip:
        scale, limit = sentences.harm_scale(standing, metric), standing.allowed_harm(metric)
        alike = extent(each.harm for each in standings if each.relative == standing.relative)
        description = f"Harm {scale.interval(harm)}, against a tolerance of {standing.guardrail.tolerance}"
        return Strip(description, _change_axis([*alike, limit], scale), harm, ("benefit", "harm"), limit)

    return [strip(each, each.harm) if each.harm else None for each in standings]


def histories(report: ReportContent) -> list[tuple[Result, Plot]]:
    """How each guardrail's harm moved from look to look, breaches first; and then each other result."""
    analysis, record, plots = report.analysis, report.record, []
    breached = {each.subject for each in record.changes if each.state == "breached"}
    breached |= {each.subject for each in report.look.standings if each.state == "breached"}
    for standing in sorted(report.look.standings, key=lambda each: each.subject not in breached):
        metric = report.look.metrics[standing.guardrail.measure.metric]
        scale, limit = sentences.harm_scale(standing, metric), standing.allowed_harm(metric)
        trail = record.harms(standing, report.look)
        plots.append((standing.result, _history(trail, record.events, scale, "Harm", limit)))
    drawn = {sentences.comparison(result) for result, plot in plots if plot}
    for result in analysis.results:
        if sentences.comparison(result) not in drawn:
            scale = Scale.for_result(result, sentences.metric_of(analysis, result))
            plots.append(
                (result, _history(record.differences(result, analysis), record.events, scale, "Difference"))
            )
    return [(result, plot) for result, plot in plots if plot]


def _history(
    trail: Sequence[Point], events: Sequence[Event], scale: Scale, title: str, limit: float | None = None
) -> Plot | None:
    """Intervals over time, with the events by number. The wide first looks may run off it, but no breach."""
    known = [point.interval for point in trail if point.interval]
    breaches = [point for point in trail if point.state == "breached"]
    times = [*(point.at for point in trail), *(event.at for event in events)]
    if not known or (len(set(known)) < 2 and not breaches) or min(times) == max(times):
        return None
    limits = [] if limit is None else [limit]
    shown = [*known[len(known) // 4 :], *(point.interval for point in breaches)]
    y = _change_axis([*extent(shown), *(each.estimate for each in known), *limits], scale)
    canvas = Canvas(Axis.of_times(min(times), max(times)), y)
    turns = [
        now
        for before, now in zip([None, *trail], trail, strict=False)
        if not before or before.state != now.state
    ]
    picked = sorted({*trail[:: -(len(trail) // _MOST_SPOTS + 1)], *turns}, key=lambda point: point.at)
    return Plot(
        description=f"{title} at {counted(len(known), 'look')}, ending at {_exactly(scale, known[-1])}",
        canvas=canvas,
        title=_titled(title, scale.change_unit),
        shapes=[
            canvas.level("zero", 0),
            *canvas.band((point.at.timestamp(), point.interval) for point in trail),
            *(canvas.level("limit", each) for each in limits),
            canvas.dots("breach", [(p.at.timestamp(), p.interval) for p in turns if p.state == "breached"]),
        ],
        spots=canvas.spots((point.at.timestamp(), _reading(point, scale)) for point in picked),
        flags=canvas.flags(event.at.timestamp() for event in events),
    )


def _reading(point: Point, scale: Scale) -> str:
    window = f", of the events since {brief_time(point.since)}" if point.since else ""
    state = f", {sentences.STATES[point.state].lower()}" if point.state else ""
    return f"{brief_time(point.at)}: {_exactly(scale, point.interval)}{window}{state}"


def by_day(days: Breakdown, metric: Metric) -> Plot:
    """Each day's difference by itself, which shows an effect that fades or grows."""
    cells = [(parse_time(day), result) for day, result in days.cells]
    scale = _scale([result for _, result in cells], metric)
    changes = [(day.timestamp(), result.difference) for day, result in cells]
    y = _change_axis(_readable([change for _, change in changes if change]), scale)
    canvas = Canvas(Axis.of_days(cells[0][0], cells[-1][0]), y)

    def reading(day: datetime, result: Result) -> str:
        users = counted(result.control.users + result.treatment.users, "user")
        levels = f", {span(result, metric)}" if result.difference else ""
        return f"{day:%Y-%m-%d}: {_exactly(scale, result.difference)}{levels}, {users}"

    return Plot(
        description=f"The difference in {sentences.measure_name(days.first)} on each of {len(cells)} days",
        canvas=canvas,
        title=_difference_title(days.first.statistic, metric, scale),
        shapes=[canvas.level("zero", 0), canvas.whiskers(changes), canvas.dots("dot", changes)],
        spots=canvas.spots((day.timestamp(), reading(day, result)) for day, result in cells),
    )


def effect_curve(view: CurveView) -> Plot | None:
    """In percent where that is defined, since in plain units the tail would dwarf the rest."""
    metric = view.metric
    if not (known := [point for point in view.points if point.difference]):
        return None
    relative = all(point.relative for point in known)
    points = [
        (_score(point.level), point.relative if relative else point.difference) for point in view.points
    ]
    scale = Scale.relative() if relative else Scale.for_statistic("p50", metric)
    canvas = Canvas(_PERCENTILES, _change_axis(_readable([change for _, change in points if change]), scale))
    readings = [
        (x, f"{name}: {difference}" + (f", {_exactly(scale, change)}" if relative and change else ""))
        for (x, change), (name, _, _, difference) in zip(points, view.rows, strict=True)
    ]
    return Plot(
        description=f"The difference in {metric.name} at each percentile",
        canvas=canvas,
        title=_difference_title("p50", metric, scale),
        shapes=[canvas.level("zero", 0), *canvas.band(points)],
        spots=canvas.spots(readings),
    )


def distributions(view: CurveView) -> Plot | None:
    metric, points = view.metric, view.points
    if len(points) < 2:
        return None
    arms = {
        style: [
            (_score(point.level), values[place]) for point, values in zip(points, view.levels, strict=True)
        ]
        for place, style in enumerate(("control", "treatment"))
    }
    canvas = Canvas(_PERCENTILES, Axis.covering(value for levels in view.levels for value in levels))
    return Plot(
        description=f"The distribution of {metric.name} in {view.control} and in {view.treatment}",
        canvas=canvas,
        title=_titled(metric.name, metric.unit),
        shapes=[canvas.line(style, line) for style, line in reversed(arms.items())],
        spots=canvas.spots(
            (_score(point.level), f"{name}: {control} in {view.control}, {treatment} in {view.treatment}")
            for point, (name, control, treatment, _) in zip(points, view.rows, strict=True)
        ),
    )


def p_values(check: AACheck) -> Plot | None:
    if not any(check.histogram):
        return None
    width, even = 1 / len(check.histogram), check.splits / len(check.histogram)
    bars = [
        (n * width + _BAR_GAP, (n + 1) * width - _BAR_GAP, count) for n, count in enumerate(check.histogram)
    ]
    x = Axis(0, 1, tuple((mark, f"{mark:g}") for mark in (0, 0.25, 0.5, 0.75, 1)))
    canvas = Canvas(x, replace(Axis.covering([0, 1.5 * even, *check.histogram]), low=0))
    return Plot(
        description=f"The p-values of {check.splits:,} splits; {check.hits:,} were below {check.alpha:g}",
        canvas=canvas,
        title="Random splits, by p-value",
        shapes=[canvas.bars("hits", bars[:1]), canvas.bars("bars", bars[1:]), canvas.level("control", even)],
        spots=canvas.spots(
            ((n + 0.5) * width, f"{name}: {counted(count, 'split')}")
            for n, (name, count) in enumerate(aa.bins(check))
        ),
    )


def _scale(results: Sequence[Result], metric: Metric | None) -> Scale:
    """Only a result that has a difference knows whether it is of a rate."""
    return Scale.for_result(next((each for each in results if each.difference), results[0]), metric)


def _exactly(scale: Scale, interval: Interval | None) -> str:
    return scale.fitted(interval).interval(interval) if interval else "not enough data"


def _readable(changes: Sequence[Interval]) -> list[float]:
    """What an axis must cover. An interval of many times the usual width may run off it."""
    widest = _WIDEST_BAND * median_low(change.high - change.low for change in changes)
    usual = extent(change for change in changes if change.high - change.low <= widest)
    return [*usual, *(change.estimate for change in changes)]


def _change_axis(values: Sequence[float], scale: Scale) -> Axis:
    return Axis.covering(values, factor=scale.factor, signed=True, suffix="%" * (scale.change_unit == "%"))


def _difference_title(statistic: str, metric: Metric, scale: Scale) -> str:
    rise = sentences.direction_words(statistic, metric)[1]
    return _titled("Difference", scale.change_unit) + ("" if rise == "higher" else f" (up is {rise})")


def _titled(title: str, unit: str) -> str:
    return f"{title}, {unit}" if unit else title
