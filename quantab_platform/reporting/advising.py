"""The recommendation for an experiment in a store: from its events now, or from what is stored."""

from dataclasses import replace
from datetime import datetime

from sqlalchemy import Connection

from quantab_platform.analysis.context import Context
from quantab_platform.analysis.model import Analysis, Request
from quantab_platform.analysis.recommendation import Recommendation
from quantab_platform.catalog.rules import same_facts
from quantab_platform.domain.experiment import Experiment
from quantab_platform.guardrails.ageing import has_present_metrics, is_outdated, latest_look
from quantab_platform.guardrails.look import look_at, with_holds
from quantab_platform.reporting.advice import recommend
from quantab_platform.store import analyses, definitions


def stored_recommendation(
    connection: Connection, experiment: Experiment, now: datetime, look: Analysis | None = None
) -> Recommendation:
    """By the latest stored analysis and look, and the experiment as it is now. It reads no events.

    A caller that has already read that `look`, as it stands now, may pass it.
    """
    bodies = analyses.listing(connection, experiment.key, "analysis", limit=1)
    look = look or latest_look(connection, experiment, now)
    return _recommend(connection, experiment, Analysis.from_dict(bodies[0]) if bodies else None, look, now)


def fresh_look(context: Context) -> Analysis | None:
    """A look at the guardrails, if there are any, which changes no state and sends no alert."""
    if not context.experiment.guardrails:
        return None
    with context.beside(Request()) as own:
        return with_holds(context.connection, look_at(own))


def fresh_recommendation(context: Context, analysis: Analysis, look: Analysis | None) -> Recommendation:
    return _recommend(context.connection, context.experiment, analysis, look, context.now)


def advised(context: Context, analysis: Analysis) -> Analysis:
    """The analysis with its recommendation, unless it is exploratory."""
    if analysis.kind != "analysis":
        return analysis
    return replace(analysis, recommendation=fresh_recommendation(context, analysis, fresh_look(context)))


def _recommend(
    connection: Connection,
    experiment: Experiment,
    analysis: Analysis | None,
    look: Analysis | None,
    now: datetime,
) -> Recommendation:
    def means_the_same(found: Analysis) -> bool:
        """Whether no metric has changed since, and no correction says that the product ran otherwise."""
        return has_present_metrics(connection, experiment, found, now) and (
            found.definition == definitions.version(connection, "experiment", experiment.key)
            or same_facts(definitions.experiment(connection, experiment.key, found.commit), experiment)
        )

    outdated = look is not None and is_outdated(connection, experiment, look, now)
    current = analysis if analysis and means_the_same(analysis) else None
    return recommend(experiment, current, look, now, outdated=outdated)
