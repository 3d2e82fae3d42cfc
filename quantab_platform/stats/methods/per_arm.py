"""Inference from each arm's own estimate and error, shared by the methods that work that way.

The arms' intervals are combined by the method of variance estimates recovery (Zou and Donner 2008). For
normal intervals it gives the usual interval of a difference, and Fieller's of a ratio.
"""

import math

import numpy as np

from quantab_platform.stats import sequential
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.estimates import numpy_quantiles
from quantab_platform.stats.reduce.protocol import Activity, Floats, Pair, Reducer
from quantab_platform.stats.results import Inference, Insufficient, Interval
from quantab_platform.stats.score import Values
from quantab_platform.stats.ties import Ties, is_mass_point

# Satterthwaite's count falls to 1 when one user holds most events. But that user's residual then drives the
# estimate and its error alike, which bounds their ratio, and so few degrees would only blind the test.
_FEWEST_DEGREES = 9.0
# Beyond this, SciPy's inverse of Student's t loses its accuracy.
_SMALLEST_TAIL = 1e-100


def difference_of(control: Interval, treatment: Interval) -> Interval:
    estimate = treatment.estimate - control.estimate
    down = math.hypot(treatment.estimate - treatment.low, control.high - control.estimate)
    up = math.hypot(treatment.high - treatment.estimate, control.estimate - control.low)
    return Interval(estimate, estimate - down, estimate + up)


def relative_of(control: Interval, treatment: Interval) -> Interval | None:
    """Give the changes r for which the interval of treatment − (1 + r)·control holds zero."""
    if control.estimate <= 0:
        return None
    ratio = treatment.estimate / control.estimate
    below, above = 1 - control.low / control.estimate, control.high / control.estimate - 1

    def end(limit: float, sign: int) -> float:
        own = abs(limit - treatment.estimate) / control.estimate
        # A ratio moves away from zero as control falls, and towards zero as it rises.
        shared = below if sign * limit > 0 else above
        towards_zero = sign * limit <= 0
        if math.isinf(own + shared) or (shared >= 1 and not towards_zero):
            return sign * math.inf
        # Two forms of one root of (ratio − x)² = own² + (shared·x)². Each avoids a division by zero.
        root = math.sqrt(max(own**2 * (1 - shared**2) + (shared * ratio) ** 2, 0))
        if towards_zero:
            return (ratio**2 - own**2) / (ratio - sign * root) if ratio else 0.0
        return (ratio + sign * root) / (1 - shared**2)

    return Interval(ratio - 1, end(treatment.low, -1) - 1, end(treatment.high, 1) - 1)


def centres(reducer: Reducer, level: float, step: float) -> Pair[float]:
    """Give each arm's quantile: NumPy's, or the interpolated one if ties are spread."""
    found = reducer.quantiles(([level], [level]), step) if step else numpy_quantiles(reducer, [level])
    return float(found[0][0]), float(found[1][0])


def bandwidth(level: float, share_error: Values) -> Values:
    """Give the d for which (Q(level + d) − Q(level − d)) / 2d stands for 1/density."""
    return np.clip(2 * share_error, 1e-12, 0.9 * min(level, 1 - level))


def bands(reducer: Reducer, level: float, step: float, share_errors: Pair[float]) -> Pair[Floats]:
    """Give each arm's quantiles a bandwidth below and above the level."""
    first, second = (level + np.array([-1, 1]) * bandwidth(level, error) for error in share_errors)
    return reducer.quantiles((first, second), step)


def quantile_errors(level: float, share_errors: Pair[float], ends: Pair[Floats]) -> Pair[float]:
    """Turn the standard errors of the shares at the quantiles into those of the quantiles."""
    first, second = (
        float(error * (high - low) / (2 * bandwidth(level, error)))
        for error, (low, high) in zip(share_errors, ends, strict=True)
    )
    return first, second


def mass_point_refusal(
    name: str,
    reducer: Reducer,
    ties: Ties,
    level: float,
    options: Options,
    share_errors: Pair[float],
    *,
    needs_density: bool = False,
) -> Insufficient | None:
    """Refuse where a mass point near an arm's quantile is so large that the quantile sticks to it.

    A density is spoilt by smaller ones too.
    """
    # Levels one standard error apart, as far as the density is read.
    first, second = (level + np.linspace(-1, 1, 5) * bandwidth(level, error) for error in share_errors)
    suspects = [
        values if needs_density else values[1:][ties.same(values[1:], values[:-1])]
        for values in reducer.quantiles((first, second))
    ]
    for value in dict.fromkeys(np.concatenate(suspects).tolist()):
        if is_mass_point(reducer, ties, value, level, options):
            return Insufficient(
                f"A quantile lies at or next to {value:g}, a value that many events share, where {name} is "
                "not reliable. Use cluster-score, the default."
            )
    return None


