"""Where the effect is: the difference at many percentiles, with a band that holds at all of them at once."""

from dataclasses import dataclass, replace

import numpy as np

from quantab_platform.domain.codec import Document
from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats import activity, mix, multiplicity, registry, sequential
from quantab_platform.stats.compare import recorded_options
from quantab_platform.stats.methods.cluster_score.inversion import Search
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.estimates import numpy_quantiles
from quantab_platform.stats.reduce.protocol import Floats, Pair, Reducer
from quantab_platform.stats.results import Interval, Method, Note
from quantab_platform.stats.rounding import allow_for_rounding
from quantab_platform.stats.ties import Ties, find_ties, is_mass_point, shortfalls

LEVELS = tuple(percent / 100 for percent in (*range(5, 100, 5), 99))
PLOTTED_LEVELS = tuple(percent / 100 for percent in range(1, 100))


@dataclass(frozen=True)
class CurvePoint(Document):
    """Both arms' quantiles at one level. Without a difference, `reason` says why there is none."""

    level: float
    control: float
    treatment: float
    difference: Interval | None = None
    relative: Interval | None = None
    reason: str | None = None

    @property
    def statistic(self) -> str:
        return str(Statistic("quantile", self.level))


@dataclass(frozen=True)
class Quantiles(Document):
    """Each arm's value at each level, for drawing the distributions. An empty arm has no values."""

    levels: tuple[float, ...]
    control: tuple[float, ...]
    treatment: tuple[float, ...]


@dataclass(frozen=True)
class EffectCurve(Document):
    """The effect at each of several quantiles, with intervals that hold together.

    With probability 1 − `alpha`, every point's interval holds the truth. An empty arm gives no points.
    """

    points: tuple[CurvePoint, ...]
    quantiles: Quantiles
    alpha: float
    method: Method
    notes: tuple[Note, ...] = ()


def effect_curve(reducer: Reducer, options: Options) -> EffectCurve:
    """Run cluster-score at each of `LEVELS`, with alpha divided among them, and without using history."""
    reducer = activity.limited(
        reducer, Statistic("quantile", 0.5), replace(options, variance_reduction=False)
    ).reducer
    reducer = mix.like_for_like(reducer, options.within) if options.within else reducer
    pointwise = multiplicity.correct(options, measures=len(LEVELS))
    plotted = numpy_quantiles(reducer, PLOTTED_LEVELS)
    quantiles = Quantiles(PLOTTED_LEVELS, tuple(plotted[0].tolist()), tuple(plotted[1].tolist()))
    parameters = recorded_options(pointwise)
    points: tuple[CurvePoint, ...] = ()
    if quantiles.control and quantiles.treatment:
        ties = find_ties(reducer, 0.5, options)
        chosen = [PLOTTED_LEVELS.index(level) for level in LEVELS]
        points = _points(reducer, (plotted[0][chosen], plotted[1][chosen]), ties, pointwise)
        parameters |= ties.parameters
    spec = registry.get("cluster-score")
    method = Method(spec.name, spec.version, horizon=options.horizon, parameters=parameters)
    return EffectCurve(points, quantiles, options.alpha, method, _crossing_notes(points))


def _points(reducer: Reducer, plain: Pair[Floats], ties: Ties, options: Options) -> tuple[CurvePoint, ...]:
    ranked = reducer.quantiles((LEVELS, LEVELS))
    reasons = shortfalls(reducer, LEVELS, ranked)
    for index in np.flatnonzero(ties.same(*ranked)).tolist():
        value = float(ranked[0][index])
        if not reasons[index] and is_mass_point(reducer, ties, value, LEVELS[index], options):
            reasons[index] = f"Both arms' quantiles are {value:g}, a value that many events share."
    rows = zip(LEVELS, plain[0].tolist(), plain[1].tolist(), reasons, strict=True)
    points = [
        CurvePoint(level, control, treatment, reason=reason) for level, control, treatment, reason in rows
    ]
    if usable := [index for index, reason in enumerate(reasons) if reason is None]:
        search = Search(reducer, ties.step)
        critical = sequential.critical_value(options, sum(arm.events for arm in reducer.activity()))
        traces = search.run([LEVELS[index] for index in usable], critical)
        intervals = search.intervals(traces, (plain[0][usable], plain[1][usable]))
        for index, (difference, relative) in zip(usable, intervals, strict=True):
            point = points[index]
            difference, relative = allow_for_rounding(
                reducer, point.level, ties.step, point.control, difference, relative
            )
            points[index] = replace(point, difference=difference, relative=relative)
    return tuple(points)


def _crossing_notes(points: tuple[CurvePoint, ...]) -> tuple[Note, ...]:
    lower = [point.statistic for point in points if point.difference and point.difference.high < 0]
    higher = [point.statistic for point in points if point.difference and point.difference.low > 0]
    if not (lower and higher):
        return ()
    message = (
        f"Treatment is lower at {', '.join(lower)} but higher at {', '.join(higher)}, so no one percentile "
        "tells the whole story."
    )
    return (Note("opposite-effects", message),)
