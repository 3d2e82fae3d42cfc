"""Variants by measures: each comparison's result beside its guardrail."""

from dataclasses import dataclass

from quantab_platform.analysis.model import Analysis, Standing
from quantab_platform.domain.metric import Metric
from quantab_platform.stats.results import Result
from quantab_platform.words import sentences


@dataclass(frozen=True)
class Cell:
    """One measure in one treatment. Where only a guardrail names it, `result` is the guardrail's."""

    result: Result
    tone: sentences.Tone | None
    standing: Standing | None

    @property
    def variant(self) -> str:
        return self.result.treatment.variant


@dataclass(frozen=True)
class Row:
    """One measure, with a cell for each treatment."""

    measure: str
    metric: Metric
    cells: list[Cell]

    @property
    def is_analysed(self) -> bool:
        return self.cells[0].tone is not None

    @property
    def standings(self) -> list[Standing]:
        return [cell.standing for cell in self.cells if cell.standing]

    @property
    def role(self) -> str:
        """What the measure is for: `decides, guardrail 5%`."""
        roles = [role(self.cells[0].result)] if self.is_analysed else []
        return ", ".join([*roles, *(f"guardrail {each.guardrail.tolerance}" for each in self.standings[:1])])


def role(result: Result) -> str:
    return next((code for code in ("watched", "exploratory") if result.note(code)), "decides")


def rows(analysis: Analysis, look: Analysis | None = None) -> list[Row]:
    """The analysis's measures, then those that only the look has."""
    standings = {each.subject: each for each in look.standings} if look else {}
    metrics = {**(look.metrics if look else {}), **analysis.metrics}
    withheld = not (analysis.trustworthy and (look or analysis).trustworthy)
    cells = [
        Cell(
            result,
            sentences.tone(result, metrics[str(result.metric)], withheld=withheld),
            standings.pop(sentences.comparison(result), None),
        )
        for result in analysis.results
    ]
    found: dict[str, Row] = {}
    for cell in (*cells, *(Cell(each.result, None, each) for each in standings.values())):
        name = sentences.measure_name(cell.result)
        found.setdefault(name, Row(name, metrics[str(cell.result.metric)], [])).cells.append(cell)
    return list(found.values())
