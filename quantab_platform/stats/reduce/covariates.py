"""Covariates from events before exposure, for events held in memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.arm_columns import ArmColumns, dot, for_both
from quantab_platform.stats.reduce.distribution import pooled_quantiles
from quantab_platform.stats.reduce.protocol import LEAST_SLACK, CovariateSums, Floats, Moments, Numbers, Pair
from quantab_platform.stats.score import invert_gram


class ArrayCovariates:
    """The `Covariates` of events in memory. Each arm's `rows` hold one covariate each, by user code."""

    def __init__(
        self,
        arms: Pair[ArmColumns],
        past: Pair[ArmColumns],
        tenures: Pair[NDArray[Any] | None],
        levels: Numbers,
    ) -> None:
        self._arms = arms
        self._events = sum(len(columns.values) for columns in (*arms, *past))
        distributions = for_both(lambda arm: past[arm].distribution, self._events)
        thresholds = pooled_quantiles(distributions, levels)
        below = sum(part.values.searchsorted(thresholds, "right") for part in distributions)
        shares = np.asarray(below) / (distributions[0].events + distributions[1].events)

        def describe(arm: int) -> Floats:
            rows: Floats = np.multiply.outer(-shares, past[arm].counts)
            for row, threshold in zip(rows, thresholds, strict=True):
                row += past[arm].at_or_below(threshold)
            if (tenure := tenures[arm]) is not None:
                rows *= tenure
            return rows

        self.rows = for_both(describe, self._events)
        mean = (self.rows[0].sum(axis=1) + self.rows[1].sum(axis=1)) / (arms[0].size + arms[1].size)
        self.sums = for_both(lambda arm: self._centre(arm, mean), self._events)

    def moments(self, thresholds: Pair[Numbers], level: float, step: float) -> Pair[Moments]:
        def work(arm: int) -> Moments:
            return self._arms[arm].moments(
                np.asarray(thresholds[arm], np.float64), level, step, self.rows[arm]
            )

        return for_both(work, self._events)

    def errors(self, thresholds: Pair[float], level: float, step: float) -> tuple[float, float, float]:
        residuals = for_both(
            lambda arm: self._arms[arm].residuals(thresholds[arm], level, step), self._events
        )
        inverse = invert_gram(self.sums[0].gram + self.sums[1].gram)
        slopes = inverse @ sum(np.einsum("ji,i->j", self.rows[arm], residuals[arm]) for arm in (0, 1))

        def work(arm: int) -> Floats:
            rows, before = self.rows[arm], residuals[arm]
            after = before - np.einsum("j,ji->i", slopes, rows)
            leverage = np.einsum("ji,ji->i", rows, np.einsum("jk,ki->ji", inverse, rows))
            left_out = after / np.maximum(1 - leverage, LEAST_SLACK)
            return np.array([dot(part, part) for part in (before, after, left_out)])

        before, after, left_out = np.add(*for_both(work, self._events)).tolist()
        return before, after, left_out

    def _centre(self, arm: int, mean: Floats) -> CovariateSums:
        rows, columns = self.rows[arm], self._arms[arm]
        rows -= mean[:, None]
        by_events = np.einsum("ji,i->j", rows, columns.counts)
        return CovariateSums(columns.size, rows.sum(axis=1), by_events, np.einsum("ji,ki->jk", rows, rows))
