"""Whether the data can say anything about a quantile, and what to say when it cannot."""

import math

import numpy as np

from quantab_platform.stats import score, sequential
from quantab_platform.stats.options import Options
from quantab_platform.stats.reducer import Floats, Numbers, Pair, Reducer
from quantab_platform.stats.results import Insufficient, MassPoint, Note
from quantab_platform.stats.ties import Ties, find_ties, is_mass_point

FEWEST_USERS = 10
"""Distinct users needed on each side of a quantile, in each arm."""


def screen(reducer: Reducer, level: float, options: Options) -> Ties | Insufficient:
    """Give the ties near a quantile, or the reason that no method can compare it."""
    quantiles = reducer.quantiles(([level], [level]))
    if reason := shortfalls(reducer, [level], quantiles)[0]:
        return Insufficient(reason)
    ties = find_ties(reducer, level, options)
    value = float(quantiles[0][0])
    if not (ties.same(value, quantiles[1][0]) and is_mass_point(reducer, ties, value, level, options)):
        return ties
    shares = compare_shares(reducer, ties, value, options)
    if shares is None:
        return Insufficient(f"Every event in both arms has the value {value:g}, so nothing can be compared.")
    return Insufficient(
        f"Both arms' quantiles are {value:g}, a value that many events share (such as a timeout, a cap or "
        "zero), so the quantile cannot show a change. Their shares of events there are compared instead.",
        notes=(describe_shares(shares),),
        mass_point=shares,
    )


def shortfalls(reducer: Reducer, levels: Numbers, quantiles: Pair[Floats]) -> list[str | None]:
    """For each level, say which arm has too few users on which side of its own quantile, if any has."""
    levels, activity = np.asarray(levels, np.float64), reducer.activity()
    # By rank, a side holds this many events however many are tied with the quantile.
    sides = [np.floor(np.stack([levels, 1 - levels]) * arm.events + 1e-6) for arm in activity]
    # Counting users takes a pass over the events. It is needless where a few users could not fill a side.
    unsure = [np.flatnonzero(sides[i].min(axis=0) < FEWEST_USERS * activity[i].busiest) for i in (0, 1)]
    if len(unsure[0]) or len(unsure[1]):
        values = [quantiles[arm][unsure[arm]] for arm in (0, 1)]
        asked = [np.concatenate([at, np.nextafter(at, -np.inf)]) for at in values]
        for arm, counts in enumerate(reducer.user_counts((asked[0], asked[1]))):
            size = len(unsure[arm])
            users = np.stack([counts.at_or_below[:size], counts.above[size:]])
            sides[arm][:, unsure[arm]] = np.minimum(sides[arm][:, unsure[arm]], users)
    return [_shortfall(np.array([sides[0][:, j], sides[1][:, j]])) for j in range(len(levels))]


def compare_shares(reducer: Reducer, ties: Ties, value: float, options: Options) -> MassPoint | None:
    """Compare the arms' shares of events from a mass point up, clustered by user. None if all are on it."""
    edges = [value - 2 * ties.resolution, value + 2 * ties.resolution]
    activity, moments = reducer.activity(), reducer.moments((edges, edges), 0.0)
    events = activity[0].events + activity[1].events
    pooled = (moments[0].total + moments[1].total) / events
    # A timeout has next to nothing above it and zero nothing below, so use the edge that divides the events.
    edge = int(np.abs(pooled - 0.5).argmin())
    if not 0 < pooled[edge] < 1:
        return None
    control, treatment = (score.Shares.from_moments(activity[i], moments[i], 0.0)[edge] for i in (0, 1))
    gap = score.gap((control, treatment))
    return MassPoint(
        value,
        "above" if edge else "at-or-above",
        1 - float(control.share),
        1 - float(treatment.share),
        sequential.normal_interval(float(gap.size), float(gap.error()), options, events),
        sequential.p_value(float(gap.z()), options, events),
    )


def describe_shares(shares: MassPoint) -> Note:
    change = shares.difference
    return Note(
        "mass-point",
        f"The share of events {shares.side.replace('-', ' ')} {shares.value:g} is {shares.control:.2%} in "
        f"control and {shares.treatment:.2%} in treatment: {100 * change.estimate:+.2f} points, between "
        f"{100 * change.low:+.2f} and {100 * change.high:+.2f}.",
    )


def _shortfall(users: Floats) -> str | None:
    arm, side = divmod(int(users.argmin()), 2)
    fewest = math.floor(users[arm, side])
    if fewest >= FEWEST_USERS:
        return None
    name, where = ("Control", "Treatment")[arm], ("below", "above")[side]
    return (
        f"{name} has {fewest} user{'s' * (fewest != 1)} {where} its quantile, and each arm needs "
        f"{FEWEST_USERS} on each side. Collect more users, or compare a percentile nearer the median."
    )
