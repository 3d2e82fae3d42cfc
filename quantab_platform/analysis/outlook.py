"""How many more days a running experiment needs, from its analysis and its pace. No event is read."""

import math
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from statistics import NormalDist

import numpy as np

from quantab_platform.analysis.family import own_measures
from quantab_platform.analysis.model import Analysis, Need, Outlook
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Measure
from quantab_platform.domain.times import from_us
from quantab_platform.evidence.protocol import Exposed
from quantab_platform.stats import sequential
from quantab_platform.stats.options import Options
from quantab_platform.stats.results import Horizon, Result

LONGEST_DAYS = 365
POWER = 0.8
# As a fraction of control, for a measure that no guardrail gives a tolerance.
WORTH_FINDING = 0.05
_SHORTEST_RUN_DAYS = 1 / 24
_DAY = timedelta(days=1)


def outlook(
    analysis: Analysis, experiment: Experiment, exposed: Exposed, *, end_is_late: bool = False
) -> Outlook | None:
    """The time left, or None unless this is the usual analysis of a running experiment with sound data."""
    running = experiment.state(analysis.created) == "running" and not experiment.live_aa
    if not (running and analysis.kind == "analysis" and analysis.trustworthy):
        return None
    deciding = {str(measure): measure for measure in own_measures(experiment)}
    results = [
        (deciding[name], result)
        for result in analysis.results
        if (name := f"{result.metric}:{result.statistic}") in deciding
    ]
    if not results or any(result.note("untrustworthy") for _, result in results):
        return None
    left = None if experiment.end is None else (experiment.end - analysis.created) / _DAY
    at_end: Horizon = "anytime" if end_is_late or experiment.end_moved else "fixed"
    pace, needs = _Pace.of(analysis, experiment, exposed), []
    for measure, result in results:
        if pace and not result.significant and (reach := _Reach.of(result, experiment, pace)):
            worth, seen = _worth_finding(analysis, experiment, measure, result), reach.seen
            need = Need(
                measure=str(measure),
                variant=result.treatment.variant,
                seen_days=reach.days_for(seen),
                worth_finding=worth,
                worth_finding_days=reach.days_for(worth or 0),
                detectable=None if left is None else reach.after(left, at_end),
            )
            needs.append(need)

    found = Outlook(until="end", days=left, needs=tuple(needs))
    if left is not None:
        return found
    undecided, days = sum(not result.significant for _, result in results), [need.days for need in needs]
    if None in days:
        return replace(found, until="out-of-reach")
    if undecided > len(needs):
        return replace(found, until="unknown")
    return replace(found, until="visible" if needs else "decided", days=max(filter(None, days), default=0))


def _worth_finding(
    analysis: Analysis, experiment: Experiment, measure: Measure, result: Result
) -> float | None:
    size, relative = WORTH_FINDING, True
    for guardrail in experiment.guardrails:
        if guardrail.measure == measure and guardrail.tolerance.amount:
            size = guardrail.tolerance.margin(analysis.metrics[measure.metric], measure.statistic)
            relative = guardrail.tolerance.relative
    return (size * abs(result.control.estimate or 0) if relative else size) or None


@dataclass(frozen=True)
class _Pace:
    """The `days` that there is data for, and the share of users who entered in the `later` half of them."""

    days: float
    later: float

    @classmethod
    def of(cls, analysis: Analysis, experiment: Experiment, exposed: Exposed) -> "_Pace | None":
        if not (exposed.opened_us and exposed.newest_us and analysis.newest_event):
            return None
        start, now = from_us(exposed.opened_us), analysis.created

        def run(until: datetime) -> float:
            until = min(until, now)
            paused = (min(pause.end, until) - max(pause.start, start) for pause in experiment.pauses)
            return (until - start) / _DAY - sum(max(length / _DAY, 0) for length in paused)

        days = run(analysis.newest_event)
        if days < _SHORTEST_RUN_DAYS:
            return None
        entered = np.cumsum([0, *map(sum, exposed.entries)])
        times = [run(from_us(at)) for at in (*exposed.entry_starts_us, exposed.newest_us)]
        return cls(days, 1 - float(np.interp(days / 2, times, entered) / entered[-1]))

    def growth(self, more_days: float) -> tuple[float, float]:
        """How many times the present users and events there will be, with users weighed by activity."""
        later = min(self.later, 0.5)
        times, power = 1 + more_days / self.days, -math.log2(1 - later)
        # Where arrivals slow down, those still to come are the less active, by about the same factor.
        users = 1 + 2 * self.later * (times**power - 1)
        # After a ramp, events come at least as fast as users do.
        return users, max(times, users)


@dataclass(frozen=True)
class _Reach:
    """The change that one comparison could show as its data grows. It has `seen` one, with this `error`."""

    seen: float
    error: float
    users: int
    events: int
    options: Options
    pace: _Pace

    @classmethod
    def of(cls, result: Result, experiment: Experiment, pace: _Pace) -> "_Reach | None":
        interval, events = result.difference, result.control.events + result.treatment.events
        if interval is None or not 0 < interval.high - interval.low < math.inf:
            return None
        options = Options(
            alpha=result.alpha, horizon=result.method.horizon, planned_events=experiment.planned_events
        )
        error = (interval.high - interval.low) / 2 / sequential.critical_value(options, events)
        users = result.control.users + result.treatment.users
        return cls(abs(interval.estimate), error, users, events, options, pace)

    def after(self, more_days: float, horizon: Horizon = "anytime") -> float:
        users, events = self.pace.growth(more_days)
        # Only new users shrink the part of the variance that lies between users. Without the events that
        # part is a guess: half with one event a user, and more as the rest is averaged over more events.
        within = self.users / self.events / 2
        error = self.error * math.sqrt((1 - within) / users + within / events)
        critical = sequential.critical_value(replace(self.options, horizon=horizon), self.events * events)
        return (critical + NormalDist().inv_cdf(POWER)) * error

    def days_for(self, change: float) -> int | None:
        return next((days for days in range(LONGEST_DAYS + 1) if self.after(days) <= change), None)
