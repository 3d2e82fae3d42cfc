"""A private DuckDB and a temporary folder, in which one file is read and sorted."""

import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any, cast

import duckdb
import numpy as np
import orjson
from numpy.typing import NDArray

from quantab_platform.domain.text import printable
from quantab_platform.errors import InputError

_PREFIX = "quantab-ingest-"
# A folder that was made just now may not be locked yet.
_GRACE_SECONDS = 10


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with TemporaryDirectory(prefix=_PREFIX) as name:
        if sys.platform == "win32":
            yield Path(name)
            return
        with _lock(Path(name)):
            _remove_abandoned()
            yield Path(name)


def _remove_abandoned() -> None:
    for folder in Path(gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            status = folder.lstat()
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > _GRACE_SECONDS:
                with _lock(folder) as abandoned:
                    if abandoned:
                        shutil.rmtree(folder)


@contextmanager
def _lock(folder: Path) -> Iterator[bool]:
    """Whether the lock was free. The system releases it however its process ends."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        locked = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = True
        yield locked
    finally:
        os.close(descriptor)


CHUNK_ROWS = 20_000
# Past this, DuckDB spills to the folder. Each of its threads needs a share, so they are few.
_MEMORY_LIMIT = "384MB"
_THREADS = 2
_QUIET = "SET enable_progress_bar = false"
# Half of what DuckDB accepts as one JSON value.
_SPOOLED_BYTES = 8 << 20
# Storing this share of a file takes about as long as sorting the rest on one core.
_SORTED_FIRST = 0.3
# Fewer chunks than this are sorted too soon for that to be worth it.
_MANY_CHUNKS = 10

Chunk = Mapping[str, Sequence[Any]]


def literal(text: object) -> str:
    """Text as SQL. Binding a parameter would make DuckDB import pandas, which outlasts a small file."""
    return "'" + str(text).replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def path_literal(path: Path) -> str:
    """A path as SQL, with the characters that DuckDB would take for wildcards made plain."""
    return literal("".join(f"[{mark}]" if mark in "*?[" else mark for mark in str(path.absolute())))


def read_json_sql(path: Path, types: Mapping[str, str]) -> str:
    columns = ", ".join(f"{literal(name)}: '{kind}'" for name, kind in types.items())
    options = f"format = 'newline_delimited', columns = {{{columns}}}, hive_partitioning = false"
    return f"read_json({path_literal(path)}, {options})"


class Workspace:
    """A DuckDB database with a folder to spill to."""

    def __init__(self, folder: Path, database: duckdb.DuckDBPyConnection, cleanup: ExitStack) -> None:
        self.folder = folder
        self._database, self._cleanup = database, cleanup
        self._sorting: dict[str, Future[object]] = {}

    def run(self, sql: str) -> None:
        self._database.execute(sql)

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        return self._database.execute(sql).fetchall()

    def row(self, sql: str) -> tuple[Any, ...]:
        return self.rows(sql)[0]

    def register(self, view: str, table: object) -> None:
        self._database.register(view, table)

    def arrays(self, sql: str) -> dict[str, Any]:
        return self._database.execute(sql).fetchnumpy()

    def size(self, table: str) -> int:
        return int(self.row(f"SELECT count(*) FROM {table}")[0])

    def sort(self, table: str, columns: str, rows: str, size: int, keys: Sequence[str]) -> None:
        """Make a table of a query's `size` rows, in order of the keys and then of `position`.

        Of many rows, only the first are sorted at once. The rest follow while those are read by `chunks`.
        """
        select, order = f"SELECT {columns} FROM ({rows})", f"ORDER BY {', '.join((*keys, 'position'))}"
        if size < _MANY_CHUNKS * CHUNK_ROWS:
            self.run(f"CREATE TABLE {table} AS {select} {order}")
            return
        rank = "create_sort_key(" + ", ".join(f"{key}, 'ASC NULLS LAST'" for key in keys[:2]) + ")"
        (bound,) = self.row(
            f"SELECT hex(quantile_disc({rank}, {_SORTED_FIRST})) FROM ({rows}) WHERE position % 97 = 0"
        )
        is_first = f"{rank} <= unhex({literal(bound or '')})"
        self.run(f"CREATE TABLE {table} AS {select} WHERE {is_first} {order}")
        # With two cores, a second thread would take the reader's.
        self.run("SET threads = 1")
        other = self._cleanup.enter_context(self._database.cursor())
        other.execute(_QUIET)
        helper = self._cleanup.enter_context(ThreadPoolExecutor(1, "quantab-sort"))
        self._cleanup.callback(other.interrupt)
        self._sorting[table] = helper.submit(
            other.execute, f"INSERT INTO {table} {select} WHERE NOT {is_first} {order}"
        )

    def chunks(self, table: str, only: NDArray[np.bool_] | None = None) -> Iterator[dict[str, Any]]:
        """A table in the order in which it was made, as arrays that mask NULL. `only` picks rows."""
        size = self.size(table)
        for start in count(0, CHUNK_ROWS):
            end = start + CHUNK_ROWS
            if end > size and table in self._sorting:
                self._sorting.pop(table).result()
                size = self.size(table)
            if start >= size:
                return
            picked = slice(None) if only is None else only[start:end]
            if isinstance(picked, slice) or picked.any():
                query = f"SELECT * FROM {table} WHERE rowid >= {start} AND rowid < {end}"
                yield {name: array[picked] for name, array in self.arrays(query).items()}

    def spool(self, table: str, chunks: Iterator[Chunk], types: Mapping[str, str]) -> None:
        """Make a table from Python's lists. A column that `types` does not name is text."""
        path, kinds = self.folder / f"{table}.jsonl", dict(types)
        with path.open("wb") as file:
            for chunk in chunks:
                kinds |= {name: "VARCHAR" for name in chunk if name not in kinds}
                file.writelines(_json_lines(chunk))
        lists = read_json_sql(path, {name: f"{kind}[]" for name, kind in kinds.items()})
        cells = ", ".join(f"unnest({name}) AS {name}" for name in kinds)
        self.run(f"CREATE OR REPLACE TABLE {table} AS SELECT {cells} FROM {lists}")
        path.unlink()


@contextmanager
def open_workspace(name: str) -> Iterator[Workspace]:
    try:
        with scratch_folder() as folder:
            config: dict[str, Any] = {
                "autoinstall_known_extensions": False,
                "memory_limit": _MEMORY_LIMIT,
                # One table's memory then goes to the next, and not back to the system until the end.
                "block_allocator_memory": _MEMORY_LIMIT,
                "threads": _THREADS,
                "temp_directory": f"{folder}/spill",
            }
            with duckdb.connect(config=config) as database, ExitStack() as cleanup:
                database.execute(_QUIET)
                yield Workspace(folder, database, cleanup)
    except (OSError, duckdb.IOException, duckdb.OutOfMemoryException) as error:
        raise InputError(
            f"Ran out of room to prepare {name} in {gettempdir()} ({first_line(error)}). "
            "Free some space, or set TMPDIR to a larger disk, and run the command again."
        ) from error
    except RuntimeError as error:
        # DuckDB swallows a Ctrl-C, and only these words tell of it.
        if str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise


def as_list(array: Any) -> list[Any]:
    """A column of a chunk, with None for NULL."""
    nulls = np.ma.getmask(array)
    return [None] * len(array) if nulls.all() else cast(list[Any], array.tolist())


def first_line(error: Exception) -> str:
    return printable(str(error).partition("\n")[0][:200])


def _json_lines(chunk: Chunk) -> Iterator[bytes]:
    try:
        line = orjson.dumps(chunk, option=orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError:
        yield from _json_lines({name: list(map(encodable, cells)) for name, cells in chunk.items()})
        return
    half = max(map(len, chunk.values())) // 2
    if len(line) <= _SPOOLED_BYTES or not half:
        yield line
    else:
        yield from _json_lines({name: cells[:half] for name, cells in chunk.items()})
        yield from _json_lines({name: cells[half:] for name, cells in chunk.items()})


def encodable(cell: object) -> object:
    """The cell with NUL for each lone surrogate, which DuckDB cannot hold. The rules reject both alike."""
    if isinstance(cell, str) and not cell.isascii():
        return "".join("\0" if "\ud800" <= mark <= "\udfff" else mark for mark in cell)
    return cell
