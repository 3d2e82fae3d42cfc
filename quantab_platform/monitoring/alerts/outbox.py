"""Opening and closing alerts inside the transaction of their cause, with the messages that announce it."""

import logging
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.text import printable
from quantab_platform.domain.times import brief_time, iso
from quantab_platform.store import definitions
from quantab_platform.store.database import Commit
from quantab_platform.store.monitor import alerts
from quantab_platform.store.monitor.alerts import Alert, Cause

log = logging.getLogger(__name__)


def open_alert(
    commit: Commit, cause: Cause, experiment: Experiment | None, also_notify: Iterable[str] = ()
) -> Alert:
    """Write an alert for the named destinations. With none named it goes to all, so that it is not lost."""
    owner, runbook = (experiment.owner, experiment.runbook) if experiment else (None, None)
    lines = [cause.message, owner and f"Owner: {owner}", runbook and f"Runbook: {runbook}"]
    details = cause.details | {"owner": owner, "runbook": runbook}
    cause = replace(cause, message="\n".join(filter(None, lines)), details=details)
    alert = alerts.add(commit.connection, cause, commit.at)
    named = dict.fromkeys([*(experiment.notify if experiment else ()), *also_notify])
    everyone = (destination.name for destination in definitions.destinations(commit.connection))
    _announce(commit, alert, "alert.opened", named or everyone)
    log.info("Raising alert %d. %s", alert.id, printable(alert.title))
    return alert


def resolve(commit: Commit, alert: Alert) -> None:
    """Close an alert whose cause has gone, and tell those who heard of it."""
    alerts.close(commit.connection, alert.id, commit.at)
    recovery = replace(
        alert,
        title=f"Resolved: {alert.title}",
        message=f"Alert {alert.id}, open since {brief_time(alert.opened_at)}, no longer applies.",
        closed_at=commit.at,
    )
    _announce(commit, recovery, "alert.resolved", [delivery.destination for delivery in alert.deliveries])


def reconcile(
    commit: Commit, experiment: Experiment, causes: Iterable[Cause], covered: Callable[[Cause], bool]
) -> None:
    """Make the experiment's open alerts match the causes that hold now, among those that are `covered`."""
    holding = {(cause.kind, cause.subject): cause for cause in causes}
    for alert in alerts.find(commit.connection, experiment=experiment.key, only_open=True):
        if covered(alert) and holding.pop((alert.kind, alert.subject), None) is None:
            resolve(commit, alert)
    for cause in holding.values():
        open_alert(commit, cause, experiment)


def find_open(commit: Commit, experiment: str, kind: str, subject: str) -> Alert | None:
    found = alerts.find(commit.connection, experiment=experiment, only_open=True)
    return next((alert for alert in found if (alert.kind, alert.subject) == (kind, subject)), None)


def new_message(event: str, at: datetime, data: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """An id, which every retry repeats, and the body of a webhook."""
    return f"msg_{uuid.uuid4().hex}", {"type": event, "timestamp": iso(at), "data": dict(data)}


def _announce(commit: Commit, alert: Alert, event: str, destinations: Iterable[str]) -> None:
    data = alert.to_dict()
    del data["deliveries"]
    for destination in destinations:
        alerts.enqueue(
            commit.connection, alert.id, destination, *new_message(event, commit.at, data), commit.at
        )
