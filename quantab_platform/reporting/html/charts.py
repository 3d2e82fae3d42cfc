"""The geometry of charts, in percent of the drawing's size.

The templates turn it into SVG that stretches with the page while its text keeps its size, and that takes its
colours from the style sheet.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby, pairwise
from typing import Self

from quantab_platform.stats.results import Interval
from quantab_platform.words.numbers import number

_PADDING = 0.06
# Far enough outside the drawing to be clipped, and near enough to keep a line's slope.
_OFF_CHART = 400.0
# The characters of labels that fit across a phone.
_ROOM = 28
# Flags that are nearer than this, in percent of the width, share a label.
_FLAG_ROOM = 14
_HALF_DAY = 43_200
# The step between marks from which each prefix is used, and its size.
_PREFIXES = ((1e11, 1e12, "T"), (1e8, 1e9, "G"), (5e5, 1e6, "M"), (2e4, 1e3, "k"))


@dataclass(frozen=True)
class Tick:
    at: float
    label: str


@dataclass(frozen=True)
class Axis:
    """Runs from `low` on the left, or at the bottom, to `high`."""

    low: float
    high: float
    marks: tuple[tuple[float, str], ...] = ()

    @classmethod
    def covering(
        cls, values: Iterable[float], *, factor: float = 1, signed: bool = False, suffix: str = ""
    ) -> Self:
        """An axis with round marks. Labels show the values multiplied by `factor`."""
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        margin = _PADDING * (high - low) if high - low > 1e-9 * abs(high) + 1e-200 else abs(high) / 10 or 1.0
        low, high = low - margin, high + margin
        step = _round_step((high - low) * factor)
        multiples = range(math.ceil(low * factor / step), math.floor(high * factor / step) + 1)
        marks = {n: (n * step / factor, _label(n * step, step, signed) + suffix) for n in multiples}
        crowded = len(marks) > 3 and len(marks) * max(len(label) for _, label in marks.values()) > _ROOM
        return cls(low, high, tuple(mark for n, mark in marks.items() if not (crowded and n % 2)))

    @classmethod
    def of_times(cls, first: datetime, last: datetime) -> Self:
        """An axis of Unix seconds. Only dates are short enough to mark the middle as well as the ends."""
        by_date = (last - first).days >= 4
        pattern = "%b %d" if by_date else "%b %d %H:%M"
        moments = (first, first + (last - first) / 2, last) if by_date else (first, last)
        marks = tuple((moment.timestamp(), moment.strftime(pattern)) for moment in moments)
        margin = (last - first).total_seconds() / 200
        return cls(first.timestamp() - margin, last.timestamp() + margin, marks)

    @classmethod
    def of_days(cls, first: datetime, last: datetime) -> Self:
        """An axis of Unix seconds, with each day at its midnight."""
        middle = [first + timedelta((last - first).days // 2)] if (last - first).days > 3 else []
        marks = tuple((day.timestamp(), f"{day:%b %d}") for day in (first, *middle, last))
        return cls(first.timestamp() - _HALF_DAY, last.timestamp() + _HALF_DAY, marks)

    def place(self, value: float) -> float:
        share = 100 * (value - self.low) / (self.high - self.low)
        return round(min(max(share, -_OFF_CHART), _OFF_CHART), 2)

    @property
    def ticks(self) -> list[Tick]:
        return [Tick(self.place(value), label) for value, label in self.marks]


@dataclass(frozen=True)
class Shape:
    """An SVG path in a box of 100 by 100, and the class that styles it."""

    style: str
    path: str


@dataclass(frozen=True)
class Spot:
    """The stretch of a chart that is nearest to one point, and the point's values in words."""

    at: float
    left: float
    width: float
    reading: str


