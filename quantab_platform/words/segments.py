"""An analysis's segments, regrouped so that each comparison can be read across the dimension's values."""

from collections import defaultdict
from dataclasses import dataclass

from quantab_platform.analysis.model import Analysis, SegmentTest
from quantab_platform.stats.results import Result
from quantab_platform.words.numbers import p_statement
from quantab_platform.words.sentences import measure_name, pairing

NOT_SET = "(not set)"
# Every cell has these notes, so the heading says them once.
SHARED_NOTES = ("exploratory", "untrustworthy")


@dataclass(frozen=True)
class Breakdown:
    """One measure and one treatment, with a result for each value of the dimension."""

    dimension: str
    cells: list[tuple[str, Result]]
    test: SegmentTest | None = None

    @property
    def differs(self) -> bool:
        return self.test is not None and self.test.p_value < self.test.alpha

    @property
    def finding(self) -> str:
        """Whether the segments really differ."""
        parts = "days" if self.dimension == "day" else "segments"
        if self.test is None:
            return f"Too few {parts} have a result to tell whether they differ."
        found = "differs" if self.differs else "does not clearly differ"
        return (
            f"The effect {found} among these {self.test.segments} {parts} "
            f"({p_statement(self.test.p_value)}, Cochran's Q)."
        )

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
            values = segment.where.values() or [segment.value]
            groups[group].append((", ".join(value or NOT_SET for value in values), result))
    tests = {(test.measure, test.variant): test for test in analysis.segment_tests}
    return [
        Breakdown(dimension.replace(",", ", "), cells, tests.get((measure, variant)))
        for (dimension, measure, variant), cells in groups.items()
    ]
