"""Acting on a look: guardrail states, stops and alerts, all in the caller's one transaction."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from sqlalchemy import Connection

from quantab_platform.analysis.model import Analysis, MetricHealth, Standing
from quantab_platform.analysis.run import save
from quantab_platform.catalog import experiments
from quantab_platform.domain.experiment import Experiment
from quantab_platform.guardrails import ageing
from quantab_platform.guardrails.gate import Gate, decide
from quantab_platform.guardrails.look import BREACH, alert_subject, with_holds
from quantab_platform.monitoring.alerts import kinds, outbox
from quantab_platform.store import definitions
from quantab_platform.store.database import Commit
from quantab_platform.store.monitor import guardrail_states, looks
from quantab_platform.store.monitor.guardrail_states import REMOVED, GuardrailState
from quantab_platform.store.monitor.looks import LatestLook, Look
from quantab_platform.words import sentences


def record(commit: Commit, look: Analysis, *, repeated: bool = False) -> Analysis:
    """Act on a look, and return it with the states that now hold. It is stored only if one changed.

    A `repeated` look is the latest one again: no data has come, but time has passed.
    """
    connection, key = commit.connection, look.experiment
    experiment = definitions.experiment(connection, key)
    known = {state.subject: state for state in guardrail_states.current(connection, key)}
    before = [known.pop(standing.subject, None) for standing in look.standings]
    held = with_holds(connection, look)
    standings = held.standings
    # While it was being computed, a definition may have changed, or `check` may have taken a later look.
    is_overtaken = looks.latest_commit(connection, key) > look.commit
    if is_overtaken or ageing.is_outdated(connection, experiment, look, commit.at):
        return held
    changes = [pair for pair in zip(standings, before, strict=True) if _differs(look, *pair)]
    if changes:
        held = save(commit, held)
    for standing, previous in changes:
        guardrail_states.append(connection, key, _state(commit, held, standing))
        if standing.state == "breached":
            experiment = _on_breach(commit, experiment, held, standing, previous)
    for gone in known.values():
        guardrail_states.append(connection, key, replace(gone, state=REMOVED, at=commit.at, analysis_id=None))
    if not repeated:
        looks.save_latest(connection, key, LatestLook(look.created, look.commit, look.to_dict()))
    if standings and (changes or not repeated):
        point = Look(commit.at, [standing.to_dict() for standing in standings])
        looks.append(connection, key, point, changed=bool(changes))
    if not look.health.importing:
        alert_on_data(commit, experiment, look)
    return held


def reconsider(commit: Commit, key: str, fresh: Mapping[str, MetricHealth] | None = None) -> None:
    """Act on the latest look again, without reading an event. `fresh` is what a glance has just seen."""
    latest = looks.latest(commit.connection, key)
    if latest is None:
        return
    look = Analysis.from_dict(latest.analysis)
    if fresh:
        times = ("newest_event", "fresh_until")
        metrics = {
            name: replace(own, **{time: getattr(fresh.get(name, own), time) for time in times})
            for name, own in look.health.metrics.items()
        }
        look = replace(look, health=replace(look.health, metrics=metrics))
        looks.save_latest(commit.connection, key, LatestLook(commit.at, look.commit, look.to_dict()))
    record(commit, look, repeated=True)


def gate(connection: Connection, look: Analysis, now: datetime) -> Gate:
    """What a look says `now`, given the breaches that hold and the experiment as it stands."""
    experiment = definitions.experiment(connection, look.experiment)
    return decide(ageing.aged(connection, experiment, look, now), experiment)


def alert_on_data(commit: Commit, experiment: Experiment, look: Analysis) -> None:
    found = kinds.of_look(commit.connection, experiment, look, commit.at)
    outbox.reconcile(commit, experiment, found, lambda alert: alert.kind in kinds.OF_LOOK)


def _differs(look: Analysis, standing: Standing, previous: GuardrailState | None) -> bool:
    if previous is None or not previous.judges(look.phase, standing.guardrail):
        return True
    return (previous.state, previous.on_breach) != (standing.state, standing.guardrail.on_breach)


def _state(commit: Commit, look: Analysis, standing: Standing) -> GuardrailState:
    measure, variant = standing.subject
    return GuardrailState(
        measure=measure,
        variant=variant,
        phase=look.phase,
        tolerance=str(standing.guardrail.tolerance),
        on_breach=standing.guardrail.on_breach,
        state=standing.state,
        at=commit.at,
        analysis_id=look.id,
    )


def _on_breach(
    commit: Commit,
    experiment: Experiment,
    look: Analysis,
    standing: Standing,
    previous: GuardrailState | None,
) -> Experiment:
    """A stop is always announced, since a rollback may hang on it. Otherwise one open alert is enough."""
    guardrail = standing.guardrail
    stops = guardrail.on_breach == "stop" and experiment.state(commit.at) == "running"
    if stops:
        finding = sentences.describe_standing(
            standing, sentences.metric_of(look, standing.result), named=True
        )
        reason = f"{finding} Method: {standing.result.method.name}, analysis {look.id}."
        with definitions.acting_as("guardrail"):
            experiment = experiments.stop(commit, experiment.key, reason)
    known = previous is not None and previous.is_breach_of(look.phase, guardrail)
    still_open = outbox.find_open(commit, experiment.key, BREACH, alert_subject(standing))
    if stops or not (known or still_open):
        cause = kinds.breach(look, standing, experiment, stopped=stops)
        outbox.open_alert(commit, cause, experiment, guardrail.notify)
    return experiment
