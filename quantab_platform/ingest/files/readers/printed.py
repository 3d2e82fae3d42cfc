"""Text that names its columns in a way of its own: servers' logs, and tables as SQL shells print them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

from quantab_platform.domain.text import counted
from quantab_platform.ingest.files.layout import Wanted
from quantab_platform.ingest.files.readers.quoting import lone_row
from quantab_platform.ingest.files.readers.table import NumberedRow, find_header

RULE = re.compile(r"(?=.*[-=─━═]{2})[-=+:|\s\u2500-\u257f]+")
# What SQL shells print under a result.
FOOTER = re.compile(r"\s*(\(\d[\d,]* rows?( affected)?\)|\d+ rows? (in set|selected)|Time: [\d.,]+ ms)")
_FIELDS = re.compile(r"#Fields[:\t]\s*(\S.*)", re.IGNORECASE)
_BAR = re.compile(r"(?<!\\)[|│┃║]")
# psql ends a cell with one of these when it goes on in the next line.
_CONTINUED = ("+", "↵")


class Printed(NamedTuple):
    """The columns' names, and a function from all of the file's lines to its rows."""

    names: Sequence[str]
    records: Callable[[Iterable[str]], Iterator[NumberedRow]]


def recognise(top: Sequence[str], wanted: Wanted) -> Printed | None:
    for number, line in enumerate(top, 1):
        if names := _log_names(line):
            return Printed(names, partial(_log_records, names, wanted))
        if number > 1 and RULE.fullmatch(line) and _BAR.search(top[number - 2]):
            above = find_header(enumerate(map(_between_bars, top[: number - 1]), 1), wanted)
            bars = [bar.start() for bar in _BAR.finditer(top[above.line - 1])]
            return Printed(above.names, partial(_ruled_records, number, bars))
    return None


def _log_names(line: str) -> list[str]:
    found = _FIELDS.match(line)
    return re.split(r"[\s,]+", found[1].strip()) if found else []


def _log_records(names: list[str], wanted: Wanted, lines: Iterable[str]) -> Iterator[NumberedRow]:
    """Rows of a W3C extended log. A dash is an empty cell, and a later `#Fields:` may reorder the rest."""
    current, roles = names, list(map(wanted.role, names))
    for number, line in enumerate(lines, 1):
        if line.startswith("#"):
            current = _log_names(line) or current
            roles = list(map(wanted.role, current))
        elif line.strip():
            delimiter = "\t" if "\t" in line else " " if line.count(" ") >= len(current) - 1 else ","
            row = lone_row(line.rstrip(" \r\n") + "\n", delimiter, roles)
            if isinstance(row, str):
                yield number, row
            elif len(row) != len(current):
                yield number, f"the row has {counted(len(row), 'field')}, but #Fields names {len(current)}"
            else:
                cells = {name: cell for name, cell in zip(current, row, strict=True) if cell != "-"}
                yield number, [cells.get(name, "") for name in names]


def _between_bars(line: str) -> list[str]:
    return [cell.replace("\\|", "|") for cell in _BAR.split(line.rstrip("\r\n"))]


def _ruled_records(skip: int, bars: Sequence[int], lines: Iterable[str]) -> Iterator[NumberedRow]:
    """Rows of a table with bars between its columns, which lie at `bars` in the header. Nothing is quoted."""
    start, held = 0, list[str]()
    for number, line in enumerate(islice(lines, skip, None), skip + 1):
        if RULE.fullmatch(line):
            continue
        row = _between_bars(line)
        if len(row) > len(bars) + 1 and all(_BAR.match(line, at) for at in bars):
            row = [line[left + 1 : right] for left, right in pairwise((-1, *bars, len(line.rstrip())))]
        if _continues(held, row):
            held = [
                f"{old[:-1].rstrip()}\n{new[1:]}" if old.endswith(_CONTINUED) else old
                for old, new in zip(held, row, strict=True)
            ]
            continue
        if held:
            yield start, held
        start, held = number, row
    if held:
        yield start, held


def _continues(row: Sequence[str], below: Sequence[str]) -> bool:
    return len(row) == len(below) and all(
        old.endswith(_CONTINUED) or not new.strip() for old, new in zip(row, below, strict=True)
    )
