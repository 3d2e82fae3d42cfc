"""Listing and acknowledging alerts, and trying out their destinations."""

from dataclasses import dataclass

from sqlalchemy import Connection

from quantab_platform.domain.codec import Document
from quantab_platform.domain.destination import Destination
from quantab_platform.domain.text import check_text
from quantab_platform.errors import NotFoundError
from quantab_platform.guardrails.look import BREACH
from quantab_platform.monitoring import breaches
from quantab_platform.monitoring.alerts import outbox, senders
from quantab_platform.monitoring.alerts.attempt import DeliveryError
from quantab_platform.monitoring.jobs.service import check_listing
from quantab_platform.store import definitions
from quantab_platform.store.database import Commit, Store
from quantab_platform.store.monitor import alerts
from quantab_platform.store.monitor.alerts import Alert, Progress

_LARGEST_ID = 2**63 - 1


@dataclass(frozen=True)
class Trial(Document):
    """The fate of a test message. `error` is None if it arrived."""

    destination: str
    error: str | None

    json_extras = ("delivered",)

    @property
    def delivered(self) -> bool:
        return self.error is None


class Alerts:
    """The service behind `platform.alerts`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, alert_id: int) -> Alert:
        with self._store.read() as connection:
            return _get(connection, alert_id)

    def acknowledge(self, alert_id: int, note: str | None = None) -> Alert:
        """Mark an alert as seen. That closes a breach; the other kinds close when their cause has gone."""
        check_text("note", note)
        with self._store.write() as commit:
            alert = _get(commit.connection, alert_id)
            if alert.state == "open":
                alerts.acknowledge(commit.connection, alert_id, commit.at, note)
                if alert.kind == BREACH:
                    _close_breach(commit, alert)
            return _get(commit.connection, alert_id)

    def test(self, destination: str | None = None) -> list[Trial]:
        """Send a test message to one destination, or to all, at once and without retries."""
        with self._store.read() as connection:
            targets = (
                definitions.destinations(connection)
                if destination is None
                else [definitions.destination(connection, destination)]
            )
        if not targets:
            raise NotFoundError(
                "There are no destinations. Define one under [destinations.NAME] in a file, "
                "and run `quantab apply FILE`."
            )
        return [self._try(target) for target in targets]

    def _try(self, destination: Destination) -> Trial:
        data = {"kind": "test", "title": "Test from quantab", "message": f"Alerts reach {destination.name}."}
        message_id, payload = outbox.new_message("alert.test", self._store.now(), data)
        try:
            senders.send(destination, message_id, payload, Progress(incident=message_id))
        except DeliveryError as error:
            return Trial(destination.name, str(error))
        return Trial(destination.name, None)

    def list(self, key: str | None = None, *, only_open: bool = False, limit: int = 100) -> list[Alert]:
        """The alerts: the open ones first, then the newest."""
        with self._store.read() as connection:
            check_listing(connection, key, limit)
            return alerts.find(connection, experiment=key, only_open=only_open, limit=limit)


def _close_breach(commit: Commit, alert: Alert) -> None:
    alerts.close(commit.connection, alert.id, commit.at)
    # An experiment that is over has no next tick to release the guardrail's state.
    if definitions.experiment(commit.connection, alert.experiment).state(commit.at) != "running":
        breaches.reconsider(commit, alert.experiment)


def _get(connection: Connection, alert_id: int) -> Alert:
    for alert in alerts.find(connection, alert_id=alert_id) if 0 < alert_id <= _LARGEST_ID else ():
        return alert
    raise NotFoundError(f"There is no alert {alert_id}. See `quantab alerts list`.")
