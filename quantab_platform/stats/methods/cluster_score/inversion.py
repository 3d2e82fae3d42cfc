"""Find the differences that the score test does not reject, in a few batched questions.

Hypotheses are indexed by their offset g, the gap between the arms' shares. With w an arm's share of all
events, g pairs control's quantile at q + w_B·g with treatment's at q − w_A·g. Their difference is the δ
tested, and their ratio the scale factor, so one search gives both intervals. The test is evaluated exactly
at a few offsets. Only its standard error, which changes slowly, is interpolated between them.
"""

import math
from bisect import insort
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from quantab_platform.stats import score
from quantab_platform.stats.reduce.protocol import Covariates, Floats, Numbers, Pair, Reducer
from quantab_platform.stats.results import Interval

_MAX_ROUNDS = 5
_MAX_PROBES = 4
"""On each side, in one round."""
# Across a change of at most this factor, interpolating the standard error is right to a percent or two.
_SMOOTH = 1.1
_SAME_OFFSET = 1e-11


class Probe(NamedTuple):
    """The test at one offset."""

    offset: float
    gap: float
    error: float
    relative_error: float
    """The standard error when the hypothesis is a scale factor."""
    dominance: float
    """The largest share of Σr² that one user has."""
    is_null: bool
    """Whether the hypothesis is "no difference"."""

    @property
    def z(self) -> float:
        return self.gap / self.error if self.error else 0.0


@dataclass(frozen=True)
class Adjustment:
    covariates: Covariates
    inflation: float


@dataclass
class Trace:
    """What is known of the test at one level. Probes are in rising order of offset."""

    level: float
    critical: float
    limits: dict[int, float]
    """By direction (−1 or 1): the size of offset at which an arm runs out of events."""
    probes: list[Probe] = field(default_factory=list)

    @property
    def null(self) -> Probe:
        return next(probe for probe in self.probes if probe.is_null)

    def add(self, probe: Probe) -> None:
        """Insert a probe. The null replaces any at its own offset, or rounding would decide their order."""
        if probe.is_null:
            self.probes = [other for other in self.probes if abs(other.offset - probe.offset) > _SAME_OFFSET]
        insort(self.probes, probe)

    def crossing(self, direction: int, *, relative: bool = False, critical: float | None = None) -> float:
        """Give the offset beyond which the test rejects in a direction: infinite if it never does."""
        critical = self.critical if critical is None else critical
        inner, outer = self._bracket(direction, relative, critical)
        if outer is None:
            return direction * math.inf
        if inner is None:
            return outer.offset
        short, over = (_excess(probe, direction, relative, critical) for probe in (inner, outer))
        return inner.offset + (outer.offset - inner.offset) * short / (short - over)

    def next_offsets(self) -> list[float]:
        """Reach further where the test has not rejected yet, and look closer where it changes fast."""
        offsets: set[float] = set()
        for direction in (-1, 1):
            for relative in (False, True):
                inner, outer = self._bracket(direction, relative, self.critical)
                if outer is None:
                    reached, limit = direction * self.probes[::direction][-1].offset, self.limits[direction]
                    if reached < limit - _SAME_OFFSET:
                        offsets.update(direction * np.geomspace(reached, limit, _MAX_PROBES + 1)[1:])
                elif inner is not None and _rough(inner, outer, relative):
                    offsets.update(np.linspace(inner.offset, outer.offset, _MAX_PROBES + 1)[1:-1])
        return sorted(offsets)

    def _bracket(self, direction: int, relative: bool, critical: float) -> Pair[Probe | None]:
        """Find the first rejected probe going outwards, and the one before it."""
        probes = self.probes[::direction]
        rejected = [_excess(probe, direction, relative, critical) > 0 for probe in probes]
        # Starting beyond an accepted null keeps it inside the interval, even if z does not rise steadily.
        start = max((i for i, probe in enumerate(probes) if probe.is_null and not rejected[i]), default=0)
        outer = next((i for i in range(start, len(probes)) if rejected[i]), None)
        return (None, None) if outer is None else (probes[outer - 1] if outer else None, probes[outer])


