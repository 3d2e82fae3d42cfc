"""How long a test must run to see an effect, or what it can see in a given time, from a metric's history."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, get_args

import numpy as np

from quantab_platform.domain.codec import Document
from quantab_platform.domain.statistic import Statistic
from quantab_platform.errors import InputError
from quantab_platform.stats import registry, sequential
from quantab_platform.stats.aa.splits import Undivided
from quantab_platform.stats.options import Options
from quantab_platform.stats.planning.accrual import Accrual, accrue
from quantab_platform.stats.reduce.arrays import ArmData
from quantab_platform.stats.reduce.estimates import numpy_quantiles
from quantab_platform.stats.reduce.protocol import Floats, Ints, counted
from quantab_platform.stats.reduce.user_codes import Codes
from quantab_platform.stats.results import Horizon, Insufficient, Method, Note, Status
from quantab_platform.stats.ties import FEWEST_USERS, find_ties, is_mass_point

LONGEST_DAYS = 365
DEFAULT_DAYS = 14
_DAY_US = 86_400_000_000
_SHORTEST_HISTORY_DAYS = 1 / 24
_SLICES = (4, 92)
_FEWEST_HISTORY_USERS = 100
_GRID = 8000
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
    """

    days: float | None
    users: int
    events: int
    effect: float
    relative: float | None
    power: float


@dataclass(frozen=True, kw_only=True)
class Plan(Document):
    """The size that an experiment needs, worked out from history.

    `fixed` is a single look at the end, and `anytime` the always-valid test on the day given.
    """

    statistic: str
    status: Status = "ok"
    reason: str | None = None
    baseline: float | None = None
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
class _Scores:
    """A statistic as a mean over events: its error is `slope` times that of the mean of `values`."""

    baseline: float
    values: Floats
    slope: float
    parameters: dict[str, Any]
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
    users: Codes,
    times_us: Ints,
    values: Floats,
    statistic: str | Statistic,
    *,
    effect: float | None = None,
    relative: bool = True,
    days: float | None = None,
    power: float = 0.8,
    split: float = 0.5,
    coverage: float = 1.0,
    options: Options = _DEFAULTS,
) -> Plan:
    """Plan a test of control against one treatment, on traffic like that of a history of events.

    Give `effect` to learn the days that it takes, `days` to learn the smallest visible increase, or both
    to learn the power. The plan takes no credit for variance reduction.

    Args:
        users: Each event's user, as a small integer from 0.
        effect: A fraction of the baseline, or with `relative` false, an amount in the statistic's unit.
        split: Treatment's share of the users who enter.
        coverage: The share of all users who enter.
    """
    statistic = Statistic.parse(statistic)
    goal = _Goal(
        effect, relative, DEFAULT_DAYS if effect is None and days is None else days, power, split, coverage
    )
    span = float(np.ptp(times_us)) / _DAY_US if len(times_us) else 0.0
    name = registry.DEFAULTS[statistic.kind]
    base = Plan(
        statistic=str(statistic),
        history_users=int(np.count_nonzero(np.bincount(users))),
        history_events=len(values),
        history_days=span,
        alpha=options.alpha,
        split=split,
        coverage=coverage,
        method=Method(name, registry.get(name).version),
    )
    scores = _too_short(base, goal) or _score(users, values, statistic, options)
    if isinstance(scores, Insufficient):
        return replace(base, status="insufficient-data", reason=scores.reason)
    if effect is not None and relative and scores.baseline <= 0:
        raise InputError(
            f"{statistic} is {scores.baseline:g} now, so give the effect as an amount, not in %."
        )

    paced = span >= _SHORTEST_HISTORY_DAYS
    count = int(np.clip(round(span), *_SLICES)) if paced else 1
    slice_days = span / count if paced else math.inf
    slices = ((times_us - times_us.min()) / (slice_days * _DAY_US)).astype(np.int32).clip(max=count - 1)
    accrual = accrue(users, slices, scores.values, count, max(math.ceil(LONGEST_DAYS / slice_days), count))
    model = _Model(statistic, scores, accrual, count, slice_days, goal)
    fixed, anytime = (model.design(replace(options, horizon=horizon)) for horizon in get_args(Horizon))
    return replace(
        base,
        baseline=scores.baseline,
        method=replace(
            base.method, parameters={**scores.parameters, "planned_events": options.planned_events}
        ),
        fixed=fixed,
        anytime=anytime,
        notes=(*scores.notes, *_notes(span, fixed, anytime)),
    )


