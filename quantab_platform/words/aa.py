"""A/A checks in words."""

from quantab_platform.domain.text import counted
from quantab_platform.stats.aa.result import AACheck
from quantab_platform.words.numbers import percent
from quantab_platform.words.sentences import describe_method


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


def bins(check: AACheck) -> list[tuple[str, int]]:
    """The histogram's counts, each under its range of p-values."""
    size = len(check.histogram)
    return [(f"p from {n / size:g} to {(n + 1) / size:g}", count) for n, count in enumerate(check.histogram)]


def aa_facts(check: AACheck) -> list[tuple[str, str]]:
    facts = [("data", f"{counted(check.users, 'user')}, {counted(check.events, 'event')}")]
    if share := check.method.parameters.get("user_sample"):
        facts.append(("sample", f"{percent(share, 2)} of the users, each taken whole and at random"))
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
