"""Alerts, and the outbox of messages that announce them."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Row, exists, func, insert, select, update

from quantab_platform.domain.times import from_us, iso, optional_iso, to_us
from quantab_platform.store.tables import alerts, deliveries


@dataclass(frozen=True, kw_only=True)
class Cause:
    """What an alert is about. An experiment has at most one open alert for each `kind` and `subject`."""

    experiment: str
    kind: str
    subject: str = ""
    title: str
    message: str
    details: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Delivery:
    """One message for one destination. `due_at` is None once it was delivered or given up."""

    id: int
    destination: str
    message_id: str
    payload: dict[str, Any]
    attempts: int
    due_at: datetime | None
    delivered_at: datetime | None
    error: str | None

    @property
    def state(self) -> str:
        return "delivered" if self.delivered_at else "pending" if self.due_at else "cancelled"

    def to_dict(self) -> dict[str, Any]:
        return {
            "destination": self.destination,
            "type": self.payload["type"],
            "state": self.state,
            "attempts": self.attempts,
            "delivered_at": optional_iso(self.delivered_at),
            "next_attempt_at": optional_iso(self.due_at),
            "error": self.error,
        }


@dataclass(frozen=True, kw_only=True)
class Alert(Cause):
    id: int
    opened_at: datetime
    acknowledged_at: datetime | None = None
    note: str | None = None
    closed_at: datetime | None = None
    deliveries: tuple[Delivery, ...] = ()

    @property
    def state(self) -> str:
        if self.closed_at and self.closed_at != self.acknowledged_at:
            return "resolved"
        return "acknowledged" if self.acknowledged_at else "open"

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "kind": self.kind,
            "experiment": self.experiment or None,
            "state": self.state,
            "title": self.title,
            "message": self.message,
            **self.details,
            "opened_at": iso(self.opened_at),
            "acknowledged_at": optional_iso(self.acknowledged_at),
            "note": self.note,
            "closed_at": optional_iso(self.closed_at),
            "deliveries": [delivery.to_dict() for delivery in self.deliveries],
        }


def add(connection: Connection, cause: Cause, at: datetime) -> Alert:
    values = vars(cause) | {"opened_us": to_us(at)}
    alert_id = connection.execute(insert(alerts).returning(alerts.c.id), values).scalar_one()
    return Alert(**vars(cause), id=alert_id, opened_at=at)


def close(connection: Connection, alert_id: int, at: datetime) -> None:
    connection.execute(update(alerts).where(alerts.c.id == alert_id).values(closed_us=to_us(at)))


def acknowledge(connection: Connection, alert_id: int, at: datetime, note: str | None) -> None:
    connection.execute(
        update(alerts).where(alerts.c.id == alert_id).values(acknowledged_us=to_us(at), note=note)
    )


def last_id(connection: Connection) -> int:
    return connection.scalar(select(func.max(alerts.c.id))) or 0


def find(
    connection: Connection,
    *,
    alert_id: int | None = None,
    experiment: str | None = None,
    only_open: bool = False,
    after_id: int = 0,
    limit: int | None = None,
) -> list[Alert]:
    """Open alerts first, then the newest."""
    query = select(alerts).order_by(alerts.c.closed_us.is_not(None), alerts.c.id.desc()).limit(limit)
    if alert_id is not None:
        query = query.where(alerts.c.id == alert_id)
    if experiment is not None:
        query = query.where(alerts.c.experiment == experiment)
    if after_id:
        query = query.where(alerts.c.id > after_id)
    if only_open:
        query = query.where(alerts.c.closed_us.is_(None))
    rows = connection.execute(query).all()
    sent = defaultdict(list)
    if rows:
        of_these = deliveries.c.alert_id.in_(query.with_only_columns(alerts.c.id))
        for row in connection.execute(select(deliveries).where(of_these).order_by(deliveries.c.id)):
            sent[row.alert_id].append(_delivery(row))
    return [_alert(row, tuple(sent[row.id])) for row in rows]


def enqueue(
    connection: Connection,
    alert_id: int,
    destination: str,
    message_id: str,
    payload: dict[str, Any],
    at: datetime,
) -> None:
    values = {"alert_id": alert_id, "destination": destination, "message_id": message_id, "payload": payload}
    connection.execute(insert(deliveries), values | {"attempts": 0, "due_us": to_us(at)})


def pending(connection: Connection) -> list[Delivery]:
    """The messages that wait to be delivered, longest first. A recovery waits behind its alert."""
    earlier = deliveries.alias("earlier")
    overtakes = exists().where(
        earlier.c.alert_id == deliveries.c.alert_id,
        earlier.c.destination == deliveries.c.destination,
        earlier.c.id < deliveries.c.id,
        earlier.c.due_us.is_not(None),
    )
    query = select(deliveries).where(deliveries.c.due_us.is_not(None), ~overtakes)
    return [
        _delivery(row) for row in connection.execute(query.order_by(deliveries.c.due_us, deliveries.c.id))
    ]


def begin_attempt(connection: Connection, delivery: Delivery, until: datetime) -> None:
    """Hide the message from other monitors. It comes back by itself if this one dies."""
    values = {"attempts": delivery.attempts + 1, "due_us": to_us(until), "error": None}
    connection.execute(update(deliveries).where(deliveries.c.id == delivery.id), values)


def mark_delivered(connection: Connection, delivery: Delivery, at: datetime) -> None:
    values = {"due_us": None, "delivered_us": to_us(at), "error": None}
    connection.execute(update(deliveries).where(deliveries.c.id == delivery.id), values)


def mark_failed(connection: Connection, delivery: Delivery, error: str, retry_at: datetime | None) -> None:
    undelivered = (deliveries.c.id == delivery.id) & deliveries.c.delivered_us.is_(None)
    values = {"due_us": retry_at and to_us(retry_at), "error": error}
    connection.execute(update(deliveries).where(undelivered), values)


def _alert(row: Row[Any], sent: tuple[Delivery, ...]) -> Alert:
    return Alert(
        id=row.id,
        experiment=row.experiment,
        kind=row.kind,
        subject=row.subject,
        title=row.title,
        message=row.message,
        details=row.details,
        opened_at=from_us(row.opened_us),
        acknowledged_at=_time(row.acknowledged_us),
        note=row.note,
        closed_at=_time(row.closed_us),
        deliveries=sent,
    )


def _delivery(row: Row[Any]) -> Delivery:
    return Delivery(
        id=row.id,
        destination=row.destination,
        message_id=row.message_id,
        payload=row.payload,
        attempts=row.attempts,
        due_at=_time(row.due_us),
        delivered_at=_time(row.delivered_us),
        error=row.error,
    )


def _time(time_us: int | None) -> datetime | None:
    return None if time_us is None else from_us(time_us)
