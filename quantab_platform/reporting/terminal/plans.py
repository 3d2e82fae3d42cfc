"""A plan for an experiment, in words and as a table."""

import math
from collections.abc import Iterator

from quantab_platform.analysis.planning import PlanReport
from quantab_platform.domain.text import counted
from quantab_platform.reporting.terminal.layout import INDENT, Text, columns, fields, paragraphs, wrap
from quantab_platform.stats.planning.plan import Design, Plan
from quantab_platform.words.numbers import Scale, number, percent

_MOST_NAMED = 4


def render_plan(report: PlanReport) -> Text:
    plan = report.plan
    scale = Scale.share() if plan.share else Scale.for_statistic(plan.statistic, report.metric)
    name = f"{report.metric.name}:{plan.statistic}"
    history = f"{counted(plan.history_users, 'user')} and {counted(plan.history_events, 'event')}"
    facts = [
        ("history", f"{history} over {counted(round(plan.history_days, 1), 'day')}"),
        *([("users", _everyone(report))] if report.users_from else []),
        (
            "design",
            f"alpha {plan.alpha:g}, {100 * plan.split:g}% in treatment, {100 * plan.coverage:g}% coverage",
        ),
        ("method", _method(plan)),
        *(("note", message) for message in _notes(plan)),
    ]
    if plan.fixed is None or plan.anytime is None:
        return paragraphs([wrap(f"No plan for {name}. {plan.reason}")], fields(facts))
    rows = [
        ("test", "days", "users", "events", "effect", "power"),
        _row("fixed end", plan.fixed, scale),
        _row("always valid", plan.anytime, scale),
    ]
    advice = (
        "The fixed test applies once an experiment reaches the --end that it declared. "
        "The always-valid one lets you look and stop at any time. Users count both variants."
    )
    return paragraphs(
        [wrap(f"{name} {_baseline(plan, plan.fixed, scale)}. {_sentence(plan.fixed, scale)}")],
        columns(rows, right=range(1, 6), indent=INDENT),
        fields(facts),
        [wrap(advice)],
        # One line however long, so that it can be pasted into any shell.
        ["To run it, under a key of your choice:", INDENT + report.command] if report.command else [],
    )


def _baseline(plan: Plan, design: Design, scale: Scale) -> str:
    """What the statistic is. A user's own value grows with the time that they are watched."""
    now, then = scale.level(plan.baseline), scale.level(design.baseline)
    if now == then:
        return f"is now {now}"
    return f"is {now} over the whole history, and {then} in a test of this length"


def _everyone(report: PlanReport) -> str:
    named, more = report.users_from[:_MOST_NAMED], len(report.users_from) - _MOST_NAMED
    return (
        f"everyone seen in {', '.join(named)}{f' and {more} more' if more > 0 else ''}, from their first "
        "visit, with 0 for those who have no event (see --users-from)"
    )


def _method(plan: Plan) -> str:
    method, parameters = plan.method, plan.method.parameters
    parts = [f"{method.name} by {method.unit}"]
    if limit := parameters.get("events_per_user_cap"):
        users = counted(parameters["users_capped"], "very active user")
        parts.append(f"{users} capped at {counted(limit, 'event')}")
    if plan.fixed:
        within, gain = " and ".join(parameters.get("within", ())), plan.fixed.variance_reduction
        cause = f"comparing within {within}" if within else "users' history"
        parts.append(
            f"{cause} removes {percent(gain, 0)} of the variance"
            if gain >= 0.005
            else f"no credit for {cause}"
        )
    return "; ".join(parts)


def _notes(plan: Plan) -> Iterator[str]:
    """The plan's notes. The one for an effect that is out of reach gains the test that it is about."""
    for note in plan.notes:
        if note.code != "out-of-reach":
            yield note.message
            continue
        tests = "either test" if plan.fixed and plan.fixed.days is None else "the always-valid test"
        yield (
            f"With {tests}, this traffic cannot show that effect within a year. A row without days gives the "
            f"users that it would take within {_days(plan.history_days)}. "
            "Plan for a larger effect, or more coverage."
        )


def _sentence(design: Design, scale: Scale) -> str:
    change = f"a change of {_effect(design, scale)} {percent(design.power, 0)} of the time"
    if design.days is None:
        return f"It takes about {counted(design.users, 'user')} to see {change}."
    return f"A test of {_days(design.days)} and {counted(design.users, 'user')} would see {change}."


def _row(test: str, design: Design, scale: Scale) -> tuple[str, ...]:
    days = "-" if design.days is None else number(_rounded_up(design.days))
    return (
        test,
        days,
        f"{design.users:,}",
        f"{design.events:,}",
        _effect(design, scale),
        percent(design.power, 0),
    )


def _effect(design: Design, scale: Scale) -> str:
    amount = scale.change(float(f"{design.effect:.3g}"))
    if design.relative is None:
        return amount
    return f"{amount} ({Scale.relative().change(float(f'{design.relative:.2g}'))})"


def _days(days: float) -> str:
    return counted(_rounded_up(days), "day")


def _rounded_up(days: float) -> float:
    steps = 10 if days < 10 else 1
    return math.ceil(round(steps * days, 6)) / steps
