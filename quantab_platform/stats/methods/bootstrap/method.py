"""bootstrap: resample whole users for the interval, and shuffle whole users for the p-value."""

import math
from dataclasses import replace

import numpy as np

from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats.methods import per_arm, resampling
from quantab_platform.stats.methods.bootstrap import poisson
from quantab_platform.stats.methods.bootstrap.permutation import Deck
from quantab_platform.stats.methods.bootstrap.poisson import Pool
from quantab_platform.stats.methods.delta import share_errors
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.passes import for_both
from quantab_platform.stats.reduce.protocol import Floats, Pair, Reducer, ValueWindow
from quantab_platform.stats.results import Inference, Insufficient
from quantab_platform.stats.ties import screen

Range = tuple[float, float]

# Windows reach this many standard errors from the quantile. About 1 resample in 3,000 leaves the first,
# and fewer than 1 in a billion the second, unless a few users hold much of the data. Later ones double.
_FIRST_REACH = 3.6
_SECOND_REACH = 6.5
_WHOLE = (-math.inf, math.inf)


def bootstrap(reducer: Reducer, statistic: Statistic, options: Options) -> Inference | Insufficient:
    level = statistic.parameter
    ties = screen(reducer, level, options)
    if isinstance(ties, Insufficient):
        return ties
    centres = per_arm.centres(reducer, level, ties.step)
    errors = share_errors(reducer, level, ties.step, centres)
    if refusal := per_arm.mass_point_refusal("bootstrap", reducer, ties, level, options, errors):
        return refusal

    draws = resampling.Draws.plan(options, percentiles=options.horizon == "fixed")
    quantiles = resampled_quantiles(reducer, level, ties.step, errors, draws.resamples, draws.seed)
    shrinkages = [per_arm.shrinkage(activity) for activity in reducer.activity()]
    control, treatment = (float(np.nanstd(quantiles[arm], ddof=1)) / shrinkages[arm] for arm in (0, 1))
    parameters = {**ties.parameters, **draws.parameters, "weights": "poisson"}
    if options.horizon == "anytime":
        # The boundary lies further out than any affordable number of resamples reaches.
        found = per_arm.across_users(reducer, centres, (control, treatment), options)
        if isinstance(found, Insufficient):
            return found
        parameters |= {"interval": "standard-error", "test": "standard-error"}
    else:
        # Percentile intervals are too narrow with few users (Hesterberg 2015). With thousands this is 1.00.
        ratio = per_arm.student_ratio(reducer, (control, treatment), options)
        factors = [ratio / shrinkage for shrinkage in shrinkages]
        first, second = (centres[arm] + factors[arm] * (quantiles[arm] - centres[arm]) for arm in (0, 1))
        rng = np.random.default_rng([draws.seed, 2])
        p_value = deck(reducer, level, ties.step).p_value(draws.resamples, options.alternative, rng)
        found = resampling.inference(centres, (first, second), p_value, options)
        parameters |= {"interval": "percentile", "widened_by": factors, "test": "studentised-permutation"}
    return replace(found, parameters=parameters, notes=draws.notes)


def resampled_quantiles(
    reducer: Reducer, level: float, step: float, errors: Pair[float], resamples: int, seed: int
) -> Pair[Floats]:
    """Give each arm's quantile in each resample. It is NaN only where a resample drew no user at all."""
    events = sum(arm.events for arm in reducer.activity())
    reach = _SECOND_REACH
    ranges = [
        _ranges(reducer, level, step, errors, _FIRST_REACH),
        _ranges(reducer, level, step, errors, reach),
    ]
    while True:
        windows = reducer.window(ranges[-1])

        def run(arm: int, windows: Pair[ValueWindow] = windows) -> Floats:
            pool = Pool.of(windows[arm], level, ranges[-1][arm])
            return poisson.resample(pool, [pair[arm] for pair in ranges], step, resamples, [seed, arm])

        found = for_both(run, events)
        if all(ranges[-1][arm] == _WHOLE or not np.isnan(found[arm]).any() for arm in (0, 1)):
            return found
        # The same seed repeats every weight drawn so far, so this only finishes what was left open.
        reach *= 2
        ranges.append(_ranges(reducer, level, step, errors, reach))


def deck(reducer: Reducer, level: float, step: float) -> Deck:
    """Describe the users at the pooled quantile. The band there must not depend on who is in which arm."""
    control, treatment = reducer.activity()
    users, events = control.users + treatment.users, control.events + treatment.events
    # Half the standard error of the gap between shares, were each user's events all alike.
    variance = level * (1 - level) * (control.squares + treatment.squares) * users / events**2
    reach = per_arm.bandwidth(level, math.sqrt(variance * (1 / control.users + 1 / treatment.users)) / 2)
    low, pivot, high = reducer.pooled_quantiles([level - reach, level, level + reach], step).tolist()
    band = (low - step / 2, high + step / 2)
    return Deck.of(reducer.window((band, band)), pivot, level, step)


def _ranges(reducer: Reducer, level: float, step: float, errors: Pair[float], reach: float) -> Pair[Range]:
    """Give each arm's window: the events that can decide a quantile within `reach` errors of its own."""
    first, second = (
        level + np.array([-reach, reach]) * max(error, 1 / arm.events)
        for error, arm in zip(errors, reducer.activity(), strict=True)
    )
    found = reducer.quantiles((first.clip(0, 1), second.clip(0, 1)), step)
    control, treatment = (
        (low - step / 2 if below > 0 else -math.inf, high + step / 2 if above < 1 else math.inf)
        for (low, high), (below, above) in zip(found, (first, second), strict=True)
    )
    return control, treatment
