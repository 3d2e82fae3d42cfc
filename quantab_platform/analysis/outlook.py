"""How many more days a running experiment needs, from its analysis, its pace and a sample of its users."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from statistics import NormalDist

import numpy as np

from quantab_platform.analysis.context import Context
from quantab_platform.analysis.family import own_measures
from quantab_platform.analysis.model import Analysis, Need, Outlook
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.history import HISTORY_DAYS
from quantab_platform.domain.metric import Measure
from quantab_platform.domain.times import from_us, to_us
from quantab_platform.evidence.protocol import EventCounts, Events
from quantab_platform.stats import sequential
from quantab_platform.stats.options import Options
from quantab_platform.stats.planning.growth import Ahead, Growth, Sampled, growth
from quantab_platform.stats.reduce.protocol import Floats
from quantab_platform.stats.results import Horizon, Result

LONGEST_DAYS = 365
POWER = 0.8
_POWER_Z = NormalDist().inv_cdf(POWER)
# As a fraction of control, for a measure that no guardrail gives a tolerance.
WORTH_FINDING = 0.05
SAMPLE_EVENTS = 150_000
_SHORTEST_RUN_DAYS = 1 / 24
# Until a ramp's step is this old, the whole run says more of how users return.
_SHORTEST_STEP_DAYS = 1
_DAY = timedelta(days=1)


def sample_for(
    context: Context, results: Sequence[Result], events: Events, counts: EventCounts
) -> Sampled | None:
    """Some of a metric's users, if the outlook will need them for one of its results."""
    if not (_is_running(context) and any(map(_is_open, results))):
        return None
    stride = 1 << (sum(counts.events.values()) // SAMPLE_EVENTS).bit_length()
    return Sampled(events.one_user_in(stride), sum(counts.exposed.values()) / stride)


def outlook(context: Context, analysis: Analysis, samples: Mapping[str, Sampled | None]) -> Outlook | None:
    """The time left, or None unless this is the usual analysis of a running experiment with sound data."""
    experiment = context.experiment
    if not (_is_running(context) and analysis.kind == "analysis" and analysis.trustworthy):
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
    at_end: Horizon = "anytime" if context.choices.end_is_late or experiment.end_moved else "fixed"
    pace, needs = _Pace.of(context, analysis), []
    more_days = np.append(np.arange(LONGEST_DAYS + 1), min(left or 0, LONGEST_DAYS))
    for measure, result in results:
        if pace and result.difference and _is_open(result) and (sample := samples[measure.metric]):
            grown = growth(sample, analysis.metrics[measure.metric], result, pace.ahead(sample, more_days))
            reach = _Reach.of(result, experiment, grown)
            worth = _worth_finding(analysis, experiment, measure, result)
            need = Need(
                measure=str(measure),
                variant=result.treatment.variant,
                seen_days=reach.days_for(abs(result.difference.estimate)),
                worth_finding=worth,
                worth_finding_days=reach.days_for(worth or 0),
                detectable=None if left is None else reach.on(-1, replace(reach.options, horizon=at_end)),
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


def _is_running(context: Context) -> bool:
    return context.experiment.state(context.now) == "running" and not context.experiment.live_aa


def _is_open(result: Result) -> bool:
    """Whether a deciding result has an interval, and shows no change yet."""
    interval = result.difference
    bounded = interval is not None and 0 < interval.high - interval.low < math.inf
    return bounded and not (result.significant or result.note("watched"))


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
    """The `days` of data since `steady_us`, and the share of all users who `entered` in them.

    A share of those, `later`, entered in their second half.
    """

    steady_us: int
    days: float
    entered: float
    later: float

    @classmethod
    def of(cls, context: Context, analysis: Analysis) -> "_Pace | None":
        exposed, newest = context.evidence.exposed(), analysis.newest_event
        if not (exposed.opened_us and exposed.newest_us and newest):
            return None
        start, now = from_us(exposed.opened_us), analysis.created

        def run(until: datetime) -> float:
            until = min(until, now)
            paused = (min(pause.end, until) - max(pause.start, start) for pause in context.experiment.pauses)
            return (until - start) / _DAY - sum(max(length / _DAY, 0) for length in paused)

        first, last, steady_us = 0.0, run(newest), 0
        if last < _SHORTEST_RUN_DAYS:
            return None
        if context.widened and 0 < run(context.widened[0]) <= last - _SHORTEST_STEP_DAYS:
            first, steady_us = run(context.widened[0]), to_us(context.widened[0])
        entered = np.cumsum([0, *map(sum, exposed.entries)])
        times = [run(from_us(at)) for at in (*exposed.entry_starts_us, exposed.newest_us)]
        since, later = 1 - np.interp([first, (first + last) / 2], times, entered / entered[-1])
        since = since if first else 1
        return cls(steady_us, last - first, float(since), float(later / since) if since else 0)

    def ahead(self, sample: Sampled, more_days: Floats) -> Ahead:
        times, power = 1 + more_days / self.days, -math.log2(1 - min(self.later, 0.5))
        # Arrivals that have slowed go on slowing, faster than the power law through the run's middle says.
        users = 1 + self.entered * 2 * self.later * (times**power - 1)
        steady = np.count_nonzero(sample.past.times_us >= self.steady_us) / max(len(sample.past.users), 1)
        # After a ramp that was made elsewhere, events come at least as fast as users do.
        a_day = steady * max(2 * self.later, 1) / self.days
        return Ahead(1 + a_day * more_days, users, a_day * HISTORY_DAYS, self.steady_us)


@dataclass(frozen=True)
class _Reach:
    """One comparison's standard `errors` and its `events`, on each of some days to come."""

    errors: Floats
    events: Floats
    options: Options

    @classmethod
    def of(cls, result: Result, experiment: Experiment, grown: Growth) -> "_Reach":
        interval, events = result.difference, result.control.events + result.treatment.events
        assert interval is not None
        options = Options(
            alpha=result.alpha, horizon=result.method.horizon, planned_events=experiment.planned_events
        )
        error = (interval.high - interval.low) / 2 / sequential.critical_value(options, events)
        return cls(error * np.sqrt(grown.variance), events * grown.events, options)

    def on(self, day: int, options: Options) -> float:
        """The change that it could show."""
        return float((sequential.critical_value(options, self.events[day]) + _POWER_Z) * self.errors[day])

    def days_for(self, change: float) -> int | None:
        anytime = replace(self.options, horizon="anytime")
        return next((days for days in range(LONGEST_DAYS + 1) if self.on(days, anytime) <= change), None)