@dataclass(frozen=True)
class Canvas:
    x: Axis
    y: Axis

    def line(self, style: str, points: Iterable[tuple[float, float]]) -> Shape:
        return Shape(style, self._path(points))

    def level(self, style: str, value: float) -> Shape:
        return self.line(style, [(self.x.low, value), (self.x.high, value)])

    def bars(self, style: str, bars: Iterable[tuple[float, float, float]]) -> Shape:
        """Each bar is its left edge, right edge and height."""
        outlines = ([(left, 0.0), (left, top), (right, top), (right, 0.0)] for left, right, top in bars)
        return Shape(style, "".join(f"{self._path(outline)}Z" for outline in outlines))

    def band(self, points: Iterable[tuple[float, Interval | None]]) -> list[Shape]:
        """Intervals as an area with a line through their estimates, broken wherever one is missing."""
        shapes = []
        for _, group in groupby(points, key=lambda point: point[1] is None):
            if run := [(x, interval) for x, interval in group if interval]:
                outline = [(x, each.high) for x, each in run] + [(x, each.low) for x, each in reversed(run)]
                shapes.append(Shape("band", f"{self._path(outline)}Z"))
                # The first point is repeated, so that a run of one still leaves a dot.
                shapes.append(self.line("estimate", [(x, each.estimate) for x, each in run[:1] + run]))
        return shapes

    def whiskers(self, points: Iterable[tuple[float, Interval | None]]) -> Shape:
        lines = (self._path([(x, each.low), (x, each.high)]) for x, each in points if each)
        return Shape("whisker", "".join(lines))

    def dots(self, style: str, points: Iterable[tuple[float, Interval | None]]) -> Shape:
        """Each estimate as a line of no length, whose round ends stay round however the chart stretches."""
        return Shape(style, "".join(self._path([(x, each.estimate)] * 2) for x, each in points if each))

    def spots(self, readings: Iterable[tuple[float, str]]) -> list[Spot]:
        """Divide the width among points, which come from left to right."""
        placed = [(self.x.place(x), reading) for x, reading in readings]
        edges = [0, *(round((a + b) / 2, 2) for (a, _), (b, _) in pairwise(placed)), 100]
        return [
            Spot(at, left, round(right - left, 2), reading)
            for (at, reading), (left, right) in zip(placed, pairwise(edges), strict=False)
        ]

    def flags(self, places: Iterable[float]) -> list[Tick]:
        """A flag at each place, numbered from 1. One that is close to an earlier one shares its label."""
        groups: list[list[tuple[int, float]]] = []
        for count, at in enumerate(map(self.x.place, places), 1):
            if not groups or at - groups[-1][0][1] >= _FLAG_ROOM:
                groups.append([])
            groups[-1].append((count, at))
        return [
            Tick(at, "" if count > group[0][0] else f"{count}-{group[-1][0]}" if group[1:] else str(count))
            for group in groups
            for count, at in group
        ]

    def _path(self, points: Iterable[tuple[float, float]]) -> str:
        return "M" + "L".join(f"{self.x.place(x):g} {100 - self.y.place(y):g}" for x, y in points)


@dataclass(frozen=True, kw_only=True)
class Plot:
    """`description` says in words what the picture shows, and `title` names what its height is."""

    description: str
    canvas: Canvas
    title: str
    shapes: Sequence[Shape]
    spots: Sequence[Spot]
    flags: Sequence[Tick] = ()


@dataclass(frozen=True)
class Strip:
    """One interval on an axis. `limit` is a guardrail's tolerance, and `ends` name the two directions."""

    description: str
    axis: Axis
    interval: Interval
    ends: tuple[str, str]
    limit: float | None = None

    def place(self, value: float) -> float:
        return min(max(self.axis.place(value), 0), 100)


def extent(intervals: Iterable[Interval | None]) -> list[float]:
    """What an axis must cover to show these intervals beside zero."""
    return [0.0, *(end for each in intervals if each for end in (each.low, each.estimate, each.high))]


def _round_step(span: float) -> float:
    """The smallest of 1, 2 and 5 times a power of ten that gives at most six gaps, to fit a phone."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(multiple * power for multiple in (1, 2, 5, 10) if span / (multiple * power) <= 6.000001)


def _label(value: float, step: float, signed: bool) -> str:
    size, prefix = next(((size, prefix) for least, size, prefix in _PREFIXES if step >= least), (1, ""))
    decimals = max(0, -math.floor(math.log10(step / size) + 1e-9))
    return number(value / size, decimals, signed=signed) + prefix if value else "0"
