"""How much longer a running experiment needs, in sentences."""

import math

from quantab_platform.analysis.model import Analysis, Need
from quantab_platform.analysis.outlook import POWER
from quantab_platform.domain.text import counted
from quantab_platform.words import sentences
from quantab_platform.words.numbers import Scale, percent


def describe_outlook(analysis: Analysis) -> list[str]:
    """The time left, then a sentence for each deciding measure that shows no change yet."""
    outlook = analysis.outlook
    if outlook is None:
        return []
    days = math.ceil(outlook.days or 0)
    opening = {
        "end": f"About {counted(days, 'more day')}, until its declared end.",
        "visible": f"About {counted(days, 'more day')} at this pace."
        if days
        else "None, unless a smaller change matters: there is already data enough for one worth finding.",
        "decided": "None: every deciding measure already shows a change.",
        "out-of-reach": "Out of reach: a year at this pace would not be enough. Raise the coverage, or stop.",
        "unknown": "There is too little data to say yet.",
    }[outlook.until]
    caveat = f"A real change of such a size shows {percent(POWER, 0)} of the time, and there may be none."
    return [opening, *(_need(analysis, need) for need in outlook.needs), *([caveat] if outlook.needs else [])]


def _need(analysis: Analysis, need: Need) -> str:
    [result] = [
        each
        for each in analysis.results
        if (f"{each.metric}:{each.statistic}", each.treatment.variant) == (need.measure, need.variant)
    ]
    scale = Scale.of(result, sentences.metric_of(analysis, result))
    name = f"{need.measure} in {need.variant}"
    seen = result.difference.estimate if result.difference else 0
    so_far = f"the {scale.change(seen)} seen so far"
    if need.detectable is not None:
        size = scale.change(need.detectable, signed=False)
        side = "is larger" if abs(seen) >= need.detectable else "is too small"
        return f"{name} could show a change of {size} by then; {so_far} {side}."
    parts = [f"{so_far} {_wait(need.seen_days)}"]
    if need.worth_finding:
        parts.append(
            f"a change of {scale.change(need.worth_finding, signed=False)} {_wait(need.worth_finding_days)}"
        )
    return f"For {name}, {', and '.join(parts)}."


def _wait(days: int | None) -> str:
    if days is None:
        return "could not show within a year"
    return f"could show in about {counted(days, 'day')}" if days else "could show by now"
