"""Alerts, and the outbox of messages that announce them."""

from collections import defaultdict
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, ClassVar

from sqlalchemy import Connection, Row, exists, func, insert, select, update

from quantab_platform.domain.codec import Document
from quantab_platform.domain.times import from_us, to_us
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


@dataclass(kw_only=True)
class Progress:
    """What the attempts at one message have learnt. It holds no part of the destination's URL."""

    # Digests of the targets that have the message, such as one of a URL's channels.
    reached: list[str] = field(default_factory=list)
    # For an incident service: the key that we gave the incident, and the ids that the service gave it.
    incident: str = ""
    incident_ids: dict[str, Any] = field(default_factory=dict)
    # When the present run of refusals began.
    refused_us: int | None = None
    # The pause that the receiver last asked for.
    wait_seconds: float = 0


@dataclass(frozen=True, kw_only=True)
class Delivery(Document):
    """One message for one destination. `due_at` is None once it was delivered or given up."""

    id: int
    alert_id: int
    destination: str
    message_id: str
    payload: dict[str, Any]
    attempts: int
    delivered_at: datetime | None
    due_at: datetime | None
    error: str | None
    progress: Progress

    json_names: ClassVar = {
        **dict.fromkeys(("id", "alert_id", "message_id", "payload", "progress")),
        "due_at": "next_attempt_at",
    }

    @property
    def state(self) -> str:
        return "delivered" if self.delivered_at else "pending" if self.due_at else "cancelled"

    def to_dict(self) -> dict[str, Any]:
        head = {"destination": self.destination, "type": self.payload["type"], "state": self.state}
        return head | super().to_dict()


@dataclass(frozen=True, kw_only=True)
class Alert(Cause, Document):
    """A cause that was raised, and what has become of it."""

    id: int
    opened_at: datetime
    acknowledged_at: datetime | None = None
    note: str | None = None
    closed_at: datetime | None = None
    deliveries: tuple[Delivery, ...] = ()

    json_names: ClassVar = dict.fromkeys(("experiment", "subject", "details"))

    @property
    def state(self) -> str:
        if self.closed_at and self.closed_at != self.acknowledged_at:
            return "resolved"
        return "acknowledged" if self.acknowledged_at else "open"

    def to_dict(self) -> dict[str, Any]:
        head = {"id": self.id, "kind": self.kind, "experiment": self.experiment or None, "state": self.state}
        return head | {"title": self.title, "message": self.message} | self.details | super().to_dict()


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


def experiments_with_open(connection: Connection, kind: str) -> set[str]:
    query = select(alerts.c.experiment).where(alerts.c.kind == kind, alerts.c.closed_us.is_(None))
    return set(connection.scalars(query))


def find(
    connection: Connection,
    *,
    alert_id: int | None = None,
    experiment: str | None = None,
    only_open: bool = False,
    after_id: int = 0,
    limit: int | None = None,
) -> list[Alert]:
    """The alerts that match: the open ones first, then the newest."""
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
    return [Alert(**_fields(Alert, row), deliveries=tuple(sent[row.id])) for row in rows]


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


_earlier = deliveries.alias("earlier")
_OVERTAKES = exists().where(
    _earlier.c.alert_id == deliveries.c.alert_id,
    _earlier.c.destination == deliveries.c.destination,
    _earlier.c.id < deliveries.c.id,
    _earlier.c.due_us.is_not(None),
)
_PENDING = (
    select(deliveries)
    .where(deliveries.c.due_us.is_not(None), ~_OVERTAKES)
    .order_by(deliveries.c.due_us, deliveries.c.id)
)


def pending(connection: Connection) -> list[Delivery]:
    """The messages that wait to be delivered, longest first. A recovery waits behind its alert."""
    return list(map(_delivery, connection.execute(_PENDING)))


def opening(connection: Connection, delivery: Delivery) -> Delivery:
    """The first message about the same alert to the same destination, which may be this one."""
    same = (deliveries.c.alert_id == delivery.alert_id) & (deliveries.c.destination == delivery.destination)
    query = select(deliveries).where(same).order_by(deliveries.c.id).limit(1)
    return _delivery(connection.execute(query).one())


def begin_attempt(connection: Connection, delivery: Delivery, until: datetime) -> None:
    """Hide the message from other monitors. It comes back by itself if this one dies."""
    values = {"attempts": delivery.attempts + 1, "due_us": to_us(until), "error": None}
    connection.execute(update(deliveries).where(deliveries.c.id == delivery.id), values)


def mark_delivered(connection: Connection, delivery: Delivery, at: datetime) -> None:
    values = {"due_us": None, "delivered_us": to_us(at), "error": None, "progress": vars(delivery.progress)}
    connection.execute(update(deliveries).where(deliveries.c.id == delivery.id), values)


def mark_failed(connection: Connection, delivery: Delivery, error: str, retry_at: datetime | None) -> None:
    undelivered = (deliveries.c.id == delivery.id) & deliveries.c.delivered_us.is_(None)
    values = {"due_us": retry_at and to_us(retry_at), "error": error, "progress": vars(delivery.progress)}
    connection.execute(update(deliveries).where(undelivered), values)


def _delivery(row: Row[Any]) -> Delivery:
    cells = _fields(Delivery, row)
    return Delivery(progress=Progress(**cells.pop("progress")), **cells)


def _fields(record: type, row: Row[Any]) -> dict[str, Any]:
    """The row's cells that are fields of the dataclass. A column `x_us` holds the time `x_at`."""
    cells = row._asdict()
    for name in row._fields:
        if name.endswith("_us"):
            cells[f"{name.removesuffix('_us')}_at"] = None if cells[name] is None else from_us(cells[name])
    return {each.name: cells[each.name] for each in fields(record) if each.name in cells}
