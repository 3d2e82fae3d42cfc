"""Emptying the outbox. A message is sent at least once: a crash can repeat it, under the same id."""

import logging
from datetime import datetime, timedelta

from quantab_platform.domain.text import printable
from quantab_platform.monitoring.alerts.senders import DeliveryError, send
from quantab_platform.monitoring.timing import backoff, jumped_back
from quantab_platform.store import definitions
from quantab_platform.store.database import Store
from quantab_platform.store.monitor import alerts
from quantab_platform.store.monitor.alerts import Delivery

log = logging.getLogger(__name__)

FIRST_RETRY = timedelta(seconds=5)
LONGEST_RETRY = timedelta(minutes=5)
# Longer than a send can take before it times out.
ATTEMPT_LEASE = timedelta(minutes=1)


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
