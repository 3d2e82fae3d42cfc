"""The cluster-score statistic, as pure functions of per-arm sums.

Under the hypothesis that treatment's q-quantile is control's plus δ, both arms have the same share of
events at or below matching thresholds. The statistic is the gap between those shares over its standard
error across users. Every function works elementwise, so one call can cover many δ or many A/A splits.

A share is a ratio of two sums over users, so its variance is the delta method's, as in Deng, Knoblich and
Lu (2018).
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from quantab_platform.stats.reduce.protocol import Activity, CovariateSums, Floats, Moments, Pair

Values = Any
"""A number, or an array that broadcasts against the others."""

# Directions in which the covariates vary less than this, relative to the main one, are rounding error.
_GRAM_CUTOFF = 1e-10


@dataclass(frozen=True)
class Shares:
    """An arm's share at a threshold, with sums over its users of cᵢ = sᵢ − share·nᵢ."""

    users: Values
    events: Values
    event_squares: Values
    """Σnᵢ²."""
    share: Values
    squares: Values
    """Σcᵢ²."""
    by_events: Values
    """Σcᵢnᵢ."""
    by_covariates: Values = 0.0
    """Σcᵢxᵢ, with the covariates along the first axis."""

    @classmethod
    def from_sums(
        cls, users: Values, events: Values, event_squares: Values, level: float, sums: tuple[Values, ...]
    ) -> Self:
        """Build from `sums` = (Σr, Σr², Σrn), where rᵢ = sᵢ − level·nᵢ."""
        total, squares, by_events = sums
        offset = total / events
        centred = np.maximum(squares - 2 * offset * by_events + offset**2 * event_squares, 0)
        return cls(users, events, event_squares, level + offset, centred, by_events - offset * event_squares)

    @classmethod
    def from_moments(cls, activity: Activity, moments: Moments, level: float) -> Self:
        sums = (moments.total, moments.squares, moments.by_events)
        return cls.from_sums(activity.users, float(activity.events), activity.squares, level, sums)

    def __getitem__(self, index: Any) -> Self:
        """Pick thresholds, which lie along the last axis."""
        by_covariates = self.by_covariates[..., index] if np.ndim(self.by_covariates) else 0.0
        share, squares, by_events = self.share[index], self.squares[index], self.by_events[index]
        return replace(self, share=share, squares=squares, by_events=by_events, by_covariates=by_covariates)

    def squares_about(self, share: Values) -> Values:
        """Give Σ(sᵢ − share·nᵢ)²."""
        offset = self.share - share
        return np.maximum(self.squares + 2 * offset * self.by_events + offset**2 * self.event_squares, 0)

    def towards(self, upper: Self, level: Values) -> Self:
        """Move from just under a tied value towards `upper`, just over it, until the share is `level`."""
        jump = upper.share - self.share
        part = np.clip((level - self.share) / np.where(jump > 0, jump, 1), 0, 1)
        names = ("share", "squares", "by_events", "by_covariates")
        ends = {name: (getattr(self, name), getattr(upper, name)) for name in names}
        return replace(self, **{name: low + part * (high - low) for name, (low, high) in ends.items()})


@dataclass(frozen=True)
class Gap:
    """Control's share less treatment's, and the variance that each arm gives it."""

    size: Values
    variances: Pair[Values]
    weights: Pair[Values]
    """Each arm's share of all events."""
    common: Values = 0.0
    """Variance that adjustment removed from the gap, but that still moves both arms' shares together."""

    def bandwidth(self, level: Values) -> Values:
        """Give the d for which an arm's width, Q(level + d) − Q(level − d), stands for 1/density."""
        variance = self.variances[0] + self.variances[1]
        return np.minimum(2 * np.sqrt(variance), 0.9 * np.minimum(level, 1 - level))

    def error(self, widths: Pair[Values] = (1.0, 1.0)) -> Values:
        """Give the standard error √(λV).

        Where the arms' densities differ, the pooled quantile's own noise leaks into the gap. λ ≥ 1 allows
        for that. It is our own correction, checked by the simulations in docs/calibration.md.
        """
        total = widths[0] + widths[1]
        control = np.where(total > 0, widths[0] / np.where(total > 0, total, 1), 0.5)
        treatment = 1 - control
        leaked = self.variances[0] * control**2 + self.variances[1] * treatment**2
        leaked = leaked + self.common * (control - treatment) ** 2
        leaked = leaked / (self.weights[0] * treatment + self.weights[1] * control) ** 2
        return np.sqrt(np.maximum(self.variances[0] + self.variances[1], leaked))

    def z(self, widths: Pair[Values] = (1.0, 1.0)) -> Values:
        """Give the statistic, which is positive when treatment's values are the larger."""
        error = self.error(widths)
        return self.size / np.where(error > 0, error, np.inf)


