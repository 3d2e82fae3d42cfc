"""A/A checks in words."""

from typing import TYPE_CHECKING

from quantab_platform.reporting.layout import INDENT, fields, paragraphs, wrap
from quantab_platform.reporting.numbers import counted, percent
from quantab_platform.reporting.sentences import describe_method
from quantab_platform.stats.aa_result import AACheck

if TYPE_CHECKING:
    from quantab_platform.analysis.aa import AAReport

_BLOCKS = "_▁▂▃▄▅▆▇█"


def describe_aa(check: AACheck) -> str:
    """Say how often the method found a difference where there was none, and what that means."""
    if check.rate_interval is None or check.status == "insufficient-data":
        return f"No verdict. {check.reason}"
    rate = check.rate_interval
    found = (
        f"{check.method.name} found a difference in {percent(rate.estimate)} of "
        f"{counted(check.splits, 'random split')} (between {percent(rate.low)} and {percent(rate.high)})"
    )
    promise = f"{100 * check.alpha:g}%"
    if check.status == "fail":
        return f"{found}, well above the {promise} that it promises. Do not trust it on this data."
    return f"{found}, against a promise of at most {promise}."


def aa_facts(check: AACheck) -> list[tuple[str, str]]:
    facts = [("data", f"{counted(check.users, 'user')}, {counted(check.events, 'event')}")]
    if share := check.method.parameters.get("user_sample"):
        facts.append(("sample", f"{percent(share, 2)} of the arm's users, taken whole by a hash of their id"))
    if check.fails_at is not None and check.splits:
        limit = (
            f"{check.fails_at:,} would fail" if check.fails_at <= check.splits else "too few splits to fail"
        )
        facts.append(("count", f"{counted(check.hits, 'false positive')}; {limit}"))
    if check.naive_rate is not None and check.method.name != "naive":
        facts.append(
            ("naive", f"{percent(check.naive_rate)} on the same splits, treating events as independent")
        )
    return [*facts, ("method", f"{describe_method(check.method, shared=True)}, seed {check.seed}")]


def render_aa(report: "AAReport") -> str:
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
