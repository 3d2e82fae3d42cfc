"""cluster-score's p-value, and the naive method's, for a whole batch of A/A splits at once.

The formulas in `score` work elementwise, so here they get arrays with an entry for each split. A split that
is at all out of the ordinary gets NaN, and is left to the methods themselves.
"""

from dataclasses import replace
from typing import NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from quantab_platform.stats import score, sequential
from quantab_platform.stats.aa.splits import Splitter
from quantab_platform.stats.methods import per_arm
from quantab_platform.stats.methods.cluster_score.inversion import Adjustment
from quantab_platform.stats.methods.history import is_balanced
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.covariates import ArrayCovariates
from quantab_platform.stats.reduce.protocol import CovariateSums, Floats, Pair, Reducer
from quantab_platform.stats.reduce.weighted_quantiles import Weights, at_ranks, batch_size, spread_quantiles
from quantab_platform.stats.score import Gap, Shares
from quantab_platform.stats.ties import FEWEST_USERS, Ties, is_mass_point

_BATCH = 64


class _Half(NamedTuple):
    """Sums over one half's users, with an entry for each split."""

    events: Floats
    below: Floats
    """The events below the window."""
    under: Shares
    """Just under the pooled quantile."""
    over: Shares

    @classmethod
    def of(cls, sums: Floats, level: float) -> Self:
        """Name the sums of the rows of `SplitScores._table`."""
        users, events, event_squares, below, *terms = sums
        under, over = (
            Shares.from_sums(users, events, event_squares, level, tuple(side))
            for side in np.split(np.array(terms), 2)
        )
        return cls(events, below, under, over)