def degrees_of_freedom(activity: Activity) -> float:
    """Say how many users a clustered variance in effect rests on, if each user's events are alike."""
    return max(activity.squares**2 / activity.power_sum(4) - 1, _FEWEST_DEGREES)


def shrinkage(activity: Activity) -> float:
    """Give the part of the true standard error that users' residuals show.

    A busy user pulls the estimate towards themselves, and so shrinks their own residual. When users are
    equally active this is the familiar √(1 − 1/K).
    """
    events, cubes = float(activity.events), activity.power_sum(3)
    return math.sqrt(max(1 - 2 * cubes / (events * activity.squares) + activity.squares / events**2, 1e-15))


def clustered_error(activity: Activity, squares: float) -> float:
    """Give the standard error of a mean over events, from the sum of users' squared residuals."""
    return math.sqrt(squares) / activity.events / shrinkage(activity)


def cautious_errors(arms: Pair[Activity], squares: Pair[float]) -> Pair[float]:
    """Give the standard errors of two means, from each arm alone or from both together, whichever is larger.

    A small arm seldom holds its share of a long tail, and then its mean and its own error are both too low.
    """
    users, events = arms[0].users + arms[1].users, arms[0].events + arms[1].events
    per_user = sum(squares) / (users - 2) / (events / users) ** 2
    separate = clustered_error(arms[0], squares[0]), clustered_error(arms[1], squares[1])
    pooled = math.sqrt(per_user / arms[0].users), math.sqrt(per_user / arms[1].users)
    # Equal arms tie, and rounding must not choose between them.
    return pooled if math.hypot(*pooled) > math.hypot(*separate) * (1 + 1e-9) else separate


def student_ratio(reducer: Reducer, errors: Pair[float], options: Options) -> float:
    """Give Student's critical value as a multiple of the normal one, for errors measured across users."""
    control, treatment = reducer.activity()
    z = sequential.critical_value(options, control.events + treatment.events)
    return _student(z, _welch(errors, (degrees_of_freedom(control), degrees_of_freedom(treatment)))) / z


def across_users(
    reducer: Reducer, estimates: Pair[float], errors: Pair[float], options: Options
) -> Inference | Insufficient:
    """Compare two estimates whose standard errors were measured across users."""
    control, treatment = reducer.activity()
    degrees = degrees_of_freedom(control), degrees_of_freedom(treatment)
    return student_inference(estimates, errors, degrees, options, control.events + treatment.events)


def student_inference(
    estimates: Pair[float], errors: Pair[float], degrees: Pair[float], options: Options, events: int
) -> Inference | Insufficient:
    """Compare two estimates by Welch's test. Infinite degrees of freedom make it the normal test."""
    error = math.hypot(*errors)
    if not error > 1e-14 * max(map(abs, estimates)):
        return Insufficient("The values do not vary between users, so their error cannot be estimated.")
    inverse = _welch(errors, degrees)
    critical = _student(sequential.critical_value(options, events), inverse)
    control, treatment = (
        Interval(at, at - critical * own, at + critical * own)
        for at, own in zip(estimates, errors, strict=True)
    )
    z = _normal((estimates[1] - estimates[0]) / error, inverse)
    return Inference(
        difference=difference_of(control, treatment),
        relative=relative_of(control, treatment),
        p_value=sequential.p_value(z, options, events),
    )


def _welch(errors: Pair[float], degrees: Pair[float]) -> float:
    """Give 1 over the degrees of freedom of a difference."""
    error = math.hypot(*errors) or 1.0
    return sum((own / error) ** 4 / count for own, count in zip(errors, degrees, strict=True))


def _normal(t: float, inverse: float) -> float:
    """Give the z with the tail of Student's t on 1/`inverse` degrees of freedom."""
    if not inverse:
        return t
    from scipy.special import ndtri, stdtr

    return math.copysign(ndtri(max(stdtr(1 / inverse, -abs(t)), sequential.SMALLEST_P)), t)


def _student(z: float, inverse: float) -> float:
    """Undo `_normal`, for a positive z."""
    if not inverse:
        return z
    from scipy.special import ndtr, stdtrit

    return -float(stdtrit(1 / inverse, max(ndtr(-z), _SMALLEST_TAIL)))
