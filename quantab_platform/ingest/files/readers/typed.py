"""Tables whose columns have types: Parquet, and those in memory. Their lines are rows, numbered from 1."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

import duckdb

from quantab_platform.ingest.fields import NOT_TEXT
from quantab_platform.ingest.files.input_file import InputFile, damaged
from quantab_platform.ingest.files.layout import Header, Role, Wanted
from quantab_platform.ingest.files.readers.table import TOP_ROWS, FileTable, number_rows
from quantab_platform.ingest.files.workspace import Workspace, literal, path_literal

# Past these, a float no longer holds every whole number.
_EXACT_BELOW = {"DOUBLE": 2**53, "FLOAT": 2**24}
# A larger one is written with just the digits that it has, so that a time shows if it was rounded.
_INEXACT = {"DOUBLE": "%.0f", "FLOAT": "%.6e"}
_TEXT = ("VARCHAR", "JSON")


def read_parquet(space: Workspace, source: InputFile, wanted: Wanted) -> FileTable:
    file = f"read_parquet({path_literal(source.path)}, hive_partitioning = false, binary_as_string = true)"
    return read(space, source.name, file, wanted, partial(_explained, source))


def read(
    space: Workspace,
    source: str,
    file: str,
    wanted: Wanted,
    explained: Callable[[], AbstractContextManager[None]],
    names: Sequence[str] = (),
) -> FileTable:
    """Read what the SQL `file` gives, under other `names` if there are any."""
    with explained():
        kinds = {name: kind for name, kind, *_ in space.rows(f"DESCRIBE SELECT * FROM {file}")}
    columns = [(f"#{at}", kind) for at, kind in enumerate(kinds.values(), 1)]
    header = Header(source, names or list(kinds), _top(space, file, columns), wanted)
    columns += [_inside(space, file, *columns[parent], path) for parent, path in header.paths.values()]
    header.durations = {at for at, (_, kind) in enumerate(columns) if kind == "INTERVAL"}
    roles = list(map(wanted.role, header.names))

    def load(positions: Sequence[int]) -> None:
        cells = [f"{_as_text(*columns[at], roles[at])} AS c{at}" for at in positions]
        with explained():
            space.run(f"CREATE TABLE loaded AS SELECT {', '.join(cells)} FROM {file}")
        number_rows(space, 1)

    numeric = all(
        kind != "VARCHAR" for (_, kind), role in zip(columns, roles, strict=True) if role == "value"
    )
    return FileTable(header, load, numeric=numeric)


def _top(space: Workspace, file: str, columns: Sequence[tuple[str, str]]) -> list[tuple[object, ...]]:
    """The first rows' text and objects, and 0 for other cells. Damage matters only where loading finds it."""
    cells = [
        column if kind in _TEXT else f"to_json({column})" if kind.startswith(("STRUCT", "MAP")) else "0"
        for column, kind in columns
    ]
    with suppress(duckdb.Error, UnicodeError):
        return space.rows(f"SELECT {', '.join(cells)} FROM {file} LIMIT {TOP_ROWS}")
    return []


def _inside(space: Workspace, file: str, column: str, kind: str, path: str) -> tuple[str, str]:
    """SQL for what a struct, a map or JSON text has at the path, and its type."""
    if kind in _TEXT:
        pointer = "/" + path.replace("~", "~0").replace("/", "~1").replace(".", "/")
        return f"json_extract_string(try_cast({column} AS JSON), {literal(pointer)})", "VARCHAR"
    member = column + "".join(f"[{literal(key)}]" for key in path.split("."))
    with suppress(duckdb.BinderException, duckdb.ConversionException):
        return member, space.row(f"DESCRIBE SELECT {member} FROM {file}")[1]
    return "NULL", "VARCHAR"


def _as_text(column: str, kind: str, role: Role) -> str:
    ids = role == "id"
    if (kind.endswith(("]", ")")) and not kind.startswith(("DECIMAL", "ENUM"))) or (
        ids and kind == "BOOLEAN"
    ):
        return f"CASE WHEN {column} IS NOT NULL THEN {literal(NOT_TEXT)} END"
    if kind == "INTERVAL" and role == "value":
        return f"(epoch_us({column}) / 1000)::VARCHAR"
    if kind == "BLOB":
        return f"CASE WHEN {column} IS NOT NULL THEN coalesce(try(decode({column})), {literal(NOT_TEXT)}) END"
    if kind in _EXACT_BELOW and role != "value":
        inexact = literal(NOT_TEXT) if ids else f"printf('{_INEXACT[kind]}', {column})"
        # pandas turns whole numbers into floats, with NaN for the gaps.
        return (
            f"CASE WHEN isnan({column}) THEN NULL WHEN abs({column}) >= {_EXACT_BELOW[kind]} "
            f"THEN {inexact} "
            f"WHEN {column} = trunc({column}) THEN {column}::BIGINT::VARCHAR ELSE {column}::VARCHAR END"
        )
    return f"{in_utc(column, kind)}::VARCHAR"


def in_utc(column: str, kind: str) -> str:
    """A column whose text will not depend on this machine's time zone."""
    has_zone = kind in ("TIMESTAMP WITH TIME ZONE", "TIMESTAMPTZ_NS")
    return f"make_timestamp(epoch_us({column}::TIMESTAMPTZ))" if has_zone else column


@contextmanager
def _explained(source: InputFile) -> Iterator[None]:
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise
    except (duckdb.Error, UnicodeError) as error:
        raise damaged(source.name, "Parquet", error) from None
