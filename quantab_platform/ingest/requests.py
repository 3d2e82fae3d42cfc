"""Rows as a request brings them: a list of JSON objects. Nothing here loads NumPy or DuckDB."""

import secrets
from collections.abc import Collection, Sequence
from typing import Any

from quantab_platform.domain.batch import Kind
from quantab_platform.ingest.fields import EARLIEST_US, EVENT_ID, SPACES, UnreadableError, standard_time_us
from quantab_platform.ingest.metric_names import AMONG_MEASUREMENTS, KnownMetrics
from quantab_platform.ingest.numberless import StreamUses, may_hold_value
from quantab_platform.ingest.validator import FIELDS, Checked, Rows, Validator

# Below this, a difference between the clocks is mostly time in transit, and correcting it reorders events.
LARGE_SKEW_US = 60_000_000


def clock_skew_us(sent_at: object, received_us: int) -> int:
    """What to add to a client's times, given the time at which it says that it sent them."""
    sent_us = standard_time_us(sent_at)
    if sent_us is None or not EARLIEST_US <= sent_us < 2 * received_us:
        return 0
    return received_us - sent_us if abs(received_us - sent_us) >= LARGE_SKEW_US else 0


def parse_rows(
    kind: Kind,
    rows: Sequence[object],
    *,
    source: str,
    received_us: int,
    skew_us: int = 0,
    dimensions: Collection[str],
    uses: StreamUses | None = None,
    metrics: KnownMetrics | None = None,
) -> tuple[Checked, list[str]]:
    """Check any JSON values as rows, and name the keys that were ignored. A reject's line is its index."""
    if not rows:
        return Checked(kind, None, None, ()), []
    objects: Sequence[Any] = rows
    broken = {}
    if set(map(type, rows)) != {dict}:
        objects = [row if isinstance(row, dict) else {} for row in rows]
        broken = {
            line: str(row) if isinstance(row, UnreadableError) else "the row is not an object"
            for line, row in enumerate(rows)
            if row is not objects[line]
        }
    fields, every_key = FIELDS[kind], dict[Any, Any]()
    for row in objects:
        every_key |= row
    columns, ignored = {}, []
    for key in every_key:
        if key in fields or (kind == "events" and key in dimensions):
            columns[key] = [row.get(key) for row in objects]
        else:
            ignored.append(str(key))

    if kind == "events" and "metric" in columns:
        _as_known(columns, metrics or KnownMetrics())
    times = columns.get("timestamp") or [None] * len(objects)
    if None in times:
        # On the client's clock, like the others, so that the correction brings it back to now.
        columns["timestamp"] = [received_us - skew_us if time is None else time for time in times]
        if kind == "events":
            # The time of arrival says nothing about identity: two requests may share it.
            ids = columns.get("event_id") or [None] * len(objects)
            columns["event_id"] = [
                secrets.token_hex(12) if time is None and _is_no_id(event_id) else event_id
                for time, event_id in zip(times, ids, strict=True)
            ]
    bare = {
        line
        for line, row in enumerate(objects if kind == "events" else ())
        if "value" not in row and not any(may_hold_value([row[key]]) for key in row if key not in columns)
    }
    validator = Validator(kind, now_us=received_us, skew_us=skew_us, dimensions=dimensions, uses=uses)
    return validator.check(Rows(source, range(len(objects)), columns, broken, bare)), ignored


def _as_known(columns: dict[str, list[Any]], metrics: KnownMetrics) -> None:
    """Spell each metric as the store does, and mark the booleans that stand where a measurement should."""
    names = columns["metric"]
    distinct = {name for name in names if type(name) is str}
    spelt = {name: metrics.spelt(name.strip(SPACES)) for name in distinct}
    names = columns["metric"] = [spelt[name] if type(name) is str else name for name in names]
    values = columns.get("value", [])
    for at, cell in enumerate(values):
        if type(cell) in (bool, str) and (word := str(cell).strip(SPACES).lower()) in ("true", "false"):
            values[at] = word + AMONG_MEASUREMENTS if metrics.is_measurement(str(names[at])) else cell


def _is_no_id(cell: object) -> bool:
    try:
        return EVENT_ID.read(cell) is None
    except UnreadableError:
        return False