@dataclass(frozen=True)
class _Model:
    statistic: Statistic
    scores: _Scores
    accrual: Accrual
    count: int
    slice_days: float
    goal: _Goal

    def design(self, options: Options) -> Design:
        if self.goal.days is not None:
            return self._first(np.array([self.goal.days]), np.ones(1), options)
        if self.slice_days < math.inf:
            found = self._first(np.geomspace(1e-3, LONGEST_DAYS, _GRID), np.ones(_GRID), options)
            if found.power >= self.goal.power:
                return found
        return self._first(None, np.geomspace(1e-6, 1e9, _GRID), options)

    def _first(self, days: Floats | None, traffic: Floats, options: Options) -> Design:
        """Give the first of these tests that has the power wanted, or else the last.

        Each runs for its `days`, or as long as the history did, on `traffic` times the history's users.
        """
        goal, accrual = self.goal, self.accrual
        slices = np.full(len(traffic), self.count) if days is None else days / self.slice_days
        users, events, squares, scoring = (
            np.interp(slices, np.arange(len(total)), total) * traffic * goal.coverage
            for total in (accrual.users, accrual.events, accrual.squares, accrual.scoring_users)
        )
        baseline = np.full(len(users), self.scores.baseline)
        scale, error = _PLAIN, self.scores.slope * np.sqrt(squares) / events
        if self.statistic.kind == "over":
            # The longer a test runs, the more of its users have passed the threshold at some time.
            baseline, scale, error = np.minimum(scoring / users, 1), _ARCSINE, 1 / np.sqrt(users)
        elif goal.relative and self.scores.baseline > 0:
            scale, error = _LOG, error / baseline
        error = error / math.sqrt(goal.split * (1 - goal.split))
        critical = np.array([sequential.critical_value(options, count) for count in events.tolist()])

        forward, back = scale
        needed = NormalDist().inv_cdf(goal.power)
        if goal.effect is None:
            effect = back(forward(baseline) + (critical + needed) * error) - baseline
        else:
            effect = goal.effect * (baseline if goal.relative else np.ones(len(users)))
        margin = np.abs(forward(baseline + effect) - forward(baseline)) / error - critical
        margin[users * min(goal.split, 1 - goal.split) < _fewest_users(self.statistic)] = -np.inf
        reached = np.flatnonzero(margin >= needed)
        index = int(reached[0]) if len(reached) else -1
        return Design(
            None if days is None else float(days[index]),
            math.ceil(users[index]),
            math.ceil(events[index]),
            float(effect[index]),
            float(effect[index] / baseline[index]) if baseline[index] > 0 else None,
            NormalDist().cdf(float(margin[index])),
        )


def _fewest_users(statistic: Statistic) -> float:
    """Give the size of arm from which a comparison reliably has enough data."""
    tail = min(statistic.parameter, 1 - statistic.parameter) if statistic.kind == "quantile" else 0.5
    return FEWEST_USERS / tail


def _too_short(base: Plan, goal: _Goal) -> Insufficient | None:
    needed = max(_FEWEST_HISTORY_USERS, math.ceil(round(_fewest_users(Statistic.parse(base.statistic)), 6)))
    if base.history_users < needed:
        return Insufficient(
            f"The history has {base.history_users:,} users, and planning {base.statistic} needs {needed:,}."
        )
    if goal.days is not None and base.history_days < _SHORTEST_HISTORY_DAYS:
        return Insufficient(
            "The history covers under an hour, so it does not show how fast users arrive. Give an effect "
            "and no duration to learn the users needed."
        )
    return None


def _score(users: Codes, values: Floats, statistic: Statistic, options: Options) -> _Scores | Insufficient:
    if statistic.kind == "quantile":
        return _score_quantile(users, values, statistic, options)
    if statistic.kind == "mean":
        if values.min() == values.max():
            return Insufficient(f"Every event has the value {values[0]:g}, so its noise cannot be measured.")
        return _Scores(float(values.mean()), values - values.mean(), 1.0, {})
    over = values > statistic.parameter
    affected, everyone = (np.count_nonzero(np.bincount(codes)) for codes in (users[over], users))
    if min(affected, everyone - affected) < FEWEST_USERS:
        return Insufficient(
            f"{affected:,} of the history's {everyone:,} users passed {statistic.parameter:g}, and planning "
            f"needs {FEWEST_USERS} on each side. Choose another threshold."
        )
    return _Scores(affected / everyone, over.astype(np.float64), 1.0, {})


def _score_quantile(
    users: Codes, values: Floats, statistic: Statistic, options: Options
) -> _Scores | Insufficient:
    level = statistic.parameter
    reducer = Undivided(ArmData(users, values, int(users.max()) + 1))
    ties, baseline = find_ties(reducer, level, options), float(numpy_quantiles(reducer, [level])[0][0])
    # An error in the density is squared in the plan, so its band is wider than a test's own would be.
    tail = min(level, 1 - level)
    reach = tail * min(0.9, max(0.1, (len(values) * tail) ** -0.2))
    low, centre, high = reducer.pooled_quantiles([level - reach, level, level + reach], ties.step).tolist()
    notes: tuple[Note, ...] = ()
    if is_mass_point(reducer, ties, baseline, level, options):
        shared = f"{statistic} is {baseline:g}, a value that many events share (a timeout, a cap or zero)"
        if np.mean(ties.same(values, baseline)) >= reach / 2:
            return Insufficient(
                f"{shared}, so it cannot show a change. Plan for another percentile, or for a share of users."
            )
        notes = (Note("mass-point", f"{shared}. The plan holds only if the variant moves that value too."),)
    below = counted(values, centre, ties.step)
    return _Scores(baseline, below - below.mean(), (high - low) / (2 * reach), ties.parameters, notes)


def _notes(span: float, *designs: Design) -> tuple[Note, ...]:
    if span < _SHORTEST_HISTORY_DAYS:
        message = "The history covers under an hour, so it gives the users needed but not the days."
        return (Note("no-pace", message),)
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
            f"The history covers {span:.3g} days. How often users return after that is extrapolated.",
        ),
        "under-a-week": (
            any(design.days is not None and design.days < 7 for design in designs),
            "A test shorter than a week misses some weekdays, whose users may differ.",
        ),
    }
    return tuple(Note(code, message) for code, (applies, message) in found.items() if applies)
