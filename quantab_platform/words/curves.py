"""Effect curves in words and rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from quantab_platform.analysis.model import Analysis
from quantab_platform.domain.metric import Metric
from quantab_platform.stats.curve import CurvePoint, EffectCurve
from quantab_platform.stats.failures import TAINTED
from quantab_platform.stats.results import Result
from quantab_platform.stats.ties import FEWEST_USERS
from quantab_platform.words.numbers import Scale, agreeing
from quantab_platform.words.sentences import CLEAR, direction_words, judged, tone


@dataclass(frozen=True)
class CurveView:
    """One treatment's curve. `results` are the analysis's own on the same metric and treatment."""

    metric: Metric
    control: str
    treatment: str
    curve: EffectCurve
    results: Sequence[Result] = ()

    @cached_property
    def points(self) -> list[CurvePoint]:
        """The percentiles that have enough users beyond them to mean something, and are not failures."""
        users = min((arm.users for each in self.results for arm in (each.control, each.treatment)), default=0)
        return [
            point
            for point in self.curve.points
            if (point.difference or users * min(point.level, 1 - point.level) >= FEWEST_USERS)
            and max(abs(point.control), abs(point.treatment)) < TAINTED
        ]

    @property
    def levels(self) -> list[tuple[float, float]]:
        """Control's and the treatment's level at each point, which agree with its difference."""
        return [
            (each.control, agreeing(each.control, each.treatment, each.difference) or 0)
            for each in self.points
        ]

    @property
    def sentence(self) -> str:
        """Name the stretches of percentiles at which the band leaves zero."""
        if self._is_withheld:
            return f"No verdict on {self.metric.name} in {self.treatment}: the data cannot be trusted."
        words = direction_words("p50", self.metric)
        spans: dict[str, list[str]] = {}
        for sign, points in self._stretches():
            if sign:
                spans.setdefault(words[sign > 0], []).append(_span(points))
        if spans:
            findings = ", but ".join(f"{word} {' and '.join(places)}" for word, places in spans.items())
            return f"In {self.treatment}, {self.metric.name} is clearly {findings}."
        if any(point.difference for point in self.curve.points):
            found = f"No single percentile of {self.metric.name} shows a clear change in {self.treatment}"
            if clear := [each.statistic for each in self.results if tone(each, self.metric) in CLEAR]:
                return (
                    f"{found} by this band, which must hold at {len(self.curve.points)} of them at once and "
                    f"uses no history. The sharper test of {' and '.join(clear)} does show one."
                )
            return f"{found}."
        return "There is not enough data to compare any percentile."

    @property
    def shows_harm(self) -> bool:
        signs = () if self._is_withheld else (sign for sign, _ in self._stretches())
        return any(sign and judged(sign, self.metric) == "worse" for sign in signs)

    @property
    def _is_withheld(self) -> bool:
        return any(each.note("untrustworthy") for each in self.results)

    @property
    def headings(self) -> tuple[str, str, str, str]:
        return "percentile", self.control, self.treatment, "difference"

    @property
    def rows(self) -> Iterator[tuple[str, str, str, str]]:
        for point, levels in zip(self.points, self.levels, strict=True):
            scale = Scale.for_statistic(point.statistic, self.metric).fitted(point.difference)
            change = scale.interval(point.difference) if point.difference else "no estimate"
            yield point.statistic, scale.level(levels[0]), scale.level(levels[1]), change

    def _stretches(self) -> list[tuple[int, list[CurvePoint]]]:
        return [(sign, list(points)) for sign, points in groupby(self.curve.points, _sign)]


def views(analysis: Analysis) -> list[CurveView]:
    return [
        CurveView(
            analysis.metrics[body["metric"]],
            body["variants"][0],
            body["variants"][1],
            EffectCurve.from_dict(body),
            [
                each
                for each in analysis.results
                if (each.metric, each.treatment.variant) == (body["metric"], body["variants"][1])
            ],
        )
        for body in analysis.curves
    ]


def _sign(point: CurvePoint) -> int:
    return 0 if point.difference is None else (point.difference.low > 0) - (point.difference.high < 0)


def _span(points: list[CurvePoint]) -> str:
    first, last = points[0].statistic, points[-1].statistic
    return f"at {first}" if first == last else f"from {first} to {last}"
