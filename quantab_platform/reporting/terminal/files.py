"""What came of a file or a table, as plain text: its load, or its comparison."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantab_platform.domain.batch import Reject
from quantab_platform.domain.text import counted
from quantab_platform.ingest.files.layout import listed
from quantab_platform.reporting.terminal.layout import INDENT, Text, paragraphs

if TYPE_CHECKING:
    from quantab_platform.ingest.files.comparison import Comparison
    from quantab_platform.ingest.files.importing import FileReport
    from quantab_platform.ingest.service import IngestReport

_SHOWN_REJECTS = 10


def render_ingest(report: "IngestReport") -> Text:
    return paragraphs([line for file in report.files for line in _load(file)] or ["No file was given."])


def render_comparison(comparison: "Comparison", *, with_rejects: bool = True) -> Text:
    # A load has no use for the words of results, which are slow to import.
    from quantab_platform.reporting.terminal.results import render_results

    return paragraphs(
        *render_results([*comparison.results, *comparison.references]).blocks,
        *([note] for note in comparison.notes),
        left_out(comparison) if with_rejects else [],
    )


def left_out(comparison: "Comparison") -> list[str]:
    """The rows that a comparison could not read, if there are any."""
    if not comparison.rejected:
        return []
    heading = f"Unreadable rows of {comparison.source}, left out of these results: {comparison.rejected:,}"
    return [heading, *_rejects(comparison.rejects[:_SHOWN_REJECTS], comparison.rejected)]


def _load(file: "FileReport") -> list[str]:
    counts, ignored = file.counts, listed(file.ignored_columns)
    remarks = (
        counts.rejected and f"See the rejected rows with `quantab rejects --import {file.import_id}`.",
        counts.exposures and f"Exposures recorded from the same rows: {counts.exposures:,}.",
        counts.erased and f"Rows of erased users, not stored: {counts.erased:,}.",
        file.resumed
        and f"Completed an interrupted load, which had got through {counted(file.resumed, 'row')}.",
        ignored
        and f"Ignored columns: {ignored}."
        + (" Keep one with --dimension NAME." if file.kind == "events" else ""),
        *file.notes,
    )
    return [
        f"{file.source} ({file.kind}, import {file.import_id}): {counts.accepted:,} accepted, "
        f"{counted(counts.duplicates, 'duplicate')}, {counts.rejected:,} rejected",
        *_rejects(file.first_rejects, counts.rejected),
        *(f"{INDENT}{remark}" for remark in remarks if remark),
    ]


def _rejects(shown: Sequence[Reject], total: int) -> list[str]:
    lines = [f"{INDENT}line {reject.line:,}: {reject.reason}" for reject in shown]
    return lines + ([f"{INDENT}and {total - len(shown):,} more"] if total > len(shown) else [])
