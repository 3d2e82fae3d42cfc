"""What the store remembers of an experiment: earlier looks, changes of guardrail state, and A/A checks."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from quantab_platform.analysis.model import Analysis, Standing
from quantab_platform.domain.experiment import Experiment
from quantab_platform.domain.times import from_us, iso, parse_time
from quantab_platform.stats.aa.result import AACheck
from quantab_platform.stats.results import Interval, Result
from quantab_platform.store import aa_checks, analyses
from quantab_platform.store.monitor import guardrail_states, looks
from quantab_platform.store.monitor.guardrail_states import GuardrailState
from quantab_platform.words.sentences import comparison, measure_name

ANALYSES_SHOWN = 400

Trail = list[tuple[datetime, Interval | None]]
"""An interval at each look, oldest first."""


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """The past of one phase. Each list is oldest first, and its entries come with their times."""

    analyses: list[tuple[datetime, Result]]
    looks: list[tuple[datetime, Standing]]
    changes: list[GuardrailState]
    checks: list[tuple[datetime, AACheck]]

    def earlier(self, result: Result) -> list[tuple[datetime, Result]]:
        """The always-valid results for this comparison, by the same method."""
        return [
            (at, each)
            for at, each in self.analyses
            if comparison(each) == comparison(result)
            and (each.method.name, each.method.horizon) == (result.method.name, "anytime")
        ]

    def harms(self, standing: Standing) -> Trail:
        """Earlier bounds on this guardrail's harm that are on the same scale as today's."""
        return [
            (at, earlier.harm)
            for at, earlier in self.looks
            if comparison(earlier.result) == comparison(standing.result)
            and earlier.relative == standing.relative
        ]

    def to_dict(self) -> dict[str, Any]:
        return {
            "looks": [_look(at, standing) for at, standing in self.looks],
            "guardrail_changes": [change.to_dict() for change in self.changes],
            "aa": [{"checked": iso(at), **check.to_dict()} for at, check in self.checks],
        }


def read_timeline(connection: sa.Connection, experiment: Experiment, analysis: Analysis) -> Timeline:
    key, window = experiment.key, experiment.window(analysis.phase)
    latest = analysis.phase == experiment.phase_count
    # A look does not name its phase, and an earlier phase's guardrails no longer guard anything.
    since = window.start if analysis.phase > 1 else None
    seen = [look for look in looks.history(connection, key) if latest and (since is None or look.at >= since)]
    stored = analyses.over_time(connection, key, ANALYSES_SHOWN)
    measures = set(map(str, experiment.all_measures))
    return Timeline(
        analyses=[
            (parse_time(body["created"]), Result.from_dict(entry))
            for body in stored
            if body["window"]["phase"] == analysis.phase
            for entry in body["results"]
        ],
        looks=[(look.at, Standing.from_dict(entry)) for look in seen for entry in look.results],
        changes=[
            change for change in guardrail_states.history(connection, key) if change.phase == analysis.phase
        ],
        checks=[
            (from_us(verdict.checked_us), AACheck.from_dict(verdict.body))
            for verdict in aa_checks.latest(connection, key)
            if verdict.measure in measures
        ],
    )


def _look(at: datetime, standing: Standing) -> dict[str, Any]:
    return {
        "at": iso(at),
        "measure": measure_name(standing.result),
        "variant": standing.result.treatment.variant,
        "tolerance": str(standing.guardrail.tolerance),
        "state": standing.state,
        "harm": standing.harm and standing.harm.to_dict(),
        "method": standing.result.method.name,
    }
