"""Compare one statistic between two arms, by any method."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from quantab_platform.domain.statistic import Statistic
from quantab_platform.errors import InputError, UnsupportedError
from quantab_platform.stats import activity, failures, mix, registry
from quantab_platform.stats.options import PLANNED_EVENTS, Alternative, Options
from quantab_platform.stats.reduce.arrays import ArrayReducer
from quantab_platform.stats.reduce.estimates import estimates
from quantab_platform.stats.reduce.protocol import Pair, Reducer
from quantab_platform.stats.results import Arm, Horizon, Inference, Insufficient, Method, Note, Result
from quantab_platform.stats.rounding import allow_for_rounding
from quantab_platform.stats.sample import Sample

VARIANTS = ("control", "treatment")


def compare(
    control: Sample,
    treatment: Sample,
    statistic: str | Statistic = "p90",
    *,
    method: str | None = None,
    alpha: float = 0.05,
    horizon: Horizon = "fixed",
    planned_events: int = PLANNED_EVENTS,
    alternative: Alternative = "two-sided",
    step: float | None = None,
    cap: float | None = None,
    resamples: int = 1000,
    seed: int | None = None,
    variance_reduction: bool = True,
    max_events_per_user: int | Literal["off"] | None = None,
    within: Sequence[str] = (),
    metric: str | None = None,
    variants: Pair[str] = VARIANTS,
) -> Result:
    """Compare treatment with control, treating users, not events, as independent.

    Args:
        statistic: A percentile such as "p90" or "p99.9", "mean", or a share of users such as "over3000".
        method: A name from `registry.names()`. The default suits the statistic.
        alpha: The false-positive rate; intervals have confidence 1 − alpha.
        horizon: "anytime" keeps the result valid however often you look at growing data.
        planned_events: The events in both arms at which "anytime" intervals are tightest.
        alternative: "greater" or "less" for a one-sided test of treatment against control.
        step: The spacing that values were rounded to. By default it is detected.
        cap: Larger values count as this one.
        resamples: Draws, for the methods that resample.
        seed: Makes those draws repeatable. The seed used is always recorded.
        variance_reduction: Whether to use the samples' `history`, if both have one.
        max_events_per_user: The most events that count for one user. By default only users who would swamp
            the rest are limited, and "off" keeps every event.
        within: Names of the samples' `dimensions`, to compare the arms at their common mix.
        metric: A name to put in the result.
        variants: The arms' names in the result.

    Returns:
        A result, whose status is "insufficient-data" if the data cannot support a number.

    Raises:
        InputError: An argument cannot be used, or a user is in both arms.
        UnsupportedError: The method cannot handle this statistic or this data.
    """
    options = Options(
        alpha=alpha,
        horizon=horizon,
        planned_events=planned_events,
        alternative=alternative,
        step=step,
        cap=cap,
        resamples=resamples,
        seed=seed,
        variance_reduction=variance_reduction,
        max_events_per_user=max_events_per_user,
        within=(within,) if isinstance(within, str) else tuple(within),
    )
    statistic = Statistic.parse(statistic)
    name = registry.choose(statistic, method).name
    reducer = ArrayReducer.from_samples(control, treatment, cap=cap)
    for missing in (each for each in options.within if each not in reducer.dimensions):
        raise InputError(
            f"Both samples need the dimension {missing!r}, as in dimensions={{{missing!r}: ...}}."
        )
    return compare_reduced(reducer, statistic, options, name, metric, variants)


def compare_reduced(
    reducer: Reducer,
    statistic: str | Statistic,
    options: Options,
    method: str | None = None,
    metric: str | None = None,
    variants: Pair[str] = VARIANTS,
) -> Result:
    """Do as `compare` does, wherever the events are. The reducer must have applied `options.cap`."""
    statistic = Statistic.parse(statistic)
    result = compare_plainly(reducer, statistic, options, method, metric, variants)
    if result.method.unit == "event":
        return result
    fair = activity.limited(reducer, statistic, options).reducer
    result = result.with_notes(*activity.pace_notes(fair.activity(), options))
    if options.within or not (dimensions := mix.changed(fair, statistic, options)):
        return result
    alike = compare_plainly(reducer, statistic, replace(options, within=dimensions), None, metric, variants)
    return with_like_for_like(result, alike)


def with_like_for_like(result: Result, alike: Result) -> Result:
    """Say that the variant changed the mix, with the comparison at a common one."""
    names = " and ".join(alike.method.parameters["within"])
    message = (
        f"The variant changed the mix of {names} (z-test on users), which moves {result.statistic} by itself."
    )
    return replace(result, like_for_like=alike).with_notes(Note("mix-changed", message))


def compare_plainly(
    reducer: Reducer,
    statistic: Statistic,
    options: Options,
    method: str | None = None,
    metric: str | None = None,
    variants: Pair[str] = VARIANTS,
) -> Result:
    """Make one comparison, without asking what else the variant changed."""
    spec, arms = registry.choose(statistic, method), reducer.activity()
    limited = activity.Limited(reducer) if spec.independent else activity.limited(reducer, statistic, options)
    tested = limited.reducer
    if options.within:
        check_within(statistic, options)
        reducer = tested = mix.like_for_like(tested, options.within)
    control, treatment = (
        Arm(name, arm.users, arm.events, failures.measured(estimate, arm.events, statistic, options))
        for name, arm, estimate in zip(variants, arms, estimates(reducer, statistic), strict=True)
    )
    found = (
        _too_few_users(control)
        or _too_few_users(treatment)
        or failures.refusal(tested, statistic, options)
        or spec.load()(tested, statistic, options)
    )
    if isinstance(found, Inference):
        found = failures.unbounded(found, control.estimate) if options.failed else found
        if (step := found.parameters.get("step")) and not spec.independent:
            difference, relative = allow_for_rounding(
                tested, statistic.parameter, step, control.estimate or 0, found.difference, found.relative
            )
            found = replace(found, difference=difference, relative=relative)
    valid = not spec.independent or max(arm.busiest for arm in arms) <= 1
    parameters = {**recorded_options(options), **limited.parameters, **found.parameters}
    unit: Any = "event" if spec.independent else "user"
    return Result(
        metric=metric,
        statistic=str(statistic),
        control=control,
        treatment=treatment,
        alpha=float(options.alpha),
        method=Method(spec.name, spec.version, unit, valid, options.horizon, parameters),
        notes=(*(() if valid else (_dependence_note(spec.name, statistic),)), *found.notes, *limited.notes),
        **_findings(found, control),
    )


def check_within(statistic: Statistic, options: Options) -> None:
    """Refuse to compare a share of users like for like."""
    if options.within and statistic.kind == "over":
        raise UnsupportedError(
            f"{statistic} is a share of users, so it has no mix of events to hold still. "
            "Compare a percentile or the mean like for like."
        )


def _too_few_users(arm: Arm) -> Insufficient | None:
    if arm.users >= 2:
        return None
    has = "only one user with events" if arm.users else "no events"
    return Insufficient(f"Variant {arm.variant!r} has {has}, so there is nothing to compare yet.")


def _findings(found: Inference | Insufficient, control: Arm) -> Mapping[str, Any]:
    if isinstance(found, Insufficient):
        return {"status": "insufficient-data", "reason": found.reason, "mass_point": found.mass_point}
    return {
        "difference": found.difference,
        "relative": found.relative if (control.estimate or 0) > 0 else None,
        "p_value": float(found.p_value),
        "unadjusted": found.unadjusted,
    }


def recorded_options(options: Options) -> dict[str, Any]:
    """Give the options that shape any method's numbers and that a result does not show elsewhere."""
    settings = {
        "planned_events": options.planned_events if options.horizon == "anytime" else None,
        "alternative": options.alternative if options.one_sided else None,
        "cap": options.cap,
        "within": options.within or None,
        "correction": options.correction,
    }
    return {name: value for name, value in settings.items() if value is not None}


def _dependence_note(name: str, statistic: Statistic) -> Note:
    return Note(
        "assumes-independence",
        f"{name} treats events as independent, but some users have several, so its interval and p-value "
        f"cannot be trusted. Decide with {registry.DEFAULTS[statistic.kind]}.",
    )
