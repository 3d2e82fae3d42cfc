"""Events that failed, and count as worse than any measurement."""

import math
from dataclasses import replace

import numpy as np

from quantab_platform.domain.metric import Metric
from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats.options import FAILED, Options, failed_value
from quantab_platform.stats.reduce.protocol import Floats, Reducer
from quantab_platform.stats.results import Inference, Insufficient, Interval
from quantab_platform.stats.ties import compare_shares

# No measurement is this large, so such a number owes its size to a failure.
TAINTED = FAILED / 10_000


def refusal(reducer: Reducer, statistic: Statistic, options: Options) -> Insufficient | None:
    """Refuse a statistic that failures have made infinitely bad, and compare their shares instead."""
    if options.failed is None or statistic.kind == "over":
        return None
    shares = compare_shares(reducer, options.failed, FAILED / 8, options)
    if shares is None:
        everything = abs(reducer.pooled_quantiles([0.5])[0]) == FAILED
        return Insufficient("Every event in both arms is a failure.") if everything else None
    failed = [share if options.failed > 0 else 1 - share for share in (shares.control, shares.treatment)]
    if statistic.kind == "mean":
        advice = (
            "A mean needs a size for each failure. Give the metric a --cap, which failures then count as."
        )
        return Insufficient(advice, mass_point=shares)
    tail = 1 - statistic.parameter if options.failed > 0 else statistic.parameter
    if all(share < tail - 1 / arm.events for share, arm in zip(failed, reducer.activity(), strict=True)):
        return None
    reason = f"So many events failed that {statistic} is a failure. Their shares are compared instead."
    return Insufficient(reason, mass_point=shares)


def measured(estimate: float | None, events: int, statistic: Statistic, options: Options) -> float | None:
    """Give an arm's estimate, unless it rests on a failure."""
    weight = events if statistic.kind == "mean" else 1
    return None if options.failed and abs(estimate or 0) * weight >= TAINTED else estimate


def unbounded(found: Inference, control: float | None) -> Inference:
    """Open each end of an interval that reaches the failures."""

    def opened(interval: Interval, unit: float) -> Interval:
        low, high = (
            math.copysign(math.inf, end) if abs(end) * unit >= TAINTED else end
            for end in (interval.low, interval.high)
        )
        return replace(interval, low=low, high=high)

    return replace(
        found,
        difference=opened(found.difference, 1),
        relative=found.relative and opened(found.relative, abs(control or 1)),
        unadjusted=found.unadjusted and opened(found.unadjusted, 1),
    )


def with_failures(values: Floats, metric: Metric) -> Floats:
    """Give the values, with those that the metric calls failures made the worst."""
    failed = failed_value(metric)
    return values if failed is None else np.where(values == metric.failure_value, failed, values)