class SplitScores:
    """The p-values of a splitter's splits, for one quantile.

    `whole` holds all the events. `adjustment` is the one planned for it, which no split changes.
    """

    def __init__(
        self,
        splitter: Splitter,
        whole: Reducer,
        level: float,
        ties: Ties,
        options: Options,
        adjustment: Adjustment | None,
    ) -> None:
        self._splitter, self._whole, self._adjustment = splitter, whole, adjustment
        self._level, self._ties, self._options = level, ties, options
        pooled, window = float(whole.pooled_quantiles([level], ties.step)[0]), splitter.window
        self._thresholds = (pooled if ties.step else float(np.nextafter(pooled, -np.inf)), pooled)
        terms = (splitter.terms(at, level, ties.step) for at in self._thresholds)
        self._table = np.vstack([window.events > 0, window.events, window.events**2, window.below, *terms])

    def p_values(self, splits: int) -> Floats:
        """Give a row (cluster-score, naive) for each split."""
        window = self._splitter.window
        batch = batch_size(window.copies, window.kinds, self._ties.step, _BATCH)
        # Tiny samples have empty halves, whose NaNs are as they should be.
        with np.errstate(all="ignore"):
            return np.vstack([self._batch(range(splits)[at : at + batch]) for at in range(0, splits, batch)])

    def _batch(self, splits: range) -> Floats:
        level, weights = self._level, self._splitter.weights(splits)
        control, treatment = halves = [_Half.of(sums, level) for sums in self._sums(self._table, weights)]
        under, over = (control.under, treatment.under), (control.over, treatment.over)
        offset = score.null_offset(under, over, level)
        if self._adjustment is None:
            gap = score.gap(score.shares_at(under, over, level, offset))
        else:
            gap = self._adjusted_gap(splits, under, over, offset, self._adjustment)
        plain, widths, centres, errors = zip(
            *(self._quantiles(weights[arm], halves[arm], gap.bandwidth(level)) for arm in (0, 1)), strict=True
        )
        z = np.stack([gap.z(widths), (centres[1] - centres[0]) / np.hypot(*errors)], axis=1)
        ordinary = np.isfinite(z.sum(axis=1) + sum(widths) + sum(plain)) & adjustment_stands(
            gap.size - offset, level
        )
        if ordinary.any():
            ordinary &= self._screened(weights, halves, np.array(plain), ordinary)
        events = self._whole.activity()[0].events
        found = np.full(z.shape, np.nan)
        found[ordinary] = np.reshape(
            [sequential.p_value(one, self._options, events) for one in z[ordinary].flat], (-1, 2)
        )
        return found

    def _sums(self, table: Floats, weights: Pair[Weights]) -> Pair[Floats]:
        """Sum each row of a table by kind over each half, with a column for each split."""
        treated = weights[1].totals(table)
        return np.einsum("jk,k->j", table, self._splitter.window.copies)[:, None] - treated, treated

    def _quantiles(
        self, weights: Weights, half: _Half, reach: Floats
    ) -> tuple[Floats, Floats, Floats, Floats]:
        """Give a half's event at the quantile, its width for λ, and the naive estimate and standard error."""
        level, step, window = self._level, self._ties.step, self._splitter.window
        events, below, counts = half.events, half.below, weights.rows(window.kinds)
        share_error = np.sqrt(level * (1 - level) / events)
        near = per_arm.bandwidth(level, share_error)
        targets = (level + np.stack([0 * near, -reach, reach, -near, near])) * events

        def ranked(positions: Floats) -> Floats:
            ranks = np.nan_to_num(positions - below, nan=-1).astype(np.int64)
            return np.array(at_ranks(window.values, counts, list(ranks)))

        firsts = np.ceil(targets * (1 - 1e-14)) - 1
        if step:
            [plain] = ranked(firsts[:1])
            centre, *ends = spread_quantiles(
                window.values, self._splitter.bounds, counts, targets - below, step
            )
        else:
            position = level * (events - 1)
            plain, *ends, lower, upper = ranked(np.vstack([firsts, np.floor(position), np.ceil(position)]))
            centre = lower + (upper - lower) * (position % 1)
        low, high, near_low, near_high = ends
        return plain, high - low, centre, share_error * (near_high - near_low) / (2 * near)

    def _screened(
        self, weights: Pair[Weights], halves: list[_Half], plain: Floats, usable: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Mark the splits that `ties.screen` is sure to pass."""
        splitter, tail = self._splitter, min(self._level, 1 - self._level)
        lowest, highest = plain[:, usable].min(), np.nextafter(plain[:, usable].max(), -np.inf)
        sides = [
            splitter.around(lowest).at_or_below(lowest) > 0,
            splitter.around(highest).at_or_below(highest) < splitter.window.events,
        ]
        users = np.vstack(
            [*self._sums(np.array(sides, np.float64), weights), *(half.events * tail for half in halves)]
        )
        passed: NDArray[np.bool_] = users.min(axis=0) >= FEWEST_USERS
        for value in np.unique(plain[0][self._ties.same(*plain)]):
            if is_mass_point(self._whole, self._ties, value, self._level, self._options):
                passed &= plain[0] != value
        return passed

    def _adjusted_gap(
        self, splits: range, under: Pair[Shares], over: Pair[Shares], offset: Floats, adjustment: Adjustment
    ) -> Gap:
        x, inflation = cast(ArrayCovariates, adjustment.covariates).rows[0], adjustment.inflation
        splitter, level, size = self._splitter, self._level, len(x)
        first, second = np.triu_indices(size)

        def features() -> Floats:
            data, columns = splitter.data, splitter.columns
            past = np.bincount(data.history.users if data.history else [], minlength=data.size)
            products = [x * columns.residuals(at, level, self._ties.step) for at in self._thresholds]
            return np.vstack(
                [x, x * columns.counts, *products, np.ones(data.size), past, x[first] * x[second]]
            )

        # By arm, feature and split.
        found = np.array([splitter.sums(split, "covariates", features) for split in splits]).transpose(
            1, 2, 0
        )
        total, by_events, by_under, by_over, counts, triangle = np.split(
            found, np.cumsum([size] * 4 + [2]), axis=1
        )
        users, past_events = counts.swapaxes(0, 1)
        gram = np.empty((2, size, size, len(splits)))
        gram[:, first, second] = gram[:, second, first] = triangle

        def with_covariates(arms: Pair[Shares], sums: Floats) -> Pair[Shares]:
            control, treatment = (
                replace(arms[i], by_covariates=sums[i] - by_events[i] * (arms[i].share - level))
                for i in (0, 1)
            )
            return control, treatment

        arms = score.shares_at(
            with_covariates(under, by_under), with_covariates(over, by_over), level, offset
        )
        gaps = []
        for split in range(len(splits)):
            control, treatment = (
                CovariateSums(
                    round(users[i, split]),
                    total[i, :, split],
                    by_events[i, :, split],
                    gram[i, ..., split],
                )
                for i in (0, 1)
            )
            gap = score.adjusted_gap(
                (_pick(arms[0], split), _pick(arms[1], split)), (control, treatment), inflation
            )
            balanced = is_balanced((control, treatment), self._options, len(splitter.data.values))
            gaps.append([gap.size if balanced else np.full(1, np.nan), *gap.variances, gap.common])
        sizes, *variances, common = np.hstack(gaps)
        # Without history in both halves there is no adjustment.
        sizes[past_events.min(axis=0) < 0.5] = np.nan
        return Gap(sizes, (variances[0], variances[1]), score.event_weights(arms), common)


def adjustment_stands(adjustment: score.Values, level: float) -> score.Values:
    """Say whether cluster-score is sure to keep an adjustment to the gap. A larger one needs its search."""
    return abs(adjustment) <= min(level, 1 - level) / 2


def _pick(shares: Shares, split: int) -> Shares:
    """Give one split's shares, as a row of one threshold."""
    sizes = {name: getattr(shares, name)[split] for name in ("users", "events", "event_squares")}
    return replace(shares[split : split + 1], **sizes)
