"""What every reader gives, and the parts that they share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, time
from itertools import islice
from typing import Any, NamedTuple

from quantab_platform.ingest import fields
from quantab_platform.ingest.fields import NOT_TEXT
from quantab_platform.ingest.files.layout import Header, Role, Wanted
from quantab_platform.ingest.files.workspace import Chunk, Workspace

# How far down a header may lie, under titles and notes.
HEADER_ROWS = 50
# How many rows are looked at to tell what a column holds.
TOP_ROWS = 200
_SPOOLED_ROWS = 5_000

# A line number, and the row's cells or why it has none.
NumberedRow = tuple[int, Any]


@dataclass(frozen=True)
class FileTable:
    """A file's header, and the means to load its rows.

    `load(positions)` makes the table `loaded`, and on it the view `raw`. That has `position`, `line`, `fault`
    and the text of the header's n-th column as `c<n>`. A `numeric` table stored its values as numbers.
    """

    header: Header
    load: Callable[[Sequence[int]], None]
    numeric: bool = False
    delimiter: str | None = None
    encoding: str | None = None


class HeaderRow(NamedTuple):
    """A row that may be the header, with how many of its names are known and how many are not empty."""

    line: int
    names: Sequence[str]
    known: int = 0
    filled: int = 0

    @property
    def rank(self) -> tuple[int, int]:
        return self.known, self.filled


def find_header(top: Iterable[NumberedRow], wanted: Wanted) -> HeaderRow:
    """The row with the most known names; failing that, the fullest row."""
    rows = [HeaderRow(line, row, wanted.score(row), sum(map(bool, row))) for line, row in top]
    best = max(rows, key=lambda row: row.rank, default=HeaderRow(0, []))
    # A header need not be the fullest of the rows that have its names.
    return next((row._replace(filled=best.filled) for row in rows if row.known == best.known > 1), best)


def as_text(cells: list[Any], role: Role) -> list[Any]:
    """Typed cells as the text that a CSV file would hold."""
    if set(map(type, cells)) <= {str, type(None)}:
        return cells
    return [_cell_text(cell, role) for cell in cells]


def _cell_text(cell: object, role: Role) -> str | None:
    if role == "value" and isinstance(cell, float):
        # With a fourth decimal, the number 1.234 cannot be taken for text with a thousands separator.
        text = repr(cell)
        return text + "0" if text[-4:-3] == "." and "e" not in text else text
    if isinstance(cell, date | time):
        return cell.isoformat()
    try:
        return fields.id_text(cell) if role == "id" else fields.label_text(cell)
    except fields.UnreadableError:
        return NOT_TEXT if role == "id" or not isinstance(cell, float) else f"{cell:.0f}"


def load_records(
    space: Workspace, records: Iterable[NumberedRow], positions: Sequence[int], header: Header, wanted: Wanted
) -> None:
    """Fill `raw` from rows that are lists at least as long as the header."""

    def cells(rows: list[Any]) -> Chunk:
        return {f"c{at}": as_text(header.cells(rows, at), wanted.role(header.names[at])) for at in positions}

    spool_raw(space, records, cells, [None] * header.width, positions)


def spool_raw(
    space: Workspace,
    records: Iterable[NumberedRow],
    cells: Callable[[list[Any]], Chunk],
    blank: object,
    positions: Sequence[int] = (),
) -> None:
    """Fill `raw` from rows of any shape. `cells` turns some into columns; `blank` stands in for a fault."""

    def chunks(remaining: Iterator[NumberedRow]) -> Iterator[Chunk]:
        while group := list(islice(remaining, _SPOOLED_ROWS)):
            yield {
                "line": [line for line, _ in group],
                "fault": [row if isinstance(row, str) else None for _, row in group],
                **cells([blank if isinstance(row, str) else row for _, row in group]),
            }

    types = {"line": "BIGINT", "fault": "VARCHAR"} | {f"c{at}": "VARCHAR" for at in positions}
    space.spool("loaded", chunks(iter(records)), types)
    space.run("CREATE VIEW raw AS SELECT rowid AS position, * FROM loaded")


def number_rows(space: Workspace, first_line: int) -> None:
    """Make `raw` from the table `loaded`, which has no faults and a row for each line."""
    space.run(
        f"CREATE VIEW raw AS SELECT rowid AS position, rowid + {first_line} AS line, "
        "NULL::VARCHAR AS fault, * FROM loaded"
    )
