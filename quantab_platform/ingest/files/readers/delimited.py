"""CSV and its kin.

DuckDB reads a regular file, in which each line is one full row. It cannot say which line a row came from in
any other, so those go through Python's `csv`, which also confines a fault to its own line.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import duckdb

from quantab_platform.domain.text import counted
from quantab_platform.ingest.fields import SPACES
from quantab_platform.ingest.files.input_file import InputFile
from quantab_platform.ingest.files.layout import Header, Wanted
from quantab_platform.ingest.files.readers import printed, quoting
from quantab_platform.ingest.files.readers.table import (
    HEADER_ROWS,
    TOP_ROWS,
    FileTable,
    HeaderRow,
    NumberedRow,
    find_header,
    load_records,
    number_rows,
)
from quantab_platform.ingest.files.workspace import Workspace, literal, path_literal

_DELIMITERS = ",;\t|"
_LINE_BREAK = re.compile(r"\r\n?|\n")
_STRICTLY = """quote = '"', escape = '"', header = false, auto_detect = false, strict_mode = true,
    compression = 'none', hive_partitioning = false, buffer_size = 4194304"""


def read(space: Workspace, source: InputFile, wanted: Wanted, encoding: str) -> FileTable:
    with source.text(encoding) as stream:
        top = list(islice(source.read_lines(stream), HEADER_ROWS + TOP_ROWS))
    candidates = {delimiter: _find_header(top[:HEADER_ROWS], delimiter, wanted) for delimiter in _DELIMITERS}
    delimiter = max(candidates, key=lambda delimiter: candidates[delimiter].rank)
    found = candidates[delimiter]
    # A spreadsheet keeps the line breaks of a wrapped name.
    skip = found.line + len(_LINE_BREAK.findall(" ".join(found.names)))
    form = printed.recognise(top[:HEADER_ROWS], wanted)
    if form is not None and wanted.score(form.names) < found.known:
        form = None
    roles = list(map(wanted.role, found.names))
    names, records = form or (
        found.names,
        partial(quoting.records, delimiter=delimiter, roles=roles, skip=skip),
    )
    top_rows = [row for _, row in _data(records(top), names) if isinstance(row, list)]
    header = Header(source.name, names, top_rows, wanted)

    def load(positions: Sequence[int]) -> None:
        is_utf8 = codecs.lookup(encoding).name in ("ascii", "utf-8", "utf-8-sig")
        is_plain = is_utf8 and form is None and not header.paths
        if is_plain and _load_regular(space, source, delimiter, skip, header, positions):
            return
        with source.text(encoding) as stream:
            load_records(space, _data(records(source.read_lines(stream)), names), positions, header, wanted)

    return FileTable(header, load, delimiter=delimiter, encoding=encoding)


def _find_header(top: list[str], delimiter: str, wanted: Wanted) -> HeaderRow:
    # Each line is also tried by itself, since a stray quote in a title may have swallowed the header.
    alone = {line: quoting.lone_row(text, delimiter) for line, text in enumerate(top, 1)}
    return find_header((alone | dict(quoting.records(top, delimiter))).items(), wanted)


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
    # Whatever `_data` might leave out. Ids may well hold their column's name, or start with dashes.
    blank = " AND ".join(f"coalesce(c{at}, '') < '!'" for at in positions)
    repeat = " AND ".join(f"contains(c{at}, {literal(header.names[at])})" for at in positions)
    rule = f"starts_with(c{positions[0]}, '--') AND NOT regexp_matches(c{positions[0]}, '[[:alnum:]]')"
    odd = space.rows(f"SELECT 1 FROM loaded WHERE ({blank}) OR ({repeat}) OR ({rule}) LIMIT 1")
    if odd or space.size("loaded") != source.lines - header_line:
        space.run("DROP TABLE loaded")
        return False
    number_rows(space, header_line + 1)
    return True


def _data(records: Iterator[NumberedRow], header: Sequence[str]) -> Iterator[NumberedRow]:
    """Leave out empty rows, remarks, rules and repeats of the header, and give the rest its width."""
    names, width = [name.strip() for name in header], len(header)
    for line, row in records:
        if isinstance(row, str):
            yield line, row
        elif (
            not "".join(row).strip(SPACES + "\x1a")
            or (len(row) < width and (row[0].startswith(("#", "```")) or printed.FOOTER.match(row[0])))
            or (row[0].startswith("--") and printed.RULE.fullmatch("".join(row)))
            or (names[0] in row[0] and [cell.lstrip("\ufeff").strip() for cell in row] == names)
        ):
            continue
        elif len(row) > width and "".join(row[width:]).strip(SPACES):
            yield line, f"the row has {counted(len(row), 'field')}, but the header has {width}"
        else:
            yield line, row if len(row) >= width else row + [""] * (width - len(row))
