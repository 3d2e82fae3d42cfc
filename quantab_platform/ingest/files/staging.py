"""From a file to typed rows in DuckDB, and from there to the validator in chunks."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantab_platform.domain.ids import NULL_WORDS
from quantab_platform.errors import InputError
from quantab_platform.ingest.fields import MAX_AHEAD_US, SPACES
from quantab_platform.ingest.files import spellings
from quantab_platform.ingest.files.input_file import InputFile, display_name, open_input, require_file
from quantab_platform.ingest.files.layout import Layout, Wanted, plain
from quantab_platform.ingest.files.readers import delimited, documents, frames, typed, workbook
from quantab_platform.ingest.files.readers.table import FileTable
from quantab_platform.ingest.files.units import Stated, is_unit
from quantab_platform.ingest.files.workspace import Workspace, as_list, literal
from quantab_platform.ingest.metric_names import UNAWAITED_NAVIGATIONS
from quantab_platform.ingest.validator import FIELDS, Rows

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ARCHIVES = {b"BZh91AY": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_START_LENGTH = 10_000
_LISTED_NAMES = 10_000
_TYPED = {"value": "number", "timestamp": "time_us"}

# A path, or a pandas, Polars or Arrow table. Their types cannot be named without their libraries.
Input = Any


def name_of(given: Input) -> str:
    """What messages call an input. It fails unless that is a table, or a file that exists."""
    if frames.is_frame(given):
        return frames.NAME
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            f"Give a file's path, or a pandas, Polars or Arrow table; got {type(given).__name__}."
        )
    path = os.fspath(given)
    require_file(path)
    return display_name(path)


@dataclass(frozen=True)
class OpenFile:
    """A file, or a table in memory, whose header has been read. `respelt` has the metrics' new names."""

    space: Workspace
    source: InputFile | frames.Frame
    table: FileTable
    wanted: Wanted
    respelt: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def open(cls, space: Workspace, given: Input, wanted: Wanted) -> "OpenFile":
        if frames.is_frame(given):
            return cls(space, frames.Frame(space, wanted), frames.read(space, given, wanted), wanted)
        source = open_input(given, space.folder)
        return cls(space, source, _read_table(space, source, wanted), wanted)

    def is_empty_list(self) -> bool:
        return self.table.header.merges and not self.space.size("loaded")

    def notes(self) -> list[str]:
        if self.table.encoding != "cp1252" or self.wanted.options.encoding:
            return []
        return ["The text was read as Windows-1252. If names look wrong, give --encoding."]

    def load(self, layout: Layout) -> Layout:
        """Make the table `cells`: `raw`'s bookkeeping, and trimmed text under the name of each field.

        The layout that it gives has any column that only the whole file shows to name metrics or experiments.
        """
        layout = self._load_raw(layout)
        self._require_paths(layout)
        columns = {field: literal(text) for field, text in layout.constants.items()}
        columns |= {field: _cell(positions) for field, positions in layout.fields.items()}
        if layout.time_of_day:
            columns["timestamp"] = f"concat_ws(' ', {columns['timestamp']}, {_cell(layout.time_of_day)})"
        if layout.zone:
            columns["timestamp"] = spellings.in_zone(columns["timestamp"], layout.zone)
        if "event_id" in columns:
            # The rules would do this too, but the sort comes first.
            columns["event_id"] = _unless_null_word(columns["event_id"])
        if layout.row_per_user:
            # The digest keeps the users of different files apart. An event's revisions are one user's.
            row = f"coalesce({columns.get('event_id', 'NULL')}, position::VARCHAR)"
            columns["user_id"] = f"'row-{self.source.digest[:12]}-' || {row}"
        shared = "position, line, fault" + "".join(
            f", {sql} AS {column(field)}" for field, sql in columns.items()
        )
        if layout.unit_column:
            shared += f", {_cell(layout.unit_column)} AS unit"
        if layout.navigation:
            kinds = ", ".join(map(literal, UNAWAITED_NAVIGATIONS))
            shared += f", {_cell(layout.navigation)} IN ({kinds}) AS unawaited"
        rows = _unpivoted(shared, layout) if layout.metrics else f"SELECT {shared} FROM raw"
        if "timestamp" in layout:
            rows = spellings.with_standard_times(rows)
        self.space.run(f"CREATE TABLE cells AS {rows}")
        self.space.run("DROP TABLE loaded")
        if layout.has_units_row:
            self.space.run("DELETE FROM cells WHERE position = 0 AND fault IS NULL")
        if "metric" in layout.fields:
            self._respell()
        if "value" in layout:
            spellings.read_booleans(self.space, "metric" in layout, self.wanted.known)
        return self._drop_unawaited(layout) if layout.navigation and "value" in layout else layout

    def _drop_unawaited(self, layout: Layout) -> Layout:
        """Leave out the TTFBs that nobody waited for, as the browser script and the collector do."""
        names = self.table.header.names
        metric = "metric" if "metric" in layout else literal(plain(names[layout.fields["value"][0]]))
        (dropped,) = self.space.row(
            f"DELETE FROM cells WHERE unawaited AND lower({metric}) = 'ttfb' AND value IS NOT NULL"
        )
        note = f"TTFBs left out, of restores, prerenders and soft navigations: {dropped:,}."
        return dataclasses.replace(layout, notes=[*layout.notes, note]) if dropped else layout

    def _load_raw(self, layout: Layout) -> Layout:
        header = self.table.header
        suspects = header.open_suspects(layout)
        self.table.load([*layout.used, *dict.fromkeys(at for _, at in suspects)])
        for field, at in suspects:
            if field in layout.fields or at in layout.used:
                continue
            counts = self.space.rows(
                f"SELECT trim(c{at}), count(*) FROM raw WHERE trim(c{at}) <> '' "
                f"GROUP BY ALL ORDER BY 2 DESC, 1 LIMIT {_LISTED_NAMES}"
            )
            if self.wanted.names_rows(field, header.names[at], dict(counts)):
                layout = header.with_column(layout, field, at)
        return layout

    def _respell(self) -> None:
        for name in self.names("metric"):
            if (spelt := self.wanted.spelt(name)) != name:
                self.respelt[name] = spelt
                self.space.run(f"UPDATE cells SET metric = {literal(spelt)} WHERE metric = {literal(name)}")

    def _require_paths(self, layout: Layout) -> None:
        """Whether a nested cell exists is known only once every row has been read."""
        header = self.table.header
        for field, (at, *_) in layout.fields.items():
            if at in header.paths and not self.space.rows(f"FROM raw WHERE c{at} IS NOT NULL LIMIT 1"):
                raise header.lacks(field, header.names[at])

    def names(self, field: str) -> list[str]:
        """What `cells` has for a field such as the metric, the commonest first."""
        query = f"SELECT {field} FROM cells WHERE {field} IS NOT NULL GROUP BY ALL ORDER BY count(*) DESC, 1"
        return [name for (name,) in self.space.rows(f"{query} LIMIT {_LISTED_NAMES}")]

    def units(self, layout: Layout) -> list[Stated]:
        """The units that the file states for the values in `cells`, the commonest first."""
        if "value" not in layout or not (layout.units or layout.unit_column):
            return []
        metric = "metric" if "metric" in layout else "'value'"
        cell = "coalesce(unit, '')" if layout.unit_column else "''"
        pairs = self.space.rows(
            f"SELECT {metric}, {cell} FROM cells WHERE value IS NOT NULL AND {metric} IS NOT NULL "
            "GROUP BY 1, 2 ORDER BY count(*) DESC, 1, 2"
        )
        return [
            Stated(name, unit, f"{metric} = {literal(name)} AND {cell} = {literal(text)}")
            for name, text in pairs
            if (unit := text if is_unit(text) else layout.units.get(name) or layout.units.get(None))
        ]

    def typed(self, fields: Collection[str], scale: str | None = None) -> str:
        """A query for the fields of `cells`. Where a value or a time could be read, its text is dropped."""
        options, rows = self.wanted.options, "SELECT * FROM cells"
        if "timestamp" in fields:
            rows = spellings.with_times(self.space, self.source.name, options.date_order)
        if "value" in fields:
            number = spellings.number_sql(self.space, self.table, options.decimal)
            if scale:
                # Fifteen digits make 0.0041 s the 4.1 ms that a file in ms would have, and so the same event.
                number = f"coalesce(printf('%.15g', {number} * {scale})::DOUBLE, {number})"
            rows = f"SELECT *, {number} AS number FROM ({rows})"
        selected = [
            f"{_TYPED[field]}, CASE WHEN {_TYPED[field]} IS NULL THEN {field} END AS {field}"
            if field in _TYPED
            else column(field)
            for field in fields
        ]
        return f"SELECT position, line, fault, {', '.join(selected)} FROM ({rows})"

    def stage(self, fields: Collection[str], *order: str, scale: str | None = None) -> "Staged":
        """Type the rows, and sort them by any `order` and then by position. What all share is kept out."""
        shared = self._shared([name for name in ("metric", "experiment") if name in fields])
        typed = self.typed(fields, scale)
        # The text of a value or a time that could not be read is rare, and slows a sort even when absent.
        for name in _TYPED.keys() & fields if order else ():
            if not self.space.rows(f"SELECT 1 FROM ({typed}) WHERE {name} IS NOT NULL LIMIT 1"):
                shared[name] = None
        columns, size = f"* EXCLUDE ({', '.join(('position', *shared))})", self.space.size("cells")
        if order:
            self.space.sort("staged", columns, typed, size, [key for key in order if key not in shared])
            return Staged(self.space, self.source.name, size, shared, typed)
        self.space.run(f"CREATE TABLE staged AS SELECT {columns} FROM ({typed}); DROP TABLE cells")
        return Staged(self.space, self.source.name, size, shared, "FROM staged")

    def _shared(self, names: list[str]) -> dict[str, str | None]:
        query = "SELECT DISTINCT {} FROM cells LIMIT 2"
        found = {name: self.space.rows(query.format(name)) for name in ("fault", *names)}
        return {name: cell for name, rows in found.items() if len(rows) == 1 for (cell,) in rows}


