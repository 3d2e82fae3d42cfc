"""An analysis as CSV: a row for each result, segment and guardrail."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from quantab_platform.analysis.model import Analysis
from quantab_platform.domain.text import printable
from quantab_platform.domain.times import iso
from quantab_platform.stats.results import Result
from quantab_platform.words import sentences
from quantab_platform.words.numbers import is_share

_ARM_FIELDS = ("variant", "users", "events", "estimate")
_BOUNDS = ("estimate", "low", "high")
_NESTED = {
    "control": _ARM_FIELDS,
    "treatment": _ARM_FIELDS,
    "difference": _BOUNDS,
    "relative": _BOUNDS,
    "method": ("name", "version", "horizon"),
}
COLUMNS = (
    *("experiment", "kind", "dimension", "segment", "metric", "statistic", "unit", "status", "verdict"),
    *(f"{group}_{name}" for group, names in _NESTED.items() for name in names),
    *("p_value", "alpha", "tolerance", "state", "trustworthy", "exploratory", "summary", "notes"),
    *("analysis", "analysed"),
)
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def render(analysis: Analysis, look: Analysis) -> bytes:
    text = io.StringIO()
    # Quoted text stays one cell even where a spreadsheet also splits on semicolons.
    writer = csv.DictWriter(text, COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in _rows(analysis, look))
    # Without a byte-order mark, Excel reads UTF-8 as the local code page.
    return text.getvalue().encode("utf-8-sig")


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _rows(analysis: Analysis, look: Analysis) -> Iterator[dict[str, Any]]:
    for result in analysis.results:
        yield _row(analysis, "result", result)
    for segment in analysis.segments:
        for result in segment.results:
            yield _row(analysis, "segment", result) | {
                "dimension": segment.dimension,
                "segment": segment.value,
            }
    for standing in look.standings:
        metric, withheld = sentences.metric_of(look, standing.result), not look.trustworthy
        yield _row(look, "guardrail", standing.result) | {
            "tolerance": str(standing.guardrail.tolerance),
            "state": standing.state,
            "summary": sentences.describe_standing(standing, metric, withheld=withheld),
        }


def _row(analysis: Analysis, kind: str, result: Result) -> dict[str, Any]:
    body, metric, withheld = result.to_dict(), sentences.metric_of(analysis, result), not analysis.trustworthy
    return {
        **{name: value for name, value in body.items() if name in COLUMNS},
        **{
            f"{group}_{name}": body[group][name]
            for group, names in _NESTED.items()
            if body[group]
            for name in names
        },
        "experiment": analysis.experiment,
        "kind": kind,
        "unit": "share of users" if is_share(result.statistic) else metric and metric.unit,
        "verdict": sentences.tone(result, metric, withheld=withheld),
        "trustworthy": analysis.trustworthy,
        "exploratory": sentences.is_exploratory(result),
        "summary": sentences.describe(result, metric, withheld=withheld),
        "notes": " ".join(note.message for note in result.notes),
        "analysis": analysis.id,
        "analysed": iso(analysis.created),
    }
