"""cluster-delta: closed-form errors across users, for quantiles and for the mean.

For quantiles this follows Liu, Sun, Varshney and Xu (2019), and for the mean Deng, Knoblich and Lu (2018).
Both are large-sample results, so the test is Student's, with degrees of freedom that fall as a few users
come to hold more of the events.
"""

from dataclasses import replace

from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats.methods import per_arm
from quantab_platform.stats.methods.mean import compare_means
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Pair, Reducer
from quantab_platform.stats.results import Inference, Insufficient
from quantab_platform.stats.score import Shares
from quantab_platform.stats.ties import screen


def cluster_delta(reducer: Reducer, statistic: Statistic, options: Options) -> Inference | Insufficient:
    if statistic.kind == "mean":
        return compare_means(reducer, options)
    level = statistic.parameter
    ties = screen(reducer, level, options)
    if isinstance(ties, Insufficient):
        return ties
    centres = per_arm.centres(reducer, level, ties.step)
    shares = share_errors(reducer, level, ties.step, centres)
    if refusal := per_arm.mass_point_refusal(
        "cluster-delta", reducer, ties, level, options, shares, needs_density=True
    ):
        return refusal
    errors = per_arm.quantile_errors(level, shares, per_arm.bands(reducer, level, ties.step, shares))
    found = per_arm.across_users(reducer, centres, errors, options)
    if isinstance(found, Insufficient):
        return found
    return replace(found, parameters=ties.parameters)


def share_errors(reducer: Reducer, level: float, step: float, centres: Pair[float]) -> Pair[float]:
    """Give the clustered standard error of each arm's share of events at or below its quantile."""
    moments = reducer.moments(([centres[0]], [centres[1]]), level, step)
    control, treatment = (
        per_arm.clustered_error(activity, float(Shares.from_moments(activity, sums, level).squares[0]))
        for activity, sums in zip(reducer.activity(), moments, strict=True)
    )
    return control, treatment
