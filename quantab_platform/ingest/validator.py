"""The one validator: columns of cells in, batches for the store and rejected rows out."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from quantab_platform.domain.batch import Batch, Kind, Reject
from quantab_platform.domain.times import from_us, iso
from quantab_platform.ingest import fields

FIELDS: dict[Kind, tuple[str, ...]] = {
    "events": (
        "user_id",
        "anonymous_id",
        "metric",
        "value",
        "timestamp",
        "event_id",
        "experiment",
        "variant",
    ),
    "exposures": ("user_id", "anonymous_id", "experiment", "variant", "timestamp"),
}
_KEPT_CELL_LENGTH = 120

Column = list[Any]


@dataclass(frozen=True)
class Rows:
    """Unchecked rows, as a column for each field and listed dimension that they have.

    `broken` gives, by position, why a row could not even be split into cells.
    """

    source: str
    lines: Sequence[int]
    columns: Mapping[str, Column]
    broken: Mapping[int, str]


@dataclass(frozen=True)
class Checked:
    """What is ready to store. When the rows were events, `exposures` are those that they carried."""

    kind: Kind
    events: Batch | None
    exposures: Batch | None
    rejects: Sequence[Reject]


class RowChecker:
    """Applies rules to the columns of some rows, and remembers the first fault of each row."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.faults = dict(rows.broken)

    def column(self, field: str, rule: fields.Rule) -> Column:
        cells = self.rows.columns.get(field) or [None] * len(self.rows.lines)
        if rule.is_clean(cells):
            return cells
        read, values = rule.read, []
        for position, cell in enumerate(cells):
            try:
                values.append(read(cell))
            except fields.UnreadableError as error:
                self.faults.setdefault(position, f"{field} {error}")
                values.append(None)
        return values

    def optional(self, field: str, rule: fields.Rule) -> Column | None:
        return self.column(field, rule) if field in self.rows.columns else None

    def require(self, field: str, values: Column) -> Column:
        if not all(values):
            for position, value in enumerate(values):
                if value is None:
                    self.faults.setdefault(position, f"{field} is missing")
        return values

    def users(self) -> tuple[Column, Column | None, Column]:
        """User ids, anonymous ids, and whichever of the two keys each row."""
        anonymous = self.optional("anonymous_id", fields.ID)
        known = self.optional("user_id", fields.ID) or [None] * len(self.rows.lines)
        either = known if anonymous is None else [a or b for a, b in zip(known, anonymous, strict=True)]
        return known, anonymous, self.require("user_id", either)

    def sound(self) -> list[bool] | None:
        """Which rows have no fault so far; None when that is all of them."""
        if not self.faults:
            return None
        return [position not in self.faults for position in range(len(self.rows.lines))]

    def rejects(self, user_ids: Column, anonymous_ids: Column | None) -> list[Reject]:
        rows = self.rows
        return [
            Reject(
                rows.source,
                rows.lines[position],
                reason,
                "" if position in rows.broken else _content(rows.columns, position),
                user_ids[position],
                anonymous_ids[position] if anonymous_ids else None,
            )
            for position, reason in sorted(self.faults.items())
        ]


