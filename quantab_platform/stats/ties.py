"""Whether data can say anything about a quantile: its rounding step, its mass points and its users."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantab_platform.domain.text import counted
from quantab_platform.stats import score, sequential
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Activity, Cells, Floats, Numbers, Pair, Reducer
from quantab_platform.stats.results import NO_ZEROS, Insufficient, MassPoint, Note

FEWEST_USERS = 10
"""Distinct users needed on each side of a quantile, in each arm."""
# Values closer than this part of the data's range differ only by floating-point noise.
_NOISE = 1e-6
# Keeps round values away from the edges of cells.
_CELL_PHASE = 0.381966
_FEWEST_TIES = 5
_CANDIDATES = 3
# Rounding makes neighbouring values comparably common; a mass point stands alone.
_COMPARABLE = 4
# How much rarer the third value that confirms a spacing may be.
_RAREST = 64
# Steps may differ by this part, as when frames of 1/60 s are logged to a tenth of a millisecond.
_SLACK = 0.01
# A tenth of 100 events must be ten, though 1 − 0.9 is a hair less than a tenth in binary.
_HAIR = 1e-6


@dataclass(frozen=True)
class Ties:
    """How events repeat near one quantile, in both arms together."""

    step: float
    """The spacing to spread ties over, or 0."""
    declared: bool
    resolution: float
    """Values within twice this of each other are one value."""
    origin: float
    largest: float

    @property
    def parameters(self) -> dict[str, Any]:
        """What a method that spreads ties records."""
        source = "declared" if self.declared else "detected"
        return {"step": self.step, "step_source": source} if self.step else {}

    def same(self, first: Any, second: Any) -> Any:
        return abs(first - second) <= 2 * self.resolution


def find_ties(reducer: Reducer, level: float, options: Options) -> Ties:
    """Take the declared step, or detect one among the events that rank near the quantile."""
    reach = min(level, 1 - level) / 2
    levels = [0, 0.01, level - reach, level, level + reach, 0.99, 1]
    smallest, p1, low, centre, high, p99, largest = reducer.pooled_quantiles(levels).tolist()
    # A sentinel such as 1e9 at p99 must not blur the values near the quantile.
    scale = min(p99 - p1 or math.inf, 100 * (high - low) or math.inf, largest - smallest)
    resolution = max(_NOISE * scale, 8 * math.ulp(max(abs(low), abs(high))), 1e-150)
    origin = low - _CELL_PHASE * resolution
    ties = Ties(float(options.step or 0), options.step is not None, resolution, origin, largest)
    if not ties.declared:
        # Enough continuous values fill even the narrowest cells, so a tie must stand out from that.
        cells = (high - low) / resolution
        by_chance = 2 * reach * _events(reducer) / cells if cells > 100 else 0
        least = int(_FEWEST_TIES + 4 * by_chance + 8 * math.sqrt(by_chance))
        ties = replace(ties, step=_detect(reducer, ties, (low, high), least))
    # Spreading a mass point would give it an inside, where equal quantiles could seem to differ.
    if ties.step and is_mass_point(reducer, ties, centre, level, options):
        return replace(ties, step=0.0)
    return ties


def is_mass_point(reducer: Reducer, ties: Ties, value: float, level: float, options: Options) -> bool:
    """Say whether so many events share this value, for a reason other than rounding, that it hides change."""
    events, tail = _events(reducer), min(level, 1 - level)
    # A tie smaller than the quantile's own noise hides nothing.
    material = max(_FEWEST_TIES, math.sqrt(events * level * (1 - level)), events * tail / 1000)
    reach = 1.5 * ties.step + 2 * ties.resolution
    cells = _common(reducer, ties, (value - reach, value + reach), math.ceil(material / _COMPARABLE))
    here = ties.same(cells.values, value)
    count, neighbour = cells.counts[here].sum(), cells.counts[~here].max(initial=0)
    if count < material:
        return False
    if options.cap is not None and ties.same(value, options.cap):
        return True
    # Rounded values thin out towards the top, so a pile on the very largest is a limit of some kind.
    at_top = ties.same(value, ties.largest)
    if count <= neighbour * (1 if at_top else _COMPARABLE):
        return False
    # Some clients may round more coarsely than the declared step.
    if ties.declared and ties.step and not at_top:
        return not _detect(
            reducer, ties, (value - 2 * ties.resolution, value + 2 * ties.resolution), _FEWEST_TIES
        )
    return True


def _detect(reducer: Reducer, ties: Ties, near: tuple[float, float], least: int) -> float:
    candidates = _common(reducer, ties, near, least)
    commonest = np.argsort(-candidates.counts, kind="stable")[:_CANDIDATES]
    if not len(commonest):
        return 0.0
    rarest = max(math.ceil(least / _COMPARABLE), int(candidates.counts[commonest[-1]]) // _RAREST)
    cells = _common(reducer, ties, (-math.inf, math.inf), rarest)
    for value in candidates.values[commonest]:
        if step := _spacing(cells, int(np.abs(cells.values - value).argmin())):
            return float(f"{step:.9g}")
    return 0.0


def _spacing(cells: Cells, index: int) -> float:
    """Give the distance from a common value to the nearest comparably common one, if that is a step."""
    distances = np.abs(cells.values - cells.values[index])
    distances[index] = np.inf
    distances[cells.counts * _COMPARABLE < cells.counts[index]] = np.inf
    step = float(distances.min())
    if step == math.inf:
        return 0.0
    # Of two neighbours at one distance take the lower, whichever way noise fell.
    neighbour = int(np.argmax(distances <= step * (1 + _SLACK)))
    first, last = sorted((index, neighbour))
    # A timeout can be about as common as a distant rounded value, with the true steps in between.
    if cells.counts[first + 1 : last].max(initial=0) * 2 > cells.counts[neighbour]:
        return 0.0
    # Zero and a cap are two common values too, and so are two popular file sizes. It takes a third.
    for end, side in ((first, -1), (last, 1)):
        steps = side * (cells.values - cells.values[end]) / step
        third = cells.counts[np.abs(steps - 1) <= _SLACK].sum()
        if third > cells.counts[(steps > 0) & (steps < 1 - _SLACK)].max(initial=0):
            return step
    return 0.0


def _common(reducer: Reducer, ties: Ties, bounds: tuple[float, float], least: int) -> Cells:
    """Find common values, rejoining those that noise spread over neighbouring cells."""
    cells = reducer.common_values(*bounds, origin=ties.origin, width=ties.resolution, least=least)
    starts = np.flatnonzero(np.diff(cells.values, prepend=-np.inf) > 2 * ties.resolution)
    return Cells(cells.values[starts], np.add.reduceat(cells.counts, starts))


def _events(reducer: Reducer) -> int:
    return sum(activity.events for activity in reducer.activity())


def screen(reducer: Reducer, level: float, options: Options) -> Ties | Insufficient:
    """Give the ties near a quantile, or the reason that no method can compare it."""
    quantiles = reducer.quantiles(([level], [level]))
    if reason := shortfalls(reducer, [level], quantiles)[0]:
        return Insufficient(reason)
    ties = find_ties(reducer, level, options)
    value = float(quantiles[0][0])
    if not (ties.same(value, quantiles[1][0]) and is_mass_point(reducer, ties, value, level, options)):
        return ties
    shares = compare_shares(reducer, value, ties.resolution, options)
    if shares is None:
        return constant(value)
    return Insufficient(
        f"Both arms' quantiles are {value:g}, a value that many events share (such as a timeout, a cap or "
        "zero), so the quantile cannot show a change. Their shares of events there are compared instead.",
        notes=(describe_shares(shares),),
        mass_point=shares,
    )


def constant(value: float) -> Insufficient:
    return Insufficient(
        f"Every event in both arms has the value {value:g}, so nothing can be compared.", notes=(NO_ZEROS,)
    )


def shortfalls(reducer: Reducer, levels: Numbers, quantiles: Pair[Floats]) -> list[str | None]:
    """For each level, say which arm has too few users on which side of its own quantile, if any has."""
    levels, activity = np.asarray(levels, np.float64), reducer.activity()
    # By rank, a side holds this many events however many are tied with the quantile.
    sides = [np.floor(np.stack([levels, 1 - levels]) * arm.events + _HAIR) for arm in activity]
    # Counting users takes a pass over the events. It is needless where a few users could not fill a side.
    unsure = [np.flatnonzero(sides[i].min(axis=0) < FEWEST_USERS * activity[i].busiest) for i in (0, 1)]
    if len(unsure[0]) or len(unsure[1]):
        values = [quantiles[arm][unsure[arm]] for arm in (0, 1)]
        asked = [np.concatenate([at, np.nextafter(at, -np.inf)]) for at in values]
        for arm, counts in enumerate(reducer.user_counts((asked[0], asked[1]))):
            size = len(unsure[arm])
            users = np.stack([counts.at_or_below[:size], counts.above[size:]])
            sides[arm][:, unsure[arm]] = np.minimum(sides[arm][:, unsure[arm]], users)
    return [
        _shortfall(np.array([sides[0][:, j], sides[1][:, j]]), at, activity) for j, at in enumerate(levels)
    ]


def _shortfall(users: Floats, level: float, activity: Pair[Activity]) -> str | None:
    """Say what is most lacking. `users` has, by arm and side, its users or its events if those are fewer."""
    if users.min() >= FEWEST_USERS:
        return None
    names, smaller = ("Control", "Treatment"), int(activity[1].users < activity[0].users)
    if activity[smaller].users < FEWEST_USERS:
        return (
            f"{names[smaller]} has only {counted(activity[smaller].users, 'user')} with events, and each arm "
            f"needs {FEWEST_USERS} on each side of its quantile. Collect more users."
        )
    arm, side = divmod(int(users.argmin()), 2)
    events, where = activity[arm].events, ("below", "above")[side]
    needed = math.ceil((FEWEST_USERS - _HAIR) / (level, 1 - level)[side])
    if events < needed:
        lack = (
            f"{events:,} events, and needs {needed:,} or more for {FEWEST_USERS} users {where} its quantile"
        )
    else:
        lack = (
            f"only {counted(int(users[arm, side]), 'user')} at or {where} its quantile, and each arm needs "
            f"{FEWEST_USERS} on each side"
        )
    median_may_do = level != 0.5 and min(each.events for each in activity) >= 2 * FEWEST_USERS
    otherwise = ", or compare a percentile nearer the median" if median_may_do else ""
    return f"{names[arm]} has {lack}. Collect more users{otherwise}."


def compare_shares(reducer: Reducer, value: float, resolution: float, options: Options) -> MassPoint | None:
    """Compare the arms' shares of events from a mass point up, clustered by user. None if all are on it."""
    edges = [value - 2 * resolution, value + 2 * resolution]
    activity, moments = reducer.activity(), reducer.moments((edges, edges), 0.0)
    events = activity[0].events + activity[1].events
    pooled = (moments[0].total + moments[1].total) / events
    # A timeout has next to nothing above it and zero nothing below, so use the edge that divides the events.
    edge = int(np.abs(pooled - 0.5).argmin())
    if not 0 < pooled[edge] < 1:
        return None
    control, treatment = (score.Shares.from_moments(activity[i], moments[i], 0.0)[edge] for i in (0, 1))
    gap = score.gap((control, treatment))
    return MassPoint(
        value,
        "above" if edge else "at-or-above",
        1 - float(control.share),
        1 - float(treatment.share),
        sequential.normal_interval(float(gap.size), float(gap.error()), options, events),
        sequential.p_value(float(gap.z()), options, events),
    )


def describe_shares(shares: MassPoint) -> Note:
    change = shares.difference
    return Note(
        "mass-point",
        f"The share of events {shares.side.replace('-', ' ')} {shares.value:g} is {shares.control:.2%} in "
        f"control and {shares.treatment:.2%} in treatment: {100 * change.estimate:+.2f} points, between "
        f"{100 * change.low:+.2f} and {100 * change.high:+.2f}.",
    )
