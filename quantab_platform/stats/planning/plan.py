"""How long a test must run to see an effect, or what it can see in a given time, from a metric's history."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from quantab_platform.domain.codec import Document
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.text import counted
from quantab_platform.errors import InputError
from quantab_platform.stats import registry, sequential
from quantab_platform.stats.compare import check_within
from quantab_platform.stats.methods import history
from quantab_platform.stats.options import Options
from quantab_platform.stats.planning.course import LONGEST_DAYS, SHORTEST_HISTORY_DAYS, Forecast, forecast
from quantab_platform.stats.planning.replay import Past
from quantab_platform.stats.reduce.protocol import Floats
from quantab_platform.stats.results import Insufficient, Method, Note, Status
from quantab_platform.stats.ties import FEWEST_USERS

DEFAULT_DAYS = 14
_FEWEST_HISTORY_USERS = 100
_GRID = 8000
# Lengths are tried in this many stages, from the shortest, so that a short test needs no long replay.
_STAGES = 20
_DEFAULTS = Options()

# Scales on which a statistic's error stays the same as the effect grows, each with its inverse.
_Scale = tuple[Callable[[Floats], Floats], Callable[[Floats], Floats]]
_PLAIN: _Scale = (lambda x: x, lambda x: x)
_LOG: _Scale = (np.log, lambda x: np.exp(x.clip(max=230)))
_ARCSINE: _Scale = (
    lambda x: 2 * np.arcsin(np.sqrt(x.clip(0, 1))),
    lambda x: np.sin(x.clip(0, math.pi) / 2) ** 2,
)


@dataclass(frozen=True)
class Design:
    """A test that finds `effect` with probability `power`, once `users` have entered in both arms together.

    `days` is None if the traffic cannot do that within a year, or if the history does not show its pace.
    `users` and `events` then say how many it would take of users as active as the history's were.
    `baseline` is the statistic in a test of this length, and `variance_reduction` the share of variance that
    the plan counts on users' history, or on like-for-like dimensions, to remove.
    """

    days: float | None
    users: int
    events: int
    effect: float
    relative: float | None
    power: float
    baseline: float
    variance_reduction: float


@dataclass(frozen=True, kw_only=True)
class Plan(Document):
    """The size that an experiment needs, worked out from history.

    `fixed` is a single look at the end, and `anytime` the always-valid test on the day given, if the
    experiment declares the fixed one's events as its planned events. A `share` lies from 0 to 1.
    """

    statistic: str
    status: Status = "ok"
    reason: str | None = None
    baseline: float | None = None
    share: bool = False
    history_users: int
    history_events: int
    history_days: float
    alpha: float
    split: float
    coverage: float
    method: Method
    fixed: Design | None = None
    anytime: Design | None = None
    notes: tuple[Note, ...] = ()


@dataclass(frozen=True)
class _Goal:
    """What was asked, checked once."""

    effect: float | None
    relative: bool
    days: float | None
    power: float
    split: float
    coverage: float

    def __post_init__(self) -> None:
        effect_ok = self.effect is None or (0 < abs(self.effect) < math.inf)
        rules = [
            ("effect", effect_ok, "a finite number other than 0"),
            ("effect", not self.relative or (self.effect or 0) > -1, "above -1 (-100%) when relative"),
            ("days", self.days is None or 0 < self.days <= LONGEST_DAYS, f"above 0, up to {LONGEST_DAYS}"),
            ("power", 0.5 <= self.power < 1, "at least 0.5 and below 1, such as 0.8"),
            ("split", 0 < self.split < 1, "between 0 and 1, such as 0.5"),
            ("coverage", 0 < self.coverage <= 1, "above 0 and at most 1"),
        ]
        for name, holds, rule in rules:
            if not holds:
                raise InputError(f"{name} must be {rule}; got {getattr(self, name)!r}.")


def plan(
    past: Past,
    statistic: str | Statistic,
    *,
    effect: float | None = None,
    relative: bool = True,
    days: float | None = None,
    power: float = 0.8,
    split: float = 0.5,
    coverage: float = 1.0,
    options: Options = _DEFAULTS,
    refusal: str | None = None,
) -> Plan:
    """Plan a test of control against one treatment, on traffic like that of the past.

    Give `effect` to learn the days that it takes, `days` to learn the smallest visible increase, or both
    to learn the power.

    Args:
        effect: A fraction of the baseline, or with `relative` false, an amount in the statistic's unit.
        split: Treatment's share of the users who enter.
        coverage: The share of all users who enter.
        refusal: Why this past cannot be planned from, if the caller knows of a reason.
    """
    statistic = Statistic.parse(statistic)
    goal = _Goal(
        effect, relative, DEFAULT_DAYS if effect is None and days is None else days, power, split, coverage
    )
    check_within(statistic, options)
    name = registry.DEFAULTS[statistic.kind]
    base = Plan(
        statistic=str(statistic),
        history_users=int(np.count_nonzero(np.bincount(past.visits.users))),
        history_events=len(past.values),
        history_days=past.days,
        alpha=options.alpha,
        split=split,
        coverage=coverage,
        method=Method(name, registry.get(name).version),
    )
    unfit = Insufficient(refusal) if refusal else _too_short(base, goal) or _too_rare(past, base)
    found = unfit or forecast(past, statistic, options)
    if isinstance(found, Insufficient):
        return replace(base, status="insufficient-data", reason=found.reason)
    scores = found.scores
    if effect is not None and relative and scores.baseline <= 0:
        raise InputError(
            f"{statistic} is {scores.baseline:g} now, so give the effect as an amount, not in %."
        )

    model = _Model(found, goal)
    fixed = model.design(options)
    if options.within:
        # A smaller test than the history has fewer cells that stand alone.
        model = _Model(found, goal, fixed.users * min(split, 1 - split))
        fixed = model.design(options)
    if math.isnan(fixed.effect + fixed.power):
        reason = (
            f"In a test of that length, nearly all users have one value at {statistic}. Plan for more days."
        )
        return replace(base, status="insufficient-data", reason=reason)
    if scores.share and not 0 <= fixed.baseline + fixed.effect <= 1:
        raise InputError(
            f"{statistic} is {fixed.baseline:.1%}, so that effect takes it outside 0% to 100%. "
            "Give a smaller one, or a fall such as -5%."
        )
    anytime = model.design(replace(options, horizon="anytime", planned_events=fixed.events))
    parameters = {**scores.parameters, "planned_events": fixed.events}
    if options.within:
        parameters["within"] = options.within
    return replace(
        base,
        baseline=scores.baseline,
        share=scores.share,
        method=replace(base.method, parameters=parameters),
        fixed=fixed,
        anytime=anytime,
        notes=(*scores.notes, *_notes(past.days, fixed, anytime)),
    )


@dataclass(frozen=True)
class _Model:
    """Tests of each length that might answer the goal, and last, one as long as the history."""

    found: Forecast
    goal: _Goal
    arm_users: float = math.inf

    def design(self, options: Options) -> Design:
        goal, lengths = self.goal, np.geomspace(1e-3, LONGEST_DAYS, _GRID)
        if self.found.paced and goal.days is not None:
            return self._first(np.array([goal.days]), np.ones(1), options)
        for days in np.split(lengths, _STAGES) if self.found.paced else ():
            if (design := self._first(days, np.ones(1), options)).power >= goal.power:
                return design
        larger = self._first(np.array([self.found.past.days]), np.geomspace(1e-6, 1e9, _GRID), options)
        return replace(larger, days=None)

    def _first(self, lengths: Floats, traffic: Floats, options: Options) -> Design:
        """Give the first of these tests that has the power wanted, or else the last.

        They have one of several `lengths` in days, or one of several multiples of the history's `traffic`.
        """
        goal, found = self.goal, self.found
        course = found.course(lengths, self.arm_users)
        rows = np.broadcast_to(np.arange(len(lengths)), max(len(lengths), len(traffic)))
        part = traffic * goal.coverage
        users, events, baseline = course.users[rows] * part, course.events[rows] * part, course.baseline[rows]
        gain = np.where(users < history.FEWEST_USERS, course.gain[rows].clip(max=0), course.gain[rows])
        scale, error = _PLAIN, course.error[rows] / np.sqrt(part)
        if found.statistic.kind == "over" or (found.scores.share and found.past.per_user):
            scale, error = _ARCSINE, np.where(np.isnan(error), np.nan, 1 / np.sqrt(users))
        elif found.scores.share:
            # A rare rate's noise grows with it, so control's alone would promise too much.
            scale, error = _ARCSINE, error / np.sqrt(baseline * (1 - baseline))
        elif goal.relative and (baseline > 0).all():
            scale, error = _LOG, error / baseline
        error = error * np.sqrt((1 - gain) / (goal.split * (1 - goal.split)))
        critical = np.array([sequential.critical_value(options, count) for count in events.tolist()])

        forward, back = scale
        needed = NormalDist().inv_cdf(goal.power)
        if goal.effect is None:
            effect = back(forward(baseline) + (critical + needed) * error) - baseline
        else:
            effect = goal.effect * (baseline if goal.relative else np.ones(len(users)))
        margin = np.abs(forward(baseline + effect) - forward(baseline)) / error - critical
        margin[users * min(goal.split, 1 - goal.split) < _fewest_users(found.statistic)] = -np.inf
        reached = np.flatnonzero(margin >= needed)
        index = int(reached[0]) if len(reached) else -1
        return Design(
            float(lengths[rows[index]]),
            math.ceil(users[index]),
            math.ceil(events[index]),
            float(effect[index]),
            float(effect[index] / baseline[index]) if baseline[index] > 0 else None,
            NormalDist().cdf(float(margin[index])),
            float(baseline[index]),
            max(float(gain[index]), 0.0),
        )


def _fewest_users(statistic: Statistic) -> float:
    """Give the size of arm from which a comparison reliably has enough data."""
    tail = min(statistic.parameter, 1 - statistic.parameter) if statistic.kind == "quantile" else 0.5
    return FEWEST_USERS / tail


def _too_short(base: Plan, goal: _Goal) -> Insufficient | None:
    needed = max(_FEWEST_HISTORY_USERS, math.ceil(round(_fewest_users(Statistic.parse(base.statistic)), 6)))
    if base.history_users < needed:
        users = counted(base.history_users, "user")
        return Insufficient(f"The history has {users}, and planning {base.statistic} needs {needed:,}.")
    if goal.days is not None and base.history_days < SHORTEST_HISTORY_DAYS:
        return Insufficient(
            "The history covers under an hour, so it does not show how fast users arrive. Give an effect "
            "and no duration to learn the users needed."
        )
    return None


def _too_rare(past: Past, base: Plan) -> Insufficient | None:
    """Refuse a per-user metric whose events too few users have, or a rate that all but everyone reaches."""
    if past.per_user is None:
        return None
    values = past.whole.values
    having = int(np.count_nonzero(values))
    found = f"The history has {base.history_users:,} users, {having:,} of them with"
    if having < FEWEST_USERS:
        return Insufficient(f"{found} a value other than 0, and planning needs {FEWEST_USERS}.")
    if past.per_user.metric.per_user == "any" and len(values) - having < FEWEST_USERS:
        return Insufficient(
            f"{found} the event, and a rate of 100% cannot show a change. "
            "Name a metric that the others have too, with --users-from."
        )
    return None


def _notes(span: float, *designs: Design) -> tuple[Note, ...]:
    if span < SHORTEST_HISTORY_DAYS:
        message = "The history covers under an hour, so it gives the users needed but not the days."
        return (Note("no-pace", message),)
    covered = counted(float(f"{span:.3g}"), "day")
    found = {
        "out-of-reach": (
            any(design.days is None for design in designs),
            "This traffic cannot show that effect within a year. Plan for a larger effect, or more coverage.",
        ),
        "too-few-users": (
            any(design.power == 0 for design in designs),
            "An arm would have too few users by then for any result. Run for longer, or raise the coverage.",
        ),
        "extrapolated": (
            any((design.days or 0) > 1.1 * span for design in designs),
            f"The history covers {covered}. How often users return after that is extrapolated.",
        ),
        "under-a-week": (
            any(design.days is not None and design.days < 7 for design in designs),
            "A test shorter than a week misses some weekdays, whose users may differ.",
        ),
    }
    return tuple(Note(code, message) for code, (applies, message) in found.items() if applies)
