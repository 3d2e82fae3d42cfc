"""The words and the order that the overview and `quantab status` share."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from quantab_platform.domain.text import counted
from quantab_platform.domain.units import format_share

if TYPE_CHECKING:
    from quantab_platform.monitoring.concerns import Concern
    from quantab_platform.monitoring.status import ExperimentStatus, Status

_STATES = ("running", "scheduled", "stopped", "shipped", "ended")
# What asks for a decision comes before what asks for patience.
_ACTIONS = ("do-not-ship", "fix-data", "ship", "wait", "no-difference")
_UNITS = {"day": timedelta(days=1), "hour": timedelta(hours=1), "minute": timedelta(minutes=1)}


def headline(status: "Status") -> str:
    urgent, others = (sum(each.urgent == wanted for each in status.concerns) for wanted in (True, False))
    if urgent:
        return f"{counted(urgent, 'urgent problem')}{f', and {others:,} more' if others else ''}."
    if others:
        return f"{counted(others, 'problem')}, {'not' if others == 1 else 'none'} urgent."
    if status.unchecked:
        return f"Waiting for the monitor's first look at {counted(len(status.unchecked), 'experiment')}."
    if not status.experiments:
        return "No experiments yet."
    decided = sum(
        each.state == "running" and each.recommendation.action in ("ship", "do-not-ship")
        for each in status.experiments
    )
    return f"No problems, and {counted(decided, 'experiment')} to decide on." if decided else "No problems."


def groups(status: "Status") -> dict[str, list["ExperimentStatus"]]:
    """The experiments by state: those in trouble first, then the running by action and the rest by date."""
    troubled = list(dict.fromkeys(each.experiment for each in status.concerns))

    def place(each: "ExperimentStatus") -> tuple[float, ...]:
        trouble = troubled.index(each.key) if each.concerns else len(troubled)
        if each.state == "running":
            return trouble, _ACTIONS.index(each.recommendation.action)
        if each.state == "scheduled":
            return trouble, (each.start or status.at).timestamp()
        return trouble, -(each.end or status.at).timestamp()

    found = {state: [each for each in status.experiments if each.state == state] for state in _STATES}
    return {state: sorted(group, key=place) for state, group in found.items() if group}


def stage(experiment: "ExperimentStatus", now: datetime) -> str:
    """Where it stands, in a few words."""
    if experiment.state == "scheduled":
        return f"starts {ago(experiment.start, now)}"
    if experiment.state == "running":
        rollout = f", rollout {experiment.rollout.state}" if experiment.rollout else ""
        return f"{format_share(experiment.coverage)} of users{rollout}"
    return f"{' '.join(filter(None, (experiment.state, experiment.shipped)))} {ago(experiment.end, now)}"


def alert_note(concern: "Concern") -> str | None:
    if concern.acknowledged:
        return "Acknowledged, and still so."
    ids = ", ".join(map(str, concern.alerts))
    return f"Alert{'s' if len(concern.alerts) > 1 else ''} {ids}." if ids else None


def ago(moment: datetime | None, now: datetime) -> str:
    if moment is None:
        return "never"
    for name, unit in _UNITS.items():
        # 47 hours is not "1 day".
        if (count := abs(now - moment) // unit) >= (1 if name == "minute" else 2):
            return f"{counted(count, name)} ago" if moment < now else f"in {counted(count, name)}"
    return "just now" if moment <= now else "within a minute"
