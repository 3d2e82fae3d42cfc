"""The reducer for events in a warehouse. It is only ever used inside `reading.settle`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import sqlalchemy as sa

from quantab_platform.evidence.warehouse import sketch
from quantab_platform.evidence.warehouse.cells import SqlCells
from quantab_platform.evidence.warehouse.covariates import SqlCovariates, read_mean_history
from quantab_platform.evidence.warehouse.dialects import double
from quantab_platform.evidence.warehouse.rules import Fate
from quantab_platform.evidence.warehouse.session import Session
from quantab_platform.evidence.warehouse.sketch import Histogram
from quantab_platform.evidence.warehouse.snapshot import Recipe
from quantab_platform.stats.reduce.protocol import (
    Activity,
    Cells,
    Covariates,
    Floats,
    MeanHistory,
    MeanMoments,
    Moments,
    Numbers,
    Pair,
    UserCounts,
    ValueWindow,
)

T = TypeVar("T")


class SqlReducer(SqlCells):
    """Two arms of a session. `tenure_end_us` says until when users have been in, once history is wanted."""

    def __init__(
        self, session: Session, columns: Mapping[str, str], arms: Pair[int], tenure_end_us: Callable[[], int]
    ) -> None:
        super().__init__(session, columns, arms)
        self._reading, self._tenure_end_us = session.current, tenure_end_us

    def activity(self) -> Pair[Activity]:
        return self._reading.activity(self._arms[0]), self._reading.activity(self._arms[1])

    def quantiles(self, levels: Pair[Numbers], step: float = 0.0) -> Pair[Floats]:
        return self._each(
            levels, lambda arm, own: np.array([self._reading.quantile((arm,), p, step) for p in own])
        )

    def pooled_quantiles(self, levels: Numbers, step: float = 0.0) -> Floats:
        return np.array([self._reading.quantile(self._arms, level, step) for level in levels])

    def common_values(self, low: float, high: float, *, origin: float, width: float, least: int) -> Cells:
        find = partial(sketch.common_values, bounds=(low, high), origin=origin, width=width, least=least)
        first, second = (self._reading.held(arm, low, high) for arm in self._arms)
        if first and second:
            cells, _ = find([Histogram.of_band(first), Histogram.of_band(second)])
            return cells
        cells, is_exact = find([self._reading.histogram(arm) for arm in self._arms])
        if is_exact:
            return cells
        row = self._reading.rows(False).c
        near = sa.select(
            row.value, sa.func.floor((row.value - double(origin)) / double(width)).label("cell")
        ).where(
            row.fate == int(Fate.COUNTED),
            row.arm.in_(self._arms),
            row.value.between(double(low), double(high)),
        )
        event = near.subquery().c
        query = (
            sa.select(sa.func.min(event.value), sa.func.count())
            .group_by(event.cell)
            .having(sa.func.count() >= least)
        )
        found = self._session.aside((self._reading, self._arms, low, high, origin, width, least), query)
        if found is None:
            return cells
        values, counts = np.array(sorted(map(tuple, found)), np.float64).reshape(-1, 2).T
        return Cells(values, counts.astype(np.int64))

    def moments(self, thresholds: Pair[Numbers], level: float, step: float = 0.0) -> Pair[Moments]:
        def answer(arm: int, own: Numbers) -> Moments:
            sums = (self._reading.sums(arm, threshold, level, step) for threshold in own)
            return Moments.of([at._replace(by_covariates=np.empty(0)) for at in sums])

        return self._each(thresholds, answer)

    def mean_moments(self) -> Pair[MeanMoments]:
        if snapshot := self._reading.snapshot:
            control, treatment = (
                replace(snapshot.arms[arm].mean, only=self._reading.histogram(arm).only) for arm in self._arms
            )
            return control, treatment
        # Every snapshot has these, so the guess need only let the rehearsal go on.
        self._reading.missed = True
        return MeanMoments(1.0, 1.0, 0.0, 0.0), MeanMoments(1.0, 1.0, 0.0, 0.0)

    def user_counts(self, thresholds: Pair[Numbers]) -> Pair[UserCounts]:
        def answer(arm: int, own: Numbers) -> UserCounts:
            windows = ((at, self._reading.band(arm, at, at).window) for at in own)
            sides = [window.sides(at, window.copies) for at, window in windows]
            # A guess takes each event for a user.
            return UserCounts(
                *np.minimum(np.array(sides, np.int64), self._reading.activity(arm).users).reshape(-1, 2).T
            )

        return self._each(thresholds, answer)

    def window(self, bounds: Pair[tuple[float, float]]) -> Pair[ValueWindow]:
        return self._each(bounds, lambda arm, own: self._reading.band(arm, *own).narrowed(*own))

    def thinned(self, limit: int | None, past_limit: int | None = None) -> "SqlReducer":
        return SqlReducer(
            self._session.thinned(limit, past_limit), self._columns, self._arms, self._tenure_end_us
        )

    def past_activity(self) -> Pair[Activity] | None:
        past = self._session.past
        if not all(past.histogram(arm).events for arm in self._arms):
            return None
        return past.activity(self._arms[0]), past.activity(self._arms[1])

    def covariates(self, levels: Numbers) -> Covariates | None:
        past = self._session.past
        if self.past_activity() is None:
            return None
        thresholds = tuple(past.quantile(self._arms, level, 0.0) for level in levels)
        bands = [[past.band(arm, threshold, threshold) for arm in self._arms] for threshold in thresholds]
        shares = tuple(
            sum(band.count(threshold) for band in pair) / sum(band.events for band in pair)
            for threshold, pair in zip(thresholds, bands, strict=True)
        )
        return SqlCovariates(self._session, self._arms, Recipe(thresholds, shares, self._tenure_end_us()))

    def mean_history(self) -> MeanHistory | None:
        if self.past_activity() is None or self._session.rehearsing:
            return None
        return read_mean_history(self._session, self._arms, self._tenure_end_us())

    def _each(self, asked: Pair[Any], answer: Callable[[int, Any], T]) -> Pair[T]:
        return answer(self._arms[0], asked[0]), answer(self._arms[1], asked[1])
