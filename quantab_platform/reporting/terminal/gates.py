"""A gate's decision and a report's recommendation as plain text, each with the analysis behind it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantab_platform.reporting.terminal.layout import Text, paragraphs, wrap
from quantab_platform.reporting.terminal.results import recommendation_lines, render_analysis

if TYPE_CHECKING:
    from quantab_platform.guardrails.gate import Gate
    from quantab_platform.reporting.content import ReportContent


def render_gate(gate: "Gate") -> Text:
    analysis, decision = gate.analysis, gate.decision.upper()
    look: list[Sequence[str]] = list(render_analysis(analysis).blocks) if analysis.standings else []
    if look and not gate.passed and all(each.state == "safe" for each in analysis.standings):
        # Its verdict would open a refusal with "safely within the tolerance".
        look[0] = [wrap(f"{analysis.experiment}: {decision}, for a reason other than its guardrails.")]
    reasons = " ".join(gate.reasons) or "Every guardrail is safe, and the data is fresh and healthy."
    return paragraphs(*look, [wrap(f"{decision}: {reasons}")])


def render_report(report: "ReportContent") -> Text:
    """A report on a part of an experiment opens with the recommendation for the whole, too."""
    _, *findings = render_analysis(report.analysis).blocks
    return paragraphs(recommendation_lines(report.experiment.key, report.recommendation), *findings)
