"""Results in plain words. Sentences hold users' names as given, so escape them for the place they go."""

import math
import sys
from dataclasses import dataclass
from decimal import Decimal
from typing import ClassVar, Literal

from quantab_platform.analysis.model import Analysis, Segment, Standing, State
from quantab_platform.domain.codec import Document
from quantab_platform.domain.metric import Metric
from quantab_platform.domain.statistic import Statistic
from quantab_platform.domain.units import plain_number
from quantab_platform.stats.options import FAILED
from quantab_platform.stats.results import Interval, MassPoint, Method, Result
from quantab_platform.words.numbers import PROPORTION, Scale, confidence, is_share, percent, their_shares

Tone = Literal["breached", "withheld", "worse", "changed", "better", "unclear", "insufficient", "invalid"]

# In the order in which a reader needs to hear of them.
LABELS: dict[Tone, str] = {
    "breached": "Guardrail breached",
    "withheld": "Untrustworthy",
    "worse": "Worse",
    "changed": "Changed",
    "better": "Better",
    "unclear": "No clear change",
    "insufficient": "Not enough data",
    "invalid": "Invalid method",
}
STATES: dict[State, str] = {
    "breached": "Breached",
    "safe": "Safe",
    "watching": "Undecided",
    "insufficient-data": "Not enough data",
}
CLEAR = ("worse", "changed", "better")


@dataclass(frozen=True)
class Verdict(Document):
    """The one thing to say about an analysis, and the result that it rests on, if any."""

    tone: Tone
    sentence: str
    result: Result | None = None

    json_names: ClassVar = {"result": None}
    json_extras = ("method",)

    @property
    def method(self) -> str | None:
        return self.result.method.name if self.result else None


def tone(result: Result, metric: Metric | None = None, *, withheld: bool = False) -> Tone:
    if not result.method.valid:
        return "invalid"
    if withheld or result.note("untrustworthy"):
        return "withheld"
    if result.mass_point and result.mass_point.p_value < result.alpha:
        return judged(result.mass_point.difference.estimate, metric)
    if result.difference is None:
        return "insufficient"
    return judged(result.difference.estimate, metric) if _is_clear(result) else "unclear"


def is_exploratory(result: Result) -> bool:
    return result.note("exploratory") is not None


def describe(
    result: Result, metric: Metric | None = None, *, withheld: bool = False, named: bool = False
) -> str:
    """Say what a result shows: `p90 is 126 ms slower, between 11 and 241 ms.`

    With `named`, the sentence also gives the metric and the variant, so that it can stand alone.
    """
    withheld = withheld or result.note("untrustworthy") is not None
    return _finish(_clause(result, metric, withheld, named), result) + (
        "" if withheld else _caveat(result, metric)
    )


def state(result: Result, metric: Metric | None) -> str:
    """A result in a sentence that stands alone, for a reader who is told its caveats apart."""
    return _finish(_clause(result, metric, result.note("untrustworthy") is not None, named=True), result)


def like_for_like(result: Result, metric: Metric | None, *, named: bool = False) -> str:
    """What a result becomes at the variants' common mix, if the variant changed that."""
    if (alike := result.like_for_like) is None:
        return ""
    names = " and ".join(alike.method.parameters["within"])
    return f"The mix of {names} changed. Like for like, {_continuing(_clause(alike, metric, False, named))}."


def has_fewer_events(result: Result) -> bool:
    """Whether the variant's users clearly send fewer events than control's."""
    fewer = result.treatment.events * result.control.users < result.control.events * result.treatment.users
    return fewer and result.note("events-per-user") is not None


def severity(standing: Standing, metric: Metric) -> float:
    """A guardrail's harm as a multiple of its tolerance. A breach that has no size is the worst."""
    if standing.harm is None:
        return math.inf if standing.state == "breached" else 0
    return standing.harm.estimate / max(standing.allowed_harm(metric), sys.float_info.epsilon)


