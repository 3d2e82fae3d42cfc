"""Tables in memory: pandas, Polars and Arrow. Each is known by its type, so no library is imported here."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

import duckdb
import numpy as np
import orjson

from quantab_platform.errors import InputError
from quantab_platform.ingest.files.layout import Wanted
from quantab_platform.ingest.files.readers import typed
from quantab_platform.ingest.files.readers.table import FileTable, as_text
from quantab_platform.ingest.files.workspace import Workspace, encodable, first_line, literal

NAME = "the table"


def is_frame(given: object) -> bool:
    return _is(given, "pandas", "DataFrame") or _is(given, "polars", "LazyFrame") or _is_arrow(given)


def _is(given: object, library: str, kind: str) -> bool:
    return isinstance(given, getattr(sys.modules.get(library), kind, ()))


def _is_arrow(given: object) -> bool:
    """One column is a stream too, but no table. It has a `dtype` or a `type`, and no columns."""
    kind = type(given)
    is_column = (hasattr(kind, "dtype") or hasattr(kind, "type")) and not hasattr(kind, "columns")
    return hasattr(kind, "__arrow_c_stream__") and not is_column


@dataclass(frozen=True)
class Frame:
    """A table in memory, which the workspace knows as `frame`."""

    space: Workspace
    wanted: Wanted
    name: str = NAME

    @cached_property
    def digest(self) -> str:
        """A hash of all cells, which is the same in any process."""
        options, path = self.wanted.options, self.space.folder / "frame.csv"
        cells = (
            typed.in_utc(f"#{at}", kind)
            for at, (_, kind, *_) in enumerate(self.space.rows("DESCRIBE frame"), 1)
        )
        # With one time for all rows, the digest is part of each one's identity, and a lazy frame's rows come
        # in any order. A row's place matters only where it makes its user.
        order = "ORDER BY ALL" if options.timestamp and not options.row_per_user else ""
        with _explained():
            self.space.run(
                f"COPY (SELECT {', '.join(cells)} FROM frame {order}) TO {literal(path)} (HEADER false)"
            )
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        path.unlink()
        return digest


def read(space: Workspace, given: Any, wanted: Wanted) -> FileTable:
    with _explained():
        names = _register(space, given, wanted)
    if not names:
        raise InputError(f"{NAME} has no columns. Check the step that was meant to fill it.")
    return typed.read(space, NAME, "frame", wanted, _explained, names)


def _register(space: Workspace, given: Any, wanted: Wanted) -> Sequence[str]:
    """Make the table known as `frame`, and give its own names, which DuckDB would change if they repeat."""
    if _is(given, "pandas", "DataFrame"):
        names, columns = _from_pandas(given, wanted)
    elif _is(given, "polars", "DataFrame") or _is(given, "polars", "LazyFrame"):
        names, columns = _from_polars(given.lazy().collect(), wanted)
    elif any(_is(given, "pyarrow", kind) for kind in ("Table", "RecordBatch", "RecordBatchReader")):
        table = sys.modules["pyarrow"].table(given)
        names, columns = table.column_names, _Stream(table.rename_columns(_places(table.column_names)))
    else:
        # Any other stream may run only once.
        space.register("stream", _Stream(given))
        space.run("CREATE TABLE frame AS FROM stream")
        return [name for name, *_ in space.rows("DESCRIBE frame")]
    if names:
        space.register("frame", columns)
    return names


def _places(names: Sequence[object]) -> list[str]:
    return [f"c{at}" for at in range(len(names))]


@dataclass(frozen=True)
class _Stream:
    """A table as a bare Arrow stream. Given one of Polars's, DuckDB would ask for pyarrow."""

    table: Any

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__(requested_schema)