def _excess(probe: Probe, direction: int, relative: bool, critical: float) -> float:
    return direction * probe.gap - critical * (probe.relative_error if relative else probe.error)


def _rough(inner: Probe, outer: Probe, relative: bool) -> bool:
    low, high = sorted(probe.relative_error if relative else probe.error for probe in (inner, outer))
    return high > _SMOOTH * low > 0


class Search:
    """The score test on one reducer, with ties spread over `step`."""

    def __init__(self, reducer: Reducer, step: float, adjustment: Adjustment | None = None) -> None:
        self._reducer, self._step, self._adjustment = reducer, step, adjustment
        self._activity = reducer.activity()
        events = self._activity[0].events + self._activity[1].events
        self._weights = (self._activity[0].events / events, self._activity[1].events / events)

    def run(self, levels: Numbers, critical: float, *, null: bool = False) -> list[Trace]:
        """Bracket the interval's ends at each level. With `null`, test "no difference" at the only level."""
        traces = [self._start(float(level), critical) for level in levels]
        wanted = [self._first_offsets(trace) for trace in traces]
        for attempt in range(_MAX_ROUNDS):
            owners = [trace for trace, offsets in zip(traces, wanted, strict=True) for _ in offsets]
            if not owners:
                break
            at = np.array([trace.level for trace in owners])
            probes = self._probe(at, np.concatenate(wanted), traces[0].level, null=null and not attempt)
            # The null's probe comes last, after those that were asked for.
            for trace, probe in zip([*owners, traces[0]], probes, strict=False):
                trace.add(probe)
            wanted = [trace.next_offsets() for trace in traces]
        return traces

    def null(self, level: float) -> Probe:
        """Test "no difference" alone, as `run` does among the rest."""
        return self._probe(np.empty(0), np.empty(0), level, null=True)[0]

    def intervals(self, traces: list[Trace], plain: Pair[Floats]) -> list[tuple[Interval, Interval | None]]:
        """Give each trace's absolute and relative interval. `plain` has the arms' estimates at its level."""
        # A larger offset stands for a smaller difference, so each interval's low end comes first.
        offsets = np.array(
            [
                [trace.crossing(1, critical=0.0) if self._adjustment else 0.0]
                + [trace.crossing(side, relative=relative) for relative in (False, True) for side in (1, -1)]
                for trace in traces
            ]
        )
        levels = np.repeat([trace.level for trace in traces], offsets.shape[1])
        control, treatment = (arm.reshape(offsets.shape) for arm in self._quantiles(levels, offsets.ravel()))
        if not (self._step or self._adjustment):
            control[:, 0], treatment[:, 0] = plain
        differences = treatment - control
        differences[:, 1:][np.isinf(offsets[:, 1:])] = np.nan
        with np.errstate(over="ignore"):
            ratios = differences / np.where(control > 0, control, np.nan)
        return [
            (
                _interval(*absolute[:3]),
                _interval(ratio[0], *ratio[3:]) if estimate > 0 and math.isfinite(ratio[0]) else None,
            )
            for absolute, ratio, estimate in zip(differences.tolist(), ratios.tolist(), plain[0], strict=True)
        ]

    def _quantiles(self, levels: Floats, offsets: Floats) -> Pair[Floats]:
        """Give the pair of quantiles that each offset stands for. An infinite offset gives the extremes."""
        control = np.clip(levels + self._weights[1] * offsets, 0, 1)
        treatment = np.clip(levels - self._weights[0] * offsets, 0, 1)
        return self._reducer.quantiles((control, treatment), self._step)

    def _start(self, level: float, critical: float) -> Trace:
        control, treatment = self._weights
        down, up = (
            min(level / treatment, (1 - level) / control),
            min((1 - level) / treatment, level / control),
        )
        return Trace(level, critical, {-1: down, 1: up})

    def _first_offsets(self, trace: Trace) -> list[float]:
        level = trace.level
        # The standard error if each user's events were all alike, which is about as large as it gets.
        worst = math.sqrt(level * (1 - level) * sum(arm.squares / arm.events**2 for arm in self._activity))
        reach = 1.5 * (trace.critical + (2 if self._adjustment else 0)) * worst
        count = min(math.ceil(6 * reach / min(level, 1 - level)), _MAX_PROBES)
        steps = [(side, part / count) for side in (-1, 1) for part in range(1, count + 1)]
        return [0.0, *(side * part * min(reach, trace.limits[side]) for side, part in steps)]

    def _probe(self, levels: Floats, offsets: Floats, centre: float, *, null: bool) -> list[Probe]:
        """Test at each level and offset, and with `null` test "no difference" at the level `centre` too."""
        thresholds = self._quantiles(levels, offsets)
        if null:
            pooled = self._reducer.pooled_quantiles([centre], self._step)
            thresholds = (np.append(thresholds[0], pooled), np.append(thresholds[1], pooled))
            levels = np.append(levels, centre)
        under, over, dominance = self._shares(thresholds, centre)
        if null:
            offsets = np.append(offsets, score.null_offset(under, over, centre)[-1])
        arms = score.shares_at(under, over, levels, offsets)
        if self._adjustment is None:
            gap = score.gap(arms)
        else:
            gap = score.adjusted_gap(arms, self._adjustment.covariates.sums, self._adjustment.inflation)
        widths = self._widths(levels, gap.bandwidth(levels))
        # Scaling treatment back onto control divides its width by the ratio of the thresholds.
        positive = (thresholds[0] > 0) & (thresholds[1] > 0)
        scaled = (
            widths[0] * np.where(positive, thresholds[1], 1),
            widths[1] * np.where(positive, thresholds[0], 1),
        )
        rows = np.stack([offsets, gap.size, gap.error(widths), gap.error(scaled), dominance], axis=1).tolist()
        return [Probe._make([*row, null and row is rows[-1]]) for row in rows]

    def _shares(
        self, thresholds: Pair[Floats], level: float
    ) -> tuple[Pair[score.Shares], Pair[score.Shares], Floats]:
        """Give the shares just under the thresholds and at them, and one user's largest part in Σr²."""
        count = len(thresholds[0])
        if not self._step:
            control, treatment = (np.concatenate([np.nextafter(at, -np.inf), at]) for at in thresholds)
            thresholds = (control, treatment)
        if self._adjustment is None:
            moments = self._reducer.moments(thresholds, level, self._step)
            arms = [score.Shares.from_moments(self._activity[i], moments[i], level) for i in (0, 1)]
        else:
            covariates = self._adjustment.covariates
            moments, arms = covariates.moments(thresholds, level, self._step), []
            for activity, found, sums in zip(self._activity, moments, covariates.sums, strict=True):
                arm = score.Shares.from_moments(activity, found, level)
                centred = found.by_covariates.T - np.outer(sums.by_events, arm.share - level)
                arms.append(replace(arm, by_covariates=centred))
        under, over = slice(count), slice(-count, None)
        squares = (moments[0].squares + moments[1].squares)[over]
        dominance = np.maximum(moments[0].largest, moments[1].largest)[over] / np.where(
            squares > 0, squares, 1
        )
        return (arms[0][under], arms[1][under]), (arms[0][over], arms[1][over]), dominance

    def _widths(self, levels: Floats, bandwidths: Floats) -> Pair[Floats]:
        asked = np.concatenate([levels - bandwidths, levels + bandwidths])
        control, treatment = (
            ends.reshape(2, -1) for ends in self._reducer.quantiles((asked, asked), self._step)
        )
        return control[1] - control[0], treatment[1] - treatment[0]


def _interval(estimate: float, low: float, high: float) -> Interval:
    """NaN marks an end that the data does not bound."""
    low = -math.inf if math.isnan(low) else min(low, estimate)
    return Interval(estimate, low, math.inf if math.isnan(high) else max(high, estimate))
