"""Guarded rollouts: where one stands, and its next move.

A rollout has no state of its own. It is read from the experiment's history and the latest look, and a move
is a new version of the experiment, which outdates that look. So no move can be made twice.
"""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from sqlalchemy import Connection

from quantab_platform.analysis.model import Analysis
from quantab_platform.analysis.run import save
from quantab_platform.catalog import experiments
from quantab_platform.domain.codec import Document
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.times import brief_time
from quantab_platform.domain.units import format_share
from quantab_platform.guardrails.ageing import latest_look
from quantab_platform.guardrails.gate import Gate, decide
from quantab_platform.monitoring.alerts import kinds, outbox
from quantab_platform.store import definitions
from quantab_platform.store.database import Commit
from quantab_platform.store.monitor import guardrail_states

RolloutState = Literal["waiting", "halted", "ready"]


@dataclass(frozen=True, kw_only=True)
class Rollout(Document):
    """A rollout that has been at `coverage` `since` some time, with the `reasons` that it is not `ready`.

    Its next move is to `next_coverage` or, where that is None, to ship.
    """

    state: RolloutState
    coverage: float
    next_coverage: float | None
    since: datetime
    hold_until: datetime
    reasons: tuple[str, ...]

    json_extras = ("summary",)

    @property
    def summary(self) -> str:
        move = "shipping" if self.next_coverage is None else f"going to {format_share(self.next_coverage)}"
        why = " ".join(self.reasons) or "It moves if the monitor's next look passes too."
        return f"The rollout is {self.state} at {format_share(self.coverage)}, before {move}. {why}"


def progress(connection: Connection, experiment: Experiment, now: datetime) -> Rollout | None:
    """Where the rollout stands by the latest look, or None unless it is running and has a move left."""
    if not _has_move(experiment, now):
        return None
    return _progress(connection, experiment, _latest_gate(connection, experiment, now), now)


def is_ready(connection: Connection, experiment: Experiment, now: datetime) -> bool:
    found = progress(connection, experiment, now)
    return found is not None and found.state == "ready"


def advance(commit: Commit, look: Analysis) -> str | None:
    """Make the next move if it is due, just after a new look was recorded. Say what became of the rollout."""
    connection = commit.connection
    old = definitions.experiment(connection, look.experiment)
    if not _has_move(old, commit.at):
        return None
    # The latest look is this one, or one that `check` took since.
    gate = _latest_gate(connection, old, look.created)
    found = _progress(connection, old, gate, look.created)
    if gate is None or found.state != "ready" or gate.analysis.commit < look.commit:
        return found.summary
    if found.next_coverage is None:
        new = old.shipping(old.variant_names[1], commit.at)
    else:
        new = replace(old, coverage=found.next_coverage)
    evidence = save(commit, gate.analysis)
    with definitions.acting_as("rollout"):
        experiments.save(commit, new, f"{'ship' if new.shipped else 'ramp'}: analysis {evidence.id}")
    cause = kinds.move(evidence, old, new)
    outbox.tell(commit, cause, new)
    return f"The rollout {'shipped' if new.shipped else 'advanced'} on analysis {evidence.id}."


def _has_move(experiment: Experiment, now: datetime) -> bool:
    return experiment.state(now) == "running" and bool(experiment.next_step or experiment.then)


def _latest_gate(connection: Connection, experiment: Experiment, now: datetime) -> Gate | None:
    look = latest_look(connection, experiment, now)
    return None if look is None else decide(look, experiment)


def _progress(connection: Connection, experiment: Experiment, gate: Gate | None, now: datetime) -> Rollout:
    widened = definitions.last_widening(connection, experiment.key)
    created = definitions.history(connection, "experiment", experiment.key)[0].changed_at
    began = widened[0] if widened else created
    # A hold is time with users in it, so it cannot run out before the code is deployed.
    first_exposure = gate.analysis.health.first_exposure if gate else None
    since = max(filter(None, (began, experiment.window().start, first_exposure)))
    hold_until = since + experiment.step_hold
    state: RolloutState
    if gate is not None and gate.decision == "fail":
        state, reasons = "halted", gate.reasons
    elif halt := _earlier_breach(connection, experiment, began):
        state, reasons = "halted", (halt,)
    else:
        reasons = gate.reasons if gate is not None else ("The monitor has not looked at it yet.",)
        if now < hold_until:
            reasons += (f"The step is held until {brief_time(hold_until)}.",)
        elif gate is not None and not reasons and experiment.step_hold:
            reasons = _unobserved(gate.analysis, hold_until - experiment.step_hold / 4)
        if not experiment.schedule("guardrails").enabled:
            reasons += ("Its guardrails job is off. Set one with `--schedule guardrails=1m`.",)
        state = "waiting" if reasons else "ready"
    return Rollout(
        state=state,
        coverage=experiment.coverage,
        next_coverage=experiment.next_step,
        since=since,
        hold_until=hold_until,
        reasons=reasons,
    )


def _unobserved(look: Analysis, needed: datetime) -> tuple[str, ...]:
    """A feed may die early in a hold, long before it counts as stale. Then the hold showed nothing."""
    return tuple(
        f"The hold needs {name} from every variant up to {brief_time(needed)}, and that has not come."
        for name, metric in look.health.metrics.items()
        if metric.whole_until is None or metric.whole_until < needed
    )


def _earlier_breach(connection: Connection, experiment: Experiment, began: datetime) -> str | None:
    """Why a breach at this step still halts it. To acknowledge an alert is not to ask for more users."""
    for state in guardrail_states.history(connection, experiment.key):
        if state.at > began and state.is_breach_in(experiment):
            key, step = shell_word(experiment.key), experiment.next_step
            move = f"ramp {key} {format_share(step)}" if step else f"ship {key} {shell_word(state.variant)}"
            return (
                f"{state.measure} was breached in {state.variant} at {brief_time(state.at)}, during this "
                f"step. To go on, run `quantab experiment {move}`."
            )
    return None
