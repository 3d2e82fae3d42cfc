"""Variance reduction in a warehouse: users' covariates stay there, and only sums of them come back."""

from itertools import product

import numpy as np
import sqlalchemy as sa

from quantab_platform.evidence.warehouse import cells
from quantab_platform.evidence.warehouse.dialects import by_arm, count_if, double, only
from quantab_platform.evidence.warehouse.rules import Fate
from quantab_platform.evidence.warehouse.session import Session
from quantab_platform.evidence.warehouse.snapshot import Recipe
from quantab_platform.stats.reduce.protocol import (
    LEAST_SLACK,
    CovariateSums,
    Moments,
    Numbers,
    Pair,
    Sums,
)
from quantab_platform.stats.score import invert_gram

# A rehearsal must believe that history helps, to learn what the adjusted test will ask.
_GUESSED_ERRORS = (2.0, 1.0, 1.0)


class SqlCovariates:
    """A warehouse's `Covariates`. Until a snapshot has the recipe, covariates are guessed to be 0."""

    def __init__(self, session: Session, arms: Pair[int], recipe: Recipe) -> None:
        self._session, self._reading, self._arms, self._recipe = session, session.current, arms, recipe
        self._width = len(recipe.shares)
        snapshot = self._reading.having(recipe)
        self._columns = np.array(snapshot.plan.columns(recipe)) if snapshot else None
        first, second = (self._raw(arm) for arm in arms)
        self._mean = (first.total + second.total) / max(first.users + second.users, 1)
        self.sums = (self._centred(first, arms[0]), self._centred(second, arms[1]))

    def moments(self, thresholds: Pair[Numbers], level: float, step: float) -> Pair[Moments]:
        def answer(arm: int, own: Numbers) -> Moments:
            return Moments.of([self._sums_at(arm, at, level, step) for at in own], self._width)

        return answer(self._arms[0], thresholds[0]), answer(self._arms[1], thresholds[1])

    def errors(self, thresholds: Pair[float], level: float, step: float) -> tuple[float, float, float]:
        by_arms = dict(zip(self._arms, map(float, thresholds), strict=True))
        inverse = invert_gram(self.sums[0].gram + self.sums[1].gram)
        slopes = inverse @ sum(
            self._sums_at(arm, at, level, step).by_covariates for arm, at in by_arms.items()
        )
        user = self._users(by_arms, level, step).c
        x = [user[f"x_{index}"] for index in range(self._width)]
        after = user.residual - sum(double(slope) * column for slope, column in zip(slopes, x, strict=True))
        pairs = product(range(self._width), repeat=2)
        leverage = sum(double(inverse[first, second]) * x[first] * x[second] for first, second in pairs)
        left_out = after / sa.func.greatest(double(1) - leverage, double(LEAST_SLACK), type_=sa.Double())
        query = sa.select(*(sa.func.sum(part * part) for part in (user.residual, after, left_out)))
        found = self._session.aside((self._arms, self._recipe, *by_arms.values(), level, step), query)
        if found is None:
            return _GUESSED_ERRORS
        first, second, third = (float(total or 0) for total in found[0])
        return first, second, third

    def _users(self, thresholds: dict[int, float], level: float, step: float) -> sa.Subquery:
        """Each exposed user's residual and centred covariates."""
        rows = self._reading.rows(True)
        row, counted = rows.c, rows.c.fate == int(Fate.COUNTED)
        threshold = by_arm(row.arm, {arm: double(at) for arm, at in thresholds.items()})
        below = sa.func.coalesce(
            only(sa.func.sum(cells.counted(row.value, threshold, step)), counted), double(0)
        )
        covariates = zip(self._recipe.aggregates(rows), self._mean, strict=True)
        return (
            sa.select(
                (below - double(level) * count_if(counted)).label("residual"),
                *(
                    (column - double(mean)).label(f"x_{index}")
                    for index, (column, mean) in enumerate(covariates)
                ),
            )
            .where(row.arm.in_(self._arms))
            .group_by(row.unit)
            .subquery()
        )

    def _sums_at(self, arm: int, threshold: float, level: float, step: float) -> Sums:
        sums = self._reading.sums(arm, threshold, level, step)
        if self._columns is None or not len(sums.by_covariates):
            return sums._replace(by_covariates=np.zeros(self._width))
        return sums._replace(by_covariates=sums.by_covariates[self._columns] - sums.total * self._mean)

    def _raw(self, arm: int) -> CovariateSums:
        snapshot, columns, zeros = self._reading.snapshot, self._columns, np.zeros(self._width)
        if snapshot is None or columns is None:
            return CovariateSums(self._reading.users[arm], zeros, zeros, np.outer(zeros, zeros))
        sums = snapshot.arms[arm].covariates
        return CovariateSums(
            sums.users, sums.total[columns], sums.by_events[columns], sums.gram[np.ix_(columns, columns)]
        )

    def _centred(self, raw: CovariateSums, arm: int) -> CovariateSums:
        mean, total = self._mean, raw.total - raw.users * self._mean
        gram = raw.gram - np.outer(raw.total, mean) - np.outer(mean, total)
        return CovariateSums(
            raw.users, total, raw.by_events - self._reading.activity(arm).events * mean, gram
        )
