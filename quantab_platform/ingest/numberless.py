"""Events that have no number, such as sign-ups. Each is stored as 1, unless it may have lost its value."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from sqlalchemy import Connection, select

from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import REQUEST_FAILED, REQUEST_TIME
from quantab_platform.domain.text import shell_word
from quantab_platform.ingest.fields import is_blank
from quantab_platform.store import definitions
from quantab_platform.store.events import streams
from quantab_platform.store.tables import RECORDS

VALUE = 1.0
NO_VALUE = "value is missing"
PAGE_METRICS = ("page_load", "lcp", "inp", "cls", "fcp", "ttfb")

_ALWAYS_MEASURED = frozenset({*PAGE_METRICS, "fid", REQUEST_TIME, REQUEST_FAILED})
_NUMBER_OR_BOOLEAN = re.compile(r"\s*([-+$€£]?\.?\d|(true|false|t|f|yes|no)\s*$)", re.IGNORECASE)
_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class StreamUses:
    """What the definitions do with the events of each name.

    They ask for a stream that a metric is named after or derives from. They need the numbers of a
    `measured` one, and only count the events of a `counted` one. Of any other, nobody has said.
    """

    asked: frozenset[str] = frozenset()
    measured: frozenset[str] = frozenset()
    counted: frozenset[str] = frozenset()

    @classmethod
    def read(cls, connection: Connection, experiments: Iterable[Experiment]) -> "StreamUses":
        measures = [each for one in experiments for each in one.all_measures]
        metrics = definitions.metrics_with(connection, (each.metric for each in measures))
        counts = {name for name, metric in metrics.items() if metric.per_user in ("any", "count")}
        measured = {
            metric.stream
            for name, metric in metrics.items()
            if name not in counts
            and (metric.per_user or metric.unit or metric.cap is not None or metric.step)
        }
        of_values = [each for each in measures if each.metric not in counts]
        measured |= {metrics[each.metric].stream for each in of_values if each.statistic.kind != "mean"}
        # A mean may be of 0s and 1s, or may be a first try at measuring conversion.
        averaged = {metrics[each.metric].stream for each in of_values}
        counted = {metrics[name].stream for name in counts} - averaged
        asked = frozenset(metric.stream for metric in metrics.values())
        return cls(asked, frozenset(measured), frozenset(counted))

    def is_measured(self, name: str) -> bool:
        return name in self.measured or name.lower() in _ALWAYS_MEASURED

    def is_counted(self, name: str) -> bool:
        return name in self.counted and not self.is_measured(name)


def may_hold_value(cells: Collection[object]) -> bool:
    """Whether the first cells of an unused column leave it open that it is the value, under another name."""
    return all(map(is_blank, cells)) or any(
        isinstance(cell, dict | list) or _NUMBER_OR_BOOLEAN.match(str(cell)) for cell in cells
    )


def has_numbers(connection: Connection, name: str) -> bool:
    """Whether a sample of the events stored under this name shows that they are measurements."""
    if (stream := streams.find(connection, "events", name)) is None:
        return False
    events = RECORDS["events"].c
    sample = select(events.value).where(events.stream_id == stream.id).order_by(events.owner_key)
    return any(value != VALUE for value in connection.scalars(sample.limit(_SAMPLE_ROWS)))


def advice(name: str) -> str:
    command = f"quantab metric add NAME --from {shell_word(name)} --per-user any"
    return f"if these events have no number, first run `{command}`"


def undeclared(name: str) -> str:
    """The reason to reject a row that may or may not lack a measurement."""
    return f"{NO_VALUE}; {advice(name)}"
