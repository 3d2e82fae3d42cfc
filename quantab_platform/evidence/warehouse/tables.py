"""A source's two tables under our own names for their columns, checked against what the warehouse has."""

from collections.abc import Mapping
from datetime import UTC, datetime

import sqlalchemy as sa

from quantab_platform.domain.ids import NOBODY, NULL_WORDS
from quantab_platform.domain.source import EventTable, ExposureTable
from quantab_platform.domain.text import printable, suggestion
from quantab_platform.domain.times import from_us, to_us
from quantab_platform.errors import InputError, UnsupportedError
from quantab_platform.evidence.protocol import NOT_SET
from quantab_platform.evidence.warehouse.connection import Warehouse
from quantab_platform.evidence.warehouse.dialects import ColumnKind, Expression, Microseconds, text_before

_LISTED_COLUMNS = 30
# Stands for an open end, which no engine could hold as a timestamp.
_LAST_US = to_us(datetime(9000, 1, 1, tzinfo=UTC))


class SourceTable:
    """One of a source's tables, under our names for its columns.

    `role` is the table's section in the source's config: events or exposures.
    """

    def __init__(self, warehouse: Warehouse, role: str, config: EventTable | ExposureTable) -> None:
        self._source, self._role, self._config = warehouse.source.name, role, config
        self.table, self._kinds = warehouse.table(config.table)
        self._time = self._typed("timestamp", ("naive time", "zoned time"), "a timestamp")

    def has(self, field: str) -> bool:
        return getattr(self._config, field) is not None

    def kind(self, field: str) -> ColumnKind:
        return self._kinds[self._field(field).name]

    def text(self, field: str) -> Expression:
        return self._as_text(self._field(field))

    def key(self, field: str, *, as_text: bool = True) -> Expression:
        """An id, which is null where it is empty or stands for nobody."""
        if not as_text:
            return self._field(field)
        text, blanks = self.text(field), NULL_WORDS if field == "event_id" else NOBODY
        return sa.case((text.not_in(["", *sorted(blanks)]), text))

    def number(self, field: str) -> Expression:
        return sa.cast(self._typed(field, ("number",), "a number"), sa.Double())

    def dimension(self, name: str, columns: Mapping[str, str]) -> Expression:
        known = {dimension.lower(): column for dimension, column in columns.items()}
        if name not in known:
            raise UnsupportedError(
                f"The source {self._source!r} has no dimension {name!r}.{suggestion(name, known)} Name its "
                "column under `dimensions` in the source's events, then run `quantab apply` again."
            )
        text = self._as_text(self._column(known[name], f"dimensions.{name}"))
        # As on ingest: a query string may hold an email address, and segments are stored with their names.
        if name == "page":
            text = text_before(text_before(text, "?"), "#")
        return sa.func.coalesce(text, NOT_SET)

    @property
    def time_us(self) -> Expression:
        return Microseconds(self._time)

    def during(self, start_us: int, end_us: int) -> Expression:
        """Compares the bare column with its own type, so that indexes and partitions can be used."""
        return sa.and_(self._time >= self._moment(start_us), self._time < self._moment(end_us))

    def outside(self, start_us: int, end_us: int) -> Expression:
        """The rows that `during` leaves out, with those that have no time."""
        return sa.or_(
            self._time.is_(None), self._time < self._moment(start_us), self._time >= self._moment(end_us)
        )

    def _moment(self, time_us: int) -> datetime:
        moment = from_us(min(max(time_us, 0), _LAST_US))
        return moment if self._kinds[self._time.name] == "zoned time" else moment.replace(tzinfo=None)

    def _as_text(self, column: sa.ColumnClause[object]) -> Expression:
        return column if self._kinds[column.name] == "text" else sa.cast(column, sa.String())

    def _typed(self, field: str, kinds: tuple[ColumnKind, ...], wanted: str) -> sa.ColumnClause[object]:
        column = self._field(field)
        if self._kinds[column.name] not in kinds:
            raise InputError(
                f"The column {column.name!r} of {self._config.table!r} in the source {self._source!r} is not "
                f"{wanted}. Set `{field}` to a column that is, or name a view that converts it."
            )
        return column

    def _field(self, field: str) -> sa.ColumnClause[object]:
        if not self.has(field):
            raise InputError(
                f"The experiment randomizes {field}, but the source {self._source!r} names no such column "
                f'in its {self._role}. Add `{field} = "COLUMN"` there, then run `quantab apply` again.'
            )
        return self._column(getattr(self._config, field), field)

    def _column(self, name: str, setting: str) -> sa.ColumnClause[object]:
        # Both engines fold the case of a name that was declared without quotes.
        for spelling in (name, name.lower()):
            if spelling in self._kinds:
                return self.table.c[spelling]
        listed = ", ".join(map(printable, list(self._kinds)[:_LISTED_COLUMNS]))
        raise InputError(
            f"The table {self._config.table!r} in the source {self._source!r} has no column {name!r}."
            f"{suggestion(name, self._kinds)} Set `{setting}` in its {self._role} to one of: {listed}."
        )