def describe_standing(
    standing: Standing,
    metric: Metric | None = None,
    *,
    withheld: bool = False,
    named: bool = False,
    over: bool = False,
) -> str:
    """Say what a guardrail shows, and how that stands to its tolerance. A breach is never withheld.

    `over` says that the window has closed, so that no more data is to be expected.
    """
    result, breached = standing.result, standing.state == "breached"
    guardrail = f"The {standing.guardrail.tolerance} guardrail on {_subject(result, metric, named)} is "
    if standing.since or (breached and not (result.difference or result.mass_point)):
        state = "breached" if breached else "not shown to be safe" if over else "not yet safe"
        return f"{_finish(guardrail + state, result)} {standing.why or result.reason}"
    withheld = withheld and not breached
    clause = _clause(result, metric, withheld, named)
    sentence = _finish(clause if withheld else clause + _against_tolerance(standing, metric, over), result)
    return (
        f"{sentence} {standing.why}"
        if standing.why
        else sentence + ("" if withheld else _caveat(result, metric))
    )


def describe_reach(standing: Standing, metric: Metric | None = None) -> str | None:
    """For an undecided guardrail, how large a harm would have shown by now."""
    if (
        standing.state != "watching"
        or standing.since
        or standing.detectable is None
        or math.isinf(standing.detectable)
    ):
        return None
    size = harm_scale(standing, metric).change(standing.detectable, signed=False)
    return f"With this much data, a harm of about {size} or more would breach."


def harm_scale(standing: Standing, metric: Metric | None = None) -> Scale:
    scale = Scale.relative() if standing.relative else Scale.for_result(standing.result, metric)
    return scale.fitted(standing.harm)


def describe_method(method: Method, alpha: float | None = None, *, shared: bool = False) -> str:
    """Name a method, with the settings that change how its numbers are to be read.

    A `shared` description heads several results, so it leaves out what may differ between them.
    """
    parameters = method.parameters
    parts = [
        f"{method.name} by {method.unit}" + ("" if method.valid else " (NOT VALID on this data)"),
        "always valid" if method.horizon == "anytime" else "fixed horizon",
    ]
    if alpha is not None:
        parts.append(f"{confidence(alpha)} {'one-sided bounds' if _is_one_sided(method) else 'interval'}")
    if (comparisons := parameters.get("correction", {}).get("family_size", 1)) > 1:
        parts.append(f"corrected for {comparisons:,} comparisons")
    if shared:
        return ", ".join(parts)
    if removed := parameters.get("variance_reduction"):
        parts.append(f"{percent(removed, 0)} of variance removed by history")
    if within := parameters.get("within"):
        parts.append(f"like for like by {' and '.join(within)}")
    if parameters.get("step"):
        parts.append(f"ties spread over a step of {parameters['step']:g}")
    if parameters.get("seed") is not None:
        parts.append(f"seed {parameters['seed']}")
    return ", ".join(parts)


def verdict(analysis: Analysis, look: Analysis | None = None) -> Verdict:
    """The most pressing finding: a breach, then data that cannot be trusted, then harm, then the rest.

    `look` is a look at the guardrails, for an analysis that is not one itself.
    """
    look = look or analysis
    if breaches := [each for each in look.standings if each.state == "breached"]:
        worst = max(breaches, key=lambda each: severity(each, look.metrics[each.guardrail.measure.metric]))
        sentence = describe_standing(worst, metric_of(look, worst.result), named=True)
        return Verdict("breached", sentence, worst.result)
    for problem in (*analysis.health.withholding, *look.health.withholding):
        return Verdict("withheld", f"No verdict: the data cannot be trusted. {problem.message}")
    for standing in analysis.standings:
        if standing.state != "safe" and standing.view not in ("whole", "unadjusted"):
            sentence = describe_standing(
                standing, metric_of(look, standing.result), named=True, over=look.is_over
            )
            return Verdict("unclear", sentence, standing.result)
    if not analysis.results:
        return Verdict("insufficient", "No verdict: there is nothing to compare.")
    # One safe guardrail must not speak for them all.
    undecided = {each.subject for each in look.standings if each.state != "safe"}
    result = min(
        ranked(analysis), key=lambda each: bool(analysis.standings) and comparison(each) not in undecided
    )
    metric = metric_of(analysis, result)
    if tone(result, metric) == "withheld":
        why = next(problem.message for problem in analysis.health.problems if problem.code == "rare-share")
        return Verdict("withheld", f"{describe(result, metric, named=True)} {why}", result)
    clause = _clause(result, metric, withheld=False, named=True)
    for standing in look.standings:
        is_telling = standing.subject in undecided or not undecided
        if standing.subject == comparison(result) and standing.view == "whole" and is_telling:
            clause += _against_tolerance(standing, metric, look.is_over)
    return Verdict(
        tone(result, metric),
        _finish(clause, result) + _caveat(result, metric) + where_harmed(analysis, result),
        result,
    )


