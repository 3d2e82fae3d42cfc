"""naive, order-statistic and resampling-free: methods that take every event as independent.

They are right with one event a user, and otherwise claim more certainty than the data has. Each result
says how much more.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from quantab_platform.domain.statistic import Statistic
from quantab_platform.errors import UnsupportedError
from quantab_platform.stats import sequential
from quantab_platform.stats.methods import per_arm, resampling
from quantab_platform.stats.methods.delta import share_errors
from quantab_platform.stats.methods.per_arm import difference_of, relative_of
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Floats, Pair, Reducer
from quantab_platform.stats.results import Inference, Insufficient, Interval, Note
from quantab_platform.stats.ties import screen


@dataclass(frozen=True)
class _Task:
    reducer: Reducer
    level: float
    step: float
    options: Options
    centres: Pair[float]
    events: Pair[int]

    def at_ranks(self, ranks: Pair[Floats]) -> Pair[Floats]:
        """Give each arm's events of these ranks, counted from 1. Ranks beyond the data give infinities."""
        first, second = (np.clip((ranks[arm] - 0.5) / self.events[arm], 0, 1) for arm in (0, 1))
        found = self.reducer.quantiles((first, second), self.step)
        control, treatment = (
            np.where(rank < 1, -np.inf, np.where(rank > events, np.inf, values))
            for rank, events, values in zip(ranks, self.events, found, strict=True)
        )
        return control, treatment


def naive(reducer: Reducer, statistic: Statistic, options: Options) -> Inference | Insufficient:
    """The textbook standard error of a sample quantile, √(q(1 − q)/N) over the density."""
    return _run("naive", _naive, reducer, statistic.parameter, options)


def order_statistic(reducer: Reducer, statistic: Statistic, options: Options) -> Inference | Insufficient:
    """Each arm's distribution-free interval from two of its events, combined."""
    return _run("order-statistic", _order_statistic, reducer, statistic.parameter, options)


def resampling_free(reducer: Reducer, statistic: Statistic, options: Options) -> Inference | Insufficient:
    """The bootstrap of events, by drawing its quantile's rank (Schultzberg and Ankargren 2022)."""
    if options.horizon == "anytime":
        raise UnsupportedError("resampling-free holds for one look only. Use cluster-score, the default.")
    return _run("resampling-free", _resampling_free, reducer, statistic.parameter, options)


def binomial_errors(level: float, events: Pair[int]) -> Pair[float]:
    return math.sqrt(level * (1 - level) / events[0]), math.sqrt(level * (1 - level) / events[1])


def naive_inference(
    reducer: Reducer, level: float, step: float, centres: Pair[float], options: Options
) -> Inference | Insufficient:
    control, treatment = reducer.activity()
    shares = binomial_errors(level, (control.events, treatment.events))
    errors = per_arm.quantile_errors(level, shares, per_arm.bands(reducer, level, step, shares))
    events = control.events + treatment.events
    return per_arm.student_inference(centres, errors, (math.inf, math.inf), options, events)


def design_effect(reducer: Reducer, level: float, step: float, centres: Pair[float]) -> float:
    """Give the variance across users as a multiple of the variance that independent events would have."""
    control, treatment = reducer.activity()
    independent = binomial_errors(level, (control.events, treatment.events))
    return (math.hypot(*share_errors(reducer, level, step, centres)) / math.hypot(*independent)) ** 2


def order_ranks(events: int, level: float, z: float) -> Pair[int]:
    """Give the ranks, from 1, of the events that bracket the true quantile with the confidence of z."""
    margin = z * math.sqrt(events * level * (1 - level))
    return math.floor(events * level - margin), math.ceil(events * level + margin) + 1


def _run(
    name: str,
    infer: Callable[[_Task], Inference | Insufficient],
    reducer: Reducer,
    level: float,
    options: Options,
) -> Inference | Insufficient:
    ties = screen(reducer, level, options)
    if isinstance(ties, Insufficient):
        return ties
    control, treatment = reducer.activity()
    events = control.events, treatment.events
    errors = binomial_errors(level, events)
    if refusal := per_arm.mass_point_refusal(name, reducer, ties, level, options, errors):
        return refusal
    centres = per_arm.centres(reducer, level, ties.step)
    found = infer(_Task(reducer, level, ties.step, options, centres, events))
    if isinstance(found, Insufficient):
        return found
    found = replace(found, parameters={**ties.parameters, **found.parameters})
    if max(control.busiest, treatment.busiest) == 1:
        return found
    return _with_design_effect(found, design_effect(reducer, level, ties.step, centres))


def _with_design_effect(found: Inference, effect: float) -> Inference:
    understated = 1 - 1 / math.sqrt(max(effect, 1))
    message = (
        f"The design effect is {effect:.2f}: allowing for users multiplies the variance by that, so this "
        f"method understates the standard error by {understated:.0%}."
    )
    return replace(
        found,
        parameters={**found.parameters, "design_effect": effect, "error_understated_by": understated},
        notes=(*found.notes, Note("design-effect", message)),
    )


def _naive(task: _Task) -> Inference | Insufficient:
    return naive_inference(task.reducer, task.level, task.step, task.centres, task.options)


def _order_statistic(task: _Task) -> Inference | Insufficient:
    events = sum(task.events)
    critical = sequential.critical_value(task.options, events)
    ranks = [order_ranks(count, task.level, critical) for count in task.events]
    ends = task.at_ranks((np.array(ranks[0], np.float64), np.array(ranks[1], np.float64)))
    control, treatment = (Interval(at, *pair) for at, pair in zip(task.centres, ends, strict=True))
    difference = difference_of(control, treatment)
    # The side of the interval that faces zero stands for that many standard errors.
    margin = abs(difference.estimate - (difference.low if difference.estimate > 0 else difference.high))
    if not margin:
        return Insufficient("The events around each quantile are equal. Use cluster-score, the default.")
    return Inference(
        difference=difference,
        relative=relative_of(control, treatment),
        p_value=sequential.p_value(critical * difference.estimate / margin, task.options, events),
        parameters={"ranks": ranks, "arm_intervals": ends},
    )


def _resampling_free(task: _Task) -> Inference:
    draws = resampling.Draws.plan(task.options)
    rng = np.random.default_rng(draws.seed)
    first, second = (
        np.unique(rng.binomial(count + 1, task.level, draws.resamples).clip(1, count), return_inverse=True)
        for count in task.events
    )
    found = task.at_ranks((first[0].astype(np.float64), second[0].astype(np.float64)))
    control, treatment = found[0][first[1]], found[1][second[1]]
    less, greater = (
        (1 + int(against.sum())) / (1 + draws.resamples)
        for against in (treatment >= control, treatment <= control)
    )
    p_values = {"less": less, "greater": greater, "two-sided": min(1.0, 2 * min(less, greater))}
    result = resampling.inference(
        task.centres, (control, treatment), p_values[task.options.alternative], task.options
    )
    return replace(result, parameters=draws.parameters, notes=draws.notes)
