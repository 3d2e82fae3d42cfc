"""An analysis's segments, regrouped so that each comparison can be read across the dimension's values."""

from collections import defaultdict
from dataclasses import dataclass

from quantab_platform.analysis.model import Analysis
from quantab_platform.stats.results import Result
from quantab_platform.words.sentences import measure_name, pairing

NOT_SET = "(not set)"
# Every cell has these notes, so the heading says them once.
SHARED_NOTES = ("exploratory", "untrustworthy")


@dataclass(frozen=True)
class Breakdown:
    """One measure and one treatment, with a result for each value of the dimension."""

    dimension: str
    cells: list[tuple[str, Result]]

    @property
    def first(self) -> Result:
        return self.cells[0][1]

    @property
    def title(self) -> str:
        return f"{measure_name(self.first)} by {self.dimension}, {pairing(self.first)}"


def breakdowns(analysis: Analysis) -> list[Breakdown]:
    groups = defaultdict(list)
    for segment in analysis.segments:
        for result in segment.results:
            group = segment.dimension, measure_name(result), result.treatment.variant
            groups[group].append((segment.value or NOT_SET, result))
    return [Breakdown(dimension, cells) for (dimension, _, _), cells in groups.items()]