def ranked(analysis: Analysis) -> list[Result]:
    """Deciding results before the others, and harm first. Equals keep the experiment's order."""

    def rank(result: Result) -> tuple[bool, int]:
        found = tone(result, metric_of(analysis, result))
        aside = is_exploratory(result) or found == "withheld" or (result.note("watched") and found != "worse")
        return bool(aside), list(LABELS).index(found)

    return sorted(analysis.results, key=rank)


def where_harmed(analysis: Analysis, result: Result) -> str:
    """A sentence to add, if one segment carries this result's harm."""
    found = (each for each in analysis.harmed if comparison(each.results[0]) == comparison(result))
    return "".join(f" {describe_harmed(analysis, segment)}" for segment in found)


def describe_harmed(analysis: Analysis, segment: Segment, *, named: bool = False) -> str:
    [found] = segment.results
    clause = _clause(found, metric_of(analysis, found), withheld=False, named=named)
    searched = found.method.parameters["segments_searched"]
    return (
        f"The harm is mostly where {segment.dimension} is {segment.value or 'not set'}: there, "
        f"{_continuing(clause)} (corrected for a search of {searched} segments)."
    )


def metric_of(analysis: Analysis, result: Result) -> Metric | None:
    return analysis.metrics.get(result.metric or "")


def measure_name(result: Result) -> str:
    return result.statistic if result.metric is None else f"{result.metric}:{result.statistic}"


def pairing(result: Result) -> str:
    return f"{result.treatment.variant} against {result.control.variant}"


def direction_words(statistic: str, metric: Metric | None) -> tuple[str, str]:
    """What to call a fall, and a rise."""
    if metric is None or is_share(statistic) or not metric.is_time:
        return "lower", "higher"
    return ("faster", "slower") if metric.better == "lower" else ("shorter", "longer")


def comparison(result: Result) -> tuple[str, str]:
    return measure_name(result), result.treatment.variant


def _is_one_sided(method: Method) -> bool:
    return bool(method.parameters.get("alternative", "two-sided") != "two-sided")


def _is_clear(result: Result) -> bool:
    # A one-sided p-value looks only for harm, so there the bounds alone can show an improvement.
    tested = result.significant or _is_one_sided(result.method)
    return tested and result.difference is not None and not result.difference.contains(0)


def judged(change: float, metric: Metric | None) -> Tone:
    # A metric that nobody registered has a direction only by default, which is no ground for "worse".
    if metric is None or not (
        metric.unit or metric.per_user or metric.better_declared or metric.better == "higher"
    ):
        return "changed"
    return "worse" if (change > 0) == (metric.better == "lower") else "better"


def _clause(result: Result, metric: Metric | None, withheld: bool, named: bool) -> str:
    subject, scale = _subject(result, metric, named), Scale.of(result, metric)
    if not result.method.valid:
        return f"No verdict on {subject}: {result.method.name} assumes independent events, and these are not"
    if withheld:
        return f"No verdict on {subject}: the data cannot be trusted"
    if result.mass_point:
        return _mass_point_clause(subject, result, result.mass_point, scale)
    if result.difference is None:
        return f"No verdict on {subject}. {(result.reason or 'There is not enough data').rstrip('.')}"
    subject, change = _opening(subject), result.difference
    words = direction_words(result.statistic, metric)
    if not _is_clear(result):
        return f"{subject} shows no clear change: {_either_way(change, scale, words)}"
    word, meaning = words[change.estimate > 0], judged(change.estimate, metric)
    gloss = "" if word in ("faster", "slower") or meaning == "changed" else f" ({meaning})"
    return f"{subject} is {_size(change.estimate, scale)} {word}{gloss}, {_one_way(change, scale)}"


