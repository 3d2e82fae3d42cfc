"""The one validator: columns of cells in, batches for the store and rejected rows out."""

import dataclasses
import json
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, repeat
from typing import Any

from quantab_platform.domain.batch import DERIVED_MARK, Batch, Kind, Reject
from quantab_platform.domain.ids import R_NULL
from quantab_platform.domain.times import from_us, iso
from quantab_platform.ingest import fields, numberless
from quantab_platform.ingest.numberless import StreamUses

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
# Keeps visitor 42 apart from user 42. No id can hold it.
VISITOR_MARK = "\0"
_KEPT_CELL_LENGTH = 120

Column = list[Any]


@dataclass(frozen=True)
class Rows:
    """Unchecked rows, as a column for each field and listed dimension that they have.

    `broken` gives, by position, why a row could not even be split into cells. `bare` rows came with no
    place for a value, and with nothing else that could be one. A field's `representatives` are a few of its
    cells that are usual only if all are.
    """

    source: str
    lines: Sequence[int]
    columns: Mapping[str, Column]
    broken: Mapping[int, str]
    bare: Container[int] = ()
    representatives: Mapping[str, Column] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Checked:
    """What is ready to store. When the rows were events, `exposures` are those that they carried.

    The events of `presumed` metrics were taken to have no number, though no definition says so.
    """

    kind: Kind
    events: Batch | None
    exposures: Batch | None
    rejects: Sequence[Reject]
    presumed: Collection[str] = ()


