"""The gate: whether a look at the guardrails lets a deploy go on. It never passes without evidence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from quantab_platform.analysis.model import Analysis, Standing
from quantab_platform.analysis.problems import effect
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.times import brief_time
from quantab_platform.stats.results import NO_ZEROS
from quantab_platform.words import sentences

Decision = Literal["pass", "fail", "undecided"]


@dataclass(frozen=True)
class Gate(Shown):
    """A look at the guardrails, with the `reasons` that it did not pass."""

    analysis: Analysis
    decision: Decision
    reasons: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return self.decision == "pass"

    def __bool__(self) -> bool:
        """So that `if platform.check(key): deploy()` is safe."""
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return {"decision": self.decision, "reasons": list(self.reasons), **self.analysis.to_dict()}


def decide(look: Analysis, experiment: Experiment) -> Gate:
    """Of a shipped experiment, only the variant that users now get is judged."""
    standings = [each for each in look.standings if experiment.shipped in (None, each.subject[1])]
    if failures := tuple(_failures(look, standings, experiment)):
        return Gate(look, "fail", failures)
    doubts = tuple(_doubts(look, standings, experiment))
    return Gate(look, "undecided" if doubts else "pass", doubts)


def _failures(look: Analysis, standings: Sequence[Standing], experiment: Experiment) -> Iterator[str]:
    for standing in standings:
        if standing.state == "breached":
            measure, variant = standing.subject
            yield f"{measure} is breached in {variant}. {standing.why or ''}".strip()
    # Half of a file can fail any check of the split.
    if not look.health.importing:
        yield from (
            problem.message for problem in look.health.problems if effect(problem.code).gate == "fail"
        )
    if experiment.shipped == experiment.control:
        yield "Its control was shipped, so there is nothing to let through."
    if experiment.rolled_back_at:
        yield (
            f"It was stopped at {brief_time(experiment.rolled_back_at)}, so there is nothing to let through. "
            f"To go on, run `quantab experiment resume {shell_word(experiment.key)}`."
        )


def _doubts(look: Analysis, standings: Sequence[Standing], experiment: Experiment) -> Iterator[str]:
    key = shell_word(experiment.key)
    if not standings:
        yield (
            "There are no guardrails, so nothing was checked. Add one with "
            f"`quantab guardrail add {key} METRIC:p90 --tolerance 5%`."
        )
    yield from (
        problem.message for problem in look.health.problems if effect(problem.code).gate == "undecided"
    )
    for standing in standings:
        if standing.state == "safe":
            continue
        measure, result = standing.guardrail.measure, standing.result
        reach = sentences.describe_reach(standing, sentences.metric_of(look, result))
        detail = standing.why or reach or result.reason or ""
        if advice := result.note(NO_ZEROS.code):
            detail += f" {advice.message}"
        # Its events may be getting lost, so the guardrail is not passed over unasked.
        if measure in experiment.inherited and not (result.control.events or result.treatment.events):
            detail = (
                "It is the store's guardrail, and none of these users has an event. If they never will, "
                f"opt out with `quantab guardrail remove {key} {shell_word(measure)}`."
            )
        yield f"{measure} in {result.treatment.variant} is not yet shown to be safe. {detail}".strip()
