"""The studentised permutation test of a difference in quantiles, which shuffles whole users.

Shuffling leaves the pooled quantile v where it is. One Newton step from v puts an arm's own quantile at
v − R/M, in units of the width of a band around v, with standard error √Q/M. Here R = Σrᵢ and Q = Σrᵢ² over
the arm's users at v, and M counts its events in the band. The statistic is the difference of those two
quantiles over its standard error. So each shuffle needs only three sums, and users with equal terms are
dealt out together.

The test is exact when the arms share one distribution. Because every shuffle has its own standard error,
it also holds in large samples when only their quantiles are equal (Chung and Romano 2013).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from quantab_platform.errors import UnsupportedError
from quantab_platform.stats.methods.bootstrap.poisson import exact_level
from quantab_platform.stats.reduce.passes import for_both
from quantab_platform.stats.reduce.protocol import Floats, Ints, Pair, ValueWindow

# A user's count of spread events is rounded to 1/64, or partly rounded data would make every user unique.
_PARTS = 64
_BATCH_CELLS = 1 << 18
_NUMPY_LIMIT = 10**9
# Dealing out one group takes at least as long as a pass over this many events.
_EVENTS_A_DRAW = 10


@dataclass(frozen=True)
class Deck:
    """Both arms' users, in groups. `terms` has a column (r, r², events in the band) for each group."""

    terms: Floats
    sizes: Ints
    treated: Ints

    @classmethod
    def of(cls, bands: Pair[ValueWindow], pivot: float, level: float, step: float) -> Self:
        """Group the users of two windows with the same bounds, which hold `pivot` ± half a step."""
        exact = exact_level(level)
        residuals, inside = [], []
        for band in bands:
            # The offset keeps a count that is exactly half a part from rounding either way by chance.
            rounded = np.floor(band.at_or_below(pivot, step) * _PARTS + 0.499).astype(np.int64)
            residuals.append(rounded * exact.denominator - band.events * (exact.numerator * _PARTS))
            inside.append(np.bincount(band.kinds, minlength=len(band.events)))
        distinct, codes = np.unique(np.concatenate(residuals), return_inverse=True)
        keys, groups = np.unique(np.concatenate(inside) * len(distinct) + codes, return_inverse=True)
        r = distinct[keys % len(distinct)] / (exact.denominator * _PARTS)
        control, treated = (
            np.bincount(own, band.copies, len(keys)).astype(np.int64)
            for own, band in zip(np.split(groups, [len(bands[0].events)]), bands, strict=True)
        )
        return cls(np.stack([r, r * r, keys // len(distinct)]), control + treated, treated)

    def statistic(self, treated: Ints) -> Floats:
        """Give the statistic for each row of counts of treated users. Positive means larger values."""
        (r_a, q_a, m_a), (r_b, q_b, m_b) = (
            np.einsum("...g,tg->t...", users.astype(np.float64), self.terms)
            for users in (self.sizes - treated, treated)
        )
        error = np.sqrt(q_a * m_b**2 + q_b * m_a**2)
        statistic: Floats = (r_a * m_b - r_b * m_a) / np.where(error > 0, error, np.inf)
        return statistic

    def shuffle(self, resamples: int, rng: np.random.Generator) -> Floats:
        """Give the statistic after each shuffle. The arms keep their numbers of users."""
        if self.sizes.sum() >= _NUMPY_LIMIT:
            raise UnsupportedError(
                "bootstrap cannot shuffle a billion users. Use cluster-score, the default."
            )
        batch = max(1, _BATCH_CELLS // len(self.sizes))
        statistics = np.empty(resamples)
        for start in range(0, resamples, batch):
            count = min(batch, resamples - start)
            dealt = rng.multivariate_hypergeometric(self.sizes, int(self.treated.sum()), count)
            statistics[start : start + count] = self.statistic(dealt)
        return statistics

    def p_value(self, resamples: int, alternative: str, rng: np.random.Generator) -> float:
        # Two halves with a stream each can run side by side, and give the same answer if they do not.
        streams, counts = rng.spawn(2), (resamples // 2, resamples - resamples // 2)
        work = _EVENTS_A_DRAW * resamples * len(self.sizes)
        halves = for_both(lambda half: self.shuffle(counts[half], streams[half]), work)
        observed, shuffled = self.statistic(self.treated), np.concatenate(halves)
        if alternative == "two-sided":
            observed, shuffled = np.abs(observed), np.abs(shuffled)
        elif alternative == "less":
            observed, shuffled = -observed, -shuffled
        # Shuffles that tie with the data count as hits, whatever rounding made of them.
        return (1 + int((shuffled >= observed - 1e-9).sum())) / (1 + resamples)