@dataclass(frozen=True)
class Staged:
    """Rows that are ready for the rules. Each also has the `shared` cells.

    `unsorted` is a query for them all, which does not wait for a sort that is still under way.
    """

    space: Workspace
    source: str
    size: int
    shared: Mapping[str, str | None]
    unsorted: str

    def span(self, now_us: int) -> tuple[int | None, int | None]:
        """The earliest and the latest of the times that the rules will accept."""
        usable = f"time_us <= {now_us + MAX_AHEAD_US}"
        first_us, last_us = self.space.row(
            f"SELECT min(time_us), max(time_us) FROM ({self.unsorted}) WHERE {usable}"
        )
        return first_us, last_us

    def distinct(self, fields: Sequence[str]) -> tuple[Iterator[Rows], NDArray[np.int64]]:
        """Each combination of these fields' cells once, and for each row the number of its own."""
        space, names = self.space, list(map(column, fields))
        space.run(f"CREATE OR REPLACE TABLE kinds AS SELECT DISTINCT {', '.join(names)} FROM staged")
        same = " AND ".join(f"staged.{name} IS NOT DISTINCT FROM kinds.{name}" for name in names)
        found = space.arrays(
            f"SELECT staged.rowid AS place, kinds.rowid AS kind FROM staged JOIN kinds ON {same}"
        )
        numbers = np.empty(self.size, np.int64)
        numbers[found["place"]] = found["kind"]
        chunks = (list(map(as_list, chunk.values())) for chunk in space.chunks("kinds"))
        parts = (
            Rows(self.source, range(len(cells[0])), dict(zip(fields, cells, strict=True)), {})
            for cells in chunks
        )
        return parts, numbers

    def values(self) -> NDArray[np.float64]:
        """Each row's value, or NaN if that is no number or the row is broken."""
        fault = "fault" if "fault" not in self.shared else "'all'" if self.shared["fault"] else "NULL"
        query = f"SELECT coalesce(CASE WHEN {fault} IS NULL THEN number END, 'nan') AS value FROM staged"
        return np.array(self.space.arrays(query)["value"], np.float64)

    def rows(self, only: NDArray[np.bool_] | None = None) -> Iterator[Rows]:
        for chunk in self.space.chunks("staged", only):
            # Only rejects need their lines as Python's integers, which a view makes on demand.
            lines = chunk.pop("line").data
            typed = {field: chunk.pop(read) for field, read in _TYPED.items() if read in chunk}
            columns = {name: as_list(array) for name, array in chunk.items()}
            # The rules need to see each text once, and only the extremes of numbers.
            few = {name: list(dict.fromkeys(columns[name])) for name in columns.keys() - {"event_id"}}
            for name, cell in self.shared.items():
                columns[name], few[name] = [cell] * len(lines), [cell]
            for field, array in typed.items():
                texts, columns[field] = columns[field], as_list(array)
                if np.ma.is_masked(array):
                    columns[field] = [text or read for text, read in zip(texts, columns[field], strict=True)]
                    del few[field]
                else:
                    few[field] = [array.min().item(), array.max().item()]
            faults = columns.pop("fault")
            broken = {at: fault for at, fault in enumerate(faults) if fault} if any(few.pop("fault")) else {}
            yield Rows(self.source, lines, _by_field(columns), broken, representatives=_by_field(few))


