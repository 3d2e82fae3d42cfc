"""Covariates from events before exposure, for events held in memory."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats.reduce.arm_columns import ArmColumns
from quantab_platform.stats.reduce.distribution import pooled_quantiles
from quantab_platform.stats.reduce.passes import chunks, dot, for_both
from quantab_platform.stats.reduce.protocol import (
    LEAST_SLACK,
    CovariateSums,
    Floats,
    MeanHistory,
    Moments,
    Numbers,
    Pair,
)
from quantab_platform.stats.score import invert_gram


def residuals_at_levels(past: Pair[ArmColumns], levels: Numbers) -> Pair[Floats]:
    """Give each user's sᵢ − F·nᵢ at each of the events' pooled quantiles, with a row for each level."""
    events = sum(len(arm.values) for arm in past)
    distributions = for_both(lambda arm: past[arm].distribution, events)
    thresholds = pooled_quantiles(distributions, levels)
    shares = np.asarray(sum(part.through(thresholds) for part in distributions)) / events

    def describe(arm: int) -> Floats:
        rows: Floats = np.multiply.outer(-shares, past[arm].counts)
        for row, threshold in zip(rows, thresholds, strict=True):
            row += past[arm].at_or_below(threshold)
        return rows

    return for_both(describe, events)


def residuals_about_mean(arms: Pair[ArmColumns]) -> Pair[Floats]:
    """Give each user's Σ(value − mean), about both arms' pooled mean."""
    mean = sum(float(arm.values.sum()) for arm in arms) / max(sum(len(arm.values) for arm in arms), 1)

    def residuals(arm: ArmColumns) -> Floats:
        return arm.totals(lambda chunk: arm.values[chunk] - mean)

    return residuals(arms[0]), residuals(arms[1])


class ArrayCovariates:
    """The `Covariates` of events in memory. Each arm's `rows` hold one covariate each, by user code."""

    def __init__(
        self, arms: Pair[ArmColumns], rows: Pair[Floats], tenures: Pair[NDArray[Any] | None]
    ) -> None:
        self._arms, self.rows, self._events = arms, rows, sum(len(arm.values) for arm in arms)
        totals = for_both(lambda arm: self._scale(arm, tenures[arm]), self._events)
        mean = np.add(*totals) / (arms[0].size + arms[1].size)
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
        return self._fit(residuals)

    @cached_property
    def mean_residuals(self) -> Pair[Floats]:
        return residuals_about_mean(self._arms)

    def mean_history(self) -> MeanHistory:
        """Describe the one covariate of a mean."""
        control, treatment = (
            dot(rows[0], own) for rows, own in zip(self.rows, self.mean_residuals, strict=True)
        )
        return MeanHistory(self.sums, (control, treatment), self._fit(self.mean_residuals))

    def _fit(self, residuals: Pair[Floats]) -> tuple[float, float, float]:
        inverse = invert_gram(self.sums[0].gram + self.sums[1].gram)
        products = for_both(lambda arm: np.einsum("ji,i->j", self.rows[arm], residuals[arm]), self._events)
        slopes = inverse @ np.add(*products)

        def part(arm: int, chunk: slice) -> Floats:
            rows, before = self.rows[arm][:, chunk], residuals[arm][chunk]
            after = before - np.einsum("j,ji->i", slopes, rows)
            leverage = np.einsum("ji,ji->i", rows, np.einsum("jk,ki->ji", inverse, rows))
            left_out = after / np.maximum(1 - leverage, LEAST_SLACK)
            return np.array([dot(errors, errors) for errors in (before, after, left_out)])

        def work(arm: int) -> Floats:
            return np.array([part(arm, chunk) for chunk in chunks(self._arms[arm].size)])

        before, after, left_out = np.concatenate(for_both(work, self._events)).sum(axis=0).tolist()
        return before, after, left_out

    def _scale(self, arm: int, tenure: NDArray[Any] | None) -> Floats:
        """Weigh the arm's rows by tenure, and give their totals."""
        rows = self.rows[arm]
        rows *= 1 if tenure is None else tenure
        return np.asarray(rows.sum(axis=1))

    def _centre(self, arm: int, mean: Floats) -> CovariateSums:
        rows, columns = self.rows[arm], self._arms[arm]
        rows -= mean[:, None]
        by_events = np.einsum("ji,i->j", rows, columns.counts)
        return CovariateSums(columns.size, rows.sum(axis=1), by_events, np.einsum("ji,ki->jk", rows, rows))
