"""What a store holds, in a form that tests can compare."""

from dataclasses import dataclass
from datetime import UTC, datetime

from quantab_platform.store.events import streams
from quantab_platform.store.upkeep import transfer

NOW = datetime(2026, 12, 31, tzinfo=UTC)


@dataclass
class Loaded:
    report: object
    events: list
    exposures: list
    rejects: list

    @property
    def faults(self):
        return {reject.line: reject.reason for reject in self.rejects}

    def column(self, name):
        return [event.get(name) for event in self.events]


def stored(platform, kind="events"):
    with platform.store.read() as connection:
        rows = [
            {name: cell for name, cell in row.items() if cell is not None}
            for stream in streams.listing(connection, kind)
            for page in transfer.file_rows(connection, stream)
            for row in page
        ]
    return sorted(
        rows, key=lambda row: [str(row.get(name)) for name in ("user_id", "metric", "timestamp", "event_id")]
    )