def event_weights(arms: Pair[Shares]) -> Pair[Values]:
    events = arms[0].events + arms[1].events
    return arms[0].events / events, arms[1].events / events


def null_offset(under: Pair[Shares], over: Pair[Shares], level: float) -> Values:
    """Give the gap between shares that "no difference" implies, from both sides of the pooled quantile.

    Tied events there could count on either side, so a range of gaps fits. The smallest is the one to test.
    """
    weights = event_weights(under)
    low = np.maximum((under[0].share - level) / weights[1], (level - over[1].share) / weights[0])
    high = np.minimum((over[0].share - level) / weights[1], (level - under[1].share) / weights[0])
    return np.minimum(np.maximum(0.0, low), high)


def shares_at(under: Pair[Shares], over: Pair[Shares], level: Values, offset: Values) -> Pair[Shares]:
    """Split ties so that the arms' shares are `offset` apart, and pool to `level`."""
    weights = event_weights(under)
    return (
        under[0].towards(over[0], level + weights[1] * offset),
        under[1].towards(over[1], level - weights[0] * offset),
    )


def gap(arms: Pair[Shares]) -> Gap:
    pooled = _pooled_share(arms)
    squares = (arms[0].squares_about(pooled), arms[1].squares_about(pooled))
    return Gap(arms[0].share - arms[1].share, _variances(arms, squares), event_weights(arms))


def adjusted_gap(arms: Pair[Shares], sums: Pair[CovariateSums], inflation: float) -> Gap:
    """Give the gap less what the covariates' chance imbalance explains, for a row of thresholds.

    One regression serves both arms, with no term for the arm. `inflation` undoes its overfitting.
    """
    pooled, weights = _pooled_share(arms), event_weights(arms)
    products = [
        arm.by_covariates + np.outer(x.by_events, arm.share - pooled)
        for arm, x in zip(arms, sums, strict=True)
    ]
    slopes = invert_gram(sums[0].gram + sums[1].gram) @ (products[0] + products[1])
    explained = (sums[0].total / arms[0].events - sums[1].total / arms[1].events) @ slopes

    def squares(arm: int) -> Values:
        # If the variant changed how many events users send, a user's covariates weigh more or less in
        # the adjustment than their residual does in the gap.
        scaled = slopes * sums[1 - arm].users / (sums[0].users + sums[1].users) / weights[1 - arm]
        fitted = (scaled * (sums[arm].gram @ scaled - 2 * products[arm])).sum(axis=0)
        return inflation * np.maximum(arms[arm].squares_about(pooled) + fitted, 0)

    common = (slopes * (products[0] + products[1])).sum(axis=0) / (arms[0].events + arms[1].events) ** 2
    size = arms[0].share - arms[1].share - explained
    return Gap(size, _variances(arms, (squares(0), squares(1))), weights, common)


def invert_gram(gram: Floats) -> Floats:
    """Invert Σxxᵀ, which is singular when ties make two covariates equal."""
    return np.asarray(np.linalg.pinv(gram, _GRAM_CUTOFF, hermitian=True))


def _pooled_share(arms: Pair[Shares]) -> Values:
    weights = event_weights(arms)
    return weights[0] * arms[0].share + weights[1] * arms[1].share


def _variances(arms: Pair[Shares], squares: Pair[Values]) -> Pair[Values]:
    """Estimate from each arm alone and from both together, and keep the larger.

    Under an uneven split the first is too noisy in the small arm, and the second misses a change in spread.
    Keeping the larger is our own rule, from no paper: docs/calibration.md measures its error rates.
    """
    users = arms[0].users + arms[1].users
    per_user = (squares[0] + squares[1]) / (users - 1) / ((arms[0].events + arms[1].events) / users) ** 2
    separate = (squares[0] / arms[0].events ** 2, squares[1] / arms[1].events ** 2)
    pooled = (per_user / arms[0].users, per_user / arms[1].users)
    alone = separate[0] + separate[1] > pooled[0] + pooled[1]
    return np.where(alone, separate[0], pooled[0]), np.where(alone, separate[1], pooled[1])
