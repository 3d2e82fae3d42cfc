"""A/A checks as plain text."""

from typing import TYPE_CHECKING

from quantab_platform.reporting.terminal.layout import INDENT, Text, fields, paragraphs, wrap
from quantab_platform.stats.aa.result import AACheck
from quantab_platform.words.aa import aa_facts, describe_aa

if TYPE_CHECKING:
    from quantab_platform.analysis.aa import AAReport

_BLOCKS = "_▁▂▃▄▅▆▇█"


def render_aa(report: "AAReport") -> Text:
    whom = (
        "all users" if report.experiment is None else f"the users in {report.variant} of {report.experiment}"
    )
    return paragraphs([wrap(f"A/A check on {whom}.")], *map(_check, report.checks), _consequence(report))


def _check(check: AACheck) -> list[str]:
    *facts, method = aa_facts(check)
    if tallest := max(check.histogram, default=0):
        bars = "".join(_BLOCKS[-(-count * (len(_BLOCKS) - 1) // tallest)] for count in check.histogram)
        facts.append(("p-values", f"0 {bars} 1, which should be level"))
    title = f"{check.metric}:{check.statistic}: {check.status.upper()}"
    return [wrap(title), wrap(describe_aa(check), INDENT), *fields([*facts, method])]


def _consequence(report: "AAReport") -> list[str]:
    if report.experiment is None:
        return []
    if any(check.status == "fail" for check in report.binding):
        return [wrap("Recorded. The experiment's results are marked untrustworthy until a check passes.")]
    if len(report.binding) == len(report.checks):
        return ["Recorded in the experiment's health."]
    return [
        wrap(
            "Only checks of the experiment's own measures and methods, at 1,000 splits or more, are recorded."
        )
    ]
