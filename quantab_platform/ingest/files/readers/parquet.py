"""Parquet. Its rows are numbered from 1, in place of lines."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import duckdb

from quantab_platform.ingest.files.input_file import InputFile, damaged
from quantab_platform.ingest.files.layout import Header, Role, Wanted
from quantab_platform.ingest.files.readers.table import NOT_TEXT, FileTable, number_rows
from quantab_platform.ingest.files.workspace import Workspace, literal, path_literal

# Past these, a float no longer holds every whole number.
_EXACT_BELOW = {"DOUBLE": 2**53, "FLOAT": 2**24}


def read(space: Workspace, source: InputFile, wanted: Wanted) -> FileTable:
    file = f"read_parquet({path_literal(source.path)}, hive_partitioning = false, binary_as_string = true)"
    with _explained(source):
        kinds = {name: kind for name, kind, *_ in space.rows(f"DESCRIBE SELECT * FROM {file}")}
    header = Header(source.name, list(kinds))

    def load(positions: Sequence[int]) -> None:
        texts = [
            _as_text(f"#{at}", kind, wanted.role(name)) for at, (name, kind) in enumerate(kinds.items(), 1)
        ]
        cells = [f"{texts[at]} AS c{at}" for at in positions]
        with _explained(source):
            space.run(f"CREATE TABLE loaded AS SELECT {', '.join(cells)} FROM {file}")
        number_rows(space, 1)

    numeric = all(kind != "VARCHAR" for name, kind in kinds.items() if wanted.role(name) == "value")
    return FileTable(header, load, numeric=numeric)


def _as_text(column: str, kind: str, role: Role) -> str:
    ids = role == "id"
    if (kind.endswith(("]", ")")) and not kind.startswith(("DECIMAL", "ENUM"))) or (
        ids and kind == "BOOLEAN"
    ):
        return f"CASE WHEN {column} IS NOT NULL THEN {literal(NOT_TEXT)} END"
    if kind == "TIMESTAMP WITH TIME ZONE":
        return f"make_timestamp(epoch_us({column}))::VARCHAR"
    if kind in _EXACT_BELOW and role != "value":
        # pandas turns whole numbers into floats, with NaN for the gaps.
        return (
            f"CASE WHEN isnan({column}) THEN NULL WHEN abs({column}) >= {_EXACT_BELOW[kind]} "
            f"THEN {literal(NOT_TEXT) if ids else f'{column}::VARCHAR'} "
            f"WHEN {column} = trunc({column}) THEN {column}::BIGINT::VARCHAR ELSE {column}::VARCHAR END"
        )
    return f"{column}::VARCHAR"


@contextmanager
def _explained(source: InputFile) -> Iterator[None]:
    try:
        yield
    except duckdb.OutOfMemoryException:
        raise
    except (duckdb.Error, UnicodeError) as error:
        raise damaged(source.name, "Parquet", error) from None
