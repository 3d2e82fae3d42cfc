"""Numbers for people: as many digits as the uncertainty supports, with their unit."""

import math
from dataclasses import dataclass, replace
from typing import Self

from quantab_platform.domain.metric import Metric
from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats.options import FAILED
from quantab_platform.stats.results import Interval, MassPoint, Result

MISSING = "-"
UNBOUNDED = "no limit"
# The statistic of a comparison that was given two counts of users, and no events.
PROPORTION = "proportion"
_MOST_DECIMALS = 9
_LARGEST_SPELLED_OUT = 1e15
_SMALLEST_P_VALUE = 0.0001
# Readers take a p-value below this as significant, so a stricter level is spelled out beside it.
_CUSTOMARY_ALPHA = 0.05


def is_share(statistic: str | Statistic) -> bool:
    return statistic == PROPORTION or Statistic.parse(statistic).kind == "over"


def decimals_for(size: float, digits: int) -> int:
    """The decimal places that show `digits` significant digits of `size`. Whole numbers are never rounded."""
    if size == 0 or not math.isfinite(size):
        return 0
    return max(0, digits - 1 - math.floor(math.log10(abs(size))))


def number(value: float, decimals: int | None = None, *, signed: bool = False) -> str:
    """Format to `decimals` places, or to four digits. Only zero itself is ever shown as zero."""
    sign = "+" if signed and value else ""
    if math.isinf(value):
        return UNBOUNDED
    places = decimals_for(value, 4) if decimals is None else decimals
    if value and not round(value, places):
        places = decimals_for(value, 1)
    if places > _MOST_DECIMALS or abs(value) >= _LARGEST_SPELLED_OUT:
        return f"{value:{sign}.4g}"
    text = f"{value:{sign}z,.{places}f}"
    return text.rstrip("0").rstrip(".") if decimals is None and places else text


def percent(share: float | None, decimals: int = 1) -> str:
    return MISSING if share is None else f"{number(100 * share, decimals)}%"


def confidence(alpha: float) -> str:
    """The level of an interval, with enough digits that it never reads 100%."""
    return f"{100 * (1 - alpha):.{decimals_for(100 * alpha, 3)}f}".rstrip("0").rstrip(".") + "%"


