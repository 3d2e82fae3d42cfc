"""Critical values and p-values for a z statistic, for one look or for any number of them.

The always-valid boundary is the normal mixture of Waudby-Smith et al. (2021), "Time-uniform central limit
theory and asymptotic confidence sequences". Its clock is the events in both arms: users would stop
counting once a population had all entered, while its events, and the chances of a false alarm, go on.
"""

import math
from statistics import NormalDist

from quantab_platform.stats.options import Options
from quantab_platform.stats.results import Interval

# Below this a p-value would round to zero, which no finite sample can justify.
SMALLEST_P = 1e-300


def critical_value(options: Options, events: float) -> float:
    """Give the |z| beyond which a difference is rejected, with `events` in both arms together."""
    alpha = options.alpha
    if options.horizon == "fixed":
        return -NormalDist().inv_cdf(alpha if options.one_sided else alpha / 2)
    x = _information(options, events)
    root = math.sqrt(x + 1)
    log_odds = math.log1p(root / (2 * alpha)) if options.one_sided else math.log(root / alpha)
    return math.sqrt(2 * (x + 1) / x * log_odds)


def p_value(z: float, options: Options, events: float) -> float:
    """Give the p-value of z, which is positive when treatment is larger.

    It is below `options.alpha` exactly when z passes `critical_value` in the direction tested.
    """
    z = {"two-sided": abs(z), "greater": z, "less": -z}[options.alternative]
    if options.horizon == "fixed":
        p = math.erfc(z / math.sqrt(2)) / (2 if options.one_sided else 1)
    elif z <= 0:
        p = 1.0
    else:
        x = _information(options, events)
        exponent = z * z * x / (2 * (x + 1))
        p = math.sqrt(x + 1) * math.exp(-exponent)
        if options.one_sided:
            p /= max(-2 * math.expm1(-exponent), SMALLEST_P)
    return min(1.0, max(p, SMALLEST_P))


def normal_interval(estimate: float, error: float, options: Options, events: float) -> Interval:
    """Give the interval of a normal estimate with this standard error."""
    margin = critical_value(options, events) * error
    return Interval(estimate, estimate - margin, estimate + margin)


def _information(options: Options, events: float) -> float:
    log_alpha = math.log(2 * options.alpha if options.one_sided else options.alpha)
    return events * (-2 * log_alpha + math.log1p(-2 * log_alpha)) / options.planned_events