class RowChecker:
    """Applies rules to the columns of some rows, and remembers the first fault of each row."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.faults = dict(rows.broken)
        self.presumed: set[str] = set()

    def column(self, field: str, rule: fields.Rule) -> Column:
        return self._usual(field, rule) or self._read(field, rule, self._cells(field))

    def values(self, metrics: Column, uses: StreamUses | None) -> Column:
        """The column of values. With `uses`, an event that has no number gets the one that stands for it."""
        if values := self._usual("value", fields.VALUE):
            return values
        cells = self._cells("value")
        blanks = (
            [at for at, cell in enumerate(cells) if fields.is_blank(cell) and metrics[at]] if uses else []
        )
        if uses and blanks:
            cells = list(cells)
            valued = {metric for at, metric in enumerate(metrics) if at not in self.rows.bare}
            for at in blanks:
                metric = metrics[at]
                if uses.is_counted(metric):
                    cells[at] = numberless.VALUE
                elif not uses.is_measured(metric):
                    if metric in valued:
                        self.faults.setdefault(at, numberless.undeclared(metric))
                    else:
                        cells[at] = numberless.VALUE
                        self.presumed.add(metric)
        return self._read("value", fields.VALUE, cells)

    def _usual(self, field: str, rule: fields.Rule) -> Column | None:
        cells, few = self._cells(field), self.rows.representatives.get(field)
        return cells if few and rule.read_usual(few) is few else rule.read_usual(cells)

    def _cells(self, field: str) -> Column:
        return self.rows.columns.get(field) or [None] * len(self.rows.lines)

    def _read(self, field: str, rule: fields.Rule, cells: Column) -> Column:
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
        """User ids, anonymous ids, and each row's owner: its user id, or else its marked anonymous id."""
        anonymous = self.optional("anonymous_id", fields.ID)
        known = owners = self.optional("user_id", fields.ID) or [None] * len(self.rows.lines)
        if anonymous is not None:
            if R_NULL in known or R_NULL in anonymous:
                known, anonymous = _unless_r_null(known, anonymous), _unless_r_null(anonymous, known)
            owners = [a or (b and b + VISITOR_MARK) for a, b in zip(known, anonymous, strict=True)]
        if not all(owners):
            for position in (position for position, owner in enumerate(owners) if owner is None):
                self.faults.setdefault(position, self._no_owner(position))
        return known, anonymous, owners

    def _no_owner(self, position: int) -> str:
        for field in ("user_id", "anonymous_id"):
            cell = self.rows.columns[field][position] if field in self.rows.columns else None
            if isinstance(cell, str) and cell.strip(fields.SPACES):
                return f"{field} {fields.quoted(cell)} stands for nobody, and the row has no other id"
        return "user_id is missing"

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
    Without `uses`, every event needs a value.
    """

    def __init__(
        self,
        kind: Kind,
        *,
        now_us: int,
        dimensions: Collection[str],
        uses: StreamUses | None = None,
        salt: str = "",
        skew_us: int = 0,
    ) -> None:
        self._kind: Kind = kind
        self._time_rule = fields.time_rule(now_us, skew_us)
        self._skew_us = skew_us
        self._dimensions = dimensions
        self._uses = uses
        self._salt = salt
        self._seen: dict[tuple[str, str, int, float], int] = {}

    def check(self, rows: Rows) -> Checked:
        checker = RowChecker(rows)
        user_ids, anonymous_ids, users = checker.users()
        shared = {
            "user_ids": user_ids,
            "anonymous_ids": anonymous_ids,
            "times_us": checker.column("timestamp", self._time_rule),
        }
        # Exposures come first: a user whose event has no value has still seen the variant.
        exposures = self._exposures(checker, shared)
        events = self._events(checker, shared, users) if self._kind == "events" else None
        rejects = checker.rejects(user_ids, anonymous_ids) if checker.faults else []
        return Checked(self._kind, events, exposures, rejects, checker.presumed)

    def _exposures(self, checker: RowChecker, shared: dict[str, Any]) -> Batch | None:
        columns = checker.rows.columns
        if self._kind == "events" and not ("experiment" in columns and "variant" in columns):
            return None
        names, variants = checker.column("experiment", fields.NAME), checker.column("variant", fields.VARIANT)
        if self._kind == "exposures":
            checker.require("experiment", names)
            checker.require("variant", variants)
        keep = checker.sound()
        if not (all(names) and all(variants)):
            keep = [all(row) for row in zip(names, variants, keep or names, strict=True)]
        rows = zip(shared["times_us"], variants, shared["anonymous_ids"] or repeat(None), strict=False)
        # A row without a time or a variant is not kept.
        identities = [f"{us or 0:x}:{len(name or '')}:{name}{device or ''}" for us, name, device in rows]
        labels = {"variant": variants}
        batch = Batch(kind="exposures", names=names, identities=identities, labels=labels, **shared)
        return self._corrected(batch.select(keep))

    def _events(self, checker: RowChecker, shared: dict[str, Any], users: Column) -> Batch | None:
        dimensions = [name for name in checker.rows.columns if name in self._dimensions]
        metrics = checker.require("metric", checker.column("metric", fields.NAME))
        batch = Batch(
            kind="events",
            names=metrics,
            values=checker.values(metrics, self._uses),
            identities=checker.optional("event_id", fields.EVENT_ID) or (),
            labels={name: checker.column(name, fields.dimension_rule(name)) for name in dimensions},
            **shared,
        ).select(keep := checker.sound())
        if not (batch.identities and all(batch.identities)):
            batch = replace(batch, identities=self._identify(batch, compress(users, keep) if keep else users))
        return self._corrected(batch)

    def _corrected(self, batch: Batch) -> Batch | None:
        """The batch with its times on our clock, or None if it is empty."""
        if skew_us := self._skew_us:
            batch = replace(
                batch, times_us=[us + skew_us for us in batch.times_us], skews_us=[skew_us] * len(batch)
            )
        return batch or None

    def _identify(self, batch: Batch, users: Iterable[str]) -> list[str]:
        """Give each row without an id its time, its value and its number among equal rows."""
        seen, salt, identities, last = self._seen, self._salt, [], None
        contents = zip(batch.names, users, batch.times_us, batch.values or (), strict=True)
        for content, event_id in zip(contents, batch.identities or repeat(None), strict=False):
            if event_id is None:
                _, _, time_us, value = last = content
                number = seen[content] = seen.get(content, 0) + 1
                # Adding zero turns -0.0 into 0.0.
                event_id = f"{DERIVED_MARK}{time_us:x}:{value + 0.0!r}:{number}{salt}"
            identities.append(event_id)
        if last is not None:
            self._seen = {last: seen[last]}
        return identities


def _unless_r_null(ids: Column, others: Column) -> Column:
    return [None if text == R_NULL and other else text for text, other in zip(ids, others, strict=True)]


def _content(columns: Mapping[str, Column], position: int) -> str:
    """A rejected row as JSON. It holds only what an accepted row would have left in the store."""
    cells = {field: cells[position] for field, cells in columns.items() if cells[position] is not None}
    return json.dumps({field: _kept_cell(field, cell) for field, cell in cells.items()})


def _kept_cell(field: str, cell: object) -> object:
    if isinstance(cell, str):
        return (fields.without_query(cell) if field == "page" else cell)[:_KEPT_CELL_LENGTH]
    if not isinstance(cell, int | float) or not abs(cell) <= fields.MAX_VALUE:
        return fields.quoted(cell).strip("'")
    is_time = field == "timestamp" and fields.EARLIEST_US <= cell < fields.LARGEST_US
    return iso(from_us(int(cell))) if is_time else cell