def _caveat(result: Result, metric: Metric | None) -> str:
    """What else the variant changed, where that may be the whole story."""
    if result.like_for_like:
        return f" But {_continuing(like_for_like(result, metric))}"
    if has_fewer_events(result):
        return " But its users send fewer events, and the missing ones may be the worst."
    if is_share(result.statistic) and result.note("events-per-user"):
        return " Its users also send more events, and so have more chances to pass the threshold."
    return ""


def _subject(result: Result, metric: Metric | None, named: bool) -> str:
    if result.statistic == PROPORTION:
        return "the share of users"
    statistic = Statistic.parse(result.statistic)
    name = f"{result.metric} " if named and result.metric else ""
    if statistic.kind == "over":
        limit = f"{Decimal(plain_number(statistic.parameter)):,f} {metric.unit if metric else ''}".strip()
        subject = f"the share of users {'with ' + name if name else ''}above {limit}"
    else:
        subject = f"the mean {name}".strip() if statistic.kind == "mean" else f"{name}{statistic}"
        if statistic.kind == "mean" and metric and metric.per_user == "any":
            subject = f"the share of users with {metric.name}"
    return f"{subject} in {result.treatment.variant}" if named else subject


def _opening(subject: str) -> str:
    """Capitalise our own first word, but never a name."""
    return "T" + subject[1:] if subject.startswith(("the share of users", "the mean")) else subject


def _continuing(clause: str) -> str:
    """Put our own first word in lower case, but never a name."""
    return (
        clause[0].lower() + clause[1:] if clause.startswith(("The ", "No verdict ", "Failures ")) else clause
    )


def _size(value: float, scale: Scale) -> str:
    return scale.change(abs(value), signed=False)


def _one_way(change: Interval, scale: Scale) -> str:
    near, far = sorted((abs(change.low), abs(change.high)))
    if math.isinf(far):
        return f"by at least {_size(near, scale)}"
    return f"between {scale.bare(near)} and {_size(far, scale)}"


def _either_way(change: Interval, scale: Scale, words: tuple[str, str]) -> str:
    low, high = (
        "unchanged"
        if end == 0
        else f"{'any amount' if math.isinf(end) else _size(end, scale)} {words[end > 0]}"
        for end in (change.low, change.high)
    )
    return f"between {low} and {high}"


def _mass_point_clause(subject: str, result: Result, point: MassPoint, scale: Scale) -> str:
    shares = Scale.share().fitted(point.difference)
    change = "a clear change" if point.p_value < result.alpha else "no clear change"
    before, after, _ = their_shares(point)
    value, went = scale.level(point.value), f"went from {shares.level(before)} to {shares.level(after)}"
    if abs(point.value) == FAILED:
        return f"Failures leave {subject} without a size. Their share {went}, {change}"
    where = (
        f"has reached the cap of {value}" if result.difference else f"is stuck at {value} in both variants"
    )
    events = f"events {point.side.replace('-', ' ')} that"
    return f"{_opening(subject)} {where}. The share of {events} {went}, {change}"


def _against_tolerance(standing: Standing, metric: Metric | None, over: bool) -> str:
    tolerance = standing.guardrail.tolerance
    if standing.state == "breached":
        return f"; the {tolerance} guardrail is breached"
    if standing.state == "safe":
        return f"; safely within the {tolerance} tolerance"
    if standing.state != "watching" or standing.view == "missing-as-worst":
        return ""
    if standing.harm and metric and standing.harm.high < standing.allowed_harm(metric):
        # The bounds would pass it, so something else stands in the way.
        return f"; the {tolerance} guardrail is not shown to be safe"
    if standing.harm and metric and standing.harm.estimate <= standing.allowed_harm(metric):
        return f"; within the {tolerance} tolerance{', but not safely' if over else ' so far'}"
    return f"; it may be beyond the {tolerance} tolerance, but that is not {'' if over else 'yet '}certain"


def _finish(clause: str, result: Result) -> str:
    label = next((code for code in ("exploratory", "watched") if result.note(code)), None)
    return f"{clause} ({label})." if label else f"{clause}."
