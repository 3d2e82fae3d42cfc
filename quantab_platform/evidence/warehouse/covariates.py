"""Variance reduction in a warehouse: users' covariates stay there, and only sums of them come back."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import sqlalchemy as sa

from quantab_platform.evidence.warehouse import cells
from quantab_platform.evidence.warehouse.dialects import Expression, Query, by_arm, count_if, double, only
from quantab_platform.evidence.warehouse.reading import Reading
from quantab_platform.evidence.warehouse.rules import Fate
from quantab_platform.evidence.warehouse.session import Session
from quantab_platform.evidence.warehouse.snapshot import Recipe, tenure_days
from quantab_platform.stats.reduce.protocol import (
    LEAST_SLACK,
    CovariateSums,
    Floats,
    MeanHistory,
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
        self.sums = (
            first.less(self._mean, self._reading.activity(arms[0]).events),
            second.less(self._mean, self._reading.activity(arms[1]).events),
        )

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
        query = _errors(user.residual, x, slopes, inverse)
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


def _errors(residual: Expression, x: Sequence[Expression], slopes: Floats, inverse: Floats) -> Query:
    """The three sums of squares of `Covariates.errors`."""
    after = residual - sum(double(slope) * column for slope, column in zip(slopes, x, strict=True))
    pairs = product(range(len(x)), repeat=2)
    leverage = sum(double(inverse[first, second]) * x[first] * x[second] for first, second in pairs)
    left_out = after / sa.func.greatest(double(1) - leverage, double(LEAST_SLACK), type_=sa.Double())
    return sa.select(*(sa.func.sum(part * part) for part in (residual, after, left_out)))


def read_mean_history(session: Session, arms: Pair[int], tenure_end_us: int) -> MeanHistory:
    """Two statements: the sums that fit the regression, and its errors."""
    rows = session.current.rows(True)

    def excess(reading: Reading, fate: Fate) -> Expression:
        assert reading.snapshot
        both = [reading.snapshot.arms[arm] for arm in arms]
        mean = sum(arm.mean.mean * arm.activity.events for arm in both) / sum(
            arm.activity.events for arm in both
        )
        return sa.func.coalesce(
            only(sa.func.sum(rows.c.value - double(mean)), rows.c.fate == int(fate)), double(0)
        )

    by_user = sa.select(
        rows.c.arm,
        count_if(rows.c.fate == int(Fate.COUNTED)).label("n"),
        excess(session.current, Fate.COUNTED).label("e"),
        (excess(session.past, Fate.HISTORY) * tenure_days(rows, tenure_end_us)).label("x"),
    )
    user = by_user.where(rows.c.arm.in_(arms)).group_by(rows.c.unit, rows.c.arm).subquery().c
    terms = (user.n, user.x, user.x * user.n, user.x * user.x, user.e, user.x * user.e)
    query = sa.select(user.arm, sa.func.count(), *map(sa.func.sum, terms)).group_by(user.arm)
    found = {arm: sums for arm, *sums in session.answer((arms, "mean"), query)}
    users, events, total, by_events, gram, residuals, products = np.array(
        [found[arm] for arm in arms], np.float64
    ).T
    mean = np.array([total.sum() / users.sum()])
    control, treatment = (
        CovariateSums(round(users[i]), total[[i]], by_events[[i]], gram[None, [i]]).less(mean, events[i])
        for i in (0, 1)
    )
    products, inverse = products - mean * residuals, invert_gram(control.gram + treatment.gram)
    query = _errors(user.e, [user.x - double(mean.item())], inverse[0] * products.sum(), inverse)
    [(before, after, left_out)] = session.answer((arms, "mean errors"), query)
    return MeanHistory((control, treatment), (products[0], products[1]), (before, after, left_out))
