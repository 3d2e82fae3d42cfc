"""The mix of events, by page or device say: whether a variant changed it, and both arms at a common one.

Reweighting is direct standardisation. With W_c a cell's pooled share of the events and N_ac its events in arm
a, an event weighs W_c / N_ac. A user's residual is the weighted sum of their events' departures from their
cells' pooled means, so what the cells explain leaves the variance.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from quantab_platform.domain.statistic import Statistic
from quantab_platform.errors import UnsupportedError
from quantab_platform.stats import sequential
from quantab_platform.stats.methods.per_arm import cautious_errors
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.distribution import Distribution, pooled_quantiles
from quantab_platform.stats.reduce.protocol import (
    Activity,
    Cells,
    CellTable,
    Floats,
    Ints,
    MeanMoments,
    Moments,
    Numbers,
    Pair,
    Reducer,
    Score,
    Sums,
    UserCounts,
    ValueWindow,
    WithDimensions,
)

_ALPHA = 0.01
# A cell stands alone if each arm has about this many users' worth of events in it.
USERS_IN_A_CELL = 10
# A cell that one arm all but lacks says little, so no event weighs more than this many.
_HEAVIEST = 4.0
# A segment that holds less than this part of a change beyond its own share is not worth a closer look.
_LEAST_EXCESS = 0.15


def changed(reducer: Reducer, statistic: Statistic, options: Options) -> tuple[str, ...]:
    """Give the dimensions whose mix differs between the arms, in a way that moves this statistic.

    Each event is given its cell's usual score, and the arms' means of that are compared across users.
    """
    if statistic.kind == "over" or not isinstance(reducer, WithDimensions) or not reducer.dimensions:
        return ()
    arms = reducer.activity()
    if min(arm.users for arm in arms) < 2 * USERS_IN_A_CELL:
        return ()
    score = Score()
    if statistic.kind == "quantile":
        control, treatment = reducer.quantiles(([statistic.parameter], [statistic.parameter]))
        score = Score((float(control[0]), float(treatment[0])))
    test = replace(options, alpha=_ALPHA / len(reducer.dimensions), alternative="two-sided")
    critical = sequential.critical_value(test, arms[0].events + arms[1].events)
    return tuple(name for name in reducer.dimensions if _differs(reducer, arms, name, score, critical))


def _differs(reducer: WithDimensions, arms: Pair[Activity], name: str, score: Score, critical: float) -> bool:
    table = reducer.cells([name], score)
    groups, sizes = _groups(table, arms), table.events.sum(axis=1, keepdims=True)
    if not groups.any():
        return False
    # Each arm's own mean is taken out, or the variant's effect would pass for a trait of the cells it fills.
    usual = _by_group(groups, table, table.totals - table.events * table.totals.sum(1, keepdims=True) / sizes)
    control, treatment = table.events @ usual / sizes[:, 0]
    spread = table.events.sum(axis=0) @ usual**2 / sizes.sum()
    # Treating events as independent is the kindest test, and needs no pass over the users.
    if abs(treatment - control) <= critical * math.sqrt(spread * (1 / sizes).sum()):
        return False
    moments = reducer.cell_moments(table, score, np.zeros(table.events.shape), np.stack([-usual, -usual]))
    errors = cautious_errors(arms, (moments[0].squares, moments[1].squares))
    return bool(abs(treatment - control) > critical * math.hypot(*errors))


def like_for_like(reducer: Reducer, dimensions: Sequence[str]) -> Reducer:
    """Give a reducer of the same events at the arms' common mix of these dimensions."""
    if not isinstance(reducer, WithDimensions):
        raise UnsupportedError("These events have no dimensions, so they cannot be compared like for like.")
    if not all(arm.events for arm in reducer.activity()):
        return reducer
    table = _fullest(reducer, reducer.activity(), reducer.cells(dimensions, Score()))
    groups = _groups(table, reducer.activity())
    return LikeForLike(reducer, reducer, table, groups) if groups.any() else reducer


def _fullest(reducer: WithDimensions, arms: Pair[Activity], table: CellTable) -> CellTable:
    """Where a table cannot list all its cells, leave out a dimension if the others then explain more."""
    names = table.dimensions
    if len(names) < 2 or not table.events[:, -1].any():
        return table

    def explained(each: CellTable) -> float:
        return float(each.events.sum(axis=0) @ _by_group(_groups(each, arms), each, each.totals) ** 2)

    fewer = max((reducer.cells(kept, Score()) for kept in combinations(names, len(names) - 1)), key=explained)
    return max(table, _fullest(reducer, arms, fewer), key=explained)