def _from_polars(frame: Any, wanted: Wanted) -> tuple[list[str], _Stream]:
    polars = sys.modules["polars"]

    def readable(column: Any) -> Any:
        if column.dtype == polars.Object:
            return polars.Series(_texts(column.to_list(), column.name, wanted), dtype=polars.String)
        return column.cast(polars.String) if str(column.dtype) in ("Null", "Int128", "UInt128") else column

    columns = dict(zip(_places(frame.columns), map(readable, frame.get_columns()), strict=True))
    return frame.columns, _Stream(polars.DataFrame(columns))


def _from_pandas(frame: Any, wanted: Wanted) -> tuple[list[str], Any]:
    """The columns, and then each level of the index that has a name, or that is asked for as `index`."""
    pandas = sys.modules["pandas"]
    names = list(map(_label, frame.columns))
    columns = [frame.iloc[:, at] for at in range(len(names))]
    for level, label in enumerate(frame.index.names):
        name = "index" if label is None else _label(label)
        if name not in names and (label is not None or name in wanted):
            names.append(name)
            columns.append(pandas.Series(frame.index.get_level_values(level)))
    readable = (
        _pandas_column(column.reset_index(drop=True), name, wanted)
        for name, column in zip(names, columns, strict=True)
    )
    return names, pandas.DataFrame(dict(zip(_places(names), readable, strict=True)), copy=False)


def _label(name: object) -> str:
    return ".".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)


def _pandas_column(column: Any, name: str, wanted: Wanted) -> Any:
    """The column in a type that DuckDB reads exactly."""
    pandas = sys.modules["pandas"]
    if isinstance(column.dtype, pandas.CategoricalDtype):
        # A nullable array keeps whole numbers from becoming floats beside a gap.
        named = column.cat.categories
        categories = pandas.array(named.to_numpy()) if named.dtype.kind in "biu" else named.array
        column = pandas.Series(categories.take(column.cat.codes.to_numpy(), allow_fill=True))
    if isinstance(column.dtype, pandas.PeriodDtype):
        return column.dt.to_timestamp()
    if isinstance(column.dtype, pandas.SparseDtype):
        column = column.sparse.to_dense()
    if column.dtype.kind in "biufMm":
        return column
    held = pandas.api.types.infer_dtype(column, skipna=True)
    if held == "timedelta":
        return pandas.to_timedelta(column)
    if held == "string" and _is_encodable(column):
        return column
    cells = column.astype(object).where(column.notna(), None).tolist()
    return pandas.Series(_texts(cells, name, wanted), dtype=object)


def _is_encodable(column: Any) -> bool:
    """Whether text is free of the lone surrogates that a wrong encoding leaves. Arrow's cannot hold any."""
    if getattr(column.dtype, "storage", "python") != "python":
        return True
    text = "".join(column.dropna().tolist())
    return text.isascii() or "\\ud" not in text.encode(errors="backslashreplace").decode()


def _texts(cells: list[Any], name: str, wanted: Wanted) -> list[Any]:
    """Objects as text. A dictionary becomes JSON, for paths to reach into, unless it is a field."""
    may_nest = name not in wanted

    def plain(cell: Any) -> Any:
        if isinstance(cell, np.generic):
            cell = str(cell) if isinstance(cell, np.datetime64 | np.timedelta64) else cell.item()
        if isinstance(cell, bytes):
            return cell.decode(errors="surrogateescape")
        if isinstance(cell, Decimal):
            return float(cell) if wanted.role(name) == "value" else f"{cell:f}"
        if isinstance(cell, dict) and may_nest:
            options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
            return orjson.dumps(cell, lambda _: None, options).decode()
        return str(cell) if isinstance(cell, UUID) else cell

    return list(map(encodable, as_text(list(map(plain, cells)), wanted.role(name))))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (duckdb.OutOfMemoryException, duckdb.IOException):
        raise
    except (duckdb.Error, UnicodeError, orjson.JSONEncodeError) as error:
        raise InputError(
            f"{NAME} has a column that cannot be read ({first_line(error)}). "
            "Leave it out, or convert it to text or numbers."
        ) from None
