"""Why one of a guardrail's views decided, in a sentence."""

import math
from collections.abc import Sequence
from datetime import datetime

from quantab_platform.analysis.model import Analysis, Standing
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.text import counted, shell_word
from quantab_platform.domain.times import brief_time
from quantab_platform.stats.results import Result
from quantab_platform.words import sentences
from quantab_platform.words.numbers import Scale, percent

UNADJUSTED = (
    "It is within the tolerance once adjusted for history, but not "
    "yet without that. History can already hold "
    "the treatment, so both must agree."
)
UNBALANCED = (
    "That is without history, which already differed between the variants and may hold the treatment."
)
NO_RATE = "A tolerance in pp needs values that are all 0 or 1, and these are not. Give one such as 5%."
NO_EVENTS = "Control has none of it yet, so a loss could not show. Check that its events arrive."
NO_RATIO = (
    "No percentage of control's figure can be safe while that is 0. Give an amount, such as 0.5pp or 100ms."
)
_NAMES = {
    "whole": "every event in the experiment's window",
    "like-for-like": "every event, at the variants' common mix",
    "unadjusted": "every event, without adjusting for history",
    "missing-as-worst": "every event, with the missing ones counted as the worst",
}


def name(standing: Standing) -> str:
    """The view that decided, and which events it looks at."""
    return f"{standing.view}: {events(standing)}"


def events(standing: Standing) -> str:
    """The events that a standing's numbers are of."""
    return f"the events since {brief_time(standing.since)}" if standing.since else _NAMES[standing.view]


def describe(standing: Standing, metric: Metric, look: Analysis) -> str:
    """A guardrail against its tolerance, for a reader who also has the measure's own result.

    Its bounds are not that result's interval, so short of a breach it does not say whether there is a change.
    """
    if standing.state == "breached":
        return sentences.describe_standing(standing, metric, named=True, over=look.is_over)
    measure, variant = standing.subject
    subject, harm = f"The {standing.guardrail.tolerance} guardrail on {measure} in {variant}", standing.harm
    state = "safe" if standing.state == "safe" else "not shown to be safe" if look.is_over else "not yet safe"
    if not look.trustworthy or standing.result.note("untrustworthy"):
        return f"{subject} cannot be shown safe on data that failed a check."
    if harm is None or standing.since:
        return f"{subject} is {state}. {standing.why or standing.result.reason or ''}".strip()
    scale = sentences.harm_scale(standing, metric)
    most = "any amount" if math.isinf(harm.high) else scale.change(harm.high)
    size = f"the harm is about {scale.change(harm.estimate)}, and may be as much as {most}"
    if standing.state == "safe":
        size = f"the harm is at most {most}" if harm.high > 0 else "it does no harm"
    elif harm.estimate > standing.allowed_harm(metric):
        state = "probably exceeded, though not certainly"
    return f"{subject} is {state}: {size}. {standing.why or ''}".strip()


def recent(standing: Standing, metric: Metric) -> str:
    result, since = standing.result, brief_time(standing.since) if standing.since else ""
    control, treatment = result.control.estimate, result.treatment.estimate
    size = "past the tolerance"
    if control and treatment and min(control, treatment) > 0:
        fall, rise = sentences.direction_words(result.statistic, metric)
        adjective = {"slower": "slow", "longer": "long", "higher": "high"}[rise]
        ratio = treatment / control
        change = f"{percent(abs(ratio - 1), 0)} {rise if ratio > 1 else fall}"
        size = f"{ratio:.1f} times as {adjective}" if ratio >= 2 else change
    found = f"Since {since}, {result.statistic} is {size}, for {counted(result.treatment.users, 'user')}."
    return (
        found if standing.state == "breached" else f"{found} That is too early to call, and too bad to pass."
    )


def silence(
    metric: Metric, arms: Sequence[str], seen: Sequence[int], exposed: Sequence[int], since: datetime | None
) -> str:
    low, high = sorted((0, 1), key=lambda arm: seen[arm] / exposed[arm])
    return (
        f"{f'Since {brief_time(since)}, only' if since else 'Only'} "
        f"{seen[low]:,} of the {exposed[low]:,} users in "
        f"{arms[low]} sent any {metric.name}, against {seen[high]:,} of {exposed[high]:,} in {arms[high]} "
        "(sequential test on users)."
    )


def like_for_like(dimensions: Sequence[str], whole: Standing, metric: Metric) -> str:
    pooled = Scale.of(whole.result, metric).interval(whole.result.difference)
    return (
        "That is like for like: the variant also changed the mix of "
        f"{' and '.join(dimensions)}, so all events "
        f"together show {pooled}."
    )


def mix_caused(dimensions: Sequence[str]) -> str:
    return (
        f"The change in the mix of {' and '.join(dimensions)} caused it: "
        "like for like, it is within the tolerance."
    )


def not_yet_since(how: str, since: datetime) -> str:
    change = "The coverage rose" if how == "ramp" else "It was resumed"
    return f"{change} at {brief_time(since)}, and the events since then are not yet safe by themselves."


def fewer_events(key: str, control: float, treatment: float) -> str:
    return (
        f"The variant has {percent(1 - treatment / control)} fewer "
        "events a user. If the missing ones were "
        f"the worst, the harm may be past the tolerance. {_by_design(key)}"
    )


def fewer_of(key: str, result: Result) -> str:
    control, treatment = (arm.events / arm.users for arm in (result.control, result.treatment))
    return (
        f"{result.treatment.variant} has {percent(1 - treatment / control)} fewer {result.metric} events a "
        f"user, and the missing ones may be the worst. {_by_design(key)}"
    )


def body_slower(key: str, standing: Standing) -> str:
    return (
        f"The variant's fast events are slower while {standing.result.statistic} is not, which is how "
        f"abandoned loads look, and there are too few users to rule that out. {_by_design(key)}"
    )


def _by_design(key: str) -> str:
    return (
        f"If it needs fewer by design, run `quantab experiment set {shell_word(key)} --expect-fewer-events`."
    )
