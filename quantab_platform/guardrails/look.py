"""One look at an experiment's guardrails. Keeping their states, and alerting, is the monitor's job."""

from collections.abc import Iterator
from dataclasses import replace

import sqlalchemy as sa

from quantab_platform.analysis import health as health_checks
from quantab_platform.analysis.comparing import corrected, with_history_window
from quantab_platform.analysis.context import Context, open_context
from quantab_platform.analysis.family import Family, family
from quantab_platform.analysis.model import Analysis, Request, Standing
from quantab_platform.analysis.run import own_results
from quantab_platform.domain.metric import Metric
from quantab_platform.evidence.protocol import EventCounts, Events, Exposed
from quantab_platform.guardrails import policy
from quantab_platform.guardrails.views import Views, silences
from quantab_platform.stats import multiplicity
from quantab_platform.stats.options import Options
from quantab_platform.store.database import Store
from quantab_platform.store.monitor import alerts, guardrail_states

BREACH = "guardrail-breached"


def evaluate(store: Store, key: str, earlier: Analysis | None = None) -> Analysis:
    """Judge every guardrail for every treatment. The analysis is not stored."""
    with open_context(store, key, Request(), earlier) as context:
        return look_at(context)


def look_at(context: Context) -> Analysis:
    experiment = context.experiment
    measures = [guardrail.measure for guardrail in experiment.guardrails]
    strict, members = strict_options(context)
    found, counts = [], {}
    for metric, _ in context.by_metric(experiment.all_measures):
        seen, counts[metric.name] = _views_of(context, metric, strict)
        found += seen
    health = health_checks.assess(context, counts, own_results(context))
    standings = []
    for views in sorted(found, key=lambda views: measures.index(views[0].guardrail.measure)):
        whole = views[0]
        metric = context.metrics[whole.guardrail.measure.metric]
        views += silences(
            whole,
            experiment,
            metric,
            counts[metric.name],
            context.evidence.exposed(),
            strict,
            health.unfinished_until,
        )
        standing = policy.decide(views, metric, health)
        result = with_history_window(standing.result).with_notes(*members.notes(whole.guardrail.measure))
        standings.append(replace(standing, result=health_checks.marked(result, health, metric)))
    results = tuple(standing.result for standing in standings)
    return context.analysis("guardrails", health, results=results, standings=tuple(standings))


def _views_of(context: Context, metric: Metric, strict: Options) -> tuple[list[list[Standing]], EventCounts]:
    """The views of each guardrail on a metric, for each treatment. Its events are let go afterwards."""
    events, guardrails = context.evidence.events(metric), context.experiment.guardrails
    found = [
        views.standings(guardrail)
        for views in views_by_treatment(context, metric, events, context.evidence.exposed(), strict)
        for guardrail in guardrails
        if guardrail.measure.metric == metric.name
    ]
    return found, events.counts()


def strict_options(context: Context) -> tuple[Options, Family]:
    """The test that may declare a breach, and the family that it is corrected for."""
    measures = [guardrail.measure for guardrail in context.experiment.guardrails]
    members = family(context, measures, measures)
    return corrected(context, "anytime", max(members.size, 1)), members


def views_by_treatment(
    context: Context, metric: Metric, events: Events, exposed: Exposed, strict: Options
) -> Iterator[Views]:
    experiment = context.experiment
    lenient = multiplicity.correct(context.options("anytime"), phases=context.window.phase)
    for treatment in experiment.variant_names[1:]:
        yield Views(
            experiment=experiment,
            metric=metric,
            treatment=treatment,
            events=events,
            exposed=exposed,
            lenient=lenient.of(metric),
            strict=strict.of(metric),
            now=context.now,
            widened=context.widened,
        )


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
        return policy.decide(
            [standing], look.metrics[standing.guardrail.measure.metric], look.health, earlier
        )

    return replace(look, standings=tuple(map(settled, look.standings)))


def alert_subject(standing: Standing) -> str:
    # No name holds a line break, so no two pairs give the same text.
    return "\n".join(standing.subject)
