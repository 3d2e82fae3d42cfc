"""Planning an experiment from the store's own recent events."""

import itertools
import math
import re
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, get_args

import sqlalchemy as sa

from quantab_platform.domain.experiment import MAX_PLANNED_EVENTS, IdColumn
from quantab_platform.domain.guardrail import OWN_UNITS, Tolerance
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.text import check_choice, shell_word
from quantab_platform.domain.times import parse_duration
from quantab_platform.domain.units import format_share, parse_share, plain_number, split_amount
from quantab_platform.errors import InputError
from quantab_platform.evidence.stored.population import read_population
from quantab_platform.stats.options import Options
from quantab_platform.stats.planning import plan as planning
from quantab_platform.store import definitions
from quantab_platform.store.database import Store
from quantab_platform.store.events import streams

# Whole weeks, so that every weekday counts alike.
HISTORY = timedelta(weeks=4)


@dataclass(frozen=True)
class PlanReport(Shown):
    """A plan, and the `command` that creates its experiment, if the plan can be carried out.

    `users_from` names the streams whose users a per-user metric was taken over.
    """

    metric: Metric
    plan: planning.Plan
    users_from: tuple[str, ...] = ()
    command: str | None = None

    def to_dict(self) -> dict[str, Any]:
        metric, extras = self.metric, {"users_from": list(self.users_from), "command": self.command}
        return {"metric": metric.name, "unit": metric.unit, **self.plan.to_dict(), **extras}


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
    users_from: str | None = None,
    variance_reduction: bool = True,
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
        users_from: For a per-user metric, a metric that every user has. By default anyone seen counts.
        variance_reduction: Whether the experiment will use its users' earlier events.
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
        if users_from is not None and metric.per_user is None:
            raise InputError(
                f"{metric.name!r} is not per user, so only users with an event count. Leave --users-from out."
            )
        options = Options(alpha=alpha, variance_reduction=variance_reduction).of(metric)
        everyone = None if users_from is None else definitions.metric(connection, users_from)
        population = read_population(connection, metric, id_column, recent, everyone)
        key = _free_key(connection, metric)
    found = planning.plan(
        population.past,
        parsed.statistic,
        effect=size,
        relative=relative,
        days=days,
        power=shares[0],
        split=shares[1],
        coverage=shares[2],
        options=options,
        refusal=population.refusal and f"{population.refusal} Or name one that is there, with --users-from.",
    )
    if (
        str(effect).strip().endswith("pp")
        and found.status == "ok"
        and not (found.share or metric.unit == "%")
    ):
        raise InputError(
            f"{parsed} is no share, so an effect of {effect} does not fit. Give one like 5%, or an amount."
        )
    command = _command(key, parsed, found, population.id_column, options)
    return PlanReport(metric, found, population.seen_in, command)


def _free_key(connection: sa.Connection, metric: Metric) -> str:
    """A key that no experiment or exposure has, since an end declared after the data does not count."""
    stem = "-".join([*re.findall(r"[a-z0-9]+", metric.name[:40].lower()), "test"])
    keys = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(
        key
        for key in keys
        if not (
            definitions.version(connection, "experiment", key) or streams.find(connection, "exposures", key)
        )
    )


def _command(
    key: str, measure: Measure, found: planning.Plan, id_column: IdColumn, options: Options
) -> str | None:
    design = found.fixed
    out_of_reach = any(note.code == "out-of-reach" for note in found.notes)
    if design is None or not design.power or (out_of_reach and design.days is None):
        return None
    control, treatment = (plain_number(float(f"{100 * part:.6g}")) for part in (1 - found.split, found.split))
    settings = {
        "metric": measure,
        "end": design.days and f"+{math.ceil(round(design.days, 6))}d",
        "planned-events": min(design.events, MAX_PLANNED_EVENTS),
        "coverage": found.coverage < 1 and format_share(found.coverage),
        "alpha": options.alpha != Options.alpha and plain_number(options.alpha),
        "id": id_column != "user_id" and id_column,
    }
    words = [f"quantab experiment create {key} --variant control={control} --variant treatment={treatment}"]
    words += [f"--{name} {shell_word(value)}" for name, value in settings.items() if value]
    return " ".join(words if options.variance_reduction else [*words, "--no-variance-reduction"])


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
