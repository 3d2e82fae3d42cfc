"""cluster-delta: closed-form errors across users, for quantiles and for the mean.

For quantiles this follows Liu, Sun, Varshney and Xu (2019), and for the mean Deng, Knoblich and Lu (2018).
Both are large-sample results, so the test is Student's, with degrees of freedom that fall as a few users
come to hold more of the events.
"""

from dataclasses import replace

from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats.methods import per_arm
from quantab_platform.stats.methods.cluster_score.method import DOMINANT_SHARE, narrow_notes
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Pair, Reducer
from quantab_platform.stats.results import Inference, Insufficient, Note
from quantab_platform.stats.score import Shares
from quantab_platform.stats.ties import FEWEST_USERS, screen


def cluster_delta(reducer: Reducer, statistic: Statistic, options: Options) -> Inference | Insufficient:
    if statistic.kind == "mean":
        return _mean(reducer, options)
    level = statistic.parameter
    ties = screen(reducer, level, options)
    if isinstance(ties, Insufficient):
        return ties
    centres = per_arm.centres(reducer, level, ties.step)
    shares = share_errors(reducer, level, ties.step, centres)
    if refusal := per_arm.mass_point_refusal("cluster-delta", reducer, ties, level, options, shares):
        return refusal
    errors = per_arm.quantile_errors(level, shares, per_arm.bands(reducer, level, ties.step, shares))
    found = per_arm.across_users(reducer, centres, errors, options)
    if isinstance(found, Insufficient):
        return found
    return replace(found, parameters=ties.parameters, notes=narrow_notes(found.difference, ties.step))


def share_errors(reducer: Reducer, level: float, step: float, centres: Pair[float]) -> Pair[float]:
    """Give the clustered standard error of each arm's share of events at or below its quantile."""
    moments = reducer.moments(([centres[0]], [centres[1]]), level, step)
    control, treatment = (
        per_arm.clustered_error(activity, float(Shares.from_moments(activity, sums, level).squares[0]))
        for activity, sums in zip(reducer.activity(), moments, strict=True)
    )
    return control, treatment


def _mean(reducer: Reducer, options: Options) -> Inference | Insufficient:
    activity = reducer.activity()
    if (fewest := min(arm.users for arm in activity)) < 2 * FEWEST_USERS:
        return Insufficient(f"An arm has {fewest} users, and a mean needs {2 * FEWEST_USERS} in each.")
    control, treatment = reducer.mean_moments()
    errors = (
        per_arm.clustered_error(activity[0], control.squares),
        per_arm.clustered_error(activity[1], treatment.squares),
    )
    found = per_arm.across_users(reducer, (control.mean, treatment.mean), errors, options)
    if isinstance(found, Insufficient):
        return found
    largest = max(control.largest / activity[0].events ** 2, treatment.largest / activity[1].events ** 2)
    share = largest / (
        control.squares / activity[0].events ** 2 + treatment.squares / activity[1].events ** 2
    )
    if share <= DOMINANT_SHARE:
        return found
    message = (
        f"One user accounts for {share:.0%} of the variance, which can hide a real change. Give the metric "
        "a cap, compare a percentile, or remove that user if it is a bot."
    )
    return replace(found, notes=(Note("dominant-user", message),))
