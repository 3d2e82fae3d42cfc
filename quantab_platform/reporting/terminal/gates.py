"""A gate's decision and a report's verdict as plain text, each with the analysis behind it."""

from typing import TYPE_CHECKING

from quantab_platform.reporting.terminal.layout import Text, paragraphs, wrap
from quantab_platform.reporting.terminal.results import render_analysis

if TYPE_CHECKING:
    from quantab_platform.guardrails.gate import Gate
    from quantab_platform.reporting.content import ReportContent


def render_gate(gate: "Gate") -> Text:
    look = render_analysis(gate.analysis).blocks if gate.analysis.standings else ()
    reasons = " ".join(gate.reasons) or "Every guardrail is safe, and the data is fresh and healthy."
    return paragraphs(*look, [wrap(f"{gate.decision.upper()}: {reasons}")])


def render_report(report: "ReportContent") -> Text:
    """The report's summary knows of the guardrails too, so it replaces the analysis's own verdict."""
    _, *findings = render_analysis(report.analysis).blocks
    return paragraphs([wrap(report.summary)], *findings)
