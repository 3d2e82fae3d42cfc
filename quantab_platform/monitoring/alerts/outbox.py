"""The outbox: alerts are opened and closed in their cause's transaction, with messages that say so.

A message is sent at least once: a crash can repeat it, under the same id.
"""

import logging
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.text import printable
from quantab_platform.domain.times import brief_time, iso
from quantab_platform.monitoring.alerts.senders import DeliveryError, send
from quantab_platform.monitoring.timing import backoff, jumped_back
from quantab_platform.store import definitions
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.monitor import alerts
from quantab_platform.store.monitor.alerts import Alert, Cause, Delivery

log = logging.getLogger(__name__)

FIRST_RETRY = timedelta(seconds=5)
LONGEST_RETRY = timedelta(minutes=5)
# Longer than a send can take before it times out.
ATTEMPT_LEASE = timedelta(minutes=1)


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


def due_destinations(store: Store, *, eager: bool = False) -> list[str]:
    with store.read() as connection:
        waiting = alerts.pending(connection)
    return sorted({each.destination for each in waiting if _is_due(each, store.now(), eager)})


def deliver(store: Store, destination: str, *, eager: bool = False) -> int:
    """Send a destination's due messages until one fails, and count those that arrived.

    `eager` retries at once what failed before, for callers whose own schedule is the pause.
    """
    delivered = 0
    while _attempt(store, destination, eager):
        delivered += 1
    return delivered


def _attempt(store: Store, name: str, eager: bool) -> bool:
    with store.write() as commit:
        waiting = (each for each in alerts.pending(commit.connection) if each.destination == name)
        delivery = next((each for each in waiting if _is_due(each, commit.at, eager)), None)
        if delivery is None:
            return False
        destination = definitions.find(commit.connection, "destination", name)
        if destination is None:
            alerts.mark_failed(commit.connection, delivery, "The destination was removed.", None)
            return False
        alerts.begin_attempt(commit.connection, delivery, commit.at + ATTEMPT_LEASE)
    label = f"{delivery.payload['data']['id']} to {printable(name)}"
    try:
        send(destination, delivery.message_id, delivery.payload)
    except DeliveryError as error:
        log.warning("Could not deliver alert %s, and will try again. %s", label, error)
        with store.write() as commit:
            retry_at = commit.at + backoff(delivery.attempts + 1, FIRST_RETRY, LONGEST_RETRY)
            alerts.mark_failed(commit.connection, delivery, str(error), retry_at)
        return False
    with store.write() as commit:
        alerts.mark_delivered(commit.connection, delivery, commit.at)
    log.info("Delivered alert %s.", label)
    return True


def _is_due(delivery: Delivery, now: datetime, eager: bool) -> bool:
    # A message with attempts and no error is being sent right now, or was when its monitor died.
    if delivery.attempts == 0 or (eager and delivery.error is not None):
        return True
    due_at = delivery.due_at
    return due_at is not None and (due_at <= now or jumped_back(due_at - LONGEST_RETRY, now))
