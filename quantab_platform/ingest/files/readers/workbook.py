"""Spreadsheets. A sheet is held in memory, which its format's million rows and a size limit bound."""

import fnmatch
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from quantab_platform.domain.text import shell_word
from quantab_platform.errors import InputError
from quantab_platform.ingest.files.input_file import InputFile
from quantab_platform.ingest.files.layout import Header, Wanted, listed
from quantab_platform.ingest.files.readers.table import (
    HEADER_ROWS,
    TOP_ROWS,
    FileTable,
    HeaderRow,
    NumberedRow,
    find_header,
    load_records,
)
from quantab_platform.ingest.files.workspace import Workspace, first_line

MAX_UNPACKED_BYTES = 500_000_000
MAX_CELLS = 30_000_000
# A spreadsheet keeps 15 digits of a number.
_ROUNDED_FROM = 10**15
_LAST_CELL = re.compile(r'<dimension ref="\w+:(?P<column>[A-Z]{1,3})(?P<row>\d{1,7})"')
_DAMAGE = (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeError)


def read(space: Workspace, source: InputFile, wanted: Wanted) -> FileTable:
    try:
        _check_size(source)
        with source.path.open("rb") as file:
            sheet = _choose(source, CalamineWorkbook.from_filelike(file), wanted)
    except _DAMAGE as error:
        raise InputError(
            f"{source.name} is not a readable workbook ({first_line(error)}). "
            "If it is a zip archive, unpack it; otherwise save it again as xlsx or CSV, without a password."
        ) from None
    found = _find_header(sheet, wanted)
    top = [row for _, row in islice(_data(sheet, found.line), TOP_ROWS)]
    header = Header(source.name, found.names, top, wanted)

    def load(positions: Sequence[int]) -> None:
        ids = [at for at, name in enumerate(found.names) if wanted.role(name) == "id"]
        load_records(space, _marking_rounded(_data(sheet, found.line), ids), positions, header, wanted)

    return FileTable(header, load)


def _marking_rounded(rows: Iterator[NumberedRow], ids: Sequence[int]) -> Iterator[NumberedRow]:
    """Write the ids that a sheet cannot hold with too few digits, so that the rules reject them."""
    for line, row in rows:
        for at in ids:
            if isinstance(row[at], float) and abs(row[at]) >= _ROUNDED_FROM:
                row[at] = f"{row[at]:e}"
        yield line, row


def _check_size(source: InputFile) -> None:
    if not zipfile.is_zipfile(source.path):
        return
    with zipfile.ZipFile(source.path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{source.name} unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB. Save it as CSV."
            )
        for name in fnmatch.filter(archive.namelist(), "xl/worksheets/*.xml"):
            with archive.open(name) as sheet:
                corner = _LAST_CELL.search(sheet.read(4096).decode("latin-1"))
            # The reader sets aside memory for every cell up to that one, empty or not.
            if corner and _column_number(corner["column"]) * int(corner["row"]) > MAX_CELLS:
                raise InputError(
                    f"{source.name} has a sheet that reaches cell {corner['column']}{corner['row']}, and the "
                    f"limit is {MAX_CELLS:,} cells. Delete the stray rows and columns, or save it as CSV."
                )


def _column_number(letters: str) -> int:
    return sum(26**place * (ord(letter) - ord("A") + 1) for place, letter in enumerate(reversed(letters)))


def _choose(source: InputFile, workbook: CalamineWorkbook, wanted: Wanted) -> CalamineSheet:
    """The named sheet, or the only one that has the columns."""
    names, named = workbook.sheet_names, wanted.options.sheet
    if named is not None and named not in names:
        raise InputError(
            f"{source.name} has no sheet {shell_word(named)}. Give --sheet one of: {listed(names)}."
        )
    if named is None and len(names) > 1:
        scores = {name: _find_header(_sheet(workbook, name), wanted).known for name in names}
        names = [name for name, score in scores.items() if score == max(scores.values())]
        if len(names) > 1 and scores[names[0]]:
            raise InputError(
                f"{source.name} has rows in several sheets: {listed(names)}. "
                f"Read one at a time, as in --sheet {shell_word(names[0])}."
            )
    if not names:
        raise InputError(f"{source.name} has no sheets. Save it again as xlsx or CSV.")
    return _sheet(workbook, names[0] if named is None else named)


def _sheet(workbook: CalamineWorkbook, name: str) -> CalamineSheet:
    return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _find_header(sheet: CalamineSheet, wanted: Wanted) -> HeaderRow:
    top = sheet.to_python(skip_empty_area=False, nrows=HEADER_ROWS)
    return find_header(enumerate((list(map(str, row)) for row in top), 1), wanted)


def _data(sheet: CalamineSheet, header_line: int) -> Iterator[NumberedRow]:
    if sheet.start is None:
        return
    # The iterator starts at the first row, but at the first column that holds anything.
    _, first_column = sheet.start
    margin: list[Any] = [""] * first_column
    names = None
    for line, row in enumerate(sheet.iter_rows(), 1):
        if line == header_line:
            names = row
        elif line > header_line and row != names and any(str(cell).strip() for cell in row):
            yield line, margin + row
