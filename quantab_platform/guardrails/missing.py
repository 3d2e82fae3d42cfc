"""The harm if the events that treatment lacks were the worst. Slow loads are the ones that get abandoned."""

import math

from quantab_platform.analysis.model import Standing
from quantab_platform.domain.metric import Metric
from quantab_platform.stats.reduce.protocol import Reducer
from quantab_platform.stats.results import Interval

DOUBT = 1.645
"""Standard errors to add to a deficit of events that is suspected but not shown."""
# The body is read at this part of the guarded level, where losing the slowest events moves it little.
_BODY = 0.25
# It stands out if it is further from the estimate than this part of the way to the upper bound.
_STANDS_OUT = 0.5


def as_worst(seen: Standing, metric: Metric, reducer: Reducer, missing: float) -> Interval:
    """Give a standing's harm, had treatment sent the `missing` share of its events, all as bad as can be."""
    assert seen.harm
    statistic, result = seen.guardrail.measure.statistic, seen.result
    rises, own = metric.better == "lower", result.treatment.estimate or 0.0
    if statistic.kind == "quantile":
        level = (statistic.parameter - (0 if rises else missing)) / (1 - missing) if missing < 1 else math.inf
        before, after = reducer.quantiles(([], [statistic.parameter, min(max(level, 0), 1)]))[1]
        shift = abs(after - before) if 0 < level < 1 else math.inf
    elif statistic.kind == "mean":
        [worst] = reducer.pooled_quantiles([1 if rises else 0])
        shift = missing * abs(max(worst, result.method.parameters.get("hit_value", worst) * rises) - own)
    else:
        # Each missing event may have been some user's only one above the threshold.
        lacking = missing * result.control.events / result.control.users
        shift = min(lacking, 1 - own) if rises else 0.0
    shift /= (result.control.estimate or 1) if seen.relative else 1
    # An estimate has to stay finite.
    moved = seen.harm.estimate + shift if math.isfinite(shift) else seen.harm.estimate
    return Interval(moved, seen.harm.low, seen.harm.high + shift)


def body_level(seen: Standing, metric: Metric, reducer: Reducer) -> float | None:
    """Give a low level at which treatment is slower by clearly more than at the guarded one, if any."""
    statistic, change = seen.guardrail.measure.statistic, seen.result.relative
    if statistic.kind != "quantile" or metric.better != "lower" or change is None:
        return None
    level = round(statistic.parameter * _BODY, 2) or statistic.parameter
    [control], [treatment] = reducer.quantiles(([level], [level]))
    limit = change.estimate + _STANDS_OUT * (change.high - change.estimate)
    return level if control > 0 and treatment / control - 1 > limit else None
