"""Failures in disguise, such as timeouts logged as -1 or 0, which make a variant look fast."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.domain.metric import Metric
from quantab_platform.domain.text import counted
from quantab_platform.domain.units import plain_number
from quantab_platform.stats import health
from quantab_platform.stats.reduce import user_codes
from quantab_platform.stats.reduce.protocol import Floats
from quantab_platform.stats.results import Note

# Negative values from fewer users than both of these are a few bad clocks, and move no statistic.
_NEGATIVE_USERS, _NEGATIVE_SHARE = 3, 0.001
# Users who view more pages meet more real zeros too, but seldom this many times more.
_DISGUISED_RATIO = 1.5


@dataclass(frozen=True, kw_only=True)
class LowValues:
    """How many of one arm's users sent a value that may be a failure.

    Attributes:
        negative, not_positive: Users with a value below 0, and with one of 0 or below.
        negatives: The least and the greatest value below 0.
    """

    negative: int = 0
    not_positive: int = 0
    negatives: tuple[float, ...] = ()

    @staticmethod
    def of(users: NDArray[Any], values: Floats) -> "LowValues":
        low = np.flatnonzero(values <= 0)
        below = low[values[low] < 0]
        return LowValues(
            negative=user_codes.compact(users[below])[1],
            not_positive=user_codes.compact(users[low])[1],
            negatives=(float(values[below].min()), float(values[below].max())) if len(below) else (),
        )


def problems(
    metric: Metric, users: Mapping[str, int], lows: Mapping[str, LowValues], declare: Callable[[str], str]
) -> Iterator[Note]:
    """Find such failures among each variant's `users`. `declare` says how to set a failure value."""
    arms, totals = list(lows.values()), list(users.values())
    is_sentinel = not metric.unit and len({end for arm in arms for end in arm.negatives}) == 1
    is_real = metric.failure_value == "none" or metric.per_user in ("any", "count")
    if is_real or not (metric.is_time_or_size or is_sentinel):
        return
    odd = [arm.not_positive if metric.is_time else arm.negative for arm in arms]
    shares = {name: count / total for name, count, total in zip(users, odd, totals, strict=True) if total}
    value = plain_number(min((end for arm in arms for end in arm.negatives), default=0))
    advice = f"If {value} marks a failure, {declare(value)}. If such values are real, {declare('none')}."
    p_value = health.event_coverage(totals, odd)
    differs = p_value is not None and p_value < health.ALPHA
    if differs and max(shares.values()) > _DISGUISED_RATIO * min(shares.values()):
        listed = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
        below = "of 0 or less" if metric.is_time else "below 0"
        message = f"The share of users with a {metric.name} {below} differs by variant ({listed})."
        yield Note("disguised-failures", f"{message} {advice}")
    elif (negative := sum(arm.negative for arm in arms)) >= max(
        _NEGATIVE_USERS, _NEGATIVE_SHARE * sum(totals)
    ):
        yield Note("negative-values", f"{counted(negative, 'user')} sent a negative {metric.name}. {advice}")