def _groups(table: CellTable, arms: Pair[Activity]) -> Ints:
    """Number the groups of cells that stand alone from 1, and give the rest 0. One group alone is all 0.

    Cells that are too small are pooled over the dimension with most values, then over the next, and so on.
    """
    least = USERS_IN_A_CELL * sum(arm.squares for arm in arms) / sum(arm.events for arm in arms)
    columns = sorted(zip(*table.labels, strict=True), key=lambda values: len(set(values)))
    groups = np.zeros(table.events.shape[1], np.int64)
    for kept in range(len(columns), 0, -1):
        numbers: dict[tuple[str, ...], int] = {}
        pools = np.array([numbers.setdefault(key, len(numbers)) for key in zip(*columns[:kept], strict=True)])
        left = np.flatnonzero(groups[:-1] == 0)
        events = [np.bincount(pools[left], row[left], len(numbers)) for row in table.events]
        alone = np.minimum(*events) >= least
        groups[left] = np.where(alone, groups.max() + alone.cumsum(), 0)[pools[left]]
    return groups if len(set(groups[table.events.any(axis=0)])) > 1 else np.zeros_like(groups)


def _by_group(groups: Ints, table: CellTable, totals: Floats) -> Floats:
    """Give each cell the mean over both arms' events in its group."""
    sums, events = (np.bincount(groups, part.sum(axis=0)) for part in (totals, table.events))
    means: Floats = (sums / np.maximum(events, 1))[groups]
    return means


class LikeForLike:
    """A `Reducer` whose arms have the same mix. Its counts of users and of ties are of the plain events."""

    def __init__(self, plain: Reducer, cells: WithDimensions, table: CellTable, groups: Ints) -> None:
        self._plain, self._cells, self._table, self._groups = plain, cells, table, groups
        self._arms = arms = plain.activity()
        events = np.stack([np.bincount(groups, row) for row in table.events])
        shares = events / events.sum(axis=1, keepdims=True)
        common = np.minimum(events.sum(axis=0) / events.sum(), _HEAVIEST * shares.min(axis=0))
        self._weights = (common / common.sum() / np.where(shares > 0, shares, 1))[:, groups]
        # A user pulls their own cell's mean towards themselves, which hides this part of the variance.
        cubes = sum(arm.power_sum(3) for arm in arms)
        hidden = groups.max() * cubes / sum(arm.squares for arm in arms) / events.sum()
        self._inflation = 1 / (1 - min(float(hidden), 0.5)) ** 2
        self._noises: dict[tuple[float, float], list[tuple[float, float]]] = {}

    def activity(self) -> Pair[Activity]:
        return self._arms

    def quantiles(self, levels: Pair[Numbers], step: float = 0.0) -> Pair[Floats]:
        control, treatment = self._distributions
        return control.quantiles(levels[0], step), treatment.quantiles(levels[1], step)

    def pooled_quantiles(self, levels: Numbers, step: float = 0.0) -> Floats:
        return pooled_quantiles(self._distributions, levels, step)

    def common_values(self, low: float, high: float, *, origin: float, width: float, least: int) -> Cells:
        return self._plain.common_values(low, high, origin=origin, width=width, least=least)

    def user_counts(self, thresholds: Pair[Numbers]) -> Pair[UserCounts]:
        return self._plain.user_counts(thresholds)

    def moments(self, thresholds: Pair[Numbers], level: float, step: float = 0.0) -> Pair[Moments]:
        def sums(arm: int, threshold: float) -> Sums:
            activity = self._arms[arm]
            share = min(self._distributions[arm].count(threshold, step)[0] / activity.events, 1.0)
            effect, dominance = self._noise(share, level, step)[arm]
            noise, offset = effect * activity.events * share * (1 - share), share - level
            squares = noise + offset**2 * activity.squares
            return Sums(offset * activity.events, squares, offset * activity.squares, dominance * noise)

        control, treatment = (Moments.of([sums(arm, at) for at in thresholds[arm]]) for arm in (0, 1))
        return control, treatment

    def mean_moments(self) -> Pair[MeanMoments]:
        return self._means

    def window(self, bounds: Pair[tuple[float, float]]) -> Pair[ValueWindow]:
        raise UnsupportedError("Like-for-like events cannot be resampled. Use the default method.")

    def thinned(self, limit: int | None, past_limit: int | None = None) -> Reducer:
        return like_for_like(self._plain.thinned(limit), self._table.dimensions)

    @cached_property
    def _distributions(self) -> Pair[Distribution]:
        return self._cells.reweighted(self._table, self._weights)

    @cached_property
    def _means(self) -> Pair[MeanMoments]:
        means = (self._weights * self._table.totals).sum(axis=1) / self._table.events.sum(axis=1)
        found = zip(
            self._residuals(Score(), self._table), means.tolist(), self._plain.mean_moments(), strict=True
        )
        control, treatment = (replace(own, mean=mean, only=plain.only) for own, mean, plain in found)
        return control, treatment

    def _residuals(self, score: Score, table: CellTable) -> list[MeanMoments]:
        offsets = self._weights * _by_group(self._groups, table, table.totals)
        found = self._cells.cell_moments(table, score, self._weights, offsets)
        return [replace(arm, squares=arm.squares * self._inflation) for arm in found]

    def _noise(self, share: float, level: float, step: float) -> list[tuple[float, float]]:
        """Give each arm's design effect, and its busiest user's part in it, near a share.

        They change slowly, so one pass over the events serves all shares within half a logit.
        """
        centre = math.log(level / (1 - level)) if 0 < level < 1 else 0.0
        share = min(max(share, 1e-4), 1 - 1e-4)
        anchor = 1 / (1 + math.exp(-centre - round(math.log(share / (1 - share)) - centre)))
        if (anchor, step) not in self._noises:
            control, treatment = self.quantiles(([anchor], [anchor]), step)
            score = Score((float(control[0]), float(treatment[0])), step)
            table = self._cells.cells(self._table.dimensions, score)
            residuals = self._residuals(score, _aligned(table, self._table))
            self._noises[anchor, step] = [
                _design(arm, own, part.count(threshold, step)[0] / arm.events)
                for arm, own, part, threshold in zip(
                    self._arms, residuals, self._distributions, (control[0], treatment[0]), strict=True
                )
            ]
        return self._noises[anchor, step]


