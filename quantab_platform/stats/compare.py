"""Compare one statistic between two arms, by any method."""

from collections.abc import Mapping
from typing import Any

from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats import registry
from quantab_platform.stats.options import PLANNED_EVENTS, Alternative, Options
from quantab_platform.stats.reduce.arrays import ArrayReducer
from quantab_platform.stats.reduce.estimates import estimates
from quantab_platform.stats.reduce.protocol import Pair, Reducer
from quantab_platform.stats.results import Arm, Horizon, Inference, Insufficient, Method, Note, Result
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
    )
    statistic = Statistic.parse(statistic)
    name = registry.choose(statistic, method).name
    reducer = ArrayReducer.from_samples(control, treatment, cap=cap)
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
    spec = registry.choose(statistic, method)
    activity = reducer.activity()
    control, treatment = (
        Arm(name, arm.users, arm.events, estimate)
        for name, arm, estimate in zip(variants, activity, estimates(reducer, statistic), strict=True)
    )
    found = _too_few_users(control) or _too_few_users(treatment) or spec.load()(reducer, statistic, options)
    valid = not spec.independent or max(arm.busiest for arm in activity) <= 1
    parameters = {**recorded_options(options), **found.parameters}
    unit: Any = "event" if spec.independent else "user"
    return Result(
        metric=metric,
        statistic=str(statistic),
        control=control,
        treatment=treatment,
        alpha=float(options.alpha),
        method=Method(spec.name, spec.version, unit, valid, options.horizon, parameters),
        notes=(*(() if valid else (_dependence_note(spec.name, statistic),)), *found.notes),
        **_findings(found, control),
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
        "correction": options.correction,
    }
    return {name: value for name, value in settings.items() if value is not None}


def _dependence_note(name: str, statistic: Statistic) -> Note:
    return Note(
        "assumes-independence",
        f"{name} treats events as independent, but some users have several, so its interval and p-value "
        f"cannot be trusted. Decide with {registry.DEFAULTS[statistic.kind]}.",
    )
