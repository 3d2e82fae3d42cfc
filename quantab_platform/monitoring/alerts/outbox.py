"""The outbox: alerts are opened and closed in their cause's transaction, with messages that say so.

A message is sent at least once: a crash can repeat it, under the same id.
"""

import logging
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from quantab_platform.domain.destination import Destination
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.text import printable
from quantab_platform.domain.times import brief_time, from_us, iso
from quantab_platform.monitoring.alerts.attempt import DeliveryError
from quantab_platform.monitoring.alerts.senders import send
from quantab_platform.monitoring.timing import backoff, jumped_back
from quantab_platform.store import definitions
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.monitor import alerts
from quantab_platform.store.monitor.alerts import Alert, Cause, Delivery

log = logging.getLogger(__name__)

FIRST_RETRY = timedelta(seconds=5)
LONGEST_RETRY = timedelta(minutes=5)
# The most that a receiver's Retry-After can ask for.
LONGEST_WAIT = timedelta(hours=1)
# A wrong token or a missing route is often put right, so even a refusal is retried for this long.
REFUSED_FOR = timedelta(days=1)
# Longer than a send can take before it times out.
ATTEMPT_LEASE = timedelta(minutes=1)


def open_alert(
    commit: Commit, cause: Cause, experiment: Experiment | None, also_notify: Iterable[str] = ()
) -> Alert:
    """Write an alert for the named destinations. With none named it goes to all, so that it is not lost."""
    alert, destinations = _add(commit, cause, experiment, also_notify)
    _announce(commit, alert, "alert.opened", destinations)
    log.info("Raising alert %d. %s", alert.id, printable(alert.title))
    return alert


def tell(commit: Commit, cause: Cause, experiment: Experiment) -> None:
    """Send news that needs nobody's attention, as an alert that is closed from the start."""
    alert, destinations = _add(commit, cause, experiment, ())
    alerts.close(commit.connection, alert.id, commit.at)
    _announce(commit, replace(alert, closed_at=commit.at), cause.kind.replace("-", "."), destinations)


def _add(
    commit: Commit, cause: Cause, experiment: Experiment | None, also_notify: Iterable[str]
) -> tuple[Alert, Iterable[str]]:
    owner, runbook = (experiment.owner, experiment.runbook) if experiment else (None, None)
    lines = [cause.message, owner and f"Owner: {owner}", runbook and f"Runbook: {runbook}"]
    details = cause.details | {"owner": owner, "runbook": runbook}
    cause = replace(cause, message="\n".join(filter(None, lines)), details=details)
    alert = alerts.add(commit.connection, cause, commit.at)
    named = dict.fromkeys([*(experiment.notify if experiment else ()), *also_notify])
    everyone = (destination.name for destination in definitions.destinations(commit.connection))
    return alert, named or everyone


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
    return sorted({each.destination for each in _due(waiting, store.now(), eager)})


def deliver(store: Store, destination: str, *, eager: bool = False) -> int:
    """Send a destination's due messages while it answers, and count those that arrived.

    `eager` retries at once what failed before, for callers whose own schedule is the pause.
    """
    delivered, tried = 0, set[int]()
    while claimed := _claim(store, destination, eager, tried):
        target, delivery = claimed
        tried.add(delivery.id)
        try:
            send(target, delivery.message_id, delivery.payload, delivery.progress)
        except DeliveryError as error:
            with store.write() as commit:
                _record_failure(commit, delivery, error)
            if error.refused:
                continue
            break
        with store.write() as commit:
            alerts.mark_delivered(commit.connection, delivery, commit.at)
        log.info("Delivered alert %d to %s.", delivery.alert_id, printable(destination))
        delivered += 1
    return delivered


def _claim(store: Store, name: str, eager: bool, tried: set[int]) -> tuple[Destination, Delivery] | None:
    """Take the destination's next message for one attempt."""
    with store.write() as commit:
        connection = commit.connection
        destination = definitions.find(connection, "destination", name)
        for delivery in _due(alerts.pending(connection), commit.at, eager):
            if delivery.destination != name or delivery.id in tried:
                continue
            if destination is None:
                alerts.mark_failed(connection, delivery, "The destination was removed.", None)
                continue
            alerts.begin_attempt(connection, delivery, commit.at + ATTEMPT_LEASE)
            # A recovery closes the incident that its alert opened.
            first = alerts.opening(connection, delivery)
            delivery.progress.incident = first.message_id
            delivery.progress.incident_ids = first.progress.incident_ids
            return destination, delivery
    return None


def _record_failure(commit: Commit, delivery: Delivery, error: DeliveryError) -> None:
    progress, where = delivery.progress, (delivery.alert_id, printable(delivery.destination))
    progress.refused_us = (progress.refused_us or commit.at_us) if error.refused else None
    progress.wait_seconds = min(error.wait_seconds, LONGEST_WAIT.total_seconds())
    if error.gone or (progress.refused_us and commit.at - from_us(progress.refused_us) >= REFUSED_FOR):
        log.error("Gave up delivering alert %d to %s. %s", *where, error)
        alerts.mark_failed(commit.connection, delivery, f"{error} The message was given up.", None)
        _send_elsewhere(commit, delivery.alert_id)
        return
    log.warning("Could not deliver alert %d to %s, and will try again. %s", *where, error)
    pause = backoff(delivery.attempts + 1, FIRST_RETRY, LONGEST_RETRY)
    retry_at = commit.at + max(pause, timedelta(seconds=progress.wait_seconds))
    alerts.mark_failed(commit.connection, delivery, str(error), retry_at)


def _send_elsewhere(commit: Commit, alert_id: int) -> None:
    """Give an open alert that reached nobody, and no longer can, to the destinations that it did not name."""
    (alert,) = alerts.find(commit.connection, alert_id=alert_id)
    sent = alert.deliveries
    if alert.state == "open" and all(
        each.state == "cancelled" and not each.progress.reached for each in sent
    ):
        everyone = {destination.name for destination in definitions.destinations(commit.connection)}
        _announce(commit, alert, "alert.opened", sorted(everyone - {each.destination for each in sent}))


def _due(waiting: list[Delivery], now: datetime, eager: bool) -> list[Delivery]:
    """The messages to send now. A receiver that asked for a pause gets none until it is over."""
    paused = {
        each.destination for each in waiting if each.progress.wait_seconds and not _has_waited(each, now)
    }
    return [
        each
        for each in waiting
        if each.destination not in paused
        # A message with attempts and no error is being sent right now, or was when its monitor died.
        and (each.attempts == 0 or (eager and each.error is not None) or _has_waited(each, now))
    ]


def _has_waited(delivery: Delivery, now: datetime) -> bool:
    longest = max(LONGEST_RETRY, timedelta(seconds=delivery.progress.wait_seconds))
    due_at = delivery.due_at
    return due_at is not None and (due_at <= now or jumped_back(due_at - longest, now))
