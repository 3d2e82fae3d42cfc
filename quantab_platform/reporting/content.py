"""Everything about one experiment that a reader needs, whatever the format."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from quantab_platform.analysis.model import Analysis, Segment
from quantab_platform.analysis.recommendation import Recommendation
from quantab_platform.domain.codec import encode
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.metric import Metric
from quantab_platform.reporting import grid
from quantab_platform.reporting.timeline import Timeline
from quantab_platform.words import segments, sentences
from quantab_platform.words.numbers import levelling


@dataclass(frozen=True, kw_only=True)
class ReportContent:
    """An experiment's results, guardrails and past.

    The `recommendation` is of the whole experiment as it is now, whatever part the `analysis` is of.
    `look` has the guardrails as they are now, and is the analysis itself where none apply.
    `daily` is the analysis by day, of the guardrails' measures too. It need not repeat the results of the
    `analysis`. `record` is what happened before.
    """

    experiment: Experiment
    recommendation: Recommendation
    analysis: Analysis
    look: Analysis
    daily: Analysis | None
    record: Timeline

    @property
    def verdict(self) -> sentences.Verdict:
        return sentences.verdict(self.analysis, self.look)

    @property
    def is_withheld(self) -> bool:
        return not (self.analysis.trustworthy and self.look.trustworthy)

    @cached_property
    def metrics(self) -> dict[str, Metric]:
        sources = filter(None, (self.daily, self.look, self.analysis))
        return {name: metric for source in sources for name, metric in source.metrics.items()}

    @cached_property
    def rows(self) -> list[grid.Row]:
        """Guardrails judge all events, so they do not stand beside the results of a part."""
        return grid.rows(self.analysis, None if self.analysis.request.is_narrowed else self.look)

    @property
    def has_adjusted_levels(self) -> bool:
        return any(levelling(cell.result, row.metric) for row in self.rows for cell in row.cells)

    @cached_property
    def days(self) -> list[segments.Breakdown]:
        """Each comparison that has a result on two days or more."""
        found = segments.breakdowns(self.daily) if self.daily else []
        return [each for each in found if sum(bool(result.difference) for _, result in each.cells) > 1]

    @cached_property
    def harmed(self) -> list[tuple[Analysis, Segment]]:
        """The segments that carry a harm, each with the analysis that found it."""
        found: dict[tuple[str, str], tuple[Analysis, Segment]] = {}
        for analysis in filter(None, (self.analysis, self.daily)):
            for segment in () if self.is_withheld else analysis.harmed:
                found.setdefault(sentences.comparison(segment.results[0]), (analysis, segment))
        return list(found.values())

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict.to_dict(),
            **self.analysis.to_dict(),
            "recommendation": self.recommendation.to_dict(),
            "harmed": [segment.to_dict() for _, segment in self.harmed],
            "days": encode(self.daily.segments if self.daily else ()),
            "day_tests": encode(self.daily.segment_tests if self.daily else ()),
            "guardrails": [standing.to_dict() for standing in self.look.standings],
            **self.record.to_dict(),
        }
