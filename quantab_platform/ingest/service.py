"""`Platform.ingest`: load files, list and undo those loads, and look at rejected rows."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.codec import Document
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.times import iso, parse_time
from quantab_platform.errors import InputError
from quantab_platform.ingest.files.options import ReadOptions
from quantab_platform.ingest.writing import RowCounts
from quantab_platform.store.database import Store
from quantab_platform.store.events import rejects
from quantab_platform.store.imports import imports, undo

if TYPE_CHECKING:
    from quantab_platform.ingest.files.importing import FileReport, Progress

Paths = str | Path | Iterable[str | Path]


class FileOptions(TypedDict, total=False):
    """The options that both kinds of file take, named as on the command line."""

    experiment: str | None
    timestamp: str | datetime | None
    columns: Mapping[str, str]
    date_order: str | None
    encoding: str | None
    sheet: str | None
    progress: "Progress"


@dataclass(frozen=True, kw_only=True)
class IngestReport(RowCounts, Shown):
    """The totals, and a report for each file."""

    ignored_columns: list[str]
    files: Sequence["FileReport"]


@dataclass(frozen=True)
class RejectsReport(Document):
    """A listing of rejected rows. `total` counts also those past the limit."""

    rejects: Sequence[rejects.StoredReject]
    total: int


class Ingest:
    """The store's file loads and rejected rows."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def events(
        self,
        files: Paths,
        *,
        metric: str | Iterable[str] | None = None,
        dimensions: str | Iterable[str] = (),
        decimal: str | None = None,
        row_per_user: bool = False,
        **options: Unpack[FileOptions],
    ) -> IngestReport:
        """Load events. Unreadable rows are counted and kept as rejects; an unreadable file raises."""
        own = {"metrics": _several(metric), "dimensions": _several(dimensions), "decimal": decimal}
        return self._load("events", files, {**own, "row_per_user": row_per_user, **options})

    def exposures(self, files: Paths, **options: Unpack[FileOptions]) -> IngestReport:
        """Load exposures, as `events` loads events."""
        return self._load("exposures", files, dict(options))

    def list(self) -> Sequence[imports.Import]:
        """Every file that was loaded, oldest first."""
        with self._store.read() as connection:
            return imports.listing(connection)

    def undo(self, import_id: int, progress: Callable[[int], object] = lambda rows: None) -> undo.Undone:
        """Make the store as it would be had that file never been loaded."""
        return undo.undo(self._store, import_id, progress)

    def rejects(self, import_id: int | None = None, limit: int | None = None) -> RejectsReport:
        """One import's rejected rows by line, or all with the newest first."""
        with self._store.read() as connection:
            if import_id is not None:
                imports.get(connection, import_id)
            return RejectsReport(
                rejects.listing(connection, import_id, limit), rejects.count(connection, import_id)
            )

    def _load(self, kind: Kind, files: Paths, given: dict[str, Any]) -> IngestReport:
        # Only loading needs DuckDB, which is slow to import.
        from quantab_platform.ingest.files.importing import FileImport
        from quantab_platform.ingest.files.input_file import display_name, require_file
        from quantab_platform.ingest.files.workspace import open_workspace

        progress = given.pop("progress", lambda done, total: None)
        if given.get("timestamp") is not None:
            given["timestamp"] = iso(parse_time(given["timestamp"]))
        options = ReadOptions(**given)
        paths = [files] if isinstance(files, str | os.PathLike) else [*files]
        for path in paths:
            require_file(path)
        reports: list[FileReport] = []
        for path in paths:
            progress(0, None)
            try:
                with open_workspace(display_name(path)) as space:
                    reports.append(FileImport(self._store, space, kind, path, options).run(progress))
            except InputError as error:
                if not reports:
                    raise
                raise InputError(
                    f"{error}\nThe files before it are stored, up to {reports[-1].source}. "
                    "Loading them again with the same options adds nothing."
                ) from error
        total = sum((report.counts for report in reports), RowCounts())
        ignored = dict.fromkeys(name for report in reports for name in report.ignored_columns)
        return IngestReport(**total.to_dict(), ignored_columns=[*ignored], files=reports)


def _several(names: str | Iterable[str] | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names or ()))