def _aligned(table: CellTable, wanted: CellTable) -> CellTable:
    """Give a table with the columns of another. They differ if a warehouse has grown between the two."""
    number = {label: index for index, label in enumerate(wanted.labels)}
    columns = [*(number.get(label, len(number)) for label in table.labels), len(number)]
    summed: list[Any] = [
        np.stack([np.bincount(columns, row, len(number) + 1) for row in part])
        for part in (table.events, table.totals)
    ]
    events, totals = summed
    return replace(wanted, events=events, totals=totals)


def _design(arm: Activity, residuals: MeanMoments, share: float) -> tuple[float, float]:
    independent = arm.events * share * (1 - share)
    # Where every event is on one side, assume the worst: that each user's events are all alike.
    if independent < 0.5 or not residuals.squares:
        return arm.squares / arm.events, 0.0
    return residuals.squares / independent, residuals.largest / residuals.squares


def likeliest_carrier(reducer: Reducer, statistic: Statistic, sign: int) -> tuple[str | None, int]:
    """Give the dimension in which a change is most concentrated, if any, and how many values were tried.

    This only says where to look, in one pass for each dimension. `sign` is the change's direction.
    """
    if not isinstance(reducer, WithDimensions):
        return None, 0
    score = Score()
    if statistic.kind != "mean":
        at = (
            statistic.parameter
            if statistic.kind == "over"
            else float(reducer.pooled_quantiles([statistic.parameter])[0])
        )
        score = Score((at, at))
    excesses, searched = {}, 0
    for name in reducer.dimensions:
        table = reducer.cells([name], score)
        alone = _groups(table, reducer.activity()) > 0
        if alone.sum() < 2:
            continue
        events, means = table.events[:, alone], table.totals[:, alone] / table.events[:, alone]
        control, treatment = means if score.thresholds is None else 1 - means
        changes, levels = (events.sum(axis=0) * part for part in (sign * (treatment - control), abs(control)))
        searched += int(alone.sum())
        if changes.sum() > 0 and levels.sum() > 0:
            shares = np.minimum(levels / levels.sum(), events.sum(axis=0) / events.sum())
            excesses[name] = float((changes / changes.sum() - shares).max())
    best = max(excesses, key=excesses.__getitem__, default=None)
    return (best if best and excesses[best] > _LEAST_EXCESS else None), searched