def _read_table(space: Workspace, source: InputFile, wanted: Wanted) -> FileTable:
    """Choose a reader by what the file holds, whatever it is called."""
    if source.head.startswith(b"PAR1"):
        return typed.read_parquet(space, source, wanted)
    if source.head.startswith(_WORKBOOKS):
        return workbook.read(space, source, wanted)
    for magic, tool in _ARCHIVES.items():
        if source.head.startswith(magic):
            raise InputError(
                f"{source.name} is packed with {tool}. Pipe it in: {tool} -dc FILE | quantab ... -"
            )
    encoding = wanted.options.encoding or source.encoding()
    with source.text(encoding) as stream:
        start = stream.read(_START_LENGTH)
    if documents.is_json(source, start):
        return documents.read(space, source, wanted, encoding, start)
    return delimited.read(space, source, wanted, encoding)


def column(field: str) -> str:
    """A field's name in SQL. Dimensions get a prefix, since users choose their names."""
    return field if field in FIELDS["events"] else f"_{field}"


def _by_field(columns: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    return {name.removeprefix("_"): cells for name, cells in columns.items()}


def _cell(positions: Sequence[int]) -> str:
    def trimmed(name: str) -> str:
        # `trim` is slow, and few cells need it. 160 is the no-break space, and \N a database's NULL.
        starts = f"{name} < '!' OR ({name} >= chr(160) AND {name} < chr(161))"
        return (
            f"CASE WHEN {starts} OR {name}[-1] IN ({', '.join(map(literal, SPACES))}) "
            f"THEN nullif(trim({name}, {literal(SPACES)}), '') WHEN {name} <> '\\N' THEN {name} END"
        )

    return f"coalesce({', '.join(trimmed(f'c{at}') for at in positions)})"


def _unless_null_word(cell: str) -> str:
    return f"CASE WHEN {cell} NOT IN ({', '.join(map(literal, sorted(NULL_WORDS)))}) THEN {cell} END"


def _unpivoted(shared: str, layout: Layout) -> str:
    """A row for each value in a wide file. A row without any stays, once, since it may carry an exposure."""
    values = {metric: _unless_null_word(_cell(positions)) for metric, positions in layout.metrics.items()}
    parts = [
        f"SELECT {shared}, {literal(metric)} AS metric, {value} AS value FROM raw WHERE {value} IS NOT NULL"
        for metric, value in values.items()
    ]
    valueless = f"coalesce({', '.join(values.values())}) IS NULL"
    parts.append(f"SELECT {shared}, {literal(next(iter(values)))}, NULL FROM raw WHERE {valueless}")
    return " UNION ALL ".join(parts)
