"""One look at an experiment's guardrails. Keeping their states, and alerting, is the monitor's job."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from quantab_platform.analysis import health as health_checks
from quantab_platform.analysis.comparing import corrected, with_history_window
from quantab_platform.analysis.context import Context, open_context
from quantab_platform.analysis.family import Family, family
from quantab_platform.analysis.model import Analysis, Request, Standing
from quantab_platform.analysis.run import own_results
from quantab_platform.domain.metric import Measure, Metric
from quantab_platform.guardrails import policy
from quantab_platform.guardrails.bounds import judge
from quantab_platform.stats.options import Options
from quantab_platform.stats.reduce.protocol import Reducer
from quantab_platform.store.database import Store
from quantab_platform.store.monitor import alerts, guardrail_states

BREACH = "guardrail-breached"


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
        final = tuple(
            policy.decide(
                replace(each, result=health_checks.marked(each.result, health)),
                context.metrics[each.guardrail.measure.metric],
                health,
            )
            for each in standings
        )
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


def with_holds(connection: sa.Connection, look: Analysis) -> Analysis:
    """The look with the earlier breaches that still hold."""
    known = {state.subject: state for state in guardrail_states.current(connection, look.experiment)}
    waiting = alerts.find(connection, experiment=look.experiment, only_open=True)
    unseen = {alert.subject: alert.id for alert in waiting if alert.kind == BREACH}

    def settled(standing: Standing) -> Standing:
        state = known.get(standing.subject)
        if not (state and state.is_breach_of(look.phase, standing.guardrail)):
            return standing
        earlier = policy.Breach(state.at, unseen.get(alert_subject(standing)))
        return policy.decide(standing, look.metrics[standing.guardrail.measure.metric], look.health, earlier)

    return replace(look, standings=tuple(map(settled, look.standings)))


def alert_subject(standing: Standing) -> str:
    # No name holds a line break, so no two pairs give the same text.
    return "\n".join(standing.subject)
