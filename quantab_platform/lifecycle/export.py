"""All events and exposures, as files that `ingest` reads back."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import orjson

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.codec import Document
from quantab_platform.domain.text import check_choice
from quantab_platform.errors import ConflictError, writing
from quantab_platform.store.database import Store, commit_number
from quantab_platform.store.events import streams
from quantab_platform.store.upkeep import transfer

# CSV is left out on purpose: ids that a spreadsheet would run as formulas cannot be both safe and exact.
FORMATS = ("parquet", "jsonl")
_FIELDS: dict[Kind, tuple[str, ...]] = {
    "exposures": ("user_id", "anonymous_id", "experiment", "variant", "timestamp"),
    "events": ("user_id", "anonymous_id", "metric", "value", "timestamp", "event_id"),
}


@dataclass(frozen=True, kw_only=True)
class ExportedFile:
    kind: Kind
    path: Path
    rows: int
    dimensions: tuple[str, ...]


@dataclass(frozen=True)
class Export(Document):
    """The files that hold the store as it stood at `commit`. A kind without rows gets no file."""

    commit: int
    files: tuple[ExportedFile, ...]


def export(
    store: Store,
    folder: str | Path,
    format: str = "parquet",
    advance: Callable[[int], object] = lambda rows: None,
) -> Export:
    check_choice("format", format, FORMATS)
    store.require()
    paths = {kind: Path(folder) / f"{kind}.{format}" for kind in _FIELDS}
    for path in paths.values():
        if path.exists():
            raise ConflictError(f"{path} exists already. Move it away, or export to another folder.")
    files = []
    with writing(folder):
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        # Files get their names only when all are complete, so half an export cannot pass for a whole one.
        with TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
            with store.read() as connection:
                commit = commit_number(connection)
                for kind, path in paths.items():
                    pages = (
                        page
                        for stream in streams.listing(connection, kind)
                        for page in transfer.file_rows(connection, stream)
                    )
                    # If the write fails, the cursor has to close before its connection does.
                    with closing(pages):
                        count, fields = _write_lines(pages, Path(scratch, f"{kind}.jsonl"), advance)
                    if count:
                        dimensions = tuple(sorted(fields.difference(_FIELDS[kind])))
                        files.append(ExportedFile(kind=kind, path=path, rows=count, dimensions=dimensions))
            if format == "parquet":
                for file in files:
                    _to_parquet(Path(scratch), file)
            for file in files:
                Path(scratch, file.path.name).chmod(0o600)
                Path(scratch, file.path.name).rename(file.path)
    return Export(commit, tuple(files))


def _write_lines(
    pages: Iterable[list[dict[str, Any]]], path: Path, advance: Callable[[int], object]
) -> tuple[int, set[str]]:
    count = 0
    fields: set[str] = set()
    with path.open("wb") as lines:
        for page in pages:
            lines.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in page)
            fields.update(*page)
            count += len(page)
            advance(count)
    return count, fields


def _to_parquet(scratch: Path, file: ExportedFile) -> None:
    from quantab_platform.ingest.files.workspace import literal, open_workspace, read_json_sql

    typed = {"value": "DOUBLE", "timestamp": "TIMESTAMPTZ"}
    types = {name: typed.get(name, "VARCHAR") for name in (*_FIELDS[file.kind], *file.dimensions)}
    rows = f"SELECT * FROM {read_json_sql(scratch / f'{file.kind}.jsonl', types)}"
    with open_workspace(file.path.name) as space:
        space.run(f"COPY ({rows}) TO {literal((scratch / file.path.name).absolute())} (COMPRESSION zstd)")