class Validator:
    """Checks the rows of one file or request, which may come in several parts.

    Equal rows that lie in different parts must be adjacent, as they are in a sorted file. `salt` sets the
    derived identities apart from those of every other source. `skew_us` is added to each time, after
    the identity has been derived from it: a retry is then a duplicate whatever its own skew.
    """

    def __init__(
        self, kind: Kind, *, now_us: int, dimensions: Collection[str], salt: str = "", skew_us: int = 0
    ) -> None:
        self._kind: Kind = kind
        self._time_rule = fields.time_rule(now_us, skew_us)
        self._skew_us = skew_us
        self._dimensions = dimensions
        self._salt = salt
        self._seen: dict[tuple[str, str, int, float], int] = {}

    def check(self, rows: Rows) -> Checked:
        reading = RowChecker(rows)
        user_ids, anonymous_ids, users = reading.users()
        shared = {
            "user_ids": user_ids,
            "anonymous_ids": anonymous_ids,
            "times_us": reading.column("timestamp", self._time_rule),
            "skews_us": [self._skew_us] * len(users) if self._skew_us else None,
        }
        # Exposures come first: a user whose event has no value has still seen the variant.
        exposures = self._exposures(reading, shared)
        events = self._events(reading, shared, users) if self._kind == "events" else None
        rejects = reading.rejects(user_ids, anonymous_ids) if reading.faults else []
        return Checked(self._kind, events, exposures, rejects)

    def _exposures(self, reading: RowChecker, shared: dict[str, Any]) -> Batch | None:
        columns = reading.rows.columns
        if self._kind == "events" and not ("experiment" in columns and "variant" in columns):
            return None
        names, variants = reading.column("experiment", fields.NAME), reading.column("variant", fields.NAME)
        if self._kind == "exposures":
            reading.require("experiment", names)
            reading.require("variant", variants)
        keep = reading.sound()
        if not (all(names) and all(variants)):
            keep = [all(row) for row in zip(names, variants, keep or names, strict=True)]
        kept = select({**shared, "names": names, "variants": variants}, keep)
        variants = kept.pop("variants")
        anonymous_ids = kept["anonymous_ids"] or [None] * len(variants)
        identities = [
            f"{time_us:x}:{len(variant)}:{variant}{anonymous_id or ''}"
            for time_us, variant, anonymous_id in zip(kept["times_us"], variants, anonymous_ids, strict=True)
        ]
        return _batch("exposures", kept, identities, {"variant": variants})

    def _events(self, reading: RowChecker, shared: dict[str, Any], users: Column) -> Batch | None:
        columns = {
            **shared,
            "users": users,
            "names": reading.require("metric", reading.column("metric", fields.NAME)),
            "values": reading.column("value", fields.VALUE),
            "event_ids": reading.optional("event_id", fields.EVENT_ID),
        }
        labels = {
            name: reading.column(name, fields.dimension_rule(name))
            for name in reading.rows.columns
            if name in self._dimensions
        }
        keep = reading.sound()
        kept = select(columns, keep)
        users, identities = kept.pop("users"), kept.pop("event_ids")
        if identities is None or not all(identities):
            contents = zip(kept["names"], users, kept["times_us"], kept["values"], strict=True)
            identities = self._identify(list(contents), identities or [None] * len(users))
        return _batch("events", kept, identities, select(labels, keep))

    def _identify(self, contents: list[tuple[str, str, int, float]], event_ids: Column) -> list[str]:
        """Give each row without an id its time, its value and its number among equal rows."""
        seen, salt, identities, last = self._seen, self._salt, [], None
        for content, event_id in zip(contents, event_ids, strict=True):
            if event_id is None:
                last = content
                number = seen[content] = seen.get(content, 0) + 1
                # Adding zero turns -0.0 into 0.0.
                event_id = f"~{content[2]:x}:{content[3] + 0.0!r}:{number}{salt}"
            identities.append(event_id)
        if last is not None:
            self._seen = {last: seen[last]}
        return identities


def select(columns: dict[str, Any], keep: list[bool] | None) -> dict[str, Any]:
    if keep is None:
        return columns
    return {name: cells and list(compress(cells, keep)) for name, cells in columns.items()}


def _batch(
    kind: Kind, columns: dict[str, Any], identities: list[str], labels: dict[str, Any]
) -> Batch | None:
    if not identities:
        return None
    if columns["skews_us"]:
        columns["times_us"] = list(map(sum, zip(columns["times_us"], columns["skews_us"], strict=True)))
    return Batch(kind=kind, identities=identities, labels=labels, **columns)


def _content(columns: Mapping[str, Column], position: int) -> str:
    """A rejected row as JSON. It holds only what an accepted row would have left in the store."""
    cells = {field: cells[position] for field, cells in columns.items() if cells[position] is not None}
    return json.dumps({field: _kept_cell(field, cell) for field, cell in cells.items()})


def _kept_cell(field: str, cell: object) -> object:
    if isinstance(cell, str):
        return (fields.without_query(cell) if field == "page" else cell)[:_KEPT_CELL_LENGTH]
    if not isinstance(cell, int | float) or not abs(cell) <= fields.MAX_VALUE:
        return fields.quoted(cell).strip("'")
    is_time = field == "timestamp" and fields.EARLIEST_US <= cell < fields.EPOCH_UNITS[-1][0]
    return iso(from_us(int(cell))) if is_time else cell
