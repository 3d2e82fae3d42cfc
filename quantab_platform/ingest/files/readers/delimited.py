"""CSV and its kin.

DuckDB reads a regular file, in which each line is one full row. It cannot say which line a row came from in
any other, so those go through Python's `csv`, which also confines a fault to its own line.
"""

import codecs
import csv
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import duckdb

from quantab_platform.ingest.fields import SPACES
from quantab_platform.ingest.files.input_file import InputFile
from quantab_platform.ingest.files.layout import Header, Wanted
from quantab_platform.ingest.files.readers.table import (
    HEADER_ROWS,
    FileTable,
    HeaderRow,
    NumberedRow,
    find_header,
    load_records,
    number_rows,
)
from quantab_platform.ingest.files.workspace import Workspace, literal, path_literal

_DELIMITERS = ",;\t|"
_STRICTLY = """quote = '"', escape = '"', header = false, auto_detect = false, strict_mode = true,
    compression = 'none', hive_partitioning = false, buffer_size = 4194304"""


def read(space: Workspace, source: InputFile, wanted: Wanted, encoding: str) -> FileTable:
    with source.text(encoding) as stream:
        top = list(islice(source.read_lines(stream), HEADER_ROWS))
    candidates = {delimiter: _find_header(top, delimiter, wanted) for delimiter in _DELIMITERS}
    delimiter = max(candidates, key=lambda delimiter: candidates[delimiter].rank)
    header_line, names = candidates[delimiter].line, candidates[delimiter].names
    header = Header(source.name, names)

    def load(positions: Sequence[int]) -> None:
        is_utf8 = codecs.lookup(encoding).name in ("ascii", "utf-8", "utf-8-sig")
        if is_utf8 and _load_regular(space, source, delimiter, header_line, header, positions):
            return
        with source.text(encoding) as stream:
            records = _records(source.read_lines(stream), delimiter, len(names), header_line)
            load_records(space, _data(records, header), positions, header, wanted)

    return FileTable(header, load, delimiter=delimiter, encoding=encoding)


def _find_header(top: list[str], delimiter: str, wanted: Wanted) -> HeaderRow:
    return find_header([(at, row) for at, row in _records(top, delimiter) if isinstance(row, list)], wanted)


def _load_regular(
    space: Workspace,
    source: InputFile,
    delimiter: str,
    header_line: int,
    header: Header,
    positions: Sequence[int],
) -> bool:
    declared = ", ".join(f"c{at}: 'VARCHAR'" for at in range(len(header.names)))
    try:
        space.run(
            f"CREATE TABLE loaded AS SELECT {', '.join(f'c{at}' for at in positions)} "
            f"FROM read_csv({path_literal(source.path)}, columns = {{{declared}}}, "
            f"delim = {literal(delimiter)}, skip = {header_line}, {_STRICTLY})"
        )
    except (duckdb.InvalidInputException, duckdb.ConversionException, duckdb.NotImplementedException):
        return False
    first, name = f"c{positions[0]}", header.names[positions[0]]
    blank = " AND ".join(f"coalesce(c{at}, '') < '!'" for at in positions)
    rows, odd = space.row(
        f"SELECT count(*), count(*) FILTER (({blank}) OR contains({first}, {literal(name)})) FROM loaded"
    )
    if odd or rows != source.lines - header_line:
        space.run("DROP TABLE loaded")
        return False
    number_rows(space, header_line + 1)
    return True


def _records(
    lines: Iterable[str], delimiter: str, width: int | None = None, skip: int = 0
) -> Iterator[NumberedRow]:
    """Each row with the line on which it starts. A stray quote spoils that line alone."""
    fresh, again, taken = islice(lines, skip, None), deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(fresh, "")):
            taken.append(line)
            yield line

    number = skip + 1
    while True:
        try:
            for row in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                if len(taken) > 1 and width not in (None, len(row)):
                    break
                yield number, row
                number += len(taken)
                taken.clear()
        except csv.Error:
            pass
        if not taken:
            return
        yield number, _lone_line(taken[0], delimiter)
        number += 1
        again.extendleft(reversed(taken[1:]))
        taken.clear()


def _lone_line(line: str, delimiter: str) -> list[str] | str:
    if line.count('"') % 2:
        return "a quotation mark is never closed"
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return f"a field is longer than {csv.field_size_limit():,} characters"


def _data(records: Iterator[NumberedRow], header: Header) -> Iterator[NumberedRow]:
    """Leave out empty rows, comments and repeats of the header, and give the rest the header's width."""
    names, width = header.names, len(header.names)
    for line, row in records:
        if isinstance(row, str):
            yield line, row
        elif (
            not "".join(row).strip(SPACES + "\x1a")
            or (len(row) < width and row[0].startswith("#"))
            or (names[0] in row[0] and [cell.lstrip("\ufeff").strip() for cell in row] == names)
        ):
            continue
        elif len(row) > width and "".join(row[width:]).strip(SPACES):
            yield line, f"the row has {len(row)} fields, but the header has {width}"
        else:
            yield line, row if len(row) >= width else row + [""] * (width - len(row))
