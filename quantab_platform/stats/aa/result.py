"""What an A/A check gives back, and the rule for its verdict. This loads without NumPy."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

from quantab_platform.domain.codec import Document
from quantab_platform.stats.results import Interval, Method

# A method fails only on strong evidence that its rate is above this multiple of alpha.
_ALLOWANCE = 1.2
_EVIDENCE = 0.001


@dataclass(frozen=True, kw_only=True)
class AACheck(Document):
    """How often a method found a difference between random halves of the same users.

    Attributes:
        splits: The splits that gave a p-value. Rates are shares of these.
        hits: Those with a p-value below `alpha`.
        fails_at: The number of hits from which the check fails.
        rate_interval: The false-positive rate with its 95% interval.
        histogram: The p-values, counted in 20 equal bins from 0 to 1.
        naive_rate: The rate of the formula for independent events on the same splits, for a quantile.
    """

    metric: str | None = None
    statistic: str
    status: Literal["pass", "fail", "insufficient-data"]
    reason: str | None = None
    users: int
    events: int
    alpha: float
    seed: int
    method: Method
    splits: int = 0
    hits: int = 0
    fails_at: int | None = None
    false_positive_rate: float | None = None
    rate_interval: Interval | None = None
    histogram: tuple[int, ...] = ()
    naive_rate: float | None = None


def failing_hits(splits: int, alpha: float) -> int:
    """Give the fewest hits for which P(Binomial(splits, 1.2·alpha) ≥ hits) ≤ 0.001."""
    from scipy.special import bdtrc

    # bdtrc(k, n, p) is P(Binomial(n, p) > k), which falls as k rises.
    return 1 + int((bdtrc(range(splits), splits, _ALLOWANCE * alpha) > _EVIDENCE).sum())


def rate_interval(hits: int, runs: int) -> Interval:
    """Give a rate with Wilson's 95% interval."""
    z = NormalDist().inv_cdf(0.975)
    middle = (hits + z * z / 2) / (runs + z * z)
    margin = z * math.sqrt(hits * (runs - hits) / runs + z * z / 4) / (runs + z * z)
    return Interval(hits / runs, middle - margin if hits else 0.0, middle + margin if hits < runs else 1.0)
