"""cluster-delta: closed-form errors across users, for quantiles and for the mean.

For quantiles this follows Liu, Sun, Varshney and Xu (2019), and for the mean Deng, Knoblich and Lu (2018).
Both are large-sample results, so the test is Student's, with degrees of freedom that fall as a few users
come to hold more of the events.
"""

import math
from dataclasses import astuple, replace

from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats.methods import per_arm
from quantab_platform.stats.methods.cluster_score.method import DOMINANT_SHARE
from quantab_platform.stats.methods.proportion import Share, exact_inference
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import MeanMoments, Pair, Reducer
from quantab_platform.stats.results import Inference, Insufficient, Interval, Note
from quantab_platform.stats.score import Shares
from quantab_platform.stats.ties import FEWEST_USERS, screen

_FEWEST_HITS = 25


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
    return replace(found, parameters=ties.parameters)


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
    hit = _hit_value((control, treatment), options)
    if hit and all(math.isclose(arm.mean, hit, rel_tol=1e-12) for arm in (control, treatment)):
        return Insufficient(f"Every event in both arms has the value {hit:g}, so nothing can be compared.")
    if hit and (exact := _rare_rate(reducer, (control, treatment), hit, options)):
        return replace(exact, parameters={**exact.parameters, "hit_value": hit})
    errors = per_arm.cautious_errors(activity, (control.squares, treatment.squares))
    found = per_arm.across_users(reducer, (control.mean, treatment.mean), errors, options)
    if isinstance(found, Insufficient):
        return found
    found = replace(found, parameters={"hit_value": hit} if hit else {})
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


def _hit_value(means: Pair[MeanMoments], options: Options) -> float | None:
    """Give the one value beside 0 that events take, if the mean is a rate."""
    values = {arm.only for arm in means} - {0.0}
    if not values:
        return options.hit_value
    return values.pop() if len(values) == 1 else None


def _rare_rate(reducer: Reducer, means: Pair[MeanMoments], hit: float, options: Options) -> Inference | None:
    """Compare rates by exact limits on effective counts, or give None if there are enough for a normal test.

    Counts are divided by the design effect. Few hits say little about how they
    cluster, so it is estimated as if one more user had been hit in every event.
    """
    arms = reducer.activity()
    rates = [min(arm.mean / hit, 1.0) for arm in means]
    events = arms[0].events + arms[1].events
    counts = reducer.user_counts(([0.0], [0.0]))
    users = min(sum(int(arm.above[0]) for arm in counts), sum(int(arm.at_or_below[0]) for arm in counts))
    independent = sum(arm.events * rate * (1 - rate) for arm, rate in zip(arms, rates, strict=True))
    worst = (arms[0].squares + arms[1].squares) / events
    seen = sum(arm.squares for arm in means) / hit**2 / independent if independent else worst
    effect = max((users * seen + worst) / (users + 1), 1.0)
    control, treatment = (
        Share(rate * arm.events / effect, arm.events / effect) for arm, rate in zip(arms, rates, strict=True)
    )
    if all(min(share.hits, share.users - share.hits) >= _FEWEST_HITS for share in (control, treatment)):
        return None
    found = exact_inference((control, treatment), options, events)
    message = (
        "There are few hits, so the bounds are exact binomial limits over users, and err on the wide side."
    )
    return replace(
        found,
        difference=Interval(*(hit * end for end in astuple(found.difference))),
        parameters={**found.parameters, "design_effect": effect},
        notes=(Note("sparse-counts", message),),
    )
