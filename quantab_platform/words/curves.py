"""Effect curves in words and rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from quantab_platform.analysis.model import Analysis
from quantab_platform.domain.metric import Metric
from quantab_platform.stats.curve import CurvePoint, EffectCurve
from quantab_platform.words.numbers import Scale
from quantab_platform.words.sentences import direction_words, judged


@dataclass(frozen=True)
class CurveView:
    metric: Metric
    control: str
    treatment: str
    curve: EffectCurve

    @property
    def sentence(self) -> str:
        """Name the stretches of percentiles at which the band leaves zero."""
        words = direction_words("p50", self.metric)
        spans: dict[str, list[str]] = {}
        for sign, points in self._stretches():
            if sign:
                spans.setdefault(words[sign > 0], []).append(_span(points))
        if spans:
            findings = ", but ".join(f"{word} {' and '.join(places)}" for word, places in spans.items())
            return f"In {self.treatment}, {self.metric.name} is clearly {findings}."
        if any(point.difference for point in self.curve.points):
            return f"No single percentile of {self.metric.name} shows a clear change in {self.treatment}."
        return "There is not enough data to compare any percentile."

    @property
    def shows_harm(self) -> bool:
        return any(sign and judged(sign, self.metric) == "worse" for sign, _ in self._stretches())

    @property
    def headings(self) -> tuple[str, str, str, str]:
        return "percentile", self.control, self.treatment, "difference"

    @property
    def rows(self) -> Iterator[tuple[str, str, str, str]]:
        for point in self.curve.points:
            scale = Scale.for_statistic(point.statistic, self.metric).fitted(point.difference)
            change = scale.interval(point.difference) if point.difference else "not enough data"
            yield point.statistic, scale.level(point.control), scale.level(point.treatment), change

    def _stretches(self) -> list[tuple[int, list[CurvePoint]]]:
        return [(sign, list(points)) for sign, points in groupby(self.curve.points, _sign)]


def views(analysis: Analysis) -> list[CurveView]:
    return [
        CurveView(
            analysis.metrics[body["metric"]],
            body["variants"][0],
            body["variants"][1],
            EffectCurve.from_dict(body),
        )
        for body in analysis.curves
    ]


def _sign(point: CurvePoint) -> int:
    return 0 if point.difference is None else (point.difference.low > 0) - (point.difference.high < 0)


def _span(points: list[CurvePoint]) -> str:
    first, last = points[0].statistic, points[-1].statistic
    return f"at {first}" if first == last else f"from {first} to {last}"
