"""Lines of delimited text as rows of cells.

Many programs quote nothing, so a quotation mark may be the inch in `monitor 24"`. Where quoting would join
lines that are rows by themselves, or makes no sense, the mark is taken as text.
"""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice

from quantab_platform.ingest.files.layout import Role
from quantab_platform.ingest.files.readers.table import NumberedRow

_EARLY_LOOK = 4
_MEASURED = re.compile(r"\d|^\s*(true|false)\s*$", re.IGNORECASE)


def records(
    lines: Iterable[str], delimiter: str, roles: Sequence[Role] = (), skip: int = 0
) -> Iterator[NumberedRow]:
    """Each row with the line on which it starts. `roles` are those of the header's columns, once known."""
    fresh, again, taken = islice(lines, skip, None), deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while line := (again.popleft() if again else next(fresh, "")):
            taken.append(line)
            # Stray marks on every line would chain each of them to the end of the file.
            if roles and len(taken) == _EARLY_LOOK and _are_rows(taken, delimiter, roles):
                return
            yield line

    number, width = skip + 1, len(roles)
    while True:
        with suppress(csv.Error):
            for row in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                if len(taken) > 1:
                    if roles and (len(row) != width or _are_rows(taken, delimiter, roles)):
                        break
                elif len(row) < width and '"' in taken[0]:
                    break
                yield number, row
                number += len(taken)
                taken.clear()
        if not taken:
            return
        yield number, lone_row(taken[0], delimiter, roles)
        number += 1
        again.extendleft(reversed(taken[1:]))
        taken.clear()


def lone_row(line: str, delimiter: str, roles: Sequence[Role] = ()) -> list[str] | str:
    """The cells of a line that is a row by itself, or why it has none."""
    row = _split(line, delimiter, len(roles))
    unclosed = [at for at, cell in enumerate(row[: len(roles)]) if cell[:1] == '"' and cell.count('"') % 2]
    is_cut = len(row) - 1 in unclosed and not line.endswith(("\r", "\n"))
    # Only free text can begin with the mark. In an id, it would make another user.
    if is_cut or any(roles[at] != "other" for at in unclosed):
        return "a quotation mark is never closed"
    return row


def _are_rows(lines: Sequence[str], delimiter: str, roles: Sequence[Role]) -> bool:
    """Whether two of the lines are whole rows. Prose may have as many commas, but not a value or a time."""
    measured = [at for at, role in enumerate(roles) if role in ("value", "time")]
    rows = [_split(line, delimiter, len(roles)) for line in lines]
    whole = [
        len(row) == len(roles)
        and (row is rows[0] or not measured or any(_MEASURED.search(row[at]) for at in measured))
        for row in rows
    ]
    return sum(whole) > 1


def _split(line: str, delimiter: str, width: int) -> list[str]:
    """The first reading of a line that gives the header's width, or else the first of all."""
    text = line.rstrip("\r\n")
    if '"' not in text:
        return text.split(delimiter)
    readings = [[bare or quoted.replace('""', '"') for quoted, bare in _cells(delimiter).findall(text)]]
    if delimiter == "\t":
        # A cell may well hold a comma, but hardly a tab.
        readings.append(text.split(delimiter))
    if text.count('"') % 2 == 0:
        with suppress(csv.Error):
            readings += csv.reader([text], delimiter=delimiter, skipinitialspace=True)
    return next((row for row in readings if len(row) == width), readings[0])


@cache
def _cells(delimiter: str) -> re.Pattern[str]:
    """Matches each cell: one that is quoted from end to end, or else all up to the next delimiter."""
    mark, padding = re.escape(delimiter), "" if delimiter == " " else " *+"
    quoted = rf'{padding}"((?:[^"]|"")*+)"{padding}'
    return re.compile(rf"(?:^|(?<={mark}))(?:{quoted}|([^{mark}]*+))(?={mark}|$)")
