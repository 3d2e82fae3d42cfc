"""The charts of a report."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist, median_low

from quantab_platform.analysis.model import Standing
from quantab_platform.domain.metric import Metric
from quantab_platform.reporting.content import ReportContent
from quantab_platform.reporting.html.charts import Axis, Canvas, Plot, Strip, extent
from quantab_platform.reporting.timeline import Trail
from quantab_platform.stats.aa.result import AACheck
from quantab_platform.stats.results import Result
from quantab_platform.words import sentences
from quantab_platform.words.curves import CurveView
from quantab_platform.words.numbers import Scale, confidence

# Percentiles are spaced as normal scores, which gives the tail the room that it deserves.
_score = NormalDist().inv_cdf
_PERCENTILES = Axis(
    _score(0.04), _score(0.993), tuple((_score(n / 100), f"p{n}") for n in (5, 25, 50, 75, 90, 99))
)
_BAR_GAP = 0.003
_WIDEST_BAND = 5


def difference_strips(results: Sequence[Result], metric: Metric | None) -> list[Strip | None]:
    """Results of one statistic on a shared axis."""
    statistic = results[0].statistic
    axis = _change_axis(extent(each.difference for each in results), Scale.for_statistic(statistic, metric))
    fall, rise = sentences.direction_words(statistic, metric)
    unit = Scale.for_statistic(statistic, metric).change_unit
    ends = f"{unit} {fall}".strip(), f"{unit} {rise}".strip()
    return [
        Strip(Scale.of(each, metric).interval(each.difference), axis, each.difference, ends)
        if each.difference
        else None
        for each in results
    ]


def harm_strip(standing: Standing, metric: Metric) -> Strip | None:
    if standing.harm is None:
        return None
    scale, limit = sentences.harm_scale(standing, metric), standing.allowed_harm(metric)
    description = (
        f"Harm {scale.interval(standing.harm)}, against a tolerance of {standing.guardrail.tolerance}"
    )
    axis = _change_axis([*extent([standing.harm]), limit], scale)
    return Strip(description, axis, standing.harm, ("benefit", "harm"), limit)


def histories(report: ReportContent) -> list[tuple[Result, Plot]]:
    """How each guardrail's harm moved from look to look; and each other result, from analysis to analysis."""
    analysis, record, plots = report.analysis, report.record, []
    for standing in report.look.standings:
        metric = report.look.metrics[standing.guardrail.measure.metric]
        trail = [*record.harms(standing), (analysis.created, standing.harm)]
        scale, limit = sentences.harm_scale(standing, metric), standing.allowed_harm(metric)
        plots.append((standing.result, _history(trail, scale, "Harm", limit)))
    drawn = {sentences.comparison(result) for result, plot in plots if plot}
    for result in (each for each in analysis.results if sentences.comparison(each) not in drawn):
        found = record.earlier(result) + [(analysis.created, result)] * (result.method.horizon == "anytime")
        if found:
            scale = Scale.for_statistic(result.statistic, sentences.metric_of(analysis, result))
            plots.append(
                (found[-1][1], _history([(at, each.difference) for at, each in found], scale, "Difference"))
            )
    return [(result, plot) for result, plot in plots if plot]


def _history(trail: Trail, scale: Scale, title: str, limit: float | None = None) -> Plot | None:
    """Intervals over time. The first looks are far wider than the rest, so they may run off the chart."""
    known = [interval for _, interval in trail if interval]
    if len(set(known)) < 2 or trail[0][0] >= trail[-1][0]:
        return None
    limits = [] if limit is None else [limit]
    y = _change_axis([*extent(known[len(known) // 4 :]), *limits], scale)
    canvas = Canvas(Axis.of_times(trail[0][0], trail[-1][0]), y)
    shapes = [canvas.level("zero", 0), *canvas.band((at.timestamp(), interval) for at, interval in trail)]
    return Plot(
        f"{title} at {len(known):,} looks, ending at {scale.fitted(known[-1]).interval(known[-1])}",
        canvas.x,
        canvas.y,
        "Time of the look, UTC",
        _titled(title, scale.change_unit),
        [*shapes, *(canvas.level("limit", each) for each in limits)],
        [("estimate", "estimate"), ("band", "interval"), *(("limit", "tolerance") for _ in limits)],
    )


def effect_curve(view: CurveView) -> Plot | None:
    """In percent where that is defined, since in plain units the tail would dwarf the rest."""
    curve, metric = view.curve, view.metric
    if not (known := [point for point in curve.points if point.difference]):
        return None
    relative = all(point.relative for point in known)
    points = [
        (_score(point.level), point.relative if relative else point.difference) for point in curve.points
    ]
    scale = Scale.relative() if relative else Scale.for_statistic("p50", metric)
    changes = [change for _, change in points if change]
    # A band that is many times the usual width runs off the chart, so that the rest stays readable.
    widest = _WIDEST_BAND * median_low(change.high - change.low for change in changes)
    shown = extent(change for change in changes if change.high - change.low <= widest)
    canvas = Canvas(_PERCENTILES, _change_axis([*shown, *(change.estimate for change in changes)], scale))
    rise = sentences.direction_words("p50", metric)[1]
    return Plot(
        f"The difference in {metric.name} at each percentile",
        canvas.x,
        canvas.y,
        "Percentile",
        _titled("Difference", scale.change_unit) + ("" if rise == "higher" else f" (up is {rise})"),
        [canvas.level("zero", 0), *canvas.band(points)],
        [("estimate", "estimate"), ("band", f"{confidence(curve.alpha)} band, for all percentiles at once")],
    )


def distributions(view: CurveView) -> Plot | None:
    quantiles, metric = view.curve.quantiles, view.metric
    arms = {
        style: [
            (x, value)
            for x, value in zip(map(_score, quantiles.levels), values, strict=True)
            if x >= _PERCENTILES.low
        ]
        for style, values in (("treatment", quantiles.treatment), ("control", quantiles.control))
        if values
    }
    if not arms:
        return None
    canvas = Canvas(_PERCENTILES, Axis.covering(value for points in arms.values() for _, value in points))
    return Plot(
        f"The distribution of {metric.name} in {view.control} and in {view.treatment}",
        canvas.x,
        canvas.y,
        "Percentile",
        _titled(metric.name, metric.unit),
        [canvas.line(style, points) for style, points in arms.items()],
        [("control", view.control), ("treatment", view.treatment)],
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
        f"The p-values of {check.splits:,} random splits, of which {check.hits:,} were below {check.alpha:g}",
        canvas.x,
        canvas.y,
        "p-value",
        "Random splits",
        [canvas.bars("hits", bars[:1]), canvas.bars("bars", bars[1:]), canvas.level("control", even)],
        [("hits", f"p below {width:g}"), ("control", "an even spread")],
    )


def _change_axis(values: Sequence[float], scale: Scale) -> Axis:
    return Axis.covering(values, factor=scale.factor, signed=True, suffix="%" * (scale.change_unit == "%"))


def _titled(title: str, unit: str) -> str:
    return f"{title}, {unit}" if unit else title
