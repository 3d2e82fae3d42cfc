"""The default method for quantiles: a score test over users, inverted for the intervals."""

from dataclasses import replace

from quantab_platform.domain.statistic import Statistic
from quantab_platform.stats import sequential
from quantab_platform.stats.methods import history
from quantab_platform.stats.methods.cluster_score.inversion import Adjustment, Search, Trace
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.estimates import numpy_quantiles
from quantab_platform.stats.reduce.protocol import Reducer, WithHistory
from quantab_platform.stats.results import Inference, Insufficient, Note
from quantab_platform.stats.ties import screen

DOMINANT_SHARE = 0.25
"""One user's share of the variance beyond which they can blind a test."""
# History is read at the level compared and at these multiples of its odds.
_HISTORY_ODDS = (0.25, 1.0, 4.0)


def cluster_score(reducer: Reducer, statistic: Statistic, options: Options) -> Inference | Insufficient:
    level = statistic.parameter
    ties = screen(reducer, level, options)
    if isinstance(ties, Insufficient):
        return ties
    found, trace = _infer(reducer, level, ties.step, options, None)
    notes = _dominance_notes(trace)
    parameters = ties.parameters
    plan = plan_adjustment(reducer, level, ties.step, options)
    events = sum(arm.events for arm in reducer.activity())
    if plan and not history.is_balanced(plan[0].covariates.sums, options, events):
        notes += (history.UNBALANCED,)
    elif plan:
        adjustment, gain = plan
        adjusted, trace = _infer(reducer, level, ties.step, options, adjustment)
        # An imbalance larger than the events beyond the quantile leaves nothing to estimate.
        if trace.probes[0].gap <= 0 < trace.probes[-1].gap:
            found = replace(adjusted, unadjusted=found.difference)
            parameters |= {"variance_reduction": gain, "history_levels": _history_levels(level)}
    return replace(found, parameters=parameters, notes=notes)


def plan_adjustment(
    reducer: Reducer, level: float, step: float, options: Options
) -> tuple[Adjustment, float] | None:
    """Give the adjustment for history and the share of variance that it removes, if it is worth making."""
    if not (history.is_wanted(reducer.activity(), options) and isinstance(reducer, WithHistory)):
        return None
    covariates = reducer.covariates(_history_levels(level))
    if covariates is None:
        return None
    # At the pooled quantile the decision does not depend on which users are in which arm.
    [pooled] = reducer.pooled_quantiles([level], step)
    found = history.gain(reducer.activity(), covariates.errors((pooled, pooled), level, step))
    if found is None:
        return None
    gain, inflation = found
    return Adjustment(covariates, inflation), gain


def _infer(
    reducer: Reducer, level: float, step: float, options: Options, adjustment: Adjustment | None
) -> tuple[Inference, Trace]:
    events = sum(arm.events for arm in reducer.activity())
    search = Search(reducer, step, adjustment)
    [trace] = search.run([level], sequential.critical_value(options, events), null=True)
    [(difference, relative)] = search.intervals([trace], numpy_quantiles(reducer, [level]))
    p_value = sequential.p_value(trace.null.z, options, events)
    return Inference(difference=difference, relative=relative, p_value=p_value), trace


def _dominance_notes(trace: Trace) -> tuple[Note, ...]:
    share = max(probe.dominance for probe in trace.probes if probe.is_null or not probe.offset)
    if share <= DOMINANT_SHARE:
        return ()
    message = (
        f"One user accounts for {share:.0%} of the variance, which widens the interval and can hide a real "
        "change. If it is a bot or a test account, remove it."
    )
    return (Note("dominant-user", message),)


def _history_levels(level: float) -> list[float]:
    return [round(level * odds / (level * odds + 1 - level), 6) for odds in _HISTORY_ODDS]
