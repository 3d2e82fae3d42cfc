"""JSON Lines, a JSON array, and objects that follow one another. None is held in memory whole."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any, TextIO

import orjson

from quantab_platform.errors import InputError
from quantab_platform.ingest.files import nested
from quantab_platform.ingest.files.input_file import MAX_LINE_LENGTH, InputFile
from quantab_platform.ingest.files.layout import Header, Wanted
from quantab_platform.ingest.files.readers.table import TOP_ROWS, FileTable, NumberedRow, as_text, spool_raw
from quantab_platform.ingest.files.workspace import Chunk, Workspace

MAX_KEYS = 2_000
_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
_ARRAY = re.compile(r'\s*(?P<wrapper>\{\s*"(events|exposures|data|rows|records|items|results)"\s*:\s*)?\[')
_SPREAD_OBJECT = re.compile(r"\s*(?=\{[ \t]*[\r\n])")
_GAP = re.compile(r"[\s,]*")


def is_json(source: InputFile, start: str) -> bool:
    return bool(_START.match(start)) or source.name.lower().removesuffix(".gz").endswith(
        (".json", ".jsonl", ".ndjson")
    )


def read(space: Workspace, source: InputFile, wanted: Wanted, encoding: str, start: str) -> FileTable:
    """Load every key that might be wanted, since the keys are only known at the end."""
    positions: dict[str, int] = {}
    telltales: set[str] = set()
    paths = [name for name in wanted.options.columns.values() if "." in name]

    def keys(rows: list[dict[str, Any]]) -> list[str]:
        found = list(dict.fromkeys(key for shape in dict.fromkeys(map(tuple, rows)) for key in shape))
        new = [key for key in found if key not in positions]
        if len(positions) + len(new) > MAX_KEYS:
            raise InputError(
                f"{source.name} has over {MAX_KEYS:,} different keys. Give each row the same ones."
            )
        if new:
            positions.update(zip(new, count(len(positions))))
            look_again()
        return found

    def look_again() -> None:
        """A new key may be telling, or may show what an earlier one holds."""
        known = header()
        telltales.update(known.names[at] for _, at in chain(known.telltales(), known.suspects()))
        inner = [known.names[at] for at in known.paths if known.names[at] not in paths]
        paths.extend(name for name in inner if name in wanted or name in telltales)

    def header() -> Header:
        rows = [[row.get(key) for key in positions] for row in top]
        return Header(source.name, list(positions), rows, wanted, merges=True)

    def cells(rows: list[dict[str, Any]]) -> Chunk:
        columns = {
            f"c{positions[key]}": as_text([row.get(key) for row in rows], wanted.role(key))
            for key in keys(rows)
            if key in wanted or key.strip() in telltales
        }
        for number, path in enumerate(paths):
            columns[f"p{number}"] = as_text([nested.inside(row, path) for row in rows], wanted.role(path))
        return columns

    def load(used: Sequence[int]) -> None:
        for at in whole.paths.keys() & used:
            space.run(f"ALTER TABLE loaded RENAME p{paths.index(whole.names[at])} TO c{at}")

    with source.text(encoding) as stream:
        opening = _ARRAY.match(start) or _SPREAD_OBJECT.match(start)
        records = _sequence(source, stream, opening) if opening else _lines(source.read_lines(stream))
        first = list(islice(records, TOP_ROWS))
        top = [row for _, row in first if isinstance(row, dict)]
        keys(top)
        spool_raw(space, chain(first, records), cells, blank={})
    if not positions and space.size("loaded"):
        line, fault = space.row("SELECT line, fault FROM raw ORDER BY position LIMIT 1")
        raise InputError(
            f"{source.name}, line {line:,}: {fault or 'the row is empty'}, and no other "
            "row can be read. Give one JSON object on each line, or one list with nothing before it."
        )
    whole = header()
    return FileTable(whole, load, encoding=encoding)


def _record(line: int, value: object) -> NumberedRow:
    return line, value if isinstance(value, dict) else "the row is not an object"


def _lines(lines: Iterable[str]) -> Iterator[NumberedRow]:
    for number, line in enumerate(lines, 1):
        try:
            yield _record(number, orjson.loads(line))
        except orjson.JSONDecodeError:
            text = line.lstrip("\ufeff").strip().removesuffix(",")
            if text and not text.startswith(("#", "//", "```")):
                yield _lenient(number, text)


def _lenient(number: int, text: str) -> NumberedRow:
    """Read a line with the standard library, which accepts the NaN that Python programs write."""
    try:
        return _record(number, json.loads(text))
    except (ValueError, RecursionError):
        return number, "the line is not valid JSON"


def _sequence(source: InputFile, stream: TextIO, opening: re.Match[str]) -> Iterator[NumberedRow]:
    """The values after an opening bracket. In a file of one line, they are numbered instead."""
    closing = "" if opening.re is _SPREAD_OBJECT else "]}" if opening["wrapper"] else "]"
    decode = json.JSONDecoder().raw_decode
    line, items = 1 + stream.read(opening.end()).count("\n"), 0
    text, at, counted = "", 0, 0
    while True:
        if len(text) - at < MAX_LINE_LENGTH and (more := stream.read(2 * MAX_LINE_LENGTH)):
            text, at, counted = text[counted:] + more, at - counted, 0
        gap = _GAP.match(text, at)
        at = gap.end() if gap else at
        line += text.count("\n", counted, at)
        counted = at
        if at == len(text) or text[at] == "]":
            break
        try:
            value, at = decode(text, at)
        except (ValueError, RecursionError):
            raise _damaged(
                source, f"the row that starts on line {line:,} is incomplete, malformed or too long"
            ) from None
        items += 1
        yield _record(line if source.lines > 1 else items, value)
    if "".join(text[at:].split()) != closing or stream.read(1):
        raise _damaged(source, f"the list of rows does not end the file, at line {line:,}")


def _damaged(source: InputFile, cause: str) -> InputError:
    return InputError(
        f"{source.name} is not one whole JSON list: {cause}. Nothing of it was stored. "
        "Mend it, or export it again as JSON Lines."
    )