def p_value(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"<{_SMALLEST_P_VALUE}" if value < _SMALLEST_P_VALUE else number(value, decimals_for(value, 2))


def p_statement(value: float) -> str:
    return f"p < {_SMALLEST_P_VALUE}" if value < _SMALLEST_P_VALUE else f"p = {p_value(value)}"


@dataclass(frozen=True)
class Scale:
    """How to write one comparison's numbers. A share is multiplied by 100, and changes by points."""

    unit: str = ""
    change_unit: str = ""
    factor: float = 1
    decimals: int | None = None
    fewest_decimals: int = 0

    @classmethod
    def of(cls, result: Result, metric: Metric | None = None) -> Self:
        return cls.for_result(result, metric).fitted(result.difference)

    @classmethod
    def for_result(cls, result: Result, metric: Metric | None = None) -> Self:
        """The mean of values that are all 0 or 1 is a share too."""
        is_rate = result.method.parameters.get("hit_value") == 1 and not (
            metric and (metric.unit == "%" or metric.is_time_or_size)
        )
        return cls.share() if is_rate else cls.for_statistic(result.statistic, metric)

    @classmethod
    def for_statistic(cls, statistic: str | Statistic, metric: Metric | None = None) -> Self:
        if is_share(statistic):
            return cls.share()
        unit = metric.unit if metric else ""
        return cls(unit, "points" if unit == "%" else unit)

    @classmethod
    def share(cls) -> Self:
        return cls("%", "points", 100, fewest_decimals=2)

    @classmethod
    def relative(cls) -> Self:
        return cls("%", "%", 100)

    def fitted(self, interval: Interval | None) -> Self:
        """This scale with two digits of the interval's margin, since more would be noise."""
        if interval is None:
            return self
        margins = (interval.estimate - interval.low, interval.high - interval.estimate)
        margin = min((size for size in margins if 0 < size < math.inf), default=None)
        if margin is None:
            return self
        return replace(self, decimals=max(decimals_for(margin * self.factor, 2), self.fewest_decimals))

    def bare(self, value: float, *, signed: bool = False) -> str:
        return number(value * self.factor, self.decimals, signed=signed)

    def level(self, value: float | None) -> str:
        """An arm's own value: `3,506 ms`."""
        return MISSING if value is None else _with_unit(self.bare(value), self.unit)

    def change(self, value: float, *, signed: bool = True) -> str:
        """A difference: `+126 ms`."""
        return _with_unit(self.bare(value, signed=signed), self.change_unit)

    def bounds(self, interval: Interval) -> str:
        return f"[{self.bare(interval.low, signed=True)}, {self.bare(interval.high, signed=True)}]"

    def interval(self, interval: Interval | None) -> str:
        """A difference with its bounds: `+126 ms [+11, +241]`."""
        return MISSING if interval is None else f"{self.change(interval.estimate)} {self.bounds(interval)}"


def agreeing(control: float | None, treatment: float | None, difference: Interval | None) -> float | None:
    """The treatment's level that agrees with a difference, which may not be the estimates' gap."""
    if control is None or treatment is None or difference is None:
        return treatment
    level = control + difference.estimate
    return treatment if math.isclose(level, treatment, abs_tol=1e-9 * abs(control)) else level


def levels(result: Result, metric: Metric | None) -> tuple[str, str]:
    """Control's level and the treatment's, as they are shown beside their difference."""
    scale, control = Scale.of(result, metric), result.control.estimate
    return scale.level(control), scale.level(agreeing(control, result.treatment.estimate, result.difference))


def span(result: Result, metric: Metric | None) -> str:
    """Both levels: `3,498 ms to 3,674 ms`."""
    return " to ".join("no value" if level == MISSING else level for level in levels(result, metric))


def levelling(result: Result, metric: Metric | None) -> str | None:
    """Why the treatment's level is not its own estimate, where that shows."""
    measured, parameters = Scale.of(result, metric).level(result.treatment.estimate), result.method.parameters
    if levels(result, metric)[1] == measured:
        return None
    causes = {
        "is adjusted for history": result.unadjusted,
        "caps very active users": parameters.get("users_capped"),
        "spreads tied values": parameters.get("step"),
    }
    cause = (
        " and ".join(words for words, applies in causes.items() if applies) or "the method estimates itself"
    )
    return (
        f"The level of {result.treatment.variant} is control's plus the difference, which {cause}. "
        f"As measured, it is {measured}."
    )


def size(result: Result, metric: Metric | None) -> str | None:
    """A difference in percent and in units: `+5.0% (+176 ms)`."""
    if result.difference is None:
        return None
    change = Scale.of(result, metric).change(result.difference.estimate)
    if result.relative is None:
        return change
    return f"{Scale.relative().fitted(result.relative).change(result.relative.estimate)} ({change})"


def their_shares(point: MassPoint) -> tuple[float, float, Interval]:
    """Control's share, the treatment's and the change: of failures, or else of the events on its `side`."""
    change = point.difference
    if point.value == -FAILED:
        return 1 - point.control, 1 - point.treatment, Interval(-change.estimate, -change.high, -change.low)
    return point.control, point.treatment, change


def changes(result: Result, metric: Metric | None) -> list[tuple[str, str]]:
    """Each interval that a result holds, under its label."""
    scale, found = Scale.of(result, metric), []
    if result.difference and result.p_value is not None:
        z = result.method.parameters.get("z")
        test = ("" if z is None else f"z = {z:.3f}, ") + p_statement(result.p_value)
        if result.alpha <= result.p_value < _CUSTOMARY_ALPHA:
            test += f" (needs p < {result.alpha:.3g})"
        found.append(("difference", f"{scale.interval(result.difference)}, {test}"))
    if result.relative:
        found.append(("relative", Scale.relative().fitted(result.relative).interval(result.relative)))
    if result.unadjusted:
        found.append(("unadjusted", scale.interval(result.unadjusted)))
    if (alike := result.like_for_like) and alike.difference and alike.p_value is not None:
        found.append(
            (
                "like for like",
                f"{Scale.of(alike, metric).interval(alike.difference)}, {p_statement(alike.p_value)}",
            )
        )
    if point := result.mass_point:
        beyond = f"events {point.side.replace('-', ' ')} {scale.level(point.value)}"
        events, change = "failures" if abs(point.value) == FAILED else beyond, their_shares(point)[2]
        fact = f"{Scale.share().fitted(change).interval(change)} in {events}"
        found.append(("share", f"{fact}, {p_statement(point.p_value)}"))
    return found


def _with_unit(text: str, unit: str) -> str:
    if unit == "points" and text.lstrip("+-") == "1":
        unit = "point"
    return f"{text}{unit}" if unit in ("", "%") else f"{text} {unit}"
