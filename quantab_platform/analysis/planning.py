"""Planning an experiment from the store's own recent events."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, get_args

from quantab_platform.domain.experiment import IdColumn
from quantab_platform.domain.guardrail import OWN_UNITS, Tolerance
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.text import check_choice
from quantab_platform.domain.times import parse_duration
from quantab_platform.domain.units import parse_share, split_amount
from quantab_platform.errors import InputError
from quantab_platform.evidence.stored.population import read_population
from quantab_platform.stats.options import Options
from quantab_platform.stats.planning import plan as planning
from quantab_platform.store import definitions
from quantab_platform.store.database import Store

# Whole weeks, so that every weekday counts alike.
HISTORY = timedelta(weeks=4)


@dataclass(frozen=True)
class PlanReport(Shown):
    metric: Metric
    plan: planning.Plan

    def to_dict(self) -> dict[str, Any]:
        return {"metric": self.metric.name, "unit": self.metric.unit, **self.plan.to_dict()}


def plan(
    store: Store,
    measure: str,
    effect: str | None = None,
    days: float | None = None,
    power: str | float = 0.8,
    alpha: float = 0.05,
    split: str | float = 0.5,
    coverage: str | float = 1.0,
    history: str | timedelta = HISTORY,
    id_column: IdColumn | None = None,
) -> PlanReport:
    """How long a test must run to see `effect`, the smallest effect that `days` show, or the power of both.

    Args:
        measure: Such as "page_load:p90".
        effect: A change with its unit, such as "2%", "-100ms" or "0.5pp".
        power: The chance of seeing it. This, `split` and `coverage` are fractions or text such as "80%".
        split: Treatment's share of the users who enter.
        coverage: The share of all users who enter.
        history: How much of the metric's past to learn from, up to its newest event.
        id_column: The id to be randomized. By default user_id, or anonymous_id for events without one.
    """
    parsed, recent = Measure.parse(measure), parse_duration(history)
    if recent <= timedelta(0):
        raise InputError("The history to learn from must be longer than 0. Use one like 14d.")
    if id_column is not None:
        check_choice("id", id_column, get_args(IdColumn))
    shares = parse_share("power", power), parse_share("split", split), parse_share("coverage", coverage)
    with store.read() as connection:
        metric = definitions.metric(connection, parsed.metric)
        size, relative = (None, True) if effect is None else _effect(effect, metric, parsed.statistic)
        options = Options(alpha=alpha, step=metric.step, cap=metric.cap)
        events = read_population(connection, metric, id_column, recent)
    found = planning.plan(
        events.users,
        events.times_us,
        events.values,
        parsed.statistic,
        effect=size,
        relative=relative,
        days=days,
        power=shares[0],
        split=shares[1],
        coverage=shares[2],
        options=options,
    )
    return PlanReport(metric, found)


def _effect(text: str, metric: Metric, statistic: Statistic) -> tuple[float, bool]:
    """An effect as a signed number, and whether it is relative. It is written like a tolerance."""
    text = str(text).strip()
    amount, unit = split_amount(text[1:] if text.startswith(("+", "-")) else text) or (0, "")
    if not amount or not unit:
        raise InputError(
            f"The effect {text!r} must be an amount other than 0 with a unit, such as 2%, -100ms or 0.5pp. "
            f"For a metric without a unit, write it like 0.02{OWN_UNITS}."
        )
    written = Tolerance(amount, unit)
    try:
        size = written.margin(replace(metric, better="lower"), statistic)
    except InputError as error:
        raise InputError(
            str(error).replace("a tolerance", "an effect").replace("tolerance", "effect")
        ) from None
    return -size if text.startswith("-") else size, written.relative
