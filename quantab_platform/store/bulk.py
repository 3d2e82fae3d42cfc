"""Many rows at once, by each driver's fastest route. Names come from our tables; values are always bound."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from quantab_platform.domain.batch import SLOT_MARK

# The most rows for one statement. SQLite allows 32,766 variables.
_PAGE_ROWS = 512


def driver(connection: sa.Connection) -> Any:
    """The sqlite3 or psycopg connection underneath, inside the same transaction."""
    return connection.connection.driver_connection


def insert(
    connection: sa.Connection,
    table: sa.Table,
    columns: Mapping[str, Sequence[Any]],
    shared: Mapping[str, int] | None = None,
) -> None:
    """Insert rows given by column. `shared` holds the integers that are the same in every row."""
    shared = shared or {}
    count = len(next(iter(columns.values())))
    if not count:
        return
    target = f"{table.name} ({_names(table, [*columns, *shared])})"
    if connection.dialect.name == "postgresql":
        constants = ([value] * count for value in shared.values())
        with driver(connection).cursor() as cursor, cursor.copy(f"COPY {target} FROM STDIN") as copy:
            for row in zip(*columns.values(), *constants, strict=True):
                copy.write_row(row)
        return
    # Binding is much of the cost, so a list that fills two columns is bound once.
    distinct = {id(column): column for column in columns.values()}
    cells = [f"column{list(distinct).index(id(column)) + 1}" for column in columns.values()]
    # OR FAIL spares SQLite a statement journal; an error rolls back the whole transaction anyway.
    start = f"INSERT OR FAIL INTO {target} SELECT {', '.join(cells + ['?'] * len(shared))} FROM"
    for page, values in _pages(list(distinct.values())):
        values[:0] = shared.values()
        driver(connection).execute(f"{start} ({page})", values)


def lookup(
    connection: sa.Connection,
    table: sa.Table,
    keys: Mapping[str, Sequence[Any]],
    wanted: Sequence[str],
    *,
    slots: bool = False,
) -> list[tuple[Any, ...]]:
    """For each row that matches a key: that key's position, then the `wanted` columns.

    With `slots`, an identity also matches those that go on with the slot mark.
    """
    if not (positions := range(len(next(iter(keys.values()))))):
        return []
    aliases = ", ".join(f"k{i}" for i in range(len(keys)))
    matches = " AND ".join(
        f"identity BETWEEN k{i} AND k{i} || '{SLOT_MARK}~'"
        if key == "identity" and slots
        else f'"{table.c[key].name}" = k{i}'
        for i, key in enumerate(keys)
    )
    selected = _names(table, wanted)
    if connection.dialect.name == "postgresql":
        # OFFSET 0 keeps the subquery whole, so each key is one index probe whatever the statistics say.
        query = (
            f"SELECT at - 1, found.* FROM unnest({_arrays(table, keys)}) WITH ORDINALITY k({aliases}, at), "
            f"LATERAL (SELECT {selected} FROM {table.name} WHERE {matches} OFFSET 0) AS found"
        )
        return list(driver(connection).execute(query, [list(column) for column in keys.values()]))
    found: list[tuple[Any, ...]] = []
    for page, values in _pages([*keys.values(), positions]):
        query = (
            f"WITH k({aliases}, at) AS ({page}) "
            f"SELECT at, {selected} FROM k CROSS JOIN {table.name} ON {matches}"
        )
        found += driver(connection).execute(query, values)
    return found


def delete(connection: sa.Connection, table: sa.Table, keys: Mapping[str, Sequence[Any]]) -> None:
    mark = "%s" if connection.dialect.name == "postgresql" else "?"
    matches = " AND ".join(f'"{table.c[key].name}" = {mark}' for key in keys)
    cursor = driver(connection).cursor()
    cursor.executemany(f"DELETE FROM {table.name} WHERE {matches}", zip(*keys.values(), strict=True))
    cursor.close()


def fetch_blobs(
    connection: sa.Connection, table: sa.Table, ids: Sequence[int], wanted: Sequence[str]
) -> list[tuple[Any, ...]]:
    """Rows by rising `id`. PostgreSQL would send bytes as hex text unless asked for binary."""
    listed = ",".join(f"{row_id:d}" for row_id in ids)
    query = f"SELECT {_names(table, wanted)} FROM {table.name} WHERE id IN ({listed}) ORDER BY id"
    if connection.dialect.name == "postgresql":
        return list(driver(connection).execute(query, binary=True, prepare=False))
    return list(driver(connection).execute(query))


def _names(table: sa.Table, keys: Sequence[str]) -> str:
    return ", ".join(f'"{table.c[key].name}"' for key in keys)


def _arrays(table: sa.Table, keys: Mapping[str, Sequence[Any]]) -> str:
    return ", ".join("%b::bigint[]" if table.c[key].type.python_type is int else "%b::text[]" for key in keys)


def _pages(columns: list[Sequence[Any]]) -> Iterator[tuple[str, list[Any]]]:
    """Each page's VALUES clause, and its values row by row.

    Preparing a statement costs more than running it. Pages are powers of two, so that a few serve for all.
    """
    start, width, marks = 0, len(columns), f"({','.join('?' * len(columns))})"
    while left := len(columns[0]) - start:
        rows = min(_PAGE_ROWS, 1 << (left.bit_length() - 1))
        values: list[Any] = [None] * (rows * width)
        for position, column in enumerate(columns):
            values[position::width] = column[start : start + rows]
        yield f"VALUES {f'{marks},' * (rows - 1)}{marks}", values
        start += rows
