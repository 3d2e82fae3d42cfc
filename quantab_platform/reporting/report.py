"""Building a report, and the files that it can be written as."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from quantab_platform.analysis.context import Context, open_context
from quantab_platform.analysis.model import Analysis, Request
from quantab_platform.analysis.run import compute_in, save
from quantab_platform.analysis.segments import DAY
from quantab_platform.domain.metric import Measure
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.text import check_choice
from quantab_platform.errors import InputError, writing
from quantab_platform.reporting import spreadsheet
from quantab_platform.reporting.advising import fresh_look, fresh_recommendation
from quantab_platform.reporting.content import ReportContent
from quantab_platform.reporting.timeline import read_timeline
from quantab_platform.store.database import Store
from quantab_platform.words.sentences import measure_name

MEDIA_TYPES = {"html": "text/html", "csv": "text/csv", "json": "application/json"}


class Report(Shown, ReportContent):
    """A report that can be rendered as HTML, CSV or JSON."""

    def render(self, format: str = "html") -> bytes:
        check_choice("format", format, MEDIA_TYPES)
        if format == "json":
            return json.dumps(self.to_dict(), indent=2, allow_nan=False).encode() + b"\n"
        if format == "csv":
            return spreadsheet.render(self)
        from quantab_platform.reporting.html.pages import report_page

        return report_page(self).encode()

    def write(self, path: str | Path, format: str | None = None) -> None:
        """Write in the given format, or in the one that the file's extension names."""
        content = self.render(format_for(path, format))
        with writing(path):
            _replace(Path(path), content)


def _replace(path: Path, content: bytes) -> None:
    """Write the file whole or not at all, so that a full disk costs no earlier report."""
    target = path.resolve()
    if path.exists() and not (target.is_file() and os.access(target.parent, os.W_OK)):
        # A pipe or a device cannot be replaced, nor can a file in another's folder.
        path.write_bytes(content)
        return
    with TemporaryDirectory(prefix=".report-", dir=target.parent) as scratch:
        partial = Path(scratch, "report")
        partial.write_bytes(content)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)


def format_for(path: str | Path | None, format: str | None = None) -> str:
    if format is not None:
        check_choice("format", format.lower(), MEDIA_TYPES)
        return format.lower()
    extension = "html" if path in (None, "-") else Path(str(path)).suffix.lower().removeprefix(".")
    if extension not in (*MEDIA_TYPES, "htm"):
        raise InputError(
            f"Cannot tell a format from {str(path)!r}. End it in .html, .csv or .json, or add --format."
        )
    return "html" if extension == "htm" else extension


def build_report(store: Store, key: str, request: Request | None = None, *, keep: bool = True) -> Report:
    """With `keep`, the report's analysis is stored, so that it can be verified later."""
    request = replace(request or Request(), curves=True)
    with open_context(store, key, request) as context:
        experiment, analysis, look = context.experiment, compute_in(context), fresh_look(context)
        is_whole = analysis.kind == "analysis"
        recommendation = fresh_recommendation(
            context, analysis if is_whole else _beside(context, Request()), look
        )
        analysis = replace(analysis, recommendation=recommendation if is_whole else None)
        look = look if look and look.phase == analysis.phase else analysis
        record = read_timeline(context.connection, experiment, analysis, look)
        daily = _by_day(context, analysis)
    if keep:
        with store.write() as commit:
            analysis = save(commit, analysis)
    return Report(
        experiment=experiment,
        recommendation=recommendation,
        analysis=analysis,
        look=look,
        daily=daily,
        record=record,
    )


def _by_day(context: Context, analysis: Analysis) -> Analysis | None:
    """The effect on each day. A warehouse would run queries for every one, so there it must be asked for."""
    experiment = context.experiment
    if experiment.source:
        return analysis if analysis.request.by == DAY else None
    # A guardrail's metric may be defined by a filter that contradicts the one asked for.
    measures = () if analysis.request.where else tuple(map(str, experiment.all_measures))
    known = [Measure.parse(measure_name(result)) for result in analysis.results]
    return _beside(context, replace(analysis.request, by=DAY, measures=measures, curves=False), known)


def _beside(context: Context, request: Request, known: Sequence[Measure] = ()) -> Analysis:
    with context.beside(request) as other:
        return compute_in(other, known=known)
