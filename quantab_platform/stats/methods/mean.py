"""cluster-delta for the mean: the delta method across users (Deng, Knoblich and Lu 2018), or exact limits.

Exact limits serve a rate with few hits, where a normal test finds differences that are not there.
"""

import math
from dataclasses import astuple, replace

import numpy as np

from quantab_platform.stats import score
from quantab_platform.stats.methods import history, per_arm
from quantab_platform.stats.methods.cluster_score.method import DOMINANT_SHARE
from quantab_platform.stats.methods.proportion import Share, exact_inference
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import MeanMoments, Pair, Reducer, WithMeanHistory
from quantab_platform.stats.results import Inference, Insufficient, Interval, Note
from quantab_platform.stats.ties import FEWEST_USERS, constant

_FEWEST_HITS = 25


def compare_means(reducer: Reducer, options: Options) -> Inference | Insufficient:
    activity = reducer.activity()
    if (fewest := min(arm.users for arm in activity)) < 2 * FEWEST_USERS:
        return Insufficient(f"An arm has {fewest} users, and a mean needs {2 * FEWEST_USERS} in each.")
    control, treatment = reducer.mean_moments()
    hit = _hit_value((control, treatment), options)
    if hit and all(math.isclose(arm.mean, hit, rel_tol=1e-12) for arm in (control, treatment)):
        return constant(hit)
    if hit and (exact := _rare_rate(reducer, (control, treatment), hit, options)):
        return replace(exact, parameters={**exact.parameters, "hit_value": hit})
    errors = per_arm.cautious_errors(activity, (control.squares, treatment.squares))
    found = per_arm.across_users(reducer, (control.mean, treatment.mean), errors, options)
    if isinstance(found, Insufficient):
        return found
    found = _adjusted(reducer, (control, treatment), found, options)
    found = replace(found, parameters={**found.parameters, **({"hit_value": hit} if hit else {})})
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
    return replace(found, notes=(*found.notes, Note("dominant-user", message)))


def _adjusted(reducer: Reducer, means: Pair[MeanMoments], plain: Inference, options: Options) -> Inference:
    """Remove what the users' history explains, by the regression that cluster-score uses."""
    arms = reducer.activity()
    past = (
        reducer.mean_history()
        if history.is_wanted(arms, options) and isinstance(reducer, WithMeanHistory)
        else None
    )
    if past is None or (found := history.gain(arms, past.errors)) is None:
        return plain
    events, (gain, inflation) = arms[0].events + arms[1].events, found
    if not history.is_balanced(past.sums, options, events):
        return replace(plain, notes=(history.UNBALANCED,))
    pooled = sum(arm.events * own.mean for arm, own in zip(arms, means, strict=True)) / events
    control, treatment = (
        score.Shares(
            arm.users,
            arm.events,
            arm.squares,
            np.array([own.mean]),
            own.squares,
            own.by_events,
            np.array([product - (own.mean - pooled) * sums.by_events]),
        )
        for arm, own, product, sums in zip(arms, means, past.products, past.sums, strict=True)
    )
    gap = score.adjusted_gap((control, treatment), past.sums, inflation)
    size, (first, second) = gap.size.item(), (math.sqrt(variance.item()) for variance in gap.variances)
    levels = pooled + gap.weights[1] * size, pooled - gap.weights[0] * size
    adjusted = per_arm.across_users(reducer, levels, (first, second), options)
    if isinstance(adjusted, Insufficient):
        return plain
    return replace(adjusted, unadjusted=plain.difference, parameters={"variance_reduction": gain})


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
