"""From two independent arms' own intervals to one for their difference, and one for their ratio.

This is the method of variance estimates recovery (Zou and Donner 2008). For normal intervals it gives the
usual interval of a difference, and Fieller's of a ratio.
"""

import math

from quantab_platform.stats.results import Interval


def difference_of(control: Interval, treatment: Interval) -> Interval:
    estimate = treatment.estimate - control.estimate
    down = math.hypot(treatment.estimate - treatment.low, control.high - control.estimate)
    up = math.hypot(treatment.high - treatment.estimate, control.estimate - control.low)
    return Interval(estimate, estimate - down, estimate + up)


def relative_of(control: Interval, treatment: Interval) -> Interval | None:
    """Give the changes r for which the interval of treatment − (1 + r)·control holds zero."""
    if control.estimate <= 0:
        return None
    ratio = treatment.estimate / control.estimate
    below, above = 1 - control.low / control.estimate, control.high / control.estimate - 1

    def end(limit: float, sign: int) -> float:
        own = abs(limit - treatment.estimate) / control.estimate
        # A ratio moves away from zero as control falls, and towards zero as it rises.
        shared = below if sign * limit > 0 else above
        towards_zero = sign * limit <= 0
        if math.isinf(own + shared) or (shared >= 1 and not towards_zero):
            return sign * math.inf
        # Two forms of one root of (ratio − x)² = own² + (shared·x)². Each avoids a division by zero.
        root = math.sqrt(max(own**2 * (1 - shared**2) + (shared * ratio) ** 2, 0))
        if towards_zero:
            return (ratio**2 - own**2) / (ratio - sign * root) if ratio else 0.0
        return (ratio + sign * root) / (1 - shared**2)

    return Interval(ratio - 1, end(treatment.low, -1) - 1, end(treatment.high, 1) - 1)
