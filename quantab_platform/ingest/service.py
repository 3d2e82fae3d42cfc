"""`Platform.ingest`: load files and tables, list and undo those loads, and look at rejected rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from quantab_platform.domain.batch import Kind
from quantab_platform.domain.codec import Document
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.times import iso, parse_time
from quantab_platform.errors import InputError
from quantab_platform.ingest.files.options import ReadOptions, several
from quantab_platform.ingest.writing import RowCounts
from quantab_platform.store.database import Store
from quantab_platform.store.events import rejects
from quantab_platform.store.imports import imports, undo

if TYPE_CHECKING:
    from quantab_platform.ingest.files.importing import FileReport, Progress

# A path, a pandas, Polars or Arrow table, or a list of those.
Inputs = Any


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
        files: Inputs,
        *,
        metric: str | Iterable[str] | None = None,
        dimensions: str | Iterable[str] = (),
        decimal: str | None = None,
        row_per_user: bool = False,
        **options: Unpack[FileOptions],
    ) -> IngestReport:
        """Load files or tables of events. Unreadable rows are kept as rejects; an unreadable file raises."""
        own = {"metrics": several(metric), "dimensions": several(dimensions), "decimal": decimal}
        return self._load("events", files, {**own, "row_per_user": row_per_user, **options})

    def exposures(self, files: Inputs, **options: Unpack[FileOptions]) -> IngestReport:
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

    def _load(self, kind: Kind, files: Inputs, given: dict[str, Any]) -> IngestReport:
        # Only loading needs DuckDB, which is slow to import.
        from quantab_platform.ingest.files.importing import FileImport
        from quantab_platform.ingest.files.readers.frames import is_frame
        from quantab_platform.ingest.files.staging import name_of
        from quantab_platform.ingest.files.workspace import open_workspace

        progress = given.pop("progress", lambda done, total: None)
        if given.get("timestamp") is not None:
            given["timestamp"] = iso(parse_time(given["timestamp"]))
        options = ReadOptions(**given)
        is_one = (
            is_frame(files) or isinstance(files, str | bytes | Mapping) or not isinstance(files, Iterable)
        )
        inputs = [(name_of(each), each) for each in ([files] if is_one else files)]
        reports: list[FileReport] = []
        for name, each in inputs:
            progress(0, None)
            try:
                with open_workspace(name) as space:
                    reports.append(FileImport(self._store, space, kind, each, options).run(progress))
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
