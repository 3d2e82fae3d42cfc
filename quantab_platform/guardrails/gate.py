"""The gate: whether a look at the guardrails lets a deploy go on. It never passes without evidence."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from quantab_platform.analysis.model import Analysis
from quantab_platform.analysis.problems import effect
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.shown import Shown
from quantab_platform.domain.text import shell_word
from quantab_platform.domain.times import brief_time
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
    if failures := tuple(_failures(look, experiment)):
        return Gate(look, "fail", failures)
    doubts = tuple(_doubts(look))
    return Gate(look, "undecided" if doubts else "pass", doubts)


def _failures(look: Analysis, experiment: Experiment) -> Iterator[str]:
    for standing in look.standings:
        if standing.state == "breached":
            measure, variant = standing.subject
            yield f"{measure} is breached in {variant}. {standing.why or ''}".strip()
    # Half of a file can fail any check of the split.
    if not look.health.importing:
        yield from (
            problem.message for problem in look.health.problems if effect(problem.code).gate == "fail"
        )
    if experiment.stopped_at:
        yield (
            f"It was stopped at {brief_time(experiment.stopped_at)}, so there is nothing to let through. "
            f"To go on, run `quantab experiment resume {shell_word(experiment.key)}`."
        )


def _doubts(look: Analysis) -> Iterator[str]:
    if not look.standings:
        yield (
            "There are no guardrails, so nothing was checked. Add one with "
            f"`quantab guardrail add {shell_word(look.experiment)} METRIC:p90 --tolerance 5%`."
        )
    for standing in look.standings:
        if standing.state != "safe":
            reach = sentences.describe_reach(standing, sentences.metric_of(look, standing.result))
            detail = standing.why or reach or standing.result.reason or ""
            name = f"{standing.guardrail.measure} in {standing.result.treatment.variant}"
            yield f"{name} is not yet shown to be safe. {detail}".strip()
    yield from (
        problem.message for problem in look.health.problems if effect(problem.code).gate == "undecided"
    )
