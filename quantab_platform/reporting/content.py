"""Everything about one experiment that a reader needs, whatever the format."""

from dataclasses import dataclass
from typing import Any

from quantab_platform.analysis.model import Analysis
from quantab_platform.domain.experiment import Experiment
from quantab_platform.reporting.timeline import Timeline
from quantab_platform.stats.results import Method
from quantab_platform.words import curves, sentences

_MOST_HIGHLIGHTS = 3


@dataclass(frozen=True, kw_only=True)
class ReportContent:
    """An experiment's results, guardrails and past.

    `look` has the guardrails as they are now, and is the analysis itself where none apply.
    `record` is what earlier looks and checks found.
    """

    experiment: Experiment
    analysis: Analysis
    look: Analysis
    record: Timeline

    @property
    def verdict(self) -> sentences.Verdict:
        return sentences.verdict(self.analysis, self.look)

    @property
    def summary(self) -> str:
        """The verdict, with the method behind its numbers."""
        verdict = self.verdict
        return verdict.sentence + (f" Method: {verdict.method}." if verdict.method else "")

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
