"""One look at an experiment's guardrails. Keeping their states, and alerting, is the monitor's job."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from quantab_platform.analysis import health as health_checks
from quantab_platform.analysis.comparing import corrected, with_history_window
from quantab_platform.analysis.context import Context, open_context
from quantab_platform.analysis.family import Family, family
from quantab_platform.analysis.model import BLOCKING_SAFE, Analysis, Health, Request, Standing
from quantab_platform.analysis.run import own_results
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.guardrails.bounds import judge
from quantab_platform.stats import health as tests
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Reducer
from quantab_platform.store.database import Store

# Below this fraction of control's share of measured users, a variant has broken the page or its measuring.
_SILENT_SHARE = 0.5


def evaluate(store: Store, key: str, earlier: Analysis | None = None) -> Analysis:
    """Judge every guardrail for every treatment. The analysis is not stored."""
    with open_context(store, key, Request(), earlier) as context:
        measures = [guardrail.measure for guardrail in context.experiment.guardrails]
        members = family(context, measures, measures)
        options = corrected(context, "anytime", max(members.size, 1))
        standings, counts = [], {}
        for metric, group in context.by_metric(context.experiment.all_measures):
            events, guarded = (
                context.evidence.events(metric),
                [measure for measure in group if measure in measures],
            )
            for treatment in context.experiment.variant_names[1:] if guarded else ():
                work = partial(_judge, context, options, members, metric, guarded, treatment)
                standings += events.reduce(treatment, work)
            counts[metric.name] = events.counts()
            del events
        health = health_checks.assess(context, counts, own_results(context))
        standings.sort(key=lambda standing: measures.index(standing.guardrail.measure))
        final = tuple(_with_health(standing, health) for standing in standings)
        return context.analysis(
            "guardrails", health, results=tuple(standing.result for standing in final), standings=final
        )


def _judge(
    context: Context,
    options: Options,
    members: Family,
    metric: Metric,
    measures: Sequence[Measure],
    treatment: str,
    reducer: Reducer,
) -> list[Standing]:
    standings = []
    for guardrail in context.experiment.guardrails:
        if guardrail.measure not in measures:
            continue
        statistic, tolerance = guardrail.measure.statistic, guardrail.tolerance
        found = judge(
            reducer,
            statistic,
            replace(options, step=metric.step, cap=metric.cap),
            better=metric.better,
            tolerance=tolerance.margin(metric, statistic),
            relative=tolerance.relative,
            metric=metric.name,
            variants=(context.experiment.control, treatment),
        )
        result = with_history_window(found.result).with_notes(*members.notes(guardrail.measure))
        standings.append(
            Standing(
                guardrail=guardrail,
                result=result,
                state=found.state,
                harm=found.harm,
                detectable=found.detectable,
                relative=found.relative,
            )
        )
    return standings


def _with_health(standing: Standing, health: Health) -> Standing:
    """Bad health blocks `safe`, and never hides a breach."""
    standing = replace(standing, result=health_checks.marked(standing.result, health))
    if standing.state != "breached" and (why := _silence(standing, health)):
        return replace(standing, state="breached", why=why)
    if standing.state == "safe" and health.blocks_safe:
        failed = ", ".join(sorted(health.codes & BLOCKING_SAFE))
        return replace(
            standing, state="watching", why=f"Within tolerance, but the data failed a check ({failed})."
        )
    return standing


def _silence(standing: Standing, health: Health) -> str | None:
    # Files are loaded in the order of their user ids, so half of one may lack a whole variant.
    if "import-unfinished" in health.codes:
        return None
    arms = (standing.result.control, standing.result.treatment)
    metric = health.metrics[standing.guardrail.measure.metric]
    exposed = [metric.exposed_users[arm.variant] for arm in arms]
    measured = [metric.measured_users[arm.variant] for arm in arms]
    if not all(exposed) or measured[1] / exposed[1] >= _SILENT_SHARE * measured[0] / exposed[0]:
        return None
    p_value = tests.event_coverage(exposed, measured)
    if p_value is None or p_value >= tests.ALPHA:
        return None
    return (
        f"Only {measured[1]:,} of the {exposed[1]:,} users in {arms[1].variant} sent any "
        f"{standing.result.metric}, "
        f"against {measured[0]:,} of {exposed[0]:,} in {arms[0].variant} (sequential test on users)."
    )
