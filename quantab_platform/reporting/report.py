"""Everything about one experiment that a reader needs, and the files that it can be written as."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantab_platform.analysis.guardrails import evaluate
from quantab_platform.analysis.model import Analysis, Request
from quantab_platform.analysis.results import save
from quantab_platform.analysis.run import compute
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.text import check_choice
from quantab_platform.errors import InputError
from quantab_platform.lifecycle.files import writing
from quantab_platform.reporting import curves, sentences, spreadsheet
from quantab_platform.reporting.record import Record, read_record
from quantab_platform.stats.results import Method
from quantab_platform.store import definitions
from quantab_platform.store.database import Store

MEDIA_TYPES = {"html": "text/html", "csv": "text/csv", "json": "application/json"}
_MOST_HIGHLIGHTS = 3


@dataclass(frozen=True, kw_only=True)
class Report:
    """`look` has the guardrails as they are now, and is the analysis itself where none apply.

    `record` is what earlier looks and checks found.
    """

    experiment: Experiment
    analysis: Analysis
    look: Analysis
    record: Record

    @property
    def verdict(self) -> sentences.Verdict:
        return sentences.verdict(self.analysis, self.look)

    @property
    def summary(self) -> str:
        """The verdict, with the method behind its numbers."""
        verdict = self.verdict
        return verdict.sentence + (f" Method: {verdict.result.method.name}." if verdict.result else "")

    @property
    def highlights(self) -> list[tuple[str, Method]]:
        """What to know beside the verdict: other clear changes, and harm that only a curve shows."""
        analysis, verdict = self.analysis, self.verdict
        if verdict.result is None or not (analysis.trustworthy and self.look.trustworthy):
            return []
        found = [
            (sentences.describe(result, metric, named=True), result.method)
            for result in sentences.ranked(analysis)
            if sentences.comparison(result) != sentences.comparison(verdict.result)
            and sentences.tone(result, metric := sentences.metric_of(analysis, result)) in sentences.CLEAR
        ][:_MOST_HIGHLIGHTS]
        if verdict.tone not in ("breached", "worse"):
            found += [
                (view.sentence, view.curve.method) for view in curves.views(analysis) if view.shows_harm
            ]
        return found

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict.to_dict(),
            **self.analysis.to_dict(),
            "guardrails": [standing.to_dict() for standing in self.look.standings],
            **self.record.to_dict(),
        }

    def render(self, format: str = "html") -> bytes:
        check_choice("format", format, MEDIA_TYPES)
        if format == "json":
            return json.dumps(self.to_dict(), indent=2, allow_nan=False).encode() + b"\n"
        if format == "csv":
            return spreadsheet.render(self.analysis, self.look)
        from quantab_platform.reporting.html import report_page

        return report_page(self).encode()

    def write(self, path: str | Path, format: str | None = None) -> None:
        """Write in the given format, or in the one that the file's extension names."""
        content = self.render(format_for(path, format))
        with writing(path):
            Path(path).write_bytes(content)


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


def build_report(
    store: Store, key: str, by: str | None = None, phase: int | None = None, *, keep: bool = True
) -> Report:
    """With `keep`, the report's analysis is stored, so that it can be verified later."""
    analysis = compute(store, key, Request(by=by and by.lower(), phase=phase, curves=True))
    with store.read() as connection:
        experiment = definitions.experiment(connection, key, analysis.commit)
        record = read_record(connection, experiment, analysis)
    look = analysis
    if experiment.guardrails and analysis.phase == experiment.phase_count:
        look = evaluate(store, key)
        look = replace(look, standings=tuple(map(record.latched, look.standings)))
    if keep:
        with store.write() as commit:
            analysis = save(commit, analysis)
    return Report(experiment=experiment, analysis=analysis, look=look, record=record)
